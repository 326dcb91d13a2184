"""Audit six models, compare geometry and mechanism against size, and save the plots. An interrupted run resumes."""

import argparse
import base64
from pathlib import Path

import polycone
from benchmarks.timing import POLYCONE_COMMAND, run_process
from polycone.report.render.causal_tables import build_organisation_tables
from polycone.report.render.plots import plot_scaling

MODELS = [
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-4.0-350m",
    "allenai/OLMo-2-0425-1B-Instruct",
]
OPTIONS = ["--stages", "geometry,evaluation,causal", "--thorough", "--decoding", "plain", "--max-new-tokens", 24]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
output_directory = parser.parse_args().out
report_directories = [output_directory / name.rpartition("/")[2] for name in MODELS]
for name, directory in zip(MODELS, report_directories, strict=True):
    if not (directory / "report.json").exists():
        run_process(*POLYCONE_COMMAND, "audit", name, *OPTIONS, "--out", directory)
comparison = polycone.compare([polycone.load_report(directory) for directory in report_directories])
for table in build_organisation_tables(comparison.models):
    print(*(" | ".join(row) for row in (table.header, *table.rows)), sep="\n")
for name, plot in zip(("dimensionality", "mechanism"), plot_scaling(comparison), strict=True):
    (output_directory / f"{name}.svg").write_bytes(base64.b64decode(plot.source.partition(",")[2]))
