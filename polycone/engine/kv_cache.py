"""The KV cache and its swap space. Each request has a table of slots, so a shared prefix is stored once."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import IO

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from polycone.engine.attention.prefill import KeyValues, TreeAttention, Windows, get_default_batch_tokens
from polycone.engine.attention.prefix_tree import build_tree
from polycone.engine.batch_invariant import Kernel, build_invariant_kernel
from polycone.engine.model import Model
from polycone.engine.request import Request

BLOCK_SIZE = 16
_MAX_FUSED_PREFIX_LENGTH = 64


def reads_in_place(device: torch.device) -> bool:
    """Return whether decoding on `device` reads the cache with sparse matmuls instead of gathering it.

    On a CPU, fused attention is several times slower for one query. On a GPU, the number of kernel launches dominates.
    """
    return device.type == "cpu"


def _allocate_buffer(slot_count: int, template: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an uninitialised (slot, head, head_dim) buffer for tensors like `template`.

    On a CPU it is head-major and in a private mapping: on the heap, unused slots would reuse resident pages.
    """
    _, head_count, head_dim = template.shape
    if not template.is_cpu:
        return template.new_empty((slot_count, head_count, head_dim), dtype=dtype)
    pages = mmap.mmap(-1, slot_count * head_count * head_dim * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(head_count, slot_count, head_dim).transpose(0, 1)


class KVCache:
    """Reference-counted slots. The lowest free ones are allocated first, so unused CPU pages are never touched.

    Args:
        model: The model whose keys and values are stored.
        windows: Each layer's attention window.
        capacity: The number of slots, excluding the shared prefix.
        shared_prefix: Tokens that start every request. They take the first slots, and are in no slot table.
    """

    def __init__(self, model: Model, windows: Windows, capacity: int, shared_prefix: Sequence[int] = ()) -> None:
        self.model, self.windows, self.prefix_length = model, windows, 0
        self.ref_counts = np.zeros(capacity + len(shared_prefix), dtype=np.int32)
        self.layers: KeyValues = {}
        self._prefix_kernels: dict[int, tuple[list[Kernel], list[Kernel]]] = {}
        if shared_prefix:
            self.prefill([shared_prefix], [0])
            self.prefix_length = len(shared_prefix)

    @property
    def free_slot_count(self) -> int:
        """The number of slots that no request references."""
        return int(np.count_nonzero(self.ref_counts == 0))

    def allocate_slots(self, count: int) -> np.ndarray:
        """Allocate and return the lowest `count` free slots."""
        slots = np.flatnonzero(self.ref_counts == 0)[:count]
        self.ref_counts[slots] = 1
        return slots

    def append_slots(self, last_slots: np.ndarray) -> np.ndarray:
        """Allocate and return one slot for each of `last_slots`, adjacent if possible, for locality of reads."""
        slots = np.minimum(last_slots + 1, len(self.ref_counts) - 1)
        is_adjacent = (self.ref_counts[slots] == 0) & (slots % BLOCK_SIZE != 0)
        is_adjacent[np.setdiff1d(np.arange(len(slots)), np.unique(slots, return_index=True)[1])] = False
        self.ref_counts[slots[is_adjacent]] = 1
        blocks = self.ref_counts[: len(self.ref_counts) // BLOCK_SIZE * BLOCK_SIZE].reshape(-1, BLOCK_SIZE)
        missing_count = int(np.count_nonzero(~is_adjacent))
        block_starts = np.flatnonzero(~blocks.any(1))[:missing_count] * BLOCK_SIZE
        self.ref_counts[block_starts] = 1
        slots[~is_adjacent] = np.r_[block_starts, self.allocate_slots(missing_count - len(block_starts))]
        return slots

    def free_slots(self, slots: np.ndarray) -> None:
        """Drop one reference to each of `slots`."""
        self.ref_counts[slots] -= 1

    def store(self, layer: int, slots: np.ndarray, keys: Tensor, values: Tensor) -> None:
        """Write the (token, head, head_dim) `keys` and `values` of `layer` to `slots`."""
        if layer not in self.layers:
            key_dtype = torch.float32 if reads_in_place(keys.device) else keys.dtype  # sparse matmuls need float32
            allocate = partial(_allocate_buffer, len(self.ref_counts))
            self.layers[layer] = allocate(keys, key_dtype), allocate(values, values.dtype)
        indices = torch.from_numpy(slots).to(keys.device)
        for buffer, source in zip(self.layers[layer], (keys, values), strict=True):
            buffer.transpose(0, 1).index_copy_(1, indices, source.to(buffer.dtype).transpose(0, 1))

    def store_layers(self, slots: np.ndarray, key_values: KeyValues) -> None:
        """Move each layer of `key_values`, except the shared prefix, to `slots`. This empties `key_values`."""
        while key_values:
            layer, (keys, values) = key_values.popitem()
            self.store(layer, slots, keys[self.prefix_length :], values[self.prefix_length :])

    def get_prefix_kernels(self, layer: int) -> tuple[list[Kernel], list[Kernel]]:
        """Return the kernels that multiply by the shared prefix's keys, and by its values, in `layer`.

        There is one per KV head. For a short prefix the call overhead dominates, so the heads are fused into one.
        """
        if layer not in self._prefix_kernels:
            keys, values = (list(buffer[: self.prefix_length].unbind(1)) for buffer in self.layers[layer])
            if self.prefix_length <= _MAX_FUSED_PREFIX_LENGTH:
                keys, values = [torch.block_diag(*keys)], [torch.block_diag(*values)]
            value_kernels = [build_invariant_kernel(matrix.T) for matrix in values]
            self._prefix_kernels[layer] = list(map(build_invariant_kernel, keys)), value_kernels
        return self._prefix_kernels[layer]

    def prefill(self, prompts: Sequence[Sequence[int]], arms: Sequence[int]) -> tuple[list[np.ndarray], Tensor]:
        """Prefill `prompts` in their `arms`, and return each one's slot table and last hidden state."""
        tree, start = build_tree(prompts, arms), self.prefix_length
        attention = TreeAttention(self.model, tree, self.windows, keep_all=True)
        for layer, (keys, values) in self.layers.items() if start else ():
            attention.key_values[layer] = keys[:start].to(values.dtype), values[:start]
        hidden = attention.prefill(get_default_batch_tokens(self.model), cached_count=start)[tree.last - start]
        slots = self.allocate_slots(len(tree) - start)
        self.store_layers(slots, attention.key_values)
        slot_tables = [slots[tree.path(node)[start:] - start] for node in tree.last]
        self.free_slots(slots)
        np.add.at(self.ref_counts, np.concatenate(slot_tables), 1)
        return slot_tables, hidden


class SwapSpace:
    """A stack of preempted requests, whose keys and values move from `kv_cache` to a temporary file."""

    def __init__(self, kv_cache: KVCache) -> None:
        self.kv_cache = kv_cache
        self.stack: list[tuple[Request, int, int]] = []
        """Each request with its slot count and its file offset."""

    @cached_property
    def _file(self) -> IO[bytes]:
        """An unlinked file, so that a killed process leaves nothing on disk."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def swap_out(self, request: Request, slots: np.ndarray) -> None:
        """Push `request` with the contents of its `slots`, and free them."""
        buffers = {f"{layer}.{index}": pair[index] for layer, pair in self.kv_cache.layers.items() for index in (0, 1)}
        self.stack.append((request, len(slots), self._file.seek(0, os.SEEK_END)))
        self._file.write(save({name: buffer[slots].cpu().contiguous() for name, buffer in buffers.items()}))
        self.kv_cache.free_slots(slots)

    def swap_in(self) -> tuple[Request, np.ndarray]:
        """Pop the last request swapped out, and return it with its new slot table."""
        request, slot_count, offset = self.stack.pop()
        self._file.seek(offset)
        tensors, slots = load(self._file.read()), self.kv_cache.allocate_slots(slot_count)
        self._file.truncate(offset)
        for layer, (keys, _) in self.kv_cache.layers.items():
            self.kv_cache.store(layer, slots, *(tensors[f"{layer}.{index}"].to(keys.device) for index in (0, 1)))
        return request, slots
