"""Fit, gate and write the edits of `harden` and `repair`."""
