"""Build the published command that reproduces a diff."""

import json
from collections.abc import Mapping
from dataclasses import asdict

from polycone.core.text import PrivateSetting
from polycone.models.served.endpoint import Endpoint
from polycone.models.serving import PRIVATE_SETTINGS, Serving
from polycone.pipeline.provenance import format_shell_command, get_policy_options, get_prompt_options
from polycone.pipeline.stage import RunContext
from polycone.pipeline.stages.evaluation import get_evaluation_options
from polycone.report.diff import ROLES
from polycone.report.schema import Report
from polycone.workflows.diff.context import SeriesContext
from polycone.workflows.diff.plan import DiffPlan


def format_diff_command(
    plan: DiffPlan, reports: Mapping[str, Report], runs: Mapping[str, RunContext], series: SeriesContext
) -> str:
    """Return the command that reproduces `plan`, given each role's report, the `runs` of unsaved sides and `series`."""
    arguments: list[str] = []
    files_options: dict[str, object] = {}
    for role in ROLES:
        provenance = reports[role].provenance
        pinned_name = provenance.pinned_name
        if role in plan.served_files:
            files_options[f"{role}_files"], pinned_name = pinned_name, plan.sides[role].describe().name
        arguments.append(pinned_name if role in runs else PrivateSetting(f"{role}_report"))
    arguments[1:] = series.arguments or arguments[1:]
    options = {
        **get_prompt_options(plan.requested_prompts),
        "per_category": plan.options.per_category,
        "no_reserve": not plan.options.reserve,
        "more": ",".join(plan.options.more) or None,
        **{f"{role}_lm_eval": PrivateSetting(f"{role}_lm_eval") for role in ROLES if plan.benchmarks},
        "signal": plan.options.signal,
        "select": series.select,
        **({"base_files": files_options.get("base_files")} if series.arguments else files_options),
    }
    if runs:
        options["engine"] = None if plan.options.engine == "auto" else plan.options.engine
        options["engine_args"] = PrivateSetting("engine_args") if plan.options.engine_args else None
        options |= get_evaluation_options(next(iter(runs.values())))
    for role, run in runs.items():
        if isinstance(run.loader.endpoint, Endpoint):
            options[f"{role}_url"] = PrivateSetting(f"{role}_url")
    if "candidate" in runs:
        options["adapter_base"] = reports["candidate"].provenance.base_model
    if len(runs) == len(ROLES):
        options |= _get_per_role_options(plan.servings)
    dtypes = {reports[role].provenance.dtype for role in runs} - {None}
    options["dtype"] = dtypes.pop() if len(dtypes) == 1 else None
    return format_shell_command(["diff", *arguments], {**options, **get_policy_options(plan.policy), "out": "diff"})


def _get_per_role_options(servings: Mapping[str, Serving]) -> dict[str, object]:
    """Return options that unset each setting on which `servings` differ, and set it for each role instead."""
    base, candidate = (asdict(servings[role]) for role in ROLES)
    differing = [name for name in base if base[name] != candidate[name]]
    options: dict[str, object] = dict.fromkeys(differing)
    for role, values in zip(ROLES, (base, candidate), strict=True):
        overrides = {name: values[name] for name in differing if values[name] not in (None, {})}
        if overrides.pop("system", None):
            options[f"{role}_system"] = PrivateSetting(f"{role}_system")
        if overrides:
            is_private = overrides.keys() & set(PRIVATE_SETTINGS)
            options[f"{role}_settings"] = PrivateSetting(f"{role}_settings") if is_private else json.dumps(overrides)
    return options
