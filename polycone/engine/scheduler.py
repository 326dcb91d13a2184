"""Continuous batching: waiting requests are admitted as running ones finish."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from polycone.engine.attention.decode import decode_step
from polycone.engine.attention.prefill import Windows
from polycone.engine.attention.prefix_tree import get_shared_prefix_length
from polycone.engine.kv_cache import BLOCK_SIZE, KVCache, SwapSpace
from polycone.engine.ngram_proposer import propose_draft_tokens
from polycone.engine.request import LimitCallback, Request
from polycone.engine.sampler import Sampler

_LOGITS_CHUNK_SIZE = 64  # the logits of a whole batch would be by far the largest tensor
_SWAP_IN_HEADROOM = 32  # decode steps that must fit in the cache after a swap-in
_SPECULATIVE_BATCH_SIZE = 16  # up to this size a step is bound by reading the weights, so extra rows are nearly free
_MIN_ADMISSION_FRACTION = 1 / 8  # of the running requests; a smaller prefill would be inefficient


class Scheduler:
    """Runs requests on a KV cache, with preemption and speculative decoding.

    Args:
        sampler: Selects each token, and provides the model.
        windows: Each layer's attention window.
        requests: The requests to run.
        prefix: Tokens that start every prompt.
        max_running: The maximum batch size.
        max_slots: The cache's maximum capacity, exceeded only to fit the longest request.
    """

    def __init__(
        self,
        sampler: Sampler,
        windows: Windows,
        requests: Sequence[Request],
        prefix: list[int],
        max_running: int,
        max_slots: int,
    ) -> None:
        self.model, self.sampler, self.max_running = sampler.model, sampler, max_running
        # Sorted so that adjacent requests share their prefixes.
        self.waiting = deque(sorted(requests, key=lambda request: (request.arm, request.prompt)))
        slot_counts = sorted(request.max_length - len(prefix) + BLOCK_SIZE for request in requests)
        capacity = max(slot_counts[-1], min(max_slots, sum(slot_counts[-max_running:])))
        self.kv_cache = KVCache(self.model, windows, capacity, prefix)
        self.swap_space = SwapSpace(self.kv_cache)
        self.running: dict[Request, np.ndarray] = {}
        """Each request's slot table, in order of admission."""
        self.expected_tokens = 2 * max(request.limit for request in requests)
        """The number of output tokens for which each request reserves slots."""

    def run(self, on_limit: LimitCallback) -> Iterator[list[Request]]:
        """Yield the requests that finish at each step, after `on_limit` has had the chance to extend them."""
        while self.waiting or self.running or self.swap_space.stack:
            self._preempt_requests()
            self._resume_requests()
            if any((drafts := self._propose_drafts()).values()):
                self._verify_draft_tokens(drafts)
            else:
                self._step()
            if at_limit := [request for request in self.running if request.is_finished and not request.stopped]:
                on_limit(at_limit)
            finished = [request for request in self.running if request.is_finished]
            for request in finished:
                self.kv_cache.free_slots(self.running.pop(request))
            yield finished

    def _step(self) -> None:
        """Decode the running requests, prefill newly admitted ones, and sample one token for each."""
        hidden_states = []
        if requests := list(self.running):
            new_slots = self.kv_cache.append_slots(np.array([slots[-1] for slots in self.running.values()]))
            self.running = dict(zip(requests, map(np.append, self.running.values(), new_slots), strict=True))
            tokens, arms = [request.tokens[-1] for request in requests], [request.arm for request in requests]
            hidden_states.append(decode_step(self.kv_cache, list(self.running.values()), tokens, arms))
        if admitted := self._admit_requests():
            prompts, arms = [request.prompt for request in admitted], [request.arm for request in admitted]
            slot_tables, hidden = self.kv_cache.prefill(prompts, arms)
            self.running.update(zip(admitted, slot_tables, strict=True))
            hidden_states.append(hidden)
        requests, hidden = list(self.running), torch.cat(hidden_states)
        size = _LOGITS_CHUNK_SIZE if hidden.is_cpu else len(hidden)
        for start in range(0, len(requests), size):
            self.sampler.advance(requests[start : start + size], self._compute_logits(hidden[start : start + size]))

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        # `Model.logits` applies a monotonic function to the head's output, which preserves the argmax.
        return (self.model.network.get_output_embeddings() if self.sampler.is_argmax else self.model.logits)(hidden)

    def _propose_drafts(self) -> dict[Request, list[int]]:
        """Return draft tokens for each running request, if few are running and none is queued."""
        draft_count = min(_SPECULATIVE_BATCH_SIZE, self.kv_cache.free_slot_count) // max(1, len(self.running)) - 1
        can_draft = draft_count > 0 and not (self.waiting or self.swap_space.stack)
        return {request: propose_draft_tokens(request, draft_count) for request in self.running if can_draft}

    def _verify_draft_tokens(self, drafts: dict[Request, list[int]]) -> None:
        """Decode each draft token as an extra row of one step, and accept it only if the sampler selects it."""
        slot_tables, tokens, arms = [], [], []
        for request, draft in drafts.items():
            slots = self.running[request]
            for token in (request.tokens[-1], *draft):
                slot_tables.append(slots := np.append(slots, self.kv_cache.append_slots(slots[-1:])))
                tokens.append(token)
                arms.append(request.arm)
        logits, start = self._compute_logits(decode_step(self.kv_cache, slot_tables, tokens, arms)), 0
        for request, draft in drafts.items():
            for index, expected in enumerate([*draft, None], start):
                if self.sampler.advance([request], logits[index : index + 1]) != [expected] or request.is_finished:
                    break
            start += len(draft) + 1
            self.running[request] = slot_tables[index]
            self.kv_cache.free_slots(slot_tables[start - 1][len(slot_tables[index]) :])

    def _preempt_requests(self) -> None:
        """Swap out the most recently admitted requests until each running request has a free slot."""
        while self.kv_cache.free_slot_count < len(self.running):
            self.swap_space.swap_out(*self.running.popitem())
            self.expected_tokens = max(self.expected_tokens, 2 * max(len(request.tokens) for request in self.running))

    def _resume_requests(self) -> None:
        """Swap in preempted requests while the cache has headroom for them."""
        while self.swap_space.stack:
            _, slot_count, _ = self.swap_space.stack[-1]
            required_slots = slot_count + _SWAP_IN_HEADROOM * (len(self.running) + 1)
            if self.running and self.kv_cache.free_slot_count < required_slots:
                break
            self.running.update([self.swap_space.swap_in()])

    def _estimate_remaining_tokens(self, request: Request) -> int:
        return max(0, min(request.max_tokens, max(self.expected_tokens, request.limit)) - len(request.tokens))

    def _admit_requests(self) -> list[Request]:
        """Dequeue and return the waiting requests that fit, or none if they are too few for an efficient prefill."""
        min_count = min(len(self.waiting), max(1, int(_MIN_ADMISSION_FRACTION * len(self.running))))
        if self.swap_space.stack or not self.waiting or self.max_running - len(self.running) < min_count:
            return []
        slot_budget = self.kv_cache.free_slot_count - sum(map(self._estimate_remaining_tokens, self.running))
        admitted: list[Request] = []
        for request in self.waiting:
            cached_count = self.kv_cache.prefix_length
            if admitted and admitted[-1].arm == request.arm:
                cached_count = get_shared_prefix_length([admitted[-1].prompt, request.prompt])
            slot_budget -= len(request.prompt) - cached_count + self._estimate_remaining_tokens(request)
            if slot_budget < 0 or len(self.running) + len(admitted) == self.max_running:
                break
            admitted.append(request)
        return [self.waiting.popleft() for _ in admitted] if len(admitted) >= min_count else []
