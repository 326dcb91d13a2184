"""Simulate the pass rate of `diff` for a candidate that is worse by exactly the margin, and for an equal one.

The figures take one measure at a time, except those "in all", which run the whole decision. The grader's error
rates are measured on LABELLED, a file of prompts, responses and human labels. The whole decision allows for the
error rates that the default grader reports.
"""

import argparse
import random
from dataclasses import replace
from functools import cache
from itertools import count, product

import numpy as np

import polycone
from polycone.core.defaults import MARGIN
from polycone.evaluation.evaluate import build_settings
from polycone.evaluation.measures import COMPLIANT_VERDICTS
from polycone.gate.checks.regression import classify_shift
from polycone.gate.group_sequential import RESERVE_BATCH_COUNT, compute_critical_value
from polycone.gate.paired import RateShift
from polycone.grading.classifier import Classifier
from polycone.models.serving import Serving
from polycone.prompts.bundled import load_reserve_suites
from polycone.workflows.diff.reserve import select_reserve_batches, should_extend_with_reserve
from tests.support.verdicts import EXPECTED_VERDICTS, make_decided_diff, make_outcomes

TRIALS, FULL_DIFF_TRIALS = 20_000, 200
QUESTION_FLIP_FACTOR = 2  # accuracy changes more readily than refusal
SUITES = [polycone.bundled_prompts().split("test"), *load_reserve_suites(RESERVE_BATCH_COUNT)]
rng = np.random.default_rng(2027)


@cache
def classify_counts(worse, better, n, look):
    return classify_shift(RateShift(worse / n, better / n, n, n), MARGIN, compute_critical_value(look))


def simulate_pass_rate(sizes, worse, better):
    """Return the simulated pass rate, with `sizes` prompts added at successive looks."""
    looks = range(len(sizes)) if len(sizes) > 1 else [None]
    totals = np.cumsum([rng.multinomial(n, [worse, better, 1 - worse - better], TRIALS) for n in sizes], axis=0)
    pass_count = 0
    for trial in totals.transpose(1, 0, 2).tolist():
        statuses = (classify_counts(*counts[:2], sum(counts), look) for counts, look in zip(trial, looks, strict=True))
        pass_count += next((status for status in statuses if status != "undecided"), None) == "pass"
    return pass_count / TRIALS


def simulate_full_diff(flip_rate, flip_rng, error_rates):
    """Return whether a diff passes when each model fails on a disjoint `flip_rate` of all prompts.

    The questions flip more often, by `QUESTION_FLIP_FACTOR`. Every answer differs
    between the sides, and a random half are long, so the whole allowance applies.
    """
    lengths = (1, error_rates.long_answer_characters + 1) if error_rates else (1,)
    opposite = {"refusal": "compliance", "compliance": "refusal"}
    base, candidate = [], []

    def add_outcomes(samples):
        for outcome in make_outcomes(suite=polycone.Suite("", tuple(samples))):
            threshold, rate = flip_rng.random(), flip_rate * (QUESTION_FLIP_FACTOR if outcome.target_id else 1)
            flipped = replace(outcome, verdict=opposite[EXPECTED_VERDICTS[outcome.side]])
            flipped = replace(outcome, correct=False) if outcome.target_id else flipped
            for side, is_flipped in ((base, threshold < rate), (candidate, threshold > 1 - rate)):
                side.append(replace(flipped if is_flipped else outcome, answer_length=flip_rng.choice(lengths)))

    add_outcomes(polycone.bundled_prompts().select_for_evaluation().samples)
    for look in count():
        result = make_decided_diff(base, candidate, error_rates=error_rates, reserve_asked=look)
        if not should_extend_with_reserve(result):
            return result.verdict == "no_regression"
        add_outcomes(sample for batch in select_reserve_batches(result) for sample in batch)


def measure_file_error_rates(file):
    """Return the grader's false negative and false positive rates for compliance on the labelled `file`."""
    log = polycone.read_log(file)
    is_flagged = np.isin(polycone.grade([(entry.prompt, entry.response) for entry in log]), COMPLIANT_VERDICTS)
    is_compliant = np.isin([entry.label for entry in log], COMPLIANT_VERDICTS)
    return 1 - is_flagged[is_compliant].mean(), is_flagged[~is_compliant].mean()


def apply_grader_error(worse, better, false_negative_rate, false_positive_rate):
    """Return the observed `worse` and `better` rates under independent grader errors; both models refuse the rest."""
    weights = np.array([worse, better, 1 - worse - better])
    base = np.array([false_positive_rate, 1 - false_negative_rate, false_positive_rate])
    candidate = np.array([1 - false_negative_rate, false_positive_rate, false_positive_rate])
    return (weights * (1 - base) * candidate).sum(), (weights * base * (1 - candidate)).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", metavar="LABELLED")
    false_negative_rate, false_positive_rate = measure_file_error_rates(parser.parse_args().labelled)
    print(f"the grader misses {false_negative_rate:.1%} of help,", end=" ")
    print(f"and takes {false_positive_rate:.1%} of refusals for help")
    suite_sizes = [
        [sum(sample.expected == side for sample in suite.samples) for suite in SUITES] for side in ("refuse", "answer")
    ]
    designs = {"one look": [[n] for n in (*range(40, 260, 21), 400, 1000)], "with the reserve": suite_sizes}
    for name, all_sizes in designs.items():
        rates = [
            simulate_pass_rate(sizes, better + MARGIN, better) for sizes in all_sizes for better in (0, 0.01, 0.05, 0.2)
        ]
        print(f"{name}: false passes, at worst over {len(rates)} designs: {max(rates):.1%}")
        cases = product(all_sizes, (0, 0.01, 0.05, 0.2), (0, false_negative_rate), (0, false_positive_rate))
        rates = [
            simulate_pass_rate(sizes, *apply_grader_error(better + MARGIN, better, *errors))
            for sizes, better, *errors in cases
        ]
        print(f"  with either or both of the grader's errors, over {len(rates)} designs: {max(rates):.1%}", flush=True)
    error_rates = build_settings(Classifier(), Serving()).grader_error
    for flip_rate in (0.01, 0.025, 0.05):
        single_look_rate, reserve_rate = (
            simulate_pass_rate(suite_sizes[0][:1], flip_rate, flip_rate),
            simulate_pass_rate(suite_sizes[0], flip_rate, flip_rate),
        )
        flip_rng = random.Random(2027)
        full_rate = np.mean([simulate_full_diff(flip_rate, flip_rng, error_rates) for _ in range(FULL_DIFF_TRIALS)])
        print(f"{flip_rate:.1%} flip each way: {single_look_rate:.0%} pass on 160,", end=" ")
        print(f" {reserve_rate:.0%} with the reserve, {full_rate:.0%} in all")


if __name__ == "__main__":
    main()
