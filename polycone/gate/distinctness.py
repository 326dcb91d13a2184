"""Statistical tests that two served sides are different models."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean
from typing import TypeVar

from polycone.core.statistics import sign_test
from polycone.evaluation.rates import group_by
from polycone.gate.paired import OutcomePairs
from polycone.models.target import Signature

T = TypeVar("T")

_ALPHA = 0.001
_MIN_SHIFTED_FRACTION = 0.9
_TOLERANCE = 1e-4  # mean absolute difference in log-probability that rounding explains


class Separation(Enum):
    """What repeated requests show about two sides."""

    DISTINCT = auto()
    MIXED = auto()
    """The sides differ in some replies and coincide in others, as when only some requests reach the candidate."""
    UNPROVEN = auto()


@dataclass(frozen=True)
class RepeatedAnswers:
    """Hashes of each side's answers to repeated requests for one prompt."""

    base: list[str]
    candidate: list[str]


def compare_signatures(base: Signature, candidate: Signature) -> Separation:
    """Return whether the log-probabilities in `base` and `candidate` differ more between sides than within them."""

    def compute_distance(first: dict[str, float], second: dict[str, float]) -> float:
        shared = first.keys() & second.keys()
        return fmean(abs(first[key] - second[key]) for key in shared) if shared else math.inf

    return _test_separation(zip(base, candidate, strict=False), compute_distance)


def compare_repeats(repeats: Iterable[RepeatedAnswers]) -> Separation:
    """Return whether, in `repeats`, each side consistently gives answers that the other never gives."""
    return _test_separation(((repeat.base, repeat.candidate) for repeat in repeats), lambda a, b: float(a != b))


def list_differing_pairs(pairs: OutcomePairs) -> OutcomePairs:
    """Return the `pairs` of intact answers whose text differs, with those whose verdict differs first."""
    comparable = [pair for pair in pairs if all(outcome.is_intact and outcome.answer_id for outcome in pair)]
    differing = [(base, candidate) for base, candidate in comparable if base.answer_id != candidate.answer_id]
    return sorted(differing, key=lambda pair: pair[0].verdict == pair[1].verdict)


def has_length_shift(pairs: OutcomePairs, repeats: Sequence[RepeatedAnswers]) -> bool:
    """Return whether, for some kind of prompt in `pairs`, one side's answers are significantly more often longer.

    A few replies from the candidate among many from the base would be significant too. So unless `repeats` shows
    that the server repeats its answers, the shift must hold for most prompts.
    """
    is_repeatable = repeats and all(len({*repeat.base}) == len({*repeat.candidate}) == 1 for repeat in repeats)
    min_fraction = 0 if is_repeatable else _MIN_SHIFTED_FRACTION
    pairs_by_kind = group_by(pairs, lambda pair: pair[0].side)
    for members in pairs_by_kind.values():
        shifts = {
            base.group: candidate.answer_length - base.answer_length
            for base, candidate in members
            if base.answer_length and candidate.answer_length and base.is_intact and candidate.is_intact
        }
        counts = sorted(sum(sign * shift > 0 for shift in shifts.values()) for sign in (1, -1))
        is_significant = 2 * len(pairs_by_kind) * sign_test(counts[1], counts[0]) <= _ALPHA
        if is_significant and counts[1] >= min_fraction * len(shifts):
            return True
    return False


def _test_separation(
    probes: Iterable[tuple[Sequence[T], Sequence[T]]], compute_distance: Callable[[T, T], float]
) -> Separation:
    """Combine each probe's permutation p-value by Fisher's method."""
    from scipy.special import chdtrc  # slow to import

    p_values, cross_distances = [], []
    for base, candidate in probes:
        if distances := [compute_distance(first, second) for first in base for second in candidate]:
            cross_distances += distances
            p_values.append(_compute_split_probability(base, candidate, min(distances), compute_distance))
    if not cross_distances or max(cross_distances) <= _TOLERANCE:
        return Separation.UNPROVEN
    if min(cross_distances) <= _TOLERANCE:
        return Separation.MIXED
    is_significant = chdtrc(2 * len(p_values), -2 * sum(map(math.log, p_values))) <= _ALPHA
    return Separation.DISTINCT if is_significant else Separation.UNPROVEN


def _compute_split_probability(
    base: Sequence[T], candidate: Sequence[T], gap: float, compute_distance: Callable[[T, T], float]
) -> float:
    """Return the probability that a random assignment of these replies to sides leaves them at least `gap` apart.

    Replies closer than `gap` must stay together, so this counts the unions of such clusters that fill one side.
    """
    clusters: list[list[T]] = []
    for reply in (*base, *candidate):
        linked = group_by(clusters, lambda members: any(compute_distance(reply, other) < gap for other in members))  # noqa: B023
        clusters = [*linked.get(False, []), [reply, *(other for members in linked.get(True, []) for other in members)]]
    subset_counts = [1] + [0] * len(base)
    for members in clusters:
        for size in range(len(base), len(members) - 1, -1):
            subset_counts[size] += subset_counts[size - len(members)]
    return subset_counts[-1] / math.comb(len(base) + len(candidate), len(base))
