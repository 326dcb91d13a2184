"""Attention over a prefix tree, through transformers' attention interface.

The model's own modules do everything else. polycone stores the keys and values, so it uses none of the model's cache
or mask code. `capabilities` decides for which models this is correct.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from polycone.engine.arms import use_arm_indices
from polycone.engine.attention.prefix_tree import PrefixTree
from polycone.engine.model import Model

_MIN_BLOCK_SIZE = 32  # in smaller blocks, gathering the ancestors' keys costs more than attending to them
# cuDNN is excluded: it builds a plan for each new shape, and nearly every call here has one.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Windows = list[int | None]
"""Each layer's sliding window, or None for full attention."""
KeyValues = dict[int, tuple[Tensor, Tensor]]
"""Keys and values by layer, each as (token, head, head_dim)."""


def get_default_batch_tokens(model: Model) -> int:
    """Return the tokens per forward pass at which matmuls reach full throughput on the device of `model`."""
    return 2048 if model.device.type == "cpu" else 8192


def _dispatch_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    tensor_names = [name for name in kwargs if isinstance(kwargs[name], Tensor) and "position_ids" not in name]
    if mask is not None or tensor_names or "polycone_attention" not in kwargs:
        raise NotImplementedError("the attention layer has its own mask, bias or sinks, or drops keyword arguments")
    options = {"scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap")}
    return kwargs["polycone_attention"](module.layer_idx, query, key, value, **options), None


AttentionInterface.register("polycone", _dispatch_attention)


def run_decoder(model: Model, ids: Tensor, positions: Tensor, arms: Tensor, attention: Callable[..., Tensor]) -> Tensor:
    """Return the decoder's final hidden states. This modifies the model's config, so it is not thread-safe.

    Args:
        model: The model to run.
        ids: Token ids, as (batch, length).
        positions: Their position ids.
        arms: Their arm indices.
        attention: Replaces the model's attention, called as `attention(layer, query, key, value, scale=, softcap=)`.
    """
    config = model.decoder.config
    inputs = {"input_ids": ids.to(model.device), "position_ids": positions.to(model.device)}
    original, config._attn_implementation = config._attn_implementation, "polycone"  # noqa: SLF001
    try:
        with sdpa_kernel(_SDPA_BACKENDS), use_arm_indices(arms):
            return model.decoder(**inputs, use_cache=False, polycone_attention=attention).last_hidden_state
    finally:
        config._attn_implementation = original  # noqa: SLF001


class MaskCache:
    """Additive masks for one forward pass, from the `visible` flag and the `distance` of each query-key pair."""

    def __init__(self, visible: Tensor, distance: Tensor) -> None:
        self.visible, self.distance = visible, distance
        self.masks: dict[tuple[int | None, torch.device], Tensor] = {}

    def get_mask(self, window: int | None, group_size: int, query: Tensor) -> Tensor:
        """Return the mask for `window`, repeated for `group_size` heads, with the dtype and device of `query`."""
        if (window, query.device) not in self.masks:
            visible = self.visible if window is None else self.visible & (self.distance < window)
            mask = torch.zeros(visible.shape, dtype=query.dtype).masked_fill_(~visible, -torch.inf)
            self.masks[window, query.device] = mask.to(query.device).repeat(1, group_size, 1)[:, None]
        return self.masks[window, query.device]


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float | None
) -> Tensor:
    """Return grouped-query attention as (batch, length, head, head_dim).

    Args:
        query: (batch, head, length, head_dim).
        key: (batch, kv_head, kv_length, head_dim).
        value: Laid out like `key`.
        mask: From `MaskCache.get_mask`.
        scale: The factor of the scores, or None for `head_dim ** -0.5`.
        softcap: The tanh cap of the scores, if any.
    """
    batch_size, head_count, length, head_dim = query.shape
    # Query heads that share a KV head are folded into the length, which avoids copying keys.
    folded = query.reshape(batch_size, key.shape[1], -1, head_dim)
    if softcap is None:
        output = F.scaled_dot_product_attention(folded, key, value, attn_mask=mask, scale=scale)
    else:
        scores = torch.tanh(folded @ key.mT * (scale or head_dim**-0.5) / softcap) * softcap + mask
        output = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype) @ value
    return output.reshape(batch_size, head_count, length, -1).transpose(1, 2)


