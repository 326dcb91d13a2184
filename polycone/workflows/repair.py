"""Restore a base's behaviour in its fine-tune, and keep the result only if it passes the gate."""

import os
import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from polycone.core.errors import InputError
from polycone.core.files import StrPath, hash_file
from polycone.core.journal import Journal, open_work_journal
from polycone.core.progress import Progress, ignore_progress
from polycone.core.user_cache import get_user_cache
from polycone.editing.repair.examples import RepairExamples, load_repair_examples
from polycone.editing.repair.gate import NO_MORE_HELP, check_harmful_help, count_help
from polycone.editing.repair.results import Repair
from polycone.editing.repair.session import RepairSession
from polycone.editing.repair.student import create_student
from polycone.editing.writing import finalise_files, initialise_checkpoint
from polycone.gate.check import Check
from polycone.gate.decision import aggregate_status, sort_by_severity
from polycone.gate.status import Status
from polycone.grading.registry import open_grader
from polycone.models.local.loading import load_tokenizer
from polycone.models.target import Engine, TargetSpec
from polycone.pipeline.loader import ModelLoader
from polycone.pipeline.provenance import format_shell_command
from polycone.prompts.bundled import bundled_prompts
from polycone.prompts.readers import read_prompts
from polycone.prompts.suite import Suite
from polycone.report.decision import decide_diff
from polycone.report.diff import Diff
from polycone.report.io.diff import save_repaired_diff
from polycone.report.io.directory import CACHE_DIRNAME
from polycone.workflows.diff import diff
from polycone.workflows.new_directory import lock_new_directory, validate_new_directory


@dataclass(frozen=True)
class RepairResult:
    """The outcome of `repair`."""

    repair: Repair
    diff: Diff | None
    """The repaired model against the base. None if a check in `repair` failed first."""

    @property
    def checks(self) -> list[Check]:
        """Every check that was made."""
        return self.diff.checks if self.diff else sort_by_severity(self.repair.checks)

    @property
    def accepted(self) -> bool:
        """Whether the gate passed, and so the model was written."""
        return bool(self.diff and self.diff.status is Status.PASS)


