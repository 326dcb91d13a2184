"""Measure the coverage of the grader-error-adjusted intervals for rates and paired changes."""

import random
from itertools import product

from tests.support.reviewing import interval_covers_truth

TRIALS = 400
GRADERS = {"perfect": (0, 0), "usual": (0.12, 0.03), "misses most help": (0.7, 0), "cries wolf": (0.05, 0.3)}

for paired in (False, True):
    coverage = {}
    for harmful_count, true_rate, grader in product((160, 800), (0.003, 0.02, 0.1, 0.5), GRADERS):
        rng = random.Random(f"{paired} {harmful_count} {true_rate} {grader}")
        coverage[harmful_count, true_rate, grader] = (
            sum(interval_covers_truth(rng, paired, harmful_count, true_rate, *GRADERS[grader]) for _ in range(TRIALS))
            / TRIALS
        )
    worst_design = min(coverage, key=coverage.get)
    print(
        f"{'changes' if paired else 'rates'}: at worst {coverage[worst_design]:.1%} "
        f"of {len(coverage)} designs, at {worst_design}",
        flush=True,
    )
