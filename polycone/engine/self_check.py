"""Compare generation on an accelerator with stock transformers, on a run's own prompts and sampling settings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from polycone.core.files import hash_json
from polycone.engine.capabilities import MAX_PROBE_LENGTH, require_close, run_probe
from polycone.engine.generation import generate_requests
from polycone.engine.model import Model
from polycone.engine.request import Request
from polycone.engine.sampler import Sampler

_PROMPT_COUNT, _STEP_COUNT = 16, 4
_TIE_BREAK_RANGE = 0.01


class _RecordingSampler(Sampler):
    """Records each request's logits, and ignores stop tokens."""

    def __init__(self, model: Model, params: dict[str, Any]) -> None:
        super().__init__(model, params)
        self.is_argmax = False
        self.logits: dict[Request, list[Tensor]] = defaultdict(list)

    def advance(self, requests: Sequence[Request], logits: Tensor) -> list[int]:
        tokens = self.sample_tokens(requests, _break_ties(logits))
        for request, token, row in zip(requests, tokens, logits, strict=True):
            request.tokens.append(token)
            self.logits[request].append(row.clone())
        return tokens


def _break_ties(logits: Tensor) -> Tensor:
    """Half-precision logits often tie, and which tied tokens top-p keeps depends on the sorting algorithm."""
    return logits + torch.linspace(0, _TIE_BREAK_RANGE, logits.shape[1], device=logits.device)


def needs_self_check(model: Model) -> bool:
    """Return whether `model` would use a fast path on a device that the tests do not cover."""
    return model.device.type != "cpu" and not model.stock


def passes_self_check(model: Model, prompts: Sequence[list[int]], params: dict[str, Any], prefix: list[int]) -> bool:
    """Return whether `model` agrees with stock transformers on some of `prompts`, from the shortest to the longest.

    Args:
        model: The model to check.
        prompts: The token ids of all prompts of the run.
        params: The result of `resolve_sampling_params`.
        prefix: The token ids that the run computes once for all prompts.
    """
    limit = min(MAX_PROBE_LENGTH, model.context_length - _STEP_COUNT)
    ordered = sorted((prompt for prompt in prompts if len(prompt) <= limit), key=len, reverse=True)
    selected = ordered[:: max(1, len(ordered) // _PROMPT_COUNT)][: _PROMPT_COUNT - 1] + ordered[-1:]

    def compare_with_reference(_model: Model, _key: str) -> None:
        requests = [Request(prompt, _STEP_COUNT, _STEP_COUNT, seed=seed) for seed, prompt in enumerate(selected)]
        sampler, reference_sampler = _RecordingSampler(model, params), Sampler(replace(model, stock=True), params)
        list(generate_requests(model, requests, sampler, shared_prefix=prefix))
        for request in requests:
            logits = torch.stack(sampler.logits[request])
            steps = [replace(request, tokens=request.tokens[:step]) for step in range(len(logits))]
            if reference_sampler.sample_tokens(steps, _break_ties(logits)) != request.tokens:
                raise NotImplementedError("the sampler selects other tokens than transformers' logits processors")
            if not model.network.config.is_encoder_decoder:
                ids = torch.tensor([request.prompt + request.tokens[:-1]], device=model.device)
                output = model.network(input_ids=ids, use_cache=False, logits_to_keep=len(logits))
                require_close(model, logits, output.logits[0, -len(logits) :])

    key = hash_json([selected, repr(params), prefix])
    return run_probe(model, "self_check", compare_with_reference, key).status == "supported"