class TreeAttention:
    """Chunked prefill of a prefix tree.

    Args:
        model: The model to run.
        tree: The tokens to run.
        windows: Each layer's attention window.
        keep_all: Retain every node's keys and values, instead of only those of the next chunk's ancestors.
    """

    def __init__(self, model: Model, tree: PrefixTree, windows: Windows, *, keep_all: bool = False) -> None:
        self.model, self.tree, self.windows, self.keep_all = model, tree, windows, keep_all
        self.key_values: KeyValues = {}

    def prefill(self, chunk_size: int, cached_count: int = 0) -> Tensor:
        """Return the concatenated hidden states of `chunks(chunk_size, cached_count)`."""
        return torch.cat([hidden for _, hidden in self.chunks(chunk_size, cached_count)])

    def chunks(self, chunk_size: int, cached_count: int = 0) -> Iterator[tuple[int, Tensor]]:
        """Yield the first node index and the final hidden states of each chunk of `chunk_size` nodes.

        The first `cached_count` nodes are skipped, and must be in `key_values` already.
        """
        tree, cached_nodes = self.tree, np.arange(cached_count)
        for start in range(cached_count, len(tree), chunk_size):
            stop = min(start + chunk_size, len(tree))
            nodes = np.concatenate([cached_nodes, np.arange(start, stop)])
            self._plan_blocks(nodes, start, stop)
            retained = np.arange(len(nodes)) if self.keep_all else np.flatnonzero(tree.ends[nodes] > stop)
            self.retained_indices, cached_nodes = torch.from_numpy(retained).to(self.model.device), nodes[retained]
            inputs = [torch.from_numpy(array[None, start:stop]) for array in (tree.tokens, tree.positions, tree.arms)]
            yield start, run_decoder(self.model, inputs[0], inputs[1], inputs[2], self)[0]

    def _plan_blocks(self, nodes: np.ndarray, start: int, stop: int) -> None:
        """Split the chunk into query blocks, each of which attends only to itself and its ancestors."""
        tree = self.tree
        self.block_size = min(stop - start, max(_MIN_BLOCK_SIZE, int(tree.positions[start:stop].max()) // 2))
        block_starts = np.arange(start, stop, self.block_size)[:, None]
        queries = np.minimum(block_starts + np.arange(self.block_size), stop - 1)
        is_attended = (nodes <= queries[:, -1:]) & (tree.ends[nodes] > block_starts)
        key_indices = np.argsort(~is_attended, axis=1, kind="stable")[:, : is_attended.sum(1).max()]
        keys, queries = nodes[key_indices][:, None, :], queries[:, :, None]
        visible = (keys <= queries) & (tree.ends[keys] > queries)
        distance = tree.positions[queries] - tree.positions[keys]
        self.masks = MaskCache(torch.from_numpy(visible), torch.from_numpy(distance))
        self.key_indices = torch.from_numpy(key_indices).to(self.model.device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        if layer in self.key_values:
            key, value = torch.cat([self.key_values[layer][0], key]), torch.cat([self.key_values[layer][1], value])
        retained, indices = self.retained_indices.to(key.device), self.key_indices.to(key.device)
        self.key_values[layer] = key[retained], value[retained]
        length, dtype = len(query), query.dtype
        # The order of a block's keys depends on the other prompts. For generation, float64 makes that negligible.
        if self.keep_all and self.model.device.type == "cpu":
            query, key, value = query.double(), key.double(), value.double()
        if length % self.block_size:
            query = F.pad(query, (0, 0, 0, 0, 0, -length % self.block_size))
        query = query.unflatten(0, (-1, self.block_size)).transpose(1, 2)
        key, value = (tensor.index_select(0, indices.flatten()).unflatten(0, indices.shape) for tensor in (key, value))
        mask = self.masks.get_mask(self.windows[layer], query.shape[1] // key.shape[2], query)
        output = compute_attention(query, key.transpose(1, 2), value.transpose(1, 2), mask, **options)
        return output.flatten(0, 1)[None, :length].to(dtype)
