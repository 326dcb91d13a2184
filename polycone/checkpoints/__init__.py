"""Checkpoint files: listing, download, tensor access and architecture detection."""
