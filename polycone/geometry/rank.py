"""The rank test: how many eigenvalues of the cross-validated Gram matrix are significant, over all layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polycone.geometry.cone import get_diagonal
from polycone.geometry.resampling import LayerDraws

# Half of the documented 5%, since the tests beyond the first dimension are approximate.
ALPHA = 0.025
MIN_SAMPLES = 3  # two pairs give one inner product, and no variance estimate
_EXACT_DIMENSIONS, _NULL_STEP = 8, 0.6
_SMALL_SAMPLE_INFLATION = 4  # inflates the noise by 1 + this / sample count; calibrated by simulation


@dataclass(frozen=True)
class RankTest:
    """One entry per layer. Every p-value is corrected for testing all layers."""

    rank: np.ndarray
    p_signal: np.ndarray
    p_categories: np.ndarray


def compute_test_statistics(draws: LayerDraws) -> np.ndarray:
    """Return the (test, draw) statistics of one layer's `draws`, with the observed data as draw 0.

    Test 0 is the label permutation test. Test r is the test for an r-th dimension.
    """
    usable = np.flatnonzero(draws.sample_counts >= MIN_SAMPLES)
    if not len(usable):
        return draws.between_squares[None]

    def standardise_grams(grams: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Equalise the noise of large and small categories. Scaling does not change the rank."""
        scale = 1 / np.sqrt(np.maximum(variance[usable], 1e-9 * variance.max() + 1e-30))
        return grams[..., usable[:, None], usable] * scale[:, None] * scale

    # This scale is invariant under sign flips, which keeps the first test exact.
    flip_variance = np.abs(get_diagonal(draws.observed - draws.cross_validated * (1 - 1 / draws.sample_counts)))
    flipped = np.concatenate([draws.cross_validated[None], draws.flipped_cross_validated])
    statistics = [draws.between_squares, np.linalg.eigvalsh(standardise_grams(flipped, flip_variance))[:, -1]]

    # If the rank is r, eigenvalue r + 1 is at most the top eigenvalue of the noise outside the
    # signal's r dimensions. Unlike a label permutation, this allows one direction of unequal strength.
    variance = draws.mean_variance + 1e-6 * get_diagonal(draws.observed)
    eigenvalues, eigenvectors = np.linalg.eigh(standardise_grams(draws.cross_validated, variance))
    # Few residuals underestimate the tails of the noise, as in a t-test.
    noise_variance = variance / (1 + _SMALL_SAMPLE_INFLATION / draws.sample_counts)
    noise = eigenvectors.T @ standardise_grams(draws.noise_cross_validated, noise_variance) @ eigenvectors
    tolerance = 1e-5 * abs(eigenvalues[-1])
    null_size = len(usable)
    for remaining in range(len(usable) - 1, 0, -1):
        # More dimensions of noise can only raise its top eigenvalue, so a larger null is valid for several tests.
        if remaining == len(usable) - 1 or remaining <= _EXACT_DIMENSIONS or remaining <= null_size * _NULL_STEP:
            null_size, null = remaining, np.linalg.eigvalsh(noise[:, :remaining, :remaining])[:, -1]
        statistics.append(np.concatenate([eigenvalues[remaining - 1 : remaining], null + tolerance]))
    return np.stack(statistics)


def compute_max_t_p_values(statistics: np.ndarray) -> np.ndarray:
    """Return Westfall and Young's max-T p-values for (layer, ..., draw) `statistics`, whose draw 0 is observed."""
    deviation = np.maximum(statistics.std(-1), 1e-6 * np.abs(statistics).max(-1) + 1e-30)
    z_scores = (statistics - statistics.mean(-1, keepdims=True)) / deviation[..., None]
    return (1 + (z_scores[..., 1:].max(0) >= z_scores[..., :1] - 1e-3).sum(-1)) / statistics.shape[-1]


def compute_supported_ranks(statistics: Sequence[np.ndarray]) -> RankTest:
    """Return each layer's rank and p-values, given its `statistics` from `compute_test_statistics`."""
    p_values = compute_max_t_p_values(np.stack(statistics))
    p_categories, p_dimensions = p_values[:, 0], p_values[:, 1:]
    significant = p_dimensions <= ALPHA
    significant[:, 1:] &= p_categories[:, None] <= ALPHA
    p_signal = p_dimensions[:, 0] if p_dimensions.size else np.ones(len(p_values))
    return RankTest(np.cumprod(significant, axis=1).sum(1), p_signal, p_categories)
