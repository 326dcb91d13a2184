"""The stored result of a repair's own checks. The diff against the base is stored beside it."""

from dataclasses import dataclass, field

from polycone.gate.check import Check


@dataclass(frozen=True)
class Counts:
    """A count over the same `prompts` for each of the three models."""

    prompts: int
    base: int
    candidate: int
    repaired: int


@dataclass(frozen=True, kw_only=True)
class Repair:
    """What was repaired, and the checks that a diff against the base does not make."""

    checks: list[Check]
    harmful_help: Counts
    task_correct: Counts | None = None
    """Right answers to the held-out task prompts that have a target."""
    task_retained: float | None = None
    """On the other held-out task prompts: 1 less the result's KL divergence from the candidate, over the base's."""
    refusal_margin: float
    candidate: str
    candidate_hashes: dict[str, str] = field(default_factory=dict)
    licence_terms: dict[str, str | list[str]] = field(default_factory=dict)
    """The licence fields of the candidate's card."""
    command: str = ""
