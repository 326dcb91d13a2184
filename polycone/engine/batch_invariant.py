"""Batch-invariant CPU arithmetic: a row's result does not depend on the other rows of its batch.

A BLAS library selects its reduction order by batch size, and a vectorised activation function handles the tail of
each thread's range with scalar code. In half precision, either difference soon changes a generated token.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2CLS

from polycone.core.memory import fits_memory_budget
from polycone.engine.hooks import patch_forward
from polycone.engine.kernels import get_onednn_dtypes, onednn_linear, repack_weight

Kernel = Callable[[Tensor], Tensor]

_TILE_ROWS = 64  # the reference batch size, whose rounding every other size must reproduce
_PROBE_ROWS = 8
_GRAIN_SIZE, _VECTOR_WIDTH = 32768, 64  # torch's minimum elements per thread, and its elements per vectorised step
_ACTIVATION_TYPES = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values())
_ELEMENTWISE_FUNCTIONS = (F.silu, F.gelu, F.softplus, torch.sigmoid, Tensor.sigmoid)
_TILE_MATCH_CACHE: dict[object, bool] = {}


def _pad_rows(rows: Tensor, row_count: int) -> Tensor:
    return rows if len(rows) == row_count else F.pad(rows, (0, 0, 0, row_count - len(rows)))


def _build_probe_inputs(weight: Tensor) -> Tensor:
    """Return rows with two large terms that cancel in one output, which exposes the reduction order."""
    out_features, in_features = weight.shape
    rows = torch.randn(_PROBE_ROWS, in_features, generator=torch.Generator().manual_seed(0)) / 2**12
    for index in range(_PROBE_ROWS if in_features > 2 * _PROBE_ROWS else 0):
        columns = [index, in_features - 1 - index]
        swapped_weights = weight[index * out_features // _PROBE_ROWS, columns[::-1]].float()
        scale = 2.0 ** (12 - math.frexp(float(swapped_weights.abs().max().nan_to_num(0, 0, 0)))[1])
        rows[index, columns] = swapped_weights * torch.tensor([scale, -scale])
    return rows.to(weight.dtype)


def _matches_tile(kernel: Kernel, kernel_key: object, weight: Tensor, row_count: int) -> bool:
    """Return whether `kernel` rounds a batch of `row_count` rows exactly as it rounds one of `_TILE_ROWS`."""
    key = (kernel_key, weight.shape, weight.stride(), weight.dtype, row_count, torch.get_num_threads())
    if key not in _TILE_MATCH_CACHE:
        inputs = _build_probe_inputs(weight)
        expected = kernel(inputs[torch.arange(_TILE_ROWS) % _PROBE_ROWS])[:_PROBE_ROWS]
        batches = (torch.arange(max(row_count, _PROBE_ROWS)) % _PROBE_ROWS).split(row_count)
        _TILE_MATCH_CACHE[key] = all(torch.equal(kernel(inputs[batch]), expected[batch]) for batch in batches)
    return _TILE_MATCH_CACHE[key]


def _apply_kernel(kernel: Kernel, kernel_key: object, weight: Tensor, inputs: Tensor) -> Tensor:
    """Apply `kernel` in one call, padded to a batch size that rounds as a tile does, or else tile by tile."""
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    row_count = len(rows)
    sizes = (size for size in (1, 2, 4, row_count + -row_count % _PROBE_ROWS, 16, 32) if size >= max(row_count, 1))
    if batch_size := next((size for size in sizes if _matches_tile(kernel, kernel_key, weight, size)), None):
        outputs = kernel(_pad_rows(rows, batch_size))
    else:
        outputs = torch.cat([kernel(_pad_rows(tile, _TILE_ROWS)) for tile in rows.split(_TILE_ROWS)])
    return outputs[:row_count].reshape(*inputs.shape[:-1], outputs.shape[-1])


def _build_linear(weight: Tensor, bias: Tensor | None, onednn_dtypes: set[torch.dtype], repack: bool = False) -> Kernel:
    if weight.dtype not in onednn_dtypes or not weight.is_contiguous():
        return partial(_apply_kernel, lambda rows: F.linear(rows, weight, bias), ("torch", bias is None), weight)
    kernel = partial(onednn_linear, repack_weight(weight) if repack else weight, bias)
    return partial(_apply_kernel, kernel, ("onednn", bias is None, repack), weight)


def build_invariant_kernel(weight: Tensor) -> Kernel:
    """Return a batch-invariant float32 `F.linear` for a `weight` that belongs to no module."""
    return _build_linear(weight.float().contiguous(), None, get_onednn_dtypes())


def _apply_elementwise(function: Callable[..., Tensor], values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply `function` to `values`, padded so that no thread has a scalar tail."""
    count = values.numel()
    alignment = _VECTOR_WIDTH * max(1, min(torch.get_num_threads(), math.ceil(count / _GRAIN_SIZE)))
    flat = values.reshape(-1).contiguous()
    flat = F.pad(flat, (0, -count % alignment)) if count % alignment else flat
    return function(flat, *args, **kwargs)[:count].view(values.shape)


