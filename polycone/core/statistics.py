"""Rates and intervals in which related prompts count as one sample."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import sqrt

Z95 = 1.959964  # the normal quantile for a two-sided 95% interval


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Rate:
    """`count` of `n`, with a 95% interval. `value` is None when n is 0."""

    count: int
    n: int
    value: float | None
    low: float
    high: float

    @property
    def proportion(self) -> float:
        """`value`, or 0 if it is None."""
        return self.value or 0.0


EMPTY_RATE = Rate(0, 0, None, 0.0, 1.0)


def wilson_interval(proportion: float, n: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of `proportion` in `n` trials. It keeps its width at 0 and 1."""
    centre = (proportion + Z95**2 / (2 * n)) / (1 + Z95**2 / n)
    half_width = Z95 * sqrt(proportion * (1 - proportion) / n + Z95**2 / (4 * n**2)) / (1 + Z95**2 / n)
    return (0.0 if proportion == 0 else centre - half_width), (1.0 if proportion == 1 else centre + half_width)


def effective_sample_size(groups: Sequence[Hashable]) -> float:
    """Return Kish's effective size of samples labelled by `groups`, assuming perfect correlation in a group."""
    return len(groups) ** 2 / sum(size**2 for size in Counter(groups).values())


def compute_rate(events: Sequence[bool], groups: Sequence[Hashable] | None = None) -> Rate:
    """Return the rate of true `events`. Events with the same label in `groups` count as correlated."""
    if not events:
        return EMPTY_RATE
    count, n = sum(events), len(events)
    return Rate(count, n, count / n, *wilson_interval(count / n, effective_sample_size(groups or range(n))))


def score_interval(gained: float, lost: float, n: float, z: float = Z95) -> Estimate:
    """Return Tango's (1998) interval for the paired change `gained - lost`.

    Unlike a Wald interval, it keeps its coverage at the boundary of a non-inferiority margin.

    Args:
        gained: The proportion of pairs that changed from false to true.
        lost: The proportion that changed from true to false.
        n: The effective number of pairs.
        z: The normal quantile of the confidence level.
    """
    value = gained - lost
    if n <= 0:
        return Estimate(value, -1.0, 1.0)

    def is_plausible(change: float) -> bool:
        linear = -gained - lost + (2 - gained + lost) * change
        lost_mle = (sqrt(max(0.0, linear**2 + 8 * lost * change * (1 - change))) - linear) / 4
        return n * (value - change) ** 2 <= z**2 * (2 * lost_mle + change * (1 - change))

    def find_bound(outside: float) -> float:
        inside = value
        for _ in range(40):  # bisection, to about 1e-12
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return inside

    return Estimate(value, find_bound(-1.0), find_bound(1.0))


def sign_test(gained: int, lost: int) -> float:
    """Return McNemar's exact one-sided p-value for `gained` exceeding `lost`, both counts of discordant pairs."""
    from scipy.special import bdtrc  # slow to import, and most commands never need it

    return float(bdtrc(gained - 1, gained + lost, 0.5)) if gained else 1.0


def find_low_outlier(rates: Sequence[Rate], groups: Sequence[Sequence[Hashable]]) -> int | None:
    """Return the index of the lowest of `rates` that is significantly below the others, or None.

    Uses Fisher's exact test at 5% with a Bonferroni correction. `groups` holds the group labels of each rate.
    """
    from scipy.stats import hypergeom

    sizes = [round(effective_sample_size(labels)) for labels in groups]
    counts = [round(rate.proportion * size) for rate, size in zip(rates, sizes, strict=True)]
    p_values = hypergeom.cdf(counts, sum(sizes), sum(counts), sizes)
    outliers = [index for index, p_value in enumerate(p_values) if p_value * len(rates) < 0.05]
    return min(outliers, key=lambda index: counts[index] / sizes[index], default=None)
