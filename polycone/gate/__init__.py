"""Checks, policies, paired tests and the decision."""
