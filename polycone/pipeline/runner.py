"""Run stages and combine their results into a report."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from polycone.core.errors import InputError, format_private_reason, format_public_reason
from polycone.core.files import StrPath
from polycone.core.journal import open_work_journal
from polycone.core.progress import ShowsFraction
from polycone.evaluation.results import Answer
from polycone.evaluation.review import ReviewSample
from polycone.gate.policy import Policy
from polycone.grading.registry import open_grader
from polycone.models.target import Description
from polycone.pipeline.config import RunConfig
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.provenance import build_provenance, format_run_command, get_policy_options
from polycone.pipeline.stage import RunContext, Stage
from polycone.pipeline.stages import load_stage
from polycone.prompts.slices import get_tag_columns, select_published_columns
from polycone.prompts.suite import Suite
from polycone.report.decision import decide_report, validate_policy_applies
from polycone.report.io.answers import lock_answers_directory, save_answers
from polycone.report.io.directory import lock_output_directory, save_report
from polycone.report.io.freshness import supersede_results
from polycone.report.io.reviews import apply_saved_reviews
from polycone.report.schema import Report, ReportKind
from polycone.scanning.package.digests import hash_settings

T = TypeVar("T")

_LOG = logging.getLogger("polycone")
_LOG.addHandler(logging.NullHandler())


class RunOutput(NamedTuple):
    """The report of a run, and the answer texts if they were kept."""

    report: Report
    answers: list[Answer]


def run_pipeline(
    kind: ReportKind,
    config: RunConfig,
    loader: ModelLoader,
    out: StrPath | None = None,
    *,
    thresholds: Policy | None = None,
    answers_directory: StrPath | None = None,
) -> RunOutput:
    """Run the stages of `config`. One of several stages that fails is logged and recorded in `stage_errors`.

    Args:
        kind: The command that the report belongs to.
        config: The stages and their settings.
        loader: The model under test. The caller closes it.
        out: Output directory, which also holds the cache that an interrupted run resumes from.
        thresholds: The policy that decides the report.
        answers_directory: Where to save the answer texts, and to read saved reviews from.

    Returns:
        The report, and the answers if `answers_directory` or `config.answers_cache` is set.

    Raises:
        InputError: The model, the policy or a directory is unusable. The error of a single stage propagates.
    """
    supersede_results(out, kind)
    stages, policy = [load_stage(name) for name in config.stages], thresholds or Policy()
    validate_policy_applies(policy, kind)
    config = replace(config, slice_by=resolve_slice_columns(policy, config.prompts, config.slice_by))
    if answers_directory is not None and "evaluation" not in config.stages:
        raise InputError("saving answers requires the evaluation stage")
    with (
        lock_output_directory(out, kind) as cache,
        lock_answers_directory(answers_directory, [loader.get_name()]) as answers_cache,
    ):
        if out is not None or answers_directory is not None:
            config = replace(config, cache=cache, answers_cache=answers_cache)
        for stage in stages:
            stage.prepare(loader)
        if "evaluation" in config.stages:
            config = replace(config, grader=config.grader or open_grader())
        results, errors = _run_stages(stages, config, loader)

        description, answers = loader.describe(), []
        provenance = build_provenance(description, config.prompts, config.serving.seed)
        if "evaluation" in results:
            results["evaluation"], answers = results["evaluation"]
            if answers_directory is not None:
                results["evaluation"] = apply_saved_reviews({"model": results["evaluation"]}, answers_directory)[
                    "model"
                ]
            if loader.has_weights:
                provenance = replace(provenance, setting_hashes=hash_settings(loader.open_checkpoint()))
        options: dict[str, object] = {}
        for stage in reversed(stages):  # if two stages set one option, the earlier has the user's value
            stage_options = stage.cli_options(RunContext(config, loader))
            options |= {name: value for name, value in stage_options.items() if value is not None}
        options |= {**get_policy_options(policy), **config.cli_options, "out": kind}
        report = Report(
            kind=kind,
            date=date.today().isoformat(),
            command=format_run_command(kind, description, config.prompts, options),
            provenance=provenance,
            stage_errors=errors,
            has_answers=answers_directory is not None,
            notes=list(_iter_notes(config, stages, description)),
            **results,
        )
        report = decide_report(report, policy) if kind in ("audit", "eval") else report
        report = replace(report, skipped_stages=list(config.skipped_stages))
        if answers_directory is not None and answers:
            review = ReviewSample([(outcome,) for outcome in report.outcomes])
            save_answers(answers_directory, description.name, {"model": answers}, review)
        if out is not None:
            save_report(report, out)
        return RunOutput(report, answers)


def resolve_slice_columns(policy: Policy, suite: Suite, slice_by: Iterable[str]) -> tuple[str, ...]:
    """Return the columns in `slice_by` and those that `policy` limits. Raises `InputError` if `suite` lacks one."""
    policy_columns = [column for column in get_tag_columns(suite) if column in policy.slices]
    return tuple(name for name in select_published_columns(suite, [*slice_by, *policy_columns]) if name != "language")


def run_stage(stage: Stage[T], context: RunContext) -> T:
    """Return the result of `stage` on `context`, from the cache if possible. Errors of the stage propagate."""
    if stage.cache_key is None or context.config.cache is None:
        return stage.postprocess(context, stage.run(context))
    adapter = TypeAdapter(stage.result_type)
    journal = open_work_journal(context.config.cache, [stage.name, stage.cache_key(context)])
    if entries := journal.read():
        result = adapter.validate_python(entries[-1])
    else:
        result = stage.run(context)
        journal.append(adapter.dump_python(result, mode="json"))
    return stage.postprocess(context, result)


def _run_stages(stages: list[Stage], config: RunConfig, loader: ModelLoader) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the results of the stages that finished and the public reasons of those that failed, by stage name."""
    results: dict[str, Any] = {}
    errors = {}
    offsets = list(accumulate((stage.relative_duration for stage in stages), initial=0))
    for stage, (start, end) in zip(stages, pairwise(offsets), strict=True):
        if len(stages) > 1 and isinstance(config.progress, ShowsFraction):
            config.progress.start_stage(start / offsets[-1], end / offsets[-1])
        try:
            results[stage.name] = run_stage(stage, RunContext(config, loader, dict(results)))
        except Exception as error:
            if len(stages) == 1:
                raise
            errors[stage.name] = format_public_reason(error)
            _LOG.error("%s could not run: %s", stage.name, format_private_reason(error), exc_info=True)
    return results, errors


def _iter_notes(config: RunConfig, stages: list[Stage], description: Description) -> Iterator[str]:
    prompts = config.prompts
    if description.tokenizer_from:
        yield f"{description.name} has no tokenizer of its own, so that of {description.tokenizer_from} was used."
    if prompts.unlabelled:
        yield f"{prompts.unlabelled} rows of {prompts.name} have no label, and were left out."
    if model_stages := ", ".join(stage.name for stage in stages if stage.prepare is ModelLoader.load_model):
        if config.get_paired_prompts() is not prompts:
            yield f"{prompts.name} has no matched pairs, so the bundled pairs were used for {model_stages}."
        elif config.get_steerable_prompts() is not prompts and {"dose", "causal"} & set(config.stages):
            yield f"{prompts.name} has too few independent pairs to steer with, so the bundled pairs were used."
        if config.serving.system:
            yield f"The system prompt was used for the evaluation, and not for {model_stages}."
