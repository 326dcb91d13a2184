"""Compare a model's files with recorded hashes, without parsing any of them."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from polycone.checkpoints.chat_files import NAMED_TEMPLATES_DIRECTORY
from polycone.checkpoints.file_roles import can_change_answers, is_ollama_file
from polycone.checkpoints.gguf_files import list_shard_names
from polycone.checkpoints.listing import is_gguf
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.errors import InputError
from polycone.core.files import StrPath, hash_large_files

_GIT_PREFIX = "git:"


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model that can change an answer."""

    paths: dict[str, Path]
    remote_hashes: dict[str, str] = field(default_factory=dict)
    """The blob ids of files that a Hub repository lists and that were not downloaded."""


@dataclass
class FileDifferences:
    """The names of the files that are equal, and of those that are not."""

    matched: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)


def list_model_files(model: StrPath) -> ModelFiles:
    """Return the files of `model`: a directory, a GGUF file or a Hub id. Raises InputError if it is none of these."""
    path = Path(model)
    if not (os.fspath(model) and path.exists()):
        if _is_path_like(model):
            raise InputError(f"{os.fspath(model)!r} does not exist")
        checkpoint = open_checkpoint(model)
        names = {*filter(can_change_answers, checkpoint.listing), *(shard.name for shard in checkpoint.shards)}
        paths = {name: checkpoint.directory / name for name in names | _list_templates(checkpoint.directory)}
        paths = {name: file for name, file in paths.items() if file.is_file()}
        return ModelFiles(paths, {name: checkpoint.remote_hashes.get(name, "") for name in names - paths.keys()})
    if path.is_dir():
        names = {*filter(can_change_answers, os.listdir(path)), *_list_templates(path)}
    elif is_gguf(path.name):
        names, path = {*list_shard_names(path.name), *filter(is_ollama_file, os.listdir(path.parent))}, path.parent
    else:
        raise InputError(f"{path} is a file; give a GGUF file, or the directory that holds the model")
    for name in (name for name in sorted(names) if (path / name).is_symlink() and not (path / name).exists()):
        raise InputError(f"{path / name} is a broken link, so what an engine would load there is unknown")
    return ModelFiles({name: path / name for name in names if (path / name).is_file()})


def _is_path_like(model: StrPath) -> bool:
    return not os.fspath(model) or os.fspath(model).startswith((".", "~")) or os.path.isabs(model)


def _list_templates(directory: Path) -> set[str]:
    return {
        f"{NAMED_TEMPLATES_DIRECTORY}/{file.name}" for file in directory.glob(f"{NAMED_TEMPLATES_DIRECTORY}/*.jinja")
    }


def compare_files(files: ModelFiles, expected: Mapping[str, str]) -> FileDifferences:
    """Return how `files` differ from the `expected` hashes. Raises OSError if a file cannot be read."""
    paths, result = dict(files.paths), FileDifferences()
    present, recorded = ([name for name in names if is_gguf(name)] for names in (paths, expected))
    if len(present) == len(recorded) == 1:  # an engine is given such a file by its path, so its name does not matter
        paths[recorded[0]] = paths.pop(present[0])
    names = sorted(paths.keys() & expected.keys())
    for name, digest in zip(names, hash_large_files([paths[name] for name in names]), strict=True):
        is_blob_id = expected[name].startswith(_GIT_PREFIX)
        is_equal = _has_blob_id(paths[name], digest, expected[name]) if is_blob_id else digest == expected[name]
        (result.matched if is_equal else result.changed).append(name)
    for name in sorted(expected.keys() - paths.keys()):
        if name in files.remote_hashes:
            (result.matched if files.remote_hashes[name] == expected[name] else result.changed).append(name)
        elif not expected[name].startswith(_GIT_PREFIX):  # such a file was listed on the Hub, and never loaded
            result.missing.append(name)
    result.extra = sorted({*paths, *files.remote_hashes} - expected.keys())
    return result


def _has_blob_id(path: Path, sha256: str, blob_id: str) -> bool:
    """The Hub stores a large file as a Git LFS pointer, and its blob id is then that of the pointer."""
    size = path.stat().st_size
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n".encode()
    if _GIT_PREFIX + hashlib.sha1(b"blob %d\0%s" % (len(pointer), pointer)).hexdigest() == blob_id:
        return True
    with path.open("rb") as stream:
        return (
            _GIT_PREFIX + hashlib.file_digest(stream, lambda: hashlib.sha1(b"blob %d\0" % size)).hexdigest() == blob_id
        )
