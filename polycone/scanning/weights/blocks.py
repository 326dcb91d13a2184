"""Reference-free detection of a direction that was removed from only some heads or experts.

The sum over all blocks has only a small gap. The search therefore optimises for directions along which the block
energies form two clusters, and then analyses the low-energy cluster separately.
"""

from operator import attrgetter

import numpy as np
from scipy.linalg import cho_factor, cho_solve, eigh

from polycone.checkpoints.architectures import ProjectionKind, get_head_size
from polycone.checkpoints.projections import OutputProjections
from polycone.scanning.weights.isolation import LowEnergySubspace, find_low_rank_subspaces
from polycone.scanning.weights.spectrum import accumulate_gram, allocate_gram, matmul, orthonormalise
from polycone.scanning.weights.windows import MIN_COLUMN_RATIO, ColumnCounter, iter_normalised_matrices

_MAX_VALUES = 2**26  # 256 MiB of blocks, sampled from evenly spaced layers
_MAX_COLUMN_RATIO = 24  # columns per unit of width; more do not improve detection
_MIN_BLOCK_RATIO = 2 * MIN_COLUMN_RATIO
# Tuned on SmolLM2-135M. More initial directions or steps did not improve detection.
_INITIAL_DIRECTIONS, _STEPS, _STEP_SIZE = 32, 20, 0.7
_ENERGY_EPSILON = 0.02  # fraction of the mean energy; bounds the weight of a block with near-zero energy
_LOW_ENERGY_FRACTION = 0.25


def find_block_subspace(projections: OutputProjections, kind: ProjectionKind) -> LowEnergySubspace | None:
    """Return a low-energy subspace of some heads or experts in the `projections` of `kind`, or None."""
    width, layers = projections.width, _sample_layers(projections, kind)
    blocks = _split_blocks(projections, kind, layers)
    sizes = np.array([block.shape[1] for block in blocks])
    if len(blocks) < 4 or sizes.sum() < _MIN_BLOCK_RATIO * width or width < 32:
        return None
    # Orthonormalise each head, whose dominant directions would otherwise mask the removed one.
    columns = np.hstack([orthonormalise(block) if 4 * block.shape[1] <= width else block for block in blocks])
    gram, reference = _compute_ridge_gram([columns]), _compute_ridge_gram(_sample_other_kind(projections, kind, layers))
    direction_count = min(_INITIAL_DIRECTIONS, width // 2)
    directions = eigh(gram, reference, subset_by_index=(0, direction_count - 1), check_finite=False)[1]
    energies = _minimise_log_energy(columns, sizes, gram, directions)

    order = np.argsort(energies)
    min_columns = max(MIN_COLUMN_RATIO * width, _LOW_ENERGY_FRACTION * sizes.sum())
    low_blocks = [blocks[index] for index in order[: np.searchsorted(np.cumsum(sizes[order]), min_columns) + 1]]
    subspaces = find_low_rank_subspaces(_sum_grams(low_blocks), projections.uses_layer_norm)
    return min((subspace for subspace in subspaces if not subspace.reserved), key=attrgetter("gap"), default=None)


def _sample_layers(projections: OutputProjections, kind: ProjectionKind) -> list[int]:
    widths = [projections.get_column_counts(layer, kind) for layer in range(projections.depth)]
    layers = [layer for layer, counts in enumerate(widths) if len(counts) > (kind == "mlp")]
    budget = _get_column_budget(projections.width)
    if not layers or budget < 1.5 * _MIN_BLOCK_RATIO * projections.width:
        return []
    step = -(-sum(sum(widths[layer]) for layer in layers) // budget)
    return layers[min(step, len(layers)) // 2 :: step]


def _get_column_budget(width: int) -> int:
    return min(_MAX_VALUES // width, _MAX_COLUMN_RATIO * width)


def _split_blocks(projections: OutputProjections, kind: ProjectionKind, layers: list[int]) -> list[np.ndarray]:
    """Split the matrices of `layers` into one column block per attention head or expert."""
    head_size, counter, column_count = get_head_size(projections.checkpoint.config), ColumnCounter(), 0
    blocks: list[np.ndarray] = []
    for layer in layers:
        for matrix in iter_normalised_matrices(projections, layer, kind):
            size = head_size if head_size and kind == "attention" else matrix.shape[1]
            if counter.add(layer, 0, matrix) and column_count < _get_column_budget(projections.width):
                slices = np.split(matrix, range(size, matrix.shape[1], size), axis=1)
                blocks += [np.asfortranarray(block) for block in slices if block.any(0).all()]
                column_count += matrix.shape[1]
    return blocks


def _sample_other_kind(projections: OutputProjections, kind: ProjectionKind, layers: list[int]) -> list[np.ndarray]:
    """Sample the other kind of projection. Its low-energy directions come from training, so the search avoids them."""
    other_kind: ProjectionKind = "mlp" if kind == "attention" else "attention"
    matrices = (next(iter_normalised_matrices(projections, layer, other_kind), None) for layer in layers[::2])
    samples = [matrix[:, : 2 * projections.width].copy() for matrix in matrices if matrix is not None]
    return samples or [np.eye(projections.width, dtype="f4")]


def _sum_grams(blocks: list[np.ndarray]) -> np.ndarray:
    gram = allocate_gram(len(blocks[0]))
    for block in blocks:
        accumulate_gram(gram, block, 1.0)
    return gram


def _compute_ridge_gram(blocks: list[np.ndarray]) -> np.ndarray:
    """Return the full symmetric Gram matrix of `blocks`, with a ridge that makes it invertible."""
    upper = _sum_grams(blocks)
    return upper + np.triu(upper, 1).T + np.float32(0.01 * upper.diagonal().mean()) * np.eye(len(upper), dtype="f4")


def _minimise_log_energy(
    columns: np.ndarray, sizes: np.ndarray, gram: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Minimise the mean log energy of the blocks from each of `directions`; return the best run's block energies."""
    factor, offsets = cho_factor(gram, check_finite=False), np.cumsum(sizes) - sizes
    for _ in range(_STEPS):
        projected = matmul(directions.T, columns)
        energies = np.add.reduceat(projected**2, offsets, axis=1) / sizes.astype(np.float32)
        energies /= np.maximum(energies.mean(1, keepdims=True), 1e-30)
        weights = 1 / (energies + _ENERGY_EPSILON)
        projected *= np.repeat(weights / weights.mean(1, keepdims=True), sizes, axis=1)
        gradient, image = cho_solve(factor, matmul(columns, projected.T), check_finite=False), matmul(gram, directions)
        gradient -= directions * (gradient * image).sum(0) / (directions * image).sum(0)
        directions = directions - _STEP_SIZE * gradient
        directions /= np.linalg.norm(directions, axis=0)
    return energies[np.log(energies + _ENERGY_EPSILON).mean(1).argmin()]
