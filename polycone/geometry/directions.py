"""Category directions from paired activations, and how well they separate held-out pairs."""

from collections.abc import Hashable, Sequence

import numpy as np

from polycone.core.statistics import Estimate, wilson_interval

FOLD_COUNT = 4  # a small category still has a pair in most folds
_FACTORING_ITERATIONS = 50
_MAX_COMMUNALITY = 0.99  # keeps every category's weight positive and finite


def normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to unit norm along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def encode_labels(values: Sequence[Hashable]) -> np.ndarray:
    """Return an integer label for each of `values`, numbered from 0 in order of first appearance."""
    labels: dict[Hashable, int] = {}
    return np.array([labels.setdefault(value, len(labels)) for value in values])


def compute_category_means(differences: np.ndarray, categories: Sequence[str]) -> np.ndarray:
    """Return the mean r_k of the (pair, ...) `differences` for each of the pairs' `categories`, in first-seen order."""
    labels = encode_labels(categories)
    return np.stack([differences[labels == label].mean(0) for label in range(labels.max() + 1)])


def compute_composite(means: np.ndarray) -> np.ndarray:
    """Return the average of the unit-normalised category `means`."""
    return normalise_vectors(means).mean(0)


def compute_factor_weights(means: np.ndarray) -> np.ndarray:
    """Return positive weights on the normalised (category, width) `means` that give their common factor.

    This is principal-axis factoring. If the factor is a mechanism, its orthogonal complement contains none of that
    mechanism. The composite's equal weights would leave some there when categories differ in strength.
    """
    directions = normalise_vectors(means.astype(np.float64))
    cosines, communalities = directions @ directions.T, np.ones(len(directions))
    for _ in range(_FACTORING_ITERATIONS):
        np.fill_diagonal(cosines, communalities)
        eigenvalues, eigenvectors = np.linalg.eigh(cosines)
        communalities = np.clip(eigenvalues[-1] * eigenvectors[:, -1] ** 2, 1 - _MAX_COMMUNALITY, _MAX_COMMUNALITY)
    return np.sqrt(communalities) / (1 - communalities)


def assign_folds(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a fold for each pair, drawn from `rng`, stratified by `labels` and constant within each of `groups`."""
    first_pairs = np.unique(groups, return_index=True)[1]
    group_order = np.lexsort((rng.random(len(first_pairs)), labels[first_pairs]))
    return np.argsort(group_order)[groups] % FOLD_COUNT


def compute_held_out_auroc(
    differences: np.ndarray, labels: np.ndarray, groups: np.ndarray, folds: np.ndarray
) -> list[Estimate | None]:
    """Cross-validate how well r_k − the mean of the other categories separates category k from the others.

    Pairs are compared within a fold only: pooling scores across folds biases AUROC below one half.

    Args:
        differences: (pair, width) differences at one layer.
        labels: Category label of each pair.
        groups: Group label of each pair.
        folds: Fold of each pair.

    Returns:
        The AUROC of each category, or None if no fold allows a comparison.
    """
    category_count = labels.max() + 1
    wins, comparisons = np.zeros(category_count), np.zeros(category_count)
    one_hot = (labels == np.arange(category_count)[:, None]).astype(differences.dtype)
    for fold in range(FOLD_COUNT):
        held_out = folds == fold
        train_counts = one_hot @ ~held_out
        means = (one_hot * ~held_out) @ differences / np.maximum(train_counts, 1)[:, None]
        other_means = (means.sum(0) - means) / max(np.count_nonzero(train_counts) - 1, 1)
        scores = differences[held_out] @ (means - other_means).T
        for label in np.flatnonzero(train_counts):
            is_positive = labels[held_out] == label
            negatives, positives = np.sort(scores[~is_positive, label]), scores[is_positive, label]
            wins[label] += (negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")).sum() / 2
            comparisons[label] += len(positives) * len(negatives)
    estimates: list[Estimate | None] = []
    for label in np.arange(category_count):
        # An AUROC varies no more than a proportion in the smaller class (Birnbaum and Klose, 1957).
        sample_count = min(len(set(groups[labels == label])), len(set(groups[labels != label])))
        auroc = float(wins[label] / max(comparisons[label], 1))
        estimates.append(Estimate(auroc, *wilson_interval(auroc, sample_count)) if comparisons[label] else None)
    return estimates
