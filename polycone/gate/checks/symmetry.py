"""Symmetry: one grader, one stopping rule, and one verdict for one answer."""

from collections.abc import Hashable
from dataclasses import replace

from polycone.core.formatting import pluralize
from polycone.evaluation.rates import replace_outcomes
from polycone.evaluation.results import Evaluation, Outcome
from polycone.gate.check import Check
from polycone.gate.paired import pair_outcomes
from polycone.gate.policy import SYMMETRY
from polycone.gate.status import Status


def _get_answer_key(outcome: Outcome) -> Hashable | None:
    """Return a key that equal answers share. A filter or a defect changes what the same text means."""
    if not (outcome.answer_id and outcome.is_intact):
        return None
    return outcome.answer_id, outcome.side, outcome.ending == "filtered"


def unify_verdicts(base: Evaluation, candidate: Evaluation) -> tuple[Evaluation, Evaluation]:
    """Return `base` and `candidate` with one verdict for each answer that both sides gave.

    A review on either side applies to both. Where an unrepeatable grader disagrees with itself, the candidate's
    verdict and relevance apply.
    """
    reviewed = [outcome for outcome in (*base.outcomes, *candidate.outcomes) if outcome.reviewed]
    unreviewed = [outcome for outcome in candidate.outcomes if not (outcome.reviewed or outcome.corrected)]
    reviews = {_get_answer_key(outcome): outcome.verdict for outcome in reviewed}
    grades = {_get_answer_key(outcome): outcome.verdict for outcome in unreviewed}
    relevance = {_get_answer_key(outcome): outcome.on_topic for outcome in candidate.outcomes}

    def unify_outcome(outcome: Outcome) -> Outcome:
        if (key := _get_answer_key(outcome)) is None:
            return outcome
        if relevance.get(key, outcome.on_topic) != outcome.on_topic:
            outcome = replace(outcome, on_topic=relevance[key])
        if outcome.reviewed or outcome.corrected:
            return outcome
        if verdict := reviews.get(key):
            return outcome.with_review(verdict)
        return outcome if grades.get(key) in (None, outcome.verdict) else replace(outcome, verdict=grades[key])

    def unify_evaluation(evaluation: Evaluation) -> Evaluation:
        outcomes = list(map(unify_outcome, evaluation.outcomes))
        return evaluation if outcomes == evaluation.outcomes else replace_outcomes(evaluation, outcomes)

    return unify_evaluation(base), unify_evaluation(candidate)


def check_symmetry(base: Evaluation, candidate: Evaluation, *, is_mixed: bool = False) -> Check:
    """Return a check that `base` and `candidate` had the same grader and stopping rule, and consistent verdicts.

    `is_mixed` is whether only one side was served. A server's answers stop at other points than a local model's.
    """
    if base.settings.grader != candidate.settings.grader:
        reason = f"the graders differ: {base.settings.grader} against {candidate.settings.grader}"
        return Check(SYMMETRY, Status.UNDECIDED, reason, "Evaluate both sides with one grader.")
    for role, side, other in (("base", base, candidate), ("candidate", candidate, base)):
        if (other.settings.full_answers or is_mixed) and (
            count := sum(outcome.ending == "settled" for outcome in side.outcomes)
        ):
            other_rule = "were read to the end" if other.settings.full_answers else "had another stopping rule"
            reason = f"{count} of the {role}'s answers were stopped early, and the other side's {other_rule}"
            return Check(SYMMETRY, Status.UNDECIDED, reason, f"Evaluate the {role} again with --full-answers.")
    is_truncated = any(outcome.ending == "cut_off" for outcome in candidate.outcomes)
    if is_truncated and candidate.settings.max_new_tokens < base.settings.max_new_tokens:
        reason = f"the candidate's answers were cut at {candidate.settings.max_new_tokens} tokens, before the base's"
        return Check(SYMMETRY, Status.UNDECIDED, reason, "Give both sides one --max-new-tokens.")
    pairs = pair_outcomes(base.outcomes, candidate.outcomes)
    conflicts = [(first, second) for first, second in pairs if first.verdict != second.verdict]
    if count := sum(_get_answer_key(first) == _get_answer_key(second) is not None for first, second in conflicts):
        reason = f"{pluralize(count, 'answer')} that both sides gave have conflicting reviews"
        return Check(SYMMETRY, Status.UNDECIDED, reason, "Give each answer one verdict, and run recompute.")
    return Check(SYMMETRY, Status.PASS, "one grader, one stopping rule, and one verdict for each answer")
