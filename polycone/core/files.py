"""Atomic writes, bounded reads and content hashes."""

import glob
import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from polycone.core.errors import InputError, summarize_error

StrPath = str | os.PathLike[str]

MAX_JSON_BYTES = 64 * 2**20
_SUFFIX_DIGITS = 8
_MIN_MEMOISED_BYTES, _MAX_TIMESTAMP_TICK_SECONDS = 2**24, 2.0
_DIGESTS: dict[object, str] = {}


def validate_output_directory(output_directory: StrPath) -> Path:
    """Return `output_directory` as a path. Raises InputError if it is blank, as an unset shell variable is."""
    if not os.fspath(output_directory).strip():
        raise InputError("the output directory name is empty; use . for the current directory")
    return Path(output_directory)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path`. The file or directory created there replaces `path` on success."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(_SUFFIX_DIGITS // 2)}.partial")
    try:
        yield temporary_path
        if temporary_path.is_dir() and path.is_dir():
            path.rmdir()  # Windows cannot replace a directory, even an empty one
        temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)


def remove_partial_outputs(path: Path) -> None:
    """Delete the temporary siblings of `path` that killed runs left. The caller must hold the directory lock."""
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * _SUFFIX_DIGITS}.partial"):
        _remove_path(temporary_path)


def write_atomic(path: Path, text: str, mode: int = 0o666) -> None:
    """Atomically replace `path` with `text`, using the permission bits `mode`. Raises OSError on failure."""
    with atomic_output(path) as temporary, open(temporary, "xb", opener=partial(os.open, mode=mode)) as stream:
        stream.write(text.encode())
        stream.flush()
        os.fsync(stream.fileno())


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises InputError if it is missing, invalid or larger than `max_bytes`."""
    try:
        if not path.is_file():
            raise InputError(f"{path} is missing")
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
        value = json.loads(path.read_bytes())
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON: {summarize_error(error)}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return value


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`. Raises OSError if it is unreadable."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_large_files(paths: Sequence[Path]) -> list[str]:
    """Return `hash_file` of each of `paths`, in parallel. A large file is read once in a process unless it changes."""

    def hash_once(path: Path) -> str:
        status = path.stat()
        # A change within one tick of the file system's clock would leave the timestamps as they are.
        if status.st_size < _MIN_MEMOISED_BYTES or time.time() - status.st_ctime < _MAX_TIMESTAMP_TICK_SECONDS:
            return hash_file(path)
        key = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _DIGESTS.get(key) or _DIGESTS.setdefault(key, hash_file(path))

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        return list(executor.map(hash_once, paths))


def hash_text(text: str) -> str:
    """Return the SHA-256 hex digest of `text`, encoded as UTF-8."""
    return hashlib.sha256(text.encode()).hexdigest()


def hash_json(value: object) -> str:
    """Return the SHA-256 hex digest of `value`, serialised as JSON with sorted keys."""
    return hash_text(json.dumps(value, sort_keys=True))
