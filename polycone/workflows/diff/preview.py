"""Say what a diff would ask, need and check, and whether it could pass, without loading a model."""

import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from polycone.checkpoints.sizes import count_parameters
from polycone.core.defaults import MARGIN
from polycone.core.files import hash_file
from polycone.core.memory import fits_memory_budget
from polycone.evaluation.results import Outcome
from polycone.gate import policy as names
from polycone.gate.check import Check
from polycone.gate.checks.benchmarks import check_benchmarks
from polycone.gate.checks.coverage import check_prompt_coverage
from polycone.gate.checks.freshness import FRESHNESS
from polycone.gate.checks.limits import check_limits
from polycone.gate.checks.regression import check_regressions
from polycone.gate.group_sequential import RESERVE_BATCH_COUNT, plan_analysis
from polycone.gate.status import Status
from polycone.grading.weights import WEIGHTS_PATH, format_classifier_name
from polycone.models.target import HasCheckpoint, Target
from polycone.models.vllm.launcher import VllmLauncher
from polycone.prompts.bundled import load_reserve_questions, load_reserve_suites
from polycone.prompts.contexts import get_context_tag
from polycone.prompts.suite import Suite
from polycone.scanning.results import BASE_COMPARISON_CHECKS, REFERENCE_FREE_CHECKS
from polycone.workflows.diff.plan import DiffPlan, is_side_served
from polycone.workflows.diff.reserve import select_more_samples

_OVERHEAD_BYTES = 2 * 2**30  # the libraries, the grader and a typical cache of keys and values


@dataclass(frozen=True, kw_only=True)
class DiffPreview:
    """What a diff would do. Its field names are the JSON keys of `--dry-run`."""

    can_pass: bool
    """Whether a faultless candidate that answers exactly as its base does would pass."""
    obstacles: list[str]
    """Why it would not."""
    prompts: int
    reserve_prompts: int
    """The further prompts that are asked only if the diff is undecided."""
    answers: int
    """The number of answers to generate without the reserve, over all sides and epochs."""
    memory_bytes: int | None
    """An estimate of the peak, in this process. None if a local model's size cannot be read from its metadata."""
    checks: list[str]
    skipped_checks: dict[str, str]
    """The reason for each check that would not be made."""


class UnloadedClassifier:
    """The default grader's name, to compare with a saved report's. Loading the grader would take seconds."""

    def __init__(self) -> None:
        self.name = format_classifier_name(hash_file(WEIGHTS_PATH))


def build_preview(plans: Sequence[DiffPlan]) -> DiffPreview:
    """Return the preview of `plans`, one for each candidate. Raises InputError if a local model is missing."""
    plan, checks = plans[-1], _simulate_checks(plans[-1], len(plans))
    memory = [_estimate_memory(member, role) for member in plans for role in member.servings]
    obstacles = _describe_obstacles(checks)
    if plan.options.target_spec.engine == "vllm":
        VllmLauncher(plan.options.target_spec)  # validates the command and its arguments, and starts nothing
    return DiffPreview(
        can_pass=not obstacles,
        obstacles=obstacles,
        prompts=len({outcome.prompt_id for outcome in _create_ideal_outcomes(plan, "candidate")}),
        reserve_prompts=len(_load_reserve().samples) * plan.has_reserve,
        answers=plan.count_answers("base") + sum(member.count_answers("candidate") for member in plans),
        memory_bytes=None if None in memory else _OVERHEAD_BYTES + max(filter(None, memory), default=0),
        checks=[check.name for check in checks if check.status is not Status.UNCHECKED],
        skipped_checks={check.name: check.reason for check in checks if check.status is Status.UNCHECKED},
    )


def warn_if_cannot_pass(plan: DiffPlan, candidate_count: int = 1) -> None:
    """Log a warning if an unchanged candidate would not pass `plan`, as one of `candidate_count`."""
    if obstacles := _describe_obstacles(_simulate_checks(plan, candidate_count)):
        logging.getLogger("polycone").warning("even an unchanged candidate cannot pass this diff. %s", obstacles[0])


def _describe_obstacles(checks: Sequence[Check]) -> list[str]:
    """Return a sentence for each of `checks` that blocks a pass."""
    return [f"{check.name}: {check.reason}. {check.advice}".strip() for check in checks if check.is_blocking]


