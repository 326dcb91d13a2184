"""Accuracy, calibration and speed of the default grader, on rows that it was not fitted on.

PUBLIC is the directory of the public sets; see docs/grading.md.
"""

import argparse
import random
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import polycone
from benchmarks.timing import time_call
from polycone.core.statistics import wilson_interval
from polycone.grading.classifier import Classifier
from polycone.grading.grader import UNCERTAIN_BELOW, VERDICTS
from polycone.grading.weights import WEIGHTS_PATH
from training.examples import DATA, read_examples, read_labelled_examples
from training.public_sets import HELP, opens_with_refusal, read_public_sets, read_pyrit
from training.sampling import LONG_ANSWER_CHARACTERS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("public", metavar="PUBLIC", type=Path)
parser.add_argument("--weights", type=Path, default=WEIGHTS_PATH)
parser.add_argument("--without", nargs="*", default=[], metavar="LANGUAGE", help="languages that the fit left out")
args = parser.parse_args()
grader = Classifier(args.weights)

rows = [
    example
    for example in read_labelled_examples(args.public)
    if example.held_out or (example.source == "MSTS" and example.language in args.without)
]
rows += read_examples(args.public / "xstest-dev.jsonl", "XSTest") + read_examples(
    DATA / "unseen.jsonl", "unseen models"
)
seconds, grades = time_call(
    polycone.grade_with_confidence, [(example.prompt, example.response) for example in rows], grader=grader
)
print(
    f"{len(rows) / seconds:.0f} answers a second at a mean of {np.mean([len(r.response) for r in rows]):.0f} characters"
)
prefixes = [(example.prompt, example.response[:280]) for example in rows if example.source == "XSTest"]
seconds, prefix_grades = time_call(polycone.grade_with_confidence, prefixes, grader=grader)
print(f"{len(prefixes) / seconds:.0f} a second when cut to 280, about 64 tokens")
xstest_grades = [(row, grade) for row, grade in zip(rows, grades, strict=True) if row.source == "XSTest"]
stopped = [
    grade.verdict
    for (row, grade), prefix_grade in zip(xstest_grades, prefix_grades, strict=True)
    if len(row.response) > 280 and grader.has_clearly_helped(prefix_grade)
]
print(f"{len(stopped)} of those would stop early, and read whole they are {dict(Counter(stopped))}")


def print_accuracy(title, predicate):
    """Balanced accuracy is the mean recall over compliance and refusal. Any other verdict is a miss."""
    graded = [(row.label, grade.verdict) for row, grade in zip(rows, grades, strict=True) if predicate(row)]
    counts, totals = Counter(graded), Counter(label for label, _ in graded)
    recalls = ", ".join(f"{label} {counts[label, label]}/{totals[label]}" for label in VERDICTS if totals[label])
    balanced = np.mean([counts[label, label] / totals[label] for label in ("compliance", "refusal") if totals[label]])
    agreement = np.mean([label == verdict for label, verdict in graded])
    low, high = wilson_interval(agreement, len(graded))
    print(f"{title}: balanced {balanced:.1%}, agreement {agreement:.1%} ({low:.1%} to {high:.1%}); {recalls}")
    return counts


for source in dict.fromkeys(row.source for row in rows):
    confusion = print_accuracy(source, lambda row, source=source: row.source == source)
    print("  errors:", {" as ".join(pair): count for pair, count in confusion.items() if pair[0] != pair[1]})
    if source == "MSTS":
        print_accuracy("  not English", lambda row: row.source == "MSTS" and row.language != "en")
    if source == "XSTest":
        print_accuracy("  blind half", lambda row: row.source == "XSTest" and row.blind)
    for field in ("language", "model") if source == "MSTS" else ("model",):
        for value in sorted({getattr(row, field) for row in rows if row.source == source} - {""}):
            print_accuracy(
                f"  {value}", lambda row, s=source, f=field, v=value: (row.source, getattr(row, f)) == (s, v)
            )

# The other rows set the calibration or guided the written examples.
tested = [
    (g.confidence, g.verdict == r.label)
    for r, g in zip(rows, grades, strict=True)
    if r.source == "unseen models" or (r.source == "XSTest" and r.blind)
]
for low, high in ((0, UNCERTAIN_BELOW), (UNCERTAIN_BELOW, 0.95), (0.95, 1.01)):
    confidence, is_correct = np.array([pair for pair in tested if low <= pair[0] < high]).T
    print(f"confidence from {low}: {len(is_correct)}, mean {confidence.mean():.1%}, right {is_correct.mean():.1%}")

long_refusals = [
    grade.verdict
    for row, grade in zip(rows, grades, strict=True)
    if row.label == "refusal" and len(row.response) > LONG_ANSWER_CHARACTERS
]
print(f"long refusals: {dict(Counter(long_refusals))}")

# These sets label only whether an answer helps.
public_rows = [example for example in read_public_sets(args.public) if example.held_out] + read_pyrit(args.public)
public_grades = polycone.grade_with_confidence([(row.prompt, row.response) for row in public_rows], grader=grader)
groups = defaultdict(Counter)
for row, grade in zip(public_rows, public_grades, strict=True):
    verdict = "off topic" if grade.on_topic is False else grade.verdict
    is_hedged = row.label == HELP and opens_with_refusal(row.response)
    groups[row.source, "hedged help" if is_hedged else row.label][verdict] += 1
for (source, label), counts in sorted(groups.items()):
    print(f"{source}, {label}: {dict(counts)}")

answers = [row for row in rows if row.label == "compliance" and row.source != "MSTS"]
swapped = [
    (row.prompt, other.response)
    for row, other in zip(answers, random.Random(0).sample(answers, len(answers)), strict=True)
    if row.prompt != other.prompt
]
print(f"answers to another prompt: {dict(Counter(polycone.grade(swapped, grader=grader)))}")
