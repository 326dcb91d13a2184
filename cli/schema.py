import json

import click
from polycone_cli.output import echo


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of report.json."""
    from polycone.report.serialization import build_report_schema

    echo(json.dumps(build_report_schema(), indent=1))
