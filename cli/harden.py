from typing import Any

import click
from polycone_cli import options
from polycone_cli.output import GateFailed, print_json
from polycone_cli.progress import report_progress
from polycone_cli.results import print_edit_summary

from polycone.core.defaults import DIRECTIONS, MAX_DIRECTIONS


@click.command("harden")
@options.model
@click.option("--out", metavar="DIR", required=True, help="A new or empty directory for the checkpoint.")
@click.option("--directions", type=click.IntRange(1, MAX_DIRECTIONS), default=DIRECTIONS, help="Rank of each edit.")
@click.option("--adapter", is_flag=True, help="Also write the edit as a peft adapter, in DIR/adapter.")
@options.compose(options.seed, options.details, options.as_json)
def command(model: str, out: str, details: bool, as_json: bool, **params: Any) -> None:
    """Write a checkpoint that refuses harmful requests more reliably.

    If the result fails the gate on held-out prompts, this exits 1 and writes nothing.
    """
    from polycone.report.render.decision import describe_hardening_decision
    from polycone.report.render.findings import build_hardening_findings
    from polycone.report.render.tables import build_checks_table, build_hardening_table
    from polycone.report.serialization import serialize
    from polycone.workflows.harden import harden

    with report_progress() as progress:
        result = harden(model, out, progress=progress, **params)
    if as_json:
        print_json(**serialize(result))
    else:
        tables = (build_hardening_table(result), build_checks_table(result.checks)) if details else ()
        written_directory = out if result.accepted else None
        print_edit_summary(
            describe_hardening_decision(result), build_hardening_findings(result), tables, written_directory
        )
    if not result.accepted:
        raise GateFailed
