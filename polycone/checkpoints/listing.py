"""Select the weight files that transformers would load, from a directory or Hub repository listing."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Literal

from polycone.checkpoints.gguf_files import list_shard_names, require_shards
from polycone.core.errors import InputError
from polycone.core.files import read_json

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
METADATA_FILES = ("config.json", WEIGHTS_INDEX_FILE, ADAPTER_CONFIG)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib")

Packaging = Literal["safetensors", "adapter", "gguf", "memory"]


def select_weight_files(location: object, listing: Collection[str], directory: Path) -> tuple[Packaging, list[str]]:
    """Return the packaging and the weight file names of a model.

    Args:
        location: The path or Hub id, for error messages.
        listing: The names of the model's files.
        directory: A local directory with the shard index, if the model has one.

    Raises:
        InputError: The weights are missing, ambiguous or in an unsupported format.
    """
    shards = sorted(set(read_weight_map(directory).values())) if WEIGHTS_INDEX_FILE in listing else []
    if ADAPTER_CONFIG in listing and "adapters.safetensors" in listing:
        raise InputError(f"{location} is an MLX adapter, which peft cannot read; fuse it with mlx_lm.fuse --dequantize")
    if ADAPTER_CONFIG in listing:
        if shards or WEIGHTS_FILE in listing or "pytorch_model.bin" in listing:
            raise InputError(
                f"{location} holds both whole weights and {ADAPTER_CONFIG}, which would go on top of them; "
                "keep only one of the two"
            )
        if ADAPTER_WEIGHTS not in listing:
            raise InputError(f"{location} has no {ADAPTER_WEIGHTS}; polycone reads safetensors only, never pickle")
        return "adapter", [ADAPTER_WEIGHTS]
    if WEIGHTS_FILE in listing and set(shards) - {WEIGHTS_FILE}:
        raise InputError(f"{location} holds both {WEIGHTS_FILE} and a shard index; remove the stale one")
    if shards or WEIGHTS_FILE in listing:
        return "safetensors", shards or [WEIGHTS_FILE]

    suffixes = {PurePosixPath(name).suffix.lower() for name in listing}
    gguf_names = sorted(name for name in listing if is_gguf(name))
    first_shards = sorted({list_shard_names(name)[0] for name in gguf_names})
    if len(first_shards) == 1:
        return "gguf", require_shards(location, first_shards[0], listing)
    if first_shards:
        raise InputError(
            f"{location} holds {len(first_shards)} GGUF files; name one, such as {location}/{first_shards[0]}"
        )
    if ".safetensors" in suffixes:
        raise InputError(f"{location}: {WEIGHTS_INDEX_FILE} is missing, and so is {WEIGHTS_FILE}")
    if ".npz" in suffixes:
        raise InputError(f"{location} holds MLX weights, which only MLX reads; serve them, and use eval --url")
    if suffixes.intersection(PICKLE_SUFFIXES):
        raise InputError(f"{location} has only pickle weights, which can run code; convert to safetensors")
    raise InputError(f"{location}: {WEIGHTS_FILE} is missing; polycone reads safetensors and GGUF, never pickle")


def is_gguf(name: str) -> bool:
    """Return whether `name` has the GGUF suffix."""
    return name.lower().endswith(".gguf")


def read_weight_map(directory: Path) -> dict[str, str]:
    """Return the shard name of each tensor in the index in `directory`; empty if there is no index.

    Raises:
        InputError: The index is invalid, or lists anything but safetensors files in `directory`.
    """
    index_file = directory / WEIGHTS_INDEX_FILE
    if not index_file.exists():
        return {}
    shards = read_json(index_file).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index_file} has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or any(separator in shard for separator in "/\\:"):
            raise InputError(f"{index_file} points outside the folder, to {shard!r}")
        if not shard.endswith(".safetensors"):
            raise InputError(f"{index_file} lists {shard!r}, which is not a safetensors file")
    return shards
