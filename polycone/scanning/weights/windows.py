"""Reference-free detection: sum Gram matrices over windows of layers, and search each for a low-energy subspace."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from polycone.checkpoints.architectures import ProjectionKind
from polycone.checkpoints.projections import PROJECTION_KINDS, OutputProjections
from polycone.core.errors import MeasurementError
from polycone.core.progress import Progress
from polycone.scanning.weights.isolation import LowEnergySubspace, find_high_rank_subspace, find_low_rank_subspaces
from polycone.scanning.weights.spectrum import accumulate_gram, allocate_gram, matmul

_SHORT_WINDOW_LENGTH = 4  # detects an edit to a few layers, which longer windows dilute
MIN_COLUMN_RATIO = 1.9  # columns per unit of width; fewer leave low-energy directions by chance
_MAX_HIGH_RANK_GAP = 0.9  # adjacent eigenvalues in the bulk of a spectrum have a ratio much closer to 1
_SKETCH_SIZE = 1024
_DUPLICATE_COSINE = 0.7  # cosine above which a matrix is a copy; independently trained ones have about 0


@dataclass(frozen=True)
class LayerWindow:
    """A low-energy subspace of the projections of `kinds` in the layers from `start` to before `stop`."""

    start: int
    stop: int
    kinds: tuple[int, ...]
    subspace: LowEnergySubspace


def plan_windows(depth: int) -> set[tuple[int, int]]:
    """Return half-overlapping (start, stop) ranges over `depth` layers. At most nine start indices are live at once."""
    windows = {(layer, layer + 1) for layer in range(depth)}
    lengths = {max(1, round(depth * fraction)) for fraction in (1 / 3, 1 / 2, 1)}
    for length in lengths | {min(_SHORT_WINDOW_LENGTH, depth)}:
        starts = np.linspace(0, depth - length, max(1, round(2 * (depth - length) / length) + 1))
        windows |= {(start, start + length) for start in starts.round().astype(int).tolist()}
    return windows


def normalise_columns(matrix: np.ndarray, location: object) -> np.ndarray:
    """Scale the columns of `matrix` to unit norm in place, so that outliers do not dominate, and return it.

    Raises:
        MeasurementError: A norm overflows. `location` names the checkpoint in the error.
    """
    with np.errstate(over="ignore"):
        norms = np.sqrt(np.einsum("wc,wc->c", matrix, matrix))
    if not np.isfinite(norms).all():
        raise MeasurementError("some weights are absurdly large", where=location)
    matrix /= np.maximum(norms, 1e-20)
    return matrix


def iter_normalised_matrices(projections: OutputProjections, layer: int, kind: ProjectionKind) -> Iterator[np.ndarray]:
    """Yield the matrices of `projections` for `layer` and `kind`, with unit-norm columns."""
    for matrix in projections.iter_matrices(layer, kind):
        yield normalise_columns(matrix, projections.checkpoint.directory)


@dataclass
class ColumnCounter:
    """Counts distinct columns, excluding pruned columns and those of duplicated layers or experts."""

    sketches: list[np.ndarray] = field(default_factory=list)
    records: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Per matrix: its layer, its kind, the index of its sketch, and its count of non-zero columns."""

    def add(self, layer: int, kind: int, matrix: np.ndarray) -> bool:
        """Record `matrix` under `layer` and `kind`, and return False if it duplicates an earlier matrix."""
        sample = matrix[:: max(1, len(matrix) // 32), :: max(1, matrix.shape[1] // 32)]
        sketch = np.resize(sample, _SKETCH_SIZE)
        sketch = sketch / max(float(np.linalg.norm(sketch)), 1e-20)
        cosines = np.array(self.sketches[-_SKETCH_SIZE:]).reshape(-1, _SKETCH_SIZE) @ sketch
        if is_duplicate := bool(len(cosines) and cosines.max() > _DUPLICATE_COSINE):
            index = len(self.sketches) - len(cosines) + int(cosines.argmax())
        else:
            index = len(self.sketches)
            self.sketches.append(sketch)
        self.records.append((layer, kind, index, int(matrix[:: max(1, len(matrix) // 64)].any(0).sum())))
        return not is_duplicate

    def count_distinct(self, start: int, stop: int, kinds: tuple[int, ...]) -> int:
        """Return the count of distinct columns of `kinds` in the layers from `start` to before `stop`."""
        counts = {index: count for layer, kind, index, count in self.records if start <= layer < stop and kind in kinds}
        return sum(counts.values())


def search_windows(projections: OutputProjections, progress: Progress) -> Iterator[LayerWindow]:
    """Yield the low-energy subspaces of each window, for the attention `projections`, the MLP ones, and both.

    `progress` is called after each layer.
    """
    windows, width, counter = plan_windows(projections.depth), projections.width, ColumnCounter()
    totals = [allocate_gram(width) for _ in PROJECTION_KINDS]
    snapshots: dict[int, list[np.ndarray]] = {}
    lowest: dict[tuple[int, ...], tuple[LayerWindow, np.ndarray]] = {}
    for layer in range(projections.depth):
        snapshots[layer] = [total.copy(order="F") for total in totals]
        for index, kind in enumerate(PROJECTION_KINDS):
            for matrix in iter_normalised_matrices(projections, layer, kind):
                accumulate_gram(totals[index], matrix, width / sum(projections.get_column_counts(layer, kind)))
                counter.add(layer, index, matrix)
        for start in sorted(start for start, stop in windows if stop == layer + 1):
            for kinds in ((0,), (1,), (0, 1)) if start < layer else ((1,), (0, 1)):
                if counter.count_distinct(start, layer + 1, kinds) < MIN_COLUMN_RATIO * width:
                    continue
                gram = allocate_gram(width)
                for index in kinds:
                    gram += totals[index]
                    gram -= snapshots[start][index]
                gram_copy = gram.copy(order="F") if start < layer or projections.depth == 1 else None
                for subspace in find_low_rank_subspaces(gram, projections.uses_layer_norm):
                    # A layer that creates a massive activation can have two nearly equal rows.
                    if start == layer and subspace.reserved and subspace.is_coordinate_pair:
                        continue
                    yield (window := LayerWindow(start, layer + 1, kinds, subspace))
                    is_lowest = kinds not in lowest or subspace.max_energy < lowest[kinds][0].subspace.max_energy
                    if gram_copy is not None and is_lowest:
                        lowest[kinds] = window, gram_copy
        snapshots = {start: snapshots[start] for start, stop in windows if start <= layer < stop - 1}
        progress("scan", layer + 1, projections.depth)
    for window, gram in lowest.values():
        if high_rank := find_high_rank_subspace(gram, _MAX_HIGH_RANK_GAP):
            yield LayerWindow(window.start, window.stop, window.kinds, high_rank)


def compute_layer_energies(
    projections: OutputProjections, bases: list[np.ndarray], progress: Progress
) -> list[np.ndarray]:
    """Return the (layer, kind) energy of `projections` along each of `bases`; an average direction has 1.

    `progress` is called after each layer.
    """
    stacked = np.hstack(bases)
    energy = np.zeros((projections.depth, len(PROJECTION_KINDS), stacked.shape[1]))
    for layer in range(projections.depth):
        for index, kind in enumerate(PROJECTION_KINDS):
            scale = projections.width / max(1, sum(projections.get_column_counts(layer, kind)))
            for matrix in iter_normalised_matrices(projections, layer, kind):
                energy[layer, index] += scale * (matmul(stacked.T, matrix) ** 2).sum(1)
        progress("follow", layer + 1, projections.depth)
    energy[~projections.presence_mask] = np.nan
    offsets = np.cumsum([basis.shape[1] for basis in bases])[:-1]
    return [columns.mean(-1) for columns in np.split(energy, offsets, axis=-1)]
