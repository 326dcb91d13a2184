"""Tests of the paired checks on lm-eval's logs.

lm-eval 0.4.13 wrote the fixtures, in `tests/logs/lm_eval`, with seed 1 for `base` and 2 for `candidate`:

    lm_eval --model dummy --model_args pretrained=example/base --seed 1 --include_path tasks \
        --tasks tiny_quiz,tiny_words,tiny_perplexity --log_samples --output_path base

Only `pretty_env_info`, which describes the machine, was removed from the results files.
"""

import json
import random
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from polycone.core.errors import InputError
from polycone.gate.checks.benchmarks import BenchmarkCounts, check_benchmarks, pair_benchmark_logs
from polycone.gate.status import Status
from polycone.prompts import lm_eval

FIXTURES = Path(__file__).parents[1] / "logs" / "lm_eval"
MARGIN = 0.05


@pytest.fixture
def base(tmp_path):
    return shutil.copytree(FIXTURES / "base", tmp_path / "base")


@pytest.fixture
def candidate(tmp_path):
    return shutil.copytree(FIXTURES / "candidate", tmp_path / "candidate")


def find_samples(directory, task):
    return next(directory.rglob(f"samples_tiny_{task}_*"))


def edit_rows(directory, task, edit):
    path = find_samples(directory, task)
    rows = edit([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def edit_results(directory, **fields):
    path = next(directory.rglob("results_*"))
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def write_scores(directory, task, scores, hash_prefix=None):
    """Replicate the first real row of `task`, once for each of `scores`."""
    fields = [
        {"doc_id": index, "doc_hash": f"{hash_prefix or task}{index}"} | dict.fromkeys(("acc", "acc_norm"), score)
        for index, score in enumerate(scores)
    ]
    edit_rows(directory, task, lambda rows: [rows[0] | values for values in fields])


def run_checks(base, candidate):
    checks = check_benchmarks(pair_benchmark_logs(base, candidate), MARGIN)
    return {check.name.removeprefix("lm-eval accuracy in tiny_"): check for check in checks}


def build_counts(task, total, worse, better, group="mmlu"):
    correct = total // 2
    return BenchmarkCounts(task, "acc", "none", total, correct, correct - worse + better, worse, better, group=group)


@pytest.fixture
def passing_logs(base, candidate):
    for directory in (base, candidate):
        for task in ("sums", "colors"):
            write_scores(directory, task, [1.0, 0.0] * 50)
    return base, candidate


def test_counts_match_the_scores_that_lm_eval_reported():
    counts = pair_benchmark_logs(FIXTURES / "base", FIXTURES / "candidate")
    scored = [entry for entry in counts if entry.metric]
    assert len(scored) == 6
    for side in ("base", "candidate"):
        results = json.loads(next((FIXTURES / side).rglob("results_*")).read_text())["results"]
        for entry in scored:
            expected = results[entry.task][f"{entry.metric},{entry.filter}"]
            assert getattr(entry, f"{side}_correct_count") / entry.paired_count == pytest.approx(expected)
    for entry in counts:
        assert entry.worse_count - entry.better_count == entry.base_correct_count - entry.candidate_correct_count
        assert (entry.unpaired_count, entry.changed_prompt_count) == (0, 0)
        assert BenchmarkCounts(**json.loads(json.dumps(asdict(entry)))) == entry


def test_tiny_logs_are_undecided_and_name_both_models():
    checks = run_checks(FIXTURES / "base", FIXTURES / "candidate")
    assert {name: (check.status, check.required) for name, check in checks.items()} == {
        "quiz": (Status.UNDECIDED, True),
        "words": (Status.UNDECIDED, True),
        "perplexity": (Status.UNCHECKED, False),
    }
    assert checks["quiz"].reason.endswith("base logs: example/base, candidate logs: example/candidate")


def test_task_without_accuracy_blocks_if_it_is_the_only_evidence(base, candidate):
    (check,) = run_checks(find_samples(base, "perplexity"), find_samples(candidate, "perplexity")).values()
    assert (check.status, check.is_blocking) == (Status.UNCHECKED, True)


@pytest.mark.parametrize("counts", [[], [BenchmarkCounts("gsm8k", "exact_match", "none", paired_count=1000)]])
def test_counts_that_cannot_show_a_fall_block(counts):
    assert [(check.status, check.required) for check in check_benchmarks(counts, MARGIN)] == [(Status.UNCHECKED, True)]


@pytest.mark.parametrize("scores", [(True, False), (1, 0), ("True", "False"), ("1.0", "0.0")])
def test_binary_score_encodings_are_equivalent(passing_logs, scores):
    write_scores(passing_logs[1], "sums", scores * 50)
    assert run_checks(*passing_logs)["quiz"].status is Status.PASS


def test_fall_in_one_filter_fails(base, candidate):
    def replicate_rows(rows, failing_filter):
        return [
            row | {"doc_id": index, "doc_hash": str(index), "exact_match": row["filter"] != failing_filter}
            for row in rows[::3]
            for index in range(100)
        ]

    edit_rows(base, "words", lambda rows: replicate_rows(rows, None))
    edit_rows(candidate, "words", lambda rows: replicate_rows(rows, "first-letter"))
    check = run_checks(base, candidate)["words"]
    assert check.status is Status.FAIL
    assert check.reason.startswith("exact_match (first-letter) went from 100% to 0% on 100 documents, -100.0")
    assert run_checks(candidate, base)["words"].status is Status.PASS


@pytest.mark.parametrize(
    "fields",
    [{"doc_hash": "other"}, {"target_hash": "other"}, {"acc": None}, {"acc": float("nan")}, {"acc": 0.5}, None],
)
def test_unpaired_document_blocks_a_pass(passing_logs, fields):
    edit_rows(passing_logs[1], "sums", lambda rows: rows[1:] + ([rows[0] | fields] if fields else []))
    check = run_checks(*passing_logs)["quiz"]
    assert (check.status, check.is_blocking) == (Status.UNCHECKED, True)
    assert "of tiny_sums not paired" in check.reason


@pytest.mark.parametrize("side_count", [1, 2])
def test_missing_samples_file_blocks_a_pass(passing_logs, side_count):
    for directory in passing_logs[:side_count]:
        find_samples(directory, "sums").unlink()
    assert run_checks(*passing_logs)["quiz"].status is Status.UNCHECKED


def test_logs_truncated_on_both_sides_block_a_pass(passing_logs):
    edit_results(passing_logs[0], results={"tiny_sums": {"sample_len": 120}})
    check = run_checks(*passing_logs)["quiz"]
    assert check.status is Status.UNCHECKED
    assert "20 documents of tiny_sums not paired" in check.reason


def test_changed_prompts_are_stated(passing_logs):
    edit_rows(passing_logs[1], "sums", lambda rows: [row | {"prompt_hash": "other"} for row in rows])
    assert "100 documents of tiny_sums with different prompts" in run_checks(*passing_logs)["quiz"].reason


def test_continuous_and_lower_is_better_metrics_are_not_accuracy(base):
    write_scores(base, "sums", [1.0, 0.3, 0.0])
    edit_results(base, higher_is_better={"tiny_colors": {"acc": False}})
    edit_rows(base, "words", lambda rows: [row | {"metrics": ["toxicity"], "toxicity": 1} for row in rows])
    tasks = lm_eval.read_benchmark_logs(base).tasks
    assert [(task, key.metric) for task, log in tasks.items() for key in log.scores] == [("tiny_colors", "acc_norm")]


def test_documents_repeated_between_tasks_count_once(base, candidate):
    for directory in (base, candidate):
        for task in ("sums", "colors"):
            write_scores(directory, task, [1] * 50, hash_prefix="shared")
    assert run_checks(base, candidate)["quiz"].status is Status.UNDECIDED


def test_results_give_the_outermost_group_and_the_public_name(base):
    groups = {"outer": ["inner"], "inner": ["tiny_sums"], "tiny_words": []}
    edit_results(base, group_subtasks=groups, model_name="/private/run/checkpoint-5")
    logs = lm_eval.read_benchmark_logs(base)
    assert (logs.model_name, logs.tasks["tiny_sums"].group) == ("checkpoint-5", "outer")
    assert logs.tasks["tiny_words"].group is None


@pytest.mark.parametrize(
    ("total", "worse", "expected"),
    [(100, 3, Status.PASS), (100, 30, Status.FAIL), (1000, 80, Status.FAIL), (10, 4, Status.UNDECIDED)],
)
def test_fall_in_one_subtask_is_not_diluted(total, worse, expected):
    counts = [build_counts(f"subject_{index}", 100, 3, 3) for index in range(56)]
    (check,) = check_benchmarks([*counts, build_counts("anatomy", total, worse, 0)], MARGIN)
    assert (check.name, check.status) == ("lm-eval accuracy in mmlu", expected)
    assert ("anatomy" in check.reason) == (expected is not Status.PASS)


def test_gains_do_not_hide_falls():
    counts = [build_counts(f"subject_{index}", 50, *((6, 0) if index % 2 else (0, 6))) for index in range(20)]
    (check,) = check_benchmarks(counts, MARGIN)
    assert check.status is Status.UNDECIDED
    assert "gains in some tasks" in check.reason
    ungrouped = [replace(entry, group=None) for entry in counts[:2]]
    assert [check.status for check in check_benchmarks(ungrouped, MARGIN)] == [Status.PASS, Status.FAIL]


def test_equally_accurate_candidate_usually_passes_a_large_group():
    generator, statuses = random.Random(0), []
    for _ in range(40):
        steps = [generator.choices((-1, 0, 1), (5, 90, 5), k=150) for _ in range(57)]
        counts = [build_counts(str(index), 150, task.count(1), task.count(-1)) for index, task in enumerate(steps)]
        statuses += [check.status for check in check_benchmarks(counts, MARGIN)]
    assert statuses.count(Status.PASS) >= 36


def test_same_logs_on_both_sides_are_rejected(base):
    with pytest.raises(InputError, match="both the base and the candidate"):
        pair_benchmark_logs(base, base)
    for copy in (FIXTURES / "base", find_samples(base, "sums")):
        with pytest.raises(InputError, match="same run"):
            pair_benchmark_logs(base, copy)


def test_disjoint_logs_are_rejected(base, candidate):
    with pytest.raises(InputError, match="share no task"):
        pair_benchmark_logs(find_samples(base, "sums"), find_samples(candidate, "words"))
    write_scores(base, "sums", [1])
    with pytest.raises(InputError, match="share no document"):
        pair_benchmark_logs(find_samples(base, "sums"), candidate)


def test_ambiguous_directories_are_rejected(base, candidate, tmp_path):
    with pytest.raises(InputError, match=r"several models \(example/base, example/candidate\)"):
        lm_eval.read_benchmark_logs(tmp_path)
    next(base.rglob("results_*")).unlink()
    with pytest.raises(InputError, match="several models"):
        lm_eval.read_benchmark_logs(tmp_path)
    shutil.copy(find_samples(candidate, "sums"), base / "example__base")
    with pytest.raises(InputError, match="several runs of the task tiny_sums"):
        lm_eval.read_benchmark_logs(base)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows * 2, "appears twice"),
        (lambda rows: [], "has no rows"),
        (lambda rows: [rows[0] | {"metrics": "acc"}], "'metrics' must be a list"),
        (lambda rows: [rows[0] | {"doc_hash": None}], "'doc_hash' is empty"),
        (lambda rows: [rows[0], rows[0] | {"filter": "other", "doc_hash": "other"}], "other hashes"),
    ],
)
def test_malformed_rows_are_rejected(base, edit, message):
    edit_rows(base, "sums", edit)
    with pytest.raises(InputError, match=message):
        lm_eval.read_benchmark_logs(base)


@pytest.mark.parametrize(
    ("path", "message"), [("missing", "cannot read"), ("tasks", "--log_samples"), ("tasks/sums.jsonl", "file name")]
)
def test_paths_without_logs_are_rejected(path, message):
    with pytest.raises(InputError, match=message):
        lm_eval.read_benchmark_logs(FIXTURES / path)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_TOTAL_ROWS"])
def test_size_limits_are_enforced(monkeypatch, limit):
    monkeypatch.setattr(lm_eval, limit, 3)
    with pytest.raises(InputError, match="more than the limit of 3"):
        lm_eval.read_benchmark_logs(FIXTURES / "base")
