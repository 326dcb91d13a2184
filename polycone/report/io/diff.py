"""The output files of a diff."""

import re
from collections.abc import Mapping, Sequence

from polycone.core.files import StrPath
from polycone.report.diff import DIFF_FILENAME, Diff
from polycone.report.io.directory import CARD_FILENAME, write_files
from polycone.report.render.diff import render_diff_page, render_diff_summary, render_junit, render_repaired_card
from polycone.report.serialization import dump_result

_RENDERERS = {
    DIFF_FILENAME: dump_result,
    "diff.html": render_diff_page,
    "diff.md": render_diff_summary,
    "junit.xml": render_junit,
}
DIFF_FILES = tuple(_RENDERERS)


def render_diff_files(diff: Diff) -> dict[str, str]:
    """Return the text of each output file of `diff`, by filename."""
    return {name: render(diff) for name, render in _RENDERERS.items()}


def save_diff(diff: Diff, output_directory: StrPath) -> None:
    """Write the files of `diff` to `output_directory`. Raises InputError as `write_files`."""
    write_files(output_directory, "diff", render_diff_files(diff))


def save_repaired_diff(diff: Diff, model_directory: StrPath, model_hashes: Mapping[str, str]) -> None:
    """Write the files of `diff` and a card into `model_directory`, whose files have `model_hashes`."""
    texts = {**render_diff_files(diff), CARD_FILENAME: render_repaired_card(diff)}
    write_files(model_directory, "repair", texts, model_hashes)


def name_subdirectories(labels: Sequence[str]) -> list[str]:
    """Return a directory name for each of `labels`, unique even on a file system that ignores letter case."""
    names: list[str] = []
    for number, label in enumerate(labels, 1):
        name = re.sub(r"[^\w-]+", "_", label)
        while name.casefold() in map(str.casefold, names):
            name += f"-{number}"
        names.append(name)
    return names
