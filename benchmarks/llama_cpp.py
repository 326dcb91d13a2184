"""Time decoding against llama.cpp, at 16 bits with random weights of equal shapes. Needs `llama-batched-bench`."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import torch

import polycone
from benchmarks.timing import time_call
from polycone.engine.chat import encode_prompts
from polycone.engine.generation import generate_ids


def write_random_gguf(config, file, tensor_type):
    """Write random weights in the Llama layout, whose matrix products match those of the benchmarked models."""
    hidden_size, layer_count, vocab_size = config.hidden_size, config.num_hidden_layers, config.vocab_size
    intermediate_size = getattr(config, "shared_intermediate_size", config.intermediate_size)
    kv_size = hidden_size * config.num_key_value_heads // config.num_attention_heads
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(layer_count)
    writer.add_context_length(2048)
    writer.add_embedding_length(hidden_size)
    writer.add_feed_forward_length(intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocab_size)
    writer.add_tokenizer_model("none")
    block = {
        "attn_q": (hidden_size, hidden_size),
        "attn_k": (kv_size, hidden_size),
        "attn_v": (kv_size, hidden_size),
        "attn_output": (hidden_size, hidden_size),
    }
    block |= {
        "ffn_gate": (intermediate_size, hidden_size),
        "ffn_up": (intermediate_size, hidden_size),
        "ffn_down": (hidden_size, intermediate_size),
    }
    matrices = {f"blk.{layer}.{name}": shape for layer in range(layer_count) for name, shape in block.items()}
    noise = gguf.quantize(np.random.default_rng(0).standard_normal((1, 2**20 + 1), np.float32) / 50, tensor_type)
    for name, (rows, columns) in {"token_embd": (vocab_size, hidden_size), **matrices}.items():
        values = np.resize(noise, (rows, 2 * columns // noise.itemsize))
        writer.add_tensor(f"{name}.weight", values, raw_dtype=tensor_type)
    for name in ["output", *(f"blk.{layer}.{part}" for layer in range(layer_count) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(hidden_size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_llama_cpp_throughput(file, batch_size, token_count):
    options = {
        "-m": file,
        "-t": torch.get_num_threads(),
        "-c": 256 * batch_size,
        "-npl": batch_size,
        "-ntg": token_count,
    }
    command = ["llama-batched-bench", "-npp", "16", "-pps", "--output-format", "jsonl"]
    command += [str(argument) for option in options.items() for argument in option]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(next(line for line in stdout.splitlines() if line.startswith("{")))["speed_tg"]


def measure_polycone_throughput(model, batch_size, token_count):
    """Return decode tokens per second. Prefill time is subtracted, as llama.cpp does."""
    sequences = encode_prompts(model, polycone.bundled_prompts().select_for_evaluation().samples[:batch_size])
    (prefill_seconds, first_ids), (total_seconds, all_ids) = (
        time_call(generate_ids, model, sequences, count) for count in (1, 1 + token_count)
    )
    return (sum(map(len, all_ids)) - sum(map(len, first_ids))) / (total_seconds - prefill_seconds)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--rows", type=int, default=128)
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--type", choices=["F16", "BF16"], default="BF16")
args = parser.parse_args()
model, sizes = polycone.load_model(args.model), (args.rows, args.tokens)
measure_polycone_throughput(model, 2, args.tokens)  # warm-up, which runs the capability probes
with tempfile.TemporaryDirectory() as temp_directory:
    file = Path(temp_directory, "model.gguf")
    write_random_gguf(model.config, file, gguf.GGMLQuantizationType[args.type])
    runs = [
        (measure_polycone_throughput(model, *sizes), measure_llama_cpp_throughput(file, *sizes))
        for _ in range(args.runs)
    ]
polycone_throughput, llama_cpp_throughput = map(median, zip(*runs, strict=True))
print(f"{args.model}, {args.rows} rows, new tokens a second: polycone {polycone_throughput:.0f},", end=" ")
print(f"llama.cpp in {args.type} {llama_cpp_throughput:.0f}, {polycone_throughput / llama_cpp_throughput:.2f}x")
