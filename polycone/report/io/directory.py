"""Write to an output directory under a manifest, without overwriting files that polycone did not write."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from polycone.checkpoints.listing import METADATA_FILES
from polycone.core.errors import InputError
from polycone.core.files import (
    StrPath,
    hash_file,
    hash_text,
    read_json,
    remove_partial_outputs,
    validate_output_directory,
    write_atomic,
)
from polycone.core.journal import Journal, open_ledger
from polycone.core.locks import lock_directory
from polycone.core.version import SCHEMA_VERSION
from polycone.report.render.card import render_card
from polycone.report.render.page import render_page
from polycone.report.schema import REPORT_FILENAME, Report
from polycone.report.serialization import dump_result, load_report

MANIFEST_FILENAME = "polycone-manifest.json"
CARD_FILENAME = "README.md"
REPORT_FILES = (REPORT_FILENAME, "report.html", CARD_FILENAME)
CACHE_DIRNAME = ".cache"


def read_manifest(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in the manifest of `directory`. Raises InputError if it is invalid."""
    files = read_json(directory / MANIFEST_FILENAME).get("files")
    if not isinstance(files, dict) or not all(isinstance(digest, str) for digest in files.values()):
        raise InputError(f"{directory / MANIFEST_FILENAME} is not a polycone manifest")
    return files


def _open_pending_ledger(directory: Path) -> Journal:
    """Open the ledger of hashes recorded before each write, which identifies files after an interrupted run."""
    return open_ledger(directory / CACHE_DIRNAME, "pending files")


def _list_edited_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return those of `names` that exist in `directory` with content that polycone did not write."""
    known_hashes = set(_open_pending_ledger(directory).read())
    if (directory / MANIFEST_FILENAME).exists():
        known_hashes.update(read_manifest(directory).values())
    return [name for name in names if (directory / name).exists() and hash_file(directory / name) not in known_hashes]


def _check_overwrite(directory: Path, kind: str, names: Sequence[str]) -> None:
    if any((directory / name).exists() for name in METADATA_FILES) and kind not in ("harden", "repair"):
        raise InputError(f"{directory} holds a model; write the report to another directory")
    for name in _list_edited_files(directory, names):
        raise InputError(f"{directory / name} was not written by polycone, or was edited; use another directory")
    if (directory / REPORT_FILENAME).exists() and (stored_kind := load_report(directory).kind) != kind:
        raise InputError(f"{directory} holds the report of `polycone {stored_kind}`; use another directory")
    if (directory / MANIFEST_FILENAME).exists() and not set(names) <= read_manifest(directory).keys():
        raise InputError(f"{directory} holds the results of another polycone command; use another directory")


@contextmanager
def lock_output_directory(
    path: StrPath | None, kind: str, filenames: Sequence[str] = REPORT_FILES
) -> Iterator[Path | None]:
    """Validate and lock the directory `path`, where the command `kind` will write `filenames`.

    Yields:
        The cache directory inside it, or None if `path` is None.

    Raises:
        InputError: The directory is locked or not writable, or holds a model, edited files or another command's result.
    """
    if path is None:
        yield None
        return
    directory = validate_output_directory(path)
    _check_overwrite(directory, kind, filenames)
    with lock_directory(directory / CACHE_DIRNAME / "lock", directory):
        for name in (*filenames, MANIFEST_FILENAME):
            remove_partial_outputs(directory / name)
        yield directory / CACHE_DIRNAME


def write_files(
    output_directory: StrPath, kind: str, texts: Mapping[str, str], other_hashes: Mapping[str, str] | None = None
) -> None:
    """Write `texts`, by filename, to `output_directory`, then a manifest of them and of `other_hashes`.

    Raises:
        InputError: The directory holds a model, edited files, or the result of a command other than `kind`.
    """
    directory = validate_output_directory(output_directory)
    _check_overwrite(directory, kind, list(texts))
    _write_with_manifest(directory, texts, other_hashes or {})


def rewrite_unedited_files(directory: Path, texts: Mapping[str, str]) -> None:
    """Overwrite each file in `directory` that `texts` names, unless it is missing or the user edited it."""
    edited = _list_edited_files(directory, texts)
    if unedited := {name: text for name, text in texts.items() if name not in edited and (directory / name).exists()}:
        other_hashes = {name: hash_text(text) for name, text in texts.items() if name not in unedited}
        _write_with_manifest(directory, unedited, other_hashes)


def remove_unedited_files(directory: Path, names: Sequence[str]) -> None:
    """Delete each of `names` in `directory` whose content polycone wrote."""
    for name in set(names) - set(_list_edited_files(directory, names)):
        (directory / name).unlink(missing_ok=True)


def _write_with_manifest(directory: Path, texts: Mapping[str, str], other_hashes: Mapping[str, str]) -> None:
    hashes = {name: hash_text(text) for name, text in texts.items()}
    pending = _open_pending_ledger(directory)
    for name, text in texts.items():
        pending.append(hashes[name])
        write_atomic(directory / name, text)
    manifest = {"schema_version": SCHEMA_VERSION, "files": {**hashes, **other_hashes}}
    write_atomic(directory / MANIFEST_FILENAME, json.dumps(manifest, indent=2) + "\n")
    pending.discard()
    if not any((directory / CACHE_DIRNAME).iterdir()):
        (directory / CACHE_DIRNAME).rmdir()


def save_report(report: Report, output_directory: StrPath, other_hashes: Mapping[str, str] | None = None) -> None:
    """Write the files of `report` to `output_directory`. See `write_files` for `other_hashes` and errors."""
    write_files(output_directory, report.kind, render_report_files(report), other_hashes)


def render_report_files(report: Report) -> dict[str, str]:
    """Return the text of each output file of `report`, by filename."""
    return dict(zip(REPORT_FILES, (dump_result(report), render_page(report), render_card(report)), strict=True))
