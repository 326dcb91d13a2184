"""Open the model under test: its checkpoint, its network and the target that generates answers."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.opening import add_fallback_tokenizer, open_checkpoint
from polycone.core.errors import InputError
from polycone.models.registry import open_target
from polycone.models.served.endpoint import Endpoint
from polycone.models.target import Description, HasCheckpoint, Target, TargetSpec, describe_checkpoint
from polycone.models.vllm.launcher import VllmLauncher
from polycone.models.vllm.target import VllmTarget
from polycone.pipeline.file_link import find_file_link
from polycone.scanning.scan import can_stream, load_output_projections
from polycone.scanning.weights.base_diff import check_same_shape

if TYPE_CHECKING:
    from polycone.engine.capture.activations import Activations
    from polycone.models.local.model import LocalModel


class ModelLoader:
    """Opens each resource on request, and caches it until `close`.

    Every `open_*` and `load_*` method raises `InputError` if the model cannot be found or read.

    Args:
        spec: The model that provides the weights.
        endpoint: A target that generates the answers instead of the model in `spec`.
        base: The model that the weights are compared with, and an adapter's base.
        launcher: With the vllm engine, a launcher that the caller closes. By default the loader has its own.
    """

    def __init__(
        self,
        spec: TargetSpec,
        *,
        endpoint: Target | None = None,
        base: Self | None = None,
        launcher: VllmLauncher | None = None,
    ) -> None:
        if endpoint and spec.engine == "vllm":
            raise InputError("--engine vllm starts its own server, and cannot be used with --url")
        self.spec, self.endpoint, self.base = spec, endpoint, base
        self.uses_vllm = spec.engine == "vllm"
        self.has_weights = spec.backend == "local" and spec.model is not None
        self._is_on_disk = self.has_weights and isinstance(spec.model, str | os.PathLike | Checkpoint)
        self._checkpoint: Checkpoint | None = None
        self._model: LocalModel | None = None
        self._target: Target | None = None
        self._activations: Activations | None = None
        self._exit_stack, self._launcher = ExitStack(), launcher

    def close(self) -> None:
        """Release the network and close any target that this loader opened. The checkpoint stays cached."""
        self._model = self._target = self._activations = None
        self._exit_stack.close()

    def get_name(self) -> str:
        """Return the model's name as the caller passed it, without opening anything."""
        model = self.endpoint or self.spec.model
        if isinstance(model, HasCheckpoint):
            return model.checkpoint.name
        if isinstance(model, Target):
            return model.describe().name
        return os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__

    def open_checkpoint(self) -> Checkpoint:
        """Return the model's checkpoint, downloading its files if necessary."""
        if self._checkpoint is None and self._is_on_disk:
            base = self.base.open_checkpoint() if self.base else self.spec.base
            self._checkpoint = open_checkpoint(self.spec.model, revision=self.spec.revision, base=base)
        elif self._checkpoint is None:
            self._checkpoint = self.load_model().checkpoint
        return self._checkpoint

    def use_fallback_tokenizer(self, base: Self) -> None:
        """Use the tokenizer of `base` if this checkpoint has no tokenizer files."""
        if self._is_on_disk and base._is_on_disk:
            self._checkpoint = add_fallback_tokenizer(self.open_checkpoint(), base.open_checkpoint())

    def load_model(self) -> "LocalModel":
        """Return the model, loading its network into memory on the first call."""
        from polycone.models.local.loading import open_local  # imports torch, which a scan does not need

        spec = replace(self.spec, engine_command=None, engine_args=(), engine="auto") if self.uses_vllm else self.spec
        if self._model is None and self._is_on_disk:
            # Every report needs the weight hashes, so compute them on the core that loading leaves idle.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(getattr, self.open_checkpoint(), "weight_hashes")
                self._model = open_local(replace(spec, model=self.open_checkpoint()))
        elif self._model is None:
            self._model = open_local(spec)
        return self._model

    def load_activations(self) -> "Activations":
        """Return the activation cache of the loaded model."""
        from polycone.engine.capture.activations import Activations

        if self._activations is None:
            self._activations = Activations(self.load_model())
        return self._activations

    def open_target(self) -> Target:
        """Return the target that generates answers: `endpoint`, the local model, or the backend that `spec` names."""
        if self._target is None and self.uses_vllm:
            launcher = self._launcher or self._exit_stack.enter_context(closing(VllmLauncher(self.spec)))
            self._target = VllmTarget(launcher, launcher.register(self.open_checkpoint()))
        elif self._target is None and (self.endpoint or self.has_weights):
            self._target = self.endpoint or self.load_model()
        elif self._target is None:
            self._target = open_target(self.spec)
            if isinstance(self._target, AbstractContextManager):
                self._exit_stack.enter_context(self._target)
        return self._target

    def open_weights(self) -> "Checkpoint | LocalModel":
        """Return the checkpoint if its tensors can be read without loading the network, and otherwise the model."""
        checkpoint = self.open_checkpoint()
        return checkpoint if checkpoint.is_plain or (self._is_on_disk and can_stream(checkpoint)) else self.load_model()

    def validate_weights(self) -> None:
        """Raise `InputError` if the weights cannot be opened, or differ in shape from those of `base`."""
        weights = self.open_weights()
        if self.base and (base_checkpoint := self.base.open_checkpoint()).is_plain:
            check_same_shape(load_output_projections(weights), load_output_projections(base_checkpoint))

    def release_to(self, successor: Self) -> None:
        """Release the network. If `successor` is an adapter on this checkpoint, it reuses the network."""
        if (
            self._model is None
            or not (self._is_on_disk and successor._is_on_disk)
            or successor.endpoint
            or successor.uses_vllm
        ):
            return self.close()
        base, adapter = self._model.checkpoint, successor.open_checkpoint()
        if not (adapter.base and base.packaging == "safetensors" and base.directory.samefile(adapter.base.directory)):
            return self.close()
        from polycone.models.local.loading import load_adapter_on_base

        keep_base = not can_stream(base)  # the scan reads such a base from memory
        model = load_adapter_on_base(self._model, replace(adapter, base=base), keep_base=keep_base)
        successor._model, successor._checkpoint = model, model.checkpoint
        return None if keep_base else self.close()

    def describe(self) -> Description:
        """Return the model's description, without loading a network that is not already in memory."""
        if not self.has_weights or (self.uses_vllm and self._target):
            return self.open_target().describe()
        local = self._model.describe() if self._model else describe_checkpoint(self.open_checkpoint())
        if not (self.endpoint and self._target):
            return local
        served = self.endpoint.describe()
        options = {**local.options, **served.options, "served_name": served.name}
        libraries = local.libraries + served.libraries
        link = find_file_link(self.endpoint, self.open_checkpoint()) if isinstance(self.endpoint, Endpoint) else "none"
        return replace(
            local,
            file_link=link if served.is_served else None,
            device=served.device,
            is_served=served.is_served,
            libraries=libraries,
            options=options,
        )
