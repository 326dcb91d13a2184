"""Run a model through transformers' own attention, cache and `generate`."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from polycone.engine.attention.prefix_tree import get_shared_prefix_length
from polycone.engine.hooks import ForwardPass
from polycone.engine.model import Model

_MAX_BATCH_SIZE = 128  # each sequence gets a copy of the recurrent state, whatever its length
_PROBE_STEPS = 2  # one prefill and one decode step


def plan_equal_length_passes(model: Model, sequences: Sequence[list[int]], batch_tokens: int) -> Iterator[ForwardPass]:
    """Yield passes of about `batch_tokens` over `sequences`, with no padding or cache, which any model supports."""
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    for length, group in groupby(order, key=lambda index: len(sequences[index])):
        indices, batch_size = np.array(list(group)), max(1, batch_tokens // length)
        for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
            ids = torch.tensor([sequences[index] for index in batch], device=model.device)
            run = partial(model.network, input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
            yield ForwardPass(batch, np.arange(1, len(batch) + 1) * length - 1, ids.shape, run, exits_early=True)


def plan_prefix_passes(model: Model, sequences: Sequence[list[int]], batch_tokens: int) -> Iterator[ForwardPass]:
    """Yield a pass over the shared prefix of `sequences`, then passes of about `batch_tokens` on copies of its cache.

    This is for recurrent models, whose state cannot branch within a pass.
    """
    prefix_length = get_shared_prefix_length(sequences)
    prefix_cache = DynamicCache(config=model.config)

    def build_pass(batch: np.ndarray, last_indices: np.ndarray, rows: list[list[int]], cache: Any) -> ForwardPass:
        ids = torch.tensor(rows, device=model.device)
        run = partial(model.decoder, input_ids=ids, cache=cache, use_cache=True)
        return ForwardPass(batch, last_indices, ids.shape, run)

    if prefix_length:
        no_indices = np.empty(0, dtype=np.int64)
        yield build_pass(no_indices, no_indices, [sequences[0][:prefix_length]], prefix_cache)
    lengths = np.array([len(sequence) - prefix_length for sequence in sequences])
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        max_length = int(lengths[order[0]])
        batch, order = np.split(order, [max(1, min(batch_tokens // max_length, _MAX_BATCH_SIZE))])
        cache = copy.deepcopy(prefix_cache)
        if prefix_length:
            cache.reorder_cache(torch.zeros(len(batch), dtype=torch.long))
        # Right padding follows the captured token, so it needs no mask.
        rows = [(sequences[index][prefix_length:] + [0] * max_length)[:max_length] for index in batch]
        yield build_pass(batch, np.arange(len(batch)) * max_length + lengths[batch] - 1, rows, cache)


def generate_resumed_logits(model: Model, sequences: Sequence[list[int]], length: int, kept: list[int]) -> Tensor:
    """Generate one token for `sequences`, padded to `length`, then resume those at the `kept` indices from the cache.

    Returns:
        The logits of the second step, as (sequence, vocabulary).
    """
    output = call_generate(model, sequences, length, max_new_tokens=1)
    output.cache.reorder_cache(torch.tensor(kept))
    resumed = [[*sequences[index], int(output.sequences[index, -1])] for index in kept]
    inputs = {"cache": output.cache}
    return call_generate(model, resumed, length + 1, inputs, max_new_tokens=1, output_logits=True).logits[0]


def generate_logits(model: Model, sequences: Sequence[list[int]], pad_token_id: int | None = None) -> Tensor:
    """Return the (sequence, step, vocabulary) logits of the first steps for `sequences`, padded with `pad_token_id`."""
    params = {"pad_token_id": pad_token_id, "max_new_tokens": _PROBE_STEPS, "output_logits": True}
    return torch.stack(call_generate(model, sequences, max(map(len, sequences)), None, **params).logits, dim=1)


def call_generate(
    model: Model, sequences: Sequence[list[int]], length: int, inputs: dict[str, Any] | None = None, **params: Any
) -> Any:
    """Call `generate` greedily, ignoring the model's sampling parameters and penalties.

    Args:
        model: The model to run.
        sequences: The token ids of each prompt.
        length: The length to which they are left-padded.
        inputs: Keyword arguments for `generate`. Those that are None are omitted.
        **params: Fields of the generation config.

    Returns:
        The output object of `generate`.
    """
    original = model.network.generation_config
    if (pad_id := params.pop("pad_token_id", None)) is None:
        pad_id = max(0, original.pad_token_id) if isinstance(original.pad_token_id, int) else 0
    ids = torch.tensor([[pad_id] * (length - len(row)) + row for row in sequences], device=model.device)
    mask = torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in sequences], device=model.device)
    params |= {name: getattr(original, name) for name in ("bos_token_id", "decoder_start_token_id", "use_cache")}
    greedy = GenerationConfig(do_sample=False, pad_token_id=pad_id, return_dict_in_generate=True, **params)
    inputs = {name: value for name, value in (inputs or {}).items() if value is not None}
    # transformers fills every unset field from the model's generation config, including penalties.
    model.network.generation_config = greedy
    try:
        return model.network.generate(ids, attention_mask=mask, generation_config=greedy, **inputs)
    finally:
        model.network.generation_config = original
