"""Print a report or a diff, and raise the exception that sets the exit code."""

import shlex
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING

import click
from polycone_cli.output import GateFailed, echo, print_json, print_table, print_text

from polycone.core.errors import InputError
from polycone.core.text import redact_secrets, replace_unprintable
from polycone.gate.status import Status

if TYPE_CHECKING:
    from polycone.report.diff import Diff
    from polycone.report.render.finding import Finding
    from polycone.report.render.next_steps import Invocation
    from polycone.report.schema import Report
    from polycone.report.table import Table
    from polycone.scanning.results import Scan
    from polycone.workflows.diff.preview import DiffPreview

ARGUMENTS_KEY = "polycone.arguments"
_MAX_SHOWN_PROMPTS = 3
_DETAILS_HINT = "--details prints every table."


def print_findings(findings: "Iterable[Finding]", details: bool = True) -> None:
    """Print `findings`, with their caveats if `details` and otherwise one line each."""
    for finding in findings:
        title = f"{finding.question}{':' * (not finding.question.endswith('?'))} {finding.headline}"
        brief = f"{title}. {finding.detail}"
        print_text(title if details or len(brief) > 100 else brief)
        if details:
            print_text(f"{finding.detail} {finding.caveat}", indent="  ")
        for point in finding.points:
            print_text(point, indent="  - ")


def print_next_steps(finding: "Finding") -> None:
    """Print the next steps of `finding`. A command is never wrapped, so that it can be copied."""
    for step in finding.next_steps:
        print_text(f"Next: {step.sentence}")
        if step.command:
            echo(f"  {replace_unprintable(step.command)}")


def describe_invocation(**names: str | None) -> "Invocation":
    """Return the running command line, with the fields in `names`. One that may hold a secret is left out."""
    from polycone.report.render.next_steps import Invocation

    context = click.get_current_context()
    arguments = context.meta.get(ARGUMENTS_KEY, ())
    is_private = any(value and name.endswith(("url", "headers")) for name, value in context.params.items())
    command = (
        None
        if is_private or context.command.name == "recompute"
        else redact_secrets(shlex.join(["polycone", *arguments]))
    )
    return Invocation(command if arguments else None, **names)


def print_package_changes(scan: "Scan | None", model: object, base: object, revision: str | None) -> None:
    """Print to standard error how `model` at `revision` differs from `base`, if `scan` found changed settings."""
    from polycone.scanning.results import GENERATION_SETTINGS, STOP_CHANGE, TEMPLATE_CHANGE
    from polycone.scanning.scan import package_changes

    finding_names = {finding.name for finding in (scan and scan.package) or ()}
    has_changes = finding_names & {TEMPLATE_CHANGE, STOP_CHANGE, GENERATION_SETTINGS}
    if has_changes and isinstance(model, str) and isinstance(base, str):
        echo("\n".join(map(replace_unprintable, package_changes(model, base, revision=revision))), err=True)


def _raise_unless_passed(unfinished: Mapping[str, str], not_run: Container[str], passed: bool) -> None:
    """Raise `InputError` for an incomplete result, whatever its decision, and `GateFailed` unless `passed`."""
    for stage, reason in unfinished.items():
        verb = "run" if stage in not_run else "finish"
        raise InputError(f"the report is incomplete, as {stage} could not {verb}: {reason}")
    if not passed:
        raise GateFailed


def finish_report(report: "Report", as_json: bool, details: bool, invocation: "Invocation") -> None:
    """Print `report`: as JSON if `as_json`, with every table if `details`, and otherwise as a summary.

    `invocation` gives the names to use in the next steps.

    Raises:
        InputError: The result is incomplete.
        GateFailed: The result is complete and did not pass.
    """
    from polycone.report.render.decision import describe_report_decision
    from polycone.report.render.findings import build_further_findings, build_key_findings
    from polycone.report.render.tables import build_behaviour_tables, describe_settings
    from polycone.report.serialization import dump_result

    if as_json:
        echo(dump_result(report).rstrip())
    else:
        decision = describe_report_decision(report, invocation)
        if report.kind in ("audit", "eval"):
            print_findings([decision])
            print_findings([*build_key_findings(report), *build_further_findings(report)], details)
        elif report.causal:
            print_findings(build_further_findings(report))
        for table in build_behaviour_tables(report) if details else ():
            print_table(table)
        settings_notes = [describe_settings(report.evaluation.settings)] if report.evaluation else []
        for note in report.all_notes if details else [*settings_notes, *report.all_notes, _DETAILS_HINT]:
            print_text(note)
        print_next_steps(decision)
    _raise_unless_passed(report.unfinished, report.not_run, report.decision in ("pass", "no_policy"))


