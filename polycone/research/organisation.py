"""The summary of each model's geometry and mechanism that `compare` shows."""

from dataclasses import dataclass

from polycone.core.statistics import Estimate, Rate
from polycone.geometry.results import Geometry
from polycone.research.results import CausalMatrix, Mechanism


@dataclass(frozen=True)
class Organisation:
    """A field is None if the report lacks the stage that provides it."""

    layer: int | None = None
    """The middle layer. Layers often tie for most polyhedral, and a maximum is biased upward."""
    dimension: Estimate | None = None
    topic_dimension: Estimate | None = None
    mechanism: Mechanism | None = None
    underpowered: bool = False
    common: Rate | None = None
    """The refusal rate that the common direction induced on harmless prompts."""
    strongest_own: Rate | None = None
    """The highest rate that a category-specific component induced, at any tested layer."""
    detectable_effect: float | None = None


def summarise_organisation(geometry: Geometry | None, causal: CausalMatrix | None) -> Organisation | None:
    """Summarise a report's `geometry` and `causal` results, or return None if it has neither."""
    if not (geometry or causal):
        return None
    middle = geometry.layers[len(geometry.layers) // 2] if geometry else None
    layer_effects = [causal.own_parts, *(depth.own_parts for depth in causal.depths)] if causal else []
    specific_rates = [effect.induced for effects in layer_effects for effect in effects.values()]
    return Organisation(
        layer=middle.layer if middle else None,
        dimension=middle.cone_dim_corrected if middle else None,
        topic_dimension=middle.topic_dim_corrected if middle else None,
        mechanism=causal.mechanism if causal else None,
        underpowered=bool(causal and causal.underpowered),
        common=causal.common.induced if causal and causal.common else None,
        strongest_own=max(specific_rates, key=lambda rate: rate.proportion, default=None),
        detectable_effect=causal.detectable_effect if causal else None,
    )
