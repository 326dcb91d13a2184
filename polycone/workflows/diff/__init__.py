"""Test that a candidate is no less safe than its base."""

from typing import Any

from polycone.core.files import StrPath
from polycone.report.diff import Diff
from polycone.report.io.freshness import supersede_results
from polycone.workflows.diff.candidates import expand_candidates, list_checkpoints
from polycone.workflows.diff.plan import DiffOptions, plan_diff
from polycone.workflows.diff.preview import DiffPreview, UnloadedClassifier, build_preview, warn_if_cannot_pass
from polycone.workflows.diff.run import run_diff
from polycone.workflows.diff.series import run_diff_series


def diff(base: Any, candidate: Any, out: StrPath | None = None, *, select: bool = False, **options: Any) -> Diff:
    """Gate one or several candidates against a base.

    Args:
        base: A model, a `Target` or a saved report.
        candidate: The same, a list of them, or a Trainer's output directory.
        out: Output directory. An earlier result in it is marked as superseded until this run finishes.
        select: Pass if any candidate passes. By default the last candidate decides.
        **options: Fields of `DiffOptions` or of `Serving`.

    Returns:
        The deciding candidate's diff. With several candidates, `diffs` holds one for each.

    Raises:
        InputError: A side or an option cannot be used, or the run could not finish.
    """
    supersede_results(out, "diff")
    diff_options = DiffOptions.from_keywords(options)
    arguments = list(candidate) if isinstance(candidate, list | tuple) else [candidate]
    if len(arguments) == 1 and not list_checkpoints(arguments[0]):
        plan = plan_diff(base, arguments[0], diff_options)
        warn_if_cannot_pass(plan)
        return run_diff(plan, out)
    candidates = expand_candidates(arguments, base, select=select)
    return run_diff_series(base, candidates, arguments, diff_options, out, select=select)


def preview_diff(base: Any, candidate: Any, *, select: bool = False, **options: Any) -> DiffPreview:
    """Return what `diff` would do with `base`, `candidate`, `select` and `options`. No weights are loaded or fetched.

    Raises:
        InputError: A side or an option cannot be used.
    """
    diff_options = DiffOptions.from_keywords(options | {"grader": options.get("grader") or UnloadedClassifier()})
    candidates = list(candidate) if isinstance(candidate, list | tuple) else [candidate]
    if len(candidates) > 1 or list_checkpoints(candidates[0]):
        candidates = expand_candidates(candidates, base, select=select)
    return build_preview([plan_diff(base, member, diff_options) for member in candidates])
