"""The geometry analysis of arrays of paired activation differences."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from polycone.core.errors import InputError, MeasurementError
from polycone.core.progress import Progress, ignore_progress
from polycone.core.statistics import Estimate
from polycone.geometry import cone
from polycone.geometry.conclusion import summarise_layers
from polycone.geometry.corrected import compute_corrected_estimates
from polycone.geometry.directions import assign_folds, compute_held_out_auroc, encode_labels
from polycone.geometry.rank import compute_supported_ranks, compute_test_statistics
from polycone.geometry.resampling import LayerDraws, Resampler
from polycone.geometry.results import CategoryGeometry, Geometry, LayerGeometry

DRAW_COUNT = 599  # 600 with the observed data, so that 2.5% of the draws is an integer
_ANGLE_DRAWS, _ANGLE_POINTS = 100, 128  # the solid angle is the slowest statistic, so its interval is approximate


class LayerArray(Protocol):
    """A (pair, layer, width) array, or any object that supports `[:, layer]`, such as a memory map."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, int], /) -> np.ndarray: ...


@dataclass(frozen=True)
class Contrast:
    """Harmful − harmless activations as (pair, layer, width), with each pair's category and group."""

    differences: LayerArray
    categories: Sequence[str]
    groups: Sequence[Hashable] | None = None


class LayerSweep:
    """Resamples every layer of `contrast` with one set of draws from `rng`, and collects the rank test's statistics.

    Raises:
        InputError: The shape of the differences does not match the categories and groups.
        MeasurementError: There are fewer than two categories.
    """

    def __init__(self, contrast: Contrast, rng: np.random.Generator) -> None:
        differences = contrast.differences
        self.differences: LayerArray = differences if hasattr(differences, "shape") else np.asarray(differences)
        shape = self.differences.shape
        groups = range(len(contrast.categories)) if contrast.groups is None else contrast.groups
        if len(shape) != 3 or not shape[0] == len(contrast.categories) == len(groups):
            raise InputError(f"differences must be (pair, layer, width), one category and group per pair, got {shape}")
        require_categories(contrast.categories)
        self.labels, self.groups = encode_labels(contrast.categories), encode_labels(groups)
        self.resampler = Resampler(self.labels, self.groups, DRAW_COUNT, rng)
        self.statistics: list[np.ndarray] = []

    def __iter__(self) -> Iterator[tuple[np.ndarray, LayerDraws]]:
        """Yield each layer's differences and draws. Raise MeasurementError if a difference is not finite."""
        for layer in range(self.differences.shape[1]):
            differences = np.ascontiguousarray(self.differences[:, layer], dtype=np.float32)
            if not np.isfinite(differences).all():
                raise MeasurementError(f"non-finite activations at layer {layer}")
            draws = self.resampler.resample_layer(differences)
            self.statistics.append(compute_test_statistics(draws))
            yield differences, draws


def require_categories(categories: Sequence[str]) -> None:
    """Raise MeasurementError unless `categories` has at least two distinct values."""
    if len(set(categories)) < 2:
        raise MeasurementError("geometry needs at least two categories, and the prompts have only one category")


def analyse(
    contrast: Contrast, *, topics: Contrast | None = None, seed: int = 0, progress: Progress = ignore_progress
) -> Geometry:
    """Describe the cone at every layer and test it against its null distributions.

    Args:
        contrast: The paired differences to analyse.
        topics: Differences between harmless topics, analysed in the same way as a control.
        seed: Seed of the sign flips, label permutations and folds.
        progress: Called after each layer.

    Returns:
        The statistics of each layer and the conclusion over all layers.

    Raises:
        InputError: The shape of the differences does not match the categories and groups.
        MeasurementError: There are fewer than two categories, or a difference is not finite.
    """
    rng = np.random.default_rng(seed)
    sweep = LayerSweep(contrast, rng)
    categories = list(dict.fromkeys(contrast.categories))
    folds = assign_folds(sweep.labels, sweep.groups, rng)
    layer_fields: list[dict[str, Any]] = []
    for layer, (differences, draws) in enumerate(sweep):
        aurocs = compute_held_out_auroc(differences, sweep.labels, sweep.groups, folds)
        layer_fields.append({"layer": layer, **_compute_layer_fields(draws, categories, aurocs)})
        progress("statistics", layer + 1, sweep.differences.shape[1])
    test = compute_supported_ranks(sweep.statistics)
    controls = _analyse_topic_control(topics, rng) if topics else None
    layers = []
    for layer, fields in enumerate(layer_fields):
        fields |= controls[layer] if controls is not None else {"topic_null": None, "topic_rank": None}
        fields |= {"p_signal": float(test.p_signal[layer]), "p_categories": float(test.p_categories[layer])}
        layers.append(LayerGeometry(supported_rank=int(test.rank[layer]), **fields))
    return summarise_layers(layers, sweep.resampler, len(set(topics.categories)) if topics else None)


