"""The tamper scan."""
