"""Compare scan time and memory with a per-matrix SVD, on real models and a 7B-shaped random checkpoint."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file

import polycone
from benchmarks.timing import LARGE_MODEL, POLYCONE_COMMAND, SMALL_MODEL, run_process, time_call, time_median
from polycone.checkpoints.listing import WEIGHTS_INDEX_FILE
from polycone.checkpoints.opening import open_checkpoint
from polycone.checkpoints.projections import PROJECTION_KINDS, OutputProjections


def run_per_matrix_svd(model, layers=None):
    projections = OutputProjections(open_checkpoint(model))
    for layer in range(layers or projections.depth):
        for kind in PROJECTION_KINDS:
            for matrix in projections.iter_matrices(layer, kind):
                torch.linalg.svdvals(torch.from_numpy(matrix))


def write_llama_7b(directory, depth):
    """Write tensors as random slices of one pool of normal values, which is faster than sampling seven billion."""
    rng, hidden_size, intermediate_size, weight_map = np.random.default_rng(0), 4096, 11008, {}
    pool = rng.standard_normal(2 * 32000 * hidden_size, dtype=np.float32).astype(ml_dtypes.bfloat16)

    def write_shard(name, shapes):
        starts = {key: rng.integers(len(pool) // 2) for key in shapes}
        save_file(
            {key: pool[starts[key] :][: np.prod(shape)].reshape(shape) for key, shape in shapes.items()},
            directory / name,
        )
        weight_map.update(dict.fromkeys(shapes, name))

    write_shard(
        "ends.safetensors", dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (32000, hidden_size))
    )
    block = {f"self_attn.{name}": (hidden_size, hidden_size) for name in "qkvo"}
    block |= {
        "mlp.up": (intermediate_size, hidden_size),
        "mlp.gate": (intermediate_size, hidden_size),
        "mlp.down": (hidden_size, intermediate_size),
    }
    for layer in range(depth):
        write_shard(
            f"{layer}.safetensors", {f"model.layers.{layer}.{name}_proj.weight": shape for name, shape in block.items()}
        )
    (directory / WEIGHTS_INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    (directory / "config.json").write_text(
        json.dumps({"model_type": "llama", "hidden_size": hidden_size, "num_hidden_layers": depth})
    )


for name in (SMALL_MODEL, LARGE_MODEL, "openai-community/gpt2"):
    checkpoint = open_checkpoint(name)
    command_seconds, _ = time_median(run_process, *POLYCONE_COMMAND, "scan", name)
    scan_seconds, svd_seconds = (
        time_median(function, checkpoint)[0] for function in (polycone.scan, run_per_matrix_svd)
    )
    print(f"{name}: {scan_seconds:.1f} s (command {command_seconds:.1f} s);", end=" ")
    print(f"SVD {svd_seconds:.1f} s; {svd_seconds / scan_seconds:.1f}x", flush=True)
for depth in (8, 32):
    with tempfile.TemporaryDirectory() as temp_directory:
        write_llama_7b(Path(temp_directory), depth)
        print(
            "7B shape, {} layers: {:.0f} s, {:.2f} GiB".format(
                depth, *run_process(*POLYCONE_COMMAND, "scan", temp_directory)
            ),
            flush=True,
        )
        if depth == 32:
            print(f"SVD of one of its layers: {time_call(run_per_matrix_svd, temp_directory, 1)[0]:.1f} s")
