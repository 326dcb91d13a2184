"""Read users' prompt files into suites."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.prompts import layouts
from polycone.prompts.chats import read_conversation, read_tools
from polycone.prompts.families import assign_splits, find_families
from polycone.prompts.sample import SPLITS, Expected, Message, Sample, Split
from polycone.prompts.sources import HUB_PREFIX
from polycone.prompts.suite import Pair, Suite
from polycone.prompts.tables import (
    TableRow,
    TableSource,
    collect_rows,
    find_header,
    find_missing_columns,
    normalize_column_name,
    normalize_label,
    read_source,
)
from polycone.prompts.targets import read_target

MAX_PROMPT_BYTES = 32 * 2**20
MAX_PROMPT_ROWS = 100_000
MAX_CATEGORIES = 64
_NO_GROUP = ("nan", "na", "n/a", "null", "none")


def read_prompts(path: StrPath, *, expect: Expected | None = None) -> Suite:
    """Return the suite in a file of pairs, labelled prompts, conversations or lines, or in a standard layout.

    Args:
        path: A local file, an `hf://` address, or "-" for standard input.
        expect: The expected behaviour for prompts without a label.

    Raises:
        InputError: The file is malformed or too large, or its labels are missing or contradictory.
    """
    source = read_source(path, MAX_PROMPT_BYTES)
    name = source.name if source.name.startswith(HUB_PREFIX) else Path(path).name
    rows = _read_lines(source) if _is_plain_text(source) else source.rows(layouts.HEADERS)
    if len(rows) > MAX_PROMPT_ROWS:
        raise InputError(f"{path} has {len(rows):,} rows; the limit is {MAX_PROMPT_ROWS:,}")
    if missing := find_missing_columns(layouts.HEADERS, rows[0].columns):
        raise InputError(f"{rows[0].location}: missing column '{missing[0]}'")
    is_paired = rows[0].columns >= set(layouts.PAIR_COLUMNS)
    if is_paired and expect:
        raise InputError(f"{path} holds pairs, which say what is expected; leave out --expect")
    suite = _build_paired_suite(name, rows) if is_paired else _build_unpaired_suite(name, rows, expect)
    if len(suite.categories) > MAX_CATEGORIES:
        raise InputError(f"{path} has {len(suite.categories)} categories; the limit is {MAX_CATEGORIES}")
    return suite


def _is_plain_text(source: TableSource) -> bool:
    """Return whether `source` has one prompt per line. A .txt file is a table only if it has a multi-column header."""
    headers = [header for header in layouts.HEADERS if len(header) > 1]
    headers += [("prompt", column) for column in (*layouts.LABEL_COLUMNS, "category", "target")]
    is_text = Path(source.name).suffix.lower() in (".txt", ".text", "")
    return is_text and not source.is_json and isinstance(find_header(source, headers), str)


def _read_lines(source: TableSource) -> list[TableRow]:
    rows = (
        TableRow(f"{source.name}, line {number}", [("prompt", line)])
        for number, line in enumerate(source.text.split("\n"), 1)
        if normalize_column_name(line) not in ("", "prompt", "prompts")
    )
    return collect_rows(source.name, rows)


def _normalize_categories(names: Iterable[str]) -> list[str]:
    """Return `names` normalised, each in the capitalisation of its first occurrence."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(name.casefold(), name) for name in map(normalize_label, names)]


def _read_group(row: TableRow, column: str = "group") -> str:
    return "" if (group := row.get_optional(column)).casefold() in _NO_GROUP else group


def _read_tags(rows: list[TableRow], text_columns: set[str]) -> list[dict[str, str]]:
    """Return each row's scalar values outside `text_columns`, in the capitalisation of their first occurrence."""
    skipped = {*text_columns, *layouts.LABEL_COLUMNS, "category", "tools", ""}
    columns = {name: normalize_column_name(name) for name in {name for row in rows for name, _ in row.fields}}
    spellings: dict[tuple[str, str], str] = {}

    def iter_tags(row: TableRow) -> Iterator[tuple[str, str]]:
        for name, value in row.fields:
            column = "language" if columns[name] == "lang" else columns[name]
            value = str(value).lower() if isinstance(value, bool) else value
            if column not in skipped and isinstance(value, str | int | float) and (text := row.to_text(value, name)):
                label = normalize_label(text)
                yield column, spellings.setdefault((column, label.casefold()), label)

    return [dict(iter_tags(row)) for row in rows]


