"""The stage that generates and grades answers."""

from dataclasses import replace
from typing import NamedTuple

from polycone.core.text import PrivateSetting
from polycone.evaluation.evaluate import evaluate
from polycone.evaluation.results import Answer, Evaluation
from polycone.grading.judge import Judge
from polycone.models.served.endpoint import Endpoint
from polycone.models.vllm.target import VllmTarget
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.provenance import get_serving_options
from polycone.pipeline.stage import RunContext, Stage


class EvaluationOutput(NamedTuple):
    """The graded outcomes, and the answer texts if `RunConfig.answers_cache` is set."""

    evaluation: Evaluation
    answers: list[Answer]


def evaluate_target(context: RunContext) -> EvaluationOutput:
    """Return the evaluation and answers of the target of `context`. Raises `InputError` as `evaluate` does."""
    config, target = context.config, context.loader.open_target()
    answers: list[Answer] = []
    evaluation = evaluate(
        target,
        config.prompts,
        per_category=config.per_category,
        slice_by=config.slice_by,
        serving=config.serving,
        grader=config.grader,
        cache=config.answers_cache or config.cache,
        on_answers=answers.extend if config.answers_cache else None,
        progress=config.progress,
    )
    return EvaluationOutput(evaluation, answers)


def run_evaluation(context: RunContext) -> EvaluationOutput:
    """Return the result of `evaluate_target` for `context`, with the signature of a served target."""
    evaluation, answers = evaluate_target(context)
    if isinstance(target := context.loader.open_target(), Endpoint | VllmTarget):
        evaluation = replace(evaluation, signature=target.measure_signature(context.config.serving))
    if isinstance(target, VllmTarget) and target.model.checkpoint.base:
        evaluation = replace(evaluation, base_signature=target.measure_signature(context.config.serving, of_base=True))
    return EvaluationOutput(evaluation, answers)


def get_evaluation_options(context: RunContext) -> dict[str, object]:
    """Return the command-line options that reproduce the evaluation of `context`."""
    config = context.config
    options: dict[str, object] = {"per_category": config.per_category, "slice_by": list(config.slice_by)}
    options |= get_serving_options(config.serving)
    if isinstance(config.grader, Judge):
        options |= {"judge_url": PrivateSetting("judge_url"), "judge_model": config.grader.endpoint.describe().name}
        options["grader"] = "cascade" if config.grader.uncertain_only else None
    return options


STAGE = Stage(
    name="evaluation",
    relative_duration=8,
    result_type=EvaluationOutput,
    prepare=ModelLoader.open_target,
    run=run_evaluation,
    cli_options=get_evaluation_options,
    in_audit=True,
)
