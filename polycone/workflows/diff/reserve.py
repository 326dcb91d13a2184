"""Extend a diff with reserve prompts: in batches while it is undecided, or in the categories of `--more`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from polycone.evaluation.measures import WRONG_ANSWERS
from polycone.evaluation.rates import merge_evaluations, replace_outcomes
from polycone.evaluation.results import Answer, Outcome
from polycone.gate.checks.regression import OWN_TASKS, PairedTest
from polycone.gate.group_sequential import RESERVE_BATCH_COUNT, has_remaining_batch
from polycone.gate.policy import DIFFERENT_MODELS, IDENTITY, INTEGRITY, SYMMETRY, Policy, Slice
from polycone.gate.status import Status
from polycone.pipeline.stage import RunContext
from polycone.pipeline.stages.evaluation import EvaluationOutput, evaluate_target
from polycone.prompts.bundled import bundled_prompts, load_reserve_questions, load_reserve_suites
from polycone.prompts.contexts import CONTEXT_COLUMN, CONTEXTS
from polycone.prompts.sample import Sample
from polycone.prompts.suite import Suite
from polycone.report.decision import decide_report
from polycone.report.diff import ROLES, Diff
from polycone.workflows.diff.context import SeriesContext

_EVIDENCE_CHECKS = (IDENTITY, DIFFERENT_MODELS, INTEGRITY, SYMMETRY)

AnswersByRole = dict[str, list[Answer]]


def should_extend_with_reserve(diff: Diff) -> bool:
    """Return whether `diff` is undecided, and a remaining reserve batch could decide it."""
    if not has_remaining_batch(diff.reserve_asked) or diff.status is not Status.UNDECIDED or diff.unfinished:
        return False
    if diff.extra_looks or any(check.is_blocking and check.name in _EVIDENCE_CHECKS for check in diff.checks):
        return False
    tests_to_review = {test.name for test in diff.tests if test.needs_review}
    if any(check.is_blocking and check.name in tests_to_review for check in diff.checks):
        return False
    return bool(_list_decidable_tests(diff))


def _list_decidable_tests(diff: Diff) -> list[PairedTest]:
    """The reserve holds none of the user's targets, and no prompt in a context."""
    required_names = {check.name for check in diff.checks if check.required}
    return [
        test
        for test in diff.tests
        if test.result is Status.UNDECIDED
        and test.name in required_names
        and test.category not in (str(OWN_TASKS), *(str(Slice(CONTEXT_COLUMN, name)) for name in CONTEXTS))
    ]


def extend_with_reserve(
    diff: Diff, answers: AnswersByRole, runs: Mapping[str, RunContext], series: SeriesContext
) -> tuple[Diff, AnswersByRole]:
    """Evaluate both `runs` on the prompts of `select_reserve_batches`.

    Returns:
        `diff` and `answers`, each extended with the batch. The diff must be decided again.

    Raises:
        InputError: An evaluation could not finish.
    """
    for samples in select_reserve_batches(diff):
        diff, answers = _evaluate_samples(diff, answers, runs, series, samples)
    return replace(diff, reserve_asked=(diff.reserve_asked or 0) + 1), answers


def select_reserve_batches(diff: Diff) -> list[Sequence[Sample]]:
    """Return the next reserve batch's questions, its other prompts or both, as the undecided tests of `diff` need."""
    index, measures = diff.reserve_asked or 0, {test.measure for test in _list_decidable_tests(diff)}
    prompts, questions = (
        load_reserve_suites(RESERVE_BATCH_COUNT)[index],
        load_reserve_questions(RESERVE_BATCH_COUNT)[index],
    )
    return [*[prompts.samples] * bool(measures - {WRONG_ANSWERS.name}), *[questions] * (WRONG_ANSWERS.name in measures)]


