"""Timing and memory helpers shared by the benchmarks."""

import os
import resource
import subprocess
import sys
import time
from statistics import median

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLING_SETTINGS = {
    "as Qwen ships": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    "top-p alone": {"temperature": 1.0, "top_p": 0.9},
}
os.environ["POLYCONE_CACHE"] = ""  # a timed diff must not reuse its base's results
POLYCONE_COMMAND = [sys.executable, "-m", "polycone_cli"]


def time_call(function, *args, **kwargs):
    """Return the wall-clock seconds and the result of `function(*args, **kwargs)`."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def time_median(function, *args):
    """Return the median seconds of three calls of `function(*args)`, and the last result."""
    runs = [time_call(function, *args) for _ in range(3)]
    return median(seconds for seconds, _ in runs), runs[-1][1]


def get_peak_rss_gib():
    """Return this process's peak resident memory in GiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run_process(*command):
    """Run `command` and return its seconds and peak resident GiB. Exits if the command fails."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [str(argument) for argument in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed with status {status}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20
