"""Errors, files, progress, statistics and the journal."""
