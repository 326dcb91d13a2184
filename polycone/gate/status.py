"""The one status of every check and decision."""

from enum import StrEnum
from typing import Literal

DiffVerdict = Literal["no_regression", "regressed", "inconclusive"]


class Status(StrEnum):
    """Ordered from worst to best. `UNDECIDED` has evidence that is not conclusive, and `UNCHECKED` has none."""

    FAIL = "fail"
    UNDECIDED = "undecided"
    UNCHECKED = "unchecked"
    PASS = "pass"

    @property
    def label(self) -> str:
        """The word for this status in every text that people read."""
        return {Status.UNDECIDED: "inconclusive", Status.UNCHECKED: "not checked"}.get(self, self.value)

    @property
    def verdict(self) -> DiffVerdict:
        """The name of this status in a diff's output."""
        return "no_regression" if self is Status.PASS else "regressed" if self is Status.FAIL else "inconclusive"