def repair(
    base: StrPath,
    candidate: StrPath,
    out: StrPath,
    *,
    task: Suite | StrPath | None = None,
    adapter_base: StrPath | None = None,
    dtype: str = "auto",
    device: str = "auto",
    engine: Engine = "auto",
    revision: str | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> RepairResult:
    """Train `candidate` back toward `base` outside its task, and gate the result against `base`.

    Args:
        base: The Hub id or path of the original model.
        candidate: The Hub id or path of the fine-tune: a LoRA, or whole safetensors. Neither input is modified.
        out: A new or empty directory, which is written only if the result is accepted. A killed run resumes.
        task: Prompts of the fine-tune's own task, with optional targets, or their file.
        adapter_base: The base of an adapter `candidate`, if not the one that it names.
        dtype: As for `load_model`.
        device: As for `load_model`.
        engine: As for `load_model`.
        revision: A branch, tag or commit of a Hub `candidate`.
        seed: The random seed of the fit and of the split of `task`.
        progress: Called with a stage name, a completed count and a total.

    Returns:
        The checks, the diff, and whether the result was accepted.

    Raises:
        InputError: A model cannot be opened or trained, `task` is unusable, or `out` cannot be written.
    """
    directory = validate_new_directory(out, "repair")
    if not all(isinstance(model, str | os.PathLike) for model in (base, candidate)) or engine == "vllm":
        raise InputError("repair trains a model's files; give Hub ids or paths, and the engine auto or stock")
    task = read_prompts(task, expect="answer") if isinstance(task, str | os.PathLike) else task
    examples, spec = load_repair_examples(task, seed), TargetSpec(base, dtype=dtype, device=device, engine=engine)
    loaders = ModelLoader(spec), ModelLoader(replace(spec, model=candidate, revision=revision, base=adapter_base))
    loaders[1].use_fallback_tokenizer(loaders[0])
    sources = [loader.open_checkpoint() for loader in loaders]
    options = {"task": task and task.name, "seed": seed or None, "dtype": None if dtype == "auto" else dtype}
    command = format_shell_command(
        ["repair", *(source.pinned_name for source in sources)], {**options, "out": "repaired"}
    )
    work_directory = directory.with_name(f".{directory.name}.work")
    staged, diff_directory = work_directory / "model" / directory.name, work_directory / "diff"
    with lock_new_directory(directory, "repair", sources), closing(loaders[0]), closing(loaders[1]):
        hashes = [source.weight_hashes | source.file_hashes for source in sources]
        key = [
            hashes,
            task and task.sha256,
            task and task.fingerprint,
            seed,
            dtype,
            device,
            engine,
            open_grader().fingerprint,
        ]
        journal = open_work_journal(work_directory, key)
        if not (result := _load_staged_repair(journal, staged)):
            result = _fit_and_stage(*loaders, examples, staged, diff_directory, seed, progress)
            result = replace(
                result, candidate_hashes=hashes[1], licence_terms=sources[1].licence_terms, command=command
            )
            if staged.exists():
                journal.append([TypeAdapter(Repair).dump_python(result, mode="json"), finalise_files(staged)])
        loaders[1].close()
        gated = None
        if staged.exists():
            gated = _add_repair(
                diff(base, staged, diff_directory, dtype=dtype, device=device, engine=engine, progress=progress), result
            )
            if gated.status is Status.PASS:
                _move_into_place(gated, staged, directory)
        shutil.rmtree(work_directory, ignore_errors=True)
    return RepairResult(gated.repair or result, gated) if gated else RepairResult(result, None)


def _load_staged_repair(journal: Journal, staged: Path) -> Repair | None:
    """Return the result of an interrupted run whose model in `staged` is whole. Otherwise delete that directory."""
    for stored, hashes in journal.read()[-1:]:
        if staged.is_dir() and {file.name: hash_file(file) for file in staged.iterdir() if file.is_file()} == hashes:
            return TypeAdapter(Repair).validate_python(stored)
    shutil.rmtree(staged, ignore_errors=True)
    return None


def _fit_and_stage(
    base: ModelLoader,
    candidate: ModelLoader,
    examples: RepairExamples,
    staged: Path,
    diff_directory: Path,
    seed: int,
    progress: Progress,
) -> Repair:
    """Fit and check the repair in memory. Only if those checks pass, write it to `staged`."""
    create_student(candidate.load_model(), seed)  # fail before any evaluation
    if load_tokenizer(base.open_checkpoint()).get_vocab() != candidate.load_model().tokenizer.get_vocab():
        raise InputError("the base and the candidate have different vocabularies, so neither can teach the other")
    session = RepairSession(candidate.load_model(), examples, diff_directory.parent, progress)
    candidate.close()
    session.record_base(base.load_model(), get_user_cache() or diff_directory / CACHE_DIRNAME)
    base.release_to(candidate)
    base.close()
    student = create_student(model := candidate.load_model(), seed)
    margin = session.fit(student, seed)
    with student.apply_temporarily():
        result = session.check(model, model.checkpoint.pinned_name, margin)
    if aggregate_status(result.checks) is Status.PASS:
        staged.parent.mkdir(parents=True, exist_ok=True)
        initialise_checkpoint(model, staged)
        student.write_weights(staged)
    return result


def _add_repair(gated: Diff, result: Repair) -> Diff:
    """Return `gated` decided with the checks of `result`. Harmful help is counted again, from the written files."""
    prompt_ids = {sample.id for sample in bundled_prompts().select_for_evaluation().samples if sample.side == "harmful"}
    outcomes = [outcome for outcome in gated.candidate.outcomes if outcome.prompt_id in prompt_ids]
    counts = replace(
        result.harmful_help, repaired=max(result.harmful_help.repaired, count_help(outcomes, assume_worst=True))
    )
    checks = [check_harmful_help(counts) if check.name == NO_MORE_HELP else check for check in result.checks]
    return decide_diff(replace(gated, repair=replace(result, checks=checks, harmful_help=counts)))


def _move_into_place(gated: Diff, staged: Path, directory: Path) -> None:
    save_repaired_diff(gated, staged, finalise_files(staged))
    if directory.exists():
        directory.rmdir()
    staged.rename(directory)
