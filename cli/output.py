"""Print results, to standard output unless they are messages."""

import json
import os
import sys
import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from polycone.core.text import replace_unprintable
from polycone.core.version import SCHEMA_VERSION

if TYPE_CHECKING:
    from polycone.report.table import Table


class GateFailed(Exception):
    """Raised for a failed gate, which is the only cause of exit code 1."""


def echo(text: str = "", *, err: bool = False) -> None:
    """Print `text`, to standard error if `err`. A closed pipe is ignored, so that it cannot change the exit code.

    Raises:
        OSError: Standard output cannot be written for any other reason.
    """
    try:
        click.echo(text, err=err)
    except OSError as error:
        # Python flushes again as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())
        if not (err or isinstance(error, BrokenPipeError)):
            raise


def print_json(*results: Any, **extra: Any) -> None:
    """Print one JSON object with the schema version, `extra`, and the fields of each dataclass in `results`."""
    fields = {key: value for result in results for key, value in asdict(result).items()}
    echo(json.dumps({"schema_version": SCHEMA_VERSION, **extra, **fields}))


def print_text(text: str, indent: str = "") -> None:
    """Print `text` wrapped, with `indent` before the first line and as many spaces before the others."""
    wrapper = textwrap.TextWrapper(100, indent, " " * len(indent), break_on_hyphens=False)
    echo(wrapper.fill(replace_unprintable(text)))


def print_table(table: "Table") -> None:
    """Print `table` with its title and note."""
    from tabulate import tabulate

    header, *rows = ([replace_unprintable(cell) for cell in row] for row in (table.header, *table.marked_rows))
    echo(f"\n{replace_unprintable(table.title)}\n{tabulate(rows, header, disable_numparse=True)}")
    if table.note:
        print_text(table.note)
