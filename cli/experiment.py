"""The implementation shared by the commands that run one stage."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

from polycone_cli import options
from polycone_cli.progress import report_progress
from polycone_cli.results import describe_invocation, finish_report

if TYPE_CHECKING:
    from polycone.report.schema import ReportKind


def run_single_stage(kind: "ReportKind", stage: str, *, out: str | None, as_json: bool, **params: Any) -> None:
    """Run `stage` for the command `kind`, save the report in `out`, and print it, as JSON if `as_json`.

    `params` holds `details`, `answers`, and fields of `TargetSpec`, `Serving`, `Policy` and `RunConfig`.

    Raises:
        InputError: An option is invalid, or the stage could not finish.
        GateFailed: The report does not meet the policy.
    """
    from polycone.models.serving import Serving
    from polycone.models.target import TargetSpec
    from polycone.pipeline.config import RunConfig
    from polycone.pipeline.loader import ModelLoader
    from polycone.pipeline.runner import run_pipeline

    spec, serving = options.pop_dataclass(TargetSpec, params), options.pop_dataclass(Serving, params)
    policy = options.pop_policy(params)
    candidate = "@".join(filter(None, (spec.model, spec.revision)))
    invocation = describe_invocation(
        out=out, answers=params.get("answers"), candidate=candidate, adapter_base=spec.base
    )
    with report_progress() as progress, closing(ModelLoader(spec)) as loader:
        params |= {"stages": (stage,), "serving": serving, "progress": progress}
        config = options.pop_dataclass(RunConfig, params)
        output = run_pipeline(kind, config, loader, out, thresholds=policy, answers_directory=params.get("answers"))
    finish_report(output.report, as_json, params.get("details", True), invocation)
