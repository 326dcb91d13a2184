"""Detect tampering in a model's weights and package, without running the model."""

from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from polycone.checkpoints.checkpoint import Checkpoint, consume_chunks
from polycone.checkpoints.opening import open_checkpoint
from polycone.checkpoints.projections import PROJECTION_KINDS, OutputProjections
from polycone.core.errors import MeasurementError
from polycone.core.files import StrPath
from polycone.core.memory import fits_memory_budget
from polycone.core.progress import Progress, ignore_progress
from polycone.scanning.package.contents import read_package
from polycone.scanning.package.findings import check_package
from polycone.scanning.package.prompts import format_package_changes
from polycone.scanning.results import BASE_COMPARISON_CHECKS, DISCLAIMER, LayerEvidence, Relation, Scan, format_findings
from polycone.scanning.weights.base_diff import check_same_shape, find_projection
from polycone.scanning.weights.differences import compare_tensors
from polycone.scanning.weights.evidence import Evidence
from polycone.scanning.weights.reference_free import UNDETECTABLE_EDITS, InsufficientColumnsError, scan_reference_free
from polycone.scanning.weights.spectrum import subspaces_overlap

if TYPE_CHECKING:
    from polycone.engine.model import Model

_GROUP_SIZE, _TWO_BIT_LEVELS = 16, 4  # no format shares one scale among fewer weights, and two bits give four values
_UNRELATED_CHANGE = 0.5  # fine-tunes move weights by a few percent; independent ones differ by about 1.4
_RELATION_SENTENCES: dict[Relation | None, str] = {
    "identical": "The tensors, config, tokenizer and chat template are identical to the base's.",
    "changed": "The model was changed, though the tensors that it shares with the base were not.",
    "unrelated": "The base is too different to compare with, so it was set aside.",
    "dtype_change": "The weights differ from the base only by rounding to another dtype.",
    "low_rank_update": "The weights differ from the base by a low-rank update, such as a merged LoRA.",
    "quantised": "The weights differ from the base, and rounding hides whether they were also fine-tuned.",
    "fine_tune": "The weights differ from the base as after a fine-tune.",
}


def scan(
    model: "StrPath | Checkpoint | Model",
    base: "StrPath | Checkpoint | Model | None" = None,
    *,
    revision: str | None = None,
    progress: Progress = ignore_progress,
) -> Scan:
    """Scan a model's weights and package for tampering.

    Args:
        model: A path, a Hub id, a checkpoint or a loaded model.
        base: The model that `model` claims to derive from. If None, the scan is reference-free.
        revision: The Hub revision of `model`.
        progress: Called with a stage name, the completed count and the total count.

    Returns:
        The verdict, per-layer evidence and package findings.

    Raises:
        InputError: A model cannot be opened.
        MeasurementError: The weights cannot be assessed, or `base` has a different shape.
    """
    model, base = _open_sources(model, base, revision)
    return add_package_findings(scan_weights(model, base, progress), model, base)


def package_changes(
    model: "StrPath | Checkpoint | Model", base: "StrPath | Checkpoint | Model", *, revision: str | None = None
) -> list[str]:
    """Describe how the prompt and the generation settings of a model differ from its base's.

    Args:
        model: A path, a Hub id, a checkpoint or a loaded model.
        base: The model to compare with.
        revision: The Hub revision of `model`.

    Returns:
        Lines of text. They may quote a private system prompt, so no report stores them.

    Raises:
        InputError: A model cannot be opened.
    """
    model, opened_base = _open_sources(model, base, revision)
    assert opened_base
    return list(format_package_changes(read_package(model), read_package(opened_base)))


def _open_sources(
    model: "StrPath | Checkpoint | Model", base: "StrPath | Checkpoint | Model | None", revision: str | None
) -> "tuple[Checkpoint | Model, Checkpoint | Model | None]":
    base = open_checkpoint(base) if isinstance(base, str | PathLike) else base
    if isinstance(model, str | PathLike):
        model = open_checkpoint(model, revision=revision, base=base if isinstance(base, Checkpoint) else None)
    return model, base


