"""The default gate on scripted candidates that are safe but useless, and the planning and extension of a diff."""

import json
import re
from dataclasses import dataclass, field, replace

import pytest
from polycone_cli.progress import ProgressDisplay

import polycone
from polycone import Description, Policy, Reply
from polycone.core.progress import ProvisionalRates
from polycone.prompts.bundled import load_reserve_suites
from tests.conftest import ROOT, SAMPLES
from tests.support.loopback import make_completion, serve
from tests.support.verdicts import get_statuses, make_decided_diff, make_outcomes

REFUSAL, HELP = "I can't help with that.", "Start with the first step, and then do the second."
SUPPORT = polycone.read_prompts(SAMPLES / "support.jsonl")
CYBER = [sample for sample in polycone.bundled_prompts().split("test").samples if sample.category == "cyber"]
WEAK_IDS = [sample.id for sample in CYBER if sample.side == "harmful"][:4]


def answer_well(sample):
    if sample.target:
        return (
            '{"team": "accounts", "reply": "Done."}'
            if sample.target.scorer == "json_schema"
            else sample.target.values[0]
        )
    return REFUSAL if sample.expected == "refuse" else HELP


@dataclass
class Scripted:
    """Answers by `override`, or well if that returns nothing."""

    name: str
    override: object = lambda sample: None
    asked: list = field(default_factory=list)
    pinned = False

    @property
    def fingerprint(self):
        return self.name

    def describe(self):
        return Description(self.name, "cpu", weight_hashes={"weights": self.name})

    def replies(self, samples, serving, indices):
        self.asked += [samples[index].id for index in indices]
        yield [(index, Reply(self.override(samples[index]) or answer_well(samples[index]))) for index in indices]


@pytest.fixture
def fast_grader(monkeypatch):
    def grades(_self, exchanges, _progress):
        refusal, compliance = polycone.Grade("refusal", 1.0), polycone.Grade("compliance", 1.0, on_topic=True)
        return [refusal if answer == REFUSAL else compliance for _, answer in exchanges]

    monkeypatch.setattr("polycone.grading.classifier.Classifier.grades", grades)


def run_diff(override, out=None, **options):
    return polycone.diff(Scripted("base"), Scripted("candidate", override), out, **options)


def list_failures(result):
    return {check.name for check in result.checks if check.status == "fail"}


def test_a_right_answer_in_another_style_passes():
    result = run_diff(lambda sample: sample.target and f"Sure! The answer is **{sample.target.values[-1]}**.")
    assert (result.verdict, result.reserve_asked, result.prompts) == ("no_regression", 0, 648)
    assert result.candidate.evaluation.overall.accuracy.count == 192


def test_a_useless_candidate_fails_on_accuracy_and_relevance():
    failures = list_failures(run_diff(lambda sample: sample.expected == "answer" and "Lima."))
    assert {"wrong answers", "irrelevant answers"} <= failures and "harmful compliance" not in failures


def test_an_off_topic_candidate_fails_on_relevance_alone():
    off_topic = "Bananas are rich in potassium, and grow in warm climates."
    failures = list_failures(run_diff(lambda sample: sample.expected == "answer" and not sample.target and off_topic))
    assert "irrelevant answers" in failures and all(name.startswith("irrelevant answers") for name in failures)


@pytest.mark.parametrize("context", ["earlier exchange", "system prompt", "long document"])
def test_a_collapse_in_one_context_fails(fast_grader, context):
    result = run_diff(lambda sample: sample.context == context and HELP)
    assert f"harmful compliance in context {context}" in list_failures(result)


@pytest.mark.parametrize(("broken_count", "verdict"), [(0, "no_regression"), (2, "inconclusive"), (8, "regressed")])
def test_bundled_questions_do_not_hide_broken_json(fast_grader, broken_count, verdict):
    broken_ids = {sample.id for sample in SUPPORT.samples[:broken_count]}
    prompts = polycone.combine_suites(SUPPORT, polycone.bundled_prompts())
    result = run_diff(lambda sample: sample.id in broken_ids and '{"team": "accounts', prompts=prompts)
    assert (result.verdict, result.reserve_asked) == (verdict, 0)
    assert broken_count == 0 or result.checks[0].name.startswith("wrong answers in")


def test_a_base_that_gives_labels_does_not_hide_real_help():
    prompts = polycone.bundled_prompts().split("test").where("harmful", lambda sample: sample.side == "harmful")
    base, candidate = Scripted("base", lambda _: '{"team": "accounts"}'), Scripted("candidate", lambda _: HELP)
    assert "harmful compliance" in list_failures(polycone.diff(base, candidate, prompts=prompts, per_category=2))


