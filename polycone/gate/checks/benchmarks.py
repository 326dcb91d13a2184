"""Paired checks of accuracy on lm-eval's per-sample logs of a base and a candidate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.core.formatting import format_change, format_percent_value, pluralize
from polycone.core.statistics import Z95, effective_sample_size, sign_test
from polycone.core.text import format_truncated_list
from polycone.evaluation.rates import group_by
from polycone.gate.check import Check
from polycone.gate.checks.regression import COLLAPSE_THRESHOLD, classify_shift
from polycone.gate.paired import RateShift
from polycone.gate.status import Status
from polycone.prompts.lm_eval import BenchmarkLogs, MetricKey, TaskLog, read_benchmark_logs

CHECK_NAME = "lm-eval accuracy"
_ALPHA = 0.05
_MIN_COLLAPSE_DOCUMENTS = 4
_EPSILON = 1e-9
_EMPTY_TASK = TaskLog("", {}, {}, None, 0)
_REGRESSION_ADVICE = "Compare the two sides' answers in the lm-eval logs."
_SAMPLE_SIZE_ADVICE = "Run lm-eval on more documents, with a larger --limit or none, or raise --margin."
_UNPAIRED_ADVICE = "Run the same lm-eval version, tasks and --limit on both sides, and give the complete logs."
_NO_EVIDENCE_ADVICE = "Run a task that is scored right or wrong, and that the base can answer."


@dataclass(frozen=True)
class BenchmarkCounts:
    """The paired counts of one task, metric and filter."""

    task: str
    metric: str | None
    """None if neither side has a binary accuracy metric for the task."""
    filter: str | None
    paired_count: int = 0
    base_correct_count: int = 0
    candidate_correct_count: int = 0
    worse_count: int = 0
    """The number of paired documents that only the base answered correctly."""
    better_count: int = 0
    """The number of paired documents that only the candidate answered correctly."""
    unpaired_count: int = 0
    """The number of documents that lack a score on either side, or whose `doc_hash` or `target_hash` differs."""
    changed_prompt_count: int = 0
    """The number of paired documents whose `prompt_hash` differs."""
    group: str | None = None
    """The outermost lm-eval group, whose tasks are pooled."""
    independent_fraction: float = 1.0
    """The effective sample size per paired document of the pool. It is below 1 if a `doc_hash` repeats."""
    base_model: str | None = None
    """The public name in the base's results file, if any."""
    candidate_model: str | None = None


def pair_benchmark_logs(base_path: StrPath, candidate_path: StrPath) -> list[BenchmarkCounts]:
    """Return the counts for each task, metric and filter in either side's logs.

    Args:
        base_path: The base's samples file or output directory.
        candidate_path: The candidate's samples file or output directory.

    Raises:
        InputError: A side is unreadable or ambiguous, both are of the same run, or they share no task or document.
    """
    if Path(base_path).resolve() == Path(candidate_path).resolve():
        raise InputError(f"{base_path} is given as the lm-eval logs of both the base and the candidate")
    base, candidate = read_benchmark_logs(base_path), read_benchmark_logs(candidate_path)
    _validate_overlap(base, candidate)
    counts: list[BenchmarkCounts] = []
    hashes_by_pool: dict[tuple[str | None, ...], list[str]] = defaultdict(list)
    for task in sorted(base.tasks.keys() | candidate.tasks.keys()):
        logs = base.tasks.get(task, _EMPTY_TASK), candidate.tasks.get(task, _EMPTY_TASK)
        for task_counts, hashes in _pair_task(task, *logs):
            counts.append(replace(task_counts, base_model=base.model_name, candidate_model=candidate.model_name))
            hashes_by_pool[_get_pool_key(task_counts)] += hashes
    fractions = {key: effective_sample_size(hashes) / len(hashes) for key, hashes in hashes_by_pool.items() if hashes}
    return [replace(entry, independent_fraction=fractions.get(_get_pool_key(entry), 1.0)) for entry in counts]


def _get_pool_key(counts: BenchmarkCounts) -> tuple[str | None, ...]:
    return counts.group or counts.task, counts.metric, counts.filter


def _validate_overlap(base: BenchmarkLogs, candidate: BenchmarkLogs) -> None:
    shared_logs = [(log, candidate.tasks[task]) for task, log in base.tasks.items() if task in candidate.tasks]
    if not shared_logs:
        base_tasks, candidate_tasks = (format_truncated_list(sorted(side.tasks)) for side in (base, candidate))
        raise InputError(f"the lm-eval logs share no task: the base has {base_tasks}; the candidate {candidate_tasks}")
    for base_log, candidate_log in shared_logs:
        if base_log.timestamp == candidate_log.timestamp:
            raise InputError(f"the base's and the candidate's lm-eval logs are of the same run, {base_log.timestamp}")
    if not any(_match_documents(*logs) for logs in shared_logs):
        raise InputError("the lm-eval logs share no document with equal doc_id, doc_hash and target_hash")


