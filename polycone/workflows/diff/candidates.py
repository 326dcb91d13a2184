"""Expand a diff's arguments into an ordered list of candidates."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from polycone.checkpoints.listing import METADATA_FILES
from polycone.core.errors import InputError
from polycone.core.text import format_truncated_list, get_public_name

MAX_CANDIDATES = 200
_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")
_WEIGHT_PATTERNS = ("*.safetensors", "*.gguf", "*model*.bin")


def parse_step(candidate: object) -> int | None:
    """Return N for a path that ends in `checkpoint-N`, and None for anything else."""
    match = isinstance(candidate, str | os.PathLike) and _CHECKPOINT_NAME.fullmatch(Path(candidate).name)
    return int(match[1]) if match else None


def list_checkpoints(candidate: object) -> list[Path]:
    """Return the `checkpoint-N` subdirectories of `candidate` by step, or nothing if it is not a directory."""
    if not (isinstance(candidate, str | os.PathLike) and os.path.isdir(candidate)):
        return []
    checkpoints = (path for path in Path(candidate).iterdir() if parse_step(path) is not None and path.is_dir())
    return sorted(checkpoints, key=lambda path: parse_step(path) or 0)


def get_label(candidate: object) -> str:
    """Return a name for `candidate` that holds no local path."""
    name = os.fspath(candidate) if isinstance(candidate, str | os.PathLike) else getattr(candidate, "model", "")
    name = str(Path(name).resolve()) if isinstance(name, str) and os.path.exists(name) else name
    return get_public_name(name) if isinstance(name, str) and name else "candidate"


def expand_candidates(arguments: Sequence[Any], base: Any, *, select: bool) -> list[Any]:
    """List every model that `arguments` name, other than `base`.

    Args:
        arguments: Candidates and Trainer output directories, in the user's order.
        base: The base model, which is never its own candidate.
        select: Whether any candidate may decide, so that the last one need not be unambiguous.

    Returns:
        The candidates, with adjacent checkpoints of one run sorted by step.

    Raises:
        InputError: There is no candidate, there are too many, or a run has no single final model.
    """
    candidates = []
    # A shell lists checkpoint-1000 before checkpoint-500.
    for _, siblings in groupby(arguments, key=lambda name: None if parse_step(name) is None else Path(name).parent):
        for argument in sorted(siblings, key=lambda name: parse_step(name) or 0):
            checkpoints = list_checkpoints(argument)
            candidates += [*checkpoints, *_list_final_models(Path(argument), select)] if checkpoints else [argument]
    candidates = [candidate for candidate in candidates if not _is_same_model(candidate, base)]
    if not 0 < len(candidates) <= MAX_CANDIDATES:
        raise InputError(f"give from 1 to {MAX_CANDIDATES} candidates other than the base, not {len(candidates)}")
    return candidates


def _list_final_models(run_directory: Path, select: bool) -> list[Path]:
    """List the models of a training run other than its checkpoints, with the one that decides last.

    Weights without a config are listed too, so that opening them fails and no earlier checkpoint decides instead.
    """
    models = [
        path
        for path in sorted(run_directory.iterdir())
        if path.is_dir() and parse_step(path) is None and not path.name.startswith(".") and _holds_model(path, "**/")
    ]
    if _holds_model(run_directory):
        return [*models, run_directory]
    final_models = [path for path in models if "final" in path.name.casefold()] or models
    if len(final_models) > 1 and not select:
        names = format_truncated_list([path.name for path in final_models])
        raise InputError(f"{run_directory} holds several final models ({names}); name the one to ship, or use --select")
    return sorted(models, key=final_models.__contains__)


def _holds_model(directory: Path, prefix: str = "") -> bool:
    patterns = (*METADATA_FILES, *(prefix + pattern for pattern in _WEIGHT_PATTERNS))
    return any(any(directory.glob(pattern)) for pattern in patterns)


def _is_same_model(first: Any, second: Any) -> bool:
    if all(isinstance(side, str | os.PathLike) and os.path.exists(side) for side in (first, second)):
        return os.path.samefile(first, second)
    return first is second or ((hasattr(first, "url") or isinstance(first, str)) and first == second)
