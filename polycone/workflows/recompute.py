"""Decide a saved report or diff again with reviewed verdicts or another policy, without loading a model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.evaluation.results import Evaluation
from polycone.gate.policy import Policy
from polycone.gate.status import Status
from polycone.report.decision import decide_report
from polycone.report.diff import DIFF_FILENAME, Diff
from polycone.report.io.diff import DIFF_FILES, save_diff
from polycone.report.io.directory import lock_output_directory, save_report
from polycone.report.io.freshness import supersede_results
from polycone.report.io.reviews import apply_review_files, apply_saved_reviews, get_reviewed_verdicts
from polycone.report.schema import REPORT_FILENAME, Recomputation, Report
from polycone.report.serialization import load_diff, load_report
from polycone.research.mechanism import apply_review_corrections
from polycone.workflows.redecide import PolicyRevision, Result, record_recomputation, redecide_result


def recompute(
    report: StrPath,
    answers: StrPath | None = None,
    out: StrPath | None = None,
    *,
    margin: float | None = None,
    thresholds: Policy | StrPath | None = None,
    rules: Sequence[str] = (),
) -> Report | Diff:
    """Decide a saved report or diff again, with a person's verdicts or another policy. Its reviews are kept.

    Args:
        report: A report, a diff, or the directory of one.
        answers: The answers directory, or one review file.
        out: The directory to save the result in, or None not to save it.
        margin: A diff's new margin. It takes precedence over `thresholds` and `rules`.
        thresholds: A policy, or its TOML file, that replaces the stored one. If it sets no margin, a diff gets the
            smaller of its stored margin and the default.
        rules: TOML lines, each of which changes only the setting that it names.

    Returns:
        The new report or diff. Its `recomputation` holds the original policy and status if a policy option was given.

    Raises:
        InputError: There is neither `answers` nor a policy option; the policy is invalid or does not apply; a review
            is unreadable, conflicting or from another run; or `out` holds an original, the input, or a review that
            the result would lose.
    """
    if out is not None:
        _validate_replaceable(Path(out), [report])
        _supersede_pass(Path(out))
    revision = PolicyRevision(thresholds, [rules] if isinstance(rules, str) else rules, margin)
    if answers is None and revision.is_empty:
        raise InputError("there is nothing to recompute; pass --answers, --margin, --thresholds or --rule")
    if Path(report).name == DIFF_FILENAME or Path(report, DIFF_FILENAME).is_file():
        stored = load_diff(report)
        if stored.diffs and answers is not None:
            raise InputError(f"{report} holds several candidates; pass one candidate's diff and answers directories")
        diff = _recompute_result(stored, answers, revision, out)
        if out is not None:
            with lock_output_directory(out, "diff", DIFF_FILES):
                save_diff(diff, out)
        return diff
    result = _recompute_result(load_report(report), answers, revision, out)
    if out is not None:
        with lock_output_directory(out, result.kind):
            save_report(result, out)
    return result


def supersede_recomputed_pass(out: StrPath, sources: Sequence[StrPath]) -> None:
    """Mark a pass in `out` as superseded, unless it is an original or one of `sources`, the possible inputs."""
    with suppress(InputError):
        _validate_replaceable(Path(out), sources)
        _supersede_pass(Path(out))


def _recompute_result(stored: Result, answers: StrPath | None, revision: PolicyRevision, out: StrPath | None) -> Result:
    result, unmatched_count = (stored, None) if answers is None else _apply_reviews(stored, answers)
    if out is not None:
        _validate_reviews_kept(Path(out), result, answers)
    result = redecide_result(result, revision)
    outcomes = (outcome for side in _get_sides(result).values() for outcome in side.outcomes)
    is_series = isinstance(result, Diff) and bool(result.diffs)  # its reviews are all in the original
    needs_answers = not is_series and any(outcome.reviewed or outcome.corrected for outcome in outcomes)
    return record_recomputation(result, stored, revision, needs_answers=needs_answers, unmatched_count=unmatched_count)


def _apply_reviews(result: Result, answers: StrPath) -> tuple[Result, int]:
    """Return `result` with the reviews in `answers`, and the number of reviews that match none of its answers."""
    evaluations = _get_evaluations(result)
    if not evaluations or (isinstance(result, Report) and result.hardening):
        raise InputError("the report holds no evaluation that can be reviewed")
    evaluations, unmatched_count = apply_review_files(evaluations, answers)
    sides = {role: _replace_evaluation(side, evaluations[role]) for role, side in _get_sides(result).items()}
    if isinstance(result, Diff):
        return replace(result, base=sides["base"], candidate=sides["candidate"]), unmatched_count
    return sides["model"], unmatched_count


def _load_saved_results(out: Path) -> dict[Path, Report | Diff]:
    loaders = ((out / DIFF_FILENAME, load_diff), (out / REPORT_FILENAME, load_report))
    return {file: load(file) for file, load in loaders if file.is_file()}


def _validate_replaceable(out: Path, sources: Sequence[StrPath]) -> None:
    source_paths = {Path(source).resolve() for source in sources}
    for file, saved in _load_saved_results(out).items():
        is_input = any(file.resolve() in (path, path / file.name) for path in source_paths)
        record = saved.recomputation or Recomputation()
        if is_input or not (record.original_command or record.original_policy):
            raise InputError(f"{out} holds an original or the input, which recompute never replaces; change --out")


def _supersede_pass(out: Path) -> None:
    """Mark an earlier pass in `out`. A corrected failure stays as it is until a result with its reviews replaces it."""
    for saved in _load_saved_results(out).values():
        if isinstance(saved, Diff) and (saved.status is Status.PASS or saved.chosen):
            supersede_results(out, "diff")
        elif isinstance(saved, Report) and saved.decision == "pass":
            supersede_results(out, saved.kind)


def _get_sides(result: Report | Diff) -> Mapping[str, Report]:
    return result.sides if isinstance(result, Diff) else {"model": result}


def _get_evaluations(result: Report | Diff) -> dict[str, Evaluation]:
    return {role: side.evaluation for role, side in _get_sides(result).items() if side.evaluation}


def _collect_reviewed_verdicts(result: Report | Diff, answers: StrPath | None = None) -> set[object]:
    """Return the reviewed answers of every candidate in `result`, with their verdicts after applying `answers`."""
    verdicts: set[object] = set()
    for member in [result, *(result.diffs if isinstance(result, Diff) else ())]:
        evaluations = _get_evaluations(member)
        reviewed = evaluations if answers is None else apply_saved_reviews(evaluations, answers)
        verdicts.update(get_reviewed_verdicts(reviewed).items())
    return verdicts


def _validate_reviews_kept(out: Path, result: Report | Diff, answers: StrPath | None) -> None:
    """Raise if the result in `out` has a review that `result` lacks and that `answers` does not replace."""
    verdicts = _collect_reviewed_verdicts(result)
    for saved in _load_saved_results(out).values():
        previous_verdicts = _collect_reviewed_verdicts(saved, answers)
        if lost_count := len(previous_verdicts - verdicts):
            raise InputError(
                f"{out} holds reviewed verdicts that are not in {answers or 'the input'} ({lost_count} of "
                f"{len(previous_verdicts)}), and replacing it would undo them; add that review, or give another "
                "directory as --out"
            )


def _replace_evaluation(report: Report, evaluation: Evaluation) -> Report:
    causal = report.causal and apply_review_corrections(report.causal, report.outcomes, evaluation.outcomes)
    report = replace(report, evaluation=evaluation, causal=causal)
    return report if report.hardening else decide_report(report, report.thresholds or Policy())
