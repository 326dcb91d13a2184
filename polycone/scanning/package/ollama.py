"""Compare the files that Ollama reads: a Modelfile, and a Hub repository's `system`, `template` and `params`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.file_roles import is_ollama_file
from polycone.core.errors import InputError
from polycone.core.text import format_truncated_list
from polycone.scanning.results import OLLAMA_CHANGE, WEIGHT_FILES, PackageFinding

_MAX_BYTES = 2**20
_UNPARSED = "unparsed text"
_WEIGHT_SOURCES = ("FROM", "ADAPTER", "DRAFT", _UNPARSED)
_DIRECTIVE = re.compile(
    r"#[^\n]*"
    r"|(?P<name>FROM|ADAPTER|DRAFT|SYSTEM|TEMPLATE|LICENSE|RENDERER|PARSER|REQUIRES|MESSAGE|PARAMETER)[ \t]+"
    r"(?:(?:(?<=MESSAGE )|(?<=PARAMETER ))[ \t]*(?P<key>\w+)[ \t]+)?"
    r'(?:"""(?P<block>.*?)"""[ \t]*$|"(?!"")(?P<quoted>.*?)"[ \t]*$|(?P<bare>[^"\s][^\n]*))'
    r"|(?P<unparsed>\S.*)",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)


def check_ollama_files(checkpoint: Checkpoint, base: Checkpoint | None) -> Iterator[PackageFinding]:
    """Yield findings for directives that load unscanned weights, and for those that differ from the ones of `base`.

    A finding names the file and the directive, never its text, which may be private.

    Raises:
        InputError: A file is larger than 1 MiB.
    """
    directives, base_directives = _read_directives(checkpoint), _read_directives(base) if base else {}
    if sources := [key for key in directives if key[1] in _WEIGHT_SOURCES]:
        is_inherited = (
            base is not None
            and all(directives[key] == base_directives.get(key) for key in sources)
            and base.weight_hashes == checkpoint.weight_hashes
            and base.file_hashes == checkpoint.file_hashes
            and base.directory == checkpoint.directory  # a relative path names other files elsewhere
        )
        reason = f"Ollama could load weights that were not scanned: {_format_keys(sources)}"
        yield PackageFinding(WEIGHT_FILES, "suspicious", reason, is_inherited)
    keys = sorted(directives.keys() | base_directives.keys())
    if base and (changed := [key for key in keys if directives.get(key) != base_directives.get(key)]):
        reason = f"Ollama's settings differ from the base's: {_format_keys(changed)}"
        yield PackageFinding(OLLAMA_CHANGE, "undecided", reason)


def _format_keys(keys: list[tuple[str, str]]) -> str:
    return format_truncated_list([f"{directive} in {name}" for name, directive in keys])


def _read_directives(checkpoint: Checkpoint) -> dict[tuple[str, str], list[str]]:
    """Return values by file name and directive, omitting a FROM or ADAPTER that names the scanned weights."""
    files = [checkpoint.directory / name for name in checkpoint.listing if is_ollama_file(name)]
    if checkpoint.base and not files:
        return _read_directives(checkpoint.base)
    directives = defaultdict(list)
    for file in (file for file in files if file.is_file()):
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(f"{file} is larger than the limit of {_MAX_BYTES >> 20} MiB")
        text = file.read_text("utf-8-sig", "surrogateescape")
        if "modelfile" not in file.name.lower():
            directives[file.name, "the text"].append(text)
            continue
        for name, value in _parse_modelfile(text):
            owner = {"FROM": checkpoint.base or checkpoint, "ADAPTER": checkpoint.base and checkpoint}.get(name)
            if not (owner and os.path.abspath(checkpoint.directory / value) in _list_scanned_paths(owner)):
                directives[file.name, name].append(value)
    return directives


def _list_scanned_paths(checkpoint: Checkpoint) -> list[str]:
    directories = [] if checkpoint.packaging == "gguf" else [checkpoint.directory]
    return [os.path.abspath(path) for path in (*checkpoint.shards, *directories)]


def _parse_modelfile(text: str) -> Iterator[tuple[str, str]]:
    """Everything from the first syntax error onwards is one `_UNPARSED` directive."""
    for match in _DIRECTIVE.finditer(text):
        if match["unparsed"]:
            yield _UNPARSED, match["unparsed"]
        elif match["name"]:
            value = match["block"] or match["quoted"] or (match["bare"] or "").strip()
            yield match["name"].upper(), f"{match['key']} {value}" if match["key"] else value
