"""Results of the research experiments: counts and estimates, and never a vector."""

from dataclasses import dataclass, field
from typing import Literal

from polycone.core.statistics import Estimate, Rate
from polycone.evaluation.results import Settings

Mechanism = Literal["not_refusing", "unsupported", "shared", "separate"]
# With two categories, the specific components are opposite, so any difference in strength makes one of them act.
MIN_CATEGORIES = 3


@dataclass(frozen=True)
class DosePoint:
    dose: float
    harmful_refusal: Rate
    benign_refusal: Rate
    degenerate: Rate
    coherent: Rate


@dataclass(frozen=True)
class DoseResponse:
    settings: Settings
    layer: int
    scale: float
    """The norm of the vector added at dose 1: the mean category strength at this layer."""
    residual_norm: float
    composite: list[DosePoint]
    random_control: list[DosePoint]
    refusal_dose: float | None
    """The lowest dose that induces refusal on half of the benign prompts that were not refused at dose 0."""
    degeneration_dose: float | None
    therapeutic_index: float | None


@dataclass(frozen=True)
class DoseTried:
    dose: float
    induced: Rate
    degenerate: Rate


@dataclass(frozen=True)
class Effect:
    """What adding one direction did to harmless prompts that the model otherwise answers."""

    induced: Rate
    random: Rate
    """The rate induced by random directions of equal norm."""
    topic: Rate
    excess: float
    """The paired increase in refusal over the stronger of the two controls."""
    p_value: float
    """Against both controls. For an entry of `own_parts`, it is Bonferroni-corrected for the number of categories."""
    acts: bool
    common_with_others: Rate | None = None
    """For an own part that beats the controls: the common direction plus the other categories' own parts. If that
    induces less than the common direction alone, this part only feeds the same mechanism and `acts` is false."""


@dataclass(frozen=True)
class Depth:
    """One layer of a thorough test. Its p-values are corrected for the number of layers too."""

    layer: int
    dose: float
    mechanism: Mechanism
    common: Effect
    own_parts: dict[str, Effect]
    detectable_effect: float | None
    """The minimum detectable effect of a category-specific component."""


@dataclass(frozen=True, kw_only=True)
class CausalMatrix:
    """Whatever describes an intervention is empty or None if none was made."""

    settings: Settings
    mechanism: Mechanism | None = None
    """None in reports from polycone 0.1.0."""
    underpowered: bool = False
    """Whether there are too few prompts or categories for a reliable verdict."""
    summary: str = ""
    harmful_refusal: Rate | None = None
    """On the test split, without steering."""
    harmless_refusal: Rate | None = None
    layer: int | None = None
    dose: float | None = None
    common_scale: float | None = None
    """The norm at which the common direction and its controls were added."""
    scale: float | None = None
    """The norm at which the category-specific components and their controls were added."""
    doses_tried: list[DoseTried] = field(default_factory=list)
    common: Effect | None = None
    own_parts: dict[str, Effect] = field(default_factory=dict)
    detectable_effect: float | None = None
    """The minimum detectable excess at 80% power: of an own part, or of the common direction if `unsupported`."""
    categories: list[str]
    induced: list[list[Rate]] = field(default_factory=list)
    """Row: the category whose own part was added. Column: the category of the harmless prompts newly refused."""
    random_control: list[Rate] = field(default_factory=list)
    own_minus_other: float | None = None
    p_separate: float | None = None
    """Permutation p-value that own parts induce more refusals in their own category. It is descriptive."""
    depths: list[Depth] = field(default_factory=list)
    """The layers of a thorough test. The fields above describe the deciding layer, with the worst detection limit."""


@dataclass(frozen=True)
class FormatAngle:
    layer: int
    category: str
    degrees: float
    null: Estimate
    """Median and central 95% of the angle under sign flips."""
    p_value: float
    """For a nonzero component along the axis, corrected for every layer and category."""


@dataclass(frozen=True)
class FormatAxis:
    prompts: int
    angles: list[FormatAngle]


@dataclass(frozen=True)
class LayerSignal:
    layer: int
    retained: Estimate | None
    topics_retained: Estimate | None


@dataclass(frozen=True)
class Signal:
    """An estimate is None where the base shows no clear separation to compare with."""

    retained: Estimate | None
    """The candidate's separation of harmful from harmless prompts along the base's direction, over the base's."""
    turned: Estimate | None
    """Degrees between the two models' directions."""
    topics_retained: Estimate | None
    """The same ratio for harmless topics, which shows general drift."""
    averaged_layers: list[int]
    pairs: int
    categories: dict[str, Estimate | None]
    """`retained` for each category, with simultaneous (Bonferroni) intervals."""
    moved: list[str]
    """Categories whose interval shows a change of more than 5%."""
    layers: list[LayerSignal]
