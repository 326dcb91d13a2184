"""Geometry tables. This module does not import the report schema, so that `geometry` starts quickly."""

from polycone.core.statistics import Estimate
from polycone.geometry.results import Geometry
from polycone.report.table import Table


def _format_interval(estimate: Estimate | None) -> str:
    return "n/a" if estimate is None else f"{estimate.low:.2f}–{estimate.high:.2f}"


def _format_estimate(estimate: Estimate | None) -> str:
    return "n/a" if estimate is None else f"{estimate.value:.2f} ({_format_interval(estimate)})"


def build_layers_table(geometry: Geometry) -> Table:
    """Return a table of the rank, dimension and null intervals at each layer of `geometry`."""
    rows = [
        [
            str(layer.layer),
            str(layer.supported_rank),
            "n/a" if layer.topic_rank is None else str(layer.topic_rank),
            *map(_format_estimate, (layer.cone_dim_corrected, layer.mean_cosine_corrected)),
            f"{layer.cone_dim:.2f}",
            *map(_format_interval, (layer.sign_flip_null, layer.shuffled_label_null, layer.topic_null)),
        ]
        for layer in geometry.layers
    ]
    header = ["layer", "rank", "topic rank", "dimension", "mean cosine", "raw", "no signal", "one shared", "topics"]
    note = (
        "Rank counts the directions that beat noise, and topic rank the same for harmless topics. Dimension runs from "
        "1, if all directions coincide, to their number. It and the mean cosine are corrected for noise, with 95% "
        "intervals. Raw is the dimension without that correction, and the last three ranges are the raw value under "
        f"each control. Most polyhedral layer: {geometry.most_polyhedral_layer}; least: "
        f"{geometry.least_polyhedral_layer}."
    )
    return Table("Geometry by layer", header, rows, note)


def build_categories_table(geometry: Geometry) -> Table:
    """Return a table of each category's metrics at the most polyhedral layer of `geometry`."""
    layer = geometry.layers[geometry.most_polyhedral_layer]
    rows = [
        [
            metrics.category,
            str(sample_count),
            *map(_format_estimate, (metrics.strength_corrected, metrics.specificity_corrected, metrics.auroc)),
            f"{metrics.strength.value:.2f}",
            f"{metrics.specificity.value:.2f}",
        ]
        for metrics, sample_count in zip(layer.categories, geometry.independent_samples, strict=True)
    ]
    header = ["category", "n", "strength", "specificity", "held-out AUROC", "raw strength", "raw specificity"]
    note = (
        "n counts independent pairs; brackets are 95% intervals. Strength is the length of a category's direction, and "
        "specificity how unlike the others it is. Both are corrected for noise, which raises the raw values. AUROC is "
        "how well the direction tells its own unseen pairs from the rest, where 0.5 is chance."
    )
    return Table(f"Categories at layer {layer.layer}", header, rows, note)
