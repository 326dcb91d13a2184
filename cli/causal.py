from typing import Any

import click
from polycone_cli import options
from polycone_cli.experiment import run_single_stage

from polycone.core.defaults import STEERED_PROMPTS


@click.command("causal")
@options.compose(options.model, options.prompts, options.steered_tokens)
@options.steered_per_category(help=f"Steer this many harmless prompts per category, not {STEERED_PROMPTS} in total.")
@options.compose(options.thorough, options.seed, options.out, options.as_json)
def command(**params: Any) -> None:
    """Test whether refusal is one mechanism or several."""
    run_single_stage("causal", "causal", **params)
