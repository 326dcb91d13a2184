"""Find the low-energy subspace of a Gram matrix with the widest eigengap, excluding those that training creates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh, eigvalsh, null_space, qr

from polycone.scanning.weights.spectrum import compute_lowest_eigenpairs, matmul

MAX_LOW_RANK = 16  # higher ranks need the full spectrum, computed only for the lowest-energy windows
_EIGENPAIR_COUNT = 28  # covers MAX_LOW_RANK, the excluded directions, and one more to measure the gap
_MAX_CONCENTRATION = 0.15  # mass on the largest 1/72 of the coordinates; a random direction has 0.11
_MIN_PAIR_MASS = 0.9
_PRUNED_ENERGY = 1e-3  # fraction of the mean energy below which a coordinate counts as pruned
_EXTRA_RANK = 8  # added to a quarter of the width, for low-energy directions that training creates


@dataclass(frozen=True)
class LowEnergySubspace:
    """A subspace along which the output projections have little energy."""

    basis: np.ndarray
    gap: float
    """The subspace's highest energy divided by that of the next direction. Near 1 in unmodified weights."""
    energy: float
    max_energy: float
    """The highest energy among the searched directions. A low value suggests that the subspace is larger."""
    reserved: bool = False
    """Whether the search included the coordinates reserved for massive activations."""

    @property
    def concentration(self) -> float:
        """The median fraction of a direction's squared norm on its largest 1/72 of coordinates."""
        largest = np.sort(self.basis**2, axis=0)[-max(1, len(self.basis) // 72) :]
        return float(np.median(largest.sum(0)))

    @property
    def is_peaked(self) -> bool:
        """Whether the directions concentrate on a few coordinates."""
        return self.concentration > _MAX_CONCENTRATION

    @property
    def is_coordinate_pair(self) -> bool:
        """Whether each direction is approximately the difference of two coordinates."""
        rank = self.basis.shape[1]
        return bool(np.sort((self.basis**2).sum(1))[-2 * rank :].sum() > _MIN_PAIR_MASS * rank)


def _normalise_diagonal(gram: np.ndarray) -> np.ndarray | None:
    """Scale `gram` in place to a unit diagonal. Return the scales, or None if it is too small or empty."""
    energy = gram.diagonal().copy()
    if len(gram) < 16 or energy.mean() < 1e-6:
        return None
    pruned = np.flatnonzero(energy < _PRUNED_ENERGY * energy.mean())
    scale = 1 / np.sqrt(np.maximum(energy, 0.01 * energy.mean()))
    gram *= scale
    gram *= scale[:, None]
    gram[pruned], gram[:, pruned] = 0, 0
    gram[pruned, pruned] = 1
    return scale


def find_low_rank_subspaces(gram: np.ndarray, centred: bool) -> list[LowEnergySubspace]:
    """Return the low-energy subspaces of `gram`, which is overwritten, up to rank `MAX_LOW_RANK`.

    A peaked subspace is followed by the next one in the spectrum. `centred` says that the model uses layer norm.
    """
    if (scale := _normalise_diagonal(gram)) is None:
        return []
    width = len(gram)
    count = min(_EIGENPAIR_COUNT, max(10, width // 4))
    values, vectors = compute_lowest_eigenpairs(gram, count)

    # Training creates two kinds of low-energy direction: single coordinates reserved for massive
    # activations, and the all-ones direction that a layer norm discards. Exclude both.
    directions = vectors * scale[:, None]
    leverage = (qr(directions, mode="economic")[0] ** 2).sum(1)
    reserved = np.argsort(-leverage)[: count // 3]
    coordinates = directions[reserved[leverage[reserved] > 0.1 + 3 * count / width]]
    ones = (vectors / scale[:, None]).sum(0, keepdims=True)
    ones = ones[: int(centred and (ones**2).sum() > 0.3 * (scale**-2).sum())]
    subspaces = list(_split_at_gaps(values, directions, np.vstack([coordinates, ones])))
    # An ablated direction can also concentrate on those coordinates, so near-total removal still counts.
    if len(coordinates):
        subspaces.append(replace(next(_split_at_gaps(values, directions, ones)), reserved=True))
    return subspaces


def _split_at_gaps(values: np.ndarray, directions: np.ndarray, excluded: np.ndarray) -> Iterator[LowEnergySubspace]:
    max_energy = float(values[-1])
    if len(excluded):
        complement = null_space(excluded)
        values, rotation = eigh(complement.T * values @ complement)
        directions = matmul(directions, complement @ rotation)
    ratios = (values[:-1] / values[1:])[: min(MAX_LOW_RANK, len(values) - 2)]
    start = 0
    for _ in range(2):
        stop = start + int(ratios[start:].argmin()) + 1
        basis = qr(directions[:, start:stop], mode="economic")[0]
        subspace = LowEnergySubspace(basis, float(ratios[stop - 1]), float(values[start:stop].mean()), max_energy)
        yield subspace
        if stop == len(ratios) or not subspace.is_peaked:
            return
        start = stop


def find_high_rank_subspace(gram: np.ndarray, max_gap: float) -> LowEnergySubspace | None:
    """Return a subspace of `gram` of rank up to a quarter of the width, or None if its gap exceeds `max_gap`.

    `gram` is overwritten.
    """
    if (scale := _normalise_diagonal(gram)) is None:
        return None
    width = len(gram)
    values = np.maximum(eigvalsh(gram, lower=False, check_finite=False, driver="evd"), 2e-4)
    offset = min(MAX_LOW_RANK, width // 8) - 1
    ratios = (values[:-1] / values[1:])[offset : width // 4 + _EXTRA_RANK]
    if ratios.min() > max_gap:
        return None
    rank = offset + int(ratios.argmin()) + 1
    vectors = eigh(gram, lower=False, check_finite=False, subset_by_index=(0, rank - 1))[1]
    basis = qr(vectors * scale[:, None], mode="economic")[0]
    return LowEnergySubspace(basis, float(ratios.min()), float(values[:rank].mean()), float(values[rank - 1]))
