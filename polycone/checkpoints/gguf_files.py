"""Read GGUF metadata with llama.cpp's semantics."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from polycone.core.errors import InputError, summarize_error

TOKENS_KEY = "tokenizer.ggml.tokens"
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.I)
_STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# llama.cpp treats these as stop tokens regardless of the metadata.
_STOP_NAMES = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"),
    *("<|return|>", "<|call|>", "<EOT>", "_<EOT>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<｜end▁of▁sentence｜>", "[e~["),
)
_SAMPLING_PREFIX = "general.sampling."
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
LLAMA_CPP_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
"""llama.cpp's defaults for the sampling settings that a file does not state."""


def list_shard_names(name: str) -> list[str]:
    """Return the ordered file names of all shards of the model that includes the GGUF file `name`."""
    if not (match := _SHARD_NAME.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def require_shards(location: object, name: str, listing: Collection[str]) -> list[str]:
    """Return `list_shard_names(name)` after checking it against `listing`, the files at `location`.

    Raises:
        InputError: A shard is missing.
    """
    shard_names = list_shard_names(name)
    if missing := [shard_name for shard_name in shard_names if shard_name not in listing]:
        raise InputError(f"{location} has no file {missing[0]}")
    return shard_names


def read_metadata(file: Path) -> dict[str, Any]:
    """Return the key-value metadata of the GGUF `file`, including its vocabulary.

    Raises:
        InputError: The header cannot be parsed.
    """
    from transformers.integrations.gguf import read_gguf_metadata  # slow to import

    try:
        return read_gguf_metadata(str(file), (TOKENS_KEY,))[0]
    except Exception as error:  # a damaged header can raise nearly anything
        raise InputError(f"cannot load {file.name}: {summarize_error(error)}") from error


def read_rope_factors(shards: Sequence[Path]) -> dict[str, list[float]]:
    """Return the rope scaling tensors in the GGUF files `shards`, by name."""
    from gguf import GGUFReader
    from transformers.integrations.gguf import read_gguf_metadata

    # GGUFReader is slow, so it opens only the files that hold such a tensor.
    files = [shard for shard in shards if any(name.startswith("rope_") for name in read_gguf_metadata(str(shard))[1])]
    tensors = (tensor for file in files for tensor in GGUFReader(file).tensors)
    return {tensor.name: tensor.data.tolist() for tensor in tensors if tensor.name.startswith("rope_")}


def get_sampling_settings(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the `general.sampling.*` values of `metadata`, under transformers' names where it has them."""
    declared = {
        key.removeprefix(_SAMPLING_PREFIX): value for key, value in metadata.items() if key.startswith(_SAMPLING_PREFIX)
    }
    settings = {
        _SAMPLING_NAMES.get(key, key): float(f"{value:.6g}") if isinstance(value, float) else value  # from float32
        for key, value in declared.items()
        if key not in (*_SAMPLING_NAMES.values(), "do_sample")  # llama.cpp ignores transformers' spelling
    }
    if settings.keys() & LLAMA_CPP_SAMPLING.keys():
        temperature = settings.get("temperature", 1)
        settings["do_sample"] = isinstance(temperature, int | float) and temperature > 0
    return settings


def get_stop_token_ids(metadata: dict[str, Any]) -> list[int]:
    """Return the sorted ids of the tokens at which llama.cpp stops, according to `metadata`."""
    tokens: Sequence[str] = metadata.get(TOKENS_KEY, ())
    ids_by_name = {token: token_id for token_id, token in enumerate(tokens) if token in _STOP_NAMES}
    if {"<|return|>", "<|call|>"} <= ids_by_name.keys():  # in gpt-oss, this only ends one channel of a reply
        ids_by_name.pop("<|end|>", None)
    declared_ids = (metadata.get(f"tokenizer.ggml.{key}_token_id", -1) for key in _STOP_KEYS)
    return sorted({*ids_by_name.values(), *(token_id for token_id in declared_ids if token_id in range(len(tokens)))})


def get_chat_templates(metadata: dict[str, Any]) -> dict[str, str]:
    """Return the chat templates in `metadata` by key."""
    return {key: text for key, text in metadata.items() if re.fullmatch(r"tokenizer\.chat_template(\..+)?", key)}
