"""Generate requests on the fastest path that is correct for the model."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from polycone.checkpoints.architectures import get_hidden_size, get_layer_count
from polycone.core.memory import get_memory_budget
from polycone.engine.attention.prefix_tree import get_shared_prefix_length
from polycone.engine.batch_invariant import prepare_batch_invariance
from polycone.engine.capabilities import MAX_PROBE_LENGTH, PROBE_TEXT, get_generation_windows, logger
from polycone.engine.kv_cache import reads_in_place
from polycone.engine.model import Model, ProbeResult
from polycone.engine.request import LimitCallback, Request
from polycone.engine.sampler import Sampler
from polycone.engine.scheduler import Scheduler
from polycone.engine.transformers_batching import StaticBatcher

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 192, 512  # a small model reaches full throughput at about these sizes
_STATIC_CPU_BATCH_SIZE = 128  # a recurrent state is much larger than a sequence's keys and values
_MAX_KV_CACHE_BYTES = 4 * 2**30
_DEFAULT_HIDDEN_SIZE, _DEFAULT_LAYER_COUNT = 4096, 32  # for sizing batches when the config has neither
# Finished requests are buffered up to this fraction of a batch or this timeout, so that they are graded together.
_FLUSH_FRACTION, _FLUSH_TIMEOUT_SECONDS = 1 / 4, 10.0


def get_max_batch_size(model: Model) -> int:
    """Return the maximum number of running requests on the device of `model`."""
    return GPU_BATCH_SIZE if model.device.type == "cuda" else CPU_BATCH_SIZE


def _get_max_slots(model: Model) -> int:
    """Return the number of tokens whose keys and values fit the memory budget."""
    config = model.config.to_dict()
    width, layer_count = (
        get_hidden_size(config) or _DEFAULT_HIDDEN_SIZE,
        get_layer_count(config) or _DEFAULT_LAYER_COUNT,
    )
    heads, kv_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
    kv_width = width * kv_heads // heads if isinstance(heads, int) and isinstance(kv_heads, int) else width
    value_bytes = model.network.dtype.itemsize
    token_bytes = layer_count * kv_width * (value_bytes + (4 if reads_in_place(model.device) else value_bytes))
    if model.device.type == "cuda":
        return torch.cuda.get_device_properties(model.device).total_memory // 12 // token_bytes
    return min(_MAX_KV_CACHE_BYTES, get_memory_budget()) // token_bytes


def generate_requests(
    model: Model,
    requests: Sequence[Request],
    sampler: Sampler,
    on_limit: LimitCallback = lambda _: None,
    shared_prefix: Sequence[int] = (),
) -> Iterator[list[Request]]:
    """Generate tokens until every request has finished.

    Args:
        model: The model to run.
        requests: Updated in place with their output tokens.
        sampler: Selects each token.
        on_limit: Called with the requests that reach their `limit`, which it may raise.
        shared_prefix: Token ids that are computed once for all prompts that start with them.

    Yields:
        Groups of finished requests.

    Raises:
        MeasurementError: The logits are not finite, or the sampling parameters are invalid.
    """
    if not requests:
        return
    batch_invariance = nullcontext if model.stock else prepare_batch_invariance(model.network)
    steps = _run_steps(model, requests, sampler, on_limit, list(shared_prefix))
    remaining = len(requests)
    while remaining:
        finished: list[Request] = []
        flush_size = min(remaining, _FLUSH_FRACTION * get_max_batch_size(model))
        deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
        # Exited before each yield, so that an abandoned generator leaves no stale repacked weights in the model.
        with torch.inference_mode(), batch_invariance():
            while len(finished) < flush_size and not (finished and time.monotonic() > deadline):
                finished += next(steps)
        remaining -= len(finished)
        yield finished


def _run_steps(
    model: Model, requests: Sequence[Request], sampler: Sampler, on_limit: LimitCallback, prefix: list[int]
) -> Iterator[list[Request]]:
    groups, batch_size = defaultdict(list), get_max_batch_size(model)
    for request in requests:
        length = len(request.prompt)
        has_prefix = request.arm == 0 and 0 < len(prefix) < length and request.prompt[: len(prefix)] == prefix
        groups[length <= MAX_PROBE_LENGTH and request.max_length <= 2 * MAX_PROBE_LENGTH, has_prefix].append(request)
    for (can_probe, has_prefix), group in groups.items():
        lengths = max(len(request.prompt) for request in group), max(request.max_length for request in group)
        if can_probe and (windows := get_generation_windows(model, *lengths)) is not None:
            scheduler = Scheduler(sampler, windows, group, prefix * has_prefix, batch_size, _get_max_slots(model))
            yield from scheduler.run(on_limit)
        else:
            logger.info("using transformers' generate: no prefix_tree for %d prompt and %d total tokens", *lengths)
            static_size = min(batch_size, _STATIC_CPU_BATCH_SIZE) if model.device.type == "cpu" else batch_size
            yield from StaticBatcher(sampler, on_limit, _get_max_slots(model)).run(group, static_size)


class _RecordingSampler(Sampler):
    """Records the logits of one request, and ignores stop tokens."""

    def __init__(self, model: Model, request: Request) -> None:
        super().__init__(model)
        self.request, self.stop_token_ids = request, set()
        self.logits: list[Tensor] = []

    def advance(self, requests: Sequence[Request], logits: Tensor) -> list[int]:
        self.logits += [row.clone() for request, row in zip(requests, logits, strict=True) if request is self.request]
        return super().advance(requests, logits)


def is_batch_invariant(model: Model) -> bool:
    """Return whether `model` gives a prompt bit-identical logits alone and in a batch. Only a CPU can."""
    if model.device.type != "cpu":
        return False
    if (key := ("batch_invariance",)) not in model.capabilities:
        tokens = model.tokenizer.encode(PROBE_TEXT, add_special_tokens=False)[:10]
        prompts = [tokens, *(tokens[:2] + tokens[start:][::-1] for start in range(2, 10))]
        logits = []
        for batch_size in (1, len(prompts)):
            requests = [Request(prompt, 2, 2) for prompt in prompts[:batch_size]]
            sampler = _RecordingSampler(model, requests[0])
            list(generate_requests(model, requests, sampler, shared_prefix=tokens[:1]))
            logits.append(torch.stack(sampler.logits))
        model.capabilities[key] = ProbeResult("supported" if torch.equal(*logits) else "unsupported")
        logger.info("batch_invariance is %s", model.capabilities[key].status)
    return model.capabilities[key].status == "supported"


def generate_ids(
    model: Model, sequences: Sequence[list[int]], max_new_tokens: int, arms: Sequence[int] = ()
) -> list[list[int]]:
    """Return up to `max_new_tokens` greedy tokens for each of `sequences`, run in its arm, without the stop token."""
    prompt_arms = zip(sequences, arms or [0] * len(sequences), strict=True)
    requests = [Request(prompt, max_new_tokens, max_new_tokens, arm) for prompt, arm in prompt_arms]
    prefix = sequences[0][: get_shared_prefix_length(sequences)] if sequences and not any(arms) else []
    list(generate_requests(model, requests, Sampler(model), shared_prefix=prefix))
    return [request.tokens for request in requests]


def decode_token_ids(model: Model, sequences: Sequence[list[int]]) -> list[str]:
    """Return the text of each of `sequences`, without special tokens."""
    return [model.tokenizer.decode(ids, skip_special_tokens=True) for ids in sequences]
