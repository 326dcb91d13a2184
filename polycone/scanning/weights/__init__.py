"""Detect projections in a checkpoint's tensors."""