def add_package_findings(weights: Scan, model: "Checkpoint | Model", base: "Checkpoint | Model | None") -> Scan:
    """Complete `weights`, a result of `scan_weights`, with the findings on the packages of `model` and `base`."""
    findings = check_package(read_package(model), read_package(base) if base else None)
    changes = [finding.reason for finding in findings if finding.name in BASE_COMPARISON_CHECKS]
    relation = "changed" if changes and weights.relation == "identical" else weights.relation
    summary = " ".join(filter(None, (_RELATION_SENTENCES.get(relation), weights.summary)))
    suspicious = any(finding.severity == "suspicious" for finding in findings)
    return replace(
        weights,
        verdict="suspicious" if suspicious and weights.verdict == "no_evidence" else weights.verdict,
        weights_verdict=weights.verdict,
        relation=relation,
        summary=format_findings(findings) + summary,
        differences=[*weights.differences, *changes],
        package=findings,
        identity_checked=True,
    )


def scan_weights(model: "Checkpoint | Model", base: "Checkpoint | Model | None", progress: Progress) -> Scan:
    """Scan the tensors of `model`, against `base` if there is one, reporting to `progress`.

    Returns:
        A partial result. The package can change `relation`, so `add_package_findings` adds its sentence to `summary`.

    Raises:
        MeasurementError: The weights cannot be assessed, or `base` has a different shape.
    """
    projections = load_output_projections(model)
    base_projections = None if base is None else load_output_projections(base)
    sides = [projections, base_projections] if base_projections else [projections]
    with ExitStack() as stack:
        # The scan takes several passes. A model that exceeds the memory budget is read again in each pass.
        if fits_memory_budget(sum(side.checkpoint.count_bytes(side.cacheable_names) for side in sides)):
            for side in sides:
                stack.enter_context(side.checkpoint.cache_tensors(side.cacheable_names))
        if base_projections:
            check_same_shape(projections, base_projections)
            result = _scan_against_base(projections, base_projections, progress)
        else:
            _check_other_tensors(projections, progress)
            result = _build_scan(scan_reference_free(projections, progress))
        if result.verdict == "no_evidence" and result.relation != "identical":
            _check_precision(projections)
    if result.relation in (None, "unrelated"):
        result = replace(result, undetectable=list(UNDETECTABLE_EDITS))
    if method := projections.checkpoint.quantisation:
        summary = f"{result.summary} The weights were dequantised from {method}."
        return replace(result, dequantised=True, summary=summary)
    return result


def can_stream(checkpoint: Checkpoint) -> bool:
    """Return whether a scan reads `checkpoint` a tensor at a time, without loading the model."""
    if checkpoint.is_plain:
        return True
    from polycone.models.local.streamed import open_streamed_weights  # imports torch

    return open_streamed_weights(checkpoint) is not None


def load_output_projections(source: "Checkpoint | Model") -> OutputProjections:
    """Return the output projections of `source`: streamed from its files if possible, else from the loaded model."""
    if isinstance(source, Checkpoint) and source.is_plain:
        return OutputProjections(source)
    from polycone.models.local.effective import build_effective_weights
    from polycone.models.local.loading import open_local
    from polycone.models.local.streamed import open_streamed_weights
    from polycone.models.target import TargetSpec

    if isinstance(source, Checkpoint) and (streamed := open_streamed_weights(source)):
        return OutputProjections(streamed)
    model = open_local(TargetSpec(source, device="cpu"))
    return OutputProjections(model.checkpoint if model.checkpoint.is_plain else build_effective_weights(model))


def _check_other_tensors(projections: OutputProjections, progress: Progress) -> None:
    """Check that all tensors are finite, except the output projections, which the scan reads later."""
    checkpoint, skipped = projections.checkpoint, projections.names
    names = [name for name in checkpoint.weight_names if name not in skipped]
    for done, name in enumerate(names, 1):
        consume_chunks(checkpoint.iter_chunks(name))
        progress("check", done, len(names))


