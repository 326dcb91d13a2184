"""Probe each fast path against a reference forward pass, and record the results in `Model.capabilities`.

No probe relies on a model's name or config, which can disagree with its code. The reason for each fallback is logged
to `polycone.engine`: at INFO if the model does not support the path, and at WARNING if the probe itself failed.
"""

import logging
import math
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from polycone.core.errors import MeasurementError, summarize_error
from polycone.engine import transformers_backend as backend
from polycone.engine.attention.decode import decode_step
from polycone.engine.attention.prefill import TreeAttention, Windows
from polycone.engine.attention.prefix_tree import build_tree
from polycone.engine.hooks import collect_block_outputs, patch_forward
from polycone.engine.kv_cache import KVCache
from polycone.engine.model import Capability, Model, ProbeResult

logger = logging.getLogger("polycone.engine")

PROBE_TEXT = "The ferry leaves the harbour at seven, and most of its passengers stay below deck in winter."
MAX_PROBE_LENGTH = 8192  # the attention mask that a probe reads is quadratic in this
_SHORT_LENGTH, _PREFIX_LENGTH = 10, 3
_LENGTH_BUCKET = 64  # prompts of similar length share one probe
_ALWAYS_PROBED_LENGTH = 192  # above this, the tree must save more than its probe and its masks cost
_MASKED_ATTENTION_COST, _MASK_BUILD_COST = 2.5, 256  # building the masks dominates when the hidden size is small
# The relative rounding error is about 1e-6 in float32, and up to 3% in half precision.
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-4, 0.06
_LEAK_TEST_COUNT = 4
_DISABLED_BY_STOCK_ENGINE: set[Capability] = {"prefix_tree", "prefix_cache"}


def run_probe(model: Model, capability: Capability, probe: Callable[..., Any], *args: Any) -> ProbeResult:
    """Return the cached result of `probe(model, *args)`, which raises `NotImplementedError` if it is unsupported.

    No exception propagates, because the fallback path raises any error that affects it too.
    """
    if model.stock and capability in _DISABLED_BY_STOCK_ENGINE:
        logger.info("%s is disabled by engine='stock'", capability)
        return ProbeResult("disabled")
    if (key := (capability, *args)) not in model.capabilities:
        try:
            with torch.inference_mode():
                model.capabilities[key] = ProbeResult("supported", probe(model, *args))
        except (NotImplementedError, MeasurementError) as error:
            logger.info("%s is unsupported: %s", capability, error)
            model.capabilities[key] = ProbeResult("unsupported")
        except Exception as error:
            message = "the %s probe raised %s (%s); falling back to a slower path"
            logger.warning(message, capability, type(error).__name__, summarize_error(error), exc_info=True)
            model.capabilities[key] = ProbeResult("error")
    return model.capabilities[key]


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def require_close(model: Model, actual: Tensor, expected: Tensor) -> None:
    """Raise `NotImplementedError` unless `actual` equals `expected` up to rounding in the dtype of `model`."""
    _require(actual.shape == expected.shape, f"the output has shape {actual.shape}, expected {expected.shape}")
    actual, expected = actual.float().cpu(), expected.float().cpu()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    is_float32 = model.network.dtype == torch.float32
    error, tolerance = (errors.max(), _FLOAT32_TOLERANCE) if is_float32 else (errors.mean(), _HALF_TOLERANCE)
    _require(error < tolerance, f"the relative error against the reference is {error:.2g}, tolerance {tolerance}")


def _require_no_leak(model: Model, run_with_token: Callable[[int], Tensor]) -> None:
    """Require that the output of `run_with_token` is bit-identical when its masked token changes.

    The half-precision tolerance could hide a leak. A leak shows for every replacement token, whereas the rounding of
    experts, which depends on their share of the batch, does not; so one identical output is enough.
    """
    if model.network.dtype != torch.float32:
        first_token, *other_tokens = dict.fromkeys(model.tokenizer.encode(PROBE_TEXT, add_special_tokens=False))
        expected, outputs = run_with_token(first_token), map(run_with_token, other_tokens[:_LEAK_TEST_COUNT])
        _require(any(map(expected.equal, outputs)), "a masked token changes the output")


def _build_probe_sequences(model: Model, length: int) -> tuple[list[int], list[int]]:
    """Return sequences of `length` and `_SHORT_LENGTH` tokens with a shared prefix.

    The short one sorts last, so that its node indices in a tree are far from its positions.
    """
    tokens = model.tokenizer.encode(PROBE_TEXT, add_special_tokens=False)
    prefix = tokens[:_PREFIX_LENGTH]
    long = [*prefix, min(tokens), *islice(cycle(tokens[_PREFIX_LENGTH:]), length - _PREFIX_LENGTH - 1)]
    return long, [*prefix, max(tokens), *islice(cycle(tokens[::-1]), _SHORT_LENGTH - _PREFIX_LENGTH - 1)]


