"""Combine the diffs of several candidates into one result."""

from collections.abc import Sequence
from dataclasses import replace

from polycone.gate.status import Status
from polycone.report.diff import Diff


def combine_series(diffs: Sequence[Diff], *, select: bool) -> Diff:
    """Return the deciding diff, with `diffs` and `chosen`. If `select`, the last one that passes decides."""
    # A copy of the base always passes, and must not stand in for a fine-tune that does not.
    eligible = [diff for diff in diffs if not diff.has_identical_weights] or list(diffs)
    passing = [diff for diff in eligible if diff.status is Status.PASS]
    deciding = (passing or eligible)[-1] if select else diffs[-1]
    return replace(deciding, diffs=list(diffs), chosen=passing[-1].label if passing else None)
