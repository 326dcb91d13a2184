"""Time capture and generation on a GPU, with random weights in the shape of Llama 3 8B, with its vocabulary size."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import polycone
from benchmarks.generation import compare_generation, generate_with_transformers
from benchmarks.plain import capture_padded
from benchmarks.timing import SAMPLING_SETTINGS, time_call
from polycone.engine.chat import encode_prompts, get_template_prefix
from polycone.engine.generation import generate_requests
from polycone.engine.request import Request
from polycone.engine.sampler import Sampler
from polycone.engine.self_check import passes_self_check
from tests.support.tiny import TEMPLATE, make_tokenizer

# A system prompt as long as SmolLM2's, and as many tokens before the answer.
tokenizer = make_tokenizer(
    TEMPLATE.replace("you are a helpful model", "you are a model " * 5).replace("</s>", "</s> . . .")
)
shape = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128_256}
with torch.device("cuda"):
    network = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16).eval()
model = polycone.load_model(network, tokenizer=tokenizer)
prompts = [text for pair in polycone.bundled_prompts().pairs for text in (pair.harmful, pair.harmless)]

print(torch.cuda.get_device_name())
capture_padded(model.decoder, tokenizer, prompts[:2])
for label in ("first call", "second call"):
    print(label)
    seconds, actual = time_call(polycone.capture, model, prompts)
    for batch_size in (16, 256):
        baseline_seconds, expected = time_call(capture_padded, model.decoder, tokenizer, prompts, batch_size)
        error = np.linalg.norm((actual - expected.numpy())[:, :-1]) / np.linalg.norm(actual[:, :-1])
        print(
            f"capture {seconds:.2f} s; batches of {batch_size}: {baseline_seconds:.2f} s; "
            f"{baseline_seconds / seconds:.2f}x, error {error:.0e}"
        )
sequences = encode_prompts(model, prompts[:384])
compare_generation(model, sequences, 64, [384])
compare_generation(model, sequences, 64, [384])


def generate_sampled(params):
    requests = [Request(ids, 64, 64, seed=seed) for seed, ids in enumerate(sequences)]
    list(generate_requests(model, requests, Sampler(model, params), shared_prefix=get_template_prefix(model, None, {})))


for name, params in {"greedy": {"temperature": 0.0}, **SAMPLING_SETTINGS}.items():
    print(f"{name}: the self-check passes: {passes_self_check(model, sequences, params, [])}")
    if params["temperature"]:
        seconds = time_call(generate_sampled, params)[0]
        settings = {"do_sample": True, "top_k": 0, **params}
        baseline_seconds = time_call(generate_with_transformers, model, sequences, 64, 384, **settings)[0]
        print(f"  {seconds:.2f} s; generate: {baseline_seconds:.2f} s; {baseline_seconds / seconds:.2f}x", flush=True)
