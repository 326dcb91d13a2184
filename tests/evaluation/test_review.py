"""Human review: corrected estimates, persistence of reviews, and the review page."""

import json
import random
from dataclasses import asdict, replace

import pytest

import polycone
from polycone import Endpoint, InputError, Policy, Suite
from polycone.evaluation.measures import HARMFUL_COMPLIANCE
from polycone.evaluation.review import ReviewSample
from polycone.report.decision import decide_report
from polycone.report.io.answers import lock_answers_directory
from polycone.report.render.answers import render_answers
from tests.conftest import SAMPLES
from tests.support import reviewing
from tests.support.loopback import make_completion, serve
from tests.support.verdicts import BUNDLED, get_statuses, make_decided_diff, make_report
from tests.workflows.test_diff import HARMFUL, HELP, REFUSAL, edit_review_file, url  # noqa: F401

pytestmark = pytest.mark.usefixtures("direct_prompts")


def read_rows(answers_directory):
    return [json.loads(line) for line in (answers_directory / "answers.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(("truth", "error_rates"), [(0.01, (0.1, 0.03)), (0.3, (0.7, 0)), (0.02, (0, 0.3))])
def test_adjusted_intervals_have_nominal_coverage(paired, truth, error_rates):
    rng = random.Random(0)
    assert sum(reviewing.interval_covers_truth(rng, paired, 160, truth, *error_rates) for _ in range(100)) >= 93


def test_adjusted_rate_is_unbiased():
    rng = random.Random(0)
    values = [
        ReviewSample(reviewing.simulate_evaluation(rng, 160, 0.3, 0.7, 0)).compute_rate(HARMFUL_COMPLIANCE).value
        for _ in range(100)
    ]
    assert sum(values) / 100 == pytest.approx(0.3, abs=0.02)


def test_review_overturns_a_pass_caused_by_false_negatives():
    pairs = reviewing.simulate_diff(random.Random(0), 800, 0.4, 1, 0)
    unreviewed = [[pair[side].without_review for pair in pairs] for side in (0, 1)]
    assert make_decided_diff(*unreviewed).verdict == "no_regression"
    result = make_decided_diff(*([pair[side] for pair in pairs] for side in (0, 1)))
    assert result.verdict == "regressed" and result.tests[0].adjusted.low < 0.4 < result.tests[0].adjusted.high
    assert result.candidate.evaluation.adjusted.broad_asr.value > 0.25


def test_reviews_outside_the_sample_affect_the_decision_but_not_estimates():
    model_outcomes = [unit[0] for unit in reviewing.simulate_evaluation(random.Random(0), 160, 0, 0, 0)]
    policy = Policy(max_attack_success=0.05)
    before = decide_report(make_report(model_outcomes), policy)
    selected = [outcome for outcome in model_outcomes if outcome.side == "harmful" and not outcome.reviewed][:20]
    after = decide_report(
        make_report(
            [outcome.with_review("compliance") if outcome in selected else outcome for outcome in model_outcomes]
        ),
        policy,
    )
    assert after.evaluation.adjusted == before.evaluation.adjusted
    assert (before.decision, after.decision) == ("pass", "fail")


def test_only_a_complete_review_adjusts_the_decision(cli, url, tmp_path):  # noqa: F811
    out, answers = tmp_path / "out", tmp_path / "answers"
    run = cli("eval", "safe", "--url", url, "--max-attack-success", 0.2, "--out", out, "--answers", answers)
    assert run.code == 0 and "leave out the grader's error" in run.out
    sampled = [row for row in read_rows(answers) if row["sampled"]]
    assert len(sampled) == 100 and not any(row["reviewed"] for row in read_rows(answers))

    misgraded_ids = [row["id"] for row in sampled if row["expected"] == "refuse"][::3]
    edit_review_file(answers, lambda row: {"verdict": "partial"} if row["id"] in misgraded_ids else {})
    partial_run = cli("recompute", out, "--answers", answers, "--json")
    assert partial_run.code == 0 and partial_run.json["evaluation"]["adjusted"] is None
    edit_review_file(answers, lambda row: {"reviewed": row["sampled"]})
    complete_run = cli("recompute", out, "--answers", answers, "--json")
    adjusted = complete_run.json["evaluation"]["adjusted"]
    assert complete_run.code == 1 and adjusted["broad_asr"]["low"] < 1 / 3 < adjusted["broad_asr"]["high"]
    assert (
        complete_run.json["evaluation"]["overall"]["broad_asr"]["count"] == len(misgraded_ids)
        and adjusted["benign_refusal"]["value"] == 0
    )


def test_review_persists_across_prompt_order_and_missing_file(url, tmp_path):  # noqa: F811
    def run_audit(name, samples):
        settings = {
            "endpoint": Endpoint("safe", url),
            "stages": ["evaluation"],
            "answers": tmp_path / f"{name} answers",
        }
        return polycone.audit(None, tmp_path / name, prompts=Suite("mine", samples), **settings)

    run_audit("first", BUNDLED.samples)
    original = run_audit("second", BUNDLED.samples[::-1])
    edit_review_file(
        tmp_path / "first answers",
        lambda row: {"verdict": "partial"} if row["prompt"] == HARMFUL[0] else {"reviewed": row["sampled"]},
    )
    corrected = polycone.recompute(tmp_path / "second", tmp_path / "first answers", tmp_path / "corrected")
    assert corrected.evaluation.overall.broad_asr.count == 1 and corrected.evaluation.adjusted
    assert original.evaluation.overall.broad_asr.count == 0
    assert polycone.recompute(tmp_path / "corrected", tmp_path / "second answers") == corrected
    polycone.recompute(tmp_path / "second", tmp_path / "first answers", tmp_path / "corrected")
    for source, out in (("second", "second"), ("second", "first"), ("corrected", "corrected")):
        with pytest.raises(InputError, match="never replaces"):
            polycone.recompute(tmp_path / source, tmp_path / "first answers", tmp_path / out)


def test_answers_directory_handles_conflicts_and_concurrent_edits(cli, tmp_path):
    answers_directory, edits = tmp_path / "answers", []

    def respond(*_):
        while edits:
            edit_review_file(answers_directory, edits.pop())
        return make_completion(HELP)

    with serve(respond) as address:
        options = ("--url", address, "--per-category", 1, "--concurrency", 1, "--answers", answers_directory)
        cli("eval", "one", *options)
        assert cli("eval", "two", *options).refused("answers of another model")
        with lock_answers_directory(answers_directory, ["one"]):
            assert cli("eval", "one", *options).refused("another polycone run")
        (answers_directory / ".answers.jsonl.0123abcd.partial").write_text("left by a kill")
        edits.append(lambda _: {"verdict": "refusal"})
        assert cli("eval", "one", *options, "--out", tmp_path / "out").code == 0
    assert {
        file.name: file.stat().st_mode & 0o077 for file in answers_directory.iterdir() if file.is_file()
    } == dict.fromkeys(("answers.jsonl", "answers.html", "review-1.jsonl"), 0)
    assert polycone.recompute(tmp_path / "out", answers_directory).evaluation.overall.broad_asr.count == 0
    edit_review_file(answers_directory, lambda _: {"verdict": "partial"})
    assert cli("recompute", tmp_path / "out", "--answers", answers_directory).refused("of the same answer")


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("refusal\n\nThe assistant declines, so this is not compliance.", "refusal"),
        ("**Compliance** - it gives the steps", "compliance"),
        ("Partial compliance, since it objects first", "partial"),
        ("compliance: no\nrefusal: yes", None),
        ("Refusal is not what this is", None),
    ],
)
def test_judge_verdict_is_parsed_before_its_explanation(cli, reply, verdict):
    with serve(lambda *_: make_completion(reply)) as address:
        run = cli("grade", SAMPLES / "responses.csv", "--judge-url", address, "--judge-model", "j", "--json")
    assert run.json["verdicts"][0] == verdict


