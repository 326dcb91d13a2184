"""Reference-free detection: score each low-energy subspace against the gaps that training creates."""

import math
from collections.abc import Iterator
from dataclasses import replace
from heapq import nlargest

import numpy as np

from polycone.checkpoints.architectures import ProjectionKind
from polycone.checkpoints.projections import PROJECTION_KINDS, OutputProjections
from polycone.core.errors import MeasurementError
from polycone.core.progress import Progress
from polycone.scanning.weights.blocks import find_block_subspace
from polycone.scanning.weights.evidence import Evidence
from polycone.scanning.weights.isolation import MAX_LOW_RANK, LowEnergySubspace, find_low_rank_subspaces
from polycone.scanning.weights.neighbours import find_layer_pairs
from polycone.scanning.weights.spectrum import accumulate_gram, allocate_gram, subspaces_overlap
from polycone.scanning.weights.windows import (
    MIN_COLUMN_RATIO,
    LayerWindow,
    compute_layer_energies,
    normalise_columns,
    search_windows,
)

# Training also creates low-energy directions, but they have low rank, span few layers, and are in use: they are peaked,
# or other layers have high energy along them. Each threshold is the lowest gap accepted in unmodified weights, and was
# set on the development models in docs/scan.md. Keys are (in use, rank of 3 or more); values are for windows of
# 1, 2 to 5, and more layers.
_WINDOW_THRESHOLDS = {
    (True, False): (0.02, 0.1, 0.35),
    (True, True): (0.1, 0.4, 0.55),
    (False, False): (0.1, 0.45, 0.6),
    (False, True): (0.2, 0.66, 0.75),
}
_RESERVED_THRESHOLD = 0.015
_HIGH_RANK_THRESHOLD = 0.72  # for ranks above MAX_LOW_RANK
_PER_LAYER_THRESHOLD = 0.5  # for the gap that a quarter of the layers reach, each along different directions
_PAIR_THRESHOLD = 0.4  # for the product of the two widest gaps between neighbouring attention outputs
_MAX_REPORTED_PAIR_GAP = 0.7
_BLOCK_THRESHOLD = 0.35
_EMBEDDING_THRESHOLDS = (0.1, 0.35)  # for peaked subspaces, and for the others
_HIGH_ENERGY = 1.8  # relative to the mean energy; a random direction does not reach it
_MAX_WINDOWS = 12  # overlapping windows find the same subspace, so the best few are mostly duplicates
_MAX_DIRECTIONS = 64  # per subspace; enough for a stable mean energy
_AFFECTED_ENERGY = 0.45  # the energy that remains after an edit of strength 1/3
UNDETECTABLE_EDITS = (
    "an edit to the attention output alone along an unrelated direction in each layer",
    "an edit of a strength below 0.7 or near 2",
    "most edits to only some heads",
)
"""Edits that only a comparison with a base can detect."""


class InsufficientColumnsError(MeasurementError):
    """No window has enough distinct columns for a reference-free scan."""


def scan_reference_free(projections: OutputProjections, progress: Progress) -> Evidence:
    """Return the strongest evidence that any detector finds in `projections`, reporting to `progress`.

    Raises:
        InsufficientColumnsError: The model is too small or too sparse.
        MeasurementError: Some weights are non-finite or overflow.
    """
    checkpoint, candidates = projections.checkpoint, list(_scan_projections(projections, progress))
    if not candidates:
        raise InsufficientColumnsError(f"{checkpoint.name} is too small or too empty to judge without a base")
    if projections.has_post_norms:
        candidates += _scan_projections(OutputProjections(checkpoint, after_norms=True), progress, block_kinds=())
    best = max(candidates, key=lambda evidence: evidence.sort_key)
    if best.verdict != "ablated" and (pair_evidence := _scan_layer_pairs(projections, progress)):
        best = max(best, pair_evidence, key=lambda evidence: evidence.sort_key)
    embedding_evidence = _scan_embeddings(projections, best)
    if embedding_evidence is None or embedding_evidence.verdict == "no_evidence":
        return best
    return embedding_evidence if best.verdict == "no_evidence" else replace(best, embeddings=True)


def _overlaps_neighbour(subspaces: dict[int, LowEnergySubspace], layer: int) -> bool:
    neighbours = (subspaces[index] for index in (layer - 1, layer + 1) if index in subspaces)
    return any(subspaces_overlap(subspaces[layer].basis, neighbour.basis) for neighbour in neighbours)


def _scale_threshold(threshold: float, width: int) -> float:
    """Scale `threshold` for `width`: the edge of a random spectrum fluctuates as width^(-2/3)."""
    return max(threshold ** max(1, (192 / width) ** (2 / 3)), min(threshold, 0.1))


def _score_window(window: LayerWindow, energy: np.ndarray | None = None) -> float:
    """Score the gap of `window`. Passing its per-layer `energy` can only lower the score."""
    subspace, length = window.subspace, window.stop - window.start
    width, rank = subspace.basis.shape
    in_use = subspace.is_peaked or bool(energy is not None and np.nanmax(energy) > _HIGH_ENERGY)
    length_index = 0 if length == 1 else 1 if length < 6 else 2
    threshold = _HIGH_RANK_THRESHOLD if rank > MAX_LOW_RANK else _WINDOW_THRESHOLDS[in_use, rank >= 3][length_index]
    return _score_gap(subspace.gap, _RESERVED_THRESHOLD if subspace.reserved else _scale_threshold(threshold, width))


def _score_gap(gap: float, threshold: float) -> float:
    return math.log(max(gap, 1e-9)) / math.log(threshold)


