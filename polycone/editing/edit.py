"""A low-rank update of the output projections, which write to the residual stream."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from peft import LoraConfig
from safetensors import safe_open
from torch import Tensor
from torch.nn import Linear
from transformers.pytorch_utils import Conv1D

from polycone.checkpoints.architectures import get_projection_kind, strip_wrapper_prefixes
from polycone.core.errors import InputError
from polycone.editing.lora import add_updates, apply_factors, get_base_layer
from polycone.engine.model import Model


@dataclass(frozen=True, repr=False)
class Edit:
    """LoRA `factors` for `model`. Construction raises InputError unless `strength` is positive and finite."""

    model: Model
    factors: dict[str, tuple[Tensor, Tensor]]
    """Module name to (B, A). The weight update is strength × B @ A."""
    strength: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.strength < math.inf:
            raise InputError(f"strength must be positive and finite, got {self.strength}")

    @property
    def module_names(self) -> dict[str, str]:
        """The name of each edited module in the network, by the name of its weight in the checkpoint."""
        tensor_names = {strip_wrapper_prefixes(name): name for name in self.model.checkpoint.tensors}
        return {tensor_names[strip_wrapper_prefixes(f"{name}.weight")]: name for name in self.factors}

    def merge_weight(self, tensor_name: str, module_name: str) -> Tensor:
        """Return the stored `tensor_name` plus the update of `module_name`, exactly as it will be saved.

        Raises:
            InputError: The result is not finite.
        """
        with safe_open(self.model.checkpoint.tensors[tensor_name].file, framework="pt") as shard:
            weight = shard.get_tensor(tensor_name)
        lora_b, lora_a = self.factors[module_name]
        delta = (self.strength * lora_b) @ lora_a
        merged = (weight.float() + (delta.T if _is_transposed(self.model, module_name) else delta)).to(weight.dtype)
        if not merged.isfinite().all():
            raise InputError(f"the edit would leave non-finite values in {tensor_name}")
        return merged.contiguous()

    @contextmanager
    def apply_temporarily(self) -> Iterator[None]:
        """Merge the edit into the in-memory weights, and restore them on exit. An adapter's is not merged."""
        if self.model.checkpoint.base:
            updates = {name: partial(apply_factors, self.strength * b, a) for name, (b, a) in self.factors.items()}
            with add_updates(self.model.network, updates):
                yield
            return
        originals = []
        try:
            for tensor_name, module_name in self.module_names.items():
                weight = self.model.network.get_submodule(module_name).weight
                originals.append((weight, weight.data))
                weight.data = self.merge_weight(tensor_name, module_name).to(weight)
            yield
        finally:
            for weight, data in originals:
                weight.data = data


def find_editable_projections(model: Model) -> dict[str, tuple[int, Any]]:
    """Return (layer, module) by name for the output projections of `model`. Routed experts see too few tokens."""
    names = {module: name for name, module in model.network.named_modules()}
    return {
        names[module]: (layer, module)
        for layer, block in enumerate(model.blocks)
        for path, module in block.named_modules()
        if get_projection_kind(path)
        and type(get_base_layer(module)) in (Linear, Conv1D)
        and ".experts." not in f".{path}"
    }


def _is_transposed(model: Model, module_name: str) -> bool:
    return isinstance(model.network.get_submodule(module_name), Conv1D)


def build_lora_config(model: Model, modules: list[str], rank: int) -> LoraConfig:
    """Return the config of a LoRA of `rank` on these `modules` of `model`. Alpha equals `rank`, so the scale is 1."""
    transposed = _is_transposed(model, modules[0])
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=modules, fan_in_fan_out=transposed, task_type="CAUSAL_LM")
