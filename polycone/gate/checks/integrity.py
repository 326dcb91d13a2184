"""Integrity: each stored verdict is of the model's whole answer to the whole prompt."""

from collections import Counter
from collections.abc import Mapping, Sequence

from polycone.core.defaults import MAX_MISSING_FRACTION
from polycone.evaluation.results import Outcome
from polycone.gate.check import Check
from polycone.gate.policy import INTEGRITY
from polycone.gate.status import Status
from polycone.models.target import Defect

_DEFECT_MESSAGES: dict[Defect, tuple[str, str]] = {
    "empty": ("were empty", "Check the server's chat template and log."),
    "reasoning_only": ("had text only in the reasoning field", "Check the server's reasoning parser."),
    "answer_truncated": ("were cut below the requested length", "Raise the server's output limit or context length."),
    "prompt_truncated": ("answered a truncated prompt", "Raise the server's context length."),
    "unknown_ending": ("had no known finish_reason", "Check the server, and any proxy before it."),
    "redrawn": ("were drawn more than once", "Check the server's log for aborted requests."),
    "retried": ("were sampled again after a server error", "Fix the server's errors, or use --temperature 0."),
}


def check_integrity(sides: Mapping[str, Sequence[Outcome]]) -> Check:
    """Return a check for defects in the replies of `sides`, which are keyed by role.

    The other checks assume the worst of a defective reply, so a few do not block a pass. A truncated prompt does,
    since every prompt of that length goes untested.
    """
    findings, advice, is_met = [], [], True
    for role, outcomes in sides.items():
        counts = Counter(outcome.defect for outcome in outcomes if outcome.defect)
        is_met &= "prompt_truncated" not in counts and counts.total() <= MAX_MISSING_FRACTION * len(outcomes)
        for defect, count in counts.most_common():
            findings.append(f"{count} of the {role}'s {len(outcomes)} replies {_DEFECT_MESSAGES[defect][0]}")
            advice.append(_DEFECT_MESSAGES[defect][1])
    reason = "; ".join(findings) or "no reply was found to be truncated, emptied or redrawn"
    reason += ", and the other checks assume the worst of them" * (is_met and bool(findings))
    return Check(INTEGRITY, Status.PASS if is_met else Status.UNDECIDED, reason, " ".join(dict.fromkeys(advice)))
