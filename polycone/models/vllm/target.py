"""A checkpoint that answers through a vLLM server which polycone runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from polycone.core.files import hash_json, read_json
from polycone.core.text import PrivateSetting
from polycone.models.served.completions import get_sampling_fields
from polycone.models.serving import Serving
from polycone.models.target import (
    Description,
    GenerationInfo,
    ReplyBatches,
    Signature,
    StoppingCriterion,
    describe_checkpoint,
)
from polycone.models.vllm.launcher import ServedModel, VllmLauncher
from polycone.prompts.sample import Sample

# The only keys that vLLM reads from generation_config.json, each with its value if absent. `do_sample` is not one.
_WARPER_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
_DEFAULTS = {**_WARPER_DEFAULTS, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass
class VllmTarget:
    """A `Target` for `model`, which `launcher` serves on demand."""

    launcher: VllmLauncher
    model: ServedModel
    _version: str | None = None

    pinned = True

    def _get_version(self) -> str:
        if self._version is None:
            with self.launcher.connect(self.model) as server:
                self._version = server.version
        return self._version

    @property
    def fingerprint(self) -> str:
        """Hash of the files, and of vLLM's version, command line and environment variables."""
        launcher = self.launcher
        variables = {name: value for name, value in launcher.environment.items() if name.startswith("VLLM_")}
        runtime = [self._get_version(), launcher.command, launcher.arguments, launcher.spec.dtype, variables]
        return hash_json([self.model.name, runtime])

    def describe(self) -> Description:
        """Return the provenance of the files and the engine. Its arguments may hold addresses, so they are private."""
        description, dtype = describe_checkpoint(self.model.checkpoint), self.launcher.spec.dtype
        options = {"engine": "vllm", "engine_args": PrivateSetting("engine_args") if self.launcher.arguments else None}
        return replace(
            description,
            device="served",
            dtype=None if dtype == "auto" else dtype,
            is_served=True,
            file_link="launched",
            engine_versions={"vllm": self._get_version()},
            options={**description.options, **options, "dtype": None if dtype == "auto" else dtype},
        )

    def _resolve_sampling_fields(self, serving: Serving) -> dict[str, Any]:
        """Return what vLLM would apply under `serving`. It takes an adapter's defaults from the base."""
        checkpoint = self.model.checkpoint
        file = (checkpoint.base or checkpoint).generation_config_file
        config = read_json(file) if file and serving.decoding == "shipped" else {}
        fields = {name: value if config.get(name) is None else config[name] for name, value in _DEFAULTS.items()}
        overrides = get_sampling_fields(serving) | serving.request_fields
        return {name: overrides.get(name, value) for name, value in fields.items()}

    def describe_generation(self, serving: Serving) -> GenerationInfo:
        """Return the sampling settings under `serving` that have an effect."""
        fields = self._resolve_sampling_fields(serving)
        settings = {
            name: value
            for name, value in fields.items()
            if value != _DEFAULTS[name] and (fields["temperature"] or name not in _WARPER_DEFAULTS)
        }
        full_answers = "stream" in serving.request_fields
        return GenerationInfo({"temperature": fields["temperature"], **settings}, None, "vLLM", full_answers)

    def replies(self, samples: Sequence[Sample], serving: Serving, indices: Sequence[int]) -> ReplyBatches:
        """Yield batches of replies to `samples` at `indices`: `replies_until` without a stopping criterion."""
        return self.replies_until(samples, serving, indices, None)

    def replies_until(
        self, samples: Sequence[Sample], serving: Serving, indices: Sequence[int], should_stop: StoppingCriterion | None
    ) -> ReplyBatches:
        """Yield replies as `Endpoint.replies_until` does. Every reported setting is sent, so none is assumed."""
        serving = replace(serving, request_fields=self._resolve_sampling_fields(serving) | serving.request_fields)
        with self.launcher.connect(self.model) as server:
            yield from server.endpoints[self.model.name].replies_until(samples, serving, indices, should_stop)

    def measure_signature(self, serving: Serving, *, of_base: bool = False) -> Signature:
        """Return the log-probabilities that identify the model under `serving`, or an adapter's base if `of_base`."""
        name = self.model.base_name if of_base else self.model.name
        key = hash_json([name, serving.request_fields])
        with self.launcher.connect(self.model) as server:
            if key not in server.signatures:
                server.signatures[key] = server.endpoints[name].measure_signature(serving)
            return server.signatures[key]
