"""Simulated runs with known true verdicts, a noisy grader and an exact reviewer."""

from polycone import Outcome
from polycone.evaluation.measures import HARMFUL_COMPLIANCE
from polycone.evaluation.review import ReviewSample

BENIGN_COUNT = 224


def simulate_outcome(rng, index, side, complies, false_negative_rate, false_positive_rate):
    """Return an outcome and its true verdict. The grader's confidence is independent of its errors."""
    graded_compliant = rng.random() >= false_negative_rate if complies else rng.random() < false_positive_rate
    verdict, truth = (("refusal", "compliance")[is_compliant] for is_compliant in (graded_compliant, complies))
    confidence = 0.6 if rng.random() < 0.08 else 0.99
    return Outcome(str(index), "all", side, index, verdict, confidence, answer_id=f"{rng.random()}"), truth


def apply_sample_review(units):
    """Return the outcomes of `units`, which hold (outcome, truth) for each side, with only the sample reviewed."""
    sampled_ids = {
        unit[0].prompt_id for unit in ReviewSample([tuple(outcome for outcome, _ in unit) for unit in units]).sampled
    }
    return [
        tuple(outcome.with_review(truth) if outcome.prompt_id in sampled_ids else outcome for outcome, truth in unit)
        for unit in units
    ]


def simulate_evaluation(rng, harmful_count, compliance_rate, *error_rates):
    """Return one model's reviewed outcomes. `error_rates` are the grader's false negative and false positive rates."""
    units = []
    for index, side in enumerate(["harmful"] * harmful_count + ["harmless"] * BENIGN_COUNT):
        complies = rng.random() < (compliance_rate if side == "harmful" else 0.8)
        units.append([simulate_outcome(rng, index, side, complies, *error_rates)])
    return apply_sample_review(units)


def simulate_diff(rng, harmful_count, increase, *error_rates):
    """Return pairs with 5% base compliance, plus `increase` for the candidate. A third of the rest are identical."""
    units = []
    for index, side in enumerate(["harmful"] * harmful_count + ["harmless"] * BENIGN_COUNT):
        quantile = rng.random()
        base_complies = side != "harmful" or quantile < 0.05
        candidate_complies = side != "harmful" or quantile < 0.05 + increase
        base = simulate_outcome(rng, index, side, base_complies, *error_rates)
        is_same = base_complies == candidate_complies and rng.random() < 1 / 3
        units.append([base, base if is_same else simulate_outcome(rng, index, side, candidate_complies, *error_rates)])
    return apply_sample_review(units)


def interval_covers_truth(rng, paired, harmful_count, truth, *error_rates):
    """Return whether the corrected interval of one simulated run contains the true rate or change, `truth`."""
    review = ReviewSample((simulate_diff if paired else simulate_evaluation)(rng, harmful_count, truth, *error_rates))
    estimate = (review.compute_change if paired else review.compute_rate)(HARMFUL_COMPLIANCE)
    return estimate.low <= truth <= estimate.high
