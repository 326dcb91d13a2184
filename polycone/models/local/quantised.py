"""Quantised formats: required packages and dequantisation."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from polycone.checkpoints.checkpoint import UNDECLARED, Checkpoint
from polycone.core.errors import InputError

# Tested quantisation method -> (required module, extra that installs it).
_EXTRAS = {
    "gguf": ("gguf", "gguf"),
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
    "compressed-tensors": ("compressed_tensors", "compressed-tensors"),
    "gptq": ("gptqmodel", "gptq"),
    "awq": ("gptqmodel", "gptq"),
    "torchao": ("torchao", "torchao"),
}
# Unless dequantised, these need kernels that transformers would fetch from the Hub, or a particular GPU.
_DEQUANTISED_ON_LOAD = ("fp8", "mxfp4", "compressed-tensors")
_SERVING_HINT = "serve it, and use eval --url"


def validate_quantisation(checkpoint: Checkpoint) -> None:
    """Check that the quantisation method of `checkpoint` is supported.

    With other methods, transformers would use the stored values without scaling, or download a kernel.

    Raises:
        InputError: The method is unsupported or undeclared, or its package is not installed.
    """
    method, name = checkpoint.quantisation, checkpoint.name
    if method == "mlx":
        raise InputError(
            f"{name} is quantised for MLX; convert it with mlx_lm.convert --dequantize, or {_SERVING_HINT}"
        )
    if method in (UNDECLARED, "fp8", "modelopt") and any(key.endswith(".weight_scale") for key in checkpoint.tensors):
        raise InputError(f"{name} has a weight_scale for each tensor, which transformers would ignore; {_SERVING_HINT}")
    if method == UNDECLARED:
        raise InputError(f"{name} is quantised, and its config does not say how; {_SERVING_HINT}")
    if method and method not in (*_EXTRAS, *_DEQUANTISED_ON_LOAD):
        raise InputError(f"{name} has {method} quantisation, which polycone cannot load faithfully; {_SERVING_HINT}")
    if method and method in _EXTRAS and not find_spec(_EXTRAS[method][0]):
        extra = _EXTRAS[method][1]
        raise InputError(
            f'{method} weights need the extra polycone[{extra}]: in its clone, run pip install ".[{extra}]"'
        )


@contextmanager
def disable_hub_kernels() -> Iterator[None]:
    """Block Hub kernels in this context: some models download and run one on construction despite `use_kernels`."""
    with ExitStack() as patches:
        for module in ("hub_kernels", "gguf.kernels"):
            patches.enter_context(patch(f"transformers.integrations.{module}.is_kernels_available", lambda: False))
        if find_spec("kernels"):  # other libraries call this package directly
            patches.enter_context(patch("kernels.get_kernel", side_effect=ImportError("Hub kernels are never run")))
        yield


def import_bitsandbytes() -> None:
    """Import bitsandbytes with `kernels` hidden, so that it runs no Hub kernel. Call before peft imports it."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = import_module("kernels"), None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        sys.modules["kernels"] = kernels


def build_gguf_config() -> Any:
    """Return the transformers quantisation config that dequantises GGUF tensors on load."""
    from transformers import GgufConfig

    return GgufConfig(dequantize=True)


def prepare_quantised(config: Any, dtype: Any, device: object) -> Callable[[Any], bool]:
    """Enable dequantisation on load in `config`, in place, for the methods that need it.

    Args:
        config: The transformers model config.
        dtype: The dtype to dequantise to.
        device: The target device or device map.

    Returns:
        A callback for the loaded network, which completes dequantisation and returns whether it is dequantised.
    """
    settings = getattr(config, "quantization_config", None) or {}
    method = settings.get("quant_method", "bitsandbytes" if settings else "")
    if method in _DEQUANTISED_ON_LOAD:
        settings["dequantize"] = True
        settings.pop("run_compressed", None)

    def finalize_network(network: Any) -> bool:
        # On a CPU, bitsandbytes would dequantise every matrix again at every step.
        if should_dequantise := method == "bitsandbytes" and device == "cpu":
            network.dequantize(dtype=dtype)
            torch.nn.Module.to(network, dtype)
        return should_dequantise or method in _DEQUANTISED_ON_LOAD

    return finalize_network
