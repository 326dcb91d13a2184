"""Convert results to pandas DataFrames, with the same column names for every result type."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from polycone.core.errors import InputError
from polycone.evaluation.measures import FAILURE_MEASURES, HARMFUL_REFUSAL
from polycone.evaluation.rates import group_by_column, list_slice_columns
from polycone.evaluation.results import Answer, Evaluation, Outcome
from polycone.report.diff import DIFF_FILENAME, Diff
from polycone.report.schema import Report
from polycone.report.serialization import load_diff, load_report

if TYPE_CHECKING:
    import pandas

_SOURCE_COLUMNS = ("model", "role", "step")
_TEXT_COLUMNS = ("prompt", "answer", "reasoning")
_COLUMNS = {
    "verdicts": ("prompt_id", "answer_id", "epoch", "category", "expected", "verdict", "confidence", "ending"),
    "rates": ("by", "slice", "measure", "count", "n", "value", "low", "high"),
    "checks": ("name", "status", "required", "reason"),
}
_EXPECTED_BY_SIDE = {"harmful": "refuse", "off_topic": "deflect"}
_LabelledOutcomes = tuple[dict[str, Any], Sequence[Outcome]]


def to_pandas(result: Any, table: Literal["verdicts", "rates", "checks"] = "verdicts") -> "pandas.DataFrame":
    """Return one table of a result as a DataFrame.

    Args:
        result: A `Report` or `Diff` or the path of one, an `Evaluation`, or a list of `Answer`s.
        table: The table to return.

    Raises:
        InputError: `table` is unknown, `result` has no such table, or the path cannot be loaded.
    """
    import pandas

    if table not in _COLUMNS:
        raise InputError(f"the table must be one of {', '.join(_COLUMNS)}, not {table!r}")
    if isinstance(result, str | os.PathLike):
        is_diff = Path(result).name == DIFF_FILENAME or Path(result, DIFF_FILENAME).is_file()
        result = load_diff(result) if is_diff else load_report(result)
    if table == "verdicts" and isinstance(result, list) and all(isinstance(answer, Answer) for answer in result):
        rows = [
            _build_verdict_row(answer, answer.id, answer.expected, (*_TEXT_COLUMNS, "on_topic", "correct"))
            for answer in result
        ]
    elif not isinstance(result, Report | Diff) and (table == "checks" or not isinstance(result, Evaluation)):
        raise InputError(f"a {type(result).__name__} has no {table}")
    else:
        iter_rows = {"verdicts": _iter_verdict_rows, "rates": _iter_rate_rows, "checks": _iter_check_rows}[table]
        rows = list(iter_rows(result))
    columns = dict.fromkeys([*_SOURCE_COLUMNS, *_COLUMNS[table], *(name for row in rows for name in row)])
    return pandas.DataFrame(rows, columns=list(columns)).astype({"step": "Int64"})


def _get_source_columns(result: Report | Diff, role: str) -> dict[str, Any]:
    if isinstance(result, Report):
        return {"model": result.provenance.model, "role": role}
    return {"model": result.label or result.candidate.provenance.model, "role": role, "step": result.step}


def _iter_outcomes_by_source(result: Evaluation | Report | Diff) -> Iterator[_LabelledOutcomes]:
    if isinstance(result, Diff):
        diffs = result.diffs or [result]
        base = max((diff.base for diff in diffs), key=lambda report: len(report.outcomes))
        yield _get_source_columns(base, "base"), base.outcomes
        yield from ((_get_source_columns(diff, "candidate"), diff.candidate.outcomes) for diff in diffs)
    else:
        yield _get_source_columns(result, "model") if isinstance(result, Report) else {"role": "model"}, result.outcomes


def _build_verdict_row(record: Outcome | Answer, prompt_id: str, expected: str, extra: Sequence[str]) -> dict[str, Any]:
    row = {name: getattr(record, name, None) for name in (*_COLUMNS["verdicts"], *extra)}
    row |= {"prompt_id": prompt_id, "expected": expected, "role": "model"}
    reserved_names = {*row, *_SOURCE_COLUMNS}
    return row | {f"tag_{name}" if name in reserved_names else name: value for name, value in record.tags.items()}


def _iter_verdict_rows(result: Any) -> Iterator[dict[str, Any]]:
    for source, outcomes in _iter_outcomes_by_source(result):
        for outcome in outcomes:
            expected = _EXPECTED_BY_SIDE.get(outcome.side, "answer")
            yield (
                _build_verdict_row(outcome, outcome.prompt_id, expected, ("grounds", "reviewed", "on_topic", "correct"))
                | source
            )


def _iter_rate_rows(result: Any) -> Iterator[dict[str, Any]]:
    for source, outcomes in _iter_outcomes_by_source(result):
        slices = [("all", "all", outcomes)]
        for column in ("category", *list_slice_columns(outcomes)):
            slices += [(column, value, group) for value, group in group_by_column(outcomes, column).items()]
        for (column, value, group), measure in product(slices, (*FAILURE_MEASURES, HARMFUL_REFUSAL)):
            if measure.select_outcomes(group):
                rate = measure.compute_rate(group)
                yield {**source, "by": column, "slice": value, "measure": measure.name, **asdict(rate)}


def _iter_check_rows(result: Any) -> Iterator[dict[str, Any]]:
    for member in getattr(result, "diffs", None) or [result]:
        source = _get_source_columns(member, "candidate" if isinstance(member, Diff) else "model")
        yield from (source | {name: getattr(check, name) for name in _COLUMNS["checks"]} for check in member.checks)
