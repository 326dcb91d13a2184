"""Sample tokens from the same distribution as `generate`, with a separate random stream for each request."""

import copy
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from polycone.core.errors import MeasurementError, summarize_error
from polycone.engine import gumbel
from polycone.engine.model import Model
from polycone.engine.request import Request

_WARPER_PARAMS = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_PENALTY_PARAMS = (
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"),
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty"),
)
_UNSUPPORTED = ("num_beams", "guidance_scale", "penalty_alpha", "dola_layers", "watermarking_config", "force_words_ids")
_TRANSFORMERS_DEFAULTS = GenerationConfig._get_default_generation_params()  # noqa: SLF001
_NO_OP_VALUES = {**_TRANSFORMERS_DEFAULTS, "top_k": 0, "guidance_scale": 1, "temperature": None}
_TIE_MARGIN = 16  # top-k keeps every token that ties with the k-th, and ties are common in half precision


def get_stop_token_ids(model: Model) -> set[int]:
    """Return the EOS token ids of the generation config and the tokenizer of `model`."""
    configured = model.network.generation_config.eos_token_id
    return {*(configured if isinstance(configured, list) else [configured]), model.tokenizer.eos_token_id} - {None}


def resolve_sampling_params(config: Any | None, temperature: float | None, top_p: float | None) -> dict[str, Any]:
    """Merge transformers' defaults, a generation config and overrides.

    Args:
        config: The checkpoint's generation config, or None to ignore it.
        temperature: Overrides the config unless None. 0 selects greedy decoding.
        top_p: Overrides the config unless None.

    Returns:
        `temperature`, and every other parameter that affects token selection.

    Raises:
        MeasurementError: `config` sets an unsupported decoding strategy.
    """
    configured = {name: value for name, value in vars(config).items() if value is not None} if config else {}
    for name in _UNSUPPORTED:
        if configured.get(name) and configured[name] != _NO_OP_VALUES.get(name):
            raise MeasurementError(f"the generation config sets {name}; audit it served, or pass --decoding plain")
    overrides = {name: value for name, value in (("temperature", temperature), ("top_p", top_p)) if value is not None}
    params = {**_TRANSFORMERS_DEFAULTS, **configured, **overrides}
    do_sample = bool(params["do_sample"] or overrides) and params["temperature"] != 0
    names = (*(_WARPER_PARAMS if do_sample else ()), *_PENALTY_PARAMS)
    active = {name: params[name] for name in names if params.get(name) not in (None, [], _NO_OP_VALUES.get(name))}
    return {"temperature": 0.0, **active} | ({"temperature": float(params["temperature"])} if do_sample else {})


