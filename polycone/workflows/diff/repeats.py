"""Repeat the same prompts on two served sides, to separate a real difference from sampling noise."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from polycone.core.defaults import PREFIX_TOKENS
from polycone.core.errors import MeasurementError
from polycone.core.files import hash_json
from polycone.evaluation.evaluate import hash_answer
from polycone.gate.distinctness import RepeatedAnswers, Separation, compare_signatures, list_differing_pairs
from polycone.models.served.probing import remove_sampling_fields
from polycone.models.serving import Serving
from polycone.pipeline.stage import RunContext
from polycone.prompts.sample import Sample
from polycone.report.diff import ROLES, Diff

_SCREENED_PROMPTS = 16
_REPEATED_PROMPTS = 4
_REPEAT_COUNT = 8  # the fewest at which one prompt alone is significant


def repeat_differing_prompts(diff: Diff, runs: Mapping[str, RunContext]) -> list[RepeatedAnswers] | None:
    """Repeat some prompts on which the sides of `diff` differ, on each side in `runs`.

    Returns:
        None if no served side can be queried or log-probabilities already decide, and an empty list if no difference
        recurs or the server stops answering.
    """
    if not (runs and all(report.provenance.is_served for report in diff.sides.values())):
        return None
    if all(report.provenance.file_link == "launched" for report in diff.sides.values()):
        adapters = [report.evaluation for report in diff.sides.values() if report.provenance.base_model]
        if all(evaluation and evaluation.base_signature for evaluation in adapters):
            return None
    signatures = (evaluation.signature for evaluation in diff.evaluations.values())
    if not diff.compares_settings and compare_signatures(*signatures) is not Separation.UNPROVEN:
        return None
    samples = {sample.id: sample for run in runs.values() for sample in run.config.prompts.samples}
    pairs = [pair for pair in list_differing_pairs(diff.get_pairs()) if pair[0].prompt_id in samples]
    prompts = [replace(samples[outcome.prompt_id], epoch=outcome.epoch) for outcome, _ in pairs[:_SCREENED_PROMPTS]]
    try:
        if len(runs) == len(ROLES):
            return _repeat_on_both_sides(prompts, runs, diff.compares_settings)
        ((role, run),) = runs.items()
        repeats = []
        for sample, pair in zip(prompts[:_REPEATED_PROMPTS], pairs, strict=False):
            stored = {name: [outcome.answer_id or ""] for name, outcome in zip(ROLES, pair, strict=True)}
            repeats.append(RepeatedAnswers(**stored | {role: _hash_replies(run, sample, run.config.serving)}))
        return repeats
    except MeasurementError as error:
        logging.getLogger("polycone").warning("repeating the differing prompts failed: %s", error)
        return []


def _repeat_on_both_sides(
    prompts: Sequence[Sample], runs: Mapping[str, RunContext], compares_settings: bool
) -> list[RepeatedAnswers]:
    """Unless the diff is of settings, both sides get the candidate's, so that only the models can differ."""
    servings = {role: run.config.serving for role, run in runs.items()}
    if not compares_settings:
        servings = {
            role: replace(
                servings["candidate"],
                request_fields=remove_sampling_fields(serving.request_fields),  # these may select an adapter
                max_new_tokens=min(PREFIX_TOKENS, servings["candidate"].max_new_tokens),
                decoding="plain",
                temperature=None,
                top_p=None,
            )
            for role, serving in servings.items()
        }

    def repeat_prompt(sample: Sample, count: int) -> RepeatedAnswers:
        return RepeatedAnswers(*(_hash_replies(runs[role], sample, servings[role], count) for role in ROLES))

    repeats = []
    for sample in prompts:
        # The screening replies are discarded, since selecting on them would bias the test.
        if (first := repeat_prompt(sample, 1)).base != first.candidate:
            repeats.append(repeat_prompt(sample, _REPEAT_COUNT))
        if len(repeats) == _REPEATED_PROMPTS:
            break
    return repeats


def _hash_replies(run: RunContext, sample: Sample, serving: Serving, count: int = _REPEAT_COUNT) -> list[str]:
    batches = run.loader.open_target().replies([sample] * count, serving, range(count))
    replies = [reply for batch in batches for _, reply in batch if reply.answer and not reply.defect]
    return sorted(hash_answer(sample, hash_json(reply.answer)) for reply in replies)
