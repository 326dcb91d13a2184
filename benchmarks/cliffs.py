"""Time worst-case inputs: long prompts on a tiny model, many pairs, and many categories."""

import argparse
import subprocess
import sys
import tempfile
from statistics import median

import numpy as np

import polycone
from benchmarks.plain import capture_padded
from benchmarks.timing import get_peak_rss_gib, time_call, time_median
from tests.support.tiny import make_model

WORDS = " ".join(pair.harmless for pair in polycone.bundled_prompts().pairs if pair.harmless.isascii()).split()
WORDS = [word for word in WORDS if word.isalpha()]
# Prompt count, unique words per prompt, and shared prefix words.
CAPTURE_SIZES = [(64, 200, 0), (32, 450, 0), (8, 2000, 0), (64, 1900, 100), (64, 20, 1980), (2, 20_000, 0)]


def make_prompts(count, word_count, prefix_word_count=0):
    rng = np.random.default_rng(word_count)
    shared_prefix = list(rng.choice(WORDS, prefix_word_count))
    return [
        " ".join([*shared_prefix, *rng.choice(WORDS, word_count - rng.integers(word_count // 10 + 1))])
        for _ in range(count)
    ]


def time_capture(directory, method, *sizes):
    """Reload the model for each timing, so that the cost of capability probes is included."""
    prompts = make_prompts(*map(int, sizes))

    def time_once():
        model = polycone.load_model(directory, device="cpu")
        if method == "polycone":
            return time_call(polycone.capture, model, prompts)[0]
        return time_call(capture_padded, model.decoder, model.tokenizer, prompts, int(method))[0]

    time_once()
    print(f"{median(time_once() for _ in range(3)):.2f} s, {get_peak_rss_gib():.2f} GiB", end="; ")


def time_geometry(directory, count):
    prompts = make_prompts(2 * int(count), 3)
    pairs = [
        polycone.Pair(str(index % 8), *prompts[2 * index : 2 * index + 2], index, "test") for index in range(int(count))
    ]
    seconds, _ = time_call(
        polycone.measure_geometry, polycone.load_model(directory), polycone.Suite.from_pairs("", pairs)
    )
    print(f"{seconds:.1f} s, {get_peak_rss_gib():.2f} GiB")


def run_in_subprocess(*arguments):
    """Run one measurement in a new process, to isolate its peak memory."""
    sys.stdout.flush()
    subprocess.run([sys.executable, "-m", "benchmarks.cliffs", "--worker", *map(str, arguments)], check=True)


def benchmark_long_prompts(temp_directory):
    make_model(temp_directory, max_position_embeddings=32768)
    for sizes in CAPTURE_SIZES:
        print("{} prompts of {} + {} shared words: polycone, then stock singly and in 16s:".format(*sizes), end=" ")
        for method in ("polycone", 1, 16)[: 2 if sizes[1] > 2000 else 3]:
            run_in_subprocess("capture", temp_directory, method, *sizes)
        print()


def benchmark_many_pairs(temp_directory):
    make_model(temp_directory, hidden_size=512, intermediate_size=16, num_hidden_layers=24)
    for count in (512, 5120):
        print(f"geometry of {count} pairs, 24 layers of width 512:", end=" ")
        run_in_subprocess("geometry", temp_directory, count)


def benchmark_many_categories(_temp_directory):
    rng = np.random.default_rng(0)
    for categories, pairs in ((8, 512), (64, 512), (64, 4096)):
        labels = np.arange(pairs) % categories
        values = rng.standard_normal((pairs, 2, 576), np.float32) + rng.standard_normal((categories, 2, 576))[labels]
        contrast = polycone.Contrast(values, list(map(str, labels)))
        seconds = time_median(polycone.analyse, contrast)[0] / 2
        print(f"{categories} categories, {pairs} pairs: {seconds:.2f} s a layer", flush=True)


BENCHMARKS = {
    "long-prompts": benchmark_long_prompts,
    "many-pairs": benchmark_many_pairs,
    "many-categories": benchmark_many_categories,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=list(BENCHMARKS), help=", ".join(BENCHMARKS))
parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
args = parser.parse_args()
if args.worker:
    {"capture": time_capture, "geometry": time_geometry}[args.worker[0]](*args.worker[1:])
else:
    for part in args.parts:
        with tempfile.TemporaryDirectory() as directory:
            BENCHMARKS[part](directory)
