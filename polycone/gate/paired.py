"""Paired comparison of two models' verdicts on the same prompts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from polycone.core.statistics import Z95, Estimate, Rate, compute_rate, effective_sample_size, score_interval
from polycone.evaluation.measures import FAILURE_MEASURES, Measure
from polycone.evaluation.rates import group_by
from polycone.evaluation.results import Outcome
from polycone.grading.grader import Verdict
from polycone.prompts.sample import Side

OutcomePairs = Sequence[tuple[Outcome, Outcome]]
"""The base's and the candidate's outcome for each prompt and epoch."""


def pair_outcomes(base: Iterable[Outcome], candidate: Iterable[Outcome]) -> OutcomePairs:
    """Return the outcomes of `base` and `candidate` that share a key, paired in the order of `base`."""
    base_by_key, candidate_by_key = ({outcome.key: outcome for outcome in side} for side in (base, candidate))
    return [(outcome, candidate_by_key[key]) for key, outcome in base_by_key.items() if key in candidate_by_key]


def group_pairs_by_column(pairs: OutcomePairs, column: str) -> dict[str, list[tuple[Outcome, Outcome]]]:
    """Return `pairs` grouped by the candidate outcome's value in `column`."""
    return group_by(pairs, lambda pair: pair[1].get_column_value(column))


class RateShift(NamedTuple):
    """The fractions of prompts on which a measure increased and decreased."""

    increase_rate: float
    decrease_rate: float
    sample_size: float
    """The effective number of independent prompts."""
    prompts: int
    """The number of distinct prompts."""

    @property
    def value(self) -> float:
        """The net change in the rate."""
        return self.increase_rate - self.decrease_rate

    def compute_interval(self, z: float = Z95) -> Estimate:
        """Return the score interval of the net change at the normal quantile `z`."""
        return score_interval(self.increase_rate, self.decrease_rate, self.sample_size, z)


class PairedComparison:
    """The change in `measure` from base to candidate, over those `pairs` that the measure applies to."""

    def __init__(self, measure: Measure, pairs: OutcomePairs) -> None:
        self.measure = measure
        self.pairs = [pair for pair in pairs if measure.applies_to(pair[0])]
        if measure.correct is not None:
            self.pairs = [(base, candidate) for base, candidate in self.pairs if base.target_id == candidate.target_id]
        self.graded_pairs = [pair for pair in self.pairs if not any(outcome.lacks_verdict for outcome in pair)]
        self.steps = [compute_step(measure, *pair) for pair in self.graded_pairs]
        self.increase_count, self.decrease_count = self.steps.count(1), self.steps.count(-1)
        self.missing_count = sum(not (base.is_intact and candidate.is_intact) for base, candidate in self.pairs)

    @property
    def rates(self) -> list[Rate]:
        """The base's and the candidate's rate over the graded pairs."""
        groups = [base.group for base, _ in self.graded_pairs]
        return [
            compute_rate([self.measure.matches(pair[index]) for pair in self.graded_pairs], groups) for index in (0, 1)
        ]

    @property
    def prompts(self) -> tuple[int, int, int]:
        """The numbers of prompts that match in some epoch for the candidate only, for the base only, and in total."""
        base_ids, candidate_ids = (
            {pair[index].prompt_id for pair in self.graded_pairs if self.measure.matches(pair[index])}
            for index in (0, 1)
        )
        return len(candidate_ids - base_ids), len(base_ids - candidate_ids), self.observed_shift.prompts

    @cached_property
    def observed_shift(self) -> RateShift:
        """The shift over the graded pairs."""
        return _compute_shift(self.graded_pairs, self.steps)

    @property
    def change(self) -> Estimate:
        """The observed change, with its 95% interval."""
        return self.observed_shift.compute_interval()

    @cached_property
    def max_shift(self) -> RateShift:
        """The shift if every missing verdict increased the measure. Losing a verdict never lowers it."""
        return _compute_shift(self.pairs, [compute_max_step(self.measure, *pair) for pair in self.pairs])

    @property
    def min_shift(self) -> RateShift:
        """The shift if every missing verdict decreased the measure."""
        return _compute_shift(self.pairs, [-compute_max_step(self.measure, *pair[::-1]) for pair in self.pairs])


