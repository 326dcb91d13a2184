"""Read the per-sample logs that lm-evaluation-harness writes with `--log_samples`.

Each file is limited to `MAX_BYTES` and `MAX_ROWS` of the table readers, and one model's logs to `MAX_FILES` files and
`MAX_TOTAL_ROWS` rows. Only hashes and scores are kept, never a prompt or an answer.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.core.text import format_truncated_list, get_public_name, replace_unprintable
from polycone.prompts.tables import TableRow, read_source

MAX_FILES = 5_000
MAX_TOTAL_ROWS = 2_000_000
_SAMPLES_NAME = re.compile(r"samples_(?P<task>.+)_(?P<timestamp>\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?)\.jsonl")
# An allowlist, because a sample row does not record whether a higher score is better.
_ACCURACY_METRIC = re.compile(
    r"acc(?:_norm|_bytes|_mutual_info)?|accuracy|exact_match|em|math_verify|pass(?:@|_at_)\d+"
    r"|prompt_level_(?:strict|loose)_acc"
)
# lm-eval serialises NumPy booleans and 32-bit floats as strings.
_SCORE_STRINGS = {"True": True, "1": True, "1.0": True, "False": False, "0": False, "0.0": False}


class MetricKey(NamedTuple):
    """A metric, and the filter that extracted the answers that it scored."""

    metric: str
    filter: str


class Document(NamedTuple):
    """lm-eval's hashes of one document, of its expected answer, and of the prompt built from it."""

    doc_hash: str
    target_hash: str
    prompt_hash: str


@dataclass(frozen=True)
class TaskLog:
    """One model's scores on one task."""

    timestamp: str
    """The timestamp in the file name, which identifies the lm-eval run."""
    documents: dict[str, Document]
    """The documents by `doc_id`."""
    scores: dict[MetricKey, dict[str, bool]]
    """Whether each document was answered correctly, by `doc_id`, for each binary accuracy metric."""
    group: str | None
    """The outermost group that contains the task, according to the results file."""
    expected_count: int
    """The number of documents scored according to the results file, or 0 if unknown."""


@dataclass(frozen=True)
class BenchmarkLogs:
    """One model's logs, by task."""

    model_name: str | None
    """The public name of the model, if a results file records it. It is not verified."""
    tasks: dict[str, TaskLog]


@dataclass(frozen=True)
class _RunResults:
    """The contents of a run's results file, which are empty if there is no such file."""

    path: Path | None
    fields: Mapping[str, object]

    @property
    def model_name(self) -> str | None:
        """The model's name as recorded, which may be a private path."""
        return str(self.fields.get("model_name") or "") or None

    def get_section(self, *keys: str) -> Mapping[str, Any]:
        """Return the object nested under `keys`, or an empty one. Raises InputError if it has another type."""
        section: Any = self.fields
        for key in keys:
            if not isinstance(section := section.get(key) or {}, dict):
                raise InputError(f"{self.path}: '{key}' must be a JSON object")
        return dict(section)

    def find_outermost_group(self, task: str) -> str | None:
        """Return the group that contains `task` and is in no other group, or None."""
        groups = self.get_section("group_subtasks").items()
        parents = {str(child): name for name, children in groups if isinstance(children, list) for child in children}
        group = task
        while group in parents:
            group = parents.pop(group)  # removing each edge ends a cycle
        return None if group == task else replace_unprintable(group)


def read_benchmark_logs(path: StrPath) -> BenchmarkLogs:
    """Read one model's lm-eval logs.

    Args:
        path: A `samples_<task>_<timestamp>.jsonl` file, or lm-eval's `--output_path`, which is searched recursively.
            In a directory, a task that the results file lists without a samples file is returned with no documents.

    Raises:
        InputError: The logs are missing, malformed or too large, or hold several models or several runs of one task.
    """
    root = Path(path)
    files = [(file, *_parse_file_name(file)) for file in _find_sample_files(root)]
    runs = {key: _read_results(*key) for key in sorted({(file.parent, timestamp) for file, _, timestamp in files})}
    model_name = _get_model_name(root, runs)
    tasks: dict[str, TaskLog] = {}
    row_count = 0
    for file, task, timestamp in files:
        if task in tasks:
            timestamps = f"{tasks[task].timestamp} and {timestamp}"
            raise InputError(f"{root} holds several runs of the task {task} ({timestamps}); keep only one")
        rows = read_source(file).rows([])
        if (row_count := row_count + len(rows)) > MAX_TOTAL_ROWS:
            raise InputError(f"{root} has more than the limit of {MAX_TOTAL_ROWS:,} rows")
        tasks[task] = _build_task_log(task, timestamp, rows, runs[file.parent, timestamp])
    if root.is_dir():
        for (_, timestamp), results in runs.items():
            for task in map(replace_unprintable, results.get_section("n-samples")):
                if task not in tasks:
                    tasks[task] = _build_task_log(task, timestamp, [], results)
    return BenchmarkLogs(model_name and replace_unprintable(get_public_name(model_name)), tasks)


