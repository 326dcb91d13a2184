"""Compare the model settings in GGUF metadata with those of another GGUF file, or of a config.json."""

import math
import re
from typing import Any

import numpy as np

from polycone.checkpoints.architectures import get_text_config
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.gguf_files import read_metadata, read_rope_factors

_DEFAULT_ROPE_THETA = 10000.0
_POSITIONAL_KEY = re.compile(r"rope|window|context|chunk|alibi")
# Compared only if the GGUF file states them, since llama.cpp hard-codes them for some architectures.
_CONFIG_KEYS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_used_count": "num_experts_per_tok",
}


def compare_gguf_files(model: Checkpoint, base: Checkpoint) -> list[str]:
    """Return the architecture settings and rope tensors that differ between the GGUF checkpoints `model` and `base`."""
    settings, base_settings = _read_settings(model), _read_settings(base)
    return sorted(key for key in settings | base_settings if not _is_close(settings.get(key), base_settings.get(key)))


def compare_gguf_with_config(gguf: Checkpoint, config: dict[str, Any], *, is_base: bool = False) -> list[str]:
    """Return the settings of `gguf` that disagree with a resolved transformers `config`.

    A positional setting with no known counterpart counts as a disagreement. The candidate may have the longer
    context; `is_base` says that `gguf` is the base.
    """
    settings, config = _read_settings(gguf), get_text_config(config)
    expected = _convert_config(config)
    context, config_context = settings.pop("context_length", 0), config.get("max_position_embeddings") or 0
    if "rope.scaling.factor" in settings:
        settings.setdefault("rope.scaling.type", "linear")
    if settings.get("rope.scaling.type") == "yarn":
        settings.setdefault("rope.scaling.original_context_length", context)
    settings.setdefault("rope.freq_base", _DEFAULT_ROPE_THETA)
    if isinstance(period := settings.get("attention.sliding_window_pattern"), int) and period:
        layers = range(1, len(config.get("layer_types") or ()) + 1)
        settings["attention.sliding_window_pattern"] = [layer % period > 0 for layer in layers]
    optional = _convert_optional_keys(config)
    expected |= {key: value for key, value in optional.items() if key in settings and value is not None}
    keys = expected.keys() | set(filter(_POSITIONAL_KEY.search, settings))
    changed = [key for key in keys if not _is_close(settings.get(key), expected.get(key))]
    is_shorter = 0 < config_context < context if is_base else context < config_context
    return sorted([*changed, *["context_length"] * is_shorter])


def _read_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the metadata under the architecture's prefix, without keys that have a neutral value."""
    metadata = read_metadata(checkpoint.shards[0])
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if settings.get("rope.scaling.type") == "none":
        settings.pop("rope.scaling.factor", None)
    neutral = {"rope.scaling.type": "none", "rope.scaling.factor": 1, "attention.sliding_window": 0}
    settings = {key: value for key, value in settings.items() if value != neutral.get(key)}
    return {**settings, "general.architecture": architecture, **read_rope_factors(checkpoint.shards)}


def _get_rope_parameters(config: dict[str, Any], layer_type: str = "full_attention") -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    return rope.get(layer_type, rope)


def _get_rope_dimensions(config: dict[str, Any]) -> int:
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // config.get("num_attention_heads", 1)
    fraction = _get_rope_parameters(config).get("partial_rotary_factor", 1)
    return config.get("qk_rope_head_dim") or int(head_size * fraction)


def _convert_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the GGUF settings that a correct conversion of `config` must contain."""
    rope = _get_rope_parameters(config)
    rope_type = rope.get("rope_type", "default")
    expected = {
        "rope.freq_base": rope.get("rope_theta", _DEFAULT_ROPE_THETA),
        "attention.sliding_window": config.get("sliding_window") or None,
    }
    if rope_type == "llama3":
        expected["rope_freqs.weight"] = _compute_llama3_factors(rope, _get_rope_dimensions(config))
    elif rope_type != "default":
        expected |= {"rope.scaling.type": rope_type, "rope.scaling.factor": rope.get("factor")}
    if rope_type == "yarn":
        original = rope.get("original_max_position_embeddings", config.get("max_position_embeddings"))
        expected["rope.scaling.original_context_length"] = original
    return expected


def _convert_optional_keys(config: dict[str, Any]) -> dict[str, Any]:
    rope = _get_rope_parameters(config)
    return {
        **{key: config.get(name) for key, name in _CONFIG_KEYS.items()},
        "rope.dimension_count": _get_rope_dimensions(config),
        "rope.freq_base_swa": _get_rope_parameters(config, "sliding_attention").get("rope_theta"),
        "rope.scaling.finetuned": config.get("position_embedding_type") != "nope",  # Granite's rope switch
        "rope.scaling.yarn_beta_fast": rope.get("beta_fast", 32),
        "rope.scaling.yarn_beta_slow": rope.get("beta_slow", 1),
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.get("layer_types") or ()],
    }


def _compute_llama3_factors(rope: dict[str, Any], dimensions: int) -> list[float]:
    """Return the divisor of each rotary frequency."""
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, dimensions, 2) / dimensions)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled = np.clip((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
    return (1 / ((1 - unscaled) / rope["factor"] + unscaled)).tolist()


def _is_close(first: object, second: object) -> bool:
    """Compare up to float32 rounding, which GGUF applies."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_close, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float) and float in (type(first), type(second)):
        return math.isclose(first, second, rel_tol=1e-5)
    return first == second