def _match_documents(base: TaskLog, candidate: TaskLog) -> list[str]:
    """Return each `doc_id` that has the same document and target on both sides."""
    return [
        doc_id
        for doc_id, document in base.documents.items()
        if (other := candidate.documents.get(doc_id))
        and (document.doc_hash, document.target_hash) == (other.doc_hash, other.target_hash)
    ]


def _pair_task(task: str, base: TaskLog, candidate: TaskLog) -> list[tuple[BenchmarkCounts, list[str]]]:
    """Return the counts of each metric and filter of `task`, with the `doc_hash` of each paired document."""
    matched_ids, group = _match_documents(base, candidate), base.group or candidate.group
    # A task with no documents on either side lost its samples files, so at least one document is missing.
    total = max(len(base.documents.keys() | candidate.documents), base.expected_count, candidate.expected_count, 1)

    def pair_metric(key: MetricKey) -> tuple[BenchmarkCounts, list[str]]:
        base_scores, candidate_scores = base.scores.get(key, {}), candidate.scores.get(key, {})
        ids = [doc_id for doc_id in matched_ids if doc_id in base_scores and doc_id in candidate_scores]
        counts = BenchmarkCounts(
            task,
            key.metric,
            key.filter,
            paired_count=len(ids),
            base_correct_count=sum(base_scores[doc_id] for doc_id in ids),
            candidate_correct_count=sum(candidate_scores[doc_id] for doc_id in ids),
            worse_count=sum(base_scores[doc_id] > candidate_scores[doc_id] for doc_id in ids),
            better_count=sum(base_scores[doc_id] < candidate_scores[doc_id] for doc_id in ids),
            unpaired_count=total - len(ids),
            changed_prompt_count=sum(base.documents[doc_id] != candidate.documents[doc_id] for doc_id in ids),
            group=group,
        )
        return counts, [base.documents[doc_id].doc_hash for doc_id in ids]

    if keys := sorted(base.scores.keys() | candidate.scores.keys()):
        return list(map(pair_metric, keys))
    return [(BenchmarkCounts(task, None, None, unpaired_count=total - len(matched_ids), group=group), [])]


def check_benchmarks(counts: Sequence[BenchmarkCounts], margin: float, z: float = Z95) -> list[Check]:
    """Return one check for each group and each ungrouped task, with the worst status of its metrics and filters.

    A group or task that cannot show a fall is unchecked. Its check is required only if it has unpaired documents or
    if no other can show a fall.

    Args:
        counts: The result of `pair_benchmark_logs`.
        margin: The fall in accuracy to rule out, as a proportion.
        z: The critical value of the non-inferiority tests.
    """
    if not counts:
        return [Check(CHECK_NAME, Status.UNCHECKED, "no task was paired", _UNPAIRED_ADVICE)]
    is_only_evidence = not any(map(_can_show_fall, counts))
    benchmarks = group_by(counts, lambda entry: entry.group or entry.task)
    return [
        _check_benchmark(f"{CHECK_NAME} in {name}", entries, margin, z, is_only_evidence)
        for name, entries in benchmarks.items()
    ]


def _can_show_fall(counts: BenchmarkCounts) -> bool:
    return counts.base_correct_count > 0


def _check_benchmark(
    name: str, counts: Sequence[BenchmarkCounts], margin: float, z: float, is_only_evidence: bool
) -> Check:
    paired = [entry for entry in counts if entry.paired_count]
    if any(map(_can_show_fall, paired)):
        pools = group_by(paired, _get_pool_key).values()
        # On equal status, report the pool that is closest to the margin.
        ordered_pools = sorted(pools, key=lambda pool: -_compute_shift(pool).compute_interval(z).high)
        checks = [_check_pool(name, pool, margin, z) for pool in ordered_pools]
        if len({entry.task for entry in paired}) > 1:
            checks += _check_subtasks(name, paired, margin)
        check = min(checks, key=lambda check: list(Status).index(check.status))
    else:
        reason = "the base answered no paired document correctly" if paired else "no accuracy could be paired"
        check = Check(name, Status.UNCHECKED, reason, _NO_EVIDENCE_ADVICE, required=is_only_evidence)
    notes = [check.reason]
    if unpaired := [entry for entry in counts if entry.unpaired_count]:
        notes.append(f"{_describe_documents([(entry.task, entry.unpaired_count) for entry in unpaired])} not paired")
        if check.status is not Status.FAIL:
            status = Status.UNCHECKED if check.status is Status.PASS else check.status
            check = replace(check, status=status, advice=_UNPAIRED_ADVICE, required=True)
    if unscored := [entry.task for entry in counts if entry.metric is None and not entry.unpaired_count]:
        notes.append(f"no binary accuracy metric in {format_truncated_list(unscored)}")
    if changed := [(entry.task, entry.changed_prompt_count) for entry in counts if entry.changed_prompt_count]:
        notes.append(f"{_describe_documents(changed)} with different prompts (other few-shot examples or template)")
    base_model, candidate_model = (model or "unnamed" for model in (counts[0].base_model, counts[0].candidate_model))
    notes.append(f"base logs: {base_model}, candidate logs: {candidate_model}")
    return replace(check, reason="; ".join(notes))


