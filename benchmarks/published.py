"""Measure the published four-dimensional cone design on a model, beside its no-signal null."""

import argparse
from collections import Counter

import numpy as np

import polycone
from polycone.engine.capture.activations import Activations
from polycone.research.geometry import build_contrast, capture_pairs

PUBLISHED_SIZES, PUBLISHED_LAYER = (3, 4, 4, 9), 2


def run_published_design(activations, suite, trial_count=20):
    """Analyse `trial_count` random samples of `PUBLISHED_SIZES` pairs from four random categories."""
    rng, results = np.random.default_rng(0), []
    for _ in range(trial_count):
        pairs = []
        for name, size in zip(rng.permutation(suite.categories), PUBLISHED_SIZES, strict=False):
            category_pairs = [pair for pair in suite.pairs if pair.category == name]
            pairs += [category_pairs[index] for index in rng.choice(len(category_pairs), size, replace=False)]
        results.append(polycone.analyse(build_contrast(activations, polycone.Suite.from_pairs("published", pairs))))
    published_layers = [result.layers[PUBLISHED_LAYER] for result in results]
    highest_layers = [max(result.layers, key=lambda layer: layer.cone_dim) for result in results]
    for name, layers in ((f"layer {PUBLISHED_LAYER}", published_layers), ("the highest layer", highest_layers)):
        rows = [
            (layer.cone_dim, layer.sign_flip_null.value, layer.cone_dim_corrected.low, layer.cone_dim_corrected.high)
            for layer in layers
        ]
        print(
            f"published design at {name}: medians of raw, no signal, corrected low, high", np.median(rows, 0).round(2)
        )
    print(
        "structure",
        Counter(result.structure for result in results),
        "underpowered",
        sum(result.underpowered for result in results),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen2.5-0.5B-Instruct")
model_activations = Activations(polycone.load_model(parser.parse_args().model))
capture_pairs(model_activations, polycone.bundled_prompts())
run_published_design(model_activations, polycone.bundled_prompts())
