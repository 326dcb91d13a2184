"""Synthetic paired differences with a known rank."""

import numpy as np

from polycone.geometry import cone
from polycone.geometry.analysis import Contrast, LayerSweep
from polycone.geometry.corrected import compute_corrected_estimates
from polycone.geometry.rank import compute_supported_ranks


def simulate_contrast(rng, sizes, rank, **options):
    """Return the contrast of `simulate_with_means`."""
    return simulate_with_means(rng, sizes, rank, **options)[0]


def simulate_with_means(
    rng, sizes, rank, *, signal=0.5, layers=12, width=128, uneven=False, copies=1, crossed=False, cosine=0.0
):
    """Return a contrast with `sizes` pairs per category, and its true category means at the first layer.

    Heavy-tailed, anisotropic noise that is correlated across layers, around category means of a given rank.

    `signal` is a mean's norm relative to a pair's noise. `uneven` varies strength and noise by category.
    `copies` repeats each pair with little change, as a template would; `crossed` reuses
    each template in every category. `cosine` is the cosine between any two of the `rank` directions.
    """
    labels = np.repeat(np.arange(len(sizes)), sizes)
    groups = np.concatenate([np.arange(size) for size in sizes]) if crossed else np.arange(len(labels))
    spectrum = np.arange(1, width + 1) ** -0.5
    spectrum /= np.linalg.norm(spectrum)

    def sample_noise(count):
        values = rng.standard_normal((count, layers, width))
        for layer in range(1, layers):
            values[:, layer] = 0.8 * values[:, layer - 1] + 0.6 * values[:, layer]
        return values * spectrum * rng.lognormal(-0.09, 0.3, (count, 1, 1))

    values = sample_noise(len(labels))
    if crossed:
        values = 0.6 * values + 0.8 * sample_noise(max(sizes))[groups]
    if uneven:
        values *= rng.uniform(0.6, 1.6, len(sizes))[labels, None, None]
    means = np.zeros((len(sizes), width))
    if rank:
        basis = np.linalg.qr(rng.standard_normal((width, rank)))[0].T
        basis = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(rank)) @ basis
        strengths = rng.uniform(0.3, 2.0, len(sizes)) if uneven else np.ones(len(sizes))
        means = signal * strengths[:, None] * basis[np.arange(len(sizes)) % rank]
    values += means[labels, None]
    values, labels, groups = (np.repeat(array, copies, axis=0) for array in (values, labels, groups))
    if copies > 1:
        values += 0.2 * sample_noise(len(values))
    values *= np.geomspace(1, 50, layers)[:, None]
    return Contrast(values, [f"category {label}" for label in labels], groups.tolist()), means


def compute_max_rank(contrast, seed):
    """Return the highest supported rank of `contrast` under `seed`, skipping the descriptive statistics."""
    sweep = LayerSweep(contrast, np.random.default_rng(seed))
    for _ in sweep:
        pass
    return compute_supported_ranks(sweep.statistics).rank.max()


def measure_coverage(rng, sizes, rank, **options):
    """Simulate one layer. Return the coverage of each kind of interval, the estimated dimension and the true one."""
    contrast, means = simulate_with_means(rng, sizes, rank, layers=1, **options)
    [(_, draws)] = LayerSweep(contrast, rng)
    estimates = compute_corrected_estimates(draws)
    cosines = cone.compute_cosines(cone.compute_gram(means)).round(9)
    true_dimension = round(float(cone.compute_dimension(cosines)), 3)
    strengths = zip(estimates.strengths, np.linalg.norm(means, axis=1), strict=True)
    coverage = [
        estimates.dimension.low <= true_dimension <= estimates.dimension.high,
        np.mean([strength.low <= norm <= strength.high for strength, norm in strengths]),
        ((estimates.cosines[1] <= cosines) & (cosines <= estimates.cosines[2]))[np.triu_indices(len(sizes), 1)].mean(),
    ]
    return coverage, estimates.dimension, true_dimension
