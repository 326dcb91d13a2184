"""Effective weights that are computed from a checkpoint's files, one tensor at a time.

Only formats whose meaning is certain are streamed. For any other, the caller loads the model, which validates it.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from polycone.checkpoints.adapter_validation import PEFT_PREFIX
from polycone.checkpoints.architectures import is_transposed
from polycone.checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint, TensorInfo
from polycone.core.errors import InputError, summarize_error
from polycone.models.local.dequantisers import Dequantiser, select_dequantiser
from polycone.models.local.effective import EffectiveWeights, LazyTensors
from polycone.models.local.quantised import import_bitsandbytes
from polycone.models.local.streamed_gguf import list_gguf_tensors

_QUANTISED_PART = re.compile(r"(.+?)\.(weight(?:[._][^/]*)?|SCB|qweight|qzeros|scales|g_idx)")
_ACTIVATION_SCALE = re.compile(r"\.(?:input|output|k|v|q|kv)_(?:scale|zero_point)$")
_LORA_TENSOR = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_[AB]\.weight")
# Any other setting must have its default value, since it may select a variant of LoRA.
_LORA_SETTINGS = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
}


def open_streamed_weights(checkpoint: Checkpoint) -> EffectiveWeights | None:
    """Return the merged and dequantised weights of `checkpoint`, or None if the model must be loaded to get them."""
    base, config = checkpoint.base or checkpoint, (checkpoint.base or checkpoint).config
    try:
        if base.packaging == "gguf":
            tensors, config = list_gguf_tensors(base)
        else:
            tensors = dict(_iter_dequantised_tensors(base))
        if checkpoint.base:
            tensors |= dict(_iter_merged_tensors(checkpoint, tensors))
    except Exception:  # an unsupported or damaged file, which the loader diagnoses
        return None
    method = checkpoint.quantisation
    values: dict[str, Any] = {field.name: getattr(checkpoint, field.name) for field in fields(Checkpoint)}
    values["config"] = {**config, "quantization_config": method and {"quant_method": method}}
    values["tensors"] = {name: info for name, (info, _) in tensors.items()}
    loaders = {name: partial(_compute_tensor, checkpoint, name, *entry) for name, entry in tensors.items()}
    return EffectiveWeights(**values, loaders=loaders)


def _compute_tensor(checkpoint: Checkpoint, name: str, info: TensorInfo, compute: Callable[[], Tensor]) -> Tensor:
    try:
        return compute().contiguous().expand(info.shape)
    except (RuntimeError, LookupError, ValueError) as error:
        raise InputError(f"cannot read tensor {name} of {checkpoint.name}: {summarize_error(error)}") from error


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def _read_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    with safe_open(checkpoint.tensors[name].file, framework="pt") as shard:
        return shard.get_tensor(name)


def _iter_dequantised_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    _require(checkpoint.packaging == "safetensors" and not checkpoint.config.get("auto_map"))
    layers: dict[str, dict[str, TensorInfo]] = {}
    for name, info in checkpoint.tensors.items():
        if checkpoint.quantisation and (match := _QUANTISED_PART.fullmatch(name)):
            layers.setdefault(match[1], {})[match[2]] = info
        elif not (checkpoint.quantisation and _ACTIVATION_SCALE.search(name)):
            _require(info.dtype in FLOAT_DTYPES or not checkpoint.quantisation)
            yield name, (info, partial(_read_tensor, checkpoint, name))
    for layer, parts in layers.items():

        def read_part(part: str, layer: str = layer) -> Tensor:
            return _read_tensor(checkpoint, f"{layer}.{part}")

        if parts.keys() == {"weight"} and parts["weight"].dtype in FLOAT_DTYPES:
            yield f"{layer}.weight", (parts["weight"], partial(read_part, "weight"))
            continue
        dequantiser = select_dequantiser(parts, checkpoint.config.get("quantization_config") or {}, read_part)
        if dequantiser is None:
            raise NotImplementedError
        info = replace(next(iter(parts.values())), shape=dequantiser.shape, dtype="F32")
        yield f"{layer}.weight", (info, partial(_dequantise, dequantiser, list(parts), read_part))


def _dequantise(dequantiser: Dequantiser, parts: list[str], read_part: Callable[[str], Tensor]) -> Tensor:
    return dequantiser.compute({part: read_part(part) for part in parts})


def _iter_merged_tensors(adapter: Checkpoint, base_tensors: LazyTensors) -> Iterator[tuple[str, Any]]:
    """Yield the matrices that a plain LoRA changes. Its tensors must be exactly those that its config asks for."""
    import_bitsandbytes()
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    defaults = LoraConfig().to_dict()
    settings = {name: value for name, value in adapter.config.items() if name not in _LORA_SETTINGS}
    _require(all(value == defaults.get(name) or not (value or defaults.get(name)) for name, value in settings.items()))
    _require(adapter.config["peft_type"] == "LORA")
    config = LoraConfig(**{name: value for name, value in adapter.config.items() if name in _LORA_SETTINGS})
    _require(config.init_lora_weights in (True, False, "gaussian"))  # some others change the base's weights
    _require(adapter.base and not is_transposed(adapter.base.config, (1, 1)))  # as GPT-2 is
    matches = list(map(_LORA_TENSOR.fullmatch, adapter.tensors))
    modules = [name.removesuffix(".weight") for name in base_tensors if name.endswith(".weight")]
    targets = {module for module in modules if check_target_module_exists(config, module)}
    _require(
        all(matches) and targets == {match[1] for match in matches if match} and len(matches) == 2 * len(targets) > 0
    )

    def merge(read_base: Callable[[], Tensor], names: list[str], scale: float) -> Tensor:
        return torch.addmm(read_base().float(), *(_read_tensor(adapter, name).float() for name in names), alpha=scale)

    for module in targets:
        info, read_base = base_tensors[f"{module}.weight"]
        rank, scale = get_lora_rank_and_scale(adapter, module)
        rows, columns = info.shape
        names = [f"{PEFT_PREFIX}{module}.lora_{factor}.weight" for factor in "BA"]
        _require([adapter.tensors[name].shape for name in names] == [(rows, rank), (rank, columns)])
        _require("lm_head" not in module and "embed" not in module)  # these may be tied
        yield f"{module}.weight", (replace(info, dtype="F32"), partial(merge, read_base, names, scale))


def get_lora_rank_and_scale(adapter: Checkpoint, module: str) -> tuple[int, float]:
    """Return the rank of the plain LoRA `adapter` in `module`, and the factor of its update there."""
    from peft.utils.other import get_pattern_key

    def get_setting(name: str, pattern_name: str) -> Any:
        patterns = adapter.config.get(pattern_name) or {}
        return patterns.get(get_pattern_key(patterns.keys(), module), adapter.config[name])

    rank, alpha = get_setting("r", "rank_pattern"), get_setting("lora_alpha", "alpha_pattern")
    return rank, alpha / (math.sqrt(rank) if adapter.config.get("use_rslora") else rank)
