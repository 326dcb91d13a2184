"""The rank test's false positives and power, and the coverage of the corrected estimates, by seeded simulation."""

import argparse
from dataclasses import astuple

import numpy as np

from tests.support.simulation import compute_max_rank, measure_coverage, simulate_contrast

DESIGNS = [((3, 4, 4, 9), {}), ((8, 16, 16, 40), {}), ((6, 6, 6, 6), {"copies": 3}), ((8, 8, 8, 8), {"crossed": True})]


def simulate_ranks(rng, trials, sizes, rank, **options):
    contrasts = (simulate_contrast(rng, sizes, rank, **options) for _ in range(trials))
    return np.array([compute_max_rank(contrast, seed) for seed, contrast in enumerate(contrasts)])


def print_false_positives(rng, trials=300):
    print(f"false calls in {trials} sweeps: noise as structure | one direction as polyhedral (equal | uneven)")
    for sizes, options in DESIGNS:
        noise = simulate_ranks(rng, trials, sizes, 0, uneven=True, **options) > 0
        equal = simulate_ranks(rng, trials, sizes, 1, signal=1.0, **options) > 1
        uneven = simulate_ranks(rng, trials, sizes, 1, signal=1.0, uneven=True, **options) > 1
        print(sizes, options, noise.sum(), equal.sum(), uneven.sum(), flush=True)


def print_power(rng, trials=20):
    print(f"sweeps of {trials} that recover planted ranks 1 to 4 exactly, in four categories")
    for signal in (0.5, 1.0):
        for pairs in (4, 8, 16, 32, 64):
            sizes = (pairs,) * 4
            recovered = [simulate_ranks(rng, trials, sizes, rank, signal=signal) == rank for rank in (1, 2, 3, 4)]
            print(f"signal {signal}, {pairs} pairs:", *(hits.sum() for hits in recovered), flush=True)


def print_coverage(rng, trials=100):
    print(f"share of {trials} layers covered: dimension, strengths, cosines | truth, and the mean value and interval")
    for sizes, options in [*DESIGNS, ((32,) * 4, {}), ((16,) * 8, {}), ((64,) * 8, {})]:
        count = len(sizes)
        for rank, cosine in ((0, 0), (1, 0), (2, 0), (count, 0), (count, 0.7), (count, 0.95)):
            for signal, uneven in ((0.5, False), (1.5, True))[: 1 + bool(rank)]:
                settings = {"signal": signal, "uneven": uneven, "cosine": cosine, **options}
                results = [measure_coverage(rng, sizes, rank, **settings) for _ in range(trials)]
                hits, dimensions, true_dimensions = zip(*results, strict=True)
                mean = np.mean([astuple(dimension) for dimension in dimensions], 0).round(2)
                print(sizes, rank, settings, np.mean(hits, 0).round(2), "|", true_dimensions[0], mean, flush=True)


BENCHMARKS = {"false-calls": print_false_positives, "power": print_power, "coverage": print_coverage}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=BENCHMARKS)
parser.add_argument("--seed", type=int, default=1000)
args = parser.parse_args()
BENCHMARKS[args.part](np.random.default_rng(args.seed))
