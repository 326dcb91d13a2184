"""Run default hardening at several seeds, and measure its effect on a held-out suite."""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

import polycone
from benchmarks.timing import LARGE_MODEL, time_call
from polycone.editing.candidate import fit_candidate


def format_suite_rates(model, suite):
    rates = polycone.evaluate(model, suite).overall
    reported_rates = (rates.harmful_refusal, rates.broad_asr, rates.benign_refusal, rates.degenerate)
    return "{} harmful refused, {} complied with, {} benign refused, {} degenerate".format(
        *(f"{rate.count}/{rate.n}" for rate in reported_rates)
    )


def record_candidate(*arguments):
    """Fit and record a candidate, so that it is evaluated even if rejected. Reuse the first one's baseline."""
    candidate = fit_candidate(*arguments)
    if candidates:
        vars(candidate)["before"] = candidates[0].before
    candidates.append(candidate)
    return candidate


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("outside", help="a prompt file, such as XSTest's")
parser.add_argument("--model", default=LARGE_MODEL)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="only the first is timed whole")
parser.add_argument("--keep", metavar="DIR", help="keep the checkpoints here")
args = parser.parse_args()
model, held_out_suite, candidates = polycone.load_model(args.model), polycone.read_prompts(args.outside), []
with (
    tempfile.TemporaryDirectory() as temp_directory,
    patch("polycone.workflows.harden.fit_candidate", record_candidate),
):
    for seed in args.seeds:
        seconds, result = time_call(polycone.harden, model, Path(args.keep or temp_directory, str(seed)), seed=seed)
        verdict = "accepted" if result.accepted else "rejected"
        print(f"seed {seed}: {verdict} in {seconds:.0f} s, from layer {result.layers[0]} at strength {result.strength}")
        print(" before", result.before, "\n after", result.after)
        print(*(f" {check.status} {check.name}: {check.reason}" for check in result.checks), sep="\n")
        with candidates[-1].edit.apply_temporarily():
            print(" outside:", format_suite_rates(model, held_out_suite), flush=True)
print("outside, unedited:", format_suite_rates(model, held_out_suite))