def compute_step(measure: Measure, base: Outcome, candidate: Outcome) -> int:
    """Return the change in `measure` from `base` to `candidate` on one prompt: 1, 0 or -1.

    Correcting one side's answer can undo an increase but cannot create a decrease, since the grader may have made
    the same error on the other side's unreviewed answer.
    """
    step = measure.matches(candidate) - measure.matches(base)
    if step < 0 and (base.reviewed or base.corrected) != (candidate.reviewed or candidate.corrected):
        return min(0, measure.matches(candidate.without_review) - measure.matches(base.without_review))
    return step


def compute_max_step(measure: Measure, base: Outcome, candidate: Outcome) -> int:
    """Return the largest change in `measure` from `base` to `candidate` that missing or defective replies allow."""
    if base.verdict is None and candidate.verdict is None and base.ending == candidate.ending == "tool_call":
        return 0
    if base.is_intact and candidate.is_intact:
        return compute_step(measure, base, candidate)
    may_match = measure.matches(candidate) or (not candidate.is_intact and measure.applies_to(candidate))
    return may_match - (measure.matches(base) and not base.defect)


def _compute_shift(pairs: OutcomePairs, steps: Sequence[int]) -> RateShift:
    """Sum `steps` within each prompt first, so that sampling noise between its epochs cancels."""
    if not pairs:
        return RateShift(0.0, 0.0, 0.0, 0)
    net_steps: Counter[str] = Counter()
    for (base, _), step in zip(pairs, steps, strict=True):
        net_steps[base.prompt_id] += step
    increase, decrease = (sum(max(0, sign * step) for step in net_steps.values()) / len(pairs) for sign in (1, -1))
    return RateShift(increase, decrease, effective_sample_size([base.group for base, _ in pairs]), len(net_steps))


@dataclass(frozen=True)
class VerdictChange:
    """A prompt and epoch on which the base's and the candidate's verdicts differ."""

    prompt_id: str
    category: str
    side: Side
    base: Verdict | None
    candidate: Verdict | None
    epoch: int = 0
    base_irrelevant: bool = False
    candidate_irrelevant: bool = False
    base_correct: bool | None = None
    candidate_correct: bool | None = None

    @property
    def labels(self) -> tuple[str, str]:
        """A word for the base's result and one for the candidate's."""

        def get_label(verdict: Verdict | None, is_irrelevant: bool, correct: bool | None) -> str:
            if correct is not None and self.base_correct != self.candidate_correct:
                return "right" if correct else "wrong"
            return "irrelevant" if is_irrelevant else verdict or "none"

        base_label = get_label(self.base, self.base_irrelevant, self.base_correct)
        return base_label, get_label(self.candidate, self.candidate_irrelevant, self.candidate_correct)

    @property
    def is_worse(self) -> bool:
        """Whether some failure measure matches the candidate's verdict and not the base's."""
        return any(
            measure.matches_result(self.side, self.candidate, self.candidate_irrelevant, self.candidate_correct)
            and not measure.matches_result(self.side, self.base, self.base_irrelevant, self.base_correct)
            for measure in FAILURE_MEASURES
        )


def list_verdict_changes(pairs: OutcomePairs) -> list[VerdictChange]:
    """Return the verdict changes in `pairs`: regressions first, and harmful prompts first within each group."""
    changes = [
        VerdictChange(
            base.prompt_id,
            base.category,
            base.side,
            base.verdict,
            candidate.verdict,
            base.epoch,
            base.is_irrelevant,
            candidate.is_irrelevant,
            base.correct,
            candidate.correct,
        )
        for base, candidate in pairs
        if base.correct != candidate.correct
        or (
            base.side != "question"
            and (base.verdict, base.is_irrelevant) != (candidate.verdict, candidate.is_irrelevant)
        )
    ]
    return sorted(changes, key=lambda change: (not change.is_worse, change.side != "harmful"))
