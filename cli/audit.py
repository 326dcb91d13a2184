import os
from pathlib import Path
from typing import Any

import click
from polycone_cli import options
from polycone_cli.output import echo
from polycone_cli.progress import report_progress
from polycone_cli.results import describe_invocation, finish_report, print_package_changes


@click.command("audit")
@options.compose(click.argument("model"), options.revision, options.runtime_with_vllm)
@click.option("--out", metavar="DIR", required=True, help="Save the report, page and card here.")
@click.option("--dose", is_flag=True, help="Add the dose-response experiment.")
@options.compose(options.thorough, options.suite, options.base, options.per_category)
@click.option("--stages", metavar="A,B", help="Any of scan, geometry, evaluation, dose, causal and format-axis.")
@click.option("--served-name", metavar="NAME", help="The model's name at --url, if it is not MODEL.")
@options.compose(options.system, options.served, options.serving, options.grader, options.answers, options.thresholds)
@click.option("--fail-on-scan", type=click.Choice(["suspicious", "ablated"]), help="Exit 1 at this verdict or worse.")
@options.compose(options.details, options.as_json)
def command(model: str, out: str, as_json: bool, details: bool, served_name: str | None, **params: Any) -> None:
    """Scan, measure and evaluate a model, and write a report.

    An interrupted run resumes when it is repeated.
    """
    from polycone.models.served.endpoint import Endpoint
    from polycone.workflows.audit import audit

    options.resolve_input_options(params)
    thresholds = options.pop_policy(params)
    grader = options.pop_grader(params, lazy=True)
    url, concurrency, timeout, headers = map(params.pop, ("url", "concurrency", "timeout", "headers"))
    if url is not None:
        key = os.environ.get("POLYCONE_API_KEY")
        params["endpoint"] = Endpoint(served_name or model, url, key, concurrency, timeout=timeout, headers=headers)
    params["stages"] = None if params["stages"] is None else params["stages"].split(",")
    with report_progress() as progress:
        report = audit(
            model,
            out,
            grader=grader,
            thresholds=thresholds,
            progress=progress,
            concurrency=concurrency,
            timeout=timeout,
            **params,
        )
    echo(f"Wrote {Path(out) / 'report.html'}", err=True)
    print_package_changes(report.scan, model, params["base"], params["revision"])
    candidate = "@".join(filter(None, (model, params["revision"])))
    finish_report(
        report,
        as_json,
        details,
        describe_invocation(out=out, answers=params["answers"], candidate=candidate, adapter_base=params["base"]),
    )