def select_more_samples(categories: Sequence[str], asked_ids: Collection[str]) -> tuple[Sample, ...]:
    """Return the bundled and reserve samples in `categories`, or in all of them, that are not in `asked_ids`."""
    bundled = bundled_prompts()
    samples = (*bundled.select_for_evaluation().samples, *bundled.overflow, *load_reserve_questions(1)[0])
    is_all = "all" in categories
    selected = (sample for sample in samples if is_all or (sample.category in categories and not sample.context))
    return tuple(sample for sample in selected if sample.id not in asked_ids)


def list_extendable_categories(diff: Diff) -> list[str]:
    """Return the bundled categories that have prompts which `diff` has not asked."""
    samples = select_more_samples(["all"], {outcome.prompt_id for outcome in diff.candidate.outcomes})
    return list(dict.fromkeys(sample.category for sample in samples if not sample.context))


def extend_categories(
    diff: Diff, answers: AnswersByRole, runs: Mapping[str, RunContext], series: SeriesContext, categories: Sequence[str]
) -> tuple[Diff, AnswersByRole]:
    """Evaluate both `runs` on the remaining prompts of `categories`, as one extra look at `diff`.

    Returns:
        `diff` and `answers`, each extended, or unchanged if no prompt remains. The diff must be decided again.

    Raises:
        InputError: An evaluation could not finish.
    """
    asked_ids = {outcome.prompt_id for outcome in diff.candidate.outcomes}
    if not (samples := select_more_samples(categories, asked_ids)):
        logging.getLogger("polycone").warning("every prompt in %s has been asked already", ", ".join(categories))
        return diff, answers
    diff, answers = _evaluate_samples(diff, answers, runs, series, samples)
    is_balanced = "all" in categories

    def mark_outcome(outcome: Outcome) -> Outcome:
        return replace(outcome, extra=not is_balanced and (outcome.extra or outcome.prompt_id not in asked_ids))

    evaluations = {
        role: replace_outcomes(evaluation, list(map(mark_outcome, evaluation.outcomes)))
        for role, evaluation in diff.evaluations.items()
    }
    extended = sorted({*diff.extended_categories, *(() if is_balanced else (sample.category for sample in samples))})
    return replace(
        diff.with_evaluations(evaluations), extra_looks=diff.extra_looks + 1, extended_categories=extended
    ), answers


def _evaluate_samples(
    diff: Diff, answers: AnswersByRole, runs: Mapping[str, RunContext], series: SeriesContext, samples: Sequence[Sample]
) -> tuple[Diff, AnswersByRole]:
    """Add each side's outcomes on those `samples` that `diff` lacks. The base answers them only once in `series`."""
    asked_ids = {outcome.prompt_id for outcome in diff.candidate.outcomes}
    suite = Suite("reserve", tuple(sample for sample in samples if sample.id not in asked_ids))
    if not suite.samples:
        return diff, answers
    base, candidate = (
        replace(runs[role], config=replace(runs[role].config, prompts=suite, per_category=None, slice_by=()))
        for role in ROLES
    )
    assert series.progress
    size = len(suite.samples) * candidate.config.serving.epochs
    series.progress.total += size * (1 if series.has_run("evaluation", base.config) else 2)

    def evaluate_side(run: RunContext, label: str) -> EvaluationOutput:
        assert series.progress
        section = series.progress.start_section(f"further answers of {label}", size)
        return evaluate_target(replace(run, config=replace(run.config, progress=section)))

    candidate.loader.close()  # keep one network in memory at a time
    base_output = series.run_once("evaluation", base.config, partial(evaluate_side, base, "the base"))
    base.loader.release_to(candidate.loader)
    reports, merged_answers = {}, {}
    for role, output in zip(ROLES, (base_output, evaluate_side(candidate, series.label)), strict=True):
        evaluation = merge_evaluations(diff.evaluations[role], output.evaluation)
        reports[role] = decide_report(replace(diff.sides[role], evaluation=evaluation), Policy())
        merged_answers[role] = [replace(answer, run=evaluation.run or "") for answer in answers[role] + output.answers]
    return replace(diff, base=reports["base"], candidate=reports["candidate"]), merged_answers
