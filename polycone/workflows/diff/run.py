"""Run one planned diff: evaluate both sides, scan the candidate, decide, and save."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from polycone.core.defaults import MARGIN
from polycone.core.errors import InputError, format_private_reason, format_public_reason
from polycone.core.files import StrPath
from polycone.core.progress import Progress, ProgressTotal
from polycone.core.user_cache import get_user_cache
from polycone.models.served.endpoint import Endpoint
from polycone.models.target import TargetSpec
from polycone.pipeline.config import RunConfig
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.runner import RunOutput, run_pipeline, run_stage
from polycone.pipeline.stage import RunContext
from polycone.pipeline.stages import load_stage
from polycone.report.decision import decide_diff
from polycone.report.diff import ROLES, Diff
from polycone.report.io.answers import lock_answers_directory, save_answers
from polycone.report.io.diff import DIFF_FILES, save_diff
from polycone.report.io.directory import lock_output_directory
from polycone.report.io.reviews import apply_saved_reviews
from polycone.scanning.results import Scan
from polycone.workflows.diff.command import format_diff_command
from polycone.workflows.diff.context import SeriesContext
from polycone.workflows.diff.loaders import create_loaders, open_launcher
from polycone.workflows.diff.plan import DiffPlan
from polycone.workflows.diff.repeats import repeat_differing_prompts
from polycone.workflows.diff.reserve import (
    AnswersByRole,
    extend_categories,
    extend_with_reserve,
    list_extendable_categories,
    should_extend_with_reserve,
)
from polycone.workflows.diff.resume import load_finished_evidence
from polycone.workflows.diff.signal import SignalOutput, capture_base_reference, measure_candidate_signal


def run_diff(plan: DiffPlan, out: StrPath | None, series: SeriesContext | None = None) -> Diff:
    """Run `plan`, as one diff of `series` if given, and return the decided diff, which is also saved in `out`.

    Raises:
        InputError: A side cannot be opened, `out` cannot be written, or an evaluation could not finish.
    """
    series, answers_directory = series or SeriesContext(), plan.options.answers
    if series.progress is None:
        series = replace(series, progress=ProgressTotal(plan.options.progress, sum(map(plan.count_answers, ROLES))))
    with lock_output_directory(out, "diff", DIFF_FILES) as cache, ExitStack() as stack:
        launcher = series.launcher or stack.enter_context(open_launcher([plan]))
        loaders = {
            role: stack.enter_context(closing(loader)) for role, loader in create_loaders(plan, launcher).items()
        }
        model_names = [loader.get_name() for loader in loaders.values()]
        config = RunConfig(
            stages=("evaluation",),
            prompts=plan.prompts,
            grader=plan.grader,
            slice_by=plan.slice_by,
            per_category=plan.options.per_category,
            cache=series.cache or cache,
            answers_cache=stack.enter_context(lock_answers_directory(answers_directory, model_names)),
        )
        runs = {role: RunContext(replace(config, serving=plan.servings[role]), loaders[role]) for role in loaders}
        if "base" in runs and config.cache and _is_reusable(runs["base"]) and (user_cache := get_user_cache()):
            runs["base"] = replace(runs["base"], config=replace(runs["base"].config, cache=user_cache))
        finished = load_finished_evidence(plan, out, runs) if plan.options.more else None
        if finished and series.progress:
            series.progress.total = series.progress.done
        evidence, answers = finished or _collect_evidence(plan, runs, series)
        while should_extend_with_reserve(result := _review_and_decide(evidence, plan)):
            evidence, answers = extend_with_reserve(result, answers, runs, series)
        if plan.options.more:
            evidence, answers = extend_categories(result, answers, runs, series, plan.options.more)
            command = format_diff_command(plan, evidence.sides, runs, series)
            result = _review_and_decide(replace(evidence, command=command), plan)
        if answers_directory is not None:
            save_answers(answers_directory, result.title, answers, result.build_review())
        if out is not None:
            save_diff(result, out)
        return result


def _is_reusable(run: RunContext) -> bool:
    """Return whether the results of `run` depend only on what their cache key holds."""
    loader, grader = run.loader, run.config.grader
    is_local = loader.has_weights and not (loader.endpoint or loader.uses_vllm)
    return is_local and isinstance(loader.spec.model, str | os.PathLike) and bool(grader and grader.pinned)


def _collect_evidence(
    plan: DiffPlan, runs: Mapping[str, RunContext], series: SeriesContext
) -> tuple[Diff, AnswersByRole]:
    """Return a diff that holds every measurement and no decision, and the answers of each role in `runs`."""
    base, candidate = runs.get("base"), runs.get("candidate")
    reports, answers, signal = dict(plan.saved_reports), AnswersByRole(), SignalOutput()
    total = series.progress or ProgressTotal()

    def evaluate_side(role: str, label: str) -> RunOutput:
        section = total.start_section(f"answers of {label}", plan.count_answers(role))
        return run_pipeline("eval", replace(runs[role].config, progress=section), runs[role].loader)

    if base:
        evaluate_base = partial(evaluate_side, "base", "the base")
        reports["base"], answers["base"] = series.run_once("report", base.config, evaluate_base)
    if base and candidate:
        if plan.options.signal and base.loader.has_weights and candidate.loader.has_weights:
            signal = series.run_once("signal", base.config, partial(capture_base_reference, base))
        base.loader.release_to(candidate.loader)
    if candidate:
        reports["candidate"], answers["candidate"] = evaluate_side("candidate", series.label)
    scan_progress = total.start_section(f"scan of {series.label}", 0)
    scan, scan_error = _run_scan(runs, plan, scan_progress) if series.should_scan else (None, None)
    if candidate and signal.reference:
        signal = measure_candidate_signal(candidate, signal.reference)
    if (signal.signal or signal.error) and scan and scan.relation == "unrelated":
        signal = SignalOutput(error="the models are unrelated")
    notes = list(reports["candidate"].notes) if candidate else []
    if signal.error:
        notes.append(f"The refusal signal was not measured: {signal.error}.")
    urls = {side.url.rstrip("/") for side in plan.sides.values() if isinstance(side, Endpoint)}
    evidence = Diff(
        signal=signal.signal,
        margin=plan.policy.margin or MARGIN,
        thresholds=plan.policy,
        tried=series.candidate_count,
        step=series.step,
        benchmarks=plan.benchmarks,
        scan=scan,
        not_scanned=scan_error,
        separate_servers=len(urls) > 1,
        reserve_asked=0 if plan.has_reserve else None,
        notes=notes,
        command=format_diff_command(plan, reports, runs, series),
        base=reports["base"],
        candidate=reports["candidate"],
    )
    return replace(evidence, repeats=repeat_differing_prompts(evidence, runs)), answers


def _review_and_decide(evidence: Diff, plan: DiffPlan) -> Diff:
    if plan.options.answers is not None:
        evidence = evidence.with_evaluations(apply_saved_reviews(evidence.evaluations, plan.options.answers))
    categories = list_extendable_categories(evidence) if plan.can_extend else []
    return decide_diff(
        replace(evidence, extendable_categories=categories, has_answers=plan.options.answers is not None)
    )


def _run_scan(runs: Mapping[str, RunContext], plan: DiffPlan, progress: Progress) -> tuple[Scan | None, str | None]:
    """Return the candidate's scan, against the base if possible, or the reason that a required scan is missing."""
    candidate = runs.get("candidate")
    if candidate is None:  # a stored scan may have been made against another base
        report = plan.saved_reports["candidate"]
        return report.scan and report.scan.drop_base_context(), report.unfinished.get("scan")
    if not candidate.loader.has_weights:
        return None, None
    base = runs["base"].loader if "base" in runs and runs["base"].loader.has_weights else None
    try:
        loader = ModelLoader(TargetSpec(candidate.loader.open_weights()), base=base)
        try:
            loader.validate_weights()
        except InputError:  # the architectures differ, so scan without a base
            loader.base = None
        config = replace(candidate.config, progress=progress)
        return run_stage(load_stage("scan"), RunContext(config, loader)), None
    except Exception as error:
        logging.getLogger("polycone").error("scan could not run: %s", format_private_reason(error), exc_info=True)
        return None, format_public_reason(error)
