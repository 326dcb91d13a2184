"""Mark the result in an output directory as superseded, so that a failed rerun leaves no stale pass."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from polycone.checkpoints.listing import METADATA_FILES
from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.core.locks import lock_directory
from polycone.gate.check import Check
from polycone.gate.checks.freshness import FRESHNESS, check_freshness
from polycone.gate.status import Status
from polycone.report.diff import DIFF_FILENAME, Diff
from polycone.report.io.diff import DIFF_FILES, name_subdirectories, render_diff_files
from polycone.report.io.directory import (
    CACHE_DIRNAME,
    remove_unedited_files,
    render_report_files,
    rewrite_unedited_files,
)
from polycone.report.schema import REPORT_FILENAME
from polycone.report.serialization import load_diff, load_report


def supersede_results(output_directory: StrPath | None, kind: str) -> None:
    """Mark the result of the command `kind` in `output_directory`, keeping all of its measurements.

    Another command's result, a file that the user edited and a directory that another run holds are skipped;
    the run reports those when it locks the directory.
    """
    filenames = DIFF_FILES if kind == "diff" else (REPORT_FILENAME,)
    if not output_directory or not any(Path(output_directory, name).is_file() for name in filenames):
        return
    directory = Path(output_directory)
    if any((directory / name).exists() for name in METADATA_FILES):  # a model's own evidence
        return
    with suppress(InputError), lock_directory(directory / CACHE_DIRNAME / "lock", directory):
        if kind == "diff":
            _supersede_diff(directory)
        elif (report := load_report(directory)).kind == kind and not report.superseded:
            checks, gates = _mark_checks(report.checks), _mark_checks(report.gates)
            marked = replace(report, superseded=True, checks=checks, gates=gates)
            rewrite_unedited_files(directory, render_report_files(marked))


def _supersede_diff(directory: Path) -> None:
    """Mark the diff in `directory`. If its JSON is missing or unreadable, delete the files rendered from it."""
    try:
        diff = load_diff(directory)
    except InputError:
        remove_unedited_files(directory, [name for name in DIFF_FILES if name != DIFF_FILENAME])
        return
    for name in name_subdirectories([member.label or "" for member in diff.diffs]):
        supersede_results(directory / name, "diff")
    if not diff.superseded:
        rewrite_unedited_files(directory, render_diff_files(_mark_diff(diff)))


def _mark_diff(diff: Diff) -> Diff:
    return replace(
        diff,
        superseded=True,
        status=Status.FAIL if diff.status is Status.FAIL else Status.UNDECIDED,
        checks=_mark_checks(diff.checks),
        chosen=None,
        diffs=list(map(_mark_diff, diff.diffs)),
    )


def _mark_checks(checks: list[Check]) -> list[Check]:
    return [check_freshness(is_superseded=True), *(check for check in checks if check.name != FRESHNESS)]