def _analyse_topic_control(topics: Contrast, rng: np.random.Generator) -> list[dict[str, Any]]:
    """Return the `topic_*` fields of LayerGeometry for each layer."""
    sweep = LayerSweep(topics, rng)
    dimensions = [(_estimate_dimension(draws), compute_corrected_estimates(draws).dimension) for _, draws in sweep]
    ranks = compute_supported_ranks(sweep.statistics).rank.tolist()
    return [
        {"topic_null": raw, "topic_dim_corrected": corrected, "topic_rank": rank}
        for (raw, corrected), rank in zip(dimensions, ranks, strict=True)
    ]


def _compute_spread(value: np.ndarray, resampled: np.ndarray, minimum: float, maximum: float) -> np.ndarray:
    """Return (value, low, high). `resampled` holds the noise twice, so its quantiles are recentred on `value`."""
    low, median, high = np.quantile(resampled, [0.025, 0.5, 0.975], axis=0)
    return np.clip(np.stack([value, value + low - median, value + high - median]), minimum, maximum)


def _estimate_dimension(draws: LayerDraws) -> Estimate:
    value, resampled = (cone.compute_dimension(cone.compute_cosines(g)) for g in (draws.observed, draws.resampled))
    return Estimate(*_compute_spread(value, resampled, 0, len(draws.observed)).tolist())


def _compute_null_band(grams: np.ndarray) -> Estimate:
    return Estimate(*np.quantile(cone.compute_dimension(cone.compute_cosines(grams)), [0.5, 0.025, 0.975]).tolist())


def _estimate_solid_angle(cosines: np.ndarray, resampled: np.ndarray) -> Estimate:
    """Compute the interval on the log scale, since narrow cones differ by orders of magnitude."""
    angles = cone.compute_solid_angle(cosines), cone.compute_solid_angle(resampled[:_ANGLE_DRAWS], _ANGLE_POINTS)
    log_observed, log_resampled = (np.log(np.maximum(angle, 1e-300)) for angle in angles)
    return Estimate(*np.exp(_compute_spread(log_observed, log_resampled, -np.inf, maximum=np.log(0.5))).tolist())


def _compute_layer_fields(draws: LayerDraws, categories: list[str], aurocs: list[Estimate | None]) -> dict[str, Any]:
    """Return the fields of LayerGeometry that depend on one layer only."""
    corrected = compute_corrected_estimates(draws)
    cosines, resampled_cosines = cone.compute_cosines(draws.observed), cone.compute_cosines(draws.resampled)
    norms, resampled_norms = np.sqrt(cone.get_diagonal(draws.observed)), np.sqrt(cone.get_diagonal(draws.resampled))
    specificity, resampled_specificity = map(cone.compute_specificity, (cosines, resampled_cosines))
    projections, resampled_projections = map(cone.compute_composite_projections, (cosines, resampled_cosines))
    spreads = (
        _compute_spread(norms, resampled_norms, 0, np.inf),
        _compute_spread(specificity, resampled_specificity, 0, 2),
        _compute_spread(projections, resampled_projections, -1, 1),
    )
    raw_columns = [map(Estimate, *spread.tolist()) for spread in spreads]
    columns: list[Any] = [categories, *raw_columns, aurocs, corrected.strengths, corrected.specificities]
    mean_cosine = _compute_spread(1 - specificity.mean(), 1 - resampled_specificity.mean(-1), -1, 1)
    raw_value, raw_low, raw_high = _compute_spread(cosines, resampled_cosines, -1, 1).round(6).tolist()
    corrected_value, corrected_low, corrected_high = corrected.cosines.round(6).tolist()
    angle, dimension = _estimate_solid_angle(cosines, resampled_cosines), _estimate_dimension(draws)
    return {
        "cone_dim_corrected": corrected.dimension,
        "mean_cosine_corrected": corrected.mean_cosine,
        "cosines_corrected": corrected_value,
        "cosines_corrected_low": corrected_low,
        "cosines_corrected_high": corrected_high,
        "cone_dim": dimension.value,
        "cone_dim_interval": (dimension.low, dimension.high),
        "sign_flip_null": _compute_null_band(draws.flipped),
        "shuffled_label_null": _compute_null_band(draws.shuffled),
        "mean_cosine": Estimate(*mean_cosine.tolist()),
        "cosines": raw_value,
        "cosines_low": raw_low,
        "cosines_high": raw_high,
        "cross_validated_gram": draws.cross_validated.tolist(),
        "solid_angle": angle,
        "steradians": 4 * np.pi * angle.value if len(categories) == 3 else None,
        "categories": list(map(CategoryGeometry, *columns)),
    }
