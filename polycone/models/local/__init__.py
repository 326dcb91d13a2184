"""Models that are loaded on this machine."""