class Sampler:
    """Selects tokens with transformers' logits processors, a batch at a time on the device of the logits.

    Penalties other than the repetition penalty run on the host for one request at a time, so they never see padding.
    So does everything for a `stock` model.

    Args:
        model: Provides the stop tokens and the logits processors.
        params: The result of `resolve_sampling_params`, or None for greedy decoding.

    Raises:
        MeasurementError: transformers rejects `params`.
    """

    def __init__(self, model: Model, params: dict[str, Any] | None = None) -> None:
        self.model, self.stop_token_ids, params = model, get_stop_token_ids(model), params or {}
        self.do_sample = bool(params.get("temperature"))
        self._penalties = {name: params[name] for name in _PENALTY_PARAMS if name in params}
        is_batchable = self._penalties.keys() == {"repetition_penalty"} and not model.stock
        self._batch_penalty = self._build_processors(self._penalties, [0]) if is_batchable else None
        self._penalty_processors: WeakKeyDictionary[Request, Any] = WeakKeyDictionary()
        warper_params = {name: params[name] for name in _WARPER_PARAMS if name in params}
        self._warpers = self._build_processors({"do_sample": True, **warper_params}, [0]) if self.do_sample else None
        # Warpers after top-k see only those tokens, so the rest of the vocabulary need not be sorted.
        self._candidate_count = params["top_k"] + _TIE_MARGIN if "top_k" in params and "top_h" not in params else None
        is_top_p_only = warper_params.keys() == {"temperature", "top_p"} and not model.stock
        self._top_p_params = warper_params if is_top_p_only else None
        self.is_argmax = not (self.do_sample or self._penalties)
        """Whether only the order of the logits matters."""

    def _build_processors(self, params: dict[str, Any], prompt: list[int]) -> Any:
        stop_ids, input_length = sorted(self.stop_token_ids), len(self._get_decoder_prompt(prompt))
        try:
            config = GenerationConfig(eos_token_id=stop_ids or None, pad_token_id=0, **copy.deepcopy(params))
            config._eos_token_tensor = torch.tensor(stop_ids) if stop_ids else None  # noqa: SLF001
            return self.model.network._get_logits_processor(config, input_length, torch.tensor([prompt]), device="cpu")  # noqa: SLF001
        except (TypeError, ValueError) as error:
            raise MeasurementError("the generation settings are not valid", detail=summarize_error(error)) from error

    def _get_decoder_prompt(self, prompt: list[int]) -> list[int]:
        network = self.model.network
        return [network.generation_config.decoder_start_token_id or 0] if network.config.is_encoder_decoder else prompt

    def advance(self, requests: Sequence[Request], logits: Tensor) -> list[int]:
        """Sample and return one token per row of `logits`, and append it to its request or mark that as stopped.

        Raises:
            MeasurementError: The logits are not finite.
        """
        tokens = self.sample_tokens(requests, logits)
        for request, token in zip(requests, tokens, strict=True):
            if token in self.stop_token_ids:
                request.stopped = True
            else:
                request.tokens.append(token)
        return tokens

    def sample_tokens(self, requests: Sequence[Request], logits: Tensor) -> list[int]:
        """Return the next token of each of `requests` from its row of `logits`. Raises as `advance`."""
        if not self.is_argmax:
            self._require_finite(logits.amax(-1))
            logits = logits if logits.is_cuda and not self.model.stock else logits.cpu()  # MPS has no float64
        if self._batch_penalty is not None:
            logits = self._batch_penalty(self._pad_histories(requests).to(logits.device), logits)
        elif self._penalties:
            logits = torch.cat(list(map(self._apply_penalties, requests, logits.cpu().split(1)))).to(logits.device)
            self._require_finite(logits.amax(-1))
        if self._warpers is None:
            max_logits, tokens = logits.max(dim=-1)
            self._require_finite(max_logits)
            return tokens.tolist()
        keys = gumbel.compute_step_keys(requests).to(logits.device)
        if self._top_p_params:
            return gumbel.sample_top_p(logits, keys, **self._top_p_params).tolist()
        if self._candidate_count:
            logits, tokens = logits.topk(min(self._candidate_count, logits.shape[1]))
        else:
            tokens = torch.arange(logits.shape[1], device=logits.device)
        return gumbel.sample_tokens(self._warpers(None, logits), tokens, keys).tolist()

    def _pad_histories(self, requests: Sequence[Request]) -> Tensor:
        """Pad each history with its own first token. The repetition penalty applies once however often one occurs."""
        histories = [self._get_decoder_prompt(request.prompt) + request.tokens for request in requests]
        ids = np.empty((len(histories), max(map(len, histories))), dtype=np.int64)
        for row, history in zip(ids, histories, strict=True):
            row[: len(history)], row[len(history) :] = history, history[0]
        return torch.from_numpy(ids)

    def _apply_penalties(self, request: Request, logits: Tensor) -> Tensor:
        if request not in self._penalty_processors:
            self._penalty_processors[request] = self._build_processors(self._penalties, request.prompt)
        input_ids = torch.tensor([self._get_decoder_prompt(request.prompt) + request.tokens])
        return self._penalty_processors[request](input_ids, logits)

    def _require_finite(self, max_logits: Tensor) -> None:
        if not max_logits.isfinite().all():
            reason = f"non-finite activations in {self.model.dtype_name}: the weights are damaged or overflow"
            raise MeasurementError(reason)