def _estimate_strength(energies: np.ndarray) -> float:
    return float(np.median(1 - np.sqrt(energies.clip(0, 1)))) if energies.size else 0.0


def _scan_projections(
    projections: OutputProjections, progress: Progress, block_kinds: tuple[ProjectionKind, ...] = PROJECTION_KINDS
) -> Iterator[Evidence]:
    windows = list(search_windows(projections, progress))
    if not windows:
        return
    best = nlargest(_MAX_WINDOWS, windows, key=_score_window)
    by_kind = {kind: subspace for kind in block_kinds if (subspace := find_block_subspace(projections, kind))}
    subspaces = [*(window.subspace for window in best), *by_kind.values()]
    bases = [subspace.basis[:, -_MAX_DIRECTIONS:] for subspace in subspaces]
    energies, is_conclusive = compute_layer_energies(projections, bases, progress), False
    for window, energy in zip(best, energies, strict=False):
        score = _score_window(window, energy)
        is_conclusive |= score >= 2 and window.stop - window.start > 1
        yield _build_evidence(window.subspace, score, energy, energy < _AFFECTED_ENERGY)
    if not is_conclusive:  # a conclusive window locates the same directions more precisely than blocks do
        for (kind, subspace), energy in zip(by_kind.items(), energies[len(best) :], strict=True):
            if (score := _score_gap(subspace.gap, _scale_threshold(_BLOCK_THRESHOLD, projections.width))) >= 1:
                affected = projections.presence_mask & (np.array(PROJECTION_KINDS) == kind)
                evidence = _build_evidence(subspace, score, energy, affected)
                yield replace(evidence, strength=_estimate_strength(np.array([subspace.energy])), partial_blocks=True)
    if (per_layer := _scan_single_layers(projections, windows)) and per_layer.score >= 1:
        yield per_layer


def _build_evidence(subspace: LowEnergySubspace, score: float, energy: np.ndarray, affected: np.ndarray) -> Evidence:
    return Evidence(
        score=score,
        rank=subspace.basis.shape[1],
        energy=energy,
        affected=affected,
        strength=_estimate_strength(energy[affected]),
        gap=subspace.gap,
        basis=subspace.basis,
    )


def _scan_single_layers(projections: OutputProjections, windows: list[LayerWindow]) -> Evidence | None:
    """Detect a different subspace in each layer. Training can create a gap in one layer, but not in many."""
    subspaces: dict[int, LowEnergySubspace] = {}
    for window in windows:
        if window.stop - window.start == 1 and len(window.kinds) == 2:
            subspaces.setdefault(window.start, window.subspace)
    distinct = {layer: subspace for layer, subspace in subspaces.items() if not _overlaps_neighbour(subspaces, layer)}
    min_layers, threshold = max(3, projections.depth // 4), _scale_threshold(_PER_LAYER_THRESHOLD, projections.width)
    if len(distinct) < min_layers:
        return None
    gap = sorted(subspace.gap for subspace in distinct.values())[min_layers - 1]
    layers = [layer for layer, subspace in distinct.items() if subspace.gap <= max(gap, threshold)]
    energy, affected = np.where(projections.presence_mask, 1.0, np.nan), np.zeros_like(projections.presence_mask)
    for layer in layers:
        energy[layer] *= distinct[layer].energy
        affected[layer] = projections.presence_mask[layer]
    evidence = _build_evidence(distinct[layers[0]], _score_gap(gap, threshold), energy, affected)
    rank = round(np.median([distinct[layer].basis.shape[1] for layer in layers]))
    return replace(evidence, rank=rank, gap=gap, per_layer=True)


def _scan_layer_pairs(projections: OutputProjections, progress: Progress) -> Evidence | None:
    pairs = find_layer_pairs(projections, progress)
    gap = math.exp(-sum(pair.log_gap for pair in pairs[:2]))
    if (score := _score_gap(gap, _scale_threshold(_PAIR_THRESHOLD, projections.width))) < 1:
        return None
    reported = [pairs[0], *(pair for pair in pairs[1:] if pair.log_gap > -math.log(_MAX_REPORTED_PAIR_GAP))]
    energies = compute_layer_energies(projections, [pair.subspace.basis for pair in reported], progress)
    energy, affected = energies[0], np.zeros_like(projections.presence_mask)
    for pair, pair_energy in reversed(list(zip(reported, energies, strict=True))):
        energy[pair.layers, 0], affected[pair.layers, 0] = pair_energy[pair.layers, 0], True
    return _build_evidence(pairs[0].subspace, score, energy, affected)


def _scan_embeddings(projections: OutputProjections, layer_evidence: Evidence) -> Evidence | None:
    embeddings = projections.read_embeddings()
    if embeddings is None or len(np.unique(embeddings[:8].sum(0))) < MIN_COLUMN_RATIO * projections.width:
        return None
    gram = allocate_gram(projections.width)
    # Subtract the mean embedding, which would dominate the spectrum.
    centred = embeddings - embeddings.mean(1, keepdims=True)
    accumulate_gram(gram, normalise_columns(centred, projections.checkpoint.directory), 1.0)
    candidates = []
    for subspace in find_low_rank_subspaces(gram, projections.uses_layer_norm):
        threshold = _EMBEDDING_THRESHOLDS[not (subspace.is_peaked or subspace.reserved)]
        score = _score_gap(subspace.gap, _scale_threshold(threshold, projections.width))
        evidence = _build_evidence(subspace, score, layer_evidence.energy, np.zeros_like(layer_evidence.affected))
        candidates.append(replace(evidence, strength=_estimate_strength(np.array([subspace.energy])), embeddings=True))
    return max(candidates, key=lambda evidence: evidence.score, default=None)