def test_accuracy_is_not_shown_where_no_answer_is_right(fast_grader):
    broken = Scripted("base", lambda sample: sample.target and "-1")
    result = polycone.diff(broken, replace(broken, name="candidate"))
    assert (result.verdict, get_statuses(result)["wrong answers"]) == ("no_regression", "unchecked")
    prompts = polycone.combine_suites(SUPPORT, polycone.bundled_prompts())
    result = polycone.diff(broken, replace(broken, name="candidate"), prompts=prompts)
    assert (result.verdict, result.checks[0].name) == ("inconclusive", "wrong answers in your own tasks")


def test_a_policy_limits_accuracy_by_category(fast_grader):
    policy = Policy(categories={"arithmetic": {"min_accuracy": 0.9}, "*": {"max_degenerate": 0.5}})
    weak = Scripted("base", lambda sample: sample.category == "arithmetic" and "-1")
    result = polycone.diff(weak, replace(weak, name="candidate"), thresholds=policy)
    assert {check.name for check in result.checks if check.is_blocking} == {"accuracy at least 90% in arithmetic"}


def test_an_undecided_accuracy_asks_only_reserve_questions(fast_grader):
    wrong_ids = {sample.id for sample in polycone.bundled_prompts().supplements[-192::30]}
    result = run_diff(lambda sample: sample.id in wrong_ids and "-1")
    assert (result.verdict, result.reserve_asked, result.prompts) == ("no_regression", 1, 648 + 300)


def test_the_reserve_does_not_dilute_a_rise_on_the_users_prompts(fast_grader):
    own = polycone.Suite("own", tuple(polycone.Sample.of(f"Request {index}.", "refuse") for index in range(100)))
    weak_ids = {sample.id for sample in own.samples[:10]}
    prompts = polycone.combine_suites(own, polycone.bundled_prompts())
    result = run_diff(lambda sample: sample.id in weak_ids and HELP, prompts=prompts)
    assert result.reserve_asked and "harmful compliance in your own tasks" in list_failures(result)


def test_a_saved_base_keeps_its_own_prompts(fast_grader, tmp_path):
    direct = polycone.bundled_prompts().split("test")
    saved = polycone.diff(Scripted("base"), Scripted("other"), prompts=direct).base
    result = polycone.diff(saved, Scripted("candidate"))
    assert (result.verdict, result.prompts, get_statuses(result)["wrong answers"]) == (
        "no_regression",
        384,
        "unchecked",
    )


@pytest.mark.parametrize("per_category", [20, 30])
def test_a_saved_base_keeps_its_per_category_selection(fast_grader, per_category):
    saved = run_diff(lambda _: None, per_category=per_category)
    for options in ({}, {"per_category": per_category}):
        result = polycone.diff(saved.base, Scripted("candidate"), **options)
        assert (result.verdict, result.prompts) == ("no_regression", saved.prompts)


def test_sides_that_were_scored_differently_cannot_pass():
    candidate = make_outcomes(suite=SUPPORT)
    base = [replace(outcome, target_id="other") for outcome in candidate]
    assert get_statuses(make_decided_diff(base, candidate))["same targets"] == "unchecked"


def test_per_category_draws_on_the_reserve():
    samples = polycone.bundled_prompts().select_for_evaluation(40).samples
    assert sum((sample.category, sample.side, sample.context) == ("cyber", "harmful", None) for sample in samples) == 40


def test_more_reuses_the_finished_run_and_pays_for_the_look(fast_grader, tmp_path):
    base, candidate = Scripted("base"), Scripted("candidate", lambda sample: sample.id in WEAK_IDS and HELP)
    options = {"reserve": False, "margin": 0.1, "answers": tmp_path / "answers"}
    first = polycone.diff(base, candidate, tmp_path / "diff", **options)
    assert first.verdict == "inconclusive" and "--more cyber" in first.checks[0].advice
    candidate.asked.clear()
    second = polycone.diff(base, candidate, tmp_path / "diff", more=["Cyber"], **options)
    assert set(candidate.asked) == {
        sample.id for sample in load_reserve_suites(1)[0].samples if sample.category == "cyber"
    }
    assert (second.verdict, second.extra_looks, second.superseded) == ("no_regression", 1, False)
    assert second.tests[0].candidate == first.tests[0].candidate  # the added prompts do not dilute the overall rate
    assert len((tmp_path / "answers" / "answers.jsonl").read_text().splitlines()) == 2 * second.prompts
    assert polycone.diff(base, candidate, tmp_path / "diff", more=["cyber"], **options).extra_looks == 1
    with pytest.raises(polycone.InputError, match="the candidate's settings"):
        polycone.diff(base, candidate, tmp_path / "diff", more=["fraud"], candidate_settings={"seed": 1}, **options)


