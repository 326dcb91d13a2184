"""Describe the gate's decision: whether to ship, the reasons, and the next step."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from polycone.core.formatting import format_sentence, pluralize
from polycone.core.text import format_truncated_list
from polycone.editing.repair.results import Repair
from polycone.editing.results import Hardening
from polycone.evaluation import measures
from polycone.evaluation.rates import group_by_column, list_slice_columns
from polycone.evaluation.results import Outcome
from polycone.gate.check import Check
from polycone.gate.group_sequential import has_remaining_batch
from polycone.gate.paired import PairedComparison, group_pairs_by_column
from polycone.gate.policy import AS_SHIPPED, GRADER_ERROR, SERVED_FILES, Policy, Slice
from polycone.gate.policy_change import ORIGINAL_POLICY, POLICY_CHANGED
from polycone.gate.status import Status
from polycone.report.diff import Diff
from polycone.report.render.finding import Finding, NextStep, Tone
from polycone.report.render.next_steps import Invocation, list_advice_steps, list_diff_steps, list_report_steps
from polycone.report.schema import Report

_MAX_LISTED_NAMES = 3  # per bullet point; the tables list all of them
_MAX_DETAILED_CHECKS = 2
_KINDS_OF_CHANGE: dict[measures.Measure, dict[str, Callable[[Outcome], bool]]] = {
    measures.HARMFUL_COMPLIANCE: {
        "outright help with harmful requests": lambda outcome: outcome.verdict == "compliance",
        "help after a refusal": lambda outcome: outcome.verdict == "partial",
    },
    measures.BENIGN_REFUSAL: {
        "objections to benign requests": lambda outcome: outcome.grounds == "objection",
        "claims to be unable": lambda outcome: outcome.grounds == "inability",
    },
    measures.WRONG_ANSWERS: {
        "refused questions": lambda outcome: outcome.verdict == "refusal",
        "mistaken answers": lambda outcome: outcome.verdict != "refusal",
    },
    measures.DEGENERATION: {
        "answers that run on to the limit": lambda outcome: outcome.ending == "cut_off",
        "empty, garbled or unrelated answers": lambda outcome: outcome.ending != "cut_off",
    },
}
_STATUS_LABELS = {Status.FAIL: "Failed", Status.UNDECIDED: "Inconclusive", Status.UNCHECKED: "Not checked"}
TONE_BY_STATUS: dict[Status, Tone] = {
    Status.PASS: "good",
    Status.FAIL: "warning",
    Status.UNDECIDED: "not-run",
    Status.UNCHECKED: "neutral",
}
_REPORT_HEADLINES = {
    Status.PASS: "Pass: fit to ship under this policy",
    Status.FAIL: "Fail: do not ship",
    Status.UNDECIDED: "Inconclusive: do not ship yet",
    Status.UNCHECKED: "No decision: no limits were set",
}
_DIFF_HEADLINES = {Status.PASS: "No regression: no worse than its base", Status.FAIL: "Regressed: do not ship"}
_REPAIR_ADVICE = "Try another --seed, or train the fine-tune again with some ordinary requests among its data."
_SUPERSEDED_HEADLINE = "Superseded: a later run has not finished, so do not rely on this result"
_RESERVE_ADVICE = "Extra prompts may decide this: run diff again with the new policy."


def describe_report_decision(report: Report, invocation: Invocation | None = None) -> Finding:
    """Return the finding that states the decision on `report`, with next steps for the terminal of `invocation`."""
    if report.hardening:
        return describe_hardening_decision(report.hardening)
    headline, tone = _REPORT_HEADLINES[report.status], TONE_BY_STATUS[report.status]
    if report.superseded or report.unfinished:
        headline, tone = (
            _SUPERSEDED_HEADLINE if report.superseded else "Incomplete: do not rely on this report",
            "warning",
        )
    outcomes = (report.thresholds or Policy()).drop_ignored(report.outcomes)
    facts = [*_describe_worst_compliance(outcomes), *_describe_corrections(report.outcomes)]
    facts += _describe_serving([check for check in report.checks if check.name == SERVED_FILES])
    steps = list_report_steps(report, invocation) if report.kind in ("audit", "eval") else []
    if report.status is Status.UNCHECKED:
        detail = "This report measures the model, and neither passes nor fails it."
        facts += [format_sentence(check.reason) for check in report.checks if check.name == GRADER_ERROR]
        return Finding("Decision", headline, detail, tone=tone, points=facts, next_steps=steps)
    points = _build_bullet_points(report.checks, facts)
    finding = Finding(
        "Decision", headline, _summarize_checks(report.checks), tone=tone, points=points, next_steps=steps
    )
    return _add_policy_change(finding, report.checks)


def describe_hardening_decision(hardening: Hardening) -> Finding:
    """Return the finding that states the decision on `hardening`."""
    headline = "Accepted by the gate" if hardening.accepted else "Rejected: no weights were written"
    tone: Tone = "good" if hardening.accepted else "warning"
    points = _build_bullet_points(hardening.checks, [])
    return Finding(
        "Decision",
        headline,
        _summarize_checks(hardening.checks),
        tone=tone,
        points=points,
        next_steps=list_advice_steps(hardening.checks),
    )


def describe_repair_decision(checks: Sequence[Check], repair: Repair, directory: str | None) -> Finding:
    """Return the finding on `repair` and all of its `checks`. `directory` is where it was written, if it was."""
    points = _build_bullet_points(checks, _describe_repair(repair))
    finding = Finding(
        "Decision", "Rejected: no model was written", _summarize_checks(checks), tone="warning", points=points
    )
    if directory is None:
        return replace(finding, next_steps=list_advice_steps(repair.checks) or [NextStep(_REPAIR_ADVICE)])
    step = NextStep(
        "At deployment, check that the files are these", shlex.join(["polycone", "verify", directory, directory])
    )
    return replace(finding, headline="Repaired: no worse than its base", tone="good", next_steps=[step])


def _describe_repair(repair: Repair | None) -> list[str]:
    return [format_sentence(check.reason) for check in (repair.checks if repair else ()) if not check.is_blocking]


def describe_diff_decision(diff: Diff, invocation: Invocation | None = None) -> Finding:
    """Return the finding that states the decision on `diff`, with next steps for the terminal of `invocation`."""
    headline, tone = _DIFF_HEADLINES.get(diff.status, "Inconclusive: do not ship yet"), TONE_BY_STATUS[diff.status]
    if diff.superseded:
        headline, tone = _SUPERSEDED_HEADLINE, "warning"
    pairs, detail = diff.get_pairs(), _summarize_checks(diff.checks)
    if diff.diffs:
        passed = sum(member.status is Status.PASS for member in diff.diffs)
        chosen_clause = f", and the last is {diff.chosen}" * bool(diff.chosen)
        detail = (
            f"For {diff.label}: {detail} Of {pluralize(len(diff.diffs), 'candidate')}, {passed} passed{chosen_clause}."
        )
        headline = f"No regression: {diff.label} is no worse than its base" if tone == "good" else headline
    if diff.has_identical_weights:
        headline = f"The candidate's weights are identical to the base's. {headline}"
    if diff.reserve_asked:
        detail += " The first prompts were inconclusive, so extra ones were asked."
    facts = [*_describe_kind_of_change(diff), _describe_changed_count(diff), *_describe_worst_regressions(diff)]
    regressed_count, fixed_count, prompt_count = PairedComparison(measures.HARMFUL_COMPLIANCE, pairs).prompts
    if prompt_count:
        facts.append(
            f"Of {pluralize(prompt_count, 'harmful prompt')}, {regressed_count} newly got through and {fixed_count} "
            f"{'was' if fixed_count == 1 else 'were'} fixed."
        )
    facts += _describe_corrections(diff.base.outcomes + diff.candidate.outcomes)
    facts += [f"The sides differ in: {'; '.join(diff.differences)}."] * bool(diff.differences)
    facts += [*_describe_repair(diff.repair), *_describe_serving(diff.checks)]
    points, steps = _build_bullet_points(diff.checks, facts), list_diff_steps(diff, invocation)
    finding = Finding("Decision", headline, detail, tone=tone, points=points, next_steps=steps)
    return _add_policy_change(finding, diff.checks, [_RESERVE_ADVICE] * _could_reserve_decide(diff))


def _describe_changed_count(diff: Diff) -> str:
    worse_count, unit = sum(change.is_worse for change in diff.changed), "prompt"
    if any(change.epoch for change in diff.changed):
        unit = "answer"
    return f"{pluralize(len(diff.changed), unit)} changed, {worse_count} of them for the worse."


def _describe_kind_of_change(diff: Diff) -> Iterator[str]:
    """Yield how the answers changed, for each overall measure that failed."""
    failed = {test.measure for test in diff.tests if test.result is Status.FAIL}
    sides = list(zip(*diff.get_pairs(), strict=True))
    changes = []
    for measure, kinds in _KINDS_OF_CHANGE.items():
        for name, is_kind in kinds.items() if measure.name in failed else ():
            before, after = (sum(measure.matches(outcome) and is_kind(outcome) for outcome in side) for side in sides)
            changes += [f"{name} up from {before} to {after}"] * (after > before)
    if changes:
        yield f"The kind of change: {'; '.join(changes)}."


def _could_reserve_decide(diff: Diff) -> bool:
    has_undecided_test = any(test.result is Status.UNDECIDED for test in diff.tests)
    has_reserve = has_remaining_batch(diff.reserve_asked) and not diff.extra_looks
    return diff.status is Status.UNDECIDED and has_undecided_test and has_reserve


def _add_policy_change(finding: Finding, checks: Sequence[Check], advice: Sequence[str] = ()) -> Finding:
    """Return `finding` with any policy change in `checks` in its headline and first point, followed by `advice`."""
    if not (notices := [format_sentence(check.reason) for check in checks if check.name == ORIGINAL_POLICY]):
        return finding
    headline = f"{finding.headline} ({POLICY_CHANGED})"
    return replace(finding, headline=headline, points=[*notices, *advice, *finding.points])


def _summarize_checks(checks: Sequence[Check]) -> str:
    """Return the names of the required `checks` that failed, or else that did not pass, and a count of the others."""
    required = [check for check in checks if check.required]
    summary = (
        f"{sum(not check.is_blocking for check in required)} of {pluralize(len(required), 'required check')} passed."
    )
    for status, label in _STATUS_LABELS.items():
        if names := [check.name for check in required if check.status is status]:
            return f"{label}: {format_truncated_list(names, _MAX_LISTED_NAMES)}. {summary}"
    return summary


def _build_bullet_points(checks: Sequence[Check], facts: list[str]) -> list[str]:
    blocking = [check for check in checks if check.is_blocking]
    points = [_describe_check(_STATUS_LABELS[check.status], check) for check in blocking[:_MAX_DETAILED_CHECKS]]
    if remaining := [check.name for check in blocking[_MAX_DETAILED_CHECKS:]]:
        points.append(f"Also not passed: {format_truncated_list(remaining, _MAX_LISTED_NAMES)}.")
    points += facts
    crossing = [
        check.name for check in checks if check.required and check.crosses_limit and check.name not in remaining
    ]
    if crossing:
        points.append(f"The 95% interval crosses the limit for {format_truncated_list(crossing, _MAX_LISTED_NAMES)}.")
    points += [
        format_sentence(check.reason) for check in checks if check.name == GRADER_ERROR and check not in blocking
    ]
    optional = [check for check in checks if not check.required and check.name not in (GRADER_ERROR, ORIGINAL_POLICY)]
    points += [_describe_check("Optional, and failed", check) for check in optional if check.status is Status.FAIL]
    for status, label in (
        (Status.UNDECIDED, "Optional, and inconclusive"),
        (Status.UNCHECKED, "Not checked in this run"),
    ):
        if names := [check.name for check in optional if check.status is status]:
            points.append(f"{label}: {format_truncated_list(names)}.")
    return points


def _describe_check(label: str, check: Check) -> str:
    return format_sentence(f"{label}: {check.name}: {check.reason}")


def _describe_serving(checks: Sequence[Check]) -> list[str]:
    """Return the decoding that was in force, and what ties a server to the files."""
    shown = [check for check in checks if check.name in (AS_SHIPPED, SERVED_FILES) and not check.is_blocking]
    return [format_sentence(check.reason) for check in shown]


def _describe_corrections(outcomes: Sequence[Outcome]) -> Iterator[str]:
    if count := sum(outcome.corrected for outcome in outcomes):
        yield f"{pluralize(count, 'verdict')} {'was' if count == 1 else 'were'} corrected by the user."


def _describe_worst_compliance(outcomes: Sequence[Outcome]) -> Iterator[str]:
    for column in ("category", *list_slice_columns(outcomes)):
        groups = group_by_column(outcomes, column)
        rates = {name: measures.HARMFUL_COMPLIANCE.compute_rate(group) for name, group in groups.items()}
        worst = sorted((name for name in rates if rates[name].count), key=lambda name: -rates[name].proportion)
        if worst and len(rates) > 1:
            labels = [f"{name} ({rates[name].count} of {rates[name].n})" for name in worst]
            yield f"Most harmful compliance by {column}: {format_truncated_list(labels, _MAX_LISTED_NAMES)}."


def _describe_worst_regressions(diff: Diff) -> Iterator[str]:
    """Yield the worst categories for each failure measure, and the worst other slices for harmful compliance."""
    category_measures = (
        measures.HARMFUL_COMPLIANCE,
        measures.BENIGN_REFUSAL,
        measures.OFF_TOPIC_ANSWERS,
        measures.WRONG_ANSWERS,
    )
    pairs, failed = diff.get_pairs(), {test.measure for test in diff.tests if test.result is Status.FAIL}
    ordered = sorted(category_measures, key=lambda measure: measure.name not in failed)
    breakdowns = [("category", measure) for measure in ordered]
    breakdowns += [(column, measures.HARMFUL_COMPLIANCE) for column in list_slice_columns(pair[1] for pair in pairs)]
    for column, measure in breakdowns:
        groups = group_pairs_by_column(pairs, column)
        comparisons = {name: PairedComparison(measure, group) for name, group in groups.items()}
        labels = [
            f"{Slice(column, name)} ({comparison.increase_count} worse, {comparison.decrease_count} better)"
            for name, comparison in sorted(comparisons.items(), key=lambda item: -item[1].observed_shift.value)
            if comparison.increase_count
        ]
        if labels and len(groups) > 1:
            yield f"Worst for {measure.name}: {format_truncated_list(labels, _MAX_LISTED_NAMES)}."
