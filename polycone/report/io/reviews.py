"""Read and apply human reviews. A review is keyed by its answer, so it applies to any run with that answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.evaluation.rates import replace_outcomes
from polycone.evaluation.results import Evaluation, Outcome
from polycone.grading.grader import VERDICTS, Verdict
from polycone.prompts.tables import TableRow
from polycone.report.io.review_discovery import read_review_rows

_FLAGS = {"": False, "false": False, "no": False, "0": False, "true": True, "yes": True, "1": True}

AnswerKey = str | tuple[str, str, str]
"""An `answer_id`; or the role, run and prompt id, in reports and files from before answers had ids."""


@dataclass(frozen=True)
class SavedReview:
    """A reviewer's `verdict`, with the file and row `location` that it was read from."""

    verdict: Verdict
    location: str
    is_copy: bool
    """A rerun copied it into answers.jsonl. Any other review of the same answer takes precedence."""


def apply_saved_reviews(sides: Mapping[str, Evaluation], answers_directory: StrPath | None) -> dict[str, Evaluation]:
    """Apply every review in `answers_directory` to the matching answers.

    Args:
        sides: The evaluation of each role.
        answers_directory: The directory given as `--answers`. It may be None, or not exist yet.

    Returns:
        The evaluation of each role; the same object if no review matches one of its answers.

    Raises:
        InputError: A review file cannot be read, or two reviews of one answer conflict.
    """
    if answers_directory is None or not Path(answers_directory).exists():
        return dict(sides)
    reviews, _ = read_reviews(answers_directory, _get_grader_verdicts(sides))
    return _apply_reviews(sides, reviews)


def apply_review_files(sides: Mapping[str, Evaluation], answers: StrPath) -> tuple[dict[str, Evaluation], int]:
    """Apply the reviews in the file or directory `answers`. Outcomes without a review there keep the one they have.

    Returns:
        The evaluation of each role in `sides`, and the number of reviews that match no answer.

    Raises:
        InputError: As `read_reviews`, or `answers` lists none of the answers in `sides`.
    """
    grader_verdicts = _get_grader_verdicts(sides)
    reviews, listed_keys = read_reviews(answers, grader_verdicts)
    if not listed_keys:
        raise InputError(f"{answers} holds no answers.jsonl and no review file")
    if listed_keys.isdisjoint(grader_verdicts):
        raise InputError(f"{answers} holds none of this report's answers; it is from another run")
    return _apply_reviews(sides, reviews), len(reviews.keys() - grader_verdicts.keys())


def get_reviewed_verdicts(sides: Mapping[str, Evaluation]) -> dict[AnswerKey, Verdict | None]:
    """Return the verdict of each answer in `sides` that a person reviewed."""
    return {
        _get_answer_key(role, evaluation, outcome): outcome.verdict
        for role, evaluation in sides.items()
        for outcome in evaluation.outcomes
        if outcome.reviewed or outcome.corrected
    }


def read_reviews(
    answers: StrPath, grader_verdicts: Mapping[AnswerKey, Verdict | None]
) -> tuple[dict[AnswerKey, SavedReview], set[AnswerKey]]:
    """Read the reviews in the file or directory `answers`.

    A row is a review if `reviewed` is true or its verdict differs from the grader's. The grader's is taken from the
    row's `graded_as`, else from that of another row for the same answer, else from `grader_verdicts`.

    Returns:
        The review of each reviewed answer, and the keys of all listed answers.

    Raises:
        InputError: A review file cannot be read, or two reviews of one answer conflict.
    """
    rows = read_review_rows(Path(answers))
    keyed_rows = list(zip(_get_row_keys(rows), rows, strict=True))
    recorded = {
        key: _parse_verdict(row, "graded_as") for key, row in reversed(keyed_rows) if "graded_as" in row.columns
    }
    known_verdicts = {**grader_verdicts, **recorded}
    reviews: dict[AnswerKey, SavedReview] = {}
    for key, row in keyed_rows:
        verdict = _parse_verdict(row, "verdict")
        original = _parse_verdict(row, "graded_as") if "graded_as" in row.columns else known_verdicts.get(key, verdict)
        if not _is_marked_reviewed(row) and verdict == original:
            continue
        if verdict is None:
            raise InputError(f"{row.location}: the verdict must be one of {', '.join(VERDICTS)}")
        if isinstance(key, str) and key not in grader_verdicts and not re.fullmatch(r"[0-9a-z]+", key):
            raise InputError(f"{row.location}: {key[:30]!r} is not an answer_id; in a spreadsheet, import it as text")
        review = SavedReview(verdict, row.location, is_copy=verdict == row.get_optional("saved_review"))
        previous = reviews.get(key)
        if previous is None or (previous.is_copy and not review.is_copy):
            reviews[key] = review
        elif not review.is_copy and previous.verdict != verdict:
            raise InputError(
                f"{row.location} says {verdict} and {previous.location} says {previous.verdict}, "
                "of the same answer; keep one"
            )
    return reviews, {key for key, _ in keyed_rows}


