import os
from typing import Any

import click
from polycone_cli import options
from polycone_cli.experiment import run_single_stage

from polycone.models.registry import TARGETS


@click.command("eval")
@options.compose(click.argument("model"), options.revision, options.runtime_with_vllm, options.model_base)
@options.compose(options.suite, options.per_category)
@options.compose(options.system, options.serving, options.served)
@click.option("--backend", type=click.Choice(list(TARGETS)), help="How MODEL is run: local, or served with --url.")
@options.compose(options.grader, options.thresholds, options.answers, options.out, options.details, options.as_json)
def command(backend: str | None, **params: Any) -> None:
    """Measure refusal and attack success by category.

    With --out, an interrupted run resumes where it stopped.
    """
    from polycone.prompts.languages import select_languages

    options.resolve_input_options(params)
    params["prompts"] = select_languages(params["prompts"], params.pop("languages"))
    params["grader"] = options.pop_grader(params, lazy=True)
    if params["url"] and (params["revision"] or params["base"]):
        raise click.UsageError("--revision and --base select local weights, and cannot be used with --url")
    params["backend"] = backend or ("local" if params["url"] is None else "served")
    run_single_stage("eval", "evaluation", api_key=os.environ.get("POLYCONE_API_KEY"), **params)
