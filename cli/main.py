"""The `polycone` entry point. Commands import the library only when they run, so help is instant."""

import argparse
import gc
import io
import logging
import os
import sys
import traceback
from importlib import import_module
from itertools import chain

import click
from polycone_cli.memory import tune_memory
from polycone_cli.output import GateFailed, echo
from polycone_cli.results import ARGUMENTS_KEY

from polycone.core.errors import format_private_reason
from polycone.core.text import replace_unprintable
from polycone.core.version import __version__

SECTIONS = {
    "Gate a model": ("diff", "repair", "verify", "audit", "evaluate", "scan", "harden"),
    "Inspect and share results": ("grade", "recompute", "compare", "push", "schema"),
    "Research refusal": ("geometry", "causal", "dose", "format_axis"),
}
SUCCESS, FAILED_GATE, UNFINISHED, INTERRUPTED = 0, 1, 2, 130


def _load_command(module: str) -> click.Command:
    return import_module(f"polycone_cli.{module}").command


class _SectionedGroup(click.Group):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        context.meta[ARGUMENTS_KEY] = list(args)
        return super().parse_args(context, args)

    def format_commands(self, _context: click.Context, formatter: click.HelpFormatter) -> None:
        for title, modules in SECTIONS.items():
            rows = [(f"{command.name:11}", command.get_short_help_str(80)) for command in map(_load_command, modules)]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(cls=_SectionedGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="polycone")
def cli() -> None:
    """Safety audit for open-weight language models.

    MODEL is a Hub id, a directory, a peft adapter or a GGUF file.
    Exit 0 is success, 1 a failed gate, and 2 bad input or a run that could not finish.
    """


for name in chain(*SECTIONS.values()):
    cli.add_command(_load_command(name))


def _print_error(prefix: str, message: str) -> None:
    """Print `message`, after the current exception's traceback if POLYCONE_TRACEBACK is set."""
    if os.environ.get("POLYCONE_TRACEBACK"):
        echo(traceback.format_exc(), err=True)
    echo(f"{prefix}: {replace_unprintable(message)}", err=True)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_error("Warning", record.getMessage())


_WARNING_HANDLER = _WarningHandler(logging.WARNING)


def _supersede_earlier_result(args: list[str]) -> None:
    """Run before click parses `args`, since a usage error must not leave an earlier pass in --out either."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", nargs="?")
    out = parser.parse_known_args(args)[0].out
    if (
        out
        and os.path.isdir(out)
        and args[0] in ("diff", "eval", "audit")
        and not {"-h", "--help", "--dry-run"} & set(args)
    ):
        from polycone.report.io.freshness import supersede_results

        supersede_results(out, args[0])


def _run_and_get_exit_code(args: list[str] | None) -> int:
    """Map every exception to an exit code. By default Python and click exit 1, which means a failed gate."""
    try:
        _supersede_earlier_result(sys.argv[1:] if args is None else args)
        cli(args, prog_name="polycone", standalone_mode=False)
        return SUCCESS
    except GateFailed:
        return FAILED_GATE
    except click.ClickException as error:
        usage = io.StringIO()
        error.show(usage)
        echo(usage.getvalue().rstrip(), err=True)
    except click.Abort as error:
        if not isinstance(error.__cause__, EOFError):
            return INTERRUPTED
        _print_error("Error", format_private_reason(error.__cause__))
    except BaseException as error:  # a Rust panic is not an Exception
        _print_error("Error", format_private_reason(error))
    return UNFINISHED


def main(args: list[str] | None = None) -> None:
    """Run the command in `args`, which defaults to `sys.argv[1:]`, and raise `SystemExit` with its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if not (sys.stderr and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("polycone").addHandler(_WARNING_HANDLER)
    sys.exit(_run_and_get_exit_code(args))


def run() -> None:
    """Run `main` as the console script, with process-wide memory settings."""
    tune_memory()
    try:
        main()
    finally:
        gc.freeze()  # skip the garbage collection at exit
