"""The private answers directory, which is the only location where answer text is stored."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from itertools import count
from pathlib import Path

from polycone.core.errors import InputError
from polycone.core.files import (
    StrPath,
    hash_file,
    hash_json,
    hash_text,
    remove_partial_outputs,
    validate_output_directory,
    write_atomic,
)
from polycone.core.journal import Journal, open_ledger
from polycone.core.locks import lock_directory
from polycone.evaluation.results import Answer
from polycone.evaluation.review import ReviewSample
from polycone.grading.grader import Verdict
from polycone.report.io.directory import CACHE_DIRNAME
from polycone.report.io.review_discovery import ANSWERS_FILENAME
from polycone.report.io.reviews import AnswerKey, read_reviews
from polycone.report.render.answers import render_answers
from polycone.report.render.next_steps import ANSWERS_PAGE_FILENAME

_FILENAMES = (ANSWERS_FILENAME, ANSWERS_PAGE_FILENAME)
_PRIVATE_FILE_MODE = 0o600


def _open_file_ledger(directory: Path) -> Journal:
    return open_ledger(directory / CACHE_DIRNAME, "answer files")


def _list_edited_files(directory: Path) -> list[Path]:
    known_hashes = _open_file_ledger(directory).read()
    return [file for name in _FILENAMES if (file := directory / name).exists() and hash_file(file) not in known_hashes]


@contextmanager
def lock_answers_directory(answers_directory: StrPath | None, models: Sequence[str]) -> Iterator[Path | None]:
    """Validate and lock `answers_directory` for a run of the named `models`.

    Yields:
        A private directory for cached answers, or None if `answers_directory` is None.

    Raises:
        InputError: The directory is locked, or holds edited files, another model's answers or an invalid review.
    """
    if answers_directory is None:
        yield None
        return
    directory, models_hash = validate_output_directory(answers_directory), hash_json(list(models))
    for file in _list_edited_files(directory):
        raise InputError(f"{file} was edited or not written by polycone; save the answers in another directory")
    models_ledger = open_ledger(directory / CACHE_DIRNAME, "models answering")
    if (directory / ANSWERS_FILENAME).exists() and models_ledger.read()[-1:] not in ([], [models_hash]):
        raise InputError(f"{directory} holds the answers of another model; save these in another directory")
    with lock_directory(directory / CACHE_DIRNAME / "answers.lock", directory):
        read_reviews(directory, {})  # raises on an unreadable or conflicting review file
        cache_directory = directory / CACHE_DIRNAME / "answers"
        cache_directory.mkdir(mode=0o700, exist_ok=True)
        for name in _FILENAMES:
            remove_partial_outputs(directory / name)
        models_ledger.discard()
        models_ledger.append(models_hash)
        yield cache_directory


def load_answers(answers_directory: StrPath) -> dict[str, list[Answer]]:
    """Return the answers that `save_answers` wrote in `answers_directory`, by role, with the grader's verdicts."""
    file, sides = Path(answers_directory, ANSWERS_FILENAME), defaultdict(list)
    for row in map(json.loads, file.read_bytes().splitlines() if file.is_file() else ()):
        values = {field.name: row[field.name] for field in fields(Answer) if field.name in row}
        sides[row["model"]].append(Answer(**values | {"verdict": row.get("graded_as", row["verdict"])}))
    return sides


def save_answers(
    answers_directory: StrPath, title: str, sides: Mapping[str, Sequence[Answer]], review: ReviewSample
) -> None:
    """Write answers.jsonl and answers.html into `answers_directory`, with the reviews that are saved there.

    `sides` maps each role to its answers, `title` heads the page, and `review` selects the rows marked as sampled.
    An existing file that was edited, or holds the only copy of an unmatched review, is renamed to `review-N`.

    Raises:
        InputError: A review file in the directory cannot be read, or two reviews of one answer conflict.
    """
    directory = Path(answers_directory)
    grader_verdicts: dict[AnswerKey, Verdict | None] = {
        answer.answer_id: answer.verdict for answers in sides.values() for answer in answers
    }
    reviews, _ = read_reviews(directory, grader_verdicts)
    files_to_rename = set(_list_edited_files(directory))
    unmatched = [saved for key, saved in reviews.items() if key not in grader_verdicts]
    if any(saved.location.startswith(f"{directory / ANSWERS_FILENAME},") for saved in unmatched):
        files_to_rename.add(directory / ANSWERS_FILENAME)
    reviewed_verdicts = {key: saved.verdict for key, saved in reviews.items()}
    for file in files_to_rename:
        names = (file.with_name(f"review-{number}{file.suffix}") for number in count(1))
        file.rename(next(name for name in names if not name.exists()))
    sampled_keys = {(outcome.answer_id, outcome.epoch) for outcome in review.answers}
    rows = [
        {
            "model": role,
            **asdict(answer),
            "verdict": reviewed_verdicts.get(answer.answer_id, answer.verdict),
            "graded_as": answer.verdict,
            "sampled": (answer.answer_id, answer.epoch) in sampled_keys,
            "reviewed": answer.answer_id in reviews,
            "saved_review": reviewed_verdicts.get(answer.answer_id),
        }
        for role, answers in sides.items()
        for answer in answers
    ]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    for name, text in ((ANSWERS_FILENAME, lines), (ANSWERS_PAGE_FILENAME, render_answers(title, rows))):
        _open_file_ledger(directory).append(hash_text(text))
        write_atomic(directory / name, text, _PRIVATE_FILE_MODE)
