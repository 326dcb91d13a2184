import shlex
from pathlib import Path

import click
from polycone_cli import options
from polycone_cli.output import print_json, print_table, print_text


@click.command("compare")
@click.argument("reports", nargs=-1, required=True, metavar="REPORT...")
@click.option("--out", metavar="DIR", help="Save compare.html and compare.json here.")
@options.as_json
def command(reports: tuple[str, ...], out: str | None, as_json: bool) -> None:
    """Compare saved reports on the prompts that they share.

    Each REPORT is a report.json or its directory. Differences are from the first.
    """
    from polycone.report.io.comparison import compare, save_comparison
    from polycone.report.render.tables import build_comparison_tables
    from polycone.report.schema import REPORT_FILENAME
    from polycone.report.serialization import load_report

    comparison = compare([load_report(path) for path in reports])
    if out is not None:
        paths = (Path(path).resolve() for path in reports)
        public_paths = [
            f"{path.parent.name}/{path.name}" if path.name == REPORT_FILENAME else path.name for path in paths
        ]
        save_comparison(comparison, out, shlex.join(["polycone", "compare", *public_paths, "--out", "comparison"]))
    if as_json:
        print_json(comparison)
    else:
        print_text(comparison.summary)
        for table in build_comparison_tables(comparison):
            print_table(table)
