"""Output directories, answer and review files, and Hub uploads."""
