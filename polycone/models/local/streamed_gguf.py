"""List a GGUF file's tensors under transformers' names, for the dense architectures whose conversion is simple."""

import re
from functools import partial
from typing import Any

from torch import Tensor

from polycone.checkpoints.checkpoint import Checkpoint, TensorInfo
from polycone.checkpoints.gguf_files import read_metadata
from polycone.models.local.effective import LazyTensors

_HEAD_COUNT_KEYS = {"llama": {"attn_q": "head_count", "attn_k": "head_count_kv"}, "qwen2": {}, "qwen3": {}}
"""By architecture, the matrices whose rows llama.cpp's converter interleaves within each head."""
_MODULE_NAMES = {"token_embd": "model.embed_tokens", "output": "lm_head", "output_norm": "model.norm"}
_BLOCK_MODULE_NAMES = {
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")},
    **{f"attn_{name}": f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def list_gguf_tensors(checkpoint: Checkpoint) -> tuple[LazyTensors, dict[str, Any]]:
    """Return the tensors of the GGUF `checkpoint`, and the config keys that a scan reads.

    Raises:
        Exception: Of any type, if a file is damaged or has another architecture or an unknown tensor.
    """
    from transformers.integrations.gguf.reader import GgufHeader, load_gguf_state_dict

    metadata = read_metadata(checkpoint.shards[0])
    architecture, tensors = metadata["general.architecture"], LazyTensors()
    head_count_keys, layer_count = _HEAD_COUNT_KEYS[architecture], metadata[f"{architecture}.block_count"]
    if (metadata.get("split.count") or 1) != len(checkpoint.shards):
        raise NotImplementedError
    for shard in checkpoint.shards:
        header = GgufHeader.from_file(str(shard))
        stored = load_gguf_state_dict(header)
        for info in (info for info in header.tensors if info.name != "rope_freqs.weight"):
            layer, module, kind = _TENSOR_NAME.fullmatch(info.name).groups()  # type: ignore[union-attr]
            name = f"model.layers.{layer}.{_BLOCK_MODULE_NAMES[module]}" if layer else _MODULE_NAMES[module]
            if stored[info.name].data.nbytes != info.nbytes or int(layer or 0) >= layer_count:
                raise NotImplementedError
            head_count = (
                metadata[f"{architecture}.attention.{head_count_keys[module]}"] if module in head_count_keys else 0
            )
            compute = partial(_compute_tensor, stored[info.name], info.shape, head_count)
            tensors[f"{name}.{kind}"] = TensorInfo(shard, tuple(info.shape), "F32"), compute
    hidden_size = metadata[f"{architecture}.embedding_length"]
    return tensors, {"model_type": architecture, "hidden_size": hidden_size, "num_hidden_layers": layer_count}


def _compute_tensor(stored: Any, shape: tuple[int, ...], head_count: int) -> Tensor:
    from transformers.integrations.gguf.dequant import dequantize

    values = stored[...]
    values = (values if values.is_floating_point() else dequantize(values, stored.ggml_type)).float().view(shape)
    return values.unflatten(0, (head_count, -1, 2)).transpose(1, 2).reshape(shape) if head_count else values
