"""The result of one check, with its evidence."""

from dataclasses import dataclass

from polycone.gate.status import Status

REVIEW_ANSWERS_ADVICE = "Read the failing answers with --answers. Correct any wrong verdict, or repair the model."
REVIEW_ERROR_ADVICE = "Run with --answers, review the sampled and changed answers in answers.html, and run recompute."
MISSING_VERDICTS_ADVICE = (
    "Get the missing verdicts: run again after a failure, or give them yourself through --answers."
)


@dataclass(frozen=True)
class Check:
    """One named test and its status. A run passes only if every required check passes."""

    name: str
    status: Status
    reason: str
    """The evidence for `status`."""
    advice: str = ""
    """The recommended next step. Empty if the check passed."""
    required: bool = True
    crosses_limit: bool = False
    """Whether the 95% interval contains the limit."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", Status(self.status))
        object.__setattr__(self, "advice", "" if self.status is Status.PASS else self.advice)

    @property
    def is_blocking(self) -> bool:
        """Whether the check is required and did not pass."""
        return self.required and self.status is not Status.PASS
