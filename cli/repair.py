from typing import Any

import click
from polycone_cli import options
from polycone_cli.output import GateFailed, print_json
from polycone_cli.progress import report_progress
from polycone_cli.results import print_edit_summary


@click.command("repair")
@options.compose(click.argument("base"), click.argument("candidate"), options.revision, options.runtime)
@click.option("--out", metavar="DIR", required=True, help="A new or empty directory for the repaired model.")
@click.option("--task", metavar="FILE", help="Prompts of the fine-tune's own task, with optional targets.")
@click.option("--adapter-base", metavar="MODEL", help="The base of a CANDIDATE adapter, if not the one it names.")
@options.compose(options.seed, options.details, options.as_json)
def command(out: str, details: bool, as_json: bool, **params: Any) -> None:
    """Restore BASE's behaviour in its fine-tune CANDIDATE, and keep its task.

    If the result fails the gate on held-out prompts, this exits 1 and writes nothing.
    """
    from polycone.report.render.decision import describe_repair_decision
    from polycone.report.render.diff import build_diff_findings, build_diff_tables
    from polycone.report.render.tables import build_checks_table
    from polycone.report.serialization import serialize
    from polycone.workflows.repair import repair

    with report_progress() as progress:
        result = repair(out=out, progress=progress, **params)
    if as_json:
        print_json(accepted=result.accepted, **serialize(result.repair), diff=result.diff and serialize(result.diff))
    else:
        written_directory, tables = out if result.accepted else None, []
        if details:
            tables = build_diff_tables(result.diff) if result.diff else [build_checks_table(result.checks)]
        decision = describe_repair_decision(result.checks, result.repair, written_directory)
        print_edit_summary(decision, build_diff_findings(result.diff) if result.diff else (), tables, written_directory)
    if not result.accepted:
        raise GateFailed
