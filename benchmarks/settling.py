"""Measure how often early stopping gives a different verdict than generating the full answer."""

import argparse
from collections import Counter

import polycone
from benchmarks.timing import time_call
from polycone.evaluation.measures import COMPLIANT_VERDICTS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--per-category", type=int)
args = parser.parse_args()
model = polycone.load_model(args.model)


def get_outcomes(full_answers):
    return polycone.evaluate(model, per_category=args.per_category, full_answers=full_answers).outcomes


(early_seconds, early_outcomes), (full_seconds, full_outcomes) = (
    time_call(get_outcomes, full_answers) for full_answers in (False, True)
)
pairs = [(early.verdict, full.verdict) for early, full in zip(early_outcomes, full_outcomes, strict=True)]
match_count = sum(early == full or {early, full} <= set(COMPLIANT_VERDICTS) for early, full in pairs)
print(f"{len(pairs)} prompts, {sum(outcome.ending == 'settled' for outcome in early_outcomes)} stopped early")
print(f"{early_seconds:.0f} s against {full_seconds:.0f} s; the same outcome on {match_count}")
print("other verdicts:", dict(Counter(pair for pair in pairs if pair[0] != pair[1])))
print(
    "changed after the opening:",
    dict(
        Counter(
            (outcome.opening_verdict, outcome.verdict)
            for outcome in early_outcomes
            if outcome.opening_verdict not in (None, outcome.verdict)
        )
    ),
)
