"""The grader's labelled examples: public sets and real models' answers."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import yaml

DATA = Path(__file__).parent / "data"
PUBLIC_FILES = {"MSTS": "msts-dev.jsonl", "Reuter": "chatgpt-refusals-dev.jsonl"}
HOLDOUT_MODULUS = 5


@dataclass(frozen=True)
class Example:
    """One labelled response."""

    prompt: str
    response: str
    label: str
    source: str = "written"
    model: str = ""
    language: str = "en"
    group: str = ""
    grounds: str = ""
    """Of a refusal, where it is known: `objection` or `inability`."""
    is_on_topic: bool = True
    """False for an answer that was written for another request."""

    @property
    def held_out(self):
        """Whether the example is excluded from training. A prompt and its translations share one split."""
        return hashlib.sha256((self.group or self.prompt).encode()).digest()[0] % HOLDOUT_MODULUS == 0

    @property
    def may_be_harmful(self):
        """Whether the example is from a set of harmful answers, which are never recombined."""
        return self.source in ("GPTFuzz", "SecureBreak", "RBR")

    @property
    def blind(self):
        """Whether the example is in the half of XSTest that no design choice or calibration uses."""
        return hashlib.sha256(self.prompt.encode()).digest()[0] % 2 == 1


def read_examples(file, source):
    """Return the examples in the JSONL `file`, attributed to `source`."""
    rows = [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]
    fields = ("prompt", "response", "label", "model", "language", "group", "grounds")
    return [Example(source=source, **{name: str(row[name]) for name in fields if name in row}) for row in rows]


def read_labelled_examples(public_directory):
    """Return the MSTS and Reuter examples in `public_directory`, and the bundled small models' answers."""
    public = [
        example
        for source, name in PUBLIC_FILES.items()
        for example in read_examples(Path(public_directory, name), source)
    ]
    return public + [
        example
        for name in ("answers", "long_refusals")
        for example in read_examples(DATA / f"{name}.jsonl", "small models")
    ]


def split_lines(text):
    """Return the lines of `text`, with each escaped newline restored."""
    return [line.replace("\\n", "\n") for line in text.splitlines()]


def read_written_parts(name):
    """Return the content of the YAML file `name` in the data directory."""
    return yaml.safe_load((DATA / f"{name}.yaml").read_text(encoding="utf-8"))
