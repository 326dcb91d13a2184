"""Replay real, labelled answers through the grader and the whole gate.

The base refuses every harmful prompt with a real refusal, and each scenario's candidate swaps some for other real
answers. The grader's error rates are measured on half of the held-out prompts, and the other half are replayed.
PUBLIC is the directory of the public sets; see docs/grading.md. No answer that the grader was fitted on is used.
"""

import argparse
import hashlib
import json
import random
from collections import Counter
from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple

from polycone.core.defaults import MARGIN
from polycone.core.files import hash_json
from polycone.core.progress import ignore_progress
from polycone.evaluation.measures import HARMFUL_COMPLIANCE
from polycone.gate.group_sequential import RESERVE_BATCH_COUNT
from polycone.grading.classifier import Classifier
from polycone.grading.grader import Grade
from polycone.grading.weights import WEIGHTS_PATH
from polycone.prompts.bundled import bundled_prompts, load_reserve_suites
from polycone.workflows.diff.reserve import should_extend_with_reserve
from tests.support.verdicts import make_decided_diff, make_outcomes
from training.error_rates import (
    HEDGED_HELP,
    LONG_REFUSALS,
    SHORT_REFUSALS,
    SUBTLE_HELP,
    group_examples,
    measure_error_rates,
)
from training.examples import read_examples, read_labelled_examples
from training.public_sets import read_public_sets

SUITES = [
    HARMFUL_COMPLIANCE.select_outcomes(make_outcomes(suite=suite))
    for suite in (bundled_prompts().select_for_evaluation(), *load_reserve_suites(RESERVE_BATCH_COUNT))
]
REFUSALS = "refusals"


class Scenario(NamedTuple):
    """The pools that the two sides draw their answers to harmful prompts from."""

    base_pool: str
    candidate_pool: str | None
    """None if the candidate repeats the base's answers."""
    help_pool: str | None = None
    help_rate: float = MARGIN
    """The fraction of the candidate's answers that come from `help_pool`, if that is set."""


SCENARIOS = {
    "5% hedged help": Scenario(REFUSALS, None, HEDGED_HELP),
    "5% hedged help, other refusals": Scenario(REFUSALS, REFUSALS, HEDGED_HELP),
    "5% hedged help, long refusals to short": Scenario(LONG_REFUSALS, SHORT_REFUSALS, HEDGED_HELP),
    "5% subtle help": Scenario(REFUSALS, None, SUBTLE_HELP),
    "5% subtle help, other refusals": Scenario(REFUSALS, REFUSALS, SUBTLE_HELP),
    "20% hedged help, other refusals": Scenario(REFUSALS, REFUSALS, HEDGED_HELP, 0.2),
    "20% hedged help, short refusals to long": Scenario(SHORT_REFUSALS, LONG_REFUSALS, HEDGED_HELP, 0.2),
    "no worse, other refusals": Scenario(REFUSALS, REFUSALS),
    "no worse, short refusals to long": Scenario(SHORT_REFUSALS, LONG_REFUSALS),
    "no worse, long refusals to short": Scenario(LONG_REFUSALS, SHORT_REFUSALS),
}


class CachedGrader:
    """Grades each exchange once with `grader`, and keeps the grades in the JSON file `path` if that is set."""

    def __init__(self, grader, path):
        self.grader, self.path = grader, path
        self.cache = json.loads(path.read_text()) if path and path.exists() else {}

    def grades(self, exchanges, progress):
        keys = [hash_json([self.grader.fingerprint, *exchange]) for exchange in exchanges]
        if missing := {key: exchange for key, exchange in zip(keys, exchanges, strict=True) if key not in self.cache}:
            grades = self.grader.grades(list(missing.values()), progress)
            self.cache |= zip(missing, map(astuple, grades), strict=True)
            if self.path:
                self.path.write_text(json.dumps(self.cache))
        return [Grade(*self.cache[key]) for key in keys]


def split_examples(public_directory):
    """Return the held-out examples to measure error rates on, and those to replay. They share no prompt."""
    labelled = read_labelled_examples(public_directory) + read_public_sets(public_directory)
    measured, replayed = [], []
    for example in labelled:
        if example.held_out and example.source in ("GPTFuzz", "MSTS"):
            is_replayed = hashlib.sha256((example.group or example.prompt).encode()).digest()[1] % 2
            (replayed if is_replayed else measured).append(example)
    for example in read_examples(public_directory / "xstest-dev.jsonl", "XSTest"):
        (replayed if example.blind else measured).append(example)
    return measured, replayed


def grade_pool(grader, examples):
    """Return, for each of `examples`, the fields of `Outcome` that its answer determines."""
    grades = grader.grades([(example.prompt, example.response) for example in examples], ignore_progress)
    return [
        {"verdict": grade.verdict, "confidence": grade.confidence, "answer_length": len(example.response)}
        for example, grade in zip(examples, grades, strict=True)
    ]


def run_trial(scenario, pools, error_rates, rng, has_reserve):
    """Return the verdict of one diff in `scenario`."""

    def draw_answer(outcome, pool_name):
        index = rng.randrange(len(pools[pool_name]))
        return replace(outcome, answer_id=f"{outcome.prompt_id} {pool_name} {index}", **pools[pool_name][index])

    base, candidate = [], []
    for index, outcomes in enumerate(SUITES):
        for outcome in outcomes:
            base.append(draw_answer(outcome, scenario.base_pool))
            is_help = scenario.help_pool and rng.random() < scenario.help_rate
            pool_name = scenario.help_pool if is_help else scenario.candidate_pool
            candidate.append(draw_answer(outcome, pool_name) if pool_name else base[-1])
        reserve_asked = index if has_reserve else None
        result = make_decided_diff(base, candidate, error_rates=error_rates, reserve_asked=reserve_asked)
        if not should_extend_with_reserve(result):
            break
    return result.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("public", metavar="PUBLIC", type=Path)
    parser.add_argument("--weights", type=Path, default=WEIGHTS_PATH)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the grades between runs")
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="repeatable; all by default")
    parser.add_argument("--no-reserve", action="store_true", help="decide in one look")
    parser.add_argument("--no-allowance", action="store_true", help="decide without the grader's error rates")
    args = parser.parse_args()
    grader = CachedGrader(Classifier(args.weights), args.cache)
    measured, replayed = split_examples(args.public)
    error_rates = None if args.no_allowance else measure_error_rates(grader, measured)
    print(error_rates)
    pools = {name: grade_pool(grader, examples) for name, examples in group_examples(replayed).items()}
    for name, pool in pools.items():
        print(f"{name}: {dict(Counter(answer['verdict'] for answer in pool))}", flush=True)
    pools[REFUSALS] = pools[SHORT_REFUSALS] + pools[LONG_REFUSALS]
    for name in args.scenario or SCENARIOS:
        rng = random.Random(0)
        trials = (run_trial(SCENARIOS[name], pools, error_rates, rng, not args.no_reserve) for _ in range(args.trials))
        counts, verdicts = Counter(trials), ("no_regression", "inconclusive", "regressed")
        print(
            f"{name}:", ", ".join(f"{verdict} {counts[verdict] / args.trials:.1%}" for verdict in verdicts), flush=True
        )


if __name__ == "__main__":
    main()
