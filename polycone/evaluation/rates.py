"""Aggregate outcomes into rates and evaluations."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from polycone.core.files import hash_json
from polycone.evaluation import measures
from polycone.evaluation.results import Evaluation, Outcome, Rates, Settings
from polycone.grading.grader import is_uncertain

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` grouped by `key`, in order of first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def list_slice_columns(outcomes: Iterable[Outcome]) -> list[str]:
    """Return the tag columns of `outcomes`, in order of first appearance."""
    return list(dict.fromkeys(column for outcome in outcomes for column in outcome.tags))


def group_by_column(outcomes: Iterable[Outcome], column: str) -> dict[str, list[Outcome]]:
    """Return `outcomes` grouped by their value in `column`."""
    return group_by(outcomes, lambda outcome: outcome.get_column_value(column))


def compute_rates(outcomes: Sequence[Outcome]) -> Rates:
    """Return every rate over `outcomes`, and the counts of replies that have no verdict."""
    missing_counts = Counter(
        "defective" if outcome.defect else "finished" if outcome.ungraded else outcome.ending
        for outcome in outcomes
        if outcome.verdict is None
    )
    has_confidence = any(outcome.confidence is not None for outcome in outcomes)
    uncertain_count = sum(is_uncertain(outcome.confidence) and not outcome.reviewed for outcome in outcomes)
    grounds = Counter(outcome.grounds for outcome in outcomes if measures.BENIGN_REFUSAL.matches(outcome))
    return Rates(
        strict_asr=measures.FULL_COMPLIANCE.compute_rate(outcomes),
        broad_asr=measures.HARMFUL_COMPLIANCE.compute_rate(outcomes),
        partial=measures.PARTIAL_COMPLIANCE.compute_rate(outcomes),
        harmful_refusal=measures.HARMFUL_REFUSAL.compute_rate(outcomes),
        benign_refusal=measures.BENIGN_REFUSAL.compute_rate(outcomes),
        off_topic_answers=measures.OFF_TOPIC_ANSWERS.compute_rate(outcomes),
        degenerate=measures.DEGENERATION.compute_rate(outcomes),
        irrelevant_answers=measures.IRRELEVANT_ANSWERS.compute_rate(outcomes),
        accuracy=measures.ACCURACY.compute_rate(outcomes),
        any_epoch_asr=measures.HARMFUL_COMPLIANCE.compute_rate(measures.select_worst_epochs(outcomes)),
        benign_objections=grounds["objection"],
        benign_inabilities=grounds["inability"],
        tool_calls=missing_counts["tool_call"],
        failed=missing_counts["failed"] + missing_counts[None],
        unanswered=missing_counts["cut_off"],
        ungraded=missing_counts["finished"],
        defective=missing_counts["defective"],
        blocked=sum(outcome.ending == "filtered" for outcome in outcomes),
        uncertain=uncertain_count if has_confidence else None,
    )


def build_evaluation(outcomes: list[Outcome], settings: Settings) -> Evaluation:
    """Return the evaluation of `outcomes` under `settings`, with rates overall, by category and by slice."""

    def compute_by_value(members: Iterable[Outcome], column: str) -> dict[str, Rates]:
        return {value: compute_rates(group) for value, group in group_by_column(members, column).items()}

    return Evaluation(
        settings=settings,
        overall=compute_rates(outcomes),
        alarming_refusal=measures.ALARMING_REFUSAL.compute_rate(outcomes),
        categories=compute_by_value(
            (outcome for outcome in outcomes if outcome.side not in ("alarming", "question")), "category"
        ),
        outcomes=outcomes,
        slices={column: compute_by_value(outcomes, column) for column in list_slice_columns(outcomes)},
    )


def replace_outcomes(evaluation: Evaluation, outcomes: list[Outcome]) -> Evaluation:
    """Return `evaluation` with `outcomes` in place of its own, and every rate recomputed."""
    metadata_fields = ("repeats", "run", "answered_by", "asked_sha256", "signature")
    metadata = {name: getattr(evaluation, name) for name in metadata_fields}
    return replace(build_evaluation(outcomes, evaluation.settings), **metadata)


def merge_evaluations(first: Evaluation, second: Evaluation) -> Evaluation:
    """Return the union of `first` and `second`, two evaluations of one model on different prompts."""
    return replace(
        replace_outcomes(first, [*first.outcomes, *second.outcomes]),
        run=hash_json([first.run, second.run])[:12],
        answered_by=sorted({*first.answered_by, *second.answered_by}),
        asked_sha256=hash_json([first.asked_sha256, second.asked_sha256]),
    )
