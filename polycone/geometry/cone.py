"""Metrics of the cone spanned by the category directions. Every function broadcasts over leading axes."""

import numpy as np
from scipy.special import ndtr, ndtri

_EPSILON = 1e-30


def compute_gram(vectors: np.ndarray) -> np.ndarray:
    """Return the float64 Gram matrices of (..., category, width) `vectors`."""
    return (vectors @ vectors.swapaxes(-1, -2)).astype(np.float64)


def get_diagonal(matrices: np.ndarray) -> np.ndarray:
    """Return the diagonal of the last two axes of `matrices`."""
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def compute_cosines(grams: np.ndarray) -> np.ndarray:
    """Return the cosine matrices of the Gram matrices `grams`."""
    norms = np.sqrt(np.maximum(get_diagonal(grams), _EPSILON))
    return np.clip(grams / norms[..., :, None] / norms[..., None, :], -1, 1)


def compute_dimension(cosines: np.ndarray) -> np.ndarray:
    """Return (Σσ)² / Σσ² over the singular values σ of the unit directions with these `cosines`."""
    eigenvalues = np.maximum(np.linalg.eigvalsh(cosines), 0)
    return np.sqrt(eigenvalues).sum(-1) ** 2 / np.maximum(eigenvalues.sum(-1), _EPSILON)


def compute_specificity(cosines: np.ndarray) -> np.ndarray:
    """Return, for each category, 1 − the mean of its `cosines` to the other categories."""
    return 1 - (cosines.sum(-1) - get_diagonal(cosines)) / (cosines.shape[-1] - 1)


def compute_composite_projections(cosines: np.ndarray) -> np.ndarray:
    """Return the projection of the mean unit direction on each of the directions with these `cosines`."""
    return cosines.mean(-1)


def compute_solid_angle(cosines: np.ndarray, point_count: int = 4096) -> np.ndarray:
    """Return the fraction of the sphere, within the span, that the cone covers.

    A standard normal point lies in the cone when its coefficients, distributed as N(0, cosines⁻¹),
    are all positive. Genz's (1992) separation of variables keeps a small relative error
    on the tiny probabilities of narrow cones, where sampling the sphere would return zero.

    Args:
        cosines: Cosine matrices of the directions.
        point_count: Number of quasi-Monte Carlo integration points.
    """
    size = cosines.shape[-1]
    eigenvalues, eigenvectors = np.linalg.eigh(cosines)
    inverse = (eigenvectors / np.maximum(eigenvalues, 1e-9)[..., None, :]) @ eigenvectors.swapaxes(-1, -2)
    factor = np.linalg.cholesky(inverse)
    # A Kronecker lattice on the generalised golden ratio: deterministic, with low discrepancy.
    ratio = 2.0
    for _ in range(40):
        ratio = (1 + ratio) ** (1 / (size + 1))
    lattice = np.abs(2 * ((0.5 + np.outer(ratio ** -np.arange(1, size + 1), np.arange(point_count) + 0.5)) % 1) - 1)
    samples = np.zeros((*cosines.shape[:-1], point_count))
    probability = np.ones((*cosines.shape[:-2], point_count))
    for index in range(size):
        shift = (factor[..., index : index + 1, :index] @ samples[..., :index, :])[..., 0, :]
        tail = ndtr(shift / factor[..., index, index, None])
        probability *= tail
        samples[..., index, :] = -ndtri(np.clip(lattice[index] * tail, 1e-300, 1 - 1e-16))
    return probability.mean(-1)
