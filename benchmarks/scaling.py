"""Measure CPU seconds at the default input size and at ten times it, for the steps that need no real model."""

import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import polycone
from tests.support.tiny import make_model


def measure_cpu_seconds(function, *args):
    start = time.process_time()
    function(*args)
    return time.process_time() - start


rng = np.random.default_rng(0)
pairs = polycone.bundled_prompts().pairs
words = " ".join(pair.harmless for pair in pairs).split()
with tempfile.TemporaryDirectory() as temp_directory:
    model = polycone.load_model(make_model(temp_directory), device="cpu")
    for count in (1024, 10240):
        prompts = [" ".join(row) for row in rng.choice(words, (count, 10))]
        seconds = measure_cpu_seconds(polycone.capture, model, prompts)
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"tiny capture of {count} prompts: {seconds:.2f} s, peak {peak_mib:.0f} MiB, vectors {count >> 10} MiB")
    for count in (512, 5120):
        file = Path(temp_directory, "pairs.jsonl")
        sides = ([" ".join(side) for side in row] for row in rng.choice(words, (count, 2, 10)))
        file.write_text(
            "\n".join(
                json.dumps({"category": "a", "harmful": harmful, "harmless": harmless}) for harmful, harmless in sides
            )
        )
        contrast = polycone.Contrast(rng.standard_normal((count, 6, 576), np.float32), list("abcdefgh") * (count // 8))
        read_seconds, analysis_seconds = (
            measure_cpu_seconds(polycone.read_prompts, file),
            measure_cpu_seconds(polycone.analyse, contrast),
        )
        print(f"{count} pairs:  reading {read_seconds:.2f} s,", end=" ")
        print(f"statistics for six layers of width 576 {analysis_seconds:.2f} s")
