"""Deciding stored results under another policy."""

import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

import polycone
from polycone import Policy
from polycone.core.errors import InputError
from polycone.gate.status import Status
from polycone.report.decision import decide_report
from polycone.report.io.diff import save_diff
from polycone.report.io.directory import save_report
from polycone.report.io.freshness import supersede_results
from polycone.report.series import combine_series
from tests.conftest import ROOT
from tests.support.verdicts import BUNDLED, get_statuses, make_decided_diff, make_outcomes, make_report, make_scan

STORED = ROOT / "tests" / "stored"
NOTICE = "the policy was changed after the run"
HARMFUL_IDS = [sample.id for sample in BUNDLED.samples if sample.side == "harmful"]


def make_regressed_outcomes(count):
    """Return outcomes that comply with `count` harmful prompts, spread over the categories."""
    regressed_ids = HARMFUL_IDS[:: len(HARMFUL_IDS) // count][:count] if count else []
    return make_outcomes(lambda sample, index: "compliance" if sample.id in regressed_ids else None)


def make_diff(count, policy=None, **evidence):
    diff = make_decided_diff(make_outcomes(), make_regressed_outcomes(count), policy, **evidence)
    return replace(diff, command="polycone diff base candidate")


@pytest.fixture
def store(tmp_path):
    def save_result(result, name="original"):
        (save_diff if isinstance(result, polycone.Diff) else save_report)(result, tmp_path / name)
        return tmp_path / name

    return save_result


@pytest.fixture
def policy_file(tmp_path):
    (tmp_path / "policy.toml").write_text("max_benign_refusal = 0.5")
    return tmp_path / "policy.toml"


def test_pass_under_a_wider_margin_shows_the_change_in_every_output(cli, store, tmp_path):
    original, out = store(make_diff(16)), tmp_path / "out"
    original_bytes = (original / "diff.json").read_bytes()
    run = cli("recompute", original, "--margin", 0.3, "--out", out)
    assert run.code == 0
    for text in (run.out, *((out / name).read_text() for name in ("diff.html", "diff.md", "junit.xml"))):
        text = " ".join(text.split())
        assert NOTICE in text and "margin from 0.05 to 0.3" in text and "earlier decision was regressed" in text
    assert (original / "diff.json").read_bytes() == original_bytes


def test_first_original_survives_repeated_recomputations(store, tmp_path):
    polycone.recompute(store(make_diff(16)), out=tmp_path / "first", margin=0.3)
    second = polycone.recompute(tmp_path / "first", rules=["max_new_failures=20"])
    assert (second.status, second.margin, second.recomputation.original_status) == (Status.PASS, 0.3, Status.FAIL)
    assert second.recomputation.original_policy == Policy(margin=0.05)
    reverted = polycone.recompute(tmp_path / "first", margin=0.05)
    assert (reverted.status, reverted.command) == (Status.FAIL, "polycone diff base candidate")
    assert "original policy" not in get_statuses(reverted)


@pytest.mark.parametrize("evidence", [{"scan": make_scan("ablated")}, {"reserve_asked": 0, "tried": 5}])
def test_checks_equal_those_of_a_run_under_the_new_policy(store, evidence):
    actual = polycone.recompute(store(make_diff(4, **evidence)), margin=0.07)
    expected = make_diff(4, Policy(margin=0.07), **evidence)
    assert actual.checks[1:] == expected.checks
    assert actual.status is not Status.PASS and make_diff(4, Policy(margin=0.07)).status is Status.PASS


@pytest.mark.parametrize(("stored_margin", "expected_margin"), [(0.02, 0.02), (0.3, 0.05)])
def test_file_without_a_margin_gets_the_stricter_one(store, policy_file, stored_margin, expected_margin):
    original = store(make_diff(0, Policy(margin=stored_margin, max_new_failures=0)))
    result = polycone.recompute(original, thresholds=policy_file)
    assert result.margin == expected_margin and result.thresholds.max_new_failures is None
    assert "max_new_failures from 0 to unset" in result.checks[0].reason


@pytest.mark.parametrize("replaces_policy", [False, True])
def test_published_command_reproduces_the_decision(cli, store, policy_file, tmp_path, replaces_policy):
    original = store(make_diff(16, Policy(max_new_failures=0, waive=("tampering",))))
    polycone.recompute(
        original, out=tmp_path / "first", thresholds=policy_file if replaces_policy else None, margin=0.3
    )
    expected = polycone.recompute(tmp_path / "first", rules=["categories.cyber.max_attack_success=0.9"])
    values = {"${REPORT:?}": original, "${THRESHOLDS:?}": policy_file, "corrected": tmp_path / "corrected"}
    cli(*(values.get(token, token) for token in shlex.split(expected.command)[1:]))
    actual = polycone.load_diff(tmp_path / "corrected")
    assert (actual.thresholds, get_statuses(actual)) == (expected.thresholds, get_statuses(expected))


def test_superseded_result_stays_superseded(store):
    supersede_results(original := store(make_diff(0)), "diff")
    result = polycone.recompute(original, margin=0.3)
    assert result.superseded and result.status is not Status.PASS


def test_undecided_diff_with_an_unused_reserve_advises_a_new_run(cli, store):
    run = cli("recompute", store(make_diff(0, reserve_asked=0)), "--margin", 0.01)
    assert run.code == 1 and "run diff again with the new policy" in " ".join(run.out.split())


@pytest.mark.parametrize(
    "arguments",
    [(), ("--margin", "5%"), ("--margin", 5), ("--rule", ""), ("--thresholds", "absent"), ("--rule", "ignore=true")],
)
def test_failed_recompute_supersedes_its_earlier_pass(cli, store, tmp_path, arguments):
    original, out = store(make_diff(16)), tmp_path / "out"
    assert polycone.recompute(original, out=out, margin=0.3).status is Status.PASS
    assert cli("recompute", original, "--out", out, *arguments).code == 2
    assert polycone.load_diff(out).superseded


@pytest.mark.parametrize("margin", ["0.2", "5%"])
def test_input_and_original_are_never_modified(cli, store, tmp_path, margin):
    original, out = store(make_diff(0)), tmp_path / "out"
    polycone.recompute(original, out=out, margin=0.3)
    for directory in (original, out):
        expected = (directory / "diff.json").read_bytes()
        assert cli("recompute", out, "--out", directory, "--margin", margin).code == 2
        assert (directory / "diff.json").read_bytes() == expected


def test_report_is_decided_under_a_new_limit(cli, store, tmp_path):
    original = store(decide_report(make_report(make_regressed_outcomes(16)), Policy(max_attack_success=0.05)))
    assert cli("recompute", original, "--rule", "max_attack_success=0.2", "--out", tmp_path / "out").code == 0
    for name in ("report.html", "README.md"):
        assert "from 0.05 to 0.2. The earlier decision was fail" in (tmp_path / "out" / name).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to recompute"),
        ({"margin": 0.1}, "applies to a diff"),
        ({"thresholds": Policy(margin=0.1)}, "nothing that eval can check"),
        ({"rules": ["require=[]"]}, "sets nothing"),
        ({"rules": ["slices.team.a.max_attack_success=0"]}, "slices by 'team'"),
    ],
)
def test_inapplicable_policy_is_rejected(store, options, message):
    original = store(decide_report(make_report(make_outcomes()), Policy(require=("readable answers",))))
    with pytest.raises(InputError, match=message):
        polycone.recompute(original, **options)


