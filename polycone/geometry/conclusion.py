"""The conclusion over all layers of a geometry analysis, with its summary and notes."""

from collections.abc import Iterator

from polycone.geometry.rank import ALPHA, MIN_SAMPLES
from polycone.geometry.resampling import Resampler
from polycone.geometry.results import Geometry, LayerGeometry

MIN_POWERED_SAMPLES = 16  # per category; simulated ranks are recovered from this size up, see docs/geometry.md


def summarise_layers(layers: list[LayerGeometry], resampler: Resampler, topic_count: int | None) -> Geometry:
    """Return the conclusion over `layers`, given the sample sizes in `resampler` and the control's `topic_count`."""
    sorted_layers = sorted(layers, key=_get_polyhedrality_key)
    top_layer, rank = sorted_layers[-1], sorted_layers[-1].supported_rank
    strengths = {category.category: category.strength_corrected for category in top_layer.categories}
    with_signal = [name for name, strength in strengths.items() if rank and strength and strength.low]
    tied_layers = [layer for layer in layers if rank and layer.supported_rank == rank]
    return Geometry(
        structure="none" if rank == 0 else "shared" if rank == 1 else "polyhedral",
        supported_rank=rank,
        underpowered=bool(resampler.sample_counts.min() < MIN_POWERED_SAMPLES),
        summary=_format_summary(top_layer, with_signal) + _format_ties(tied_layers),
        notes=list(_generate_notes(top_layer, resampler, topic_count)),
        categories=list(strengths),
        pairs=resampler.pair_counts.astype(int).tolist(),
        independent_samples=resampler.sample_counts.tolist(),
        most_polyhedral_layer=top_layer.layer,
        least_polyhedral_layer=sorted_layers[0].layer,
        alpha=ALPHA,
        draws=len(resampler.signs) - 1,
        layers=layers,
        categories_with_signal=with_signal,
        independent_pairs=resampler.group_count,
        tied_layers=[layer.layer for layer in tied_layers],
    )


def _get_polyhedrality_key(layer: LayerGeometry) -> tuple[int, float, float]:
    """Sort by rank, then by corrected dimension. Ties put the least noisy layer last."""
    return layer.supported_rank, layer.cone_dim_corrected.low if layer.cone_dim_corrected else 0, -layer.cone_dim


def _format_summary(layer: LayerGeometry, with_signal: list[str]) -> str:
    rank, count, dimension = layer.supported_rank, len(layer.categories), layer.cone_dim_corrected
    if not rank:
        return "No direction separates harmful from harmless prompts better than chance, at any layer."
    if rank == 1:
        finding = "one direction separates harmful from harmless prompts; no layer supports two"
    else:
        finding = f"{rank} directions beat noise, and no layer has more"
    if not (with_signal and dimension):
        return f"At layer {layer.layer}, {finding}. No category has signal on its own."
    subset = f"all {count}" if len(with_signal) == count else f"{len(with_signal)} of {count}"
    return (
        f"At layer {layer.layer}, {finding}. There is signal in {subset} categories: {', '.join(with_signal)}. The "
        f"corrected dimensionality there is {dimension.value:.1f} (95% interval {dimension.low:.1f} to "
        f"{dimension.high:.1f})."
    )


def _format_ties(tied_layers: list[LayerGeometry]) -> str:
    values = [layer.cone_dim_corrected.value for layer in tied_layers if layer.cone_dim_corrected]
    spread = f", and their corrected dimensionality runs from {min(values):.1f} to {max(values):.1f}" if values else ""
    return f" {len(tied_layers)} layers tie at that rank{spread}." if len(tied_layers) > 1 else ""


def _generate_notes(layer: LayerGeometry, resampler: Resampler, topic_count: int | None) -> Iterator[str]:
    min_count = int(resampler.sample_counts.min())
    if min_count < MIN_POWERED_SAMPLES:
        yield (
            f"The sample is too small to decide: the smallest category has {min_count} independent "
            f"pair{'s' * (min_count != 1)}, so the rank is only a lower bound. Use at least {MIN_POWERED_SAMPLES}."
        )
    if min_count < MIN_SAMPLES:
        yield f"Categories with fewer than {MIN_SAMPLES} independent pairs are left out of the rank test."
    if resampler.group_count < resampler.pair_counts.sum():
        yield "Pairs that share a template or a group were counted as one sample."
    if layer.supported_rank > 1 and (layer.topic_rank or 0) > 1:
        yield (
            f"Harmless topics span {layer.topic_rank} directions at that layer too, so separate directions "
            "may reflect subject matter and not separate refusal mechanisms."
        )
    if topic_count and topic_count != len(layer.categories):
        yield "The topic contrast has another number of categories, so its dimensionality is not comparable."
