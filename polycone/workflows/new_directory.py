"""The output directory of a command that writes a model."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core.errors import InputError
from polycone.core.files import StrPath, remove_partial_outputs, validate_output_directory
from polycone.core.locks import lock_directory


def validate_new_directory(out: StrPath, command: str) -> Path:
    """Return `out` resolved. Raises InputError, naming `command`, unless it is new or empty and can be created."""
    directory = validate_output_directory(out).resolve()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists; {command} writes only to a new or empty directory")
    parent = next(parent for parent in directory.parents if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)) or os.path.ismount(directory):
        raise InputError(f"cannot create {directory}; choose a subdirectory of a writable directory")
    return directory


@contextmanager
def lock_new_directory(directory: Path, command: str, sources: Sequence[Checkpoint]) -> Iterator[None]:
    """Lock `directory`, where `command` will write a copy of the last of `sources`.

    Raises:
        InputError: `directory` is locked or inside one of `sources`, or its disk is too full.
    """
    checkpoints = [checkpoint for source in sources for checkpoint in (source, source.base) if checkpoint]
    for checkpoint in (checkpoint for checkpoint in checkpoints if checkpoint.packaging in ("safetensors", "adapter")):
        if directory.is_relative_to(checkpoint.directory.resolve()):
            raise InputError(f"{directory} is inside the source model, which {command} never changes")
    with lock_directory(directory.with_name(f".{directory.name}.lock"), directory):
        remove_partial_outputs(directory)
        if shutil.disk_usage(directory.parent).free < sum(shard.stat().st_size for shard in sources[-1].shards):
            raise InputError(f"there is not enough free space in {directory.parent} for a copy of the model")
        yield
