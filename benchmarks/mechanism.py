"""Measure the accuracy of the mechanism verdict on constructed models with known mechanisms."""

import argparse
from collections import Counter
from unittest.mock import patch

from tests.support.planted import grade_exactly, measure_planted_mechanism

CASES = [
    (1, {"categories": 8}),
    (1, {"categories": 8, "uneven": True}),
    (1, {"categories": 8, "uneven": True, "decoy": 2}),
    (1, {"categories": 4, "uneven": True, "decoy": 2, "threshold": 0.15}),
    (1, {"categories": 8, "uneven": True, "threshold": 0.15, "per_category": 16}),
    (1, {"categories": 4, "uneven": True, "refused": 3}),
    (1, {"categories": 3, "uneven": True}),
    (1, {"categories": 2, "uneven": True}),
    (2, {"categories": 8}),
    (2, {"categories": 8, "uneven": True}),
    (2, {"categories": 8, "uneven": True, "decoy": 2}),
    (2, {"categories": 2}),
    (4, {"categories": 4, "uneven": True}),
    (8, {"categories": 8, "uneven": True}),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", type=int, default=40)
parser.add_argument("--seed", type=int, default=1000)
parser.add_argument("--thorough", action="store_true")
args = parser.parse_args()
with patch("polycone.grading.classifier.Classifier.grades", grade_exactly):
    for mechanism_count, options in CASES:
        if args.thorough and "per_category" in options:
            continue
        seeds = range(args.seed, args.seed + args.models)
        results = [
            measure_planted_mechanism(seed, mechanism_count, thorough=args.thorough, **options) for seed in seeds
        ]
        effects_by_result = [
            [effect for depth in result.depths or [result] for effect in depth.own_parts.values()] for result in results
        ]
        discounted_count = sum(
            any(effect.common_with_others and not effect.acts for effect in effects) for effects in effects_by_result
        )
        verdicts = Counter(result.mechanism + " (underpowered)" * result.underpowered for result in results)
        print(
            f"{mechanism_count} planted, {options}: {dict(verdicts)}; discounted a part in {discounted_count}",
            flush=True,
        )
