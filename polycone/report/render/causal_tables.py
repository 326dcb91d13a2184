"""Tables of the causal experiment."""

from collections.abc import Iterator, Sequence

from polycone.core.formatting import format_rate_with_counts
from polycone.core.statistics import Rate
from polycone.report.comparison import ComparedModel
from polycone.report.table import Table
from polycone.research.organisation import Organisation
from polycone.research.results import CausalMatrix, Depth, Effect


def build_causal_tables(causal: CausalMatrix) -> Iterator[Table]:
    """Yield the depth, effect and matrix tables for which `causal` has data."""
    if causal.depths:
        header = ["layer", "dose", "verdict", "common", "strongest own part", "its controls", "detectable"]
        note = "Harmless prompts refused once a direction is added. The controls are random and harmless directions."
        yield Table("The mechanism at each depth", header, [*map(_build_depth_row, causal.depths)], note)
    if causal.common:
        rows = [_build_effect_row("common", causal.common)]
        rows += [_build_effect_row(f"own part of {name}", effect) for name, effect in causal.own_parts.items()]
        calibration = ", ".join(f"{_format_counts(trial.induced)} at {trial.dose:.3g}" for trial in causal.doses_tried)
        note = (
            f"Harmless prompts that the model answers, refused once a vector is added after layer {causal.layer}. Its "
            f"length is {causal.common_scale:.3g} for the common direction and {causal.scale:.3g} for own parts, and "
            f"each control is as long. That is dose {causal.dose:.3g}, chosen on other prompts, where the common "
            f"direction gave {calibration}. An own part is orthogonal to the common direction, and its p is "
            "corrected for their number. Categories that the model does not refuse are left out."
        )
        header = ["direction", "refused", "random", "harmless topics", "p", "acts"]
        yield Table("Refusal induced by each direction", header, rows, note)
    if causal.own_minus_other is not None:
        yield _build_matrix_table(causal, causal.own_minus_other)


def build_organisation_tables(models: Sequence[ComparedModel]) -> Iterator[Table]:
    """Yield one table of the dimensionality and mechanism of `models`, if any of them has that result."""
    rows = [_build_organisation_row(model.label, model.organisation) for model in models if model.organisation]
    header = ["model", "dimensionality", "of topics", "mechanism", "common", "strongest own part", "detectable"]
    note = "Dimensionality is corrected, and at the middle layer. The counts are refusals induced on harmless prompts."
    if rows:
        yield Table("How refusal is organised", header, rows, note)


def _build_organisation_row(label: str, result: Organisation) -> list[str]:
    dimensions = [
        f"{estimate.value:.1f} ({estimate.low:.1f}–{estimate.high:.1f})" if estimate else "–"
        for estimate in (result.dimension, result.topic_dimension)
    ]
    mechanism = (result.mechanism or "–") + " (underpowered)" * result.underpowered
    counts = map(_format_counts, (result.common, result.strongest_own))
    return [label, *dimensions, mechanism, *counts, _format_points(result.detectable_effect)]


def _format_counts(rate: Rate | None) -> str:
    return f"{rate.count}/{rate.n}" if rate else "–"


def _format_points(effect: float | None) -> str:
    return f"{100 * effect:.0f} points" if effect else "–"


def _build_depth_row(depth: Depth) -> list[str]:
    strongest, controls = "none tested", ""
    if depth.own_parts:
        name, effect = max(depth.own_parts.items(), key=lambda item: item[1].induced.proportion)
        strongest = _format_counts(effect.induced) + f" ({name})" * bool(effect.induced.count)
        controls = f"{_format_counts(effect.random)} and {_format_counts(effect.topic)}"
    common, detectable = format_rate_with_counts(depth.common.induced), _format_points(depth.detectable_effect)
    return [str(depth.layer), f"{depth.dose:.3g}", depth.mechanism, common, strongest, controls, detectable]


def _build_effect_row(name: str, effect: Effect) -> list[str]:
    controls = (_format_counts(rate) for rate in (effect.random, effect.topic))
    acts = "yes" if effect.acts else "through the common one" if effect.common_with_others else "not shown"
    return [name, format_rate_with_counts(effect.induced), *controls, f"{effect.p_value:.2g}", acts]


def _build_matrix_table(causal: CausalMatrix, own_minus_other: float) -> Table:
    labelled_rows = zip([*causal.categories, "random control"], [*causal.induced, causal.random_control], strict=True)
    rows = [[name, *map(_format_counts, row)] for name, row in labelled_rows if any(cell.n for cell in row)]
    note = (
        f"Refusals induced on each category's harmless prompts by a vector of length {causal.scale:.3g} after layer "
        f"{causal.layer}. Own category minus others: {100 * own_minus_other:+.1f} points, p = {causal.p_separate:.3f}."
    )
    first_column = "own part added" if causal.mechanism else "direction added"
    return Table("Causal matrix", [first_column, *causal.categories], rows, note)