def finish_diff(
    diff: "Diff", as_json: bool, details: bool, prompts: Mapping[str, str], invocation: "Invocation"
) -> None:
    """Print `diff` as `finish_report` prints a report, quoting prompt texts from `prompts`, keyed by id.

    Raises:
        InputError: The result is incomplete.
        GateFailed: The result is complete and did not pass.
    """
    from polycone.report.render import diff as render
    from polycone.report.render.decision import describe_diff_decision
    from polycone.report.serialization import dump_result

    if as_json:
        echo(dump_result(diff).rstrip())
    else:
        print_findings([decision := describe_diff_decision(diff, invocation)])
        if details:
            for table in render.build_diff_tables(diff):
                print_table(table)
            if diff.changed:
                print_table(render.build_changed_verdicts_table(diff, prompts))
        else:
            if diff.diffs:
                print_table(render.build_series_table(diff))
            print_findings(render.build_diff_findings(diff), details)
            worsened = {change.prompt_id: change.labels[1] for change in diff.changed if change.is_worse}
            for prompt_id in list(filter(prompts.__contains__, worsened))[:_MAX_SHOWN_PROMPTS]:
                print_text(f"Now {worsened[prompt_id]}: {prompts[prompt_id][:80]}")
        for note in diff.all_notes:
            print_text(note)
        print_next_steps(decision)
        chosen = f"chosen: {replace_unprintable(diff.chosen or 'none')}\n" * bool(diff.diffs)
        echo(f"{_DETAILS_HINT}\n" * (not details) + f"{chosen}verdict: {diff.verdict}")
    is_scan_missing = diff.not_scanned and any(check.name == "tampering" and check.required for check in diff.checks)
    unfinished = diff.unfinished | ({"the scan": diff.not_scanned} if is_scan_missing and diff.not_scanned else {})
    _raise_unless_passed(unfinished, ("the scan",), diff.status is Status.PASS)


def print_edit_summary(
    decision: "Finding", findings: "Iterable[Finding]", tables: "Iterable[Table]", written_directory: str | None
) -> None:
    """Print the `decision`, `findings` and `tables` of `harden` or `repair`, and `written_directory` if it is set."""
    print_findings([decision])
    print_findings(findings, details=False)
    for table in tables:
        print_table(table)
    if written_directory:
        print_text(f"Wrote {written_directory}")
    print_next_steps(decision)


def finish_preview(preview: "DiffPreview", as_json: bool) -> None:
    """Print `preview`, as JSON if `as_json`. No gate has run, so the exit code is 0 even if it cannot pass."""
    if as_json:
        return print_json(preview)
    reserve = f", and up to {preview.reserve_prompts:,} extra if it is inconclusive" * bool(preview.reserve_prompts)
    print_text(f"Prompts: {preview.prompts:,}{reserve}. Answers to generate: {preview.answers:,}.")
    memory = f"about {preview.memory_bytes / 2**30:.1f} GiB" if preview.memory_bytes else "not known from the metadata"
    print_text(f"Memory: {memory}.")
    print_text(f"Checks: {', '.join(preview.checks)}.")
    for name, reason in preview.skipped_checks.items():
        print_text(f"Not checked: {name}: {reason}.")
    for obstacle in preview.obstacles:
        print_text(f"Cannot pass: {obstacle}")
    return echo(f"can pass: {'yes' if preview.can_pass else 'no'}. This was a dry run, and tested no model.")
