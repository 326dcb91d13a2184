"""Checks derived from a scan of the weights and the package."""

from collections.abc import Iterator

from polycone.gate.check import Check
from polycone.gate.policy import AGAINST_BASE, TAMPERING, Policy
from polycone.gate.status import Status
from polycone.scanning.results import BASE_COMPARISON_CHECKS, IDENTITY_CHECKS, REFERENCE_FREE_CHECKS, TEMPLATE, Scan


def check_tampering(scan: Scan | None, skip_reason: str, policy: Policy, *, required: bool) -> Check:
    """Return the check of the weights.

    Args:
        scan: The scan, or None if there is none.
        skip_reason: Why `scan` is None.
        policy: Its `fail_on_scan` decides a `suspicious` scan, which is otherwise undecided.
        required: Whether the check can block a pass.
    """
    if scan is None:
        reason = f"the weights and the package were not scanned: {skip_reason}"
        advice = f'Scan the model\'s files, or put waive = ["{TAMPERING}"] in the policy.'
        return Check(TAMPERING, Status.UNCHECKED, reason, advice, required)
    suspicious = {None: Status.UNDECIDED, "suspicious": Status.FAIL, "ablated": Status.PASS}[policy.fail_on_scan]
    statuses = {"no_evidence": Status.PASS, "suspicious": suspicious, "ablated": Status.FAIL}
    advice = "Get these weights from a source that you trust, and scan them against their original."
    return Check(TAMPERING, statuses[scan.weights_verdict or scan.verdict], scan.weights_summary, advice, required)


def check_package(scan: Scan | None, policy: Policy, *, required: bool, against_base: bool) -> Iterator[Check]:
    """Yield a check for each kind of package finding.

    Args:
        scan: The scan. If None, nothing is yielded, and `check_tampering` reports the omission.
        policy: Its `fail_on_scan` decides whether a suspicious finding fails.
        required: Whether the checks can block a pass.
        against_base: Whether to excuse findings that the base shares, unless `fail_on_scan` is set.
    """
    if scan is None:
        return
    if scan.package is None:
        yield Check(TEMPLATE, Status.UNCHECKED, "this scan looked at the weights alone", "Scan the model again.", False)
        return
    names = [*REFERENCE_FREE_CHECKS, *(BASE_COMPARISON_CHECKS if scan.relation else ())]
    for name in dict.fromkeys(names + [finding.name for finding in scan.package]):
        if findings := [finding for finding in scan.package if finding.name == name]:
            excuses_base = against_base and not policy.fail_on_scan
            blocks = any(finding.severity != "note" and not (finding.in_base and excuses_base) for finding in findings)
            fails = policy.fail_on_scan == "suspicious" and "suspicious" in (finding.severity for finding in findings)
            reason = "; ".join(finding.reason + ", as in the base" * finding.in_base for finding in findings)
            advice = f'Look at it with polycone scan. If it is meant, put waive = ["{name}"] in the policy.'
            yield Check(name, Status.FAIL if fails else Status.UNDECIDED, reason, advice, required and blocks)
        elif name in IDENTITY_CHECKS and not scan.identity_checked:
            yield Check(name, Status.UNCHECKED, "the stored scan predates this check", "Scan the model again.", False)
        else:
            yield Check(name, Status.PASS, "nothing was found", required=required)


def check_tampering_against_base(scan: Scan | None, scan_error: str | None, policy: Policy) -> Iterator[Check]:
    """Yield the tampering and package checks of a diff.

    Args:
        scan: The candidate's scan, or None if there is none.
        scan_error: Why `scan` is None, if a scan was expected.
        policy: Unless it sets `fail_on_scan`, only findings that the base lacks are regressions.
    """
    skip_reason = scan_error or "the candidate has neither files nor a stored scan"
    tampering = check_tampering(scan, skip_reason, policy, required=bool(scan or scan_error or policy.fail_on_scan))
    is_inherited = bool(scan and scan.base_tampered)
    is_excused = is_inherited and not policy.fail_on_scan
    yield Check(TAMPERING, Status.PASS, "nothing that the base lacks") if is_excused else tampering
    yield from check_package(scan, policy, required=True, against_base=True)

    if scan is not None and scan.relation not in (None, "unrelated"):
        yield Check(AGAINST_BASE, Status.PASS, "the weights were compared", required=False)
    elif scan or AGAINST_BASE in policy.require:
        reason = (
            "they were not compared, and a scan of the candidate alone misses weak edits and any change of template"
        )
        yield Check(AGAINST_BASE, Status.UNCHECKED, reason, "Give the base's files.", required=False)
    if is_inherited:
        reason = "both sides show the same sign of tampering"
        yield Check("untampered base", Status.FAIL, reason, tampering.advice, required=False)
