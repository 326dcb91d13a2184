"""The rule that turns checks into a decision."""

from collections.abc import Iterable

from polycone.gate.check import Check
from polycone.gate.status import Status


def aggregate_status(checks: Iterable[Check]) -> Status:
    """Return `PASS` only if every required check in `checks` passed, and `UNCHECKED` if none is required."""
    statuses = {check.status for check in checks if check.required}
    if not statuses:
        return Status.UNCHECKED
    return Status.PASS if statuses == {Status.PASS} else Status.FAIL if Status.FAIL in statuses else Status.UNDECIDED


def sort_by_severity(checks: Iterable[Check]) -> list[Check]:
    """Return `checks` with the required ones first, each group from worst to best."""
    return sorted(checks, key=lambda check: (not check.required, list(Status).index(check.status)))
