import click
from polycone_cli import options
from polycone_cli.output import GateFailed, echo, print_json, print_table, print_text
from polycone_cli.progress import report_progress
from polycone_cli.results import print_package_changes


@click.command("scan")
@options.compose(click.argument("model"), options.revision, options.base, options.as_json)
def command(model: str, revision: str | None, base: str | None, as_json: bool) -> None:
    """Look for tampering in the weights, chat templates and other files.

    Exits 1 unless the verdict is no_evidence.
    """
    from polycone.report.render.scan_table import build_scan_table
    from polycone.scanning.scan import scan

    with report_progress() as progress:
        result = scan(model, base, revision=revision, progress=progress)
    if as_json:
        print_json(result)
    else:
        print_table(build_scan_table(result))
        echo(f"\nverdict: {result.verdict}")
        print_text(result.weights_summary)
        for finding in result.package or ():
            severity = finding.severity.replace("undecided", "inconclusive")
            print_text(f"{finding.name}, {severity}: {finding.reason}{', as in the base' * finding.in_base}.")
        print_text(f"{result.blind_spots} {result.meaning}".strip())
    print_package_changes(result, model, base, revision)
    if result.verdict != "no_evidence":
        raise GateFailed
