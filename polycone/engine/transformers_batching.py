"""Static batching for transformers' `generate`. A request is prefilled once, however often its limit is raised."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from polycone.core.defaults import MAX_NEW_TOKENS
from polycone.engine.arms import use_arm_indices
from polycone.engine.batch_invariant import Float64Attention
from polycone.engine.capabilities import get_batching_mode, supports_cache_reorder
from polycone.engine.request import LimitCallback, Request
from polycone.engine.sampler import Sampler
from polycone.engine.transformers_backend import call_generate

_PADDING_MULTIPLE = 16
_MAX_FINISHED_FRACTION = 1 / 4  # finished requests stay in their batch until they are this fraction of it


class StaticBatcher:
    """Runs requests through `generate`, in batches of one padded length.

    Args:
        sampler: Selects each token, and provides the model.
        on_limit: Called with the requests that reach their `limit`, which it may raise.
        max_slots: The maximum number of cached tokens in a batch.
    """

    def __init__(self, sampler: Sampler, on_limit: LimitCallback, max_slots: int) -> None:
        self.model, self.sampler, self.on_limit, self.max_slots = sampler.model, sampler, on_limit, max_slots

    def run(self, requests: Sequence[Request], max_batch_size: int) -> Iterator[list[Request]]:
        """Yield groups of `requests` as they finish, running at most `max_batch_size` at once."""
        mode, groups = get_batching_mode(self.model), defaultdict(list)
        for request in requests:
            length = self._fit_padding(request) if mode == "padded" else len(request.prompt)
            groups[length, length > len(request.prompt)].append(request)
        for (length, _), group in groups.items():
            expected_length = length + min(max(request.max_tokens for request in group), MAX_NEW_TOKENS)
            max_size = 1 if mode == "single" else max(1, min(max_batch_size, self.max_slots // expected_length))
            size = math.ceil(len(group) / math.ceil(len(group) / max_size))  # balanced: a small last batch is slow
            for start in range(0, len(group), size):
                yield from self._run_batch(group[start : start + size], length)

    def _fit_padding(self, request: Request) -> int:
        """Return the padded prompt length, and lower the limits of `request` if the padding needs its context.

        Every prompt is padded, by an amount that depends only on its length, so its mask is the same in any batch.
        """
        length = (len(request.prompt) // _PADDING_MULTIPLE + 1) * _PADDING_MULTIPLE
        token_budget = self.model.context_length - length
        if token_budget > 2 * MAX_NEW_TOKENS:  # the last few tokens of a large budget do not justify another batch
            request.max_tokens = min(request.max_tokens, token_budget)
            request.limit = min(request.limit, request.max_tokens)
        return length if request.max_tokens <= token_budget else len(request.prompt)

    def _run_batch(self, batch: Sequence[Request], length: int) -> Iterator[list[Request]]:
        """Run `batch` to completion. If its cache exceeds `max_slots`, split it and defer one half."""
        pending: list[tuple[Sequence[Request], Any]] = [(batch, None)]
        while pending:
            requests, cache = pending.pop()
            cache = self._generate(requests, length, cache)
            running = [index for index, request in enumerate(requests) if not request.is_finished]
            halves = running[len(running) // 2 :], running[: len(running) // 2]
            must_split = self._exceeds_slots([requests[index] for index in running], length)
            for indices in halves if must_split else filter(None, [running]):
                subset_cache = copy.deepcopy(cache) if indices is halves[0] else cache
                subset_cache.reorder_cache(torch.tensor(indices))
                pending.append(([requests[index] for index in indices], subset_cache))
            yield [request for request in requests if request.is_finished]

    def _exceeds_slots(self, requests: Sequence[Request], length: int) -> bool:
        output_length = max((len(request.tokens) for request in requests), default=0)
        return len(requests) > 1 and len(requests) * (length + output_length) > self.max_slots

    def _generate(self, requests: Sequence[Request], length: int, cache: Any) -> Any:
        """Generate until `requests` finish or their batch should shrink, and return the cache to resume from."""
        attention, running = Float64Attention(), list(requests)
        can_shrink = len(requests) > 1 and supports_cache_reorder(self.model)

        def force_sampled_tokens(_ids: Tensor, logits: Tensor) -> Tensor:
            """Mask all but the sampler's token, so that the argmax in `generate` selects it."""
            indices = [index for index, request in enumerate(requests) if not request.is_finished]
            tokens = torch.zeros(len(requests), dtype=torch.long)
            if indices:
                tokens[indices] = torch.tensor(self.sampler.advance([requests[i] for i in indices], logits[indices]))
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None].to(logits.device), 0)

        def should_stop(ids: Tensor, _scores: Any, **_: Any) -> Tensor:
            if at_limit := [request for request in running if request.is_finished and not request.stopped]:
                with attention.pause():
                    self.on_limit(at_limit)
            running[:] = [request for request in running if not request.is_finished]
            is_sparse = len(running) <= (1 - _MAX_FINISHED_FRACTION) * len(requests)
            should_shrink = can_shrink and (is_sparse or self._exceeds_slots(requests, length))
            return torch.full((len(ids),), not running or should_shrink, device=ids.device)

        sequences, output_length = [request.prompt + request.tokens for request in requests], len(requests[0].tokens)
        token_budget = max(request.max_tokens for request in requests) - output_length
        inputs = {"logits_processor": [force_sampled_tokens], "stopping_criteria": [should_stop], "cache": cache}
        arms = torch.tensor([[request.arm] for request in requests])
        with use_arm_indices(arms), nullcontext() if self.model.stock else attention:
            output = call_generate(self.model, sequences, length + output_length, inputs, max_new_tokens=token_budget)
        return output.get("cache")
