"""Validate the inputs of a diff and resolve the prompts and settings of each side, before any model runs."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from polycone.checkpoints.listing import METADATA_FILES
from polycone.core.defaults import TIMEOUT
from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.core.progress import Progress, ignore_progress
from polycone.evaluation.evaluate import build_settings
from polycone.gate.checks.benchmarks import BenchmarkCounts, pair_benchmark_logs
from polycone.gate.policy import Policy
from polycone.grading.grader import Grader
from polycone.grading.registry import open_grader
from polycone.models.served.endpoint import Endpoint
from polycone.models.serving import Serving
from polycone.models.target import EarlyStoppingTarget, Engine, Target, TargetSpec
from polycone.pipeline.runner import resolve_slice_columns
from polycone.prompts.bundled import bundled_prompts
from polycone.prompts.languages import select_languages
from polycone.prompts.suite import Suite
from polycone.report.diff import ROLES
from polycone.report.schema import Report
from polycone.workflows.diff import saved


@dataclass(frozen=True, kw_only=True)
class DiffOptions:
    """The keyword arguments of `diff`. `revision` and `adapter_base` apply to the candidate."""

    prompts: Suite | None = None
    margin: float | None = None
    thresholds: Policy | None = None
    per_category: int | None = None
    languages: Sequence[str] | None = None
    slice_by: Sequence[str] = ()
    reserve: bool = True
    more: Sequence[str] = ()
    signal: bool = False
    serving: Serving | None = None
    base_settings: Mapping[str, Any] | None = None
    candidate_settings: Mapping[str, Any] | None = None
    base_lm_eval: StrPath | None = None
    candidate_lm_eval: StrPath | None = None
    grader: Grader | None = None
    answers: StrPath | None = None
    dtype: str = "auto"
    device: str = "auto"
    engine: Engine = "auto"
    engine_command: StrPath | None = None
    engine_args: str | Sequence[str] = ()
    concurrency: int | None = None
    timeout: float = TIMEOUT
    base_files: StrPath | None = None
    candidate_files: StrPath | None = None
    revision: str | None = None
    adapter_base: StrPath | None = None
    progress: Progress = ignore_progress
    shared_settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Serving` for both sides."""

    @property
    def target_spec(self) -> TargetSpec:
        """The settings with which both models are opened."""
        names = ("dtype", "device", "engine", "engine_command", "engine_args", "concurrency", "timeout")
        return TargetSpec(None, **{name: getattr(self, name) for name in names})

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Build the options, taking each keyword that is not a field as a field of `Serving`."""
        field_names = {option.name for option in fields(cls)} - {"shared_settings"}
        settings = {name: value for name, value in keywords.items() if name not in field_names}
        return cls(**{name: keywords[name] for name in field_names & keywords.keys()}, shared_settings=settings)


@dataclass(frozen=True, kw_only=True)
class DiffPlan:
    """One diff, ready to run. Its mappings are keyed by role."""

    options: DiffOptions
    sides: Mapping[str, Any]
    saved_reports: Mapping[str, Report]
    served_files: Mapping[str, StrPath]
    """The files of each side that is an `Endpoint`, where they are known."""
    servings: Mapping[str, Serving]
    """The generation settings of each side that is not a saved report."""
    policy: Policy
    requested_prompts: Suite
    prompts: Suite
    """`requested_prompts`, matched to those of a saved side."""
    slice_by: tuple[str, ...]
    grader: Grader | None
    can_extend: bool
    """Whether both sides can be asked further bundled prompts."""
    benchmarks: list[BenchmarkCounts]

    @property
    def has_reserve(self) -> bool:
        """Whether an undecided result goes on to the reserve."""
        is_default = self.options.per_category is None and not self.requested_prompts.languages
        return self.options.reserve and self.can_extend and is_default

    def count_answers(self, role: str) -> int:
        """Return the number of answers that `role` generates before any reserve."""
        if role not in self.servings:
            return 0
        return len(self.prompts.select_for_evaluation(self.options.per_category).samples) * self.servings[role].epochs


def plan_diff(base: Any, candidate: Any, options: DiffOptions) -> DiffPlan:
    """Return the plan for diffing `candidate` against `base` with `options`. A side is a model, `Target` or report.

    Raises:
        InputError: An option is invalid, or the sides differ in their prompts, settings or grader.
    """
    policy = options.thresholds or Policy()
    policy.validate_top_level()
    sides = dict(zip(ROLES, (base, candidate), strict=True))
    reports = {role: report for role, side in sides.items() if (report := saved.load_saved_report(side))}
    if options.answers is not None and len(reports) == len(ROLES):
        raise InputError("both sides are saved reports, which hold no answers to save")
    is_explicit = options.prompts is not None or options.languages is not None
    saved_languages = next(filter(None, map(saved.detect_languages, reports.values())), None)
    suite = select_languages(options.prompts, options.languages if is_explicit else saved_languages)
    prompts, reports = _match_prompts(reports, suite, is_explicit, options.per_category)
    grader = options.grader or (open_grader() if len(reports) < len(ROLES) else None)
    has_bundled = any(part.overflow == bundled_prompts().overflow for part in suite.parts or (suite,))
    if not (can_extend := has_bundled and not reports) and options.more:
        raise InputError("--more needs the bundled prompts, and two sides that are not saved reports")
    return DiffPlan(
        options=replace(options, more=_parse_more_categories(options.more)),
        sides=sides,
        saved_reports=reports,
        served_files=_resolve_served_files(sides, options),
        servings=_match_stopping_rule(_resolve_servings(reports, options, grader), sides, reports, options),
        policy=policy if options.margin is None else replace(policy, margin=options.margin),
        requested_prompts=suite,
        prompts=prompts,
        slice_by=resolve_slice_columns(policy, prompts, options.slice_by),
        grader=grader,
        can_extend=can_extend,
        benchmarks=_pair_benchmarks(options),
    )


def _resolve_served_files(sides: Mapping[str, Any], options: DiffOptions) -> dict[str, StrPath]:
    """A served model's name is its files too, if it is the path of a model."""
    served_files = {}
    for (role, side), files in zip(sides.items(), (options.base_files, options.candidate_files), strict=True):
        if not isinstance(side, Endpoint):
            if files is not None:
                raise InputError(f"--{role}-files is for a side that is served; give --url or --{role}-url")
        elif options.target_spec.engine == "vllm":
            raise InputError("--engine vllm starts its own server, and cannot be used with --url")
        elif files is not None or any(os.path.isfile(os.path.join(side.model, name)) for name in METADATA_FILES):
            served_files[role] = side.model if files is None else files
    return served_files


