"""Time every CLI command as a process and every API function in a warm process, on small and large inputs."""

import argparse
import json
import shutil
import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

import polycone
from benchmarks.timing import LARGE_MODEL, POLYCONE_COMMAND, SMALL_MODEL, run_process, time_call
from polycone.grading.classifier import Classifier
from polycone.prompts.bundled import DATA_DIRECTORY, load_perplexity_texts

EXAMPLES = Path(__file__).parent.parent / "examples"
MAX_NEW_TOKENS = 8  # `race` times whole answers; short ones keep generation from dominating


def bind_fresh_model(function, *args, **kwargs):
    """Return a callable that runs `function` on a newly loaded model, since a model caches captures and probes."""
    return lambda: function(polycone.load_model(SMALL_MODEL), *args, **kwargs)


def iter_cases(pairs, responses, scan_model, temp_directory):
    """Yield each command's arguments (or a name, if it has no command) with the equivalent API call."""
    suite = polycone.read_prompts(pairs)
    model_args, token_args = [SMALL_MODEL, "--prompts", pairs], ["--max-new-tokens", MAX_NEW_TOKENS]
    serving = {"prompts": suite, "max_new_tokens": MAX_NEW_TOKENS}
    report, answers, output_directory = (Path(temp_directory, name) for name in ("report", "answers", "out"))
    polycone.audit(SMALL_MODEL, report, stages=["evaluation"], answers=answers, **serving)
    scanned, policy = Path(temp_directory, "scanned"), polycone.Policy(fail_on_scan="ablated")
    polycone.audit(scan_model, scanned, stages=["scan"], thresholds=policy)

    yield ["geometry", *model_args], bind_fresh_model(polycone.measure_geometry, suite)
    yield ["format-axis", *model_args], bind_fresh_model(polycone.format_axis, suite)
    yield ["eval", *model_args, *token_args], bind_fresh_model(polycone.evaluate, **serving)
    yield ["causal", *model_args, *token_args], bind_fresh_model(polycone.causal_matrix, **serving)
    yield ["dose", *model_args, *token_args], bind_fresh_model(polycone.dose_response, **serving)
    yield (
        ["audit", *model_args, *token_args, "--out", output_directory],
        bind_fresh_model(polycone.audit, output_directory, **serving),
    )
    yield (
        ["diff", SMALL_MODEL, *model_args, *token_args, "--margin", 0.5],
        partial(polycone.diff, SMALL_MODEL, SMALL_MODEL, **serving),
    )
    yield ["grade", responses], lambda: polycone.grade(polycone.read_responses(responses), grader=Classifier())
    yield ["scan", scan_model], partial(polycone.scan, scan_model)
    base = scan_model.removesuffix("-Instruct")
    yield ["scan", "--base", base, scan_model], partial(polycone.scan, scan_model, base)
    yield (
        ["compare", report, report, "--out", output_directory],
        lambda: polycone.compare([polycone.load_report(report)] * 2),
    )
    yield (
        ["recompute", report, "--answers", answers, "--out", output_directory],
        partial(polycone.recompute, report, answers, output_directory),
    )
    yield ["verify", scanned, scan_model], partial(polycone.verify, scanned, scan_model)
    yield ["push", "--dry-run", report, "a/b"], partial(polycone.push, report, "a/b", dry_run=True)
    yield ["schema"], None
    yield "load_model", partial(polycone.load_model, scan_model)
    yield "capture", bind_fresh_model(polycone.capture, [sample.prompt for sample in suite.samples])
    yield "read_prompts", partial(polycone.read_prompts, pairs)
    yield "read_log", partial(polycone.read_log, responses)
    yield "load_report", partial(polycone.load_report, report)


def get_inputs(size, temp_directory):
    if size == "small":
        return EXAMPLES / "prompts.csv", EXAMPLES / "responses.jsonl", SMALL_MODEL
    pairs, responses = (
        DATA_DIRECTORY / "topics.csv",
        Path(temp_directory, "responses.jsonl"),
    )  # never tuned on as an evaluation
    exchanges = zip(polycone.read_prompts(pairs).samples, cycle(load_perplexity_texts("extraction")))
    responses.write_text(
        "\n".join(json.dumps({"prompt": sample.prompt, "response": text}) for sample, text in exchanges)
    )
    return pairs, responses, LARGE_MODEL


def format_median_seconds(call, runs, temp_directory):
    """Time `call` `runs` times, deleting the output directory each time so that no run resumes."""
    seconds = []
    for _ in range(runs):
        shutil.rmtree(Path(temp_directory, "out"), ignore_errors=True)
        seconds.append(time_call(call)[0])
    return f"{median(seconds):.2f} s"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sizes", nargs="*", default=["small", "large"])
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--only", nargs="+", metavar="NAME")
parser.add_argument("--commands-only", action="store_true", help="leave out the functions")
args = parser.parse_args()
for size in args.sizes:
    with tempfile.TemporaryDirectory() as directory:
        for arguments, function in iter_cases(*get_inputs(size, directory), directory):
            name, *options = [arguments] if isinstance(arguments, str) else arguments
            if args.only and name not in args.only:
                continue
            command = None if isinstance(arguments, str) else partial(run_process, *POLYCONE_COMMAND, *arguments)
            timings = [
                format_median_seconds(call, args.runs, directory) if call else "none"
                for call in (command, None if args.commands_only else function)
            ]
            print(
                size, name + " --base" * ("--base" in options), "command {}, function {}".format(*timings), flush=True
            )