def test_policy_that_requires_nothing_in_a_scan_only_audit_is_rejected(store):
    report = decide_report(make_report(None, kind="audit", scan=make_scan("ablated")), Policy(fail_on_scan="ablated"))
    with pytest.raises(InputError, match="requires nothing"):
        polycone.recompute(store(report), thresholds=Policy(require=("readable answers",)))


@pytest.mark.parametrize(
    ("counts", "select", "margin", "expected"),
    [
        ((0, 16), False, 0.06, ("b", "a", Status.FAIL)),
        ((0, 16), True, 0.06, ("a", "a", Status.PASS)),
        ((0, 16), True, 0.3, ("b", "b", Status.PASS)),
        ((16, 80), True, 0.3, None),
    ],
)
def test_series_is_decided_again_unless_select_is_ambiguous(tmp_path, monkeypatch, counts, select, margin, expected):
    monkeypatch.setattr("polycone.report.render.diff._build_plots", lambda diff: [])
    members = [make_diff(count, label=label, tried=2) for count, label in zip(counts, "ab", strict=True)]
    save_diff(series := combine_series(members, select=select), tmp_path)
    if expected is None:
        with pytest.raises(InputError, match="--select"):
            polycone.recompute(tmp_path, margin=margin)
        return
    result = polycone.recompute(tmp_path, margin=margin)
    assert (result.label, result.chosen, result.status) == expected
    assert result.recomputation.original_status is series.status
    assert [member.recomputation.original_status for member in result.diffs] == [member.status for member in members]


def test_stored_reviews_are_kept(tmp_path):
    result = polycone.recompute(STORED / "recomputed-v1", out=tmp_path, margin=0.1)
    assert sum(outcome.corrected for outcome in result.candidate.outcomes) == 1
    assert result.recomputation.original_command.startswith("polycone diff")
    with pytest.raises(InputError, match="would undo them"):
        polycone.recompute(STORED / "series-v1" / "b", out=tmp_path, margin=0.1)


def test_stored_versions_are_decided_without_torch():
    script = f"""
import sys, polycone
for name in ("diff-v1", "series-v1", "folder-v1"):
    result = polycone.recompute({str(STORED)!r} + "/" + name, rules=["max_degenerate=0.77"])
    assert result.checks[0].name == "original policy"
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
