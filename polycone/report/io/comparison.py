"""Compare saved reports."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.core.version import SCHEMA_VERSION
from polycone.report.comparison import Comparison, LabelledRun, compare_runs
from polycone.report.io.directory import lock_output_directory, write_files
from polycone.report.render.page import render_comparison
from polycone.report.schema import Report
from polycone.research.organisation import summarise_organisation


def compare(reports: Sequence[Report]) -> Comparison:
    """Return the rates of `reports` on their shared prompts, and each one's paired differences from the first.

    Raises:
        InputError: There are fewer than two reports, one has no evaluation, or they share no prompts.
    """
    if len(reports) < 2:
        raise InputError(f"compare needs at least two reports, got {len(reports)}")
    name_counts = Counter(report.provenance.model for report in reports)
    runs = []
    for number, report in enumerate(reports, 1):
        provenance = report.provenance
        label = provenance.model if name_counts[provenance.model] == 1 else f"{provenance.model} ({number})"
        if report.evaluation is None:
            raise InputError(f"the report on {label} holds no evaluation; use one from `audit` or `eval`")
        settings = {**asdict(report.evaluation.settings), "dtype": provenance.dtype, "device": provenance.device}
        organisation = summarise_organisation(report.geometry, report.causal)
        if report.geometry:
            settings["geometry's pairs"] = report.geometry.pairs
        runs.append(LabelledRun(label, provenance.parameters, settings, report.evaluation.outcomes, organisation))
    return compare_runs(runs)


def save_comparison(comparison: Comparison, output_directory: StrPath, command: str) -> None:
    """Write `comparison`, made by `command`, to `output_directory`. Raises InputError as `lock_output_directory`."""
    texts = {
        "compare.json": json.dumps({"schema_version": SCHEMA_VERSION, **asdict(comparison)}),
        "compare.html": render_comparison(comparison, command),
    }
    with lock_output_directory(output_directory, "compare", list(texts)):
        write_files(output_directory, "compare", texts)