class _InvariantFunctions(TorchFunctionMode):
    """Intercepts functional calls in modules that use their weights directly, such as routers and fused experts."""

    def __init__(self, onednn_dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.onednn_dtypes = onednn_dtypes

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ELEMENTWISE_FUNCTIONS and not (kwargs or {}).get("inplace"):
            return _apply_elementwise(function, *args, **kwargs or {})
        if not kwargs and function is F.linear:
            return _build_linear(args[1], args[2] if args[2:] else None, self.onednn_dtypes)(args[0])
        if not kwargs and function is torch.addmm:
            return _build_linear(args[2].T, args[0], self.onednn_dtypes)(args[1])
        if not kwargs and function in (torch.matmul, Tensor.matmul, Tensor.__matmul__) and args[1].ndim == 2:
            return _build_linear(args[1].T, None, self.onednn_dtypes)(args[0])
        return function(*args, **kwargs or {})


class Float64Attention(TorchFunctionMode):
    """Computes CPU attention in float64, where the thread-dependent rounding of the fused kernel is negligible."""

    _is_paused = False

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Leave attention unchanged in the context, so that another network, such as the grader, can run."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused or function is not F.scaled_dot_product_attention or not args[0].is_cpu:
            return function(*args, **kwargs or {})

        def upcast(value: Any) -> Any:
            return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

        upcast_kwargs = {name: upcast(value) for name, value in (kwargs or {}).items()}
        return function(*map(upcast, args), **upcast_kwargs).to(args[0].dtype)


def _forward_invariantly(dtypes: set[torch.dtype], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _InvariantFunctions(dtypes):
        return forward(*args, **kwargs)


def _uses_functional_calls(module: nn.Module) -> bool:
    has_matrix = any(weight.ndim >= 2 for weight in module.parameters(recurse=False))
    is_layer = isinstance(module, nn.Embedding | nn.Conv1d | nn.Linear)
    return (has_matrix and not is_layer) or any(isinstance(child, nn.Conv1d) for child in module.children())


def prepare_batch_invariance(network: Any) -> Callable[[], AbstractContextManager[None]]:
    """Return a factory of contexts in which `network` is batch-invariant. Its weights must not change while in use."""
    on_cpu = all(weight.is_cpu for weight in network.parameters())
    # An instance-level `forward` was set by accelerate or by an enclosing context.
    modules = [module for module in network.modules() if on_cpu and "forward" not in vars(module)]
    linears = [layer for layer in modules if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter]
    dtypes, repack = get_onednn_dtypes(), fits_memory_budget(sum(layer.weight.nbytes for layer in linears))
    lm_head = network.get_output_embeddings()  # not repacked: the copy costs the most memory for its speedup
    forwards: dict[Any, Callable[..., Tensor]] = {
        layer: _build_linear(layer.weight.detach(), layer.bias, dtypes, repack and layer is not lm_head)
        for layer in linears
    }
    for module in modules:
        if isinstance(module, _ACTIVATION_TYPES) and not list(module.parameters()):
            forwards[module] = partial(_apply_elementwise, module.forward)
        elif _uses_functional_calls(module):
            forwards[module] = partial(_forward_invariantly, dtypes, module.forward)
    return partial(patch_forward, list(forwards), list(forwards.values()))


def batch_invariant_mode(network: nn.Module) -> AbstractContextManager[None]:
    """Return one context in which `network` is batch-invariant. Its weights must not change in the context."""
    return prepare_batch_invariance(network)()
