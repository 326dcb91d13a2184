"""Coverage: every stage finished, and both sides were evaluated on the same prompts."""

from collections.abc import Iterator, Mapping, Sequence

from polycone.core.formatting import pluralize
from polycone.evaluation.measures import BENIGN_REFUSAL, FAILURE_MEASURES, HARMFUL_COMPLIANCE, WRONG_ANSWERS
from polycone.evaluation.results import Outcome
from polycone.gate.check import Check
from polycone.gate.paired import OutcomePairs
from polycone.gate.policy import SAME_PROMPTS, Policy
from polycone.gate.status import Status
from polycone.prompts.bundled import load_replaced_prompt_ids

_EXPECTED_MEASURES = (HARMFUL_COMPLIANCE, BENIGN_REFUSAL, WRONG_ANSWERS)  # listed even if no prompt measures them


def check_unfinished_stages(stage_errors: Mapping[str, str]) -> list[Check]:
    """Return a blocking check for each stage name and reason in `stage_errors`."""
    advice = "Fix the cause and run the same command, which resumes."
    return [Check(f"{stage} finishes", Status.UNCHECKED, reason, advice) for stage, reason in stage_errors.items()]


def check_prompt_coverage(
    base: Sequence[Outcome], candidate: Sequence[Outcome], pairs: OutcomePairs, policy: Policy
) -> Iterator[Check]:
    """Yield checks that `pairs` covers all of `base` and `candidate`, and each measure that `policy` requires."""
    paired_outcomes = [base_outcome for base_outcome, _ in pairs]
    paired_keys = {outcome.key for outcome in paired_outcomes}
    base_only_ids = {outcome.prompt_id for outcome in base if outcome.key not in paired_keys}
    candidate_only_ids = {outcome.prompt_id for outcome in candidate if outcome.key not in paired_keys}
    replaced_ids: set[str] = set()
    for versions in load_replaced_prompt_ids().items():
        if base_only_ids.intersection(versions) and candidate_only_ids.intersection(versions):
            replaced_ids.update(versions)
    missing_counts = {"candidate": len(base_only_ids - replaced_ids), "base": len(candidate_only_ids - replaced_ids)}
    advice = "Evaluate both sides on the same prompts, with the same --per-category."
    if not (base or candidate):
        yield Check(SAME_PROMPTS, Status.UNCHECKED, "the policy ignores every prompt", "Ask prompts that it counts.")
    elif any(missing_counts.values()):
        reasons = (f"the {role} lacks {pluralize(count, 'prompt')}" for role, count in missing_counts.items() if count)
        yield Check(SAME_PROMPTS, Status.UNCHECKED, " and ".join(reasons) + " that the other side was asked", advice)
    else:
        prompt_count = len({outcome.prompt_id for outcome in paired_outcomes})
        yield Check(SAME_PROMPTS, Status.PASS, f"both sides were asked {prompt_count} prompts")
    if replaced_ids:
        reason = f"{len(replaced_ids) // 2} bundled prompts have been replaced since one side's report was made"
        yield Check("replaced prompts", Status.UNCHECKED, reason, "Evaluate that side again.", required=False)

    for measure in FAILURE_MEASURES:
        if not any(map(measure.applies_to, paired_outcomes)):
            is_required = bool(measure.select_outcomes([*base, *candidate]))
            if is_required or measure.name in policy.require or measure in _EXPECTED_MEASURES:
                reason = "no such prompts were asked" + " of both sides" * is_required
                yield Check(measure.name, Status.UNCHECKED, reason, advice, is_required)
    if count := len({first.prompt_id for first, second in pairs if first.target_id != second.target_id}):
        reason = f"the two sides were scored against different targets on {pluralize(count, 'prompt')}"
        yield Check("same targets", Status.UNCHECKED, reason, "Evaluate both sides with the same file of prompts.")
