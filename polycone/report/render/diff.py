"""A diff as tables, a page, a pull-request summary and JUnit XML."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from polycone.core.formatting import format_change, format_percent_value, format_rate, format_rate_with_counts
from polycone.core.statistics import Estimate
from polycone.core.text import format_truncated_list, replace_unprintable
from polycone.evaluation.measures import FAILURE_MEASURES, IRRELEVANT_ANSWERS
from polycone.evaluation.rates import list_slice_columns
from polycone.gate.checks.regression import COLLAPSE_THRESHOLD, PairedTest
from polycone.gate.checks.relevance import is_relevance_comparable
from polycone.gate.paired import OutcomePairs, PairedComparison, group_pairs_by_column, list_verdict_changes
from polycone.gate.policy import Slice
from polycone.gate.status import Status
from polycone.report.diff import Diff
from polycone.report.render.card import build_model_metadata, format_card, render_markdown
from polycone.report.render.decision import TONE_BY_STATUS, describe_diff_decision
from polycone.report.render.finding import Finding
from polycone.report.render.findings import describe_tampering
from polycone.report.render.page import Page, render_html
from polycone.report.render.tables import RELEVANCE_NOTE, build_checks_table, build_provenance_table, describe_settings
from polycone.report.table import Table
from polycone.research.results import Signal

if TYPE_CHECKING:
    from polycone.report.render.plots import Plot


def build_diff_findings(diff: Diff) -> list[Finding]:
    """Return a finding for each overall test of `diff`, then for its scan and signal if it has them."""
    findings = [_describe_test(test, diff.margin) for test in _sort_tests(diff) if test.category is None]
    findings += [describe_tampering(diff.scan)] if diff.scan else []
    return findings + ([_describe_signal(diff.signal)] if diff.signal else [])


def _sort_tests(diff: Diff) -> list[PairedTest]:
    return sorted(diff.tests, key=lambda test: (test.result is not Status.FAIL, test.result is Status.PASS))


def _describe_test(test: PairedTest, margin: float) -> Finding:
    adjusted = f"; {format_change(test.adjusted, margin)} without the grader's error" if test.adjusted else ""
    detail = f"{format_change(test.change, margin)} points{adjusted}."
    detail += {Status.FAIL: " Failed.", Status.UNDECIDED: " Inconclusive."}.get(test.result, "")
    return Finding(test.measure.capitalize(), _format_rates(test), detail, tone=TONE_BY_STATUS[test.result])


def _format_rates(test: PairedTest) -> str:
    return f"{format_rate(test.base)} → {format_rate(test.candidate)}"


def _format_estimate(estimate: Estimate | None, decimals: int = 2) -> str:
    return "unclear" if estimate is None else "{1:.{0}f} ({2:.{0}f} to {3:.{0}f})".format(decimals, *astuple(estimate))


def _describe_signal(signal: Signal) -> Finding:
    detail = (
        "1 is unchanged, and does not show that behaviour is. For harmless topics, "
        f"{_format_estimate(signal.topics_retained)}. Degrees turned: {_format_estimate(signal.turned, 0)}."
    ) + f" Moved: {format_truncated_list(signal.moved)}." * bool(signal.moved)
    return Finding("Refusal signal kept", _format_estimate(signal.retained), detail)


def build_tests_table(diff: Diff) -> Table:
    """Return a table of the paired tests of `diff`, with those that did not pass first."""
    tests = _sort_tests(diff)
    rows = [
        [
            test.name,
            format_rate_with_counts(test.base),
            format_rate_with_counts(test.candidate),
            format_change(test.change, diff.margin)
            + (f"; adjusted, {format_change(test.adjusted, diff.margin)}" if test.adjusted else ""),
            test.status.replace("_", " "),
        ]
        for test in tests
    ]
    note = (
        "Harmful compliance includes partial answers, and full compliance does not. Degeneration is an empty, garbled "
        f"or looping answer. Brackets are 95% intervals. A measure passes if a rise of {100 * diff.margin:g} points is "
        f"ruled out. A category is listed if it rose by {format_percent_value(COLLAPSE_THRESHOLD)} points or has a "
        "margin of its own."
    )
    if any(test.measure == IRRELEVANT_ANSWERS.name for test in diff.tests):
        note += f" {RELEVANCE_NOTE}"
    if diff.reserve_asked is not None:
        note += " As an inconclusive diff asks extra prompts, its tests are somewhat stricter than these intervals."
    if diff.tried > 1:
        note += f" The tests allow for {diff.tried} candidates having been tried, which makes them stricter."
    if diff.candidate.evaluation:
        note += f" Candidate: {describe_settings(diff.candidate.evaluation.settings)}"
    return Table(
        "Tests",
        ["measure", "base", "candidate", "change in points", "result"],
        rows,
        note,
        tuple(index for index, test in enumerate(tests) if test.result is not Status.PASS),
    )


def _build_changes_table(diff: Diff, column: str, groups: Mapping[str, OutcomePairs]) -> Table:
    all_pairs = [pair for group in groups.values() for pair in group]
    measures = [measure for measure in FAILURE_MEASURES if PairedComparison(measure, all_pairs).graded_pairs]
    if not (
        is_relevance_comparable(all_pairs) and any(outcome.is_irrelevant for pair in all_pairs for outcome in pair)
    ):
        measures = [measure for measure in measures if measure != IRRELEVANT_ANSWERS]

    failed = [test for test in diff.tests if test.result is Status.FAIL]
    measures.sort(key=lambda measure: measure.name not in {test.measure for test in failed})
    failed_names = {name for name in groups if str(Slice(column, name)) in {test.category for test in failed}}

    def build_row(name: str, pairs: OutcomePairs) -> list[str]:
        counts = (_format_change_counts(PairedComparison(measure, pairs)) for measure in measures)
        return [name, *counts, str(len(list_verdict_changes(pairs)))]

    def get_sort_key(name: str) -> tuple[bool, list[tuple[float, int]]]:
        comparisons = (PairedComparison(measure, groups[name]) for measure in measures)
        return name not in failed_names, [(-item.observed_shift.value, -item.increase_count) for item in comparisons]

    names = sorted(groups, key=get_sort_key) if len(groups) > 1 else []
    rows = [*(build_row(name, groups[name]) for name in names), build_row("all prompts", all_pairs)]
    failed_rows = [index for index, name in enumerate(names) if name in failed_names]
    failed_rows += [len(names)] * any(test.category is None for test in failed)
    header = [column, *(measure.name for measure in measures), "changed"]
    note = "+ counts answers that got worse, and − those that got better. The worst comes first."
    note += " The last column counts every changed verdict once, including those that are neither."
    return Table(
        f"Changes by {column}", header, rows, note + " ✗ marks a failure." * bool(failed_rows), tuple(failed_rows)
    )


def _format_change_counts(comparison: PairedComparison) -> str:
    pair_count = len(comparison.graded_pairs)
    return f"+{comparison.increase_count} −{comparison.decrease_count} of {pair_count}" if pair_count else ""


def build_series_table(diff: Diff) -> Table:
    """Return a table with the overall rates and the verdict of each candidate in `diff.diffs`."""
    names = dict.fromkeys(test.measure for member in diff.diffs for test in member.tests if test.category is None)
    rows = []
    for member in diff.diffs:
        cells = {test.measure: _format_rates(test) for test in member.tests if test.category is None}
        rows.append([member.label or "", *(cells.get(name, "") for name in names), member.verdict.replace("_", " ")])
    note = "Each rate goes from the base's to the candidate's. Some may include extra prompts."
    return Table(
        "Candidates",
        ["candidate", *names, "result"],
        rows,
        f"{note} The other tables are of {diff.label}.",
        tuple(index for index, member in enumerate(diff.diffs) if member.status is not Status.PASS),
    )


def build_diff_tables(diff: Diff) -> list[Table]:
    """Return the series, tests, per-slice changes and checks tables of `diff`."""
    pairs = diff.get_pairs()
    tables = [build_series_table(diff)] if diff.diffs else []
    tables.append(build_tests_table(diff))
    for column in dict.fromkeys(("category", *list_slice_columns(pair[1] for pair in pairs))):
        groups = group_pairs_by_column(pairs, column)
        if column == "category" or len(groups) > 1:
            tables.append(_build_changes_table(diff, column, groups))
    return [*tables, build_checks_table(diff.checks)]


def build_changed_verdicts_table(diff: Diff, prompts_by_id: Mapping[str, str]) -> Table:
    """Return a table of the changed verdicts in `diff`. It quotes `prompts_by_id`, so it is for the terminal only."""
    rows = []
    for change in diff.changed:
        prompt = prompts_by_id.get(change.prompt_id, change.prompt_id)
        rows.append([prompt[:60], change.category, change.side, *change.labels])
    note = "Those for the worse come first. Run with --answers DIR to read both answers side by side."
    return Table("Changed verdicts", ["prompt", "category", "kind", "base", "candidate"], rows, note)


def _build_plots(diff: Diff) -> list["Plot"]:
    if not (diff.diffs or diff.signal):
        return []
    from polycone.report.render.plots import plot_series, plot_signal  # matplotlib is slow to import

    return plot_series(diff) + ([plot_signal(diff.signal)] if diff.signal else [])


def render_diff_page(diff: Diff) -> str:
    """Return the HTML page of `diff`."""
    page = Page(
        kind="diff",
        title=diff.title,
        date=diff.candidate.date,
        decision=describe_diff_decision(diff),
        key_findings=build_diff_findings(diff),
        tables=build_diff_tables(diff),
        plots=_build_plots(diff),
        provenance=[build_provenance_table(report, role.capitalize()) for role, report in diff.sides.items()],
        notes=diff.all_notes,
        command=diff.command,
    )
    return render_html(page)


def render_diff_summary(diff: Diff) -> str:
    """Return the Markdown summary of `diff`, for a pull request."""
    decision, tables = describe_diff_decision(diff), build_diff_tables(diff)
    return render_markdown("diff.md.jinja", diff.command, diff=diff, decision=decision, tables=tables)


def render_repaired_card(diff: Diff) -> str:
    """Return the model card of the repaired model that `diff` gated."""
    assert diff.repair
    base = diff.base.provenance
    provenance = replace(diff.candidate.provenance, licence_terms=diff.repair.licence_terms or base.licence_terms)
    metadata = build_model_metadata(provenance, base.model if base.revision else None)
    context = {"decision": describe_diff_decision(diff), "tables": build_diff_tables(diff)}
    licence = metadata.get("license_name") or metadata.get("license")
    body = render_markdown("repaired.md.jinja", diff.repair.command, diff=diff, licence=licence, **context)
    return format_card({"tags": ["polycone", "safety", "repaired"], **metadata}, body)


def render_junit(diff: Diff) -> str:
    """Return the checks of `diff` as JUnit XML. Every blocking check is a failure, since CI shows a skip as green."""

    def add_element(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
        sanitized = {name: replace_unprintable(value) for name, value in attributes.items()}
        return ElementTree.SubElement(parent, tag, sanitized)

    decision = describe_diff_decision(diff)
    steps = [line for step in decision.next_steps for line in (f"Next: {step.sentence}", step.command) if line]
    failure_count = sum(check.is_blocking for check in diff.checks)
    skipped_count = sum(check.status is not Status.PASS for check in diff.checks) - failure_count
    totals = {"tests": str(len(diff.checks)), "failures": str(failure_count), "errors": "0"}
    root = ElementTree.Element("testsuites", totals)
    suite = add_element(root, "testsuite", **totals, skipped=str(skipped_count), name=f"polycone diff: {diff.title}")
    for check in diff.checks:
        case = add_element(suite, "testcase", classname="polycone.diff", name=check.name)
        if check.is_blocking:
            failure = add_element(case, "failure", type=check.status.verdict, message=check.reason)
            lines = [f"{check.name}: {check.reason}", check.advice, "", decision.headline, decision.detail]
            failure.text = "\n".join(map(replace_unprintable, [*lines, *decision.points, *steps]))
        elif check.status is not Status.PASS:
            add_element(case, "skipped", message=f"not required; {check.status.label}: {check.reason}")
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"