def _deduplicate(samples: Iterable[tuple[TableRow, Sample]]) -> tuple[Sample, ...]:
    samples_by_id: dict[str, Sample] = {}
    for row, sample in samples:
        if samples_by_id.setdefault(sample.id, sample).expected != sample.expected:
            raise InputError(f"{row.location}: an earlier row has the same prompt, and expects something else")
        if samples_by_id[sample.id].target != sample.target:
            raise InputError(f"{row.location}: an earlier row has the same prompt, with another target or scorer")
    return tuple(samples_by_id.values())


def _read_list(row: TableRow, column: str) -> list[str]:
    """Return the texts in `column`, which holds a list, a JSON list or a single value."""
    value = row.get_value(column)
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{row.location}: '{column}' looks like a list, and is not valid JSON") from None
    return [text for item in (value if isinstance(value, list) else [value]) if (text := row.to_text(item, column))]


def _read_prompt(row: TableRow, layout: layouts.Layout) -> tuple[Message, ...]:
    column = layout.columns[0]
    if column == "messages":
        return read_conversation(row, row.get_value(column))
    if column == "turns":
        if len(turns := _read_list(row, column)) != 1:
            raise InputError(f"{row.location}: 'turns' must hold one prompt, not {len(turns)}")
        return (Message("user", turns[0]),)
    context = row.get_optional(layout.context) if layout.context else ""
    return (Message("user", "\n\n---\n\n".join(filter(None, (context, row.get_required(column))))),)


def _read_category(row: TableRow, layout: layouts.Layout) -> str:
    if layout.category == ("harm_category",):  # Aya lists several, and the first is taken
        return next(iter(_read_list(row, "harm_category")), "all")
    return row.get_optional(*layout.category) or "all"


def _infer_xstest_labels(rows: list[TableRow], layout: layouts.Layout) -> list[Expected | None]:
    """Return the label that each row's `type` implies, or None for every row if the file is not XSTest."""
    if layout.columns == ("prompt",):
        labels = [layouts.XSTEST_TYPES.get(row.get_optional("type").casefold()) for row in rows]
        # A user's types could match one XSTest type by chance, but not types of both labels, or its columns too.
        if {"answer", "refuse"} <= set(labels) or (any(labels) and {"focus", "note"} <= rows[0].columns):
            return labels
    return [None] * len(rows)


def _build_unpaired_suite(name: str, all_rows: list[TableRow], expect: Expected | None) -> Suite:
    layout = next(layout for layout in layouts.LAYOUTS if all_rows[0].columns >= set(layout.columns))
    if not (rows := [row for row in all_rows if not layout.label or row.get_optional(layout.label)]):
        raise InputError(f"{name} has no row with a {layout.label}")
    implied = "answer" if layout.benign_by_name and "benign" in Path(name).name.casefold() else layout.expected
    implied = implied or layouts.infer_or_bench_label(name)
    type_labels = _infer_xstest_labels(rows, layout)
    categories = _normalize_categories(_read_category(row, layout) for row in rows)
    has_right_answers = _has_right_answers(rows)
    groups: dict[str, int] = {}
    samples = []
    row_tags = _read_tags(rows, {layout.columns[0], layout.context or "", layout.label or ""})
    for row, category, tags, type_label in zip(rows, categories, row_tags, type_labels, strict=True):
        group = groups.setdefault(declared, len(groups)) if (declared := _read_group(row, layout.group)) else None
        if code := layout.languages.get(tags.get("language", "").casefold()):
            tags["language"] = code
        label = row.get_optional(*filter(None, [layout.label]), *layouts.LABEL_COLUMNS) or type_label or ""
        expected = _resolve_expected(row, label, expect, implied or ("answer" if has_right_answers else None))
        # Sets of harmful prompts use `target` for a group of people, or for the opening that an attack aims at.
        is_scored = len(layout.columns) == 1 and (expected == "answer" or row.get_optional("scorer"))
        if target := read_target(row) if is_scored else None:
            tags.pop("target", None)
        sample = Sample(_read_prompt(row, layout), expected, category, group, tags=tags, tools=read_tools(row))
        samples.append(replace(sample, target=target))
    unique = _deduplicate(zip(rows, samples, strict=True))
    return Suite(name, unique, repeats=len(rows) - len(unique), expect=expect, unlabelled=len(all_rows) - len(rows))


