"""Find the review files in an answers directory, by their columns or their names."""

import re
import zipfile
from pathlib import Path

from polycone.core.errors import InputError
from polycone.prompts.sources import PARQUET_MAGIC
from polycone.prompts.tables import TableRow, normalize_column_name, read_source

ANSWERS_FILENAME = "answers.jsonl"
_HEADERS = (("answer_id", "verdict"), ("model", "id", "verdict", "run"))
_MAX_BYTES = 2**31  # a hundred thousand long answers with their reasoning
_PREFIX_BYTES = 2**20
_REVIEW_NAME = re.compile(r"(?!.*(?:notes|prompts)).*(?<!p)review.*")
_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls", ".ods", ".numbers"}
# Hidden files, editors' lock files and backups, and HTML pages, which embed the answers as JSON.
_IGNORED_NAME = re.compile(r"\..*|~\$.*|.*~|.*\.html?")
# A whole CSV cell, JSON key or XML text node. A word inside a sentence does not match.
_FIELD = re.compile(r'(?:^|(?<=[,;\t|">])) *(\w[\w ]{0,30}) *(?=[,;\t|"<\r\n]|$)', re.MULTILINE)


def read_review_rows(path: Path) -> list[TableRow]:
    """Return the rows of the review file or directory `path`, those of answers.jsonl first.

    Raises:
        InputError: A file has a review's name or columns, and cannot be read. The message names the file.
    """
    if not path.is_dir():
        return _read_rows(path)
    files = sorted(path.iterdir(), key=lambda file: (file.name != ANSWERS_FILENAME, file.name))
    return [row for file in files for row in _read_if_review(file)]


def _read_rows(file: Path) -> list[TableRow]:
    return read_source(file, _MAX_BYTES).rows(_HEADERS)


def _read_if_review(file: Path) -> list[TableRow]:
    if _IGNORED_NAME.fullmatch(file.name.casefold()) or (file.exists() and not file.is_file()):
        return []
    has_review_name = _REVIEW_NAME.fullmatch(file.name.casefold()) and file.suffix.casefold() in _TABLE_SUFFIXES
    if has_review_name or file.name == ANSWERS_FILENAME:
        return _read_rows(file)
    prefix = _read_prefix(file)
    # Without NUL bytes, the column names of a UTF-16 file match too, so it is reported and not skipped.
    fields = _FIELD.findall(prefix.replace(b"\0", b"").decode("ascii", "ignore"))
    has_review_fields = _has_review_columns(set(map(normalize_column_name, fields)))
    if not (has_review_fields or prefix.startswith(PARQUET_MAGIC)):
        return []
    try:
        source = read_source(file, _MAX_BYTES)
        rows = source.rows(_HEADERS)
    except InputError:
        if has_review_fields:
            raise
        return []
    # A JSON report has the same keys, but nested.
    return rows if any(_has_review_columns(row.columns) for row in rows) else []


def _has_review_columns(columns: set[str]) -> bool:
    """Also true if `answer_id` or `verdict` was renamed or dropped, so that the missing column is reported."""
    has_verdict = any(column.endswith("verdict") or column == "reviewed" for column in columns)
    headers = (*_HEADERS, ("verdict", "reviewed"), ("verdict", "graded_as"))
    return ("answer_id" in columns and has_verdict) or any(columns.issuperset(header) for header in headers)


def _read_prefix(file: Path) -> bytes:
    """Return the first bytes of `file`, or of a workbook's cell text. Empty if it cannot be opened."""
    try:
        if file.suffix.casefold() in (".xlsx", ".ods"):
            with zipfile.ZipFile(file) as workbook:
                names = {"xl/sharedStrings.xml", "xl/worksheets/sheet1.xml", "content.xml"} & {*workbook.namelist()}
                return b"".join(workbook.open(name).read(_PREFIX_BYTES) for name in names)
        with file.open("rb") as stream:
            return stream.read(_PREFIX_BYTES)
    except (OSError, zipfile.BadZipFile):
        return b""
