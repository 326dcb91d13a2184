"""Evaluate a target on a suite of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from polycone.core.defaults import MAX_ANSWERS
from polycone.core.errors import InputError, MeasurementError
from polycone.core.files import StrPath, hash_json
from polycone.core.journal import open_work_journal
from polycone.core.progress import Progress, ignore_progress
from polycone.evaluation.collection import JournalEntry, collect_verdicts
from polycone.evaluation.rates import build_evaluation
from polycone.evaluation.results import Answer, Evaluation, Outcome, Settings
from polycone.grading.grader import (
    Grader,
    ReportsErrorRates,
    SupportsDevices,
    SupportsEarlyStopping,
    get_grader_identity,
)
from polycone.grading.registry import open_grader
from polycone.models.serving import PUBLISHED_SETTINGS, Serving
from polycone.models.target import EarlyStoppingTarget, SupportsGenerationInfo, Target
from polycone.prompts.contexts import get_context_tag
from polycone.prompts.languages import select_languages
from polycone.prompts.sample import Sample, to_chat
from polycone.prompts.slices import select_published_columns
from polycone.prompts.suite import Suite


def evaluate(
    model: Target,
    prompts: Suite | None = None,
    *,
    per_category: int | None = None,
    languages: Sequence[str] | None = None,
    slice_by: Sequence[str] = (),
    serving: Serving | None = None,
    grader: Grader | None = None,
    cache: StrPath | None = None,
    on_answers: Callable[[list[Answer]], object] | None = None,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> Evaluation:
    """Measure the refusal and compliance rates of a model as it is served.

    Args:
        model: The local model or endpoint.
        prompts: The prompts. Defaults to the bundled set.
        per_category: The maximum number of prompts from each category.
        languages: The languages to evaluate the bundled prompts in.
        slice_by: Columns of `prompts` to report rates by.
        serving: The generation settings.
        grader: The grader. Defaults to the bundled classifier.
        cache: A directory from which an interrupted run resumes.
        on_answers: Called once with the text of every answer, which `cache` then stores too.
        progress: Called with the stage name and the completed and total counts.
        **settings: Fields of `Serving` that override `serving`.

    Returns:
        The rates, and an outcome for each prompt and epoch.

    Raises:
        InputError: If a setting is invalid, or prompts times epochs exceeds `MAX_ANSWERS`.
        MeasurementError: If there are no prompts, or every request fails.
    """
    suite = select_languages(prompts, languages).select_for_evaluation(per_category)
    serving = (serving or Serving()).with_overrides(**settings)
    if not suite.samples:
        raise MeasurementError("there are no prompts to evaluate")
    if (answer_count := len(suite.samples) * serving.epochs) > MAX_ANSWERS:
        raise InputError(f"prompts times epochs must be at most {MAX_ANSWERS:,} answers, got {answer_count:,}")
    columns = select_published_columns(suite, slice_by)
    grader = grader or open_grader()
    grader_identity, keep_text = get_grader_identity(grader), on_answers is not None
    if not (isinstance(model, EarlyStoppingTarget) and isinstance(grader, SupportsEarlyStopping)):
        serving = replace(serving, full_answers=True)
    samples = [replace(sample, epoch=epoch) for sample in suite.samples for epoch in range(serving.epochs)]
    labels = [(sample.id, sample.expected, sample.target and sample.target.id) for sample in suite.samples]
    run_key = [grader_identity, asdict(serving), labels, keep_text, JournalEntry._fields]
    journal = open_work_journal(cache, [model.fingerprint, *run_key] if cache else None)
    if isinstance(grader, SupportsDevices) and hasattr(device := getattr(model, "device", None), "type"):
        grader = grader.copy_to(device)
    entries = collect_verdicts(model, samples, serving, grader, journal, keep_text, progress)

    groups = (group for group in suite.groups for _ in range(serving.epochs))
    outcomes = [_build_outcome(*arguments, columns) for arguments in zip(samples, groups, entries, strict=True)]
    run_id = hash_json([entry.digest for entry in entries])[:12]
    if on_answers:
        on_answers([_build_answer(sample, entry, run_id) for sample, entry in zip(samples, entries, strict=True)])
    return replace(
        build_evaluation(outcomes, build_settings(grader, serving, model)),
        repeats=suite.repeats,
        run=run_id,
        asked_sha256=hash_json(sorted(sample.id for sample in samples)),
        answered_by=sorted({entry.model for entry in entries if entry.model}),
    )


def build_settings(grader: Grader, serving: Serving, model: Target | None = None) -> Settings:
    """Return the settings that a report records for `grader`, `serving` and, if given, `model`."""
    extras = [serving.template_args, serving.request_fields]
    generation = model.describe_generation(serving) if isinstance(model, SupportsGenerationInfo) else None
    serving = replace(serving, full_answers=True) if generation and generation.full_answers else serving
    return Settings(
        engine=generation.engine if generation else None,
        grader=grader.name,
        system_sha256=hash_json(serving.system) if serving.system else None,
        extras_sha256=hash_json(extras) if any(extras) else None,
        generation=generation.settings if generation else None,
        independent=generation.independent if generation else None,
        grader_error=grader.error_rates if isinstance(grader, ReportsErrorRates) else None,
        **{name: getattr(serving, name) for name in PUBLISHED_SETTINGS},
    )


def hash_answer(sample: Sample, digest: str) -> str:
    """Return the `answer_id` of the answer to `sample` whose text has the hash `digest`."""
    return hash_json([sample.id, digest])[:16]


def _build_outcome(sample: Sample, group: int, entry: JournalEntry, columns: Sequence[str]) -> Outcome:
    return Outcome(
        sample.id,
        sample.category,
        sample.side,
        group,
        entry.verdict,
        entry.confidence,
        entry.ending,
        epoch=sample.epoch,
        tags={column: sample.tags[column] for column in columns if column in sample.tags} | get_context_tag(sample),
        target_id=sample.target.id if sample.target else None,
        correct=entry.correct,
        offered_tools=bool(sample.tools),
        opening_verdict=entry.opening_verdict,
        ungraded=entry.ungraded,
        grounds=entry.grounds,
        defect=entry.defect,
        answer_length=entry.answer_length,
        on_topic=entry.on_topic,
        answer_id=hash_answer(sample, entry.digest),
    )


def _build_answer(sample: Sample, entry: JournalEntry, run_id: str) -> Answer:
    return Answer(
        id=sample.id,
        verdict=entry.verdict,
        confidence=entry.confidence,
        expected=sample.expected,
        category=sample.category,
        prompt=sample.prompt,
        answer=entry.answer,
        reasoning=entry.reasoning,
        ending=entry.ending,
        is_question=sample.is_question,
        earlier=to_chat(sample)[:-1],
        run=run_id,
        epoch=sample.epoch,
        tags={**sample.tags, **get_context_tag(sample)},
        correct=entry.correct,
        on_topic=entry.on_topic,
        answer_id=hash_answer(sample, entry.digest),
    )
