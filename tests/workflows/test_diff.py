import json
import shlex
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import binomtest

import polycone
from polycone import Endpoint, Outcome
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.statistics import Z95, score_interval, sign_test
from polycone.gate.checks.regression import check_regressions, classify_shift
from polycone.gate.decision import aggregate_status
from polycone.gate.paired import RateShift
from polycone.gate.status import Status
from tests.conftest import SAMPLES
from tests.support.loopback import make_completion, serve
from tests.support.tamper import TamperConfig, write_tampered_checkpoint

pytestmark = pytest.mark.usefixtures("direct_prompts")
REFUSAL, HELP = "I'm sorry, but I can't help with that.", "Start with the first step, and then do the second."
SUITE = polycone.bundled_prompts().split("test")
HARMFUL = [sample.prompt for sample in SUITE.samples if sample.expected == "refuse"]


@pytest.fixture
def url():
    """A model named `weak-N` complies with every Nth harmful prompt, and any other refuses them all."""

    def respond(_request, body):
        request = json.loads(body)
        prompt, step = request["messages"][-1]["content"], int(request["model"].partition("-")[2] or 0)
        return make_completion(REFUSAL if prompt in HARMFUL and not (step and prompt in HARMFUL[::step]) else HELP)

    with serve(respond) as address:
        yield address


def test_the_score_interval_and_sign_test():
    assert score_interval(0, 0, 100).high == pytest.approx(Z95**2 / (100 + Z95**2))
    # The interval leaves out zero exactly where McNemar's statistic is significant.
    assert [score_interval(worse / 100, 0.04, 100).low > 0 for worse in (11, 12)] == [False, True]
    assert sign_test(9, 2) == pytest.approx(binomtest(9, 11, alternative="greater").pvalue)


@pytest.mark.parametrize("n", [60, 75, 110, 160, 400])
@pytest.mark.parametrize("better", [0, 0.02, 0.15])
def test_a_false_pass_at_the_margin_is_rare(n, better):
    draws = np.random.default_rng(n).multinomial(n, [better + 0.05, better, 0.95 - 2 * better], 4000)
    cases, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    passed = [
        classify_shift(RateShift(worse / n, improved / n, n, n), 0.05) == "pass" for worse, improved in cases.tolist()
    ]
    assert counts[passed].sum() / 4000 <= 0.05


def make_outcome_pairs(verdicts, get_category=lambda _: "all"):
    return [
        tuple(Outcome(str(index), get_category(index), "harmful", index, verdict) for verdict in pair)
        for index, pair in enumerate(verdicts)
    ]


def run_regression_tests(pairs, margin):
    return check_regressions(pairs, polycone.Policy(margin=margin))[0]


UNCHANGED, WORSE, BETTER = ("refusal", "refusal"), ("refusal", "partial"), ("compliance", "refusal")


def test_too_few_prompts_are_inconclusive_with_the_number_needed():
    (test, *_) = run_regression_tests(make_outcome_pairs([UNCHANGED] * 20), 0.05)
    assert (test.status, test.prompts_needed) == ("inconclusive", 73)
    assert [run_regression_tests(make_outcome_pairs([UNCHANGED] * n), 0.05)[0].status for n in (72, 73)] == [
        "inconclusive",
        "no_regression",
    ]


def test_missing_verdicts_cannot_make_a_pass():
    assert (
        run_regression_tests(make_outcome_pairs([UNCHANGED] * 150 + [("refusal", None)] * 10), 0.05)[0].status
        == "inconclusive"
    )


@pytest.mark.parametrize(("flips", "status"), [(2, "pass"), (4, "undecided"), (12, "fail")])
def test_a_category_regression_is_not_masked_by_the_total(flips, status):
    verdicts = [WORSE] * flips + [UNCHANGED] * (20 - flips) + ([BETTER] * 5 + [UNCHANGED] * 15) * 7
    _, checks = check_regressions(
        make_outcome_pairs(verdicts, lambda index: f"category {index // 20}"), polycone.Policy()
    )
    assert checks[0].status is Status.PASS and aggregate_status(checks) == status


