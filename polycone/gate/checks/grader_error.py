"""Check whether a human review has measured the grader's error."""

from collections.abc import Sequence

from polycone.core.formatting import format_percent_value
from polycone.core.statistics import Estimate
from polycone.evaluation.review import ReviewSample
from polycone.gate.check import REVIEW_ERROR_ADVICE, Check
from polycone.gate.policy import GRADER_ERROR
from polycone.gate.status import Status
from polycone.grading.grader import ErrorRates


def format_estimate(estimate: Estimate, limit: float | None = None) -> str:
    """Return `estimate` as a percentage and its interval, with enough digits to distinguish it from `limit`."""
    low, high = format_percent_value(estimate.low), format_percent_value(estimate.high)
    return f"{format_percent_value(estimate.value, limit)}% ({low}–{high})"


def check_grader_error(
    review: ReviewSample, borderline_names: Sequence[str] = (), error_rates: ErrorRates | None = None
) -> Check:
    """Return an optional check that passes if `review` is complete and `borderline_names` is empty.

    `borderline_names` are the checks that passed although the grader's error could put them past their limits.
    `error_rates` are those that the paired tests allowed for, if any.
    """
    # An answer that both sides gave is reviewed once.
    answers, adjusted = list({outcome.answer_id: outcome for outcome in review.answers}.values()), review.adjusted()
    if adjusted is None:
        reason = "the intervals leave out the grader's error"
        if reviewed_count := sum(outcome.reviewed for outcome in answers):
            reason += f", as only {reviewed_count} of the {len(answers)} sampled answers are reviewed"
        if error_rates:
            reason += "; the tests of harmful compliance allow only for its error on public answers"
        return Check(GRADER_ERROR, Status.UNCHECKED, reason, REVIEW_ERROR_ADVICE, required=False)
    reason = f"from a review of {len(answers)} answers, the grader agrees on {format_estimate(adjusted.agreement)}"
    if borderline_names:
        reason += f"; its error could still hide a breach of {', '.join(borderline_names)}"
        return Check(GRADER_ERROR, Status.UNDECIDED, reason, "A sample of this size cannot show more.", required=False)
    return Check(GRADER_ERROR, Status.PASS, reason, required=False)
