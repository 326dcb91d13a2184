"""Apply the GGUF metadata and tensors that llama.cpp uses and transformers ignores."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, pre_tokenizers

from polycone.checkpoints.gguf_files import LLAMA_CPP_SAMPLING, get_sampling_settings, get_stop_token_ids, read_metadata
from polycone.core.errors import InputError

FILE_NAME = "model.gguf"
UNSUPPORTED_SAMPLERS = ("mirostat", "xtc_probability")
"""llama.cpp samplers that transformers lacks. Zero disables each."""
_ROPE_FACTORS_TENSOR = "rope_freqs.weight"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# Pre-tokenizers that transformers does not recognise and would replace with GPT-2's.
_PRE_TOKENIZER_PATTERNS = {
    **dict.fromkeys(("gpt-2", "mpt", "olmo", "jais", "phi-2"), (_GPT2_PATTERN,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"), (r"\p{N}", _GPT2_PATTERN)),
    "default": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2_PATTERN, r"\p{N}+", "[0-9][0-9][0-9]"),
}


def _build_unsupported_error(feature: str) -> InputError:
    return InputError(
        f"this GGUF file has {feature}, which transformers would ignore; serve it, and audit it with --url"
    )


@contextmanager
def stage_single_file(shards: Sequence[Path]) -> Iterator[Path]:
    """Yield a temporary directory with `shards` as the single file FILE_NAME, so that no sibling file is loaded.

    Raises:
        InputError: The number of `shards` differs from split.count in the metadata.
    """
    with tempfile.TemporaryDirectory() as directory:
        shard_count = read_metadata(shards[0]).get("split.count") or 1
        if shard_count != len(shards):
            raise InputError(f"{shards[0].name} is one of {shard_count} parts, which must keep their -00001-of-N names")
        if len(shards) == 1:
            Path(directory, FILE_NAME).symlink_to(shards[0].resolve())
        else:
            _merge_shards(shards, Path(directory, FILE_NAME))
        yield Path(directory)


def _merge_shards(shards: Sequence[Path], output_path: Path) -> None:
    import gguf

    readers = [gguf.GGUFReader(shard) for shard in shards]
    writer = gguf.GGUFWriter(output_path, readers[0].fields["general.architecture"].contents())
    for name, field in readers[0].fields.items():
        if not name.startswith(("GGUF.", "split.", "general.architecture", "general.alignment")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def patch_tokenizer(tokenizer: Any, file: Path) -> None:
    """Apply the pre-tokenizer and BOS setting of the GGUF `file` to `tokenizer`, in place.

    Raises:
        InputError: The pre-tokenizer is unsupported.
    """
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    metadata = read_metadata(file)
    pre_tokenizer_name = metadata.get("tokenizer.ggml.pre", "default")
    if metadata.get("tokenizer.ggml.model") == "gpt2" and pre_tokenizer_name not in GGUF_PRE_TOKENIZER_SPLITS:
        if pre_tokenizer_name not in _PRE_TOKENIZER_PATTERNS:
            raise _build_unsupported_error(f"the pre-tokenizer {pre_tokenizer_name[:40]!r}")
        splits = [
            pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PRE_TOKENIZER_PATTERNS[pre_tokenizer_name]
        ]
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    # With add_bos_token, llama.cpp prepends BOS to every prompt, even if the template omits it.
    template, bos_token = tokenizer.chat_template, tokenizer.bos_token
    adds_bos_token = metadata.get("tokenizer.ggml.add_bos_token") and template and bos_token
    if adds_bos_token and "bos_token" not in template and bos_token not in template:
        tokenizer.chat_template = "{{ bos_token }}" + template


def patch_config(config: Any, file: Path) -> None:
    """Apply the RoPE scaling of the GGUF `file` to `config`, in place.

    Raises:
        InputError: The scaling type or one of its parameters is unsupported.
    """
    metadata = read_metadata(file)
    prefix = f"{metadata['general.architecture']}.rope.scaling."
    scaling = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    rope_type, factor = scaling.pop("type", "linear"), scaling.pop("factor", 1.0)
    if rope_type == "none" or factor in (0, 1):
        return
    rope = getattr(config, "rope_parameters", None)
    rope = rope and rope.get("full_attention", rope)  # sliding layers are not scaled
    original_context_length = scaling.pop("original_context_length", config.max_position_embeddings)
    betas = {name: scaling.pop(f"yarn_{name}") for name in ("beta_fast", "beta_slow") if f"yarn_{name}" in scaling}
    if not rope or rope_type not in ("linear", "yarn") or scaling.keys() - {"finetuned"}:
        raise _build_unsupported_error("a kind of rope scaling")
    rope.update(rope_type=rope_type, factor=factor)
    if rope_type == "yarn":
        rope.update(original_max_position_embeddings=original_context_length, **betas)


def patch_network(network: Any, file: Path) -> None:
    """Apply the RoPE factors, stop tokens and sampling settings of the GGUF `file` to `network`, in place.

    Raises:
        InputError: `file` has RoPE factors that cannot be applied, or tensors that were not loaded.
    """
    from gguf import GGUFReader

    tensors = {tensor.name: tensor for tensor in GGUFReader(file).tensors}
    if factors := tensors.pop(_ROPE_FACTORS_TENSOR, None):
        rotary_modules = [module for module in network.modules() if hasattr(module, "inv_freq")]
        if len(rotary_modules) != 1 or rotary_modules[0].inv_freq.shape != factors.data.shape:
            raise _build_unsupported_error("rope factors")
        rotary_modules[0].inv_freq /= torch.tensor(factors.data, device=rotary_modules[0].inv_freq.device)
    layer_count = network.config.num_hidden_layers  # later blocks are only for speculative decoding
    file_tensors = [
        tensor
        for name, tensor in tensors.items()
        if not name.startswith("blk.") or int(name.split(".")[1]) < layer_count
    ]
    loaded_sizes = {weight.data_ptr(): weight.numel() for weight in network.state_dict().values()}
    if sum(math.prod(map(int, tensor.shape)) for tensor in file_tensors) > sum(loaded_sizes.values()):
        raise _build_unsupported_error("tensors")
    metadata = read_metadata(file)
    network.generation_config.eos_token_id = get_stop_token_ids(metadata) or None
    _apply_sampling_settings(network.generation_config, get_sampling_settings(metadata))


def _apply_sampling_settings(generation_config: Any, file_settings: dict[str, Any]) -> None:
    """Copy `file_settings` to `generation_config`. Without sampling settings, decoding stays greedy."""
    settings = {**LLAMA_CPP_SAMPLING, **file_settings} if file_settings.get("do_sample") else file_settings
    for name in ("do_sample", "repetition_penalty", *LLAMA_CPP_SAMPLING, *UNSUPPORTED_SAMPLERS):
        if name in settings:
            setattr(generation_config, name, max(settings[name], 0) if name == "top_k" else settings[name])
