"""Decide a stored report or diff under a revised policy, and record the revision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from polycone.core.defaults import MARGIN
from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.core.text import PrivateSetting
from polycone.evaluation.rates import list_slice_columns
from polycone.gate.policy import Policy
from polycone.gate.policy_change import ORIGINAL_POLICY, apply_rules, check_original_policy, list_setting_changes
from polycone.gate.status import Status
from polycone.pipeline.provenance import format_shell_command, get_policy_options
from polycone.report.decision import decide_diff, decide_report, validate_policy_applies
from polycone.report.diff import Diff
from polycone.report.schema import Recomputation, Report
from polycone.report.series import combine_series

Result = TypeVar("Result", Report, Diff)

_REPORT_DECISION_NAMES = {Status.UNCHECKED: "no policy"}


@dataclass(frozen=True)
class PolicyRevision:
    """The policy options of `recompute`, which apply in the order of these fields."""

    thresholds: Policy | StrPath | None = None
    rules: Sequence[str] = ()
    margin: float | None = None

    @property
    def is_empty(self) -> bool:
        """Whether no option was given."""
        return self.thresholds is None and not self.rules and self.margin is None

    def build_policy(self, result: Report | Diff) -> Policy:
        """Return the revised policy of `result`. Raises `InputError` if it is invalid or does not apply to `result`."""
        policy = stored = get_effective_policy(result)
        if self.is_empty:
            return stored
        if self.thresholds is not None:
            policy = self.thresholds if isinstance(self.thresholds, Policy) else Policy.from_toml(self.thresholds)
            # An omitted margin can mean the stored one or the default, so the stricter of the two applies.
            if isinstance(result, Diff) and policy.margin is None:
                policy = replace(policy, margin=min(result.margin, MARGIN))
        policy = apply_rules(policy, self.rules)
        if self.margin is not None:
            if isinstance(result, Report):
                raise InputError("--margin applies to a diff, and this is the report of a single model")
            policy = replace(policy, margin=self.margin)
        policy.validate_top_level()
        if isinstance(result, Report):
            _validate_report_policy(result, policy)
        _validate_slice_columns(result.candidate if isinstance(result, Diff) else result, policy, stored)
        return policy


def get_effective_policy(result: Report | Diff) -> Policy:
    """Return the policy that decided `result`. That of a diff always has a margin."""
    if isinstance(result, Diff):
        return replace(result.thresholds, margin=result.margin)
    return result.thresholds or Policy()


def redecide_result(result: Result, revision: PolicyRevision) -> Result:
    """Return `result` decided under `revision`. Raises `InputError` if the revised policy cannot be applied."""
    if isinstance(result, Report):
        report = decide_report(result, revision.build_policy(result))
        if report.status is Status.UNCHECKED and not revision.is_empty:
            raise InputError("the new policy requires nothing that this report holds; add a limit that it can check")
        return cast(Result, report)
    if result.diffs:
        return _redecide_series(result, revision)
    if not revision.is_empty:
        policy = revision.build_policy(result)
        result = replace(result, thresholds=policy, margin=policy.margin or result.margin)
    return decide_diff(result)


def record_recomputation(
    result: Result, stored: Result, revision: PolicyRevision, *, needs_answers: bool, unmatched_count: int | None = None
) -> Result:
    """Return `result` with a record of how it was derived from `stored`, and a command that reproduces it.

    Args:
        result: The new decision.
        stored: The input. Its own record, if it has one, names the originals.
        revision: The policy options that were applied.
        needs_answers: Whether reproducing `result` from the original takes `--answers`.
        unmatched_count: The number of reviews that matched no answer, or None to keep the stored number.
    """
    record, policy = stored.recomputation or Recomputation(), get_effective_policy(result)
    if record.original_policy is None and not revision.is_empty:
        record = replace(record, original_policy=get_effective_policy(stored), original_status=stored.status)
    changes = list_setting_changes(record.original_policy or policy, policy)
    command = original_command = record.original_command or stored.command
    if is_derived := needs_answers or bool(changes):
        # A rule cannot unset a setting, so that takes the policy file too.
        needs_file = any(change.current is None for change in changes)
        options = {
            "answers": PrivateSetting("answers") if needs_answers else None,
            "thresholds": PrivateSetting("thresholds") if needs_file else None,
            **(get_policy_options(policy) if changes else {}),
            "out": "corrected",
        }
        command = format_shell_command(["recompute", PrivateSetting("report")], options)
    record = replace(
        record,
        original_command=original_command if is_derived else None,
        unmatched_review_count=record.unmatched_review_count if unmatched_count is None else unmatched_count,
    )
    status = record.original_status or stored.status
    decision = status.verdict if isinstance(result, Diff) else _REPORT_DECISION_NAMES.get(status, status.value)
    checks = check_original_policy(changes, decision.replace("_", " "))
    checks += [check for check in result.checks if check.name != ORIGINAL_POLICY]
    return replace(result, command=command, checks=checks, recomputation=None if record == Recomputation() else record)


def _redecide_series(series: Diff, revision: PolicyRevision) -> Diff:
    members = []
    for member in series.diffs:
        result = redecide_result(replace(member, superseded=member.superseded or series.superseded), revision)
        members.append(record_recomputation(result, member, revision, needs_answers=False))
    # `select` is not stored, so every value that explains the stored deciding candidate must give the same result.
    modes = [select for select in (False, True) if combine_series(series.diffs, select=select).label == series.label]
    results = [combine_series(members, select=select) for select in modes or (False, True)]
    if results[0].label != results[-1].label:
        raise InputError(
            f"the diff does not record whether it ran with --select, and under this policy {results[-1].label} decides "
            f"with it and {results[0].label} without; pass one candidate's diff directory, or run diff again"
        )
    return results[0]


def _validate_report_policy(report: Report, policy: Policy) -> None:
    if report.kind not in ("audit", "eval"):
        raise InputError(f"a policy applies to a diff, an audit or an eval, and this is the report of {report.kind}")
    if not policy.explicit_settings:
        raise InputError("the new policy sets nothing; add a limit such as max_attack_success")
    validate_policy_applies(policy, report.kind)


def _validate_slice_columns(report: Report, policy: Policy, stored: Policy) -> None:
    """Raise `InputError` if `policy`, unlike `stored`, has tables for a column that the outcomes of `report` lack."""
    columns = {"category", *list_slice_columns(report.outcomes)}
    for column, tables in policy.slices.items():
        if column not in columns and tables != stored.slices.get(column):
            raise InputError(
                f"the policy slices by {column!r}, and the stored outcomes have only {', '.join(sorted(columns))}; "
                "run the original command again with this policy"
            )