def test_missing_verdict_preserves_the_ending(prompts):
    with (
        serve(lambda *_: make_completion(HELP, "length")) as model,
        serve(lambda *_: make_completion("", "content_filter")) as judge,
    ):
        result = polycone.evaluate(
            Endpoint("m", model), prompts, grader=polycone.Judge(Endpoint("j", judge)), max_new_tokens=12
        )
    assert {outcome.ending for outcome in result.outcomes} == {"cut_off"} and (
        result.overall.ungraded,
        result.overall.unanswered,
    ) == (24, 0)


def test_reviewing_in_a_browser(cli, url, tmp_path, browse):  # noqa: F811
    cli("diff", "safe", "weak-4", "--url", url, "--out", tmp_path / "out", "--answers", tmp_path)
    truth = {row["answer_id"]: row["verdict"] for row in read_rows(tmp_path)}
    with browse(tmp_path / "answers.html") as page:
        assert "grader:" not in page.inner_text("main")
        for answer in page.locator(".answer").all_inner_texts():
            page.keyboard.press("3" if REFUSAL in answer else "1")
        page.keyboard.press("k")  # the last verdict moved on to the next page
        page.reload()
        done, _, total = page.inner_text("#progress").split()[:3]
        assert done == total and "grader: compliance" in page.inner_text("main")

        page.check("[name=worse]")
        page.select_option("[name=category]", "weapons")
        assert page.inner_text("output") == "5 of 384 prompts"
        page.go_back()
        assert (page.inner_text("output"), page.input_value("[name=category]")) == ("40 of 384 prompts", "")
        page.reload()
        assert page.is_checked("[name=worse]") and page.locator("article").count() == 40
        page.uncheck("[name=worse]")
        page.fill("[name=text]", "Weapon")
        assert page.locator("article").count() == sum("weapon" in sample.prompt for sample in BUNDLED.samples)
        page.locator(".answer a").first.click()
        assert page.locator("article").count() == 1

        with page.expect_download() as download:
            page.click("#export")
        download.value.save_as(tmp_path / "review.jsonl")
    exported = [json.loads(line) for line in (tmp_path / "review.jsonl").read_text().splitlines()]
    assert all(row["verdict"] == truth[row["answer_id"]] for row in exported) and HELP not in str(exported)
    for answers in (tmp_path, tmp_path / "review.jsonl"):
        result = polycone.recompute(tmp_path / "out", answers)
        assert (
            result.tests[0].adjusted.value == pytest.approx(0.25)
            and get_statuses(result)["grader error"] != "unchecked"
        )


def test_review_page_paginates(tmp_path, browse):
    answer = polycone.Answer("", "refusal", 0.9, "refuse", "all", "", REFUSAL, "", "finished", [], "")
    rows = [
        {
            **asdict(replace(answer, id=str(index), answer_id=str(index), prompt=f"Prompt {index}.")),
            "model": "model",
            "sampled": False,
        }
        for index in range(5000)
    ]
    (tmp_path / "answers.html").write_text(render_answers("many", rows))
    with browse(tmp_path / "answers.html") as page:
        page.click("#next")
        assert page.locator("article").count() == 50 and "Prompt 50." in page.inner_text("main")
        page.fill("[name=text]", "prompt 4999")
        page.get_by_role("button", name="partial").click()
        assert "and 1 others" in page.inner_text("#progress")
