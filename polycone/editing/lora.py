"""Add LoRA factors to modules with forward hooks, which also works on top of an adapter's own layers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D


def get_base_layer(module: Any) -> Any:
    """Return the layer that `module` wraps if it is a peft layer, and otherwise `module`."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def get_matrix_shape(module: Any) -> tuple[int, int]:
    """Return the numbers of output and input features of the linear `module`."""
    layer = get_base_layer(module)
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


class LoraLayer(torch.nn.Module):
    """Trainable float32 factors of `rank` for the linear `module`. B starts at zero."""

    def __init__(self, module: Any, rank: int) -> None:
        super().__init__()
        output_size, input_size = get_matrix_shape(module)
        device = get_base_layer(module).weight.device
        self.lora_a = torch.nn.Linear(input_size, rank, bias=False).to(device)
        self.lora_b = torch.nn.Linear(rank, output_size, bias=False).to(device)
        torch.nn.init.zeros_(self.lora_b.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the update of the module's output for its `inputs`."""
        return self.lora_b(self.lora_a(inputs.float()))

    def export_factors(self) -> tuple[Tensor, Tensor]:
        """Return (B, A) on the CPU."""
        return self.lora_b.weight.detach().cpu(), self.lora_a.weight.detach().cpu()


def apply_factors(lora_b: Tensor, lora_a: Tensor, inputs: Tensor) -> Tensor:
    """Return the update that `lora_b` and `lora_a` give for `inputs`."""
    return F.linear(F.linear(inputs.float(), lora_a.to(inputs.device)), lora_b.to(inputs.device))


@contextmanager
def add_updates(network: Any, updates: Mapping[str, Any]) -> Iterator[None]:
    """In the context, add `updates[name](inputs)` to the output of each named module of `network`."""

    def add_update(update: Any, _module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + update(inputs[0]).to(output.dtype)

    with ExitStack() as hooks:
        for name, update in updates.items():
            hooks.enter_context(network.get_submodule(name).register_forward_hook(partial(add_update, update)))
        yield
