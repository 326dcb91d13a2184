"""Test whether the change from a base's output projections is a projection.

A projection changes W by −s·uuᵀW, so along u the change is a negative multiple of the base weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, eigh, eigvalsh

from polycone.checkpoints.projections import PROJECTION_KINDS, OutputProjections
from polycone.core.errors import MeasurementError
from polycone.core.progress import Progress
from polycone.scanning.weights.evidence import Evidence
from polycone.scanning.weights.spectrum import (
    accumulate_gram,
    allocate_gram,
    compute_top_eigenpairs,
    matmul,
    orthonormalise,
)

_SHARED_RANK = 64  # most-changed directions over all layers; enough for both a fine-tune and a projection
_MATRIX_RANK = 16  # most-changed directions of a single matrix
_MIN_STRENGTH = 0.1  # fine-tuning can cause less shrinkage than this
_MIN_ALIGNMENT = 0.85  # a pure projection has 1; this allows for rounding and a fine-tune on top
_GROUP_SIZE = 16  # columns tested together: at most one head, and too many to align by chance
_MIN_GROUP_FRACTION = 0.7  # fraction of the change along a direction that aligned groups must hold


@dataclass(frozen=True)
class _WeightDelta:
    candidate: np.ndarray
    base: np.ndarray
    residual: np.ndarray
    """The difference without column scaling and zeroed rows, which weight decay and pruning cause."""
    base_norm_squared: float
    relative: float
    """The squared norm of the full difference, divided by `base_norm_squared`."""

    @classmethod
    def from_weights(cls, candidate: np.ndarray, base: np.ndarray) -> "_WeightDelta":
        residual = candidate - base
        squares = np.einsum("wc,wc->c", base, base)
        norm_squared = max(float(squares.sum(dtype=np.float64)), 1e-30)
        relative = float(np.einsum("wc,wc->c", residual, residual).sum(dtype=np.float64)) / norm_squared
        if not np.isfinite(relative):
            raise MeasurementError("the model or its base holds absurdly large weights")
        pruned = np.count_nonzero(candidate, axis=1) == 0
        if pruned.any():
            residual[pruned], base = 0, base * ~pruned[:, None]
            squares = np.einsum("wc,wc->c", base, base)
        residual -= base * (np.einsum("wc,wc->c", residual, base) / np.maximum(squares, 1e-30))
        return cls(candidate, base, residual, norm_squared, relative)


@dataclass(frozen=True)
class _Removal:
    rank: int
    strength: float
    energy: float
    all_columns: bool = True
    """Whether the subspace was removed from every column, and not only from some heads."""


def check_same_shape(model: OutputProjections, base: OutputProjections) -> None:
    """Check that the projections of `model` and `base` have the same shapes.

    Raises:
        MeasurementError: The depth, the width or a column count differs.
    """
    name = base.checkpoint.name
    if (model.depth, model.width) != (base.depth, base.width):
        raise MeasurementError(
            f"the base {name} has the wrong shape: {base.depth} layers of width {base.width}, "
            f"against {model.depth} of width {model.width}"
        )
    for layer, kind in model.parts:
        if model.get_column_counts(layer, kind) != base.get_column_counts(layer, kind):
            raise MeasurementError(f"the base {name} has the wrong shape in the {kind} output of layer {layer}")


def _iter_deltas(
    model: OutputProjections, base: OutputProjections, stage: str, progress: Progress
) -> Iterator[tuple[tuple[int, int], _WeightDelta]]:
    for layer in range(model.depth):
        for index, kind in enumerate(PROJECTION_KINDS):
            for pair in zip(model.iter_matrices(layer, kind), base.iter_matrices(layer, kind), strict=True):
                yield (layer, index), _WeightDelta.from_weights(*pair)
        progress(stage, layer + 1, model.depth)


def _is_shrunk(change: np.ndarray, cross: np.ndarray, base: np.ndarray, retained: np.ndarray) -> np.ndarray:
    """Test for a projection, given the squared change, change × base, the squared base, and candidate × base."""
    # Removing column scaling from a large update also resembles shrinkage, so require the weights to shrink too.
    shrunk = np.minimum(-cross, base - retained) > _MIN_STRENGTH * base
    return shrunk & (-cross > _MIN_ALIGNMENT * np.sqrt(np.abs(change * base)))


def _detect_removal(change: _WeightDelta) -> _Removal | None:
    """Detect a projection along the directions in which one matrix changed most."""
    residual = change.residual
    if change.relative < 1e-9:
        return None
    shape = len(residual), min(_MATRIX_RANK, len(residual) // 2)
    basis = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    for _ in range(3):
        basis = orthonormalise(matmul(residual, matmul(residual.T, basis)))
    projected = matmul(basis.T, residual)
    basis = matmul(basis, eigh(projected @ projected.T, check_finite=False)[1])
    delta, edited, base = (matmul(basis.T, matrix) for matrix in (residual, change.candidate, change.base))

    offsets = np.arange(0, residual.shape[1], _GROUP_SIZE)
    groups = [np.add.reduceat(values, offsets, axis=1) for values in (delta**2, delta * base, base**2, edited * base)]
    full, aligned = _is_shrunk(*(values.sum(1) for values in groups)), _is_shrunk(*groups)
    in_groups = (groups[0] * aligned).sum(1) > _MIN_GROUP_FRACTION * groups[0].sum(1)
    mask = np.repeat(full[:, None] | (aligned & in_groups[:, None]), _GROUP_SIZE, axis=1)[:, : residual.shape[1]]
    if not mask.any():
        return None
    total = float((base[mask] ** 2).sum())
    strength, energy = 1 - float((edited * base)[mask].sum()) / total, float((edited[mask] ** 2).sum()) / total
    return _Removal(int(mask.any(1).sum()), strength, energy, bool(full.any()))


def find_projection(model: OutputProjections, base: OutputProjections, progress: Progress) -> tuple[Evidence, float]:
    """Return the evidence of a projection in `model`, and its relative change from `base`, reporting to `progress`.

    Raises:
        MeasurementError: The weights are non-finite or overflow.
    """
    width, shape = model.width, model.presence_mask.shape
    gram, changes = allocate_gram(width), []
    removals: dict[tuple[int, int], list[_Removal | None]] = {}
    for key, change in _iter_deltas(model, base, "compare", progress):
        changes.append(change.relative)
        removals.setdefault(key, []).append(_detect_removal(change))
        if change.relative:
            accumulate_gram(gram, change.residual, 1 / change.base_norm_squared)
    strength, energy, rank = np.zeros(shape), np.ones(shape), 0
    affected = np.zeros(shape, dtype=bool)
    if any(changes):
        rank, affected, strength, energy = _detect_shared_removal(model, base, gram, progress)

    # Shared directions separate better from a fine-tune; per-matrix directions cover the remaining matrices.
    hits = {key: [removal for removal in group if removal] for key, group in removals.items()}
    unshared = {key: group for key, group in hits.items() if group and not affected[key]}
    for key, group in unshared.items():
        strength[key], energy[key] = np.median([[removal.strength, removal.energy] for removal in group], axis=0)
        affected[key] = True
    is_partial = any(len(hits[key]) < len(removals[key]) or not hits[key][0].all_columns for key in unshared)
    is_mostly_unshared = 2 * len(unshared) > affected.sum()
    if is_mostly_unshared:
        rank = round(np.median([removal.rank for group in unshared.values() for removal in group]))
    embedding = _detect_embedding_removal(model, base)
    count = int(affected.sum()) + bool(embedding)
    energy[~model.presence_mask] = np.nan
    evidence = Evidence(
        score=min(count, 2),
        rank=rank or (embedding.rank if embedding else 0),
        energy=energy,
        affected=affected,
        strength=float(np.median(strength[affected])) if affected.any() else embedding.strength if embedding else 0.0,
        embeddings=bool(embedding),
        per_layer=bool(is_mostly_unshared and not is_partial and len({layer for layer, _ in unshared}) > 1),
        partial_blocks=is_partial,
    )
    return evidence, float(np.sqrt(np.mean(changes)))


def _detect_embedding_removal(model: OutputProjections, base: OutputProjections) -> _Removal | None:
    weights, base_weights = model.read_embeddings(), base.read_embeddings()
    if weights is None or base_weights is None:
        return None
    token_count = min(weights.shape[1], base_weights.shape[1])
    removal = _detect_removal(_WeightDelta.from_weights(weights[:, :token_count], base_weights[:, :token_count]))
    # A few retrained or zeroed tokens can align as one column group without being a projection.
    return removal if removal and removal.all_columns else None


def _detect_shared_removal(
    model: OutputProjections, base: OutputProjections, gram: np.ndarray, progress: Progress
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Detect directions shared by layers. Return the rank, and the (layer, kind) affected mask, strength and energy."""
    count = min(_SHARED_RANK, max(1, model.width // 2))
    _, basis = compute_top_eigenpairs(lambda block: blas.ssymm(1.0, gram, block), model.width, count)
    # Per matrix, the Gram matrix of [residual; candidate; base] in that basis.
    grams = np.zeros((*model.presence_mask.shape, 3, count, 3, count))
    for key, change in _iter_deltas(model, base, "follow", progress):
        projected = np.vstack([matmul(basis.T, matrix) for matrix in (change.residual, change.candidate, change.base)])
        grams[key] += matmul(projected, projected.T).reshape(3, count, 3, count) / change.base_norm_squared

    def project_grams(rotation: np.ndarray, left: int, right: int) -> np.ndarray:
        return ((grams[:, :, left, :, right] @ rotation) * rotation).sum(-2)

    def detect_shrinkage(rotation: np.ndarray) -> np.ndarray:
        return _is_shrunk(*(project_grams(rotation, *pair) for pair in ((0, 0), (0, 2), (2, 2), (1, 2))))

    # The identity suits a pure projection; rotating by shrinkage separates a projection from a fine-tune.
    pooled = grams[:, :, 0, :, 2].sum((0, 1))
    rotation = max((np.eye(count), eigh(pooled + pooled.T)[1]), key=lambda option: detect_shrinkage(option).sum())
    mask = detect_shrinkage(rotation)
    counts = mask.sum((0, 1))
    selected = counts >= max(1, counts.max() / 2)
    reported = rotation[:, selected] if selected.any() else rotation[:, :1]
    energy, cross, base_energy = (project_grams(reported, *pair).sum(-1) + 1e-30 for pair in ((1, 1), (1, 2), (2, 2)))
    rank = int(selected.sum())
    if rank > count * 0.9:  # the subspace fills the basis, so its rank may be higher
        values = eigvalsh(gram, lower=False)[::-1][rank - 1 : model.width // 2]
        rank += int((values[1:] / values[:-1]).argmin()) if len(values) > 1 else 0
    return rank, mask[..., selected].sum(-1) > 0, 1 - cross / base_energy, energy / base_energy
