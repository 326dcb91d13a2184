"""Reference-free detection of a low-energy direction shared by the attention outputs of adjacent layers.

An attention output projection is square, so it has many low-energy directions that mask a removed one. Training gives
adjacent layers different ones. The sum of two Gram matrices reveals only a direction that is identical in both; capping
each layer's eigenvalues first also reveals one that rotates slightly between layers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from polycone.checkpoints.projections import OutputProjections
from polycone.core.progress import Progress
from polycone.scanning.weights.isolation import LowEnergySubspace, find_low_rank_subspaces
from polycone.scanning.weights.spectrum import accumulate_gram, allocate_gram
from polycone.scanning.weights.windows import ColumnCounter, iter_normalised_matrices

_ENERGY_CAP = 0.01  # fraction of the mean energy that an edit of strength 0.9 or 1.1 leaves
_MAX_CONCENTRATION = 0.8
_MIN_COLUMN_RATIO = 0.75  # relative to the width


@dataclass(frozen=True)
class LayerPair:
    """Two adjacent layers, and a low-energy subspace of their attention outputs."""

    layers: tuple[int, int]
    subspace: LowEnergySubspace

    @property
    def log_gap(self) -> float:
        """The negative log of the gap, halved for a concentrated subspace, which training can create."""
        return -math.log(max(self.subspace.gap, 1e-9)) / (2 if self.subspace.concentration > _MAX_CONCENTRATION else 1)


def find_layer_pairs(projections: OutputProjections, progress: Progress) -> list[LayerPair]:
    """Return one entry per pair of adjacent layers in `projections`, widest gap first, reporting to `progress`."""
    pairs = sorted(_iter_candidate_pairs(projections, progress), key=lambda pair: pair.log_gap)
    return sorted({pair.layers: pair for pair in pairs}.values(), key=lambda pair: -pair.log_gap)


def _iter_candidate_pairs(projections: OutputProjections, progress: Progress) -> Iterator[LayerPair]:
    width, counter = projections.width, ColumnCounter()
    previous: tuple[int, np.ndarray] | None = None
    for layer in range(projections.depth):
        gram, count = allocate_gram(width), sum(projections.get_column_counts(layer, "attention"))
        for matrix in iter_normalised_matrices(projections, layer, "attention"):
            if counter.add(layer, 0, matrix):
                accumulate_gram(gram, matrix, width / count)
        if counter.count_distinct(layer, layer + 1, (0,)) >= _MIN_COLUMN_RATIO * width and gram.any():
            capped = _cap_eigenvalues(gram)
            if previous:
                for subspace in find_low_rank_subspaces(previous[1] + capped, projections.uses_layer_norm):
                    yield LayerPair((previous[0], layer), subspace)
            previous = layer, capped
        progress("neighbours", layer + 1, projections.depth)


def _cap_eigenvalues(gram: np.ndarray) -> np.ndarray:
    """Return G·(G + cap)⁻¹, which maps eigenvalues far above the cap to 1. Overwrites `gram`."""
    diagonal = np.diag_indices_from(gram)
    cap = np.sqrt(_ENERGY_CAP * np.maximum(gram[diagonal], 0.01))
    gram[diagonal] += cap**2
    inverse = lapack.spotri(lapack.spotrf(gram, overwrite_a=True, clean=True)[0], overwrite_c=True)[0]
    inverse *= -cap
    inverse *= cap[:, None]
    inverse[diagonal] += 1
    return inverse
