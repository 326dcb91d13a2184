"""Strengths, cosines and dimensionality from the cross-validated Gram matrix, with confidence intervals."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from polycone.core.statistics import Z95, Estimate
from polycone.geometry.cone import compute_cosines, compute_dimension, compute_specificity, get_diagonal
from polycone.geometry.rank import MIN_SAMPLES
from polycone.geometry.resampling import LayerDraws

_DIMENSION_DRAWS = 200  # each draw takes several eigendecompositions
_DECIMALS = 4  # the square root of a rounding error would otherwise raise a single direction's dimension above 1


@dataclass(frozen=True)
class CorrectedEstimates:
    """The noise-corrected statistics of one layer."""

    strengths: list[Estimate]
    specificities: list[Estimate | None]
    mean_cosine: Estimate | None
    cosines: np.ndarray
    """(value, low, high), each (category, category). It is (0, −1, 1) unless both categories have signal."""
    dimension: Estimate


def compute_corrected_estimates(draws: LayerDraws) -> CorrectedEstimates:
    """Return the noise-corrected statistics of one layer's `draws`.

    Only a category whose strength is significantly above zero has a direction. The others only widen the intervals.
    """
    category_count = len(draws.sample_counts)
    # Student's t correction: few residuals underestimate the error.
    inflation = np.sqrt(stdtrit(np.maximum(draws.sample_counts - 1, 1), 0.975) / Z95)
    errors = draws.errors * np.outer(inflation, inflation)
    strengths = _estimate_strengths(draws, errors)
    significant = np.flatnonzero([strength.low > 0 for strength in strengths])
    gram, errors = (matrix[..., significant[:, None], significant] for matrix in (draws.cross_validated, errors))

    cosines, cosine_errors = _estimate_cosines(gram, errors)
    intervals = np.ones((3, category_count, category_count)) * np.array([0, -1, 1])[:, None, None]
    intervals[:, significant[:, None], significant] = _compute_interval(cosines, cosine_errors, -1, 1)
    specificities: list[Estimate | None] = [None] * category_count
    mean_cosine = None
    if len(significant) > 1:
        specificity, specificity_errors = compute_specificity(cosines), compute_specificity(cosine_errors) - 1
        for label, bounds in zip(significant, _compute_interval(specificity, specificity_errors, 0, 2).T, strict=True):
            specificities[label] = Estimate(*bounds.tolist())
        mean_cosine = Estimate(*_compute_interval(1 - specificity.mean(), specificity_errors.mean(-1), -1, 1).tolist())
    dimension = _estimate_dimension(gram, errors, category_count)
    return CorrectedEstimates(strengths, specificities, mean_cosine, intervals, dimension)


def _compute_interval(value: np.ndarray, errors: np.ndarray, minimum: float, maximum: float) -> np.ndarray:
    half_width = Z95 * np.sqrt(np.square(errors).mean(0))
    return np.clip(np.stack([value, value - half_width, value + half_width]), minimum, maximum)


def _estimate_strengths(draws: LayerDraws, errors: np.ndarray) -> list[Estimate]:
    value, low, high = np.sqrt(_compute_interval(get_diagonal(draws.cross_validated), get_diagonal(errors), 0, np.inf))
    # Without a variance estimate, the true norm may be anything from 0 to twice the observed norm.
    too_small = draws.sample_counts < MIN_SAMPLES
    low[too_small], high[too_small] = 0, np.maximum(high, 2 * np.sqrt(get_diagonal(draws.observed)))[too_small]
    return list(map(Estimate, value.tolist(), low.tolist(), high.tolist()))


def _estimate_cosines(gram: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unclipped cosines of `gram`, and `errors` propagated to them to first order."""
    norms = np.sqrt(get_diagonal(gram))
    cosines, scaled_errors = gram / np.outer(norms, norms), errors / np.outer(norms, norms)
    diagonal_errors = get_diagonal(scaled_errors)
    return cosines, scaled_errors - cosines * (diagonal_errors[:, :, None] + diagonal_errors[:, None, :]) / 2


def _estimate_dimension(gram: np.ndarray, errors: np.ndarray, category_count: int) -> Estimate:
    """Estimate the cone dimension from the `gram` matrix of the categories with signal.

    The square root is steep at zero, so any noise in a zero eigenvalue adds dimension. The value and the lower bound
    therefore drop the eigenvalues that noise could explain, and the upper bound keeps them.
    """
    size = len(gram)
    if not size:
        return Estimate(0.0, 0.0, float(category_count))
    noise = np.sqrt(get_diagonal(errors).std(0) + 1e-6 * get_diagonal(gram))
    gram, errors = gram / np.outer(noise, noise), errors[:_DIMENSION_DRAWS] / np.outer(noise, noise)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    eigenvalue_errors = get_diagonal(eigenvectors.T @ errors @ eigenvectors)

    # Drop the smallest eigenvalues while their sum is not significantly above zero.
    z_scores = np.cumsum(eigenvalues) / np.sqrt(np.square(np.cumsum(eigenvalue_errors, -1)).mean(0) + 1e-6)
    drop_count = max((count for count in range(1, size) if z_scores[count - 1] < Z95), default=0)

    def truncate_spectrum(grams: np.ndarray, drop_count: int) -> np.ndarray:
        values, vectors = np.linalg.eigh(grams)
        kept_values = np.maximum(values, 0) * (np.arange(size) >= drop_count)
        return vectors * kept_values[..., None, :] @ vectors.swapaxes(-1, -2)

    def compute_bounds(drop_count: int) -> tuple[float, float, float]:
        """Cover both the percentile interval and its reflection, since the bias changes sign between the extremes."""
        truncated = truncate_spectrum(gram, drop_count)
        value = float(compute_dimension(compute_cosines(truncated)))
        resampled = compute_dimension(compute_cosines(truncate_spectrum(truncated + errors, drop_count)))
        low, high = np.quantile(resampled, [0.025, 0.975])
        half_width = max(value - low, high - value)
        return value, value - half_width, value + half_width

    value, low, high = compute_bounds(drop_count)
    high = max(high, compute_bounds(0)[2]) if drop_count else high
    # A category without detectable signal may add one dimension, or duplicate another direction.
    low, high = max(1, low * size / category_count), min(high, size) + category_count - size
    return Estimate(*np.round([max(1.0, value), low, high], _DECIMALS).tolist())
