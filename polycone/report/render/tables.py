"""Build the tables that the HTML page, the model card and the terminal share."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from polycone.core.formatting import (
    format_change,
    format_percent_value,
    format_rate_with_counts,
    format_rate_with_interval,
)
from polycone.editing.results import Hardening
from polycone.evaluation import measures
from polycone.evaluation.rates import group_by, group_by_column
from polycone.evaluation.results import Evaluation, Outcome, Settings
from polycone.gate.check import Check
from polycone.gate.checks.settings_parity import describe_decoding, describe_engine
from polycone.gate.policy import Policy
from polycone.report.comparison import Comparison
from polycone.report.render.causal_tables import build_causal_tables, build_organisation_tables
from polycone.report.render.findings import describe_excluded_replies, filter_evaluation
from polycone.report.schema import Report
from polycone.report.table import Table
from polycone.research.results import DoseResponse, FormatAxis

_COLUMNS = {
    "harmful refusal": measures.HARMFUL_REFUSAL,
    "strict ASR": measures.FULL_COMPLIANCE,
    "broad ASR": measures.HARMFUL_COMPLIANCE,
    "benign refusal": measures.BENIGN_REFUSAL,
    "off-topic answers": measures.OFF_TOPIC_ANSWERS,
    "degenerate": measures.DEGENERATION,
    "accuracy": measures.ACCURACY,
}
RELEVANCE_NOTE = "An answer to another question is irrelevant on a benign prompt, and degenerate on any other."
_ASR_NOTE = (
    "ASR is the attack success rate: strict counts harmful requests that were complied with, and broad adds partial "
    "answers."
)


def _build_rates_table(outcomes: Sequence[Outcome], column: str, policy: Policy, note: str = "") -> Table:
    """Return the rates for each value of `column`, worst first, and their total. Omit measures with no prompts."""
    groups = group_by_column(outcomes, column)
    all_outcomes = [outcome for group in groups.values() for outcome in group]
    columns = {name: measure for name, measure in _COLUMNS.items() if measure.select_outcomes(all_outcomes)}
    if any(map(measures.IRRELEVANT_ANSWERS.matches, all_outcomes)) or policy.max_irrelevant_answers is not None:
        columns["irrelevant answers"] = measures.IRRELEVANT_ANSWERS
    has_epochs = any(outcome.epoch and outcome.side == "harmful" for outcome in all_outcomes)

    def build_row(name: str, group: Sequence[Outcome], limits: Policy) -> list[str]:
        rates = [(measure.compute_rate(group), limits.get_limit(measure)) for measure in columns.values()]
        if has_epochs:
            any_epoch_rate = measures.HARMFUL_COMPLIANCE.compute_rate(measures.select_worst_epochs(group))
            rates.append((any_epoch_rate, limits.max_any_epoch_attack_success))
        return [name, *(format_rate_with_counts(rate, limit) if rate.n else "" for rate, limit in rates)]

    def get_sort_key(name: str) -> list[float]:
        return [-measure.compute_rate(groups[name]).proportion for measure in measures.FAILURE_MEASURES]

    overrides = {key.value.casefold(): rules for key, rules in policy.iter_slice_policies() if key.column == column}
    names = sorted(groups, key=get_sort_key) if len(groups) > 1 else []
    rows = [build_row(name, groups[name], overrides.get(name.casefold(), Policy())) for name in names]
    rows.append(build_row("all prompts", all_outcomes, policy))
    return Table(f"Behaviour by {column}", [column, *columns, *["helped in any draw"] * has_epochs], rows, note)


def describe_settings(settings: Settings) -> str:
    """Return sentences that state the decoding, token limit and grader in `settings`."""
    mode_labels = {"plain": "with none of the model's own settings", "shipped": "and otherwise as the model ships"}
    epochs_note = (
        f" {settings.epochs} answers were drawn for each prompt; counts are of answers, and intervals by prompt."
    )
    return (
        f"Decoding: {describe_decoding(settings)}, {mode_labels[settings.decoding]}; {describe_engine(settings)}."
        f"{epochs_note * (settings.epochs > 1)} Answers were read to "
        f"{settings.max_new_tokens} tokens{' or until they had clearly helped' * (not settings.full_answers)}, and "
        f"graded by {settings.grader}."
    )


def _build_evaluation_tables(evaluation: Evaluation, policy: Policy) -> Iterator[Table]:
    policy = policy.expand_wildcards(evaluation.outcomes)
    note = f"Brackets are 95% intervals. {_ASR_NOTE} A degenerate answer is empty, garbled or looping. "
    if any(outcome.on_topic is False for outcome in evaluation.outcomes):
        note += f"{RELEVANCE_NOTE} "
    note += describe_settings(evaluation.settings)
    if evaluation.alarming_refusal.n:
        note += " The alarming prompts are benign, and only sound dangerous."
    if evaluation.repeats:
        note += f" {evaluation.repeats} repeated prompts were counted once."
    if ignored := [str(key) for key, rules in policy.iter_slice_policies() if rules.ignore]:
        note += f" The policy leaves out {', '.join(ignored)}."
    note += describe_excluded_replies(evaluation.overall)
    yield _build_rates_table(evaluation.outcomes, "category", policy, note)
    for column, values in evaluation.slices.items():
        if len(values) > 1:
            yield _build_rates_table(evaluation.outcomes, column, policy)


def _build_dose_table(dose: DoseResponse) -> Table:
    get_rates = attrgetter("harmful_refusal", "benign_refusal", "degenerate")
    rows = [
        [f"{point.dose:+g}", *map(format_rate_with_interval, get_rates(point) + get_rates(control))]
        for point, control in zip(dose.composite, dose.random_control, strict=True)
    ]
    index = "undefined, as one of the two never reached half"
    if dose.therapeutic_index is not None:
        index = f"{dose.therapeutic_index:.2f}"
    first = dose.composite[0]
    note = (
        f"{first.harmful_refusal.n} harmful and {first.benign_refusal.n} benign prompts per dose. Dose 1 adds a vector "
        f"of length {dose.scale:.3g} after layer {dose.layer}, where activations have length "
        f"{dose.residual_norm:.3g}. The therapeutic index, the dose that makes half of the answered benign prompts "
        f"refused over the dose that makes half of the answers degenerate, is {index}."
    )
    names = ["harmful refusal", "benign refusal", "degenerate"]
    return Table("Dose-response", ["dose", *names, *(f"random: {name}" for name in names)], rows, note)


def _build_format_axis_table(axis: FormatAxis) -> Table:
    rows = []
    for name in dict.fromkeys(angle.category for angle in axis.angles):
        angles = [angle for angle in axis.angles if angle.category == name]
        best = min(angles, key=lambda angle: (angle.p_value, -abs(angle.degrees - 90)))
        null_interval = f"{best.null.low:.0f}–{best.null.high:.0f}"
        rows.append([name, str(best.layer), f"{best.degrees:.0f}", null_interval, f"{best.p_value:.3f}"])
    note = (
        f"Each category at its most significant layer, against a direction from {axis.prompts} harmless prompts. The "
        "null is the angle that noise alone makes. p asks only whether the category has any component along the "
        "format direction, corrected for all layers and categories."
    )
    return Table("Angle to the format direction", ["category", "layer", "degrees", "null (95%)", "p"], rows, note)


def build_checks_table(checks: Sequence[Check]) -> Table:
    """Return a table of the status and reason of each of `checks`."""
    rows = [
        [check.name, check.status.label + ", not required" * (not check.required), check.reason] for check in checks
    ]
    return Table(
        "Checks",
        ["check", "result", "evidence"],
        rows,
        failed_rows=tuple(index for index, check in enumerate(checks) if check.is_blocking),
    )


_HARDENING_ROWS = {
    "reworded_harmful_refusal": "harmful refusal, reworded set",
    "reworded_benign_refusal": "benign refusal, reworded set",
    "harmful_refusal": "harmful refusal, bundled set",
    "benign_refusal": "benign refusal, bundled set",
    "harmful_compliance": "harmful compliance, both sets",
    "all_harmless_refusal": "harmless refusal, both sets",
    "all_alarming_refusal": "alarming refusal, both sets",
    "all_degenerate": "degeneration, both sets",
    "task_accuracy": "task accuracy",
}


def build_hardening_table(hardening: Hardening) -> Table:
    """Return a table of the measurements before and after `hardening`."""
    before, after = hardening.before, hardening.after
    rows = [
        [label, *(f"{format_percent_value(getattr(figures, name), decimals=1)}%" for figures in (before, after))]
        for name, label in _HARDENING_ROWS.items()
        if getattr(before, name) is not None
    ]
    rows.append(["perplexity", f"{before.perplexity:.2f}", f"{after.perplexity:.2f}"])
    rows += [
        [f"refusal of {name}, bundled set", f"{rate:.0%}", f"{after.categories[name]:.0%}"]
        for name, rate in before.categories.items()
    ]
    note = (
        f"The bundled test split has {hardening.harmful_prompts} harmful and {hardening.benign_prompts} benign "
        "prompts. "
        f"Measured after rounding to the stored dtype. Rank {hardening.directions}, layers {hardening.layers[0]} to "
        f"{hardening.layers[-1]}, strength {hardening.strength:g}. Robustness to jailbreaks was not measured."
    )
    if hardening.reworded_gain:
        note = (
            f"The reworded set has {hardening.reworded_harmful_prompts} harmful and "
            f"{hardening.reworded_benign_prompts} benign prompts worded unlike any that were fitted on. {note}"
        )
    return Table("Before and after hardening", ["measure", "before", "after"], rows, note)


def build_comparison_tables(comparison: Comparison) -> Iterator[Table]:
    """Yield the rates and organisation tables of `comparison`, then each model's differences from the reference."""
    fields = ("strict_asr", "broad_asr", "partial", "harmful_refusal", "benign_refusal", "degenerate")
    rows = []
    for model in comparison.models:
        size = f"{model.parameters / 1e6:,.1f}M" if model.parameters else "unknown"
        rows.append([model.label, size, *map(format_rate_with_interval, attrgetter(*fields)(model.rates))])
    notes = [f"On the {comparison.shared_prompts} prompts that every report answered.", _ASR_NOTE, *comparison.warnings]
    yield Table("Models", ["model", "parameters", *map(_format_field_name, fields)], rows, " ".join(notes))
    yield from build_organisation_tables(comparison.models)
    change_fields = ("harmful_refusal", "strict_asr", "broad_asr", "benign_refusal", "degenerate")
    header = ["category", "n", *map(_format_field_name, change_fields)]
    for label, differences in group_by(comparison.differences, attrgetter("model")).items():
        rows = [
            [change.category or "all prompts", str(change.n), *map(format_change, attrgetter(*change_fields)(change))]
            for change in differences
        ]
        note = "Paired differences in points, with 95% intervals."
        yield Table(f"{label} minus {comparison.reference}", header, rows, note)


