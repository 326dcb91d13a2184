"""oneDNN kernels for linear layers on x86 CPUs."""

import platform
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polycone.core.memory import fits_memory_budget
from polycone.engine.hooks import patch_forward

_MIN_WEIGHT_ELEMENTS = 2**16  # below this, the call overhead exceeds the matmul
_REPACK_BATCH_SIZE = 256


def get_native_dtypes() -> set[torch.dtype]:
    """Return the dtypes that this CPU multiplies in hardware. It emulates the others, more slowly than float32."""
    features = torch.cpu.get_capabilities()
    instructions = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16",)}
    return {torch.float32, *(dtype for dtype, names in instructions.items() if any(map(features.get, names)))}


def onednn_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """Return `F.linear(inputs, weight, bias)`, computed by oneDNN. `weight` may be repacked."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # noqa: SLF001


def repack_weight(weight: Tensor) -> Tensor:
    """Return a copy of `weight` in oneDNN's blocked layout."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _REPACK_BATCH_SIZE)  # noqa: SLF001


def get_onednn_dtypes() -> set[torch.dtype]:
    """Return the dtypes for which oneDNN is used: the native ones on x86, and none elsewhere."""
    is_available = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    return get_native_dtypes() if is_available else set()


def _find_eligible_linears(network: torch.nn.Module) -> list[torch.nn.Linear]:
    dtypes = get_onednn_dtypes()
    return [
        module
        for module in network.modules()
        if type(module) is torch.nn.Linear
        and "forward" not in vars(module)  # patched by accelerate or by an enclosing context
        and module.weight.is_cpu
        and module.weight.dtype in dtypes
        and module.weight.numel() >= _MIN_WEIGHT_ELEMENTS
    ]


def use_onednn_linears(network: torch.nn.Module, *, repack: bool = True) -> AbstractContextManager[None]:
    """Return a context in which linear layers use oneDNN.

    Args:
        network: Its weights must not change or require gradients in the context.
        repack: Copy the weights to oneDNN's layout if memory allows, which speeds up many small batches.
    """
    layers = _find_eligible_linears(network)
    weights = [layer.weight.detach() for layer in layers]
    if repack and fits_memory_budget(sum(weight.nbytes for weight in weights)):
        weights = list(map(repack_weight, weights))
    forwards = [partial(onednn_linear, weight, layer.bias) for weight, layer in zip(weights, layers, strict=True)]
    return patch_forward(layers, forwards)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, transposed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        context.transposed = transposed
        return onednn_linear(weight, bias, inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, onednn_linear(context.transposed, None, gradients[0])


def use_onednn_frozen_linears(network: torch.nn.Module) -> AbstractContextManager[None]:
    """Return a context in which the frozen linear layers of `network` use oneDNN, forward and backward."""
    layers = [layer for layer in _find_eligible_linears(network) if not layer.weight.requires_grad]
    layers = layers if fits_memory_budget(2 * sum(layer.weight.nbytes for layer in layers)) else []
    forwards = [
        partial(_FrozenLinear.apply, *map(repack_weight, (layer.weight, layer.weight.T.contiguous())), layer.bias)
        for layer in layers
    ]
    return patch_forward(layers, forwards)