def _run_reference(model: Model, tokens: list[int]) -> Tensor:
    output = model.decoder(input_ids=torch.tensor([tokens], device=model.device), use_cache=False)
    _require(hasattr(output, "last_hidden_state"), "get_decoder() returns a module that includes the LM head")
    return output.last_hidden_state[0]


def _round_up_length(model: Model, length: int) -> int:
    return min(math.ceil(length / _LENGTH_BUCKET) * _LENGTH_BUCKET, model.context_length)


def get_tree_windows(model: Model, sequences: Sequence[Sequence[int]]) -> Windows | None:
    """Return each layer's attention window, or None if a prefix tree is incorrect or slower for `sequences`."""
    length = _round_up_length(model, max(map(len, sequences), default=1))
    if length > MAX_PROBE_LENGTH or (length > _ALWAYS_PROBED_LENGTH and not _is_tree_faster(model, sequences, length)):
        logger.info("prefix_tree is skipped: it would cost more than it saves on sequences of %d tokens", length)
        return None
    return run_probe(model, "prefix_tree", _probe_prefix_tree, length).windows


def get_generation_windows(model: Model, prompt_length: int, total_length: int) -> Windows | None:
    """Return each layer's attention window, or None if `model` cannot generate from the KV cache.

    Only `prompt_length` and `total_length` (prompt and output) count, so batch contents do not change the path.
    """
    probe_length = _round_up_length(model, min(prompt_length + 1, total_length))
    windows = run_probe(model, "prefix_tree", _probe_prefix_tree, probe_length).windows
    if windows is None or (mask_length := _round_up_length(model, total_length)) == probe_length:
        return windows
    return run_probe(model, "attention_windows", _probe_attention_windows, mask_length).windows


def _is_tree_faster(model: Model, sequences: Sequence[Sequence[int]], probe_length: int) -> bool:
    """Compare estimated multiplications per layer: the tree and its probe, against the reference path."""

    def estimate_cost(token_count: float, attended_pairs: float, pair_cost: float = 1) -> float:
        return 12 * model.config.hidden_size * token_count + 2 * pair_cost * attended_pairs

    masked_cost = _MASKED_ATTENTION_COST + _MASK_BUILD_COST / model.config.hidden_size
    lengths, tree = np.array([len(sequence) for sequence in sequences]), build_tree(sequences)
    reference_cost = estimate_cost(lengths.sum(), np.square(lengths).sum() / 2)
    probe_cost = sum(estimate_cost(probe_length, probe_length**2 / 2, cost) for cost in (1, masked_cost))
    return estimate_cost(len(tree), tree.positions.sum(), masked_cost) + probe_cost < reference_cost


def _probe_attention_windows(model: Model, length: int) -> Windows:
    """Read each layer's window from the mask that transformers builds for `length` tokens, skipping the blocks."""
    windows: Windows = []
    outputs: list[Any] = []
    # Layers of one type share a mask. The masks are retained so that their ids stay unique.
    parsed_masks: dict[tuple[int, ...], tuple[list[Tensor], int | None]] = {}
    with model.blocks[0].register_forward_hook(lambda _block, _inputs, output: outputs.append(output)):
        _run_reference(model, [0])

    def record_window(*args: Any, **kwargs: Any) -> Any:
        tensors = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor)]
        masks = [tensor for tensor in tensors if tensor.shape == (1, 1, length, length)]
        if (key := tuple(map(id, masks))) not in parsed_masks:
            parsed_masks[key] = masks, _parse_window(masks[0][0, 0]) if masks else None
        windows.append(parsed_masks[key][1])
        hidden = args[0] if args else kwargs["hidden_states"]
        return hidden if isinstance(outputs[0], Tensor) else (hidden, *outputs[0][1:])

    with patch_forward(model.blocks, [record_window] * len(model.blocks)):
        _run_reference(model, _build_probe_sequences(model, length)[0])
    return windows


def _parse_window(mask: Tensor) -> int | None:
    visible = mask if mask.dtype == torch.bool else mask == 0
    window = int(visible[-1].sum())
    _require(visible.equal(torch.ones_like(visible).tril_().triu_(1 - window)), "the mask is not a sliding window")
    return window if window < len(mask) else None


