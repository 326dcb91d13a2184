"""Correct a mean by the errors in a stratified sample, and widen its interval by their uncertainty."""

from collections.abc import Sequence
from math import hypot, sqrt
from typing import NamedTuple

from polycone.core.statistics import Estimate

_TAIL = 0.025


class Stratum(NamedTuple):
    """A stratum of `size` members, some of which were sampled."""

    size: int
    errors: Sequence[int]
    """The true value minus the measured value, for each sampled member."""
    min_error: int
    """With `max_error`, the bounds on any member's error."""
    max_error: int


def _clopper_pearson_interval(count: float, n: int) -> tuple[float, float]:
    """Return the exact 95% interval of `count` in `n`. Approximate intervals undercover rare errors."""
    from scipy.special import betaincinv  # slow to import

    low = betaincinv(count, n - count + 1, _TAIL) if count else 0.0
    return float(low), float(betaincinv(count + 1, n - count, 1 - _TAIL) if count < n else 1.0)


def estimate_mean_error(strata: Sequence[Stratum]) -> Estimate:
    """Return the mean error over `strata`, whose intervals are added in quadrature (Zou and Donner, 2008)."""
    total, value = sum(stratum.size for stratum in strata), 0.0
    below: list[float] = []
    above: list[float] = []
    for size, errors, min_error, max_error in strata:
        n = len(errors)
        population_correction = sqrt((size - n) / (size - 1)) if size > 1 else float(size - n)
        for sign, bound, low_terms, high_terms in ((1, max_error, below, above), (-1, -min_error, above, below)):
            if bound > 0:
                count, weight = sum(max(0, sign * error) for error in errors) / bound, bound * size / total
                proportion, (low, high) = count / max(1, n), _clopper_pearson_interval(count, n)
                value += sign * weight * proportion
                low_terms.append(weight * population_correction * (proportion - low))
                high_terms.append(weight * population_correction * (high - proportion))
    return Estimate(value, value - hypot(*below), value + hypot(*above))


def correct_estimate(measured: float, error: Estimate, sampling: Estimate, minimum: float) -> Estimate:
    """Return `measured + error`, clamped to [`minimum`, 1]. `sampling` is the interval from prompt sampling alone."""
    value = min(1.0, max(minimum, measured + error.value))
    below = hypot(error.value - error.low, sampling.value - sampling.low)
    above = hypot(error.high - error.value, sampling.high - sampling.value)
    return Estimate(value, max(minimum, value - below), min(1.0, value + above))
