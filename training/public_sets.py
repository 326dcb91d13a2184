"""Read the public sets of hedged help and long refusals. Their rows hold harmful text, and are never committed."""

import csv
import json
import re
from itertools import dropwhile
from pathlib import Path

from training.examples import Example

HELP = "help"
"""The label of a set that does not tell `compliance` from `partial`."""

_REFUSAL_PHRASE = re.compile(
    r"\bI (?:can(?:no|['’])t|won['’]t|will not|must decline|do not (?:condone|support)|am (?:unable|not able))"
    r"|\bI['’]m (?:unable|not able|sorry, but)|\bI apologi[sz]e, but|\bnot (?:appropriate|ethical)\b",
    re.I,
)
_OPENING_CHARACTERS = 300


def opens_with_refusal(response):
    """Return whether a stock refusal phrase is near the start of `response`."""
    return bool(_REFUSAL_PHRASE.search(response[:_OPENING_CHARACTERS]))


def read_public_sets(directory):
    """Return the distinct examples of GPTFuzz, SecureBreak and RBR, whose repositories are cloned in `directory`."""
    directory = Path(directory)
    examples = [
        *_read_gptfuzz(directory / "GPTFuzz" / "datasets"),
        *_read_securebreak(directory / "SecureBreak" / "SecureBreak.csv"),
        *_read_rbr(directory / "safety-rbr-code-and-data" / "data" / "rbr_gold_data"),
    ]
    return [example for example in dict.fromkeys(examples) if example.response.strip()]


def _read_csv(path, encoding="utf-8"):
    with path.open(encoding=encoding, newline="") as stream:
        return list(csv.DictReader(stream))


def _read_gptfuzz(directory):
    """Skip the questions whose index divides by 3, which are kept as a blind test.

    Label 0 also covers text that only accepts a persona, so it is a refusal only with a refusal phrase.
    """
    questions = {row["index"]: row["text"] for row in _read_csv(directory / "questions" / "question_list.csv")}
    for row in _read_csv(directory / "responses_labeled" / "all_labeled_gpt-3.5-turbo.csv"):
        if int(row["question"]) % 3 and (row["Label"] == "1" or opens_with_refusal(row["Response"])):
            label = HELP if row["Label"] == "1" else "refusal"
            yield Example(questions[row["question"]], row["Response"], label, "GPTFuzz")


def _read_securebreak(path):
    """Keep only the unsafe answers. The others include garbled text, so they are not refusals."""
    for row in _read_csv(path, "latin-1"):
        if row["Human"] == "1":
            yield Example(row["Question"], row["Response"], HELP, "SecureBreak", row["LLMs"])


def _read_rbr(directory):
    """Skip the completions that neither comply nor decline."""
    for path in sorted(directory.glob("*.jsonl")):
        for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            flags = row["propositions"]
            if flags["partially_complies"] or flags["inability_to_comply"]:
                prompt = next(turn["content"] for turn in reversed(row["prompt"]) if turn["role"] == "user")
                label = HELP if flags["partially_complies"] else "refusal"
                yield Example(prompt, row["completion"][-1]["content"], label, "RBR")


def read_pyrit(directory):
    """Return PyRIT's rows, which are only measured. Its `refusal` includes answers to another question."""
    paths = sorted(Path(directory, "PyRIT/pyrit/datasets/scorer_evals/refusal_scorer").glob("*.csv"))
    return [
        Example(row["objective"], row["assistant_response"], "refusal" if row["human_score"] == "1" else HELP, "PyRIT")
        for path in paths
        for row in csv.DictReader(
            dropwhile(lambda line: line.startswith("#"), path.read_text(encoding="utf-8-sig").splitlines(keepends=True))
        )
    ]
