"""Freshness: a stored result is of the latest run into its directory."""

from polycone.gate.check import Check
from polycone.gate.status import Status

FRESHNESS = "freshness"
"""No policy can waive this check."""


def check_freshness(is_superseded: bool) -> Check:
    """Return a check that blocks if `is_superseded`: a later run replaced the result or its candidate's report."""
    if not is_superseded:
        return Check(FRESHNESS, Status.PASS, "no later run has superseded this result")
    reason = "these measurements were superseded by a later run, which has not finished"
    return Check(FRESHNESS, Status.UNCHECKED, reason, "Run that command again, and use its result.")
