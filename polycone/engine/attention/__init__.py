"""Attention over a prefix tree and over the KV cache."""
