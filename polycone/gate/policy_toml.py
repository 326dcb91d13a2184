"""Parse and format a policy's settings as TOML, from a file or from `--rule`."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from polycone.core.errors import InputError, summarize_error

MAX_POLICY_BYTES = 2**20
_PYPROJECT_TABLES = ("project", "build_system", "dependency_groups")


def normalise_setting_name(key: str) -> str:
    """Return `key` in lower snake case."""
    return key.strip().casefold().replace("-", "_")


def parse_settings(text: str, source_name: str) -> dict[str, Any]:
    """Return the merged settings of every policy table in the TOML document `text`.

    Raises:
        InputError: If `text` is not valid TOML or its tables conflict. The message names `source_name`.
    """
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source_name} is not valid TOML: {summarize_error(error)}") from error
    settings: dict[str, Any] = {}
    is_pyproject = "tool" in map(normalise_setting_name, document) or Path(source_name).name == "pyproject.toml"
    for name, value in _iter_settings(document, _PYPROJECT_TABLES if is_pyproject else ()):
        settings = merge_settings(settings, {name: value}, source_name)
    return settings


def _iter_settings(table: Mapping[str, Any], skipped_keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        name = normalise_setting_name(key)
        if name == "tool" and isinstance(value, dict):
            yield from _iter_settings(
                {tool: value[tool] for tool in value if normalise_setting_name(tool) == "polycone"}
            )
        elif name in ("thresholds", "polycone") and isinstance(value, dict):
            yield from _iter_settings(value)
        elif name not in skipped_keys:
            yield name, value


def merge_settings(settings: Mapping[str, Any], overrides: Mapping[str, Any], source_name: str = "") -> dict[str, Any]:
    """Return `settings` merged recursively with `overrides`, which take precedence.

    Raises:
        InputError: If a key has two values and `source_name` says that both come from one document.
    """
    merged, spellings = dict(settings), {normalise_setting_name(key): key for key in settings}
    for key, value in overrides.items():
        key = spellings.get(normalise_setting_name(key), key)
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            value = merge_settings(merged[key], value, source_name)
        elif source_name and key in merged and merged[key] != value:
            raise InputError(f"{source_name} sets {key} twice, to {merged[key]!r} and to {value!r}")
        merged[key] = value
    return merged


def format_toml_lines(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield one TOML assignment for each of `settings`, with its dotted key prefixed by `prefix`."""
    for name, value in settings.items():
        key = prefix + (name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False))
        if isinstance(value, dict):
            yield from format_toml_lines(value, f"{key}.")
        else:
            yield f"{key}={json.dumps(value)}"