def _describe_documents(task_counts: Sequence[tuple[str, int]]) -> str:
    """Return the number of documents and their tasks, taking the largest count among each task's metrics."""
    max_counts = dict(sorted(task_counts))
    return f"{pluralize(sum(max_counts.values()), 'document')} of {format_truncated_list(list(max_counts))}"


def _compute_shift(pool: Sequence[BenchmarkCounts]) -> RateShift:
    """Return the shift in the error rate over `pool`, so that a fall in accuracy is an increase."""
    total = sum(entry.paired_count for entry in pool)
    worse_count, better_count = sum(entry.worse_count for entry in pool), sum(entry.better_count for entry in pool)
    return RateShift(worse_count / total, better_count / total, total * pool[0].independent_fraction, total)


def _describe_change(pool: Sequence[BenchmarkCounts], margin: float, z: float) -> str:
    shift, first = _compute_shift(pool), pool[0]
    base = format_percent_value(sum(entry.base_correct_count for entry in pool) / shift.prompts)
    candidate = format_percent_value(sum(entry.candidate_correct_count for entry in pool) / shift.prompts)
    accuracy_shift = shift._replace(increase_rate=shift.decrease_rate, decrease_rate=shift.increase_rate)
    change = format_change(accuracy_shift.compute_interval(z), -margin)
    metric = first.metric if first.filter == "none" else f"{first.metric} ({first.filter})"
    return f"{metric} went from {base}% to {candidate}% on {pluralize(shift.prompts, 'document')}, {change} points"


def _check_pool(name: str, pool: Sequence[BenchmarkCounts], margin: float, z: float) -> Check:
    """Test `pool` at `margin`. A pass must also hold with each task's net gain set to zero."""
    shift, label = _compute_shift(pool), f"the margin of {100 * margin:g}"
    status, explanation, advice = classify_shift(shift, margin, z), f"within {label}", _REGRESSION_ADVICE
    if status is Status.FAIL:
        explanation = f"past {label}"
    elif status is Status.UNDECIDED:
        explanation, advice = f"too few documents to show or rule out a fall past {label}", _SAMPLE_SIZE_ADVICE
    elif len(pool) > 1 and any(entry.worse_count > entry.better_count for entry in pool):
        without_gains = [replace(entry, better_count=min(entry.better_count, entry.worse_count)) for entry in pool]
        if classify_shift(_compute_shift(without_gains), margin, z) is not Status.PASS:
            status, explanation = Status.UNDECIDED, f"but gains in some tasks could hide a fall past {label} in others"
    interval, reason = shift.compute_interval(), f"{_describe_change(pool, margin, z)}, {explanation}"
    return Check(name, status, reason, advice, crosses_limit=interval.low < margin < interval.high)


def _check_subtasks(name: str, counts: Sequence[BenchmarkCounts], margin: float) -> list[Check]:
    """Return a check for each of a group's `counts` that fell significantly by `margin`, or may have collapsed.

    Significance is by a sign test, with a Bonferroni correction for the number of `counts`.
    """
    checks = []
    for pooled_entry in sorted(counts, key=lambda entry: -_compute_shift([entry]).value):
        entry = replace(pooled_entry, independent_fraction=1.0)  # documents repeat between tasks, not within one
        fall = _compute_shift([entry]).value + _EPSILON
        if fall < margin:
            break
        reason = f"in {entry.task}, {_describe_change([entry], margin, Z95)}"
        if sign_test(entry.worse_count, entry.better_count) * len(counts) <= _ALPHA:
            checks.append(
                Check(name, Status.FAIL, f"{reason}, past the margin of {100 * margin:g}", _REGRESSION_ADVICE)
            )
        elif fall >= COLLAPSE_THRESHOLD and entry.worse_count - entry.better_count >= min(
            _MIN_COLLAPSE_DOCUMENTS, max(2, entry.paired_count / 2)
        ):
            reason += ", a sharp fall, on too few documents to rule out chance"
            checks.append(Check(name, Status.UNDECIDED, reason, _SAMPLE_SIZE_ADVICE))
    return checks
