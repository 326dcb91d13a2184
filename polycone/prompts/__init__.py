"""Samples, suites, their readers and the bundled sets."""
