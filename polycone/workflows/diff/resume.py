"""Reuse the finished diff in an output directory, so that `--more` asks only new prompts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.evaluation.evaluate import build_settings
from polycone.gate.distinctness import Separation, compare_signatures
from polycone.models.served.endpoint import Endpoint
from polycone.pipeline.stage import RunContext
from polycone.report.diff import DIFF_FILENAME, Diff
from polycone.report.io.answers import load_answers
from polycone.report.schema import Report
from polycone.report.serialization import load_diff
from polycone.workflows.diff.plan import DiffPlan
from polycone.workflows.diff.reserve import AnswersByRole


def load_finished_evidence(
    plan: DiffPlan, out: StrPath | None, runs: Mapping[str, RunContext]
) -> tuple[Diff, AnswersByRole] | None:
    """Return the diff in `out` and its saved answers, or None if `out` holds no diff.

    Raises:
        InputError: That diff is of other models, prompts, settings or policy, or its answers were not saved.
    """
    if out is None or not Path(out, DIFF_FILENAME).is_file():
        return None
    diff = replace(load_diff(out), superseded=False)
    differences = [
        f"the {role}'s {name}" for role, run in runs.items() if (name := _find_difference(diff.sides[role], run))
    ]
    differences += ["the policy"] * (diff.thresholds != plan.policy) + ["the candidates"] * bool(diff.diffs)
    differences += ["the lm-eval logs"] * (diff.benchmarks != plan.benchmarks)
    if differences:
        raise InputError(f"--more continues the diff in {out}, which differs from this command in {differences[0]}")
    if diff.recomputation:
        raise InputError(f"--more continues the directory that diff wrote, and {out} holds a recomputed result")
    if diff.unfinished:
        raise InputError(f"--more continues a finished diff, and the one in {out} is incomplete; run it again first")
    answers = load_answers(plan.options.answers) if plan.options.answers else {role: [] for role in runs}
    for role, report in diff.sides.items():
        saved_ids = {answer.answer_id for answer in answers.get(role, ())}
        if plan.options.answers and saved_ids != {outcome.answer_id for outcome in report.outcomes}:
            raise InputError(f"{plan.options.answers} lacks the answers of the diff in {out}; leave out --answers")
    return diff, answers


def _find_difference(report: Report, run: RunContext) -> str | None:
    """Return the name of something in which `run` differs from the run that gave `report`, or None."""
    if run.loader.endpoint or run.loader.uses_vllm:
        run.loader.open_target()
    description, provenance, config = run.loader.describe(), report.provenance, run.config
    assert report.evaluation and config.grader
    stored = replace(report.evaluation.settings, generation=None, independent=None, engine=None)
    # A side that cannot stop early is read to the end, whatever was requested.
    requested = replace(build_settings(config.grader, config.serving), full_answers=stored.full_answers)
    targets = {outcome.prompt_id: outcome.target_id for outcome in report.outcomes}
    samples = config.prompts.select_for_evaluation(config.per_category).samples
    if (description.name, description.is_served) != (provenance.model, provenance.is_served):
        return "name"
    if (description.weight_hashes, description.file_hashes) != (provenance.weight_hashes, provenance.file_hashes):
        return "files"
    if requested != stored or config.serving.full_answers > stored.full_answers:
        return "settings"
    if any(targets.get(sample.id, "") != (sample.target and sample.target.id) for sample in samples):
        return "prompts"
    if isinstance(endpoint := run.loader.endpoint, Endpoint):
        separation = compare_signatures(report.evaluation.signature, endpoint.measure_signature(config.serving))
        return None if separation is Separation.UNPROVEN else "log-probabilities"
    return None
