"""Find weight files that an engine could load in place of the scanned ones."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from safetensors import SafetensorError

from polycone.checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from polycone.checkpoints.download import download_files
from polycone.checkpoints.file_roles import is_weight_file
from polycone.checkpoints.opening import read_headers
from polycone.core.errors import InputError
from polycone.core.text import format_truncated_list
from polycone.scanning.results import WEIGHT_FILES, PackageFinding

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
_MISTRAL_MODULES = {
    "layers": "model.layers",
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "feed_forward": "mlp",
    "ffn_norm": "post_attention_layernorm",
    **{f"w{letter}": f"{letter}_proj" for letter in "qkvo"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
}
_MISTRAL_HEAD_COUNTS = {"wq": "num_attention_heads", "wk": "num_key_value_heads"}


def check_weight_files(checkpoint: Checkpoint, base: Checkpoint | None) -> Iterator[PackageFinding]:
    """Yield a finding for the unverified weight files of `checkpoint`, and one for those of an adapter's base.

    A finding is inherited only if `base` has the same files beside the same weights: a copy of the base's weights
    that was left beside a fine-tune would be served in place of the fine-tune.
    """
    for owner in filter(None, (checkpoint, checkpoint.base)):
        if names := _find_unverified_files(owner):
            hashes = {name: owner.file_hashes.get(name) for name in names}
            is_inherited = any(
                hashes.items() <= other.file_hashes.items() and other.weight_hashes == owner.weight_hashes
                for other in filter(None, (base, base and base.base))
            )
            listed = format_truncated_list([name if owner is checkpoint else f"base/{name}" for name in names])
            reason = f"an engine could load weight files that were not shown to equal the scanned weights: {listed}"
            yield PackageFinding(WEIGHT_FILES, "suspicious", reason, is_inherited)


def _find_unverified_files(checkpoint: Checkpoint) -> list[str]:
    scanned = {shard.name for shard in checkpoint.shards}
    copies = defaultdict(list)
    for name in checkpoint.listing:
        if is_weight_file(name) and name not in scanned:
            copies[_SHARD_NUMBER.sub("", name)].append(name)
    return [name for names in copies.values() if not _is_equal_copy(checkpoint, names) for name in names]


def _is_equal_copy(checkpoint: Checkpoint, shard_names: list[str]) -> bool:
    """Return whether `shard_names` hold exactly the tensors of `checkpoint`, up to dtype and Mistral's layout."""
    if not (checkpoint.tensors and shard_names[0].endswith(".safetensors")):
        return False
    try:
        if checkpoint.revision:
            segments = checkpoint.name.split("/")
            paths = ["/".join([*segments[2:], name]) for name in shard_names]
            download_files("/".join(segments[:2]), checkpoint.revision, paths)
        shards = [checkpoint.directory / name for name in shard_names]
        copy = Checkpoint(checkpoint.name, checkpoint.directory, None, {}, read_headers(shards), shards)
        is_mistral = shard_names[0].startswith("consolidated") and "tok_embeddings.weight" in copy.tensors
        names = {name: _translate_mistral_name(name) if is_mistral else name for name in copy.tensors}
        if sorted(names.values()) != sorted(checkpoint.tensors):
            return False
        for name, scanned_name in names.items():
            values, expected = copy.read_unchecked(name, None), checkpoint.read_unchecked(scanned_name, None)
            if values.shape != expected.shape:
                return False
            if is_mistral and (key := _MISTRAL_HEAD_COUNTS.get(name.split(".")[-2])):
                # Mistral interleaves each head's rotary pairs; transformers stores them as two halves.
                values = values.reshape(checkpoint.config[key], -1, 2, values.shape[-1]).swapaxes(1, 2)
            are_floats = {copy.tensors[name].dtype, checkpoint.tensors[scanned_name].dtype} <= set(FLOAT_DTYPES)
            if not _are_equal(values.reshape(expected.shape), expected, allow_rounding=are_floats):
                return False
    except (InputError, SafetensorError, AttributeError, LookupError, TypeError, ValueError):
        return False  # an unreadable file, an unsupported dtype or invalid head counts: equality is not shown
    return True


def _translate_mistral_name(name: str) -> str:
    return ".".join(_MISTRAL_MODULES.get(module, module) for module in name.split("."))


def _are_equal(first: np.ndarray, second: np.ndarray, *, allow_rounding: bool) -> bool:
    if first.dtype == second.dtype or not allow_rounding:
        return first.dtype == second.dtype and first.tobytes() == second.tobytes()
    with np.errstate(over="ignore"):
        pairs = ((first, second), (second, first))
        return any(left.astype(np.float32).astype(right.dtype).tobytes() == right.tobytes() for left, right in pairs)