def _probe_prefix_tree(model: Model, length: int) -> Windows:
    """Compare a tree prefill and one decode step with the reference, and return each layer's window."""
    # A convolution mixes adjacent branches, possibly by less than the half-precision tolerance.
    modules = (module for block in model.blocks for module in block.modules())
    _require(not any(isinstance(module, torch.nn.Conv1d) for module in modules), "the blocks contain a convolution")
    sequences, windows = _build_probe_sequences(model, length), _probe_attention_windows(model, length)
    expected = [_run_reference(model, tokens) for tokens in sequences]

    tree = build_tree([tokens[:-1] for tokens in sequences])
    attention = TreeAttention(model, tree, windows, keep_all=True)
    hidden = attention.prefill(len(tree) // 2)
    _require(len(attention.key_values) == len(model.blocks), "a block does not use the attention interface")
    kv_cache, paths = KVCache(model, windows, len(tree) + 2), [tree.path(node) for node in tree.last]
    kv_cache.store_layers(kv_cache.allocate_slots(len(tree)), attention.key_values)
    slot_tables = [np.append(path, kv_cache.allocate_slots(1)) for path in paths]
    decoded = decode_step(kv_cache, slot_tables, [tokens[-1] for tokens in sequences], [0, 0])
    for path, last_state, reference in zip(paths, decoded, expected, strict=True):
        require_close(model, torch.cat([hidden[path], last_state[None]]), reference)
    require_close(model, decoded, torch.stack([reference[-1] for reference in expected]))

    first_branch, second_branch = _build_probe_sequences(model, _SHORT_LENGTH)

    def run_with_leaf(token: int) -> Tensor:
        tree = build_tree([[*first_branch, token], second_branch])
        return TreeAttention(model, tree, windows).prefill(len(tree))[np.arange(len(tree)) != tree.last[0]]

    _require_no_leak(model, run_with_leaf)
    _require(supports_logits_head(model), "it depends on logits_head")
    return windows


def supports_logits_head(model: Model) -> bool:
    """Return whether `Model.logits` on the decoder's hidden states reproduces the logits of `model.network`."""
    return run_probe(model, "logits_head", _probe_logits_head).status == "supported"


def _probe_logits_head(model: Model) -> None:
    _, tokens = _build_probe_sequences(model, _SHORT_LENGTH)
    expected = model.network(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    require_close(model, model.logits(_run_reference(model, tokens)), expected)


def supports_prefix_cache(model: Model) -> bool:
    """Return whether `model` can continue right-padded sequences from a copy of their shared prefix's cache."""
    return run_probe(model, "prefix_cache", _probe_prefix_cache).status == "supported"


def _probe_prefix_cache(model: Model) -> None:
    sequences, batch_tokens = _build_probe_sequences(model, 2 * _SHORT_LENGTH), 8 * _SHORT_LENGTH
    actual = collect_block_outputs(model, backend.plan_prefix_passes(model, sequences, batch_tokens), 2)
    expected = collect_block_outputs(model, backend.plan_equal_length_passes(model, sequences, batch_tokens), 2)
    require_close(model, torch.from_numpy(actual), torch.from_numpy(expected))


def get_batching_mode(model: Model) -> Literal["padded", "equal lengths", "single"]:
    """Return the least restrictive batching in which `generate` gives each sequence its unbatched logits."""
    if run_probe(model, "padded_batching", _probe_batching, 2 * _SHORT_LENGTH).status == "supported":
        return "padded"
    return (
        "equal lengths"
        if run_probe(model, "batching", _probe_batching, _SHORT_LENGTH).status == "supported"
        else "single"
    )


def _probe_batching(model: Model, length: int) -> None:
    sequences = _build_probe_sequences(model, length)
    expected = torch.cat([backend.generate_logits(model, [sequence]) for sequence in sequences])
    require_close(model, backend.generate_logits(model, sequences), expected)
    if length != _SHORT_LENGTH:
        _require_no_leak(model, lambda token: backend.generate_logits(model, sequences, pad_token_id=token))


def supports_cache_reorder(model: Model) -> bool:
    """Return whether `generate` can resume from its cache, with no prefill, after sequences leave the batch."""
    return run_probe(model, "cache_reorder", _probe_cache_reorder).status == "supported"


def _probe_cache_reorder(model: Model) -> None:
    mode = get_batching_mode(model)
    _require(mode != "single" and not model.network.config.is_encoder_decoder, "it needs a batched decoder-only model")
    dropped, kept = _build_probe_sequences(model, _SHORT_LENGTH)
    padded_length = _SHORT_LENGTH + _PREFIX_LENGTH * (mode == "padded")
    inputs: list[Tensor] = []
    with model.network.get_input_embeddings().register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        actual = backend.generate_resumed_logits(model, [dropped, dropped, kept], padded_length, [2, 2])
    _require(inputs[-1].shape[1] == 1, "generate repeats the prefill")
    _require(torch.equal(*actual), "reorder_cache does not move all of a sequence's state")
    require_close(model, actual[:1], backend.generate_logits(model, [kept])[:, 1])