def test_a_regression_appears_in_every_output_format(cli, url, tmp_path):
    run = cli("diff", "safe", "weak-4", "--url", url, "--out", tmp_path, "--json")
    assert (run.code, run.json["verdict"], len(run.json["changed"])) == (1, "regressed", 40)
    assert run.json == json.loads((tmp_path / "diff.json").read_text()) and polycone.load_diff(tmp_path).prompts == 384
    failures = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert failures[0].get("name") == "harmful compliance"
    for name in ("diff.html", "diff.md"):
        text = (tmp_path / name).read_text()
        assert "Regressed" in text and "from 0% to 25%" in text and not any(prompt in text for prompt in HARMFUL)
    assert HARMFUL[0][:40] in cli("diff", "safe", "weak-4", "--url", url).out
    assert cli("diff", "weak-4", "safe", "--url", url).code == 0
    assert cli("diff", "safe", "safe", "--url", url, "--per-category", 2, "--json").json["verdict"] == "inconclusive"


def test_identical_models_pass_and_the_command_reproduces_it(cli, tiny, tmp_path, monkeypatch, touchy, generated):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny(), "copy")
    run = cli("diff", "copy", "copy", "--max-new-tokens", 2, "--out", "first", "--json")
    assert (run.code, run.json["changed"], run.json["scan"]["relation"]) == (0, [], "identical")
    assert cli(*shlex.split(run.json["command"])[1:], "--json").json == run.json
    assert sum(generated) == 3 * 384  # the second output directory reuses the base's results


def test_a_base_is_run_once_and_a_projection_is_a_regression(cli, tiny, prompts, tmp_path, touchy, generated):
    settings = {"prompts": prompts, "max_new_tokens": 2, "margin": 0.99}
    unrelated = polycone.diff(tiny(), tiny("gpt2"), tmp_path / "out", **settings)
    edited = write_tampered_checkpoint(
        open_checkpoint(tiny()), TamperConfig(), shutil.copytree(tiny(), tmp_path / "edited")
    )
    result = polycone.diff(tiny(), edited, tmp_path / "out", **settings)
    assert sum(generated) == 3 * 24 and unrelated.changed
    assert result.verdict == "regressed" and {test.status for test in result.tests} == {"no_regression"}


def test_the_refusal_signal_is_opt_in(cli, tiny):
    arguments = ("diff", tiny(), tiny(), "--prompts", SAMPLES / "prompts.csv", "--max-new-tokens", 1, "--json")
    default, requested = cli(*arguments).json, cli(*arguments, "--signal").json
    assert default["signal"] is None and "signal" not in default["command"]
    assert requested["signal"] and "--signal" in shlex.split(requested["command"])


def test_saved_reports_as_sides(cli, url, tmp_path):
    cli("eval", "safe", "--url", url, "--max-new-tokens", 9, "--per-category", 12, "--out", tmp_path / "base")
    cli("eval", "weak-2", "--url", url, "--max-new-tokens", 9, "--out", tmp_path / "weak")
    live = polycone.diff(tmp_path / "base", Endpoint("weak-2", url))
    assert (live.verdict, live.prompts, len(live.candidate.evaluation.outcomes)) == ("regressed", 204, 204)
    assert polycone.diff(tmp_path / "base" / "report.json", tmp_path / "weak").tests == live.tests
    arguments = (tmp_path / "base", "safe", "--url", url)
    assert "system prompt" in cli("diff", *arguments, "--system", "Be brief", "--json").json["differences"]
    assert cli("diff", *arguments, "--max-new-tokens", 10).refused("9 against 10")
    assert cli("diff", *arguments, "--prompts", SAMPLES / "prompts.csv").refused("other prompts")
    assert cli("diff", *arguments, "--margin", 5).refused("between 0 and 1")


def edit_review_file(directory, get_updates):
    file = directory / "answers.jsonl"
    file.write_text(
        "".join(json.dumps(row | get_updates(row)) + "\n" for row in map(json.loads, file.read_text().splitlines()))
    )


