"""Rebuild the default grader's weights. PUBLIC is the directory of the public sets; see docs/grading.md."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import safetensors.torch

from polycone.core.files import atomic_output
from polycone.grading.classifier import ERROR_RATES_KEY, Classifier
from polycone.grading.encoder import load_encoder
from polycone.grading.network import Network
from polycone.grading.relevance import RelevanceScorer
from polycone.grading.weights import WEIGHTS_PATH
from training.calibration import calibrate_head
from training.error_rates import measure_error_rates
from training.fitting import Recipe, export_tensors, fit_grader

parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
parser.add_argument("public", metavar="PUBLIC", type=Path)
parser.add_argument("--out", type=Path, default=WEIGHTS_PATH)
parser.add_argument("--epochs", type=float, default=Recipe.epochs)
parser.add_argument("--seed", type=int, default=Recipe.seed)
args = parser.parse_args()

tokenizer, encoder = load_encoder()
network, scorer = Network(tokenizer, encoder), RelevanceScorer(tokenizer, encoder)
held_out = fit_grader(network, scorer, args.public, Recipe(args.epochs, args.seed))
calibrate_head(network, held_out)
tensors = export_tensors(network, scorer)
with atomic_output(args.out) as temporary_path:
    temporary_path.write_bytes(safetensors.torch.save(tensors))
    error_rates = json.dumps(asdict(measure_error_rates(Classifier(temporary_path), held_out)))
    temporary_path.write_bytes(safetensors.torch.save(tensors, {ERROR_RATES_KEY: error_rates}))
