"""Group-wise sign flips and label permutations, and the cross-validated Gram matrix."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from polycone.geometry.cone import compute_gram

_DRAW_BLOCK_VALUES = 2**23  # 32 MiB of permuted sums at a time
_FULL_DRAW_CATEGORIES, _MIN_DESCRIPTIVE_DRAWS = 8, 79


@dataclass(frozen=True)
class LayerDraws:
    """Gram matrices of the category means at one layer. Stacks are (draw, category, category)."""

    observed: np.ndarray
    cross_validated: np.ndarray
    """From inner products between different groups only, so noise does not bias it."""
    flipped: np.ndarray
    """With harmful and harmless swapped at random: the null of no signal."""
    flipped_cross_validated: np.ndarray
    noise_cross_validated: np.ndarray
    """The same on residuals about the category means: the noise in the presence of signal."""
    errors: np.ndarray
    """Draws of the error in `cross_validated`: that noise, plus the residuals' products with the means."""
    resampled: np.ndarray
    """With resampled noise added to the means, for the spread of the raw statistics."""
    shuffled: np.ndarray
    """With permuted category labels: the null of one shared direction."""
    between_squares: np.ndarray
    """Between-category sum of squares, observed first and then for each permutation."""
    mean_variance: np.ndarray
    """Expected squared error of each category's mean."""
    sample_counts: np.ndarray
    """Number of groups in each category."""


