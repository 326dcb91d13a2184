from typing import Any

import click
from polycone_cli import options
from polycone_cli.experiment import run_single_stage


@click.command("format-axis")
@options.compose(options.model, options.prompts)
@options.compose(options.seed, options.out, options.as_json)
def command(**params: Any) -> None:
    """Measure each category's angle to the format direction."""
    run_single_stage("format-axis", "format_axis", **params)