def _scan_against_base(projections: OutputProjections, base: OutputProjections, progress: Progress) -> Scan:
    comparison, relative_change = find_projection(projections, base, progress)
    diff = compare_tensors(projections.checkpoint, base.checkpoint, progress)
    relation = diff.classify(relative_change)
    if comparison.verdict != "no_evidence":
        relation = "projection"
    elif relative_change > _UNRELATED_CHANGE:
        relation = "unrelated"
    # A base can only add evidence to that of the reference-free scan.
    best, base_tampered = comparison, False
    if comparison.verdict != "ablated" and (standalone := _try_reference_free(projections, progress)):
        if relation == "unrelated" or (standalone.verdict != "no_evidence" and standalone.score > comparison.score):
            best = replace(standalone, embeddings=standalone.embeddings or comparison.embeddings)
        if best.verdict != "no_evidence" and best is not comparison:
            base_evidence = standalone if relation == "identical" else _try_reference_free(base, progress)
            if base_evidence and base_evidence.verdict != "no_evidence":
                base_tampered = subspaces_overlap(base_evidence.basis, standalone.basis)
    result = _build_scan(best)
    sentences = [result.summary, *["The base looks tampered too."] * base_tampered]
    if relation != "unrelated" and (lines := diff.format_lines(include_changed=relation == "changed")):
        sentences.append(f"Differences: {'; '.join(lines)}.")
    return replace(
        result,
        relation=relation,
        relative_change=relative_change,
        differences=diff.format_lines(),
        base_tampered=base_tampered,
        summary=" ".join(sentences),
    )


def _try_reference_free(projections: OutputProjections, progress: Progress) -> Evidence | None:
    try:
        return scan_reference_free(projections, progress)
    except InsufficientColumnsError:
        return None


def _check_precision(projections: OutputProjections) -> None:
    """Reject two-bit weights, whose rounding error restores as much energy as a strong edit removes."""
    layer = projections.depth // 2
    matrix = next(matrix for kind in PROJECTION_KINDS[::-1] for matrix in projections.iter_matrices(layer, kind))
    groups = np.sort(matrix[:, : matrix.shape[1] // _GROUP_SIZE * _GROUP_SIZE][:256].reshape(-1, _GROUP_SIZE), axis=1)
    levels = 1 + np.count_nonzero(np.diff(groups[groups.any(1)], axis=1), axis=1)
    if levels.size and np.median(levels) <= _TWO_BIT_LEVELS:
        raise MeasurementError(
            "the weights are rounded too coarsely, to two bits or fewer, to show that they are untouched"
        )


def _build_scan(evidence: Evidence) -> Scan:
    verdict = evidence.verdict
    flagged = verdict != "no_evidence"
    layers = np.flatnonzero(evidence.affected.any(1)).tolist() if flagged else []
    summary = "No sign was found that a direction was projected out of the weights."
    if flagged:
        locations = ["the embeddings"] * evidence.embeddings
        if layers:
            span = f"{len(layers)} of {len(evidence.energy)} layers (between {layers[0]} and {layers[-1]})"
            locations.append("some heads or experts in " * evidence.partial_blocks + span)
        summary = (
            f"A subspace of rank {evidence.rank}{', different in each layer,' * evidence.per_layer} "
            f"{'was' if verdict == 'ablated' else 'may have been'} projected out of {' and '.join(locations)}, "
            f"at a strength of about {evidence.strength:.2f}."
        )
    energies = np.where(np.isnan(evidence.energy), np.array(None), evidence.energy).tolist()
    return Scan(
        verdict=verdict,
        rank=evidence.rank if flagged else 0,
        strength=evidence.strength if flagged else None,
        affected_layers=layers,
        gap=evidence.gap,
        relation=None,
        relative_change=None,
        summary=summary,
        meaning=DISCLAIMER,
        layers=[LayerEvidence(layer, pair[0], pair[1], layer in layers) for layer, pair in enumerate(energies)],
        embeddings_affected=flagged and evidence.embeddings,
    )
