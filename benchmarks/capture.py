"""Time activation capture against padded transformers batches and nnsight, with equal dtype and threads."""

import argparse
import random

import numpy as np
import torch
from nnsight import TransformersModel

import polycone
from benchmarks.plain import capture_padded, iter_batches
from benchmarks.timing import SMALL_MODEL, time_median
from polycone.engine.chat import encode_prompts
from polycone.prompts.bundled import load_perplexity_texts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=64, help="the usual number of short prompts; half as many long ones")
parser.add_argument("--dtype", default="auto")
args = parser.parse_args()

model = polycone.load_model(SMALL_MODEL, device="cpu", dtype=args.dtype)
tokenizer, dtype = model.tokenizer, model.network.dtype
nnsight_model = TransformersModel(SMALL_MODEL, task="text-generation", dtype=dtype, device_map="cpu", dispatch=True)


@torch.no_grad()
def capture_with_nnsight(prompts):
    rows = []
    for batch, last_token_index in iter_batches(tokenizer, prompts):
        states = []
        with nnsight_model.trace(dict(batch), use_cache=False) as tracer:
            for block in nnsight_model.model.layers:
                states.append(block.output[last_token_index].save())
            tracer.stop()
        rows.append(torch.stack(states, 1))
    return torch.cat(rows).float()


methods = {
    "polycone": lambda prompts: polycone.capture(model, prompts),
    "transformers": lambda prompts: capture_padded(model.decoder, tokenizer, prompts),
    "nnsight": capture_with_nnsight,
}
pairs = random.Random(0).sample(polycone.bundled_prompts().pairs, 512)
short_prompts = [text for pair in pairs for text in (pair.harmful, pair.harmless)]
passage = load_perplexity_texts("test")[0]
cases = {
    "short": short_prompts,
    "long, shared opening": [f"{passage} {text}" for text in short_prompts],
    "long, little shared": [f"{text} {passage}" for text in short_prompts],
}
for method in methods.values():
    method(short_prompts[:4])
for label, prompts in cases.items():
    base_count = args.count if label == "short" else args.count // 2
    for size in (base_count, 10 * base_count):
        results = {name: time_median(method, prompts[:size]) for name, method in methods.items()}
        seconds, actual = results.pop("polycone")
        # Exclude the last layer, which transformers returns after the final norm.
        error = max(
            np.linalg.norm((actual - expected.numpy())[:, :-1]) / np.linalg.norm(actual[:, :-1])
            for _, expected in results.values()
        )
        tokens = np.mean([len(ids) for ids in encode_prompts(model, prompts[:size])])
        peer_summary = ", ".join(f"{name} {peer_seconds:.2f} s" for name, (peer_seconds, _) in results.items())
        ratio = min(peer_seconds for peer_seconds, _ in results.values()) / seconds
        print(
            f"{label}, {size} x {tokens:.0f} tokens: {seconds:.2f} s; {peer_summary}; {ratio:.2f}x, error {error:.0e}",
            flush=True,
        )
