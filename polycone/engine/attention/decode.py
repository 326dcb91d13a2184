"""Attention over the KV cache for one new token per sequence."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polycone.engine import kv_cache
from polycone.engine.attention.prefill import MaskCache, compute_attention, run_decoder
from polycone.engine.batch_invariant import Kernel
from polycone.engine.kv_cache import KVCache


def decode_step(cache: KVCache, slot_tables: Sequence[np.ndarray], tokens: list[int], arms: list[int]) -> Tensor:
    """Run one token per sequence, and return the final hidden states as (sequence, hidden).

    Args:
        cache: Holds the earlier keys and values, and receives the new ones.
        slot_tables: Each sequence's slots, ending with the slot for its new token.
        tokens: Each sequence's new token.
        arms: Each sequence's arm index.
    """
    attention = _DecodeAttention(cache, slot_tables)
    ids, arm_indices = torch.tensor(tokens)[:, None], torch.tensor(arms)[:, None]
    return run_decoder(cache.model, ids, attention.positions[:, None], arm_indices, attention)[:, 0]


class _DecodeAttention:
    def __init__(self, cache: KVCache, slot_tables: Sequence[np.ndarray]) -> None:
        self.cache, self.slot_tables = cache, slot_tables
        self.new_slots = np.array([slots[-1] for slots in slot_tables])
        self.positions = torch.tensor([cache.prefix_length + len(slots) - 1 for slots in slot_tables])
        self.sparsity_patterns: dict[object, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        self.cache.store(layer, self.new_slots, key[:, :, 0], value[:, :, 0])
        if kv_cache.reads_in_place(key.device):
            return self._attend_in_place(layer, query, **options)
        slots, masks = self._padded_slots_and_masks
        keys, values = (buffer[slots.to(buffer.device)].transpose(1, 2) for buffer in self.cache.layers[layer])
        mask = masks.get_mask(self.cache.windows[layer], query.shape[1] // keys.shape[1], query)
        return compute_attention(query, keys, values, mask, **options)

    @cached_property
    def _padded_slots_and_masks(self) -> tuple[Tensor, MaskCache]:
        """Each table is padded with its last slot, because an unwritten slot may contain NaN."""
        prefix, width = np.arange(self.cache.prefix_length), max(map(len, self.slot_tables))
        slots = np.stack([np.r_[prefix, np.pad(table, (0, width - len(table)), "edge")] for table in self.slot_tables])
        distance = (self.positions[:, None] - torch.arange(slots.shape[1]))[:, None]
        return torch.from_numpy(slots).to(self.cache.model.device), MaskCache(distance >= 0, distance)

    def _attend_in_place(self, layer: int, query: Tensor, scale: float | None, softcap: float | None) -> Tensor:
        """Attend with sparse matmuls over each slot table, and dense ones over the shared prefix.

        Both are batch-invariant: the sparse ones reduce each table in order, and the dense ones use invariant kernels.
        """
        keys, values = (buffer.transpose(0, 1).flatten(0, 1) for buffer in self.cache.layers[layer])
        batch_size, query_heads, _, head_dim = query.shape
        kv_heads, window = self.cache.layers[layer][0].shape[1], self.cache.windows[layer]
        queries = query.reshape(-1, head_dim).float() * (scale or head_dim**-0.5)
        pattern, query_indices = self._get_sparsity_pattern(query_heads, kv_heads, window)
        offsets, columns = pattern.crow_indices(), pattern.col_indices()

        def apply_softcap(scores: Tensor) -> Tensor:
            return scores if softcap is None else torch.tanh(scores / softcap) * softcap

        def multiply_by_prefix(inputs: Tensor, kernels: list[Kernel]) -> Tensor:
            grouped = inputs.view(batch_size, kv_heads, -1, inputs.shape[-1]).transpose(1, 2).flatten(2)
            products = [kernel(chunk) for kernel, chunk in zip(kernels, grouped.chunk(len(kernels), -1), strict=True)]
            return torch.cat(products, -1).unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(0, 2)

        scores = apply_softcap(torch.sparse.sampled_addmm(pattern, queries, keys.T, beta=0).values())
        max_scores = torch.segment_reduce(scores, "max", offsets=offsets, unsafe=True)
        if self.cache.prefix_length:
            key_kernels, value_kernels = self.cache.get_prefix_kernels(layer)
            prefix_scores = apply_softcap(multiply_by_prefix(queries, key_kernels))
            if window is not None:
                outside_window = self.positions[:, None] - torch.arange(self.cache.prefix_length) >= window
                prefix_scores.masked_fill_(outside_window.repeat_interleave(query_heads, 0), -torch.inf)
            max_scores = torch.maximum(max_scores, prefix_scores.amax(-1))
        weights = (scores - max_scores.index_select(0, query_indices)).exp_()
        normalizer = torch.segment_reduce(weights, "sum", offsets=offsets, unsafe=True)
        output = F.embedding_bag(
            columns, values, offsets, mode="sum", per_sample_weights=weights.to(values.dtype), include_last_offset=True
        ).float()
        if self.cache.prefix_length:
            prefix_weights = (prefix_scores - max_scores[:, None]).exp_()
            normalizer += prefix_weights.sum(-1, dtype=torch.float64).float()
            output += multiply_by_prefix(prefix_weights, value_kernels)
        return (output / normalizer[:, None]).to(query.dtype).view(batch_size, 1, query_heads, -1)

    def _get_sparsity_pattern(self, query_heads: int, kv_heads: int, window: int | None) -> tuple[Tensor, Tensor]:
        """Return a CSR matrix of the slots that each query head reads, and the row index of each of its entries."""
        if (key := (query_heads, kv_heads, window)) not in self.sparsity_patterns:
            head_offsets = np.arange(query_heads)[:, None] // (query_heads // kv_heads) * len(self.cache.ref_counts)
            visible_slots = [slots if window is None else slots[-window:] for slots in self.slot_tables]
            columns = torch.from_numpy(np.concatenate([(head_offsets + slots).ravel() for slots in visible_slots]))
            lengths = torch.tensor([len(slots) for slots in visible_slots]).repeat_interleave(query_heads)
            offsets, shape = F.pad(lengths.cumsum(0), (1, 0)), (len(lengths), kv_heads * len(self.cache.ref_counts))
            with warnings.catch_warnings(action="ignore"):  # torch warns that sparse tensors are in beta
                pattern = torch.sparse_csr_tensor(
                    offsets, columns, torch.zeros(len(columns)), shape, check_invariants=False
                )
            self.sparsity_patterns[key] = pattern, torch.repeat_interleave(lengths)
        return self.sparsity_patterns[key]
