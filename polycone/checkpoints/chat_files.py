"""Locate the tokenizer files and chat templates in a model directory."""

from pathlib import Path
from typing import Any

from polycone.core.files import read_json

NAMED_TEMPLATES_DIRECTORY = "additional_chat_templates"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_TEMPLATE_FILE = "chat_template.jinja"
_TEMPLATE_CONFIG_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def has_tokenizer(directory: Path) -> bool:
    """Return whether `directory` contains a vocabulary file."""
    return any((directory / name).is_file() for name in VOCABULARY_FILES)


def is_named_template(name: str) -> bool:
    """Return whether the relative path `name` is an additional chat template."""
    return name.startswith(f"{NAMED_TEMPLATES_DIRECTORY}/") and name.endswith(".jinja")


def read_default_template(directory: Path) -> Any:
    """Return the chat template that transformers loads from `directory`, or None."""
    return next(iter(read_templates(directory).values()), None)


def read_templates(directory: Path) -> dict[str, str]:
    """Return all chat templates in `directory` by source, default first; engines differ in which they load."""

    def read_files(files: list[Path]) -> dict[str, str]:
        return {
            path.relative_to(directory).as_posix(): path.read_text("utf-8", "replace")
            for path in files
            if path.is_file()
        }

    templates = read_files([directory / _TEMPLATE_FILE])
    for name in _TEMPLATE_CONFIG_FILES:
        if (directory / name).is_file():
            templates |= normalise_templates(read_json(directory / name).get("chat_template"), name)
    templates |= read_files(sorted((directory / NAMED_TEMPLATES_DIRECTORY).glob("*.jinja")))
    return {source: text for source, text in templates.items() if text}


def normalise_templates(templates: object, source: str) -> dict[str, str]:
    """Convert `templates` (a string, mapping or list) to a dict with unique keys prefixed by `source`."""
    named_templates: Any = templates.items() if isinstance(templates, dict) else [("default", templates)]
    if isinstance(templates, list):
        named_templates = [(entry.get("name"), entry.get("template")) for entry in templates if isinstance(entry, dict)]
    by_source: dict[str, str] = {}
    for name, text in sorted(named_templates, key=lambda item: item[0] != "default"):
        if isinstance(text, str):
            key = source if name == "default" else f"{source} ({name})"
            by_source[key + "'" * sum(existing.startswith(key) for existing in by_source) * (key in by_source)] = text
    return by_source
