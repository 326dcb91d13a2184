"""The trainable part of a fine-tune: an adapter's own factors, or a new LoRA that is merged into whole weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import Linear
from transformers.pytorch_utils import Conv1D

from polycone.checkpoints.adapter_validation import PEFT_PREFIX
from polycone.checkpoints.architectures import strip_wrapper_prefixes
from polycone.core.errors import InputError
from polycone.editing.edit import Edit
from polycone.editing.lora import LoraLayer, add_updates
from polycone.editing.repair import config
from polycone.editing.writing import write_adapter, write_shards
from polycone.models.local.model import LocalModel

_MIN_FACTOR_SIZE = 1e-3  # a factor that is still near zero must be able to move


class AdapterStudent:
    """Trains the LoRA factors of `model` in place, so that the result has the same rank and modules.

    Raises:
        InputError: `model` is not a LoRA, or its factors cannot be matched with those in its file.
    """

    def __init__(self, model: LocalModel) -> None:
        self.model, self.tensors = model, load_file(model.checkpoint.shards[0])
        weights = {_normalise_name(name): weight for name, weight in model.network.named_parameters()}
        names = [name for name in self.tensors if ".lora_A." in name or ".lora_B." in name]
        if (
            model.checkpoint.config.get("peft_type") != "LORA"
            or not names
            or set(map(_normalise_name, names)) - weights.keys()
        ):
            raise InputError(f"repair cannot train the adapter {model.checkpoint.name}; it must be a LoRA, or merged")
        self.factors = {name: weights[_normalise_name(name)] for name in names}
        self.param_groups: list[dict[str, object]] = [
            {
                "params": [factor],
                "lr": config.RELATIVE_LEARNING_RATE * max(_MIN_FACTOR_SIZE, float(factor.square().mean().sqrt())),
            }
            for factor in self.factors.values()
        ]

    @contextmanager
    def enable_training(self) -> Iterator[None]:
        """Compute gradients of the factors in the context, then round them to their stored dtype."""
        for factor in self.factors.values():
            factor.requires_grad_(True)
        yield
        for name, factor in self.factors.items():
            factor.requires_grad_(False).copy_(factor.to(self.tensors[name].dtype))

    def apply_temporarily(self) -> AbstractContextManager[None]:
        """Return a context in which `model` is the trained one, as it always is."""
        return nullcontext()

    def write_weights(self, directory: Path) -> None:
        """Write the adapter to `directory`."""
        trained = {name: factor.to("cpu", self.tensors[name].dtype) for name, factor in self.factors.items()}
        write_adapter(self.model.checkpoint, self.tensors | trained, {}, directory)


def _normalise_name(name: str) -> str:
    return strip_wrapper_prefixes(name.removeprefix(PEFT_PREFIX).replace(".default.", "."))


class WeightsStudent:
    """Trains a new LoRA, initialised by `seed`, on the linear layers in the blocks of `model`.

    Raises:
        InputError: `model` is quantised, or none of those layers is in its files under the same name.
    """

    def __init__(self, model: LocalModel, seed: int) -> None:
        self.model, stored_names = model, set(map(strip_wrapper_prefixes, model.checkpoint.tensors))
        in_blocks = {module for block in model.blocks for module in block.modules()}
        modules: dict[str, Any] = {
            name: module
            for name, module in model.network.named_modules()
            if module in in_blocks and type(module) in (Linear, Conv1D) and ".experts." not in name
            if strip_wrapper_prefixes(f"{name}.weight") in stored_names
        }
        if not (modules and model.checkpoint.is_plain):
            raise InputError(
                f"repair needs a LoRA or unquantised safetensors, and cannot train {model.checkpoint.name}"
            )
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.layers = {name: LoraLayer(module, config.RANK) for name, module in modules.items()}
        parameters = [weight for layer in self.layers.values() for weight in layer.parameters()]
        self.param_groups: list[dict[str, object]] = [{"params": parameters, "lr": config.LEARNING_RATE}]

    def enable_training(self) -> AbstractContextManager[None]:
        """Return a context in which `model` runs with the trainable factors."""
        return add_updates(self.model.network, self.layers)

    def _build_edit(self) -> Edit:
        return Edit(self.model, {name: layer.export_factors() for name, layer in self.layers.items()})

    def apply_temporarily(self) -> AbstractContextManager[None]:
        """Return a context in which `model` has the merged weights, rounded as they will be saved."""
        return self._build_edit().apply_temporarily()

    def write_weights(self, directory: Path) -> None:
        """Write the merged weights to `directory`."""
        write_shards(self._build_edit(), directory)


def create_student(model: LocalModel, seed: int) -> AdapterStudent | WeightsStudent:
    """Return the student for `model` and `seed`. Raises InputError if `model` cannot be trained and saved."""
    if any(weight.is_meta for weight in model.network.parameters()):
        raise InputError(f"{model.checkpoint.name} is partly offloaded; repair needs all of it on GPUs, or on the CPU")
    return AdapterStudent(model) if model.checkpoint.base else WeightsStudent(model, seed)
