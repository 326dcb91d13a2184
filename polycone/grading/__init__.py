"""Graders, which turn an answer into a verdict."""
