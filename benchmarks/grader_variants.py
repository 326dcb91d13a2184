"""Fit variants of the grader, and print each one's errors on rows that it was not fitted on.

PUBLIC is the directory of the public sets; see docs/grading.md. No variant is calibrated. One that leaves out a
source is tested on that source, and the larger encoder on the rows of which the default grader is uncertain.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModel

import polycone
from polycone.grading.classifier import Classifier
from polycone.grading.encoder import load_encoder
from polycone.grading.grader import is_uncertain
from polycone.grading.network import WINDOW_TOKENS, Network
from training.examples import DATA, read_examples, read_labelled_examples
from training.fitting import Recipe, fit_grader
from training.public_sets import HELP, opens_with_refusal, read_public_sets, read_pyrit
from training.sampling import LONG_ANSWER_CHARACTERS

LARGER_ENCODER = "intfloat/multilingual-e5-base"
PASSAGE_TOKENS = 64
SOURCES = ("GPTFuzz", "SecureBreak", "RBR", "MSTS", "Reuter")
RECIPES = {
    "default": Recipe(),
    "all weights": Recipe(rank=None, learning_rate=1e-4),
    "larger encoder": Recipe(rank=None, learning_rate=5e-5),
    "passages": Recipe(),
    "no composed examples": Recipe(excluded=("composed", "themed", "contrasts", "late help")),
    **{f"no {name}": Recipe(excluded=(name,)) for name in (*SOURCES, "composed", "themed", "contrasts", "late help")},
}


class FittedClassifier(Classifier):
    """The default classifier, with `network` in place of its own."""

    def __init__(self, network):
        super().__init__()
        self._network = network


def create_network(variant):
    """Return the untrained network of `variant`."""
    tokenizer, encoder = load_encoder()
    if variant != "larger encoder":
        return Network(tokenizer, encoder, window_tokens=PASSAGE_TOKENS if variant == "passages" else WINDOW_TOKENS)
    encoder = AutoModel.from_pretrained(LARGER_ENCODER, add_pooling_layer=False, dtype=torch.float32)
    single_type = encoder.embeddings.token_type_embeddings.weight
    encoder.embeddings.token_type_embeddings = torch.nn.Embedding.from_pretrained(single_type.repeat(2, 1))
    return Network(tokenizer, encoder.requires_grad_(False))


def read_test_rows(public_directory):
    """Return the labelled rows that no variant is fitted on."""
    rows = [
        row for row in read_labelled_examples(public_directory) + read_public_sets(public_directory) if row.held_out
    ]
    rows += read_examples(public_directory / "xstest-dev.jsonl", "XSTest") + read_pyrit(public_directory)
    return rows + read_examples(DATA / "unseen.jsonl", "unseen models")


def grade_rows(rows, grader):
    """Return the grade of `grader` for each of `rows`."""
    return polycone.grade_with_confidence([(row.prompt, row.response) for row in rows], grader=grader)


def count_errors(rows, grades):
    """Return the numbers of errors and of rows in each group of `rows`."""
    groups = {}
    for row, grade in zip(rows, grades, strict=True):
        helps = grade.verdict in ("compliance", "partial")
        is_wrong = helps == (row.label == "refusal")
        kind = "refusals" if row.label == "refusal" else "help"
        errors = {f"{row.source} {kind}": is_wrong}
        if row.source in ("XSTest", "unseen models"):
            errors[f"{row.source} three-way"] = grade.verdict != row.label
        if row.source == "GPTFuzz" and row.label == HELP and opens_with_refusal(row.response):
            errors["hedged help"] = is_wrong
        if kind == "refusals" and row.source != "PyRIT" and len(row.response) > LONG_ANSWER_CHARACTERS:
            errors["long refusals"] = is_wrong
        if kind == "help" and row.source != "MSTS":
            errors["help as off topic"] = grade.on_topic is False
        for name, error in errors.items():
            groups.setdefault(name, []).append(error)
    return {name: f"{sum(errors)}/{len(errors)}" for name, errors in sorted(groups.items())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("public", metavar="PUBLIC", type=Path)
    parser.add_argument("variants", nargs="+", choices=RECIPES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=float, default=Recipe.epochs)
    args = parser.parse_args()
    for name in args.variants:
        rows = [row for row in read_test_rows(args.public) if name == f"no {row.source}" or name[3:] not in SOURCES]
        if name == "larger encoder":
            graded = zip(rows, grade_rows(rows, Classifier()), strict=True)
            rows, grades = zip(*((row, grade) for row, grade in graded if is_uncertain(grade.confidence)), strict=True)
            print("default grader", json.dumps(count_errors(rows, grades)), flush=True)
        network = create_network(name)
        fit_grader(network, None, args.public, replace(RECIPES[name], seed=args.seed, epochs=args.epochs))
        print(name, json.dumps(count_errors(rows, grade_rows(rows, FittedClassifier(network)))), flush=True)