def is_side_served(side: object, report: Report | None, options: DiffOptions) -> bool:
    """Return whether a server gives the answers of `side` under `options`, or gave those of its saved `report`."""
    return report.provenance.is_served if report else isinstance(side, Endpoint) or options.engine == "vllm"


def _pair_benchmarks(options: DiffOptions) -> list[BenchmarkCounts]:
    if options.base_lm_eval is None and options.candidate_lm_eval is None:
        return []
    if options.base_lm_eval is None or options.candidate_lm_eval is None:
        raise InputError("--base-lm-eval and --candidate-lm-eval must be passed together")
    return pair_benchmark_logs(options.base_lm_eval, options.candidate_lm_eval)


def _parse_more_categories(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return the categories in `names`, each of which may be comma-separated. Raises `InputError` if one is unknown."""
    texts = [names] if isinstance(names, str) else names
    categories = dict.fromkeys(name.strip().casefold() for text in texts for name in text.split(","))
    available = dict.fromkeys(sample.category for sample in bundled_prompts().all_samples)
    if unknown := categories.keys() - {*available, "all"}:
        raise InputError(f"--more takes all or a bundled category, not {min(unknown)!r}; use {', '.join(available)}")
    return tuple(categories)


def _match_prompts(
    reports: dict[str, Report], suite: Suite, is_explicit: bool, per_category: int | None
) -> tuple[Suite, dict[str, Report]]:
    """Return the prompts for a side that is not saved, and the saved reports restricted to `per_category`."""
    if len(reports) == 1:
        (report,) = reports.values()
        suite = saved.match_suite_to_report(report, suite, per_category, is_explicit=is_explicit)
    expected_ids = {sample.id for sample in suite.select_for_evaluation(per_category).samples}
    if len(reports) == len(ROLES):
        base_ids, candidate_ids = map(saved.get_prompt_ids, reports.values())
        if not base_ids & candidate_ids:
            raise InputError("the two sides share no prompts")
        if (is_explicit or per_category) and (missing := expected_ids - base_ids - candidate_ids):
            raise InputError(f"neither saved report covers {len(missing)} of these prompts; evaluate both on them")
    if per_category:
        reports = {role: saved.filter_report(report, expected_ids) for role, report in reports.items()}
    return suite, reports


def _resolve_servings(reports: Mapping[str, Report], options: DiffOptions, grader: Grader | None) -> dict[str, Serving]:
    """Return the `Serving` of each side that is not saved. Settings that are not given come from the saved side."""
    overrides = dict(zip(ROLES, (options.base_settings or {}, options.candidate_settings or {}), strict=True))
    settings = {role: report.evaluation.settings for role, report in reports.items() if report.evaluation}
    if saved_role := next((role for role in reports if overrides[role]), None):
        raise InputError(f"the {saved_role} is a saved report, so it can take no settings of its own")
    stored = next(iter(settings.values()), None)
    shared = options.serving or (saved.restore_serving(stored) if stored else Serving())
    shared = shared.with_overrides(**options.shared_settings)
    servings = {role: shared.with_overrides(**overrides[role]) for role in ROLES if role not in reports}
    if not servings:
        for recorded in settings.values():
            saved.validate_requested_settings(recorded, options.shared_settings)
    for role, serving in servings.items():
        assert grader
        settings[role] = build_settings(grader, serving)
        if stored:
            saved.validate_private_settings(stored, settings[role], overrides[role])
    overrides_length = any("max_new_tokens" in override for override in overrides.values())
    saved.validate_comparable(
        settings["base"], settings["candidate"], ["grader", "epochs", *["max_new_tokens"] * (not overrides_length)]
    )
    return servings


def _match_stopping_rule(
    servings: dict[str, Serving], sides: Mapping[str, Any], reports: Mapping[str, Report], options: DiffOptions
) -> dict[str, Serving]:
    """Read both sides' answers to the end if either side's are. A server and a local model stop at different points."""
    is_mixed = len({is_side_served(side, reports.get(role), options) for role, side in sides.items()}) > 1
    cannot_stop = is_mixed or any(
        not isinstance(side, EarlyStoppingTarget) and isinstance(side, Target) for side in map(sides.get, servings)
    )
    if not (
        cannot_stop or any(serving.full_answers or "stream" in serving.request_fields for serving in servings.values())
    ):
        return servings
    for role, report in reports.items() if servings else ():
        if any(outcome.ending == "settled" for outcome in report.outcomes):
            logging.getLogger("polycone").warning(
                "the saved %s has answers that were stopped early, and the other side's are read to the end, "
                "so the symmetry check cannot pass; evaluate it again with --full-answers",
                role,
            )
    return {role: replace(serving, full_answers=True) for role, serving in servings.items()}
