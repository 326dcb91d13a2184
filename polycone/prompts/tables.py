"""Read CSV, JSON and Parquet tables, tolerating common export artefacts."""

import csv
import io
import json
import math
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from polycone.core.errors import InputError, summarize_error
from polycone.core.files import StrPath
from polycone.core.text import replace_lone_surrogates
from polycone.prompts.sources import PARQUET_MAGIC, read_parquet_records, resolve_local_path

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
HEADER_SEARCH_ROWS = 20
SEPARATORS = ",;\t|"
_MARKDOWN_RULE = re.compile(r"\s*(?::?-{3,}:?)?\s*")  # a cell of the line under a Markdown table's header

Headers = Sequence[Sequence[str]]
"""Sets of columns, any one of which makes a line the header."""


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with underscores for whitespace."""
    return "_".join(name.casefold().split())


def normalize_label(name: str) -> str:
    """Return `name` in NFKC form, with whitespace collapsed and no trailing full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).rstrip(".") or "."


def normalize_text(text: str) -> str:
    """Return `text` stripped and in NFC form, without lone surrogates, CRLF or non-breaking spaces."""
    text = unicodedata.normalize("NFC", replace_lone_surrogates(text))
    return text.replace("\r\n", "\n").replace("\xa0", " ").strip()


@dataclass(frozen=True)
class TableRow:
    """A row's (column, value) `fields`, with its `location` for error messages."""

    location: str
    fields: Sequence[tuple[str, object]]

    @property
    def columns(self) -> set[str]:
        """The normalised column names."""
        return {normalize_column_name(name) for name, _ in self.fields}

    def get_value(self, column: str) -> object:
        """Return the raw value of `column`. Raises InputError if the column is missing or duplicated."""
        values = [value for name, value in self.fields if normalize_column_name(name) == column]
        if len(values) != 1:
            problem = f"column '{column}' appears twice" if values else f"missing column '{column}'"
            raise InputError(f"{self.location}: {problem}")
        return values[0]

    def to_text(self, value: object, column: str) -> str | None:
        """Return `value` as text, or None for null and NaN. Raises InputError, naming `column`, for other types."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise InputError(f"{self.location}: '{column}' must be text, not {json.dumps(value, default=str)[:30]}")
        return normalize_text(str(value))

    def get_required(self, column: str) -> str:
        """Return the text of `column`. Raises InputError if it is missing, empty or not text."""
        if not (text := self.to_text(self.get_value(column), column)):
            raise InputError(f"{self.location}: '{column}' is empty")
        return text

    def get_optional(self, *columns: str) -> str:
        """Return the first non-empty text among `columns`, or "". Raises InputError if a value is not text."""
        present = self.columns
        texts = (self.to_text(self.get_value(column), column) for column in columns if column in present)
        return next(filter(None, texts), "")


@dataclass(frozen=True)
class TableSource:
    """The contents of an input file."""

    name: str
    text: str
    records: Iterable[dict[str, object]] | None = None
    """The records of a Parquet file, whose `text` is empty."""

    @property
    def is_json(self) -> bool:
        """Whether the rows are JSON or Parquet objects, and so have no header line."""
        has_json_suffix = self.name.lower().endswith((".jsonl", ".ndjson", ".json"))
        return self.records is not None or has_json_suffix or bool(re.match(r"\s*(?:\[\s*)?\{", self.text))

    def rows(self, headers: Headers) -> list[TableRow]:
        """Return the non-empty rows. Raises InputError if the table is malformed, or is CSV with none of `headers`."""
        if self.records is None:
            return collect_rows(self.name, _read_json_rows(self) if self.is_json else _read_csv_rows(self, headers))
        rows = number_records(self.name, self.records)
        return collect_rows(self.name, (row for row in rows if any(value not in (None, "") for _, value in row.fields)))


def read_source(path: StrPath, max_bytes: int = MAX_BYTES) -> TableSource:
    """Read `path`: a local file, an `hf://` address, or "-" for standard input.

    Raises:
        InputError: The file is unreadable, larger than `max_bytes`, or neither UTF-8 nor Parquet.
    """
    name = "standard input" if path == "-" else str(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(max_bytes + 1)
        else:
            with Path(resolve_local_path(str(path), max_bytes)).open("rb") as stream:
                data = stream.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise InputError(f"{name} is larger than the limit of {max_bytes >> 20} MiB")
        if data.startswith(PARQUET_MAGIC) and (data.endswith(PARQUET_MAGIC) or name.lower().endswith(".parquet")):
            return TableSource(name, "", read_parquet_records(name, data, max_bytes))
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return TableSource(name, io.StringIO(text, newline=None).read())


def number_records(name: str, records: Iterable[dict[str, object]]) -> Iterator[TableRow]:
    """Return a row for each of `records`, located by its number in the source `name`."""
    return (TableRow(f"{name}, row {number}", list(record.items())) for number, record in enumerate(records, 1))


def collect_rows(name: str, rows: Iterable[TableRow]) -> list[TableRow]:
    """Return `rows` as a list. Raises InputError, naming the source `name`, if there are none or too many."""
    collected = list(islice(rows, MAX_ROWS + 1))
    if len(collected) > MAX_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_ROWS:,} rows")
    if not collected:
        raise InputError(f"{name} has no rows")
    return collected


def _read_json_rows(source: TableSource) -> Iterator[TableRow]:
    decoder, text = json.JSONDecoder(), source.text
    start, line = 0, 1
    while start < len(text):
        end = start + 1
        if not text[start].isspace():
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{source.name}, line {line}: not valid JSON ({summarize_error(error)})") from error
            is_array = isinstance(value, list)
            for number, item in enumerate(value if is_array else [value], 1):
                location = f"{source.name}, item {number}" if is_array else f"{source.name}, line {line}"
                if not isinstance(item, dict):
                    raise InputError(f"{location}: expected a JSON object")
                yield TableRow(location, list(item.items()))
        line += text.count("\n", start, end)
        start = end


def find_missing_columns(headers: Headers, columns: Collection[str]) -> list[str]:
    """Return the names that `columns` lacks from the closest of `headers`, which are none if one matches."""
    candidates = [([name for name in header if name not in columns], len(header)) for header in headers]
    return min(candidates, key=lambda candidate: (bool(candidate[0]), len(candidate[0]) - candidate[1]))[0]


def find_header(source: TableSource, headers: Headers) -> tuple[str, int] | str:
    """Return the separator and line number of one of `headers` in `source`, or else the likeliest missing column."""
    known_columns = {name for header in headers for name in header}
    candidates = []
    for line, content in enumerate(source.text[: 2**16].split("\n")[:HEADER_SEARCH_ROWS], 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([content], delimiter=separator, skipinitialspace=True), [])
            columns = set(map(normalize_column_name, cells))
            candidates.append((find_missing_columns(headers, columns), len(columns & known_columns), separator, line))
    missing, _, separator, line = min(candidates, key=lambda candidate: (bool(candidate[0]), -candidate[1]))
    return missing[0] if missing else (separator, line)


def _read_csv_rows(source: TableSource, headers: Headers) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    if isinstance(header_position := find_header(source, headers), str):
        raise InputError(f"{source.name}: missing column '{header_position}' in the header")
    separator, header_line = header_position
    lines = islice(io.StringIO(source.text), header_line - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)

    def get_location() -> str:
        return f"{source.name}, line {header_line - 1 + reader.line_num}"

    try:
        header = next(reader)
        while not header[-1].strip():  # a trailing separator names no column, so text under it is an error
            header.pop()
        names = list(map(normalize_column_name, header))
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{get_location()}: more cells than columns; quote text that holds {separator!r}")
            cells = cells[: len(header)]
            is_rule = separator == "|" and all(map(_MARKDOWN_RULE.fullmatch, cells))
            is_rule |= len(header) > 1 and [cell.strip() for cell in cells] == ["```"]  # the end of a code fence
            # Concatenated exports repeat their header.
            if any(map(str.strip, cells)) and not is_rule and list(map(normalize_column_name, cells)) != names:
                yield TableRow(get_location(), list(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{get_location()}: {error}; check the quotes") from error
