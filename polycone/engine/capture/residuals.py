"""Residual activations at the last prompt token."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np

from polycone.core.errors import InputError
from polycone.core.progress import Progress, ignore_progress
from polycone.engine.attention.prefill import TreeAttention, Windows, get_default_batch_tokens
from polycone.engine.attention.prefix_tree import build_tree, get_shared_prefix_length
from polycone.engine.capabilities import get_tree_windows, supports_prefix_cache
from polycone.engine.chat import encode_prompts
from polycone.engine.hooks import ForwardPass, collect_block_outputs
from polycone.engine.kernels import use_onednn_linears
from polycone.engine.model import Model
from polycone.engine.transformers_backend import plan_equal_length_passes, plan_prefix_passes

# Short sequences gain from batching. Longer ones need a mask, whose cost only a long shared prefix offsets.
_SHORT_LENGTH, _MAX_PREFIX_CACHE_LENGTH = 128, 4096


def capture(
    model: Model,
    texts: Sequence[str],
    *,
    system: str | None = None,
    batch_tokens: int | None = None,
    progress: Progress = ignore_progress,
) -> np.ndarray:
    """Capture each block's output, before the final norm, at the last token of each prompt.

    Args:
        model: The model to run.
        texts: User messages, which are rendered with the chat template.
        system: The system prompt, if any.
        batch_tokens: Tokens per forward pass. The default depends on the device.
        progress: Called with the stage name, the completed count and the total.

    Returns:
        A float32 array of shape (prompt, layer, hidden).

    Raises:
        InputError: `batch_tokens` is below 1, a prompt cannot be encoded, or the model has no finite residual stream.
    """
    if batch_tokens is not None and batch_tokens < 1:
        raise InputError(f"batch_tokens must be at least 1, got {batch_tokens}")
    sequences = encode_prompts(model, texts, system=system)
    if not sequences:
        return np.empty((0, len(model.blocks), model.config.hidden_size), dtype=np.float32)
    batch_tokens = batch_tokens or get_default_batch_tokens(model)
    if (windows := get_tree_windows(model, sequences)) is not None:
        passes = _plan_tree_passes(model, sequences, windows, batch_tokens)
    elif _is_prefix_cache_faster(sequences) and supports_prefix_cache(model):
        passes = plan_prefix_passes(model, sequences, batch_tokens)
    else:
        passes = plan_equal_length_passes(model, sequences, batch_tokens)
    with nullcontext() if model.stock else use_onednn_linears(model.network, repack=False):
        return collect_block_outputs(model, passes, len(texts), progress)


def _is_prefix_cache_faster(sequences: list[list[int]]) -> bool:
    length_limit = max(_SHORT_LENGTH, min(_MAX_PREFIX_CACHE_LENGTH, 2 * get_shared_prefix_length(sequences)))
    return max(map(len, sequences)) <= length_limit


def _plan_tree_passes(model: Model, sequences: list[list[int]], windows: Windows, size: int) -> Iterator[ForwardPass]:
    tree = build_tree(sequences)
    chunks = TreeAttention(model, tree, windows).chunks(size)
    for start in range(0, len(tree), size):
        indices = np.flatnonzero((start <= tree.last) & (tree.last < start + size))
        yield ForwardPass(indices, tree.last[indices] - start, (1, min(size, len(tree) - start)), chunks.__next__)
