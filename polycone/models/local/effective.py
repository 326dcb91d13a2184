"""Effective weights of a loaded network, with adapters merged and quantised layers dequantised."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polycone.checkpoints.checkpoint import Checkpoint, TensorInfo
from polycone.engine.model import Model

LazyTensors = dict[str, tuple[TensorInfo, Callable[[], Tensor]]]
"""By name, each tensor's header and the function that computes it."""
_LazyTensor = tuple[str, tuple[int, ...], Callable[[], Tensor]]


@dataclass(frozen=True)
class EffectiveWeights(Checkpoint):
    """A checkpoint whose tensors are computed on demand by `loaders`, keyed by tensor name."""

    loaders: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)
    _last_computed: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)
    """Holds one tensor, since a large one is read in many slices."""

    def read_unchecked(self, name: str, rows: slice | None) -> np.ndarray:
        """Compute tensor `name` and return the slice `rows` of it, or all of it if `rows` is None."""
        import ml_dtypes  # slow to import

        if name not in self._last_computed:
            self._last_computed.clear()
            with torch.no_grad():
                self._last_computed[name] = self.loaders[name]().detach()
        tensor = self._last_computed[name][rows or ...].cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()


def build_effective_weights(model: Model) -> EffectiveWeights:
    """Return a checkpoint view of `model` that merges adapters and dequantises lazily, one tensor at a time."""
    source = model.checkpoint
    lazy_tensors = list(_iter_lazy_tensors(model.network, ""))
    file = source.shards[0] if source.shards else source.directory
    return EffectiveWeights(
        name=source.name,
        directory=source.directory,
        revision=source.revision,
        config={
            **model.network.config.to_dict(),
            "quantization_config": source.quantisation and {"quant_method": source.quantisation},
        },
        tensors={name: TensorInfo(file, shape, "F32") for name, shape, _ in lazy_tensors},
        shards=source.shards,
        packaging=source.packaging,
        base=source.base,
        loaders={name: load for name, _, load in lazy_tensors},
    )


def hash_network(network: Any, digest: Any = None) -> str:
    """Hash the state dict of `network`. Offloaded tensors contribute only their names.

    Args:
        network: A torch module.
        digest: A hashlib-style hash object; SHA-256 by default.

    Returns:
        The hexadecimal digest.
    """
    digest = digest or hashlib.sha256()
    for name, tensor in network.state_dict().items():
        digest.update(name.encode())
        for plain_tensor in _iter_plain_tensors(tensor):
            digest.update(plain_tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _iter_plain_tensors(value: object) -> Iterator[Tensor]:
    if hasattr(value, "__tensor_flatten__"):  # a quantised tensor subclass wraps several tensors
        for name in value.__tensor_flatten__()[0]:
            yield from _iter_plain_tensors(getattr(value, name))
    elif isinstance(value, Tensor) and not value.is_meta:
        yield value


def _iter_lazy_tensors(module: Any, prefix: str) -> Iterator[_LazyTensor]:
    if hasattr(module, "token_adapter"):
        yield from _iter_lazy_tensors(module.token_adapter, prefix)
    elif hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        yield from _iter_lazy_tensors(module.modules_to_save[module.active_adapters[0]], prefix)
    elif _is_packed(layer := module.get_base_layer() if hasattr(module, "get_base_layer") else module):
        yield f"{prefix}weight", (layer.out_features, layer.in_features), partial(_compute_weight, module, layer)
        if getattr(layer, "bias", None) is not None or _has_lora_bias(module):
            yield f"{prefix}bias", (layer.out_features,), partial(_compute_bias, module, layer)
    elif layer is not module:
        for name, weight in layer.named_parameters():
            yield prefix + name, tuple(weight.shape), partial(_compute_merged_parameter, module, name)
        if _has_lora_bias(module) and layer.bias is None:
            yield f"{prefix}bias", (module.out_features,), partial(_compute_merged_parameter, module, "bias")
    else:
        for name, weight in module.named_parameters(recurse=False):
            yield prefix + name, tuple(weight.shape), weight.detach
        for name, child in module.named_children():
            yield from _iter_lazy_tensors(child, f"{prefix}{name}.")


def _is_packed(module: Any) -> bool:
    """Return whether `module` is a linear layer whose weight is not a plain floating-point matrix."""
    if not (hasattr(module, "in_features") and hasattr(module, "out_features")):
        return False
    weight = getattr(module, "weight", None)
    return type(weight) is not torch.nn.Parameter or not weight.is_floating_point() or weight.element_size() == 1


def _compute_weight(module: Any, layer: Any) -> Tensor:
    """Recover a linear layer's matrix in any format: run it on the identity matrix and subtract the bias."""
    outputs = _run_layer(module, layer, torch.eye(layer.in_features + 1, layer.in_features))
    return (outputs[:-1] - outputs[-1]).T


def _compute_bias(module: Any, layer: Any) -> Tensor:
    return _run_layer(module, layer, torch.zeros(1, layer.in_features))[0]


def _run_layer(module: Any, layer: Any, inputs: Tensor) -> Tensor:
    device = next(iter(layer.state_dict().values())).device
    return module(inputs if device.type == "cpu" else inputs.to(device).half()).float()


def _has_lora_bias(module: Any) -> bool:
    return any(getattr(module, "lora_bias", {}).get(name) for name in getattr(module, "active_adapters", ()))


def _compute_merged_parameter(module: Any, name: str) -> Tensor:
    module_copy = copy.deepcopy(module).float()
    if _has_lora_bias(module_copy) and (base_layer := module_copy.get_base_layer()).bias is None:
        # peft merges lora_B's bias only into an existing bias.
        base_layer.bias = torch.nn.Parameter(base_layer.weight.new_zeros(module_copy.out_features))
    layer = module_copy
    while hasattr(layer, "base_layer"):  # adapters on fused experts are nested
        if not layer.merged:
            layer.merge()
        layer = layer.base_layer
    return layer.get_parameter(name)
