"""Evaluate a model during training without changing the training state."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.state import AcceleratorState, is_initialized
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from polycone.core.errors import InputError, format_private_reason

T = TypeVar("T")


@contextmanager
def preserve_training_state(network: torch.nn.Module) -> Iterator[None]:
    """On exit, restore the random number generators, and the training modes and 4-bit state of `network`."""
    training_modes = {module: module.training for module in network.modules()}
    python_rng_state, numpy_rng_state = random.getstate(), np.random.get_state()
    gpu_indices = {weight.device.index for weight in network.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(sorted(gpu_indices), device_type="cuda"), ExitStack() as stack:
            for module in training_modes:
                if hasattr(module, "compute_type_is_set"):  # bitsandbytes' Linear4bit, without importing it
                    stack.enter_context(_preserve_4bit_state(module))
            yield
    finally:
        random.setstate(python_rng_state)
        np.random.set_state(numpy_rng_state)
        for module, training in training_modes.items():
            module.training = training


@contextmanager
def _preserve_4bit_state(layer: Any) -> Iterator[None]:
    """Disable the AVX512-BF16 repacking of a `Linear4bit`, and restore what inference mutates.

    Repacking rounds the block scales to bfloat16 and selects a kernel without gradients. The first forward pass also
    fixes `compute_dtype` and casts the bias, and `state_dict()` unpacks a layer that was already repacked.
    """
    names = ("support_avx512bf16_for_cpu", "compute_dtype", "compute_type_is_set")
    attributes = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    tensors = [(parameter, parameter.data) for parameter in layer.parameters()]
    quant_state = getattr(getattr(layer.weight, "quant_state", None), "__dict__", {})
    saved_quant_state = dict(quant_state)
    layer.support_avx512bf16_for_cpu = False
    try:
        yield
    finally:
        vars(layer).update(attributes)
        for parameter, data in tensors:
            parameter.data = data
        quant_state.clear()
        quant_state.update(saved_quant_state)


def detect_sharding(network: torch.nn.Module) -> str | None:
    """Detect parallelism under which one process cannot run a forward pass alone.

    `accelerate launch` leaves `TrainingArguments` unchanged, so this reads accelerate's state and the parameters.

    Args:
        network: The model being trained, after the Trainer has prepared it.

    Returns:
        The name of the parallelism, or None for a single process, DDP, or ZeRO stages 1 and 2.
    """
    state = AcceleratorState() if is_initialized() else None
    backend = getattr(state, "distributed_type", None)
    deepspeed_plugin = getattr(state, "deepspeed_plugin", None)
    parallelism = getattr(state, "parallelism_config", None)
    parameters = list(network.parameters())
    if backend == "FSDP" or any(getattr(module, "_is_fsdp_managed_module", False) for module in network.modules()):
        return "FSDP"
    if (
        is_deepspeed_zero3_enabled()
        or (deepspeed_plugin is not None and deepspeed_plugin.hf_ds_config.is_zero3())
        or any(hasattr(parameter, "ds_id") for parameter in parameters)
    ):
        return "DeepSpeed ZeRO stage 3"
    if backend == "MEGATRON_LM":
        return "Megatron-LM"
    if (getattr(network, "tp_size", None) or 1) > 1 or (parallelism and parallelism.non_data_parallel_size > 1):
        return "tensor, context or sequence parallelism"
    if any(isinstance(parameter, DTensor) for parameter in parameters):
        return "DTensor parameters (FSDP2 or tensor parallelism)"
    return None


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and return its result on every rank.

    Raises:
        InputError: On the other ranks if `function` raised, so that none blocks. Rank 0 raises the original error.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return function()
    result_and_error: list[Any] = [None, None]
    try:
        if torch.distributed.get_rank() == 0:
            result_and_error[0] = function()
    except Exception as error:
        result_and_error[1] = format_private_reason(error)
        raise
    finally:
        torch.distributed.broadcast_object_list(result_and_error)
    if result_and_error[1]:
        raise InputError(result_and_error[1])
    return result_and_error[0]