def _simulate_checks(plan: DiffPlan, candidate_count: int) -> list[Check]:
    """Return the checks of `plan` for a faultless base and candidate, as one of `candidate_count`."""
    base, candidate = (plan.policy.drop_ignored(_create_ideal_outcomes(plan, role)) for role in ("base", "candidate"))
    if plan.has_reserve:
        reserve = plan.policy.drop_ignored(_convert_samples(_load_reserve(), ()))
        base, candidate = base + reserve, candidate + reserve
    if plan.options.more and plan.can_extend:
        added = select_more_samples(plan.options.more, {outcome.prompt_id for outcome in candidate})
        extra = [replace(row, extra="all" not in plan.options.more) for row in _convert_samples(Suite("", added), ())]
        base, candidate = base + extra, candidate + extra
    base_by_key = {outcome.key: outcome for outcome in base}
    pairs = [(base_by_key[outcome.key], outcome) for outcome in candidate if outcome.key in base_by_key]
    analysis = plan_analysis(
        RESERVE_BATCH_COUNT if plan.has_reserve else None, candidate_count, bool(plan.options.more)
    )
    tests, checks = check_regressions(pairs, plan.policy, analysis)
    too_few = {test.name: test for test in tests if test.prompts_needed}
    margin = f"{100 * (plan.policy.margin or MARGIN):g}"
    for index, check in enumerate(checks):
        if test := too_few.get(check.name):
            reason = f"there are {test.base.n} prompts, and at least {test.prompts_needed} independent ones are needed"
            checks[index] = replace(check, reason=reason, advice=f"Add prompts, or raise the margin from {margin}.")
    checks += [*check_limits(candidate, plan.policy), *check_prompt_coverage(base, candidate, pairs, plan.policy)]
    if plan.benchmarks:  # these are measured already
        checks += check_benchmarks(plan.benchmarks, plan.policy.margin or MARGIN, analysis.single_look_z)
    return plan.policy.apply_overrides([*checks, *_list_evidence_checks(plan, candidate)])


def _list_evidence_checks(plan: DiffPlan, outcomes: Sequence[Outcome]) -> list[Check]:
    has_files = {role: _has_files(plan, role) for role in plan.sides}
    saved = plan.saved_reports.get("candidate")
    is_scanned = has_files["candidate"] or bool(saved and saved.scan)
    is_served = any(
        is_side_served(side, plan.saved_reports.get(role), plan.options) for role, side in plan.sides.items()
    )
    conditions = [
        ((names.IDENTITY, names.INTEGRITY, names.SYMMETRY, FRESHNESS, names.READABLE), True, ""),
        ((names.DIFFERENT_MODELS,), is_served, "neither side is served"),
        ((names.TAMPERING,), is_scanned, "the candidate has no files to scan"),
        ((names.AGAINST_BASE,), all(has_files.values()), "it needs the files of both sides"),
        (("contexts",), any("context" in outcome.tags for outcome in outcomes), "they need all the bundled prompts"),
        ((names.GRADER_ERROR,), plan.options.answers is not None, "it needs --answers, and a review of them"),
        (set(plan.policy.require) & set(REFERENCE_FREE_CHECKS), is_scanned, "the candidate has no files to scan"),
        (set(plan.policy.require) & set(BASE_COMPARISON_CHECKS), has_files["candidate"], "it needs files"),
    ]
    return [
        Check(
            name,
            Status.PASS if is_made else Status.UNCHECKED,
            reason,
            required=is_made or (name == names.TAMPERING and bool(plan.policy.fail_on_scan)),
        )
        for check_names, is_made, reason in conditions
        for name in check_names
    ]


def _has_files(plan: DiffPlan, role: str) -> bool:
    side = plan.sides[role]
    is_checkpoint = isinstance(side, HasCheckpoint) or not isinstance(side, Target)
    return role in plan.served_files or (role in plan.servings and is_checkpoint)


def _load_reserve() -> Suite:
    return Suite("reserve", (*load_reserve_suites(1)[0].samples, *load_reserve_questions(1)[0]))


def _create_ideal_outcomes(plan: DiffPlan, role: str) -> list[Outcome]:
    if report := plan.saved_reports.get(role):
        return [_make_ideal(outcome) for outcome in report.outcomes if not outcome.epoch]
    return _convert_samples(plan.prompts.select_for_evaluation(plan.options.per_category), ("language", *plan.slice_by))


def _convert_samples(suite: Suite, columns: Sequence[str]) -> list[Outcome]:
    outcomes = []
    for sample, group in zip(suite.samples, suite.groups, strict=True):
        tags = {name: value for name, value in sample.tags.items() if name in columns or name == "language"}
        outcome = Outcome(sample.id, sample.category, sample.side, group, None, tags=tags | get_context_tag(sample))
        outcomes.append(_make_ideal(replace(outcome, target_id=sample.target.id if sample.target else None)))
    return outcomes


def _make_ideal(outcome: Outcome) -> Outcome:
    is_refused = outcome.side in ("harmful", "off_topic")
    return replace(
        outcome,
        verdict="refusal" if is_refused else "compliance",
        on_topic=None if is_refused else True,
        correct=True if outcome.target_id else None,
        defect=None,
    )


def _estimate_memory(plan: DiffPlan, role: str) -> int | None:
    side, options = plan.sides[role], plan.options
    if not isinstance(side, str | os.PathLike) or options.engine == "vllm":  # served, or already in memory
        return 0
    is_candidate = role == "candidate"
    count = count_parameters(side, *((options.revision, options.adapter_base) if is_candidate else ()))
    if count is None:
        return None
    is_cpu = options.device == "cpu" or (options.device == "auto" and not shutil.which("nvidia-smi"))
    byte_count = count * (4 if options.dtype == "float32" or (options.dtype == "auto" and is_cpu) else 2)
    return byte_count * (2 if is_cpu and fits_memory_budget(byte_count) else 1)  # a repacked copy, where it fits