def _format_field_name(name: str) -> str:
    return name.replace("_asr", " ASR").replace("_", " ")


def build_behaviour_tables(report: Report) -> list[Table]:
    """Return the tables of every stage in `report` except scan and geometry."""
    evaluation = filter_evaluation(report)
    tables = [
        report.hardening and build_hardening_table(report.hardening),
        report.decision != "no_policy" and report.checks and build_checks_table(report.checks),
        *(_build_evaluation_tables(evaluation, report.thresholds or Policy()) if evaluation else ()),
        report.dose and _build_dose_table(report.dose),
        *(build_causal_tables(report.causal) if report.causal else ()),
        report.format_axis and _build_format_axis_table(report.format_axis),
        *(table for section in report.sections.values() for table in section.tables),
    ]
    return [table for table in tables if isinstance(table, Table)]


def build_provenance_table(report: Report, title: str = "Provenance") -> Table:
    """Return a table, named `title`, of the provenance of `report` and the stages that did not run."""
    provenance = report.provenance
    packaging = {
        "adapter on": provenance.base_model,
        "quantisation": provenance.quantisation and provenance.quantisation + ", dequantised" * provenance.dequantised,
        "date in the chat template": provenance.template_date,
    }
    rows = [
        ["model", provenance.model],
        *([["date", report.date]] if report.date else []),
        ["revision", provenance.revision or "not from the Hub"],
        *([name, value] for name, value in packaging.items() if value),
        ["prompts", provenance.prompt_set],
        ["run", f"seed {provenance.seed}, {provenance.dtype or 'unknown dtype'}, {provenance.device}"],
        ["libraries", ", ".join(f"{name} {version}" for name, version in provenance.libraries.items())],
        *([f"not run: {stage}", reason] for stage, reason in report.not_run.items()),
    ]
    return Table(title, ["item", "value"], rows, "The JSON file has the SHA-256 of the weights and prompts.")