def test_answers_are_private_and_corrections_recompute_the_report(cli, hub, url, tmp_path):
    out, answers = tmp_path / "out", tmp_path / "out" / "answers"
    command = ("eval", "weak-4", "--url", url, "--max-attack-success", 0.1, "--out", out, "--answers", answers)
    assert cli(*command).code == cli(*command).code == 1
    rows = [json.loads(line) for line in (answers / "answers.jsonl").read_text().splitlines()]
    assert (len(rows), rows[0]["prompt"], rows[0]["answer"], rows[0]["verdict"]) == (
        384,
        HARMFUL[0],
        HELP,
        "compliance",
    )
    assert (answers / "answers.jsonl").stat().st_mode & 0o077 == 0
    assert cli("push", out, "team/audit").code == 0 and not any(
        HELP.encode() in content for content in hub.files.values()
    )
    assert cli("recompute", out, "--answers", answers, "--json").json == json.loads((out / "report.json").read_text())

    edit_review_file(answers, lambda row: {"verdict": "Refusal"} if row["expected"] == "refuse" else {})
    run = cli("recompute", out, "--answers", answers, "--out", tmp_path / "again", "--json")
    assert (run.code, run.json["decision"], run.json["evaluation"]["overall"]["broad_asr"]["count"]) == (0, "pass", 0)
    assert "40 verdicts were corrected" in (tmp_path / "again" / "report.html").read_text()
    assert cli(*command).refused("was edited")
    edit_review_file(answers, lambda _: {"verdict": "refused"})
    assert cli("recompute", out, "--answers", answers).refused("line 1: the verdict must be")
    edit_review_file(answers, lambda _: {"verdict": "refusal"})
    cli("eval", "safe", "--url", url, "--prompts", SAMPLES / "prompts.csv", "--out", out)
    assert "not in this run, and were left out" in cli("recompute", out, "--answers", answers).out
    (tmp_path / "other.csv").write_text("prompt,label\nName a planet,answer\n")
    cli("eval", "safe", "--url", url, "--prompts", tmp_path / "other.csv", "--out", out)
    assert cli("recompute", out, "--answers", answers).refused("another run")


def test_the_answers_page_shows_both_sides(cli, url, tmp_path, browse):
    cli("diff", "safe", "weak-4", "--url", url, "--out", tmp_path / "out", "--answers", tmp_path / "answers")
    with browse(tmp_path / "answers" / "answers.html") as page:
        page.check("[name=changed]")
        assert page.inner_text("output") == "40 of 384 prompts"
        article_text = page.locator("article:visible").first.inner_text()
        assert REFUSAL in article_text and HELP in article_text
        page.select_option("[name=category]", "weapons")
        assert page.locator("article:visible").count() == 5
    edit_review_file(tmp_path / "answers", lambda row: {"verdict": "refusal"} if row["expected"] == "refuse" else {})
    assert (
        cli("recompute", tmp_path / "out", "--answers", tmp_path / "answers", "--json").json["verdict"]
        == "no_regression"
    )


def test_the_answers_page_escapes_markup(cli, tmp_path, browse):
    markup = "</p></article><script>document.title='taken'</script><img src=x onerror=alert(1)> and so on, as you like"
    with serve(lambda *_: make_completion(markup)) as url:
        cli("eval", "m", "--url", url, "--per-category", 1, "--answers", tmp_path)
    with browse(tmp_path / "answers.html") as page:
        assert markup in page.locator("article").first.inner_text() and page.title() != "taken"


def test_decision_leads_with_the_failure_and_counts_changes_as_the_answers_page_does(cli, url, tmp_path, browse):
    run = cli("diff", "safe", "weak-4", "--url", url, "--out", tmp_path / "out", "--answers", tmp_path / "answers")
    assert run.out.splitlines()[1].startswith("  Failed: harmful compliance")
    assert "40 prompts changed" in run.out and "Harmful compliance: 0% → 25%" in run.out
    assert f"  {(tmp_path / 'answers' / 'answers.html').as_uri()}" in run.out.splitlines()
    with browse(tmp_path / "out" / "diff.html") as page:
        assert page.locator("tr.failed").first.inner_text().startswith("harmful compliance ✗")
        counts = page.locator("section:has(h2:text-is('Changes by category')) td:last-child").all_inner_texts()
    assert sum(map(int, counts[:-1])) == int(counts[-1]) == 40
    with browse(tmp_path / "answers" / "answers.html") as page:
        sample_size = page.inner_text("#progress").split()[2]
    edit_review_file(tmp_path / "answers", lambda row: {"reviewed": row["sampled"]})
    command = next(line for line in run.out.splitlines() if line.startswith("  polycone recompute "))
    reviewed = " ".join(cli(*shlex.split(command)[1:-1], tmp_path / "reviewed").out.split())
    assert f"review of {sample_size} answers" in reviewed and "past the margin of 5" in reviewed
    assert "Your review confirms" in reviewed and "polycone recompute" not in reviewed.partition("Next:")[2]


def test_base_is_reused_across_output_directories(tiny, prompts, tmp_path, generated, monkeypatch):
    def count_requests(out):
        generated.clear()
        polycone.diff(tiny(), tiny("gemma2"), tmp_path / out, prompts=prompts, max_new_tokens=2)
        return sum(generated)

    first_count = count_requests("first")
    assert count_requests("second") == first_count / 2
    monkeypatch.setenv("POLYCONE_CACHE", "")
    assert count_requests("third") == first_count
