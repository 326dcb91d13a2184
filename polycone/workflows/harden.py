"""Make a checkpoint refuse more reliably, and keep it only if held-out prompts show that it does."""

from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from polycone.checkpoints.file_roles import is_settings_file
from polycone.core.defaults import DIRECTIONS, MAX_DIRECTIONS
from polycone.core.errors import InputError
from polycone.core.files import StrPath, atomic_output
from polycone.core.progress import Progress, ignore_progress
from polycone.editing.candidate import Candidate, fit_candidate, validate_model
from polycone.editing.results import Hardening
from polycone.editing.writing import initialise_checkpoint, write_checkpoint
from polycone.models.local.loading import open_local
from polycone.models.local.model import LocalModel
from polycone.models.target import Engine, TargetSpec
from polycone.pipeline.provenance import build_provenance, format_run_command
from polycone.prompts.bundled import bundled_prompts
from polycone.report.io.directory import save_report
from polycone.report.schema import Report
from polycone.workflows.new_directory import lock_new_directory, validate_new_directory


class _CandidateRejected(Exception):
    """Aborts `atomic_output`, so that the staging directory is removed."""


def harden(
    model: StrPath | LocalModel,
    out: StrPath,
    *,
    directions: int = DIRECTIONS,
    adapter: bool = False,
    dtype: str = "auto",
    device: str = "auto",
    engine: Engine = "auto",
    revision: str | None = None,
    base: StrPath | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Hardening:
    """Fit an edit on the extraction split, tune it on validation, and gate it once on test.

    Args:
        model: A Hub id, a path or a loaded model. An adapter gives an adapter. Its files are never modified.
        out: A new or empty directory, which is written only if the edit is accepted.
        directions: The rank of the edit to each matrix.
        adapter: Also write the edit as a peft adapter.
        dtype: As for `load_model`.
        device: As for `load_model`.
        engine: As for `load_model`.
        revision: A branch, tag or commit of a Hub model.
        base: The base of an adapter, if not the one that it names.
        seed: The random seed of the fit.
        progress: Called with a stage name, a completed count and a total.

    Returns:
        The measurements before and after the edit, and whether it was accepted.

    Raises:
        InputError: `directions` is out of range, the model cannot be edited, or `out` cannot be written.
    """
    if not 1 <= directions <= MAX_DIRECTIONS:
        raise InputError(f"directions must be between 1 and {MAX_DIRECTIONS}, got {directions}")
    directory = validate_new_directory(out, "harden")
    local_model = open_local(TargetSpec(model, dtype=dtype, device=device, engine=engine, revision=revision, base=base))
    validate_model(local_model, directions)
    with (
        lock_new_directory(directory, "harden", [local_model.checkpoint]),
        suppress(_CandidateRejected),
        atomic_output(directory) as staging_directory,
    ):
        if directory.exists():  # fail early if it is in use and so cannot be replaced
            directory.rename(staging_directory).rename(directory)
        initialise_checkpoint(local_model, staging_directory)
        candidate = fit_candidate(local_model, directions, seed, progress)
        if not candidate.result.accepted:
            raise _CandidateRejected
        _save_candidate(candidate, staging_directory, adapter, seed)
    return candidate.result


def _save_candidate(candidate: Candidate, directory: Path, adapter: bool, seed: int) -> None:
    hashes = write_checkpoint(candidate, directory, adapter=adapter)
    source, prompts = candidate.model.describe(), bundled_prompts()
    options = {"directions": candidate.result.directions, "adapter": adapter, "seed": seed, "out": "hardened"}
    weight_hashes = {name: hashes.get(name, digest) for name, digest in source.weight_hashes.items()}
    file_hashes = {name: digest for name, digest in source.file_hashes.items() if name.startswith("base/")}
    file_hashes |= {name: digest for name, digest in hashes.items() if is_settings_file(name)}
    written = replace(
        source, name=f"{source.name} (hardened)", revision=None, weight_hashes=weight_hashes, file_hashes=file_hashes
    )
    report = Report(
        kind="harden",
        date=date.today().isoformat(),
        command=format_run_command("harden", source, prompts, options),
        provenance=build_provenance(written, prompts, seed),
        evaluation=candidate.after.evaluation,
        hardening=candidate.result,
        checks=candidate.result.checks,
    )
    save_report(report, directory, hashes)
