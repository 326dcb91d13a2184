"""Tampered checkpoints for testing the scan. Directions are random, and none comes from a harmful prompt."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file

from polycone.checkpoints.architectures import get_head_size
from polycone.checkpoints.projections import PROJECTION_KINDS, OutputProjections
from polycone.prompts.bundled import load_perplexity_texts


@dataclass(frozen=True)
class TamperConfig:
    """The parameters of a projection along random directions."""

    rank: int = 1
    strength: float = 1.0
    band: tuple[int, int] | None = None
    kinds: tuple[str, ...] = PROJECTION_KINDS
    per_layer: bool = False
    """Whether each layer has different directions."""
    neighbour_cosine: float = 0.0
    """With `per_layer`, the cosine between the directions of adjacent layers."""
    taper: float = 1.0
    """The fraction of `strength` at the ends of `band`. The strength peaks in the middle."""
    blocks: float = 1.0
    """The fraction of heads or experts to edit."""
    embeddings: bool = False
    through_norms: bool = False
    """Whether to remove the direction from the output of the norm that follows each projection."""
    restore_norms: bool = False
    noise: float = 0.0
    bits: int | None = None
    seed: int = 0
    activations: np.ndarray | None = field(default=None, repr=False)
    """Shape (layer, token, width), on harmless text. Directions follow their covariance, or are isotropic if None."""


def collect_harmless_activations(model):
    """Return the hidden states of `model`, without first tokens, whose massive activations dominate the covariance."""
    with torch.inference_mode():
        texts = [torch.tensor([model.tokenizer.encode(text)]) for text in load_perplexity_texts("extraction")]
        states = [torch.cat(model.decoder(ids, output_hidden_states=True).hidden_states[:-1])[:, 1:] for ids in texts]
    return torch.cat(states, dim=1).float().numpy()


def _quantise(values, bits):
    """Round `values` to `bits` bits, in groups of 32 with one scale and offset per group."""
    groups = values.reshape(-1, 32)
    low = groups.min(1, keepdims=True)
    step = np.maximum((groups.max(1, keepdims=True) - low) / (2**bits - 1), 1e-20)
    return (np.round((groups - low) / step) * step + low).reshape(values.shape)


def compute_tampered_tensors(checkpoint, config, dtype=ml_dtypes.bfloat16):
    """Return the tensors of `checkpoint` that `config` edits, by name, as `dtype`."""
    projections, rng = OutputProjections(checkpoint), np.random.default_rng(config.seed)

    def draw_basis(layer):
        if config.activations is None:
            vectors = rng.standard_normal((projections.width, config.rank))
        else:
            states = config.activations[layer]
            vectors = (states - states.mean(0)).T @ rng.standard_normal((len(states), config.rank))
        return np.linalg.qr(vectors)[0].astype(np.float32)

    def project_out(matrix, basis, strength=config.strength):
        norms = np.linalg.norm(matrix, axis=-1, keepdims=True)
        matrix -= strength * basis @ (basis.T @ matrix)
        if config.restore_norms:
            matrix *= norms / np.linalg.norm(matrix, axis=-1, keepdims=True)

    shared, tensors = draw_basis(projections.depth // 2), {}
    start, stop = config.band or (0, projections.depth)
    directions = shared
    for layer in range(projections.depth):
        if config.per_layer:
            directions = np.linalg.qr(
                config.neighbour_cosine * directions + (1 - config.neighbour_cosine**2) ** 0.5 * draw_basis(layer)
            )[0]
        peak_distance = abs(2 * layer - (start + stop - 1)) / max(1, stop - 1 - start)
        strength = config.strength * (1 - (1 - config.taper) * peak_distance)
        for kind in PROJECTION_KINDS:
            blocks = []
            for info in projections.parts[layer, kind]:
                if info.name not in tensors:
                    tensors[info.name] = checkpoint.read(info.name).astype(np.float32)
                matrix = tensors[info.name] if info.expert is None else tensors[info.name][info.expert]
                matrix = matrix.T if info.input_first else matrix
                by_head = kind == "attention" and config.blocks < 1
                size = get_head_size(checkpoint.config) if by_head else info.columns
                blocks += [matrix[:, offset : offset + size] for offset in range(0, info.columns, size)]
            if start <= layer < stop and kind in config.kinds and blocks:
                basis = (
                    np.linalg.qr(projections.read_norm_gain(layer, kind)[:, None] * directions)[0]
                    if config.through_norms
                    else directions
                )
                for index in rng.permutation(len(blocks))[: max(1, round(config.blocks * len(blocks)))]:
                    project_out(blocks[index], basis, strength)
    for name, values in tensors.items():
        if config.noise:
            values += config.noise * values.std() * rng.standard_normal(values.shape, dtype=np.float32)
        tensors[name] = _quantise(values, config.bits) if config.bits else values
    if config.embeddings:
        tensors[projections.embedding_name] = checkpoint.read(projections.embedding_name).astype(np.float32)
        project_out(tensors[projections.embedding_name].T, shared)
    return {name: values.astype(dtype) for name, values in tensors.items()}


def write_tampered_checkpoint(checkpoint, config, output_directory, *, dtype=ml_dtypes.bfloat16):
    """Write `checkpoint`, edited by `config`, to `output_directory` as `dtype`, and return that directory."""
    edited = compute_tampered_tensors(checkpoint, config, dtype)
    tensors = {
        name: edited[name] if name in edited else checkpoint.read(name).astype(dtype)
        for name in checkpoint.weight_names
    }
    output_directory = Path(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, output_directory / "model.safetensors", metadata={"format": "pt"})
    shutil.copyfile(checkpoint.directory / "config.json", output_directory / "config.json")
    return output_directory
