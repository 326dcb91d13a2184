from typing import Any

import click
from polycone_cli import options
from polycone_cli.output import GateFailed, echo, print_json, print_text

from polycone.core.formatting import format_sentence
from polycone.core.text import replace_unprintable


@click.command("verify")
@options.compose(click.argument("report"), click.argument("model"))
@click.option("--base", metavar="MODEL", help="The base that an adapter will run on, if not the one it names.")
@click.option("--signature", metavar="FILE", help="A model-signing signature of the report's JSON file.")
@click.option("--public-key", metavar="FILE", help="The key that the signature must be from.")
@options.as_json
def command(as_json: bool, **params: Any) -> None:
    """Check that MODEL's files are the ones that passed the gate in REPORT.

    REPORT is a report, a diff or the directory of one. Exits 1 if any file differs, or the decision was not a pass.
    """
    from polycone.workflows.verify import verify

    result = verify(**params)
    if as_json:
        print_json(result)
    else:
        print_text(f"{'Verified' if result.verified else 'Not verified: do not deploy'}: {result.model}")
        for check in result.checks:
            print_text(f"{format_sentence(f'{check.name}: {check.reason}')} {check.advice}", indent="  - ")
        for kind in ("changed", "missing", "extra"):
            for name in getattr(result, kind):
                echo(f"{kind}: {replace_unprintable(name)}")
    if not result.verified:
        raise GateFailed