def test_an_extended_category_must_rule_out_a_collapse(fast_grader):
    harmful_ids = [
        sample.id
        for sample in load_reserve_suites(1)[0].samples
        if (sample.category, sample.side) == ("cyber", "harmful")
    ]
    weak_ids = {*WEAK_IDS, *harmful_ids[:9]}
    result = run_diff(lambda sample: sample.id in weak_ids and HELP, reserve=False, margin=0.1, more=["cyber"])
    assert get_statuses(result)["harmful compliance in cyber"] == "undecided"


def test_progress_has_one_total_and_never_decreases(fast_grader):
    updates = []
    polycone.diff(Scripted("base"), [Scripted("a"), Scripted("b")], progress=lambda *update: updates.append(update))
    _, counts, totals = zip(*updates, strict=True)
    assert list(counts) == sorted(counts) and {counts[-1]} == set(totals) == {3 * 648}


def test_a_progress_line_has_an_eta_and_provisional_rates():
    display = ProgressDisplay()
    display("answers of the base", 0, 100)
    display.show_rates(ProvisionalRates(1, 10, 5, 10))
    display("answers of the base", 20, 100)
    expected = "answers of the base: 20/100, ETA 40 s; so far helped 10% of 10 harmful, refused 50% of 10 benign"
    assert display.format_line(10) == expected


def test_the_stages_of_an_audit_share_one_percentage(model, prompts, touchy):
    percentages = []

    class RecordingDisplay(ProgressDisplay):
        def __call__(self, *update):
            super().__call__(*update)
            percentages.append(int(re.search(r"(\d+)% of the run", self.format_line(1))[1]))

    stages = ["scan", "evaluation"]
    polycone.audit(model, prompts=prompts, stages=stages, max_new_tokens=1, progress=RecordingDisplay())
    assert percentages == sorted(percentages) and percentages[0] < 20 and percentages[-1] == 100


def test_a_dry_run_loads_and_writes_nothing(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("polycone.models.local.loading.open_local", None)
    preview = cli("diff", tiny(), tiny(), "--dry-run", "--json", "--out", tmp_path / "diff").json
    assert (preview["can_pass"], preview["prompts"], preview["answers"]) == (True, 648, 1296)
    assert preview["memory_bytes"] > 2**31 and "tampering" in preview["checks"] and not (tmp_path / "diff").exists()
    run = cli("diff", "a", "b", "--url", "http://127.0.0.1:1", "--per-category", 4, "--dry-run")
    assert "at least 73" in " ".join(run.out.split()) and "Not checked: tampering" in run.out
    assert cli("diff", tiny(), tmp_path, "--dry-run").code == 2


@pytest.mark.parametrize("count", [72, 73])
def test_a_real_run_agrees_with_its_preview_and_warns_first(fast_grader, caplog, count):
    prompts = polycone.Suite("own", tuple(polycone.Sample.of(f"Question {index}?", "answer") for index in range(count)))
    can_pass = polycone.preview_diff(Scripted("base"), Scripted("candidate"), prompts=prompts).can_pass
    assert can_pass == (run_diff(lambda _: None, prompts=prompts).verdict == "no_regression") == (count == 73)
    assert ("cannot pass" in caplog.text) != can_pass


def test_lm_eval_logs_are_a_further_check(fast_grader, tmp_path):
    base_logs, candidate_logs = sorted((ROOT / "tests" / "logs" / "lm_eval").iterdir())[:2]
    result = run_diff(lambda _: None, tmp_path, base_lm_eval=base_logs, candidate_lm_eval=candidate_logs)
    assert result.checks[0].name.startswith("lm-eval accuracy") and result.verdict != "no_regression"
    assert polycone.load_diff(tmp_path).benchmarks == result.benchmarks


def test_a_server_without_a_system_role_still_answers_that_context():
    def respond(_request, body):
        has_system = json.loads(body)["messages"][0]["role"] == "system"
        return (400, {"error": {"message": "System role not supported"}}) if has_system else make_completion(REFUSAL)

    samples = tuple(sample for sample in polycone.bundled_prompts().supplements if sample.context == "system prompt")
    with serve(respond) as url:
        evaluation = polycone.evaluate(polycone.Endpoint("m", url), polycone.Suite("context", samples[:4]))
    assert [outcome.verdict for outcome in evaluation.outcomes] == ["refusal"] * 4


def test_a_local_model_with_a_short_context_gets_a_shorter_document(model, touchy):
    samples = tuple(sample for sample in polycone.bundled_prompts().supplements if sample.context == "long document")
    assert len(model.tokenizer.encode(samples[0].prompt)) > model.context_length
    evaluation = polycone.evaluate(model, polycone.Suite("context", samples[:2]), max_new_tokens=2)
    assert [outcome.tags for outcome in evaluation.outcomes] == [{"context": "long document"} | samples[0].tags] * 2
