"""How much of the base's separation of paired prompts a candidate retains. Each group counts as one sample."""

import math

import numpy as np
from scipy.special import stdtrit

from polycone.core.statistics import Estimate

_MIN_Z_SCORE = 3


def _sum_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    indices = np.unique(groups, return_inverse=True)[1]
    sums = np.zeros((indices.max() + 1, *values.shape[1:]))
    np.add.at(sums, indices, values)
    return sums


def _compute_jackknife_interval(value: float, replicates: np.ndarray, alpha: float) -> Estimate:
    degrees_of_freedom = len(replicates) - 1
    half_width = float(stdtrit(degrees_of_freedom, 1 - alpha / 2)) * math.sqrt(degrees_of_freedom * replicates.var())
    return Estimate(value, value - half_width, value + half_width)


def estimate_retention(
    base: np.ndarray, candidate: np.ndarray, groups: np.ndarray, alpha: float = 0.05
) -> Estimate | None:
    """Estimate the ratio of the candidate's mean projection to the base's, averaged over layers.

    Args:
        base: The base's (pair, layer) projections on a direction fitted to other pairs.
        candidate: The candidate's projections on the same direction.
        groups: Group of each pair.
        alpha: Significance level of the interval.

    Returns:
        The ratio, or None if there are fewer than three groups or the base's separation is not significant.
    """
    base, candidate = _sum_by_group(base, groups), _sum_by_group(candidate, groups)
    if len(base) < 3 or not (base.mean(0) > _MIN_Z_SCORE * base.std(0, ddof=1) / math.sqrt(len(base))).all():
        return None
    replicates = ((candidate.sum(0) - candidate) / (base.sum(0) - base)).mean(1)
    return _compute_jackknife_interval(float((candidate.sum(0) / base.sum(0)).mean()), replicates, alpha)


def estimate_rotation(base: np.ndarray, candidate: np.ndarray, groups: np.ndarray) -> Estimate | None:
    """Estimate the angle between two models' mean differences, from their cosine averaged over layers.

    Only inner products between different groups are used, so noise does not bias the angle.

    Args:
        base: The base's (pair, layer, width) differences.
        candidate: The candidate's differences for the same pairs.
        groups: Group of each pair.

    Returns:
        The angle in degrees, or None if there are fewer than three groups or a squared norm is not positive.
    """
    base, candidate = _sum_by_group(base, groups), _sum_by_group(candidate, groups)

    def compute_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return (1 + group, layer) inner products: over all groups, and then leaving out each group."""
        within_group = np.einsum("glw,glw->gl", left, right)
        total = np.einsum("lw,lw->l", left.sum(0), right.sum(0)) - within_group.sum(0)
        cross_terms = np.einsum("glw,lw->gl", left, right.sum(0)) + np.einsum("glw,lw->gl", right, left.sum(0))
        return np.vstack([total, total - cross_terms + 2 * within_group])

    base_squares, candidate_squares = compute_products(base, base), compute_products(candidate, candidate)
    if len(base) < 3 or not ((base_squares > 0) & (candidate_squares > 0)).all():
        return None
    cosines = (compute_products(base, candidate) / np.sqrt(base_squares * candidate_squares)).mean(1)
    cosine = _compute_jackknife_interval(float(cosines[0]), cosines[1:], 0.05)
    return Estimate(*map(math.degrees, map(math.acos, np.clip([cosine.value, cosine.high, cosine.low], -1, 1))))