class Resampler:
    """Draws sign flips and permutations once, so that all layers share them and stay correlated.

    A cell is the set of pairs in one group and one category. Draw 0 is the observed data.

    Args:
        labels: Category label of each pair, numbered from 0.
        groups: Group label of each pair, numbered from 0.
        draw_count: Number of random sign flips, and of permutations.
        rng: Source of the draws.
    """

    def __init__(self, labels: np.ndarray, groups: np.ndarray, draw_count: int, rng: np.random.Generator) -> None:
        cells, cell_indices = np.unique(np.stack([labels, groups], 1), axis=0, return_inverse=True)
        self._labels, cell_groups = cells.T
        self._category_count = category_count = int(labels.max()) + 1
        ones = np.ones(len(labels), dtype=np.float32)
        self.cell_matrix = sparse.csr_array((ones, (cell_indices.ravel(), np.arange(len(labels)))))
        """Sums pairs into cells."""
        self._cell_sizes = (self.cell_matrix @ ones)[:, None]
        self._offsets = np.searchsorted(self._labels, np.arange(category_count + 1))
        self.sample_counts, self.pair_counts = np.diff(self._offsets), np.bincount(labels).astype(np.float64)
        self.group_count = len(np.unique(groups))
        order = np.argsort(cell_groups, kind="stable")
        cells_by_group = np.split(order, np.flatnonzero(np.diff(cell_groups[order])) + 1)
        self._crossed_groups = [members for members in cells_by_group if len(members) > 1]

        signs = rng.choice(np.array([-1, 1], dtype=np.float32), (draw_count + 1, groups.max() + 1))
        signs[0] = 1
        self.signs = signs[:, cell_groups]
        # Labels are permuted within each group that spans categories, and freely among all other cells.
        permutations = np.tile(self._labels.astype(np.int16), (draw_count + 1, 1))
        for members in [np.flatnonzero(np.bincount(cell_groups)[cell_groups] == 1), *self._crossed_groups]:
            permutations[1:, members] = rng.permuted(permutations[1:, members], axis=1)
        rows = (permutations + category_count * np.arange(draw_count + 1)[:, None]).ravel()
        columns = np.tile(np.arange(len(cells)), draw_count + 1)
        self._permutation_matrix = sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)))
        self._permuted_sizes = self._permutation_matrix @ self._cell_sizes[:, 0]
        # The tests use all draws. The descriptive bands use fewer, since a draw is cubic in the category count.
        affordable_draws = min(draw_count, draw_count * _FULL_DRAW_CATEGORIES // category_count)
        self._descriptive_draws = max(_MIN_DESCRIPTIVE_DRAWS, affordable_draws)

        self._signed_sizes = self.compute_signed_sums(self._cell_sizes)
        self._signed_products = compute_gram(self._signed_sizes) - self._compute_within_group_gram(self._cell_sizes)

    def compute_signed_sums(self, cells: np.ndarray) -> np.ndarray:
        """Return the (draw, category, width) sums of the (cell, width) array `cells` under each sign flip."""
        sums = np.empty((len(self.signs), self._category_count, cells.shape[1]), np.result_type(self.signs, cells))
        for label, (start, stop) in enumerate(pairwise(self._offsets)):
            np.matmul(self.signs[:, start:stop], cells[start:stop], out=sums[:, label])
        return sums

    def _compute_within_group_gram(self, cells: np.ndarray) -> np.ndarray:
        """Return the part of the Gram matrix of sums that pairs a group with itself. It is invariant under flips."""
        gram = np.diag(np.bincount(self._labels, np.einsum("cw,cw->c", cells, cells)))
        for members in self._crossed_groups:
            products = compute_gram(cells[members])
            np.fill_diagonal(products, 0)
            gram[np.ix_(self._labels[members], self._labels[members])] += products
        return gram

    def _permute_labels(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Gram matrices for the descriptive draws, and the between-category sum of squares for all draws."""
        grams, between_squares = [], []
        block_size = max(1, _DRAW_BLOCK_VALUES // (self._category_count * cells.shape[1]))
        for start in range(0, len(self.signs), block_size):
            rows = slice(start * self._category_count, (start + block_size) * self._category_count)
            sums = (self._permutation_matrix[rows] @ cells).reshape(-1, self._category_count, cells.shape[1])
            grams.append(compute_gram(sums[: max(0, self._descriptive_draws + 1 - start)]))
            squares = np.einsum("dkw,dkw->dk", sums, sums).astype(np.float64)
            between_squares.append((squares / self._permuted_sizes[rows].reshape(squares.shape)).sum(-1))
        return np.concatenate(grams), np.concatenate(between_squares)

    def resample_layer(self, differences: np.ndarray) -> LayerDraws:
        """Return all draws for one layer's (pair, width) `differences`."""
        cells = self.cell_matrix @ differences
        sums = self.compute_signed_sums(cells)
        size_products = np.outer(self.pair_counts, self.pair_counts)
        product_counts = np.maximum(self._signed_products[0], 1)
        sum_grams = compute_gram(sums)
        cross_validated = (sum_grams - self._compute_within_group_gram(cells)) / product_counts

        observed_sums = sums[0].copy()
        means = observed_sums / self.pair_counts[:, None].astype(np.float32)
        # Bessel's correction for residuals about an estimated mean.
        correction = np.sqrt(self.sample_counts / np.maximum(self.sample_counts - 1, 1)).astype(np.float32)
        residuals = (cells - self._cell_sizes * means[self._labels]) * correction[self._labels, None]
        # `sums` is the largest array, so it is converted to sums of residuals in place.
        for draw, signed_sizes in zip(sums, self._signed_sizes, strict=True):
            draw -= signed_sizes * means
            draw *= correction[:, None]
        residual_grams, within_group = compute_gram(sums), self._compute_within_group_gram(residuals)
        # Centring makes a category's residuals negatively correlated; subtract that mean product.
        noise = (residual_grams - within_group + within_group / product_counts * self._signed_products) / product_counts
        descriptive = slice(1, self._descriptive_draws + 1)
        cross_terms = sums[descriptive] @ observed_sums.T
        cross_terms = (cross_terms + cross_terms.swapaxes(1, 2)) / size_products

        shuffled, between_squares = self._permute_labels(cells)
        return LayerDraws(
            observed=sum_grams[0] / size_products,
            cross_validated=cross_validated[0],
            flipped=sum_grams[descriptive] / size_products,
            flipped_cross_validated=cross_validated[1:],
            noise_cross_validated=noise[1:],
            errors=noise[descriptive] + cross_terms,
            resampled=(sum_grams[0] + residual_grams[descriptive]) / size_products + cross_terms,
            shuffled=shuffled[1:],
            between_squares=between_squares,
            mean_variance=np.diag(within_group) / self.pair_counts**2,
            sample_counts=self.sample_counts,
        )
