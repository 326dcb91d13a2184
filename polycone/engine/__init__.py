"""The inference engine: prefix tree, attention, decoding, activation capture and hooks."""
