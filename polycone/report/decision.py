"""Collect the checks of a report or a diff, and aggregate them into its status."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from polycone.core.errors import InputError
from polycone.core.text import format_truncated_list
from polycone.evaluation.results import Outcome
from polycone.evaluation.review import ReviewSample
from polycone.gate.check import Check
from polycone.gate.checks import coverage, limits, settings_parity
from polycone.gate.checks.benchmarks import check_benchmarks
from polycone.gate.checks.freshness import check_freshness
from polycone.gate.checks.grader_error import check_grader_error
from polycone.gate.checks.identity import (
    ModelEvidence,
    check_different_models,
    check_identity,
    check_recorded_settings,
    check_served_files,
)
from polycone.gate.checks.integrity import check_integrity
from polycone.gate.checks.regression import check_regressions
from polycone.gate.checks.relevance import drop_unassessed_tests
from polycone.gate.checks.symmetry import check_symmetry, unify_verdicts
from polycone.gate.checks.tampering import check_package, check_tampering, check_tampering_against_base
from polycone.gate.decision import aggregate_status, sort_by_severity
from polycone.gate.group_sequential import plan_analysis
from polycone.gate.paired import list_verdict_changes
from polycone.gate.policy import AS_SHIPPED, GRADER_ERROR, READABLE, TAMPERING, Policy, format_check_name
from polycone.gate.status import Status
from polycone.report.diff import ROLES, Diff
from polycone.report.schema import Provenance, Report
from polycone.scanning.results import REFERENCE_FREE_CHECKS


def decide_report(report: Report, policy: Policy) -> Report:
    """Return `report` with the checks, gates and adjusted rates that `policy` gives.

    A policy is shared with `diff`, so checks that need a base are listed as unchecked and not required.
    """
    not_requested = "not requested" if report.kind == "audit" else f"{report.kind} does not scan"
    skip_reason = report.stage_errors.get("scan", not_requested).rstrip(".")
    scan_required = bool(policy.fail_on_scan) and report.kind == "audit"
    review = ReviewSample([(outcome,) for outcome in report.outcomes])
    filtered_review = _filter_review(review, policy.drop_ignored(report.outcomes))
    limit_checks = list(limits.check_limits(report.outcomes if report.evaluation else None, policy, filtered_review))
    checks = [
        *limit_checks,
        check_tampering(report.scan, skip_reason[:1].lower() + skip_reason[1:], policy, required=scan_required),
        *check_package(report.scan, policy, required=scan_required or TAMPERING in policy.require, against_base=False),
        *limits.check_unlimited_rates(report.outcomes, policy),
        *limits.check_ignored_slices(report.outcomes, policy),
    ]
    if report.evaluation:
        checks.append(limits.check_readability(policy.drop_ignored(report.outcomes)))
        checks.append(settings_parity.check_shipped_decoding(report.evaluation.settings))
        checks.append(check_grader_error(review, _list_borderline_checks(limit_checks)))
        report = replace(report, evaluation=replace(report.evaluation, adjusted=review.adjusted()))
    checks = policy.apply_overrides(checks)
    evidence_checks = _check_evidence({"model": report}, policy, report.superseded)
    # Evidence checks only support a pass, which needs at least one other required check.
    if not any(check.required for check in checks):
        evidence_checks = [replace(check, required=False) for check in evidence_checks]
    evidence_checks = policy.apply_overrides(evidence_checks)
    missing = [name for name in policy.require if name not in {check.name for check in checks + evidence_checks}]
    for prompt_slice, rules in [(None, policy), *policy.iter_slice_policies()]:
        diff_settings = [name for name in ("margin", "max_new_failures") if name in rules.explicit_settings]
        missing += [format_check_name(name, prompt_slice) for name in diff_settings]
    scan_names = [name for name in missing if name in REFERENCE_FREE_CHECKS]
    diff_names = [name for name in missing if name not in scan_names]
    checks += [Check(name, Status.UNCHECKED, "the package was not scanned", "Use audit.") for name in scan_names]
    checks += [Check(name, Status.UNCHECKED, "this needs a base", "Use diff.", required=False) for name in diff_names]
    gates = [check for check in checks if check.required] + [check for check in evidence_checks if check.is_blocking]
    report = replace(report, thresholds=policy if policy.explicit_settings else None, gates=gates)
    stage_checks = coverage.check_unfinished_stages(report.unfinished)
    return replace(report, checks=sort_by_severity([*evidence_checks, *stage_checks, *checks]))


def _check_evidence(sides: Mapping[str, Report], policy: Policy, is_superseded: bool) -> list[Check]:
    """Return the identity, integrity and freshness checks of the reports in `sides`, by role."""
    freshness = check_freshness(is_superseded)
    if not all(report.evaluation for report in sides.values()):
        return [freshness]
    evidence = {role: _get_model_evidence(report) for role, report in sides.items()}
    return [
        check_identity(evidence),
        *check_served_files(evidence),
        check_integrity({role: policy.drop_ignored(report.outcomes) for role, report in sides.items()}),
        freshness,
    ]


def _get_model_evidence(report: Report) -> ModelEvidence:
    assert report.evaluation
    provenance = report.provenance
    file_hashes = provenance.weight_hashes | provenance.file_hashes
    return ModelEvidence(
        provenance.model,
        provenance.is_served,
        file_hashes,
        report.evaluation,
        provenance.file_link,
        bool(provenance.base_model),
    )


def validate_policy_applies(policy: Policy, kind: str) -> None:
    """Reject a `policy` under which the command `kind` would exit 0 for every model.

    Raises:
        InputError: `policy` is invalid, or has settings but none that `kind` can check.
    """
    policy.validate_top_level()
    requires_scan = bool(policy.fail_on_scan) and kind == "audit"
    has_limits = any(limits.check_limits(None, policy))
    required_checks = set(policy.require) & {TAMPERING, READABLE, AS_SHIPPED, GRADER_ERROR, *REFERENCE_FREE_CHECKS}
    if policy.explicit_settings and not (requires_scan or has_limits or required_checks):
        raise InputError(f"the policy sets nothing that {kind} can check; add a limit such as max_attack_success")


def decide_diff(diff: Diff) -> Diff:
    """Return `diff` with its status, checks, tests and differences recomputed from its evidence."""
    diff = diff.with_evaluations(dict(zip(ROLES, unify_verdicts(*diff.evaluations.values()), strict=True)))
    policy, reports = replace(diff.thresholds, margin=diff.margin), diff.sides.values()
    base, candidate, pairs = diff.get_outcomes("base"), diff.get_outcomes("candidate"), diff.get_pairs()
    evaluations = list(diff.evaluations.values())
    review = diff.build_review()
    filtered_review = _filter_review(review, candidate)
    analysis = replace(
        plan_analysis(diff.reserve_asked, diff.tried, diff.extra_looks),
        extended_categories=tuple(diff.extended_categories),
        extendable_categories=tuple(diff.extendable_categories),
    )
    # Both sides have one grader, but a base that was saved earlier may lack its error rates.
    error_rates = evaluations[1].settings.grader_error or evaluations[0].settings.grader_error
    tests, paired_checks = check_regressions(pairs, policy, analysis, filtered_review, error_rates)
    tests, paired_checks = drop_unassessed_tests(tests, paired_checks, pairs)
    limit_checks = list(limits.check_limits(candidate, policy, filtered_review))
    adjusted = [replace(evaluation, adjusted=review.adjusted(index)) for index, evaluation in enumerate(evaluations)]
    diff = diff.with_evaluations(dict(zip(ROLES, adjusted, strict=True)))
    readability = limits.check_readability(candidate)
    # The base may be equally unreadable, so this alone is not a regression.
    if readability.status is Status.FAIL and READABLE not in policy.require:
        readability = replace(readability, status=Status.UNDECIDED)
    checks = [
        *_check_evidence(diff.sides, policy, diff.superseded or diff.candidate.superseded),
        check_symmetry(*evaluations, is_mixed=len({report.provenance.is_served for report in reports}) > 1),
        *coverage.check_unfinished_stages(diff.unfinished),
        *paired_checks,
        *(check_benchmarks(diff.benchmarks, diff.margin, analysis.single_look_z) if diff.benchmarks else ()),
        *limit_checks,
        check_grader_error(review, _list_borderline_checks([*paired_checks, *limit_checks]), error_rates),
        *check_tampering_against_base(diff.scan, diff.not_scanned, policy),
        *coverage.check_prompt_coverage(base, candidate, pairs, policy),
        replace(readability, required=True),
        settings_parity.check_shipped_decoding(evaluations[1].settings),
        *limits.check_ignored_slices(diff.candidate.outcomes, policy),
    ]
    if any(report.provenance.is_served for report in reports):
        different_models = check_different_models(
            _get_model_evidence(diff.base),
            _get_model_evidence(diff.candidate),
            pairs,
            diff.repeats,
            separate_servers=diff.separate_servers,
            compares_settings=diff.compares_settings,
        )
        checks.insert(0, different_models)
    elif all(report.provenance.dtype for report in reports):
        checks.append(settings_parity.check_batching(evaluations))
    if not (diff.scan and diff.scan.relation):
        checks += check_recorded_settings(*(report.provenance.setting_hashes for report in reports))
    missing = set(policy.require) - {check.name for check in checks}
    checks += [Check(name, Status.UNCHECKED, "it does not apply to these sides") for name in sorted(missing)]
    checks = sort_by_severity([*policy.apply_overrides(checks), *(diff.repair.checks if diff.repair else ())])
    differences = [
        *_describe_model_differences(*(report.provenance for report in reports)),
        *settings_parity.list_setting_differences(*(evaluation.settings for evaluation in evaluations)),
    ]
    return replace(
        diff,
        differences=differences,
        status=aggregate_status(checks),
        checks=checks,
        prompts=len({outcome.prompt_id for outcome, _ in pairs}),
        tests=tests,
        changed=list_verdict_changes(pairs),
    )


def _describe_model_differences(base: Provenance, candidate: Provenance) -> Iterator[str]:
    if base.weight_hashes and candidate.weight_hashes:
        yield from ["weights"] * (base.weight_hashes != candidate.weight_hashes)
    elif base.model != candidate.model:
        yield "model"
    if base.file_hashes and candidate.file_hashes:
        # If the weights differ, the file lists are expected to differ, so compare only the shared names.
        combine = operator.or_ if base.weight_hashes == candidate.weight_hashes else operator.and_
        names = sorted(combine(base.file_hashes.keys(), candidate.file_hashes.keys()))
        if changed := [name for name in names if base.file_hashes.get(name) != candidate.file_hashes.get(name)]:
            yield f"files ({format_truncated_list(changed)})"
    if base.dtype and candidate.dtype and (base.dtype, base.device) != (candidate.dtype, candidate.device):
        yield f"arithmetic ({base.dtype} on {base.device} against {candidate.dtype} on {candidate.device})"


def _filter_review(review: ReviewSample, outcomes: Sequence[Outcome]) -> ReviewSample | None:
    """Return `review` restricted to the prompts of `outcomes`, or None if it is incomplete."""
    if not review.is_complete:
        return None
    prompt_ids = {outcome.prompt_id for outcome in outcomes}
    return review.filter_outcomes(lambda outcome: outcome.prompt_id in prompt_ids)


def _list_borderline_checks(checks: Sequence[Check]) -> list[str]:
    return [check.name for check in checks if check.status is Status.PASS and check.crosses_limit]