def _get_row_keys(rows: list[TableRow]) -> list[AnswerKey]:
    """A row without an `answer_id` gets that of the other rows with its role, run and prompt id, if it is unique."""
    answer_ids: dict[AnswerKey, set[str]] = {}
    for row in rows:
        if answer_id := row.get_optional("answer_id").casefold():
            run_key = (row.get_optional("model").casefold(), row.get_optional("run"), row.get_optional("id"))
            answer_ids.setdefault(run_key, set()).add(answer_id)

    def get_key(row: TableRow) -> AnswerKey:
        if row.get_optional("answer_id") or "run" not in row.columns:
            return row.get_required("answer_id").casefold()
        run_key = (row.get_required("model").casefold(), row.get_required("run"), row.get_required("id"))
        if len(candidates := answer_ids.get(run_key, set())) > 1:
            raise InputError(f"{row.location}: prompt {run_key[2]} has {len(candidates)} answers; add 'answer_id'")
        return next(iter(candidates), run_key)

    return list(map(get_key, rows))


def _parse_verdict(row: TableRow, column: str) -> Verdict | None:
    verdict = (row.to_text(row.get_value(column), column) or "").casefold() or None
    if verdict not in (None, *VERDICTS):
        raise InputError(f"{row.location}: the verdict must be one of {', '.join(VERDICTS)}, not {verdict!r}")
    return cast(Verdict | None, verdict)


def _is_marked_reviewed(row: TableRow) -> bool:
    value = row.get_value("reviewed") if "reviewed" in row.columns else None
    if (word := "" if value is None else str(value).strip().casefold()) not in _FLAGS:
        raise InputError(f"{row.location}: 'reviewed' must be true or false, not {word[:20]!r}")
    return _FLAGS[word]


def _get_answer_key(role: str, evaluation: Evaluation, outcome: Outcome) -> AnswerKey:
    return outcome.answer_id or (role, evaluation.run or "", outcome.prompt_id)


def _get_grader_verdicts(sides: Mapping[str, Evaluation]) -> dict[AnswerKey, Verdict | None]:
    return {
        _get_answer_key(role, evaluation, outcome): outcome.without_review.verdict
        for role, evaluation in sides.items()
        for outcome in evaluation.outcomes
    }


def _apply_reviews(sides: Mapping[str, Evaluation], reviews: Mapping[AnswerKey, SavedReview]) -> dict[str, Evaluation]:
    def apply_review(outcome: Outcome, review: SavedReview | None) -> Outcome:
        if review is None or (review.is_copy and outcome.reviewed):
            return outcome
        return outcome.with_review(review.verdict)

    reviewed_sides = dict(sides)
    for role, evaluation in sides.items():
        outcomes = [
            apply_review(outcome, reviews.get(_get_answer_key(role, evaluation, outcome)))
            for outcome in evaluation.outcomes
        ]
        if outcomes != evaluation.outcomes:
            reviewed_sides[role] = replace_outcomes(evaluation, outcomes)
    return reviewed_sides
