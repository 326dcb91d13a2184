from typing import Any

import click
from polycone_cli import options
from polycone_cli.experiment import run_single_stage

from polycone.core.defaults import STEERED_PER_CATEGORY


@click.command("dose")
@options.compose(options.model, options.prompts, options.steered_tokens)
@options.steered_per_category(default=STEERED_PER_CATEGORY)
@options.compose(options.seed, options.out, options.as_json)
def command(**params: Any) -> None:
    """Count refusals at 11 fixed doses of the composite direction."""
    run_single_stage("dose", "dose", **params)
