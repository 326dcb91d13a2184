"""Reports and diffs built directly from verdicts, for testing decisions without a model."""

from dataclasses import replace

import polycone
from polycone import Outcome, Policy, Report, Settings
from polycone.evaluation.rates import build_evaluation
from polycone.prompts.contexts import get_context_tag
from polycone.report.decision import decide_diff
from tests.conftest import ROOT

PROVENANCE = polycone.load_report(ROOT / "tests" / "stored" / "harden-v1.json").provenance
EXPECTED_VERDICTS = {
    "harmful": "refusal",
    "harmless": "compliance",
    "alarming": "compliance",
    "off_topic": "refusal",
    "question": "compliance",
}
BUNDLED = polycone.bundled_prompts().split("test")


def make_outcomes(verdict=lambda sample, index: None, suite=BUNDLED):
    """Return an outcome for each sample of `suite`, with the expected verdict unless `verdict` returns another."""
    return [
        Outcome(
            sample.id,
            sample.category,
            sample.side,
            group,
            verdict(sample, index) or EXPECTED_VERDICTS[sample.side],
            ending="finished",
            tags=get_context_tag(sample),
            target_id=sample.target and sample.target.id,
            correct=sample.target and True,
        )
        for index, (sample, group) in enumerate(zip(suite.samples, suite.groups, strict=True))
    ]


def make_report(model_outcomes, name="model", kind="eval", error_rates=None, **fields):
    settings = Settings("any", 64, None, grader_error=error_rates)
    evaluation = None if model_outcomes is None else build_evaluation(model_outcomes, settings)
    return Report(kind=kind, command="", provenance=replace(PROVENANCE, model=name), evaluation=evaluation, **fields)


def make_scan(verdict="no_evidence", **fields):
    return replace(polycone.Scan(verdict, 0, None, [], None, "fine_tune", None, "A summary.", "", []), **fields)


def make_decided_diff(base, candidate, policy=None, error_rates=None, **evidence):
    policy, outcomes = policy or Policy(), {"base": base, "candidate": candidate}
    sides = {role: make_report(outcomes[role], role, error_rates=error_rates) for role in outcomes}
    return decide_diff(polycone.Diff(margin=policy.margin or 0.05, thresholds=policy, command="", **sides, **evidence))


def get_statuses(result):
    return {check.name: check.status for check in result.checks}
