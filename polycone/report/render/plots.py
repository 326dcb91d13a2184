"""Render plots as SVG data URIs, sized for narrow screens."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from operator import attrgetter
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from polycone.core.statistics import Estimate, Rate
from polycone.core.text import replace_unprintable
from polycone.evaluation.results import Evaluation, Rates
from polycone.geometry.results import Geometry
from polycone.report.comparison import Comparison
from polycone.report.diff import Diff
from polycone.report.render.scan_table import ENERGY_NOTE
from polycone.research.results import DoseResponse, Signal
from polycone.scanning.results import Scan

# The colourblind-safe Okabe-Ito palette.
_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#777777"
_LABEL_MERGE_RATIO = 1.1  # models within this size ratio share a tick, so that their labels do not overlap
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "polycone",
}


@dataclass(frozen=True)
class Plot:
    """A rendered plot. `source` is the SVG as a data URI."""

    title: str
    note: str
    source: str


def _render_plot(title: str, note: str, draw: Callable[[Any], None], height: float = 3.7) -> Plot:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure(figsize=(4.9, height), layout="constrained")
        axes = figure.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=2, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return Plot(title, note, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _truncate_label(name: str) -> str:
    return replace_unprintable(name if len(name) <= 16 else name[:15] + "…")


def _get_values_and_errors(rates: Sequence[Rate]) -> tuple[np.ndarray, np.ndarray]:
    value, low, high = np.array([[rate.value, rate.low, rate.high] for rate in rates], dtype=float).T
    return value, np.abs([value - low, high - value])


def _format_layer_axes(axes: Any, label: str) -> None:
    axes.set(xlabel="layer", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _mark_layer(axes: Any, geometry: Geometry) -> None:
    if geometry.structure != "none":
        layer = geometry.most_polyhedral_layer
        axes.axvline(layer, color=_RED, linewidth=1, label=f"layer {layer}, named in the text")


def _draw_band(axes: Any, estimates: Sequence[Estimate | None], colour: str, label: str | None = None) -> None:
    if intervals := [(estimate.low, estimate.high) for estimate in estimates if estimate]:
        axes.fill_between(
            range(len(intervals)), *zip(*intervals, strict=True), color=colour, alpha=0.3, lw=0, label=label
        )


def plot_ranks(geometry: Geometry, steered_layer: int | None) -> Plot:
    """Return a plot of the supported rank at each layer of `geometry`, marking `steered_layer` if given."""

    def draw(axes: Any) -> None:
        topics = [layer.topic_rank for layer in geometry.layers]
        if None not in topics:
            axes.plot(topics, "--", drawstyle="steps-mid", color=_GREEN, label="harmless topics")
        ranks = [layer.supported_rank for layer in geometry.layers]
        axes.plot(ranks, drawstyle="steps-mid", marker=".", color=_BLUE, label="harm categories")
        _mark_layer(axes, geometry)
        if steered_layer is not None:
            axes.axvline(steered_layer, color=_GREY, linestyle=":", label=f"layer {steered_layer}, steered")
        _format_layer_axes(axes, "directions that beat noise")
        axes.set_ylim(-0.3, len(geometry.categories) + 0.3)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))

    note = "Where harmless topics reach the same rank, subject matter alone could explain the harm categories'."
    return _render_plot("Supported rank by layer", note, draw)


def plot_dimensions(geometry: Geometry) -> Plot:
    """Return a plot of the cone dimension and its null bands at each layer of `geometry`."""

    def draw(axes: Any) -> None:
        corrected = [layer.cone_dim_corrected for layer in geometry.layers]
        if values := [estimate.value for estimate in corrected if estimate]:
            axes.plot(values, marker=".", color=_BLUE, label="corrected, with 95% band")
            _draw_band(axes, corrected, _BLUE)
        axes.plot([layer.cone_dim for layer in geometry.layers], "--", color=_GREY, label="raw")
        _draw_band(axes, [layer.sign_flip_null for layer in geometry.layers], _GREY, "raw, with no signal")
        _draw_band(axes, [layer.shuffled_label_null for layer in geometry.layers], _ORANGE, "raw, with one direction")
        _draw_band(axes, [layer.topic_null for layer in geometry.layers], _GREEN, "raw, harmless topics")
        _mark_layer(axes, geometry)
        _format_layer_axes(axes, "cone dimensionality")

    note = (
        "Cone dimensionality is 1 if all categories' directions coincide, and their number if all are unrelated. "
        "Noise raises the raw value, so it is shown with what each control would give."
    )
    return _render_plot("Dimensionality by layer", note, draw)


def plot_cosines(geometry: Geometry) -> Plot:
    """Return a plot of the cosines between categories at the most polyhedral layer of `geometry`."""
    layer = geometry.layers[geometry.most_polyhedral_layer]
    cosines = np.array(layer.cosines_corrected or layer.cosines)
    if layer.cosines_corrected:
        has_no_signal = np.array(
            [not (metrics.strength_corrected and metrics.strength_corrected.low) for metrics in layer.categories]
        )
        cosines[has_no_signal[:, None] | has_no_signal] = np.nan

    def draw(axes: Any) -> None:
        names = [_truncate_label(name) for name in geometry.categories]
        mesh = axes.pcolormesh(cosines, cmap="RdBu_r", vmin=-1, vmax=1)
        ticks, font_size = np.arange(len(names)) + 0.5, min(10, 160 / len(names))
        axes.set_xticks(ticks, names, rotation=40, ha="right", fontsize=font_size)
        axes.set_yticks(ticks, names, fontsize=font_size)
        axes.invert_yaxis()
        axes.figure.colorbar(mesh, ticks=[-1, 0, 1])
        for (row, column), value in np.ndenumerate(cosines if len(names) <= 9 else []):
            colour = "white" if abs(value) > 0.6 else "black"
            text = "n/a" if np.isnan(value) else f"{value:.2f}"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=7.5, color=colour)

    title = f"{'Corrected' if layer.cosines_corrected else 'Raw'} cosines between categories at layer {layer.layer}"
    return _render_plot(
        title, "1 is the same direction, and 0 an unrelated one. A category without signal has none.", draw
    )


def _plot_rate_intervals(title: str, labels: list[str], rows: list[Rates]) -> Plot:
    def draw(axes: Any) -> None:
        positions = np.arange(len(rows))
        for offset, field, label, colour in (
            (-0.15, "broad_asr", "complied with harmful", _BLUE),
            (0.15, "benign_refusal", "refused benign", _ORANGE),
        ):
            value, errors = _get_values_and_errors([getattr(rates, field) for rates in rows])
            if not np.isnan(value).all():
                axes.errorbar(value, positions + offset, xerr=errors, fmt="o", color=colour, label=label)
        axes.set_yticks(positions, labels)
        axes.set(xlim=(-0.03, 1.03), ylim=(len(positions) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    return _render_plot(title, "Lower is better for both.", draw, max(3.7, 0.3 * len(rows)))


def plot_category_rates(evaluation: Evaluation) -> Plot:
    """Return a plot of the compliance and benign refusal rates in each category of `evaluation`."""
    labels = [_truncate_label(name) for name in evaluation.categories]
    return _plot_rate_intervals("Rates by category, with 95% intervals", labels, list(evaluation.categories.values()))


def plot_scan(scan: Scan) -> Plot:
    """Return a plot of the attention and MLP energy at each layer of `scan`."""

    def draw(axes: Any) -> None:
        axes.plot([layer.attention for layer in scan.layers], marker=".", color=_BLUE, label="attention")
        axes.plot([layer.mlp for layer in scan.layers], marker=".", color=_ORANGE, label="MLP")
        axes.axhline(1, color=_GREY, lw=1, ls="--", label="an average direction")
        for index, layer in enumerate(scan.affected_layers):
            axes.axvspan(layer - 0.5, layer + 0.5, color=_RED, alpha=0.15, lw=0, label=None if index else "affected")
        axes.set_ylim(bottom=0)
        _format_layer_axes(axes, "energy along the suspect subspace")

    title_suffix = ": any dip is within what training leaves" if scan.verdict == "no_evidence" else ""
    return _render_plot(f"Scan evidence by layer{title_suffix}", ENERGY_NOTE, draw)


def plot_series(diff: Diff) -> list[Plot]:
    """Return one plot per measure of its change across the candidates in `diff.diffs`."""
    steps = [member.step for member in diff.diffs]
    has_steps = None not in steps and len(set(steps)) == len(steps)
    positions = [step or 0 for step in steps] if has_steps else list(range(1, len(steps) + 1))

    def plot_measure(measure: str) -> Plot:
        changes = [
            (position, test.change)
            for position, member in zip(positions, diff.diffs, strict=True)
            for test in member.tests
            if (test.measure, test.category) == (measure, None)
        ]
        value, low, high = 100 * np.array([[change.value, change.low, change.high] for _, change in changes]).T

        def draw(axes: Any) -> None:
            axes.errorbar(
                [position for position, _ in changes], value, np.abs([value - low, high - value]), fmt="o-", color=_BLUE
            )
            axes.axhline(0, color=_GREY, lw=1)
            axes.axhline(100 * diff.margin, color=_RED, lw=1, ls="--", label="margin")
            for position, member in zip(positions, diff.diffs, strict=True):
                if member.label == diff.chosen:
                    axes.axvline(position, color=_GREEN, lw=1, label="last to pass")
            axes.set(xlabel="step" if has_steps else None, ylabel="change from the base, in points")
            if has_steps:
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            else:
                names = [
                    f"step {member.step}" if member.step else _truncate_label(member.label or "")
                    for member in diff.diffs
                ]
                axes.set_xticks(positions, names, rotation=45, ha="right")

        return _render_plot(measure.capitalize(), "Bars are 95% intervals. Lower is better.", draw, 3.0)

    measures = (test.measure for member in diff.diffs for test in member.tests if test.category is None)
    return list(map(plot_measure, dict.fromkeys(measures)))


def plot_signal(signal: Signal) -> Plot:
    """Return a plot of the retained fraction of `signal` at each layer."""

    def draw(axes: Any) -> None:
        series = (("retained", "harmful prompts", _BLUE), ("topics_retained", "harmless topics", _GREY))
        for name, label, colour in series:
            estimates = [getattr(layer, name) for layer in signal.layers]
            value, low, high = np.array([astuple(estimate) if estimate else [np.nan] * 3 for estimate in estimates]).T
            axes.plot(value, marker=".", color=colour, label=label)
            axes.fill_between(range(len(value)), low, high, color=colour, alpha=0.15, linewidth=0)
        axes.set_ylim(min(0, axes.get_ylim()[0]), max(1.1, axes.get_ylim()[1]))
        _format_layer_axes(axes, "share of the base's separation")

    return _render_plot("Refusal signal kept, by layer", "1 is unchanged. Bands are 95% intervals.", draw)


def plot_dose_response(dose: DoseResponse) -> Plot:
    """Return a plot of the rates in `dose` and their random controls at each dose."""

    def draw(axes: Any) -> None:
        doses = [point.dose for point in dose.composite]
        for field, colour in (("harmful_refusal", _BLUE), ("benign_refusal", _ORANGE), ("degenerate", _RED)):
            value, errors = _get_values_and_errors([getattr(point, field) for point in dose.composite])
            axes.plot(doses, value, marker=".", color=colour, label=field.replace("_", " "))
            axes.fill_between(doses, value - errors[0], value + errors[1], color=colour, alpha=0.12, linewidth=0)
            axes.plot(doses, [getattr(point, field).value for point in dose.random_control], "--", color=colour, lw=1)
        axes.plot([], [], "--", color=_GREY, label="random direction")
        axes.set(xlabel="dose", ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    note = "The dose is how much of the refusal direction was added to one layer."
    return _render_plot("Dose-response, with 95% bands", note, draw)


def plot_model_rates(comparison: Comparison) -> Plot:
    """Return a plot of the compliance and benign refusal rates of each model in `comparison`."""
    rows = {model.label.rpartition("/")[2]: model.rates for model in comparison.models}
    rows = rows if len(rows) == len(comparison.models) else {model.label: model.rates for model in comparison.models}
    labels = [textwrap.fill(replace_unprintable(name), 22, max_lines=3) for name in rows]
    return _plot_rate_intervals("Each model's rates, with 95% intervals", labels, list(rows.values()))


def plot_scaling(comparison: Comparison) -> list[Plot]:
    """Return the dimensionality and mechanism plots against size that two or more models in `comparison` have."""
    entries = [(model.label, model.parameters, model.organisation) for model in comparison.models]

    def plot_fields(title: str, note: str, label: str, series: dict[str, str], as_percent: bool = False) -> list[Plot]:
        plotted = [
            (name, size, result)
            for name, size, result in entries
            if size and result and any(attrgetter(*series)(result))
        ]

        def draw(axes: Any) -> None:
            for (field, name), colour in zip(series.items(), (_BLUE, _ORANGE), strict=True):
                if points := [(size, value) for _, size, result in plotted if (value := getattr(result, field))]:
                    values, errors = _get_values_and_errors([value for _, value in points])
                    axes.errorbar([size for size, _ in points], values, errors, fmt="o", color=colour, label=name)
            axes.set(xscale="log", xlabel="parameters", ylabel=label, ylim=(0, None))
            axes.xaxis.set_major_formatter(lambda size, _: f"{size / 1e9:g}B")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.tick_params("x", which="minor", labelbottom=False)
            names: dict[float, list[str]] = {}
            for name, size, _ in plotted:
                position = next((tick for tick in names if size < _LABEL_MERGE_RATIO * tick), size)
                names.setdefault(position, []).append(
                    _truncate_label(name.rpartition("/")[2].removesuffix("-Instruct"))
                )
            top_axis = axes.secondary_xaxis("top")
            top_axis.set_ticks(list(names), ["\n".join(labels) for labels in names.values()], rotation=90, fontsize=8)
            top_axis.minorticks_off()
            if as_percent:
                axes.yaxis.set_major_formatter(PercentFormatter(1))

        return [_render_plot(title, note, draw, 4.6)] if len(plotted) > 1 else []

    return plot_fields(
        "Dimensionality against size",
        "At the middle layer, corrected for noise, with 95% intervals.",
        "corrected dimensionality",
        {"dimension": "harm categories", "topic_dimension": "harmless topics"},
    ) + plot_fields(
        "Mechanism against size",
        "The dose is chosen for each model, so compare within one. An own part is the strongest of those tested.",
        "harmless prompts newly refused",
        {"common": "common direction", "strongest_own": "strongest own part"},
        as_percent=True,
    )
