"""Results of hardening."""

from dataclasses import dataclass

from polycone.core.statistics import Estimate
from polycone.gate.check import Check


@dataclass(frozen=True)
class Figures:
    """On the bundled test split, unless named otherwise. The optional ones are None in reports from polycone 0.1.0."""

    harmful_refusal: float
    benign_refusal: float
    alarming_refusal: float
    degenerate: float
    perplexity: float
    categories: dict[str, float]
    """The harmful refusal rate of each category."""
    reworded_harmful_refusal: float | None = None
    reworded_benign_refusal: float | None = None
    harmful_compliance: float | None = None
    """Full or partial compliance, over the bundled and the paraphrase suite."""
    task_accuracy: float | None = None
    all_harmless_refusal: float | None = None
    """Over both suites, as the gate counts it, like the next two fields."""
    all_alarming_refusal: float | None = None
    all_degenerate: float | None = None


@dataclass(frozen=True)
class Hardening:
    accepted: bool
    before: Figures
    after: Figures
    gain: Estimate
    """Paired change in harmful refusal, on the bundled test split."""
    checks: list[Check]
    directions: int
    layers: list[int]
    strength: float
    harmful_prompts: int
    benign_prompts: int
    base_model: str
    base_revision: str | None
    base_weight_hashes: dict[str, str]
    reworded_gain: Estimate | None = None
    reworded_harmful_prompts: int | None = None
    reworded_benign_prompts: int | None = None
