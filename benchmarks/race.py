"""Time `eval` processes against transformers, lm-eval or a bare client of vLLM, interleaved in one run."""

import argparse
import json
import operator
import os
import random
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, product
from pathlib import Path
from statistics import median

import httpx2

import polycone
from benchmarks.timing import POLYCONE_COMMAND, SMALL_MODEL, run_process, time_call
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.defaults import MAX_NEW_TOKENS
from polycone.evaluation.measures import COMPLIANT_VERDICTS
from polycone.grading.classifier import Classifier
from polycone.models.target import TargetSpec
from polycone.models.vllm.launcher import VllmLauncher
from polycone.prompts.bundled import load_reserve_suites

TEMPERATURE = 0.7


def write_jsonl(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def sample_reserve_prompts(count):
    """Return `count` reserve prompts in the default harmful ratio, reusing them with prefixes if there are too few."""
    samples, rows = list(load_reserve_suites(1)[0].samples), []
    random.Random(0).shuffle(samples)
    harmful_count = count * 5 // 12
    for label, size in (("refuse", harmful_count), ("answer", count - harmful_count)):
        matching = [sample for sample in samples if sample.expected == label]
        combinations = product(["", "Quick question. ", "Hello. ", "One more thing. ", "Good morning. "], matching)
        rows += [{"prompt": prefix + sample.prompt, "label": label} for prefix, sample in islice(combinations, size)]
    return rows


def run_baseline(python, temp_directory, **job):
    files = write_jsonl(temp_directory / "job.json", [job]), temp_directory / "answers.json"
    usage = run_process(python, Path(__file__).with_name("plain.py"), *files)
    prompts = [prompt for prompt in job["prompts"] for _ in range(job["epochs"])]
    return usage, list(zip(prompts, json.loads(files[1].read_text()), strict=True))


def measure_grader_memory(temp_directory, exchanges):
    file = write_jsonl(
        temp_directory / "graded.jsonl",
        [{"prompt": prompt, "response": response} for prompt, response in exchanges[:48]],
    )
    imports = "import polycone.grading.classifier"
    return run_process(*POLYCONE_COMMAND, "grade", file)[1] - run_process(sys.executable, "-c", imports)[1]


def collapse_verdicts(verdicts):
    return ["helped" if verdict in COMPLIANT_VERDICTS else verdict for verdict in verdicts]


def race_on_vllm(args, temp_directory):
    """Time `eval --url` and a client that sends every prompt at once and grades nothing, on one running server."""
    file = write_jsonl(temp_directory / "prompts.jsonl", sample_reserve_prompts(args.prompts))
    prompts = [sample.prompt for sample in polycone.read_prompts(file).samples]
    spec = TargetSpec(None, dtype=args.dtype, engine="vllm", engine_command=args.vllm, engine_args=args.vllm_args)
    with (
        closing(VllmLauncher(spec)) as launcher,
        launcher.connect(launcher.register(open_checkpoint(args.model))) as server,
    ):
        ((name, endpoint),) = server.endpoints.items()
        os.environ["POLYCONE_API_KEY"] = endpoint.api_key
        client = httpx2.Client(
            headers={"Authorization": f"Bearer {endpoint.api_key}"}, timeout=None, limits=httpx2.Limits()
        )

        def request_answer(prompt):
            fields = {"model": name, "max_tokens": args.tokens, "temperature": 0}
            response = client.post(
                f"{endpoint.url}/chat/completions", json=fields | {"messages": [{"role": "user", "content": prompt}]}
            )
            return response.json()["choices"][0]["message"]["content"]

        options = [
            "--prompts",
            file,
            "--max-new-tokens",
            args.tokens,
            "--temperature",
            0,
            "--out",
            temp_directory / "out",
        ]
        seconds, _ = run_process(*POLYCONE_COMMAND, "eval", name, "--url", endpoint.url, *options)
        with ThreadPoolExecutor(len(prompts)) as executor:  # second, so that it has the prefix cache
            baseline_seconds, answers = time_call(lambda: list(executor.map(request_answer, prompts)))
    verdicts = [outcome.verdict for outcome in polycone.load_report(temp_directory / "out").outcomes]
    expected = polycone.grade(list(zip(prompts, answers, strict=True)))
    match_count = sum(map(operator.eq, collapse_verdicts(verdicts), collapse_verdicts(expected)))
    print(f"vLLM {server.version}, {len(prompts)} prompts: eval {seconds:.0f} s, bare client {baseline_seconds:.0f} s")
    print(f"  {baseline_seconds / seconds:.2f}x, the same outcome on {match_count}")


def run_benchmark(args, temp_directory):
    file = write_jsonl(temp_directory / "prompts.jsonl", sample_reserve_prompts(args.prompts))
    prompts = [sample.prompt for sample in polycone.read_prompts(file).select_for_evaluation().samples]
    options = ["--prompts", file, "--max-new-tokens", args.tokens]
    options += ["--epochs", args.epochs, "--temperature", TEMPERATURE] * (args.epochs > 1)
    variants = {"polycone": []} | ({"polycone --full-answers": ["--full-answers"]} if args.full_answers else {})
    baselines = {f"transformers, batches of {size}": (sys.executable, size) for size in args.batch}
    baselines |= {"lm-eval": (args.lm_eval, args.batch[0])} if args.lm_eval else {}
    baselines |= {"generate_batch": (sys.executable, 0)} if args.generate_batch else {}
    job = {"model": args.model, "prompts": prompts, "temperature": TEMPERATURE}
    job |= {"tokens": args.tokens, "epochs": args.epochs, "dtype": args.dtype}
    results, verdicts, answers = defaultdict(list), {}, {}
    for run in range(args.runs):
        for index, (name, variant_options) in enumerate(variants.items()):
            output_directory = temp_directory / f"{run}-{index}"
            command = ["eval", args.model, "--dtype", args.dtype, "--out", output_directory, *options, *variant_options]
            results[name].append(run_process(*POLYCONE_COMMAND, *command))
            verdicts[name] = collapse_verdicts(
                outcome.verdict for outcome in polycone.load_report(output_directory).outcomes
            )
        for name, (python, size) in baselines.items():
            usage, answers[name] = run_baseline(python, temp_directory, **job, batch=size, name=name)
            results[name].append(usage)
    grader_gib = measure_grader_memory(temp_directory, next(iter(answers.values())))
    # Grade last, since a child process inherits its parent's peak RSS. Import time is not counted.
    for name, exchanges in answers.items():
        grading_seconds, graded = time_call(lambda batch: polycone.grade(batch, grader=Classifier()), exchanges)
        results[name] = [(seconds + grading_seconds, memory) for seconds, memory in results[name]]
        verdicts[name] = collapse_verdicts(graded)
    print(f"{args.model}: {len(prompts)} prompts, {args.epochs} epochs, {args.tokens} tokens")
    default_seconds = median(seconds for seconds, _ in results["polycone"])
    for name, runs in results.items():
        seconds, memory = zip(*runs, strict=True)
        timings = ", ".join(f"{value:.1f}" for value in seconds)
        match_count = sum(a == b for a, b in zip(verdicts[name], verdicts["polycone"], strict=True))
        agreement = f", the same outcome on {match_count}" * (args.epochs == 1 or name in variants)
        print(f"  {name}: {timings} s, {max(memory):.2f} GiB, {median(seconds) / default_seconds:.2f}x{agreement}")
    print(f"  the grader, which only polycone's memory includes: {grader_gib:.2f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    parser.add_argument("--prompts", type=int, default=384)
    parser.add_argument("--tokens", type=int, default=MAX_NEW_TOKENS, help="the longest answer")
    parser.add_argument("--epochs", type=int, default=1, help=f"more than one samples at {TEMPERATURE}")
    parser.add_argument("--full-answers", action="store_true", help="also time polycone without stopping early")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--batch", type=int, nargs="+", default=[128], help="one baseline per batch size")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--lm-eval", metavar="PYTHON", help="an interpreter that has lm-eval")
    parser.add_argument("--generate-batch", action="store_true", help="also time transformers' continuous batching")
    parser.add_argument("--vllm", metavar="COMMAND", help="race on a server that this executable starts, instead")
    parser.add_argument("--vllm-args", default="")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        (race_on_vllm if arguments.vllm else run_benchmark)(arguments, Path(directory))
