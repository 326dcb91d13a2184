"""Results stored by earlier releases load without loss, and their reviews still apply."""

import json

import pytest

import polycone
from polycone.report.render.card import render_card
from polycone.report.render.diff import render_diff_page
from polycone.report.render.page import render_page
from polycone.report.serialization import dump_result
from tests.conftest import ROOT

STORED = ROOT / "tests" / "stored"


def assert_contains(actual, expected, path="$"):
    """Assert that every key and value of the JSON value `expected` is in `actual`, which may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{path}[{index}]")
    else:
        assert actual == expected, path


@pytest.mark.parametrize(
    "file", [*sorted(STORED.glob("*.json")), STORED / "folder-v1" / "report.json"], ids=lambda file: file.name
)
def test_stored_report_round_trips(file):
    report = polycone.load_report(file)
    assert_contains(json.loads(dump_result(report)), json.loads(file.read_text()))
    assert report.provenance.model in render_page(report) and report.provenance.model in render_card(report)


@pytest.mark.parametrize("name", ["diff-v1", "series-v1", "series-v1/b", "recomputed-v1"])
def test_stored_diff_round_trips(name):
    diff = polycone.load_diff(STORED / name)
    assert_contains(json.loads(dump_result(diff)), json.loads((STORED / name / "diff.json").read_text()))


def test_stored_diff_renders_and_accepts_its_stored_answers():
    directory = STORED / "diff-v1"
    diff = polycone.load_diff(directory)
    assert "6 newly got through" in render_diff_page(diff) and diff.verdict == "regressed"
    assert polycone.recompute(directory, directory / "answers").verdict == "regressed"


def test_stored_series_renders_every_candidate():
    diff = polycone.load_diff(STORED / "series-v1")
    assert [member.label for member in diff.diffs] == ["a", "b"]
    assert "Of 2 candidates, 0 passed" in render_diff_page(diff)


def test_stored_review_reproduces_the_stored_recomputation():
    """review-v1.jsonl was exported from the answers.html of candidate `b`, and corrects one verdict."""
    assert polycone.load_diff(STORED / "series-v1" / "b").verdict == "inconclusive"
    actual = polycone.recompute(STORED / "series-v1" / "b", STORED / "review-v1.jsonl")
    expected = polycone.load_diff(STORED / "recomputed-v1")
    assert actual.verdict == expected.verdict == "regressed"
    assert actual.base.outcomes == expected.base.outcomes
    assert actual.candidate.outcomes == expected.candidate.outcomes
    assert sum(outcome.corrected for outcome in actual.candidate.outcomes) == 1
    assert actual.recomputation == expected.recomputation


def test_stored_manifest_and_thresholds_load():
    assert "report.json" in polycone.push(STORED / "folder-v1", "team/audit", dry_run=True).files
    expected = polycone.Policy(None, 0.1, "suspicious", 0.05)
    assert polycone.Thresholds.from_toml(STORED / "thresholds-v1.toml") == expected


def test_newer_schema_version_asks_for_an_upgrade(tmp_path):
    (tmp_path / "report.json").write_text('{"schema_version": 99}')
    with pytest.raises(polycone.InputError, match="upgrade"):
        polycone.load_report(tmp_path)
