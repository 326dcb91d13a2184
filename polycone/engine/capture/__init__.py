"""Capture of residual activations."""
