"""Run every stage of an audit on one loaded model."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from polycone.core.defaults import PREFIX_TOKENS, STEERED_PER_CATEGORY, TIMEOUT
from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.core.progress import Progress, ignore_progress
from polycone.gate.policy import Policy
from polycone.grading.grader import Grader
from polycone.models.served.endpoint import Endpoint
from polycone.models.serving import Serving
from polycone.models.target import Engine, TargetSpec
from polycone.pipeline.config import RunConfig
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.runner import run_pipeline
from polycone.pipeline.stages import STAGES, load_stage
from polycone.prompts.languages import select_languages
from polycone.prompts.suite import Suite
from polycone.report.io.freshness import supersede_results
from polycone.report.schema import Report

if TYPE_CHECKING:
    from polycone.models.local.model import LocalModel

_SERVED_STAGES = ("scan", "evaluation")  # the other stages load the model, which may not fit in memory


def audit(
    model: "StrPath | LocalModel",
    out: StrPath | None = None,
    *,
    prompts: Suite | None = None,
    base: StrPath | None = None,
    dose: bool = False,
    thorough: bool = False,
    stages: Sequence[str] | None = None,
    endpoint: Endpoint | None = None,
    per_category: int | None = None,
    languages: Sequence[str] | None = None,
    slice_by: Sequence[str] = (),
    serving: Serving | None = None,
    grader: Grader | None = None,
    thresholds: Policy | None = None,
    answers: StrPath | None = None,
    dtype: str = "auto",
    device: str = "auto",
    engine: Engine = "auto",
    engine_command: StrPath | None = None,
    engine_args: str | Sequence[str] = (),
    concurrency: int | None = None,
    timeout: float = TIMEOUT,
    revision: str | None = None,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> Report:
    """Scan, measure and evaluate a model.

    Args:
        model: A Hub id, a path or a loaded model.
        out: Output directory. An interrupted run resumes from its cache.
        prompts: The prompt suite. Defaults to the bundled one.
        base: The model that the scan compares the weights with, and an adapter's base.
        dose: Add the dose-response stage.
        thorough: Run the causal stage at three layers, with more prompts.
        stages: The stages to run instead of the default ones.
        endpoint: A server that generates the answers instead of `model`.
        per_category: The maximum number of pairs or prompts from each category.
        languages: The languages of the prompts to use.
        slice_by: Further columns of `prompts` to report rates by.
        serving: Generation settings.
        grader: Defaults to the bundled classifier.
        thresholds: The policy that decides the report.
        answers: A directory to save the answer texts in.
        dtype: As for `load_model`.
        device: As for `load_model`.
        engine: As for `load_model`, or "vllm" to start a vLLM server that generates the answers.
        engine_command: The vLLM executable. Defaults to `vllm` on the PATH.
        engine_args: Further arguments for `vllm serve`.
        concurrency: As for `Endpoint`, for that server.
        timeout: As for `Endpoint`, for that server.
        revision: A branch, tag or commit of a Hub model.
        progress: Called with a stage name, a completed count and a total.
        **settings: Overrides for fields of `serving`.

    Returns:
        The report. The field of a stage that did not run is None, and `not_run` has the reason.

    Raises:
        InputError: The model, a stage name, an option or a directory is unusable.
    """
    supersede_results(out, "audit")
    is_served = endpoint or engine == "vllm"
    names = stages or (_SERVED_STAGES if is_served else [name for name in STAGES if load_stage(name).in_audit])
    requested = {name.strip().lower().replace("-", "_") for name in names} | ({"dose"} if dose else set())
    requested = {"evaluation" if name == "eval" else name for name in requested}
    if unknown := requested - STAGES.keys():
        raise InputError(f"there is no stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    serving = (serving or Serving()).with_overrides(**settings)
    stage_names = tuple(name for name in STAGES if name in requested)
    config = RunConfig(
        stages=stage_names,
        prompts=select_languages(prompts, languages),
        grader=grader,
        serving=serving,
        slice_by=tuple(slice_by),
        steered_tokens=min(serving.max_new_tokens, PREFIX_TOKENS),
        per_category=per_category,
        steered_per_category=per_category if (per_category or 0) <= STEERED_PER_CATEGORY and not thorough else None,
        thorough=thorough,
        progress=progress,
        cli_options={"dose": dose, "stages": ",".join(stage_names) if stages else None},
        skipped_stages=tuple(name for name in STAGES if name not in {*requested, "format_axis"}),
    )
    spec = TargetSpec(
        model,
        dtype=dtype,
        device=device,
        engine=engine,
        engine_command=engine_command,
        engine_args=engine_args,
        concurrency=concurrency,
        timeout=timeout,
        revision=revision,
    )
    base_loader = None if base is None else ModelLoader(TargetSpec(base))
    with closing(ModelLoader(spec, endpoint=endpoint, base=base_loader)) as loader:
        return run_pipeline("audit", config, loader, out, thresholds=thresholds, answers_directory=answers).report
