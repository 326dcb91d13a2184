"""Exclusive write access to a directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from polycone.core.errors import InputError


@contextmanager
def lock_directory(lock_file: Path, directory: Path) -> Iterator[None]:
    """Hold `lock_file` while `directory` is written, then delete it and any empty parents created for it.

    Raises:
        InputError: Another run holds the lock, or `lock_file` cannot be created.
    """
    new_directories = [parent for parent in lock_file.parents if not parent.exists()]
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file, timeout=0).acquire()
    except Timeout as error:
        raise InputError(f"another polycone run is writing to {directory}") from error
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from error
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot unlink a held lock file, and deletes it on release
                    lock_file.unlink()
    finally:
        for parent in new_directories:
            with suppress(OSError):
                parent.rmdir()
