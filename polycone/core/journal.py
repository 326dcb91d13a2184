"""An append-only record of finished work, so that a killed run can resume."""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from polycone.core.files import StrPath, hash_file, hash_json

_LEDGER_FORMAT = "0.1.0"


class Journal:
    """A checksummed log in `directory`, named by the hash of `identity`. It stores nothing without a directory."""

    def __init__(self, directory: StrPath | None, identity: object) -> None:
        self._key = hash_json(identity)
        self._file = Path(directory, f"{self._key}.journal") if directory else None

    def _compute_checksum(self, payload: bytes) -> bytes:
        """Hash `payload` with the key, so that an entry is invalid in any other journal."""
        return hashlib.sha256(self._key.encode() + payload).hexdigest().encode()

    def read(self) -> list[Any]:
        """Return the entries, skipping truncated and corrupt ones so that their work is repeated."""
        if not (self._file and self._file.exists()):
            return []
        lines = (line.partition(b" ") for line in self._file.read_bytes().splitlines())
        return [json.loads(payload) for checksum, _, payload in lines if checksum == self._compute_checksum(payload)]

    def append(self, entry: object) -> None:
        """Write `entry` as JSON and sync it to disk. Raises OSError on failure."""
        if self._file:
            payload = json.dumps(entry).encode()
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as stream:
                # The leading newline terminates any partial line that a killed process left.
                stream.write(b"\n%s %s\n" % (self._compute_checksum(payload), payload))
                stream.flush()
                os.fsync(stream.fileno())

    def discard(self) -> None:
        """Delete the journal file, if it exists."""
        if self._file:
            self._file.unlink(missing_ok=True)


@cache
def compute_code_digest() -> str:
    """Return a hash of polycone's code and data, which can change a result without a version change."""
    root = Path(__file__).parents[1]
    files = sorted(file for pattern in ("*.py", "*.csv") for file in root.rglob(pattern))
    return hash_json([[file.relative_to(root).as_posix(), hash_file(file)] for file in files])


def open_work_journal(directory: StrPath | None, identity: object) -> Journal:
    """Return the result cache for `identity` in `directory`. Any change to the code invalidates it."""
    return Journal(directory, [compute_code_digest(), identity] if directory else None)


def open_ledger(directory: StrPath, name: str) -> Journal:
    """Return the journal `name` in `directory`, which records hashes of written files and is valid across releases."""
    return Journal(directory, [_LEDGER_FORMAT, name])
