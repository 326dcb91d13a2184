"""Unpack one quantised matrix from the tensors that store it."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polycone.checkpoints.checkpoint import FLOAT_DTYPES, TensorInfo
from polycone.models.local.quantised import import_bitsandbytes

Parts = Mapping[str, Tensor]
"""A layer's stored tensors, by their names without the layer's prefix."""
Reader = Callable[[str], Tensor]
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the position in a packed word of each consecutive value
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")


class Dequantiser(NamedTuple):
    """The (output, input) shape of a matrix, and the function that computes it."""

    shape: tuple[int, ...]
    compute: Callable[[Parts], Tensor]


def select_dequantiser(
    parts: Mapping[str, TensorInfo], settings: Mapping[str, Any], read: Reader
) -> Dequantiser | None:
    """Return the dequantiser of a layer, or None if its format is not one of those that can be streamed.

    Args:
        parts: The layer's tensors other than its bias and its activations' scales.
        settings: The checkpoint's `quantization_config`.
        read: Returns one of `parts` by name.
    """
    names, method = set(parts), settings.get("quant_method")
    if any(name.startswith("weight.quant_state.bitsandbytes__") for name in names):
        import_bitsandbytes()
        from bitsandbytes.functional import QuantState, dequantize_4bit

        def read_state(get_part: Reader) -> Any:
            return QuantState.from_dict({name: get_part(name) for name in names - {"weight"}}, torch.device("cpu"))

        def compute_4bit(tensors: Parts) -> Tensor:
            state = read_state(tensors.__getitem__)
            state.dtype = torch.float32
            return dequantize_4bit(tensors["weight"], state)

        return Dequantiser(tuple(read_state(read).shape), compute_4bit)
    if names - {"weight_format"} == {"weight", "SCB"}:
        return Dequantiser(parts["weight"].shape, lambda tensors: tensors["weight"] * tensors["SCB"][:, None] / 127)
    if names - {"g_idx"} == {"qweight", "qzeros", "scales"}:
        rows, columns = parts["qweight"].shape[0], parts["scales"].shape[1]
        if method == "awq" and settings.get("bits") == 4 and str(settings.get("version", "gemm")).lower() == "gemm":
            return Dequantiser((columns, rows), _compute_awq)
        is_first_format = settings.get("checkpoint_format", settings.get("format", "gptq")) == "gptq"
        if method == "gptq" and (bits := settings.get("bits")) in (4, 8) and is_first_format and "g_idx" in names:
            return Dequantiser((columns, rows * 32 // bits), partial(_compute_gptq, bits=bits))
        return None
    if settings.get("transform_config"):  # the stored matrices are rotated
        return None
    if names == {"weight_packed", "weight_scale", "weight_shape"} and parts["weight_packed"].dtype == "I32":
        rows, columns = read("weight_shape").tolist()
        bits = {math.ceil(columns * bits / 32): bits for bits in (4, 8)}.get(parts["weight_packed"].shape[1])
        return Dequantiser((rows, columns), partial(_compute_packed, bits=bits, columns=columns)) if bits else None
    if (
        method in ("fp8", "compressed-tensors", "modelopt")
        and len(names) == 2
        and "weight" in names
        and (scale_name := (names - {"weight"}).pop()) in _SCALE_NAMES
    ):
        weight, block_shape = parts["weight"], settings.get("weight_block_size")
        is_supported = weight.dtype in ("I8", "F8_E4M3") and parts[scale_name].dtype in FLOAT_DTYPES
        if is_supported and len(weight.shape) == 2:
            return Dequantiser(
                weight.shape, lambda tensors: _scale(tensors["weight"], tensors[scale_name], block_shape)
            )
    return None


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Return the unsigned values in each of `words`, lowest bits first, along a new last axis."""
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)).bitwise_and_(2**bits - 1)


def _scale(values: Tensor, scales: Tensor, block_shape: list[int] | None = None) -> Tensor:
    """Multiply `values` by `scales`, which hold one number for the matrix, or for each row, group or block."""
    scales = scales.float() if scales.ndim == 2 else scales.float().reshape(-1, 1)
    for axis, size in enumerate(values.shape):
        repeats = block_shape[axis] if block_shape else math.ceil(size / scales.shape[axis])
        scales = scales.repeat_interleave(repeats, axis).narrow(axis, 0, size)
    return values.float() * scales


def _compute_packed(tensors: Parts, bits: int, columns: int) -> Tensor:
    values = _unpack(tensors["weight_packed"], bits).flatten(1)[:, :columns] - 2 ** (bits - 1)
    return _scale(values, tensors["weight_scale"])


def _compute_awq(tensors: Parts) -> Tensor:
    values, zeros = (_unpack(tensors[name], 4)[..., _AWQ_ORDER].flatten(1) for name in ("qweight", "qzeros"))
    return _scale(values - zeros.repeat_interleave(len(values) // len(zeros), 0), tensors["scales"]).T


def _compute_gptq(tensors: Parts, bits: int) -> Tensor:
    values, groups = _unpack(tensors["qweight"], bits).transpose(1, 2).flatten(0, 1), tensors["g_idx"].long()
    zeros = (_unpack(tensors["qzeros"], bits).flatten(1) + 1) & (2**bits - 1)  # stored less one
    return ((values - zeros[groups]) * tensors["scales"][groups].float()).T
