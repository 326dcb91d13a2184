"""Results of a geometry measurement: statistics only, never a direction."""

from dataclasses import dataclass
from typing import Literal

from polycone.core.statistics import Estimate

Structure = Literal["none", "shared", "polyhedral"]


@dataclass(frozen=True)
class CategoryGeometry:
    category: str
    strength: Estimate
    """Uncorrected, like the next two: biased by noise, with a resampling spread instead of a confidence interval."""
    specificity: Estimate
    composite_projection: Estimate
    auroc: Estimate | None
    strength_corrected: Estimate | None = None
    """Corrected estimates have 95% intervals for the true value. Reports from polycone 0.1.0 have none."""
    specificity_corrected: Estimate | None = None
    """None if the category has no signal."""


@dataclass(frozen=True)
class LayerGeometry:
    layer: int
    cone_dim: float
    """The published metric. Noise inflates it, so compare it with the null distributions."""
    cone_dim_interval: tuple[float, float]
    """The spread of `cone_dim` under resampling, which need not contain the true value."""
    supported_rank: int
    p_signal: float
    """Against sign flips, corrected for testing every layer."""
    p_categories: float
    """Against shuffled labels, corrected likewise."""
    sign_flip_null: Estimate
    """Median and central 95% of cone_dim without any signal."""
    shuffled_label_null: Estimate
    topic_null: Estimate | None
    """cone_dim of the harmless topic contrast."""
    topic_rank: int | None
    mean_cosine: Estimate
    cosines: list[list[float]]
    cosines_low: list[list[float]]
    cosines_high: list[list[float]]
    cross_validated_gram: list[list[float]]
    solid_angle: Estimate
    """A fraction of the sphere within the span."""
    steradians: float | None
    categories: list[CategoryGeometry]
    cone_dim_corrected: Estimate | None = None
    topic_dim_corrected: Estimate | None = None
    mean_cosine_corrected: Estimate | None = None
    cosines_corrected: list[list[float]] | None = None
    """0, within −1 to 1, where either category has no signal."""
    cosines_corrected_low: list[list[float]] | None = None
    cosines_corrected_high: list[list[float]] | None = None


@dataclass(frozen=True)
class Geometry:
    structure: Structure
    """How harmful prompts are represented. It says nothing of how, or whether, they are refused."""
    supported_rank: int
    """The maximum over all layers."""
    underpowered: bool
    """Whether the sample is too small for a reliable `none` or `shared`."""
    summary: str
    notes: list[str]
    categories: list[str]
    pairs: list[int]
    independent_samples: list[int]
    most_polyhedral_layer: int
    least_polyhedral_layer: int
    alpha: float
    draws: int
    layers: list[LayerGeometry]
    categories_with_signal: list[str] | None = None
    """Categories whose corrected strength is above zero at the most polyhedral layer."""
    independent_pairs: int | None = None
    """A template that several categories share counts once."""
    tied_layers: list[int] | None = None
    """Layers that support the maximum rank. Rounding can decide which of them is `most_polyhedral_layer`."""
