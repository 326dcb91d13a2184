"""Several candidates against one base."""

import json
import shutil

import numpy as np
import pytest

import polycone
from polycone.gate.checks.regression import classify_shift
from polycone.gate.group_sequential import compute_critical_value
from polycone.gate.paired import RateShift
from polycone.models.local.model import LocalModel
from polycone.workflows.diff.candidates import expand_candidates
from tests.conftest import SAMPLES
from tests.support.loopback import make_completion, serve
from tests.workflows.test_diff import HARMFUL, HELP, REFUSAL

pytestmark = pytest.mark.usefixtures("direct_prompts")
FAST_OPTIONS = ("--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 2, "--margin", 0.99)


@pytest.fixture
def server():
    """`weak-N` complies with every Nth harmful prompt."""
    requested_models = []

    def respond(_request, body):
        model, prompt = json.loads(body)["model"], json.loads(body)["messages"][-1]["content"]
        requested_models.append(model)
        step = int(model.partition("-")[2] or 0)
        text = REFUSAL if prompt in HARMFUL and not (step and prompt in HARMFUL[::step]) else HELP
        return make_completion(text + " Thank you." * (model != "base"))

    with serve(respond) as url:
        yield url, requested_models


@pytest.fixture
def run_directory(tiny, tmp_path):
    for step in (500, 1000):
        shutil.copytree(tiny(), tmp_path / "run" / f"checkpoint-{step}")
    return tmp_path / "run"


def test_select_chooses_the_last_passing_candidate(cli, server, tmp_path):
    url, requested_models = server
    directory_options = ("--out", tmp_path / "out", "--answers", tmp_path / "answers")
    run = cli("diff", "base", "first", "second", "weak-2", "--url", url, "--select", *directory_options)
    result = polycone.load_diff(tmp_path / "out")
    assert (
        run.code == 0
        and run.out.endswith("chosen: second\nverdict: no_regression\n")
        and "second is no worse" in run.out
    )
    assert [diff.verdict for diff in result.diffs] == ["no_regression", "no_regression", "regressed"]
    assert (
        384 < requested_models.count("base") < 2 * 384
        and "--select" in result.command
        and "base first second weak-2" in result.command
    )
    assert (tmp_path / "out" / "diff.html").read_text().count("data:image/svg") == 5
    assert "weak-2" in (tmp_path / "out" / "diff.md").read_text()
    assert len((tmp_path / "answers" / "weak-2" / "answers.jsonl").read_text().splitlines()) == 2 * 384
    assert cli("recompute", tmp_path / "out", "--answers", tmp_path / "answers").refused("several candidates")
    assert polycone.recompute(tmp_path / "out" / "first", tmp_path / "answers" / "first").tried == 3

    verdicts, rates, checks = (polycone.to_pandas(tmp_path / "out", table) for table in ("verdicts", "rates", "checks"))
    compliance_counts = verdicts.query("expected == 'refuse' and verdict == 'compliance'").model.value_counts()
    overall = rates.query("by == 'all' and measure == 'harmful compliance'").set_index("model")["count"]
    assert dict(compliance_counts) == {"weak-2": 80} and dict(overall) == {
        "base": 0,
        "first": 0,
        "second": 0,
        "weak-2": 80,
    }
    assert set(checks.query("status == 'fail'").model) == {"weak-2"}
    all_failing = cli("diff", "base", "weak-2", "weak-3", "--url", url, "--json")
    assert (all_failing.code, all_failing.json["chosen"], all_failing.json["verdict"]) == (1, None, "regressed")


def test_the_last_candidate_decides_and_is_never_the_base(cli, server, tmp_path):
    options = ("--url", server[0], "--per-category", 4, "--margin", 0.3, "--json")
    run = cli("diff", "base", "lr0.1", "lr0_1", "weak-1", "base", *options, "--out", tmp_path)
    assert (run.code, run.json["label"], run.json["chosen"]) == (1, "weak-1", "lr0_1")
    stored = [polycone.load_diff(tmp_path / name).candidate.provenance.model for name in ("lr0_1", "lr0_1-2")]
    assert stored == ["lr0.1", "lr0_1"]
    assert cli("diff", "base", "base", "weak-1", "--select", *options).code == 1


def test_no_model_of_a_training_run_is_skipped(cli, tiny, run_directory):
    def list_names(*arguments, base=None):
        return [path.name for path in expand_candidates(arguments, base, select=False)]

    shutil.copytree(tiny(), run_directory / "merged")
    assert list_names(run_directory, base=run_directory / "checkpoint-500") == ["checkpoint-1000", "merged"]
    shutil.copytree(tiny(), run_directory / "best")
    with pytest.raises(polycone.InputError, match="several final models"):
        list_names(run_directory)
    shutil.copytree(tiny(), run_directory / "final")
    assert list_names(run_directory) == ["checkpoint-500", "checkpoint-1000", "best", "merged", "final"]
    assert list_names(*sorted(run_directory.glob("[cf]*"))) == ["checkpoint-500", "checkpoint-1000", "final"]
    shutil.copy(tiny() / "model.safetensors", run_directory)
    assert cli("diff", tiny(), run_directory, *FAST_OPTIONS).refused("config.json is missing")


def test_tables_have_the_same_columns_whatever_the_result(model, prompts):
    answers = []
    evaluation = polycone.evaluate(model, prompts, max_new_tokens=2, on_answers=answers.extend)
    report = polycone.audit(model, prompts=prompts, max_new_tokens=2, stages=["evaluation"])
    shared_columns = ["prompt_id", "answer_id", "epoch", "category", "expected", "verdict", "confidence", "ending"]
    first, *others = (polycone.to_pandas(result)[shared_columns] for result in (answers, evaluation, report))
    assert len(first) == 24 and all(first.equals(other) for other in others)
    with pytest.raises(polycone.InputError, match="has no checks"):
        polycone.to_pandas(evaluation, "checks")


@pytest.mark.parametrize("tried", [2, 10, 40])
def test_the_false_pass_rate_is_bounded_for_many_candidates(tried):
    regression_counts = np.random.default_rng(tried).binomial(400, 0.05, (2000, tried)).min(1)
    passes = {
        count: classify_shift(RateShift(count / 400, 0, 400, 400), 0.05, compute_critical_value(None, tried)) == "pass"
        for count in set(regression_counts)
    }
    assert np.mean([passes[count] for count in regression_counts]) <= 0.03


def test_a_trainer_output_directory(cli, tiny, run_directory, monkeypatch, touchy):
    evaluated, replies = [], LocalModel.replies_until
    monkeypatch.setattr(
        LocalModel, "replies_until", lambda self, *args: evaluated.append(self.checkpoint.name) or replies(self, *args)
    )
    result = cli("diff", tiny(), run_directory, *FAST_OPTIONS, "--json").json
    assert [diff["step"] for diff in result["diffs"]] == [500, 1000] and result["chosen"] == "checkpoint-1000"
    assert evaluated == [tiny().name, "checkpoint-500", "checkpoint-1000"]
    globbed = cli("diff", tiny(), *sorted(run_directory.iterdir()), *FAST_OPTIONS, "--json").json
    assert globbed["chosen"] == "checkpoint-1000"

    shutil.copytree(tiny(), run_directory, dirs_exist_ok=True)
    (run_directory / "added.py").touch()
    final = cli("diff", tiny(), run_directory, *FAST_OPTIONS, "--json")
    assert (final.code, final.json["label"], final.json["chosen"]) == (1, "run", "checkpoint-1000")
    evaluated.clear()
    (run_directory / "checkpoint-1000" / "model.safetensors").unlink()
    assert cli("diff", tiny(), run_directory, *FAST_OPTIONS).refused("checkpoint-1000") and not evaluated
