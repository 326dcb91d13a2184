"""Targets that answer prompts, and the parsing of their replies."""
