"""The workflows behind the commands: audit, diff, harden and recompute."""