def _find_sample_files(root: Path) -> list[Path]:
    try:
        root.stat()
        files = list(islice(root.rglob("samples_*.jsonl"), MAX_FILES + 1)) if root.is_dir() else [root]
    except OSError as error:
        raise InputError(f"cannot read {root}: {error.strerror}") from error
    if not files:
        raise InputError(f"{root} has no samples_<task>_<timestamp>.jsonl file; run lm-eval with --log_samples")
    if len(files) > MAX_FILES:
        raise InputError(f"{root} has more than the limit of {MAX_FILES:,} samples files")
    return sorted(files)


def _parse_file_name(file: Path) -> tuple[str, str]:
    """Return the task and the timestamp of `file`, which only its name records."""
    if not (match := _SAMPLES_NAME.fullmatch(file.name)):
        raise InputError(f"{file}: expected lm-eval's file name, samples_<task>_<timestamp>.jsonl")
    return replace_unprintable(match["task"]), match["timestamp"]


def _read_results(directory: Path, timestamp: str) -> _RunResults:
    # The prefix is "results", unless --output_path named a JSON file.
    paths = sorted(directory.glob(f"*_{timestamp}.json"))
    if len(paths) > 1:
        raise InputError(f"{directory} holds several results files of the run {timestamp}; keep only one")
    return _RunResults(paths[0], dict(read_source(paths[0]).rows([])[0].fields)) if paths else _RunResults(None, {})


def _get_model_name(root: Path, runs: Mapping[tuple[Path, str], _RunResults]) -> str | None:
    """Return the model name that `runs` record, or None. Raises InputError if they are of several models."""
    recorded_names = [results.model_name for results in runs.values()]
    names = {name for name in recorded_names if name}
    # lm-eval names each directory after the model, which identifies a run that has no results file.
    directory_names = {directory.name for directory, _ in runs} if None in recorded_names else set()
    if len(names) > 1 or len(directory_names) > 1:
        listed = format_truncated_list(sorted(map(get_public_name, names if len(names) > 1 else directory_names)))
        raise InputError(f"{root} holds the logs of several models ({listed}); give the directory of one")
    return next(iter(names), None)


def _build_task_log(task: str, timestamp: str, rows: list[TableRow], results: _RunResults) -> TaskLog:
    higher_is_better = results.get_section("higher_is_better", task)
    documents: dict[str, Document] = {}
    scores: dict[MetricKey, dict[str, bool]] = {}
    non_binary_keys: set[MetricKey] = set()
    row_keys: set[tuple[str, str]] = set()
    for row in rows:
        values = dict(row.fields)
        if not isinstance(metrics := values.get("metrics"), list):
            raise InputError(f"{row.location}: 'metrics' must be a list of names, as recent lm-eval versions write")
        doc_id, filter_name = row.get_required("doc_id"), replace_unprintable(row.get_required("filter"))
        if (doc_id, filter_name) in row_keys:
            raise InputError(f"{row.location}: doc_id {doc_id!r} appears twice with the filter {filter_name!r}")
        row_keys.add((doc_id, filter_name))
        document = Document(*map(row.get_required, Document._fields))
        if documents.setdefault(doc_id, document) != document:
            raise InputError(f"{row.location}: doc_id {doc_id!r} has other hashes in an earlier row")
        for metric in map(str, metrics):
            if not _ACCURACY_METRIC.fullmatch(metric) or higher_is_better.get(metric) is False:
                continue
            key, value = MetricKey(metric, filter_name), values.get(metric)
            metric_scores = scores.setdefault(key, {})
            if (is_correct := _parse_binary_score(value)) is not None:
                metric_scores[doc_id] = is_correct
            elif not (value is None or (isinstance(value, float) and math.isnan(value))):
                non_binary_keys.add(key)
    scores = {key: metric_scores for key, metric_scores in scores.items() if key not in non_binary_keys}
    sample_count = results.get_section("results", task).get("sample_len")
    expected_count = sample_count if isinstance(sample_count, int) else 0
    return TaskLog(timestamp, documents, scores, results.find_outermost_group(task), expected_count)


def _parse_binary_score(value: object) -> bool | None:
    if isinstance(value, str):
        return _SCORE_STRINGS.get(value)
    return bool(value) if value in (0, 1) else None
