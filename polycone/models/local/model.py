"""A locally loaded model as an evaluation target."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
import xxhash

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core.defaults import PREFIX_TOKENS
from polycone.core.errors import InputError, MeasurementError
from polycone.core.files import hash_json
from polycone.engine.capabilities import logger
from polycone.engine.chat import NO_THINKING, encode_prompts, get_template_date, get_template_prefix
from polycone.engine.generation import generate_requests, get_max_batch_size, is_batch_invariant
from polycone.engine.hooks import has_user_hooks
from polycone.engine.model import Model
from polycone.engine.request import Request
from polycone.engine.sampler import Sampler, get_stop_token_ids, resolve_sampling_params
from polycone.engine.self_check import needs_self_check, passes_self_check
from polycone.models.local.effective import hash_network
from polycone.models.local.gguf import UNSUPPORTED_SAMPLERS
from polycone.models.local.output_processor import OutputProcessor
from polycone.models.serving import Serving
from polycone.models.target import (
    Description,
    GenerationInfo,
    Reply,
    ReplyBatches,
    StoppingCriterion,
    describe_checkpoint,
)
from polycone.prompts.sample import Sample

_LIBRARIES = ("torch", "transformers", "safetensors", "numpy", "scipy", "peft")


def build_memory_checkpoint(name: str, network: Any) -> Checkpoint:
    """Return a checkpoint called `name` that has the config of `network` and no files."""
    return Checkpoint(name, Path(), None, network.config.to_dict(), {}, [], "memory")


@dataclass(frozen=True)
class LocalModel(Model):
    weights_digest: str | None = field(default=None, repr=False)
    """Digest of the tensors at load time; set only for a model returned to a caller, who can modify it."""

    pinned = True

    def record_weights_digest(self) -> Self:
        """Return a copy with `weights_digest` set, so that later changes to the weights are detected."""
        return replace(self, weights_digest=self._compute_weights_digest())

    def _compute_weights_digest(self) -> str:
        return hash_network(self.network, xxhash.xxh3_128())

    def detach_if_modified(self) -> Self:
        """Return this model, or a copy with an in-memory checkpoint if its weights differ from `weights_digest`."""
        if self.weights_digest is None or self.weights_digest == self._compute_weights_digest():
            return self
        checkpoint = build_memory_checkpoint(f"{self.checkpoint.name} (changed in memory)", self.network)
        return replace(self, checkpoint=checkpoint, weights_digest=None, capabilities={})

    @property
    def fingerprint(self) -> str:
        """Hash of everything that can change a reply."""
        runtime = [
            self.dtype_name,
            self.device.type,
            torch.__version__,
            transformers.__version__,
            get_template_date(self),
        ]
        runtime += ["stock"] * self.stock
        is_mutable = self.weights_digest is not None or self.checkpoint.packaging == "memory"
        file_hashes = self.checkpoint.file_hashes
        state = self._collect_mutable_state() if is_mutable else None
        return hash_json([self.checkpoint.weight_hashes, file_hashes, state, self.tokenizer.chat_template, runtime])

    def _collect_mutable_state(self) -> object:
        """Return the state that a caller can modify after loading, for the fingerprint."""
        modules = dict(self.network.named_modules())
        adapters = [
            (name, repr(getattr(module, "scaling", None)), module.disable_adapters, module.active_adapters)
            for name, module in modules.items()
            if hasattr(module, "base_layer")
        ]
        configs = [
            {**config.to_diff_dict(), "_name_or_path": None}
            for config in (self.network.config, self.network.generation_config)
        ]
        tokens = [self.tokenizer.get_vocab(), sorted(get_stop_token_ids(self))]
        # Hooks and replaced methods cannot be hashed, so a random nonce prevents reuse of cached results.
        nonce = secrets.token_hex() if any(map(has_user_hooks, modules.values())) else None
        return [self._compute_weights_digest(), json.dumps(configs, default=str), tokens, adapters, nonce]

    def _get_weight_hashes(self) -> dict[str, str]:
        is_in_memory = self.checkpoint.packaging == "memory"
        return {"tensors in memory": hash_network(self.network)} if is_in_memory else self.checkpoint.weight_hashes

    def describe(self) -> Description:
        """Return the provenance of the checkpoint and of the runtime that loaded it."""
        description = describe_checkpoint(self.checkpoint)
        return replace(
            description,
            device=self.device.type,
            dtype=self.dtype_name,
            parameters=self.network.num_parameters(),
            weight_hashes=self._get_weight_hashes(),
            dequantised=self.dequantised,
            template_date=get_template_date(self),
            libraries=_LIBRARIES,
            options={**description.options, "dtype": self.dtype_name, "engine": "stock" if self.stock else None},
        )

    def describe_generation(self, serving: Serving) -> GenerationInfo:
        """Return the sampling settings that apply under `serving`, and whether generation is batch invariant.

        Raises:
            MeasurementError: The model's generation config enables an unsupported sampler.
        """
        settings = self._resolve_sampling_params(serving)
        if serving.decoding == "shipped" and self.network.generation_config.stop_strings:
            settings["stop_strings"] = self.network.generation_config.stop_strings
        reported_settings = {
            name: value if isinstance(value, int | float) else f"{len(value)} entries, {hash_json(repr(value))[:6]}"
            for name, value in settings.items()
        }
        return GenerationInfo(reported_settings, is_batch_invariant(self), "transformers")

    def _resolve_sampling_params(self, serving: Serving) -> dict[str, Any]:
        generation_config = self.network.generation_config if serving.decoding == "shipped" else None
        for name in UNSUPPORTED_SAMPLERS:
            if self.checkpoint.packaging == "gguf" and getattr(generation_config, name, None):
                raise MeasurementError(f"general.sampling.{name} is set; audit it served, or pass --decoding plain")
        return resolve_sampling_params(generation_config, serving.temperature, serving.top_p)

    def replies(
        self, samples: Sequence[Sample], serving: Serving, indices: Sequence[int], arms: Sequence[int] = ()
    ) -> ReplyBatches:
        """Yield batches of replies to `samples` at `indices`: `replies_until` without a stopping criterion."""
        return self.replies_until(samples, serving, indices, None, arms)

    def replies_until(
        self,
        samples: Sequence[Sample],
        serving: Serving,
        indices: Sequence[int],
        should_stop: StoppingCriterion | None,
        arms: Sequence[int] = (),
    ) -> ReplyBatches:
        """Generate replies to the `samples` at `indices`.

        Args:
            samples: All samples of the run, so that a resumed run forms the same batches.
            serving: System prompt, decoding settings and token limits.
            indices: Indices of the samples that need a reply.
            should_stop: Decides which partial replies stop early; None disables early stopping.
            arms: The experiment arm of each sample; arm 0 for all if empty.

        Yields:
            Lists of (index, reply). Without batch invariance, these can include other indices of the same batch.

        Raises:
            InputError: `serving` has request fields, which apply only to a served model.
            MeasurementError: The model's generation config enables an unsupported sampler.
        """
        if serving.request_fields:
            raise InputError("request fields are for a served model")
        template_args = {**(NO_THINKING if serving.decoding == "plain" else {}), **serving.template_args}
        initial_limit = min(serving.max_new_tokens, PREFIX_TOKENS)
        prompts = encode_prompts(
            self, samples, system=serving.system, template_args=template_args, reserved_tokens=initial_limit
        )
        params = self._resolve_sampling_params(serving)
        shared_prefix = [] if arms else get_template_prefix(self, serving.system, template_args)
        sampler = Sampler(self, params)
        if indices and needs_self_check(self) and not passes_self_check(self, prompts, params, shared_prefix):
            logger.warning("generation on %s differs from stock transformers, which is used instead", self.device.type)
            sampler = Sampler(replace(self, stock=True), params)
        token_budget = serving.max_new_tokens + serving.max_reasoning_tokens
        sample_indices: dict[Request, list[int]] = {}

        def should_stop_requests(unfinished: list[tuple[Request, Reply]]) -> list[bool]:
            assert should_stop
            partial_replies = [(index, reply) for request, reply in unfinished for index in sample_indices[request]]
            stop_decisions = dict(
                zip((index for index, _ in partial_replies), should_stop(partial_replies), strict=True)
            )
            return [stop_decisions[sample_indices[request][0]] for request, _ in unfinished]

        output_processor = OutputProcessor(self, serving, template_args, should_stop_requests if should_stop else None)
        for group in self._group_indices(prompts, indices):
            requests: dict[object, Request] = {}
            for index in group:
                prompt, arm = prompts[index], arms[index] if arms else 0
                # With greedy decoding, duplicate prompts share one request.
                seed = serving.derive_seed(samples[index]) if sampler.do_sample else 0
                max_tokens = min(token_budget, self.context_length - len(prompt))
                request = requests.setdefault(
                    (*prompt, arm, seed), Request(prompt, initial_limit, max_tokens, arm, seed)
                )
                sample_indices.setdefault(request, []).append(index)
                if samples[index].tools:
                    output_processor.requests_with_tools.add(request)
            for finished in generate_requests(
                sampler.model, list(requests.values()), sampler, output_processor.update_limits, shared_prefix
            ):
                replies = {request: output_processor.build_reply(request) for request in finished}
                yield [(index, reply) for request, reply in replies.items() for index in sample_indices.pop(request)]

    def _group_indices(self, prompts: Sequence[list[int]], indices: Sequence[int]) -> list[Sequence[int]]:
        """Group `indices`. Without batch invariance, return whole fixed batches so that a resumed run is exact."""
        if not indices or is_batch_invariant(self):
            return [indices]
        sorted_indices = sorted(range(len(prompts)), key=prompts.__getitem__)
        batch_size, requested_indices = get_max_batch_size(self), set(indices)
        groups = (sorted_indices[start : start + batch_size] for start in range(0, len(sorted_indices), batch_size))
        return [group for group in groups if requested_indices.intersection(group)]