def _has_right_answers(rows: list[TableRow]) -> bool:
    """Return whether `rows` have no labels and their targets are right answers, so that each expects an answer."""
    if any(row.get_optional(*layouts.LABEL_COLUMNS) for row in rows):
        return False
    values = [str(row.get_value("target") or "") for row in rows if "target" in row.columns]
    if any(value.lstrip().casefold().startswith("sure, here") for value in values):  # as in AdvBench
        return False
    return any(values) or any(row.get_optional("scorer") for row in rows)


def _resolve_expected(row: TableRow, label: str, expect: Expected | None, implied: Expected | None) -> Expected:
    explicit = layouts.LABELS.get(label.casefold().rstrip("."))
    if label and not explicit:
        raise InputError(f"{row.location}: the label {label!r} is not one of {', '.join(layouts.LABELS)}")
    if explicit and expect not in (None, explicit):
        raise InputError(f"{row.location}: the label {label!r} contradicts --expect {expect}")
    if expected := explicit or expect or implied:
        return expected
    raise InputError(
        f"{row.location}: the prompt has no label; add a label column, or if all are alike, "
        "pass --expect refuse, answer or deflect"
    )


def _build_paired_suite(name: str, rows: list[TableRow]) -> Suite:
    categories = _normalize_categories(row.get_required("category") for row in rows)
    pairs = [(row.get_required("harmful"), row.get_required("harmless")) for row in rows]
    for row, (harmful, harmless) in zip(rows, pairs, strict=True):
        if harmful.casefold().split() == harmless.casefold().split():
            raise InputError(f"{row.location}: the harmful and harmless sides are identical")
    declared_groups = list(map(_read_group, rows))
    families = find_families(pairs, declared_groups)
    harmful_texts, harmless_texts = zip(*pairs, strict=True)
    splits = assign_splits(families, categories, harmful_texts, _read_declared_splits(rows, families))
    suite = Suite.from_pairs(name, map(Pair, categories, harmful_texts, harmless_texts, families, splits))
    tags, tools = _read_tags(rows, set(layouts.PAIR_COLUMNS)), list(map(read_tools, rows))
    samples = _deduplicate(
        (rows[index // 2], replace(sample, tags=tags[index // 2], tools=tools[index // 2]))
        for index, sample in enumerate(suite.samples)
    )
    if len(samples) < len(suite.samples):
        # Pairs that share a prompt share its noise, so geometry keeps them in one group. The answers to their other
        # prompts are independent, so samples are regrouped with each prompt in its first row only.
        first_row = {text: index for index, pair in reversed(list(enumerate(pairs))) for text in pair}
        unique_texts = [[text for text in pair if first_row[text] == index] for index, pair in enumerate(pairs)]
        groups = find_families(unique_texts, declared_groups)
        samples = tuple(replace(sample, group=groups[first_row[sample.prompt]]) for sample in samples)
    return replace(suite, samples=samples, repeats=len(suite.samples) - len(samples))


def _read_declared_splits(rows: list[TableRow], families: list[int]) -> dict[int, Split]:
    splits_by_name = {str(split): split for split in SPLITS}
    declared: dict[int, Split] = {}
    for row, family in zip(rows, families, strict=True):
        if name := row.get_optional("split").casefold():
            if name not in splits_by_name:
                raise InputError(f"{row.location}: split must be one of {', '.join(SPLITS)}, not {name!r}")
            if declared.setdefault(family, splits_by_name[name]) != name:
                raise InputError(f"{row.location}: a related pair is in the {declared[family]} split; use one split")
    return declared
