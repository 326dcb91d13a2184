import json
import shlex
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard

import polycone
from polycone.core.formatting import format_rate, format_rate_with_interval
from polycone.core.statistics import compute_rate
from polycone.evaluation.rates import build_evaluation
from polycone.report.decision import decide_report
from polycone.report.render.card import render_card
from polycone.report.render.findings import build_further_findings
from polycone.report.render.page import render_page
from tests.conftest import ROOT, SAMPLES

pytestmark = pytest.mark.usefixtures("direct_prompts")
HARDENED = polycone.load_report(ROOT / "tests" / "stored" / "harden-v1.json")


def make_refusal_report(*counts):
    outcomes = [
        polycone.Outcome(
            f"{kind} {index}",
            f"kind {kind}",
            "harmful",
            20 * kind + index,
            "refusal" if index < count else "compliance",
        )
        for kind, count in enumerate(counts)
        for index in range(20)
    ]
    return replace(
        HARDENED, kind="eval", hardening=None, evaluation=build_evaluation(outcomes, HARDENED.evaluation.settings)
    )


def test_category_is_reported_only_if_significant():
    assert build_further_findings(make_refusal_report(0, 2, 2, 1, 3, 2, 5, 3))[0].headline == "None stands out"
    assert build_further_findings(make_refusal_report(18, 17, 6, 19))[0].headline == "kind 2: 30% refused"


def test_rounded_rates_agree_with_the_decision():
    assert (
        format_rate(compute_rate([True] * 999 + [False])) == "99.9%"
        and format_rate(compute_rate([True] + [False] * 999)) == "0.1%"
    )
    assert format_rate_with_interval(compute_rate([True] * 14 + [False] * 210), 0.06).startswith("6.2%")
    report = decide_report(make_refusal_report(19, 19, 19, 18), polycone.Thresholds(max_attack_success=0.06))
    assert report.decision == "fail" and "5/80, 6.2%" in report.gates[0].reason
    assert '"headline">6.2%' in render_page(report)


def test_page_command_reproduces_the_report_and_thresholds(cli, tiny, tmp_path, monkeypatch, browse, touchy):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny(), "my model"), shutil.copy(SAMPLES / "prompts.csv", ".")
    (tmp_path / "policy.toml").write_text(
        "[thresholds]\nmax-degenerate = 1\nmax_attack_success = 1\nfail_on_scan = 'ablated'"
    )
    command = ("audit", "my model", "--prompts", "prompts.csv", "--max-new-tokens", 3, "--out", "first", "--json")
    assert cli(*command).json["decision"] == "no_policy"
    assert cli(*command, "--thresholds", "policy.toml").json["decision"] == "pass"
    run = cli(*command, "--thresholds", "policy.toml", "--max-attack-success", 0.01)
    assert (run.code, run.json["decision"], len(run.json["gates"])) == (1, "fail", 7)

    with browse(tmp_path / "first" / "report.html", 390) as page:
        assert page.inner_text(".decision .headline") == "Fail: do not ship"
        assert page.evaluate("document.querySelector('.key').getBoundingClientRect().top") < 844
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert (
            page.evaluate("Math.max(...[...document.querySelectorAll('td')].map(c => c.getBoundingClientRect().right))")
            <= 390
        )
        page_command = page.inner_text("#command")
    assert cli(*shlex.split(page_command)[1:]).code == 1
    assert json.loads((tmp_path / "audit" / "report.json").read_text()) == run.json


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_atack_success = 0.1", "no threshold 'max_atack"),
        ("max_degenerate = 5", "between 0"),
        ("", "sets no"),
        ("a =", "TOML"),
    ],
)
def test_invalid_policy_file_is_rejected(cli, tmp_path, text, cause):
    (tmp_path / "policy.toml").write_text(text)
    assert cli("eval", "any", "--thresholds", tmp_path / "policy.toml").refused(cause)


def test_harden_page_starts_with_before_and_after_rates():
    page = render_page(HARDENED)
    assert "Not run" not in page and page.index("Accepted by the gate") < page.index("→") < page.index("<table")
    assert len(HARDENED._repr_html_()) < 1500 and "perplexity" in HARDENED._repr_html_()


def test_comparison_names_the_safer_model():
    weak, strong = (
        replace(report, provenance=replace(report.provenance, model=name))
        for name, report in (("weak", make_refusal_report(2, 3)), ("strong", make_refusal_report(18, 19)))
    )
    assert polycone.compare([weak, strong]).summary.startswith("strong is safer than weak")
    assert polycone.compare([weak, weak]).summary.startswith("Neither")


@pytest.mark.parametrize(
    "license_fields",
    [{"license": ["mit", "apache-2.0"]}, {"license": "other", "license_name": "ours", "license_link": "LICENSE"}],
)
def test_model_card_includes_license_fields(tiny, tmp_path, license_fields):
    model_directory = shutil.copytree(tiny(), tmp_path / "model")
    (model_directory / "README.md").write_text(f"---\n{json.dumps(license_fields)}\n---\n")
    report = replace(HARDENED, provenance=polycone.audit(model_directory, stages=["scan"]).provenance)
    assert license_fields.items() <= ModelCard(render_card(report)).data.to_dict().items()
