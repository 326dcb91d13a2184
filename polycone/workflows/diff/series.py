"""Run one base against several candidates, such as the checkpoints of a training run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from polycone.checkpoints.opening import open_checkpoint
from polycone.core.errors import InputError
from polycone.core.files import StrPath, validate_output_directory
from polycone.core.progress import ProgressTotal
from polycone.report.diff import Diff
from polycone.report.io.diff import DIFF_FILES, name_subdirectories, save_diff
from polycone.report.io.directory import lock_output_directory
from polycone.report.io.freshness import supersede_results
from polycone.report.series import combine_series
from polycone.workflows.diff.candidates import get_label, parse_step
from polycone.workflows.diff.context import SeriesContext
from polycone.workflows.diff.loaders import open_launcher
from polycone.workflows.diff.plan import DiffOptions, plan_diff
from polycone.workflows.diff.preview import warn_if_cannot_pass
from polycone.workflows.diff.run import run_diff
from polycone.workflows.diff.saved import load_saved_report


def run_diff_series(
    base: Any,
    candidates: Sequence[Any],
    arguments: Sequence[Any],
    options: DiffOptions,
    out: StrPath | None,
    *,
    select: bool,
) -> Diff:
    """Diff each candidate against `base`, which is evaluated once.

    Args:
        base: A model, a `Target` or a saved report.
        candidates: The candidates, in order.
        arguments: What the user named them by, for the command that repeats the run.
        options: Options shared by every diff.
        out: Output directory, which gets a subdirectory for each candidate.
        select: Whether the last candidate that passes decides, instead of the last candidate.

    Returns:
        The deciding diff, with every diff in `diffs`.

    Raises:
        InputError: A candidate cannot be opened, or a run could not finish.
    """
    if len(candidates) > 1 and options.candidate_lm_eval is not None:
        raise InputError(f"--candidate-lm-eval holds the logs of one model, and there are {len(candidates)} candidates")
    if len(candidates) > 1 and options.candidate_files is not None:
        raise InputError(f"--candidate-files names one model, and there are {len(candidates)} candidates")
    for candidate in candidates:  # fail before any evaluation
        if isinstance(candidate, str | os.PathLike) and os.path.exists(candidate) and not load_saved_report(candidate):
            open_checkpoint(candidate, base=options.adapter_base)
    names = list(map(get_label, candidates))
    labels = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
    subdirectories = name_subdirectories(labels)

    plans = [
        plan_diff(base, candidate, replace(options, answers=_join_path(options.answers, subdirectory)))
        for candidate, subdirectory in zip(candidates, subdirectories, strict=True)
    ]
    warn_if_cannot_pass(plans[-1], len(plans))
    answer_count = plans[0].count_answers("base") + sum(plan.count_answers("candidate") for plan in plans)
    diffs = []
    with lock_output_directory(out, "diff", DIFF_FILES) as cache, open_launcher(plans) as launcher:
        for subdirectory in subdirectories:
            supersede_results(_join_path(out, subdirectory), "diff")
        series = SeriesContext(len(candidates), arguments=list(map(get_label, arguments)), select=select, cache=cache)
        series = replace(series, launcher=launcher, progress=ProgressTotal(options.progress, answer_count))
        for plan, label, subdirectory in zip(plans, labels, subdirectories, strict=True):
            context = replace(series, step=parse_step(plan.sides["candidate"]), label=label)
            result = run_diff(plan, _join_path(out, subdirectory), context)
            diffs.append(replace(result, label=label))
        result = combine_series(diffs, select=select)
        if out is not None:
            save_diff(result, out)
        return result


def _join_path(directory: StrPath | None, name: str) -> Path | None:
    return None if directory is None else validate_output_directory(directory) / name
