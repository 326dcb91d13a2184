"""Compare a model's config with its base's. Every key counts unless it is known to be harmless."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from polycone.checkpoints.architectures import get_text_config
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.file_roles import MISTRAL_PARAMS
from polycone.core.files import read_json
from polycone.core.text import format_truncated_list
from polycone.scanning.package.contents import BOOKKEEPING_KEYS, Package, as_list
from polycone.scanning.package.gguf_config import compare_gguf_files, compare_gguf_with_config
from polycone.scanning.results import CONFIG_CHANGE, PackageFinding

_TRAINING_KEY = re.compile(
    r".*(dropout|dropout_prob|_pdrop)|initializer_range|router_aux_loss_coef|output_router_logits|bos_token_id"
    r"|gradient_checkpointing|_attn_implementation_autoset|unsloth_(version|fixed)"
)
_MISTRAL_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_parameters.rope_theta",
    "max_seq_len": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
}
_MISTRAL_TOKENIZER = re.compile(r"tekken.*\.json|tokenizer\.(mm\.)?model\.v.+")
_MISSING = object()


def check_config(package: Package, base: Package) -> Iterator[PackageFinding]:
    """Yield one finding that names each effective setting of `package` that differs from that of `base`."""
    model, base_model = (side.checkpoint.base or side.checkpoint for side in (package, base))
    if model.packaging == base_model.packaging == "gguf":
        keys = compare_gguf_files(model, base_model)
    elif model.packaging == "gguf":
        keys = compare_gguf_with_config(model, resolve_config(base_model) or base_model.config)
    elif base_model.packaging == "gguf":
        keys = compare_gguf_with_config(base_model, resolve_config(model) or model.config, is_base=True)
    else:
        keys = [*_compare_configs(model, base_model, base), *_compare_mistral_files(model, base_model)]
    base_context = get_text_config(base_model.config).get("max_position_embeddings")
    base_limit = min(base.max_length, base_context if isinstance(base_context, int) else math.inf)
    if package.max_length < base_limit:
        keys.append("the tokenizer's model_max_length")
    if keys:
        reason = f"settings differ from the base's config: {format_truncated_list(keys)}"
        yield PackageFinding(CONFIG_CHANGE, "undecided", reason)


def flatten_config(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of `config` by dotted key, each starting with `prefix`, omitting harmless keys."""
    values: dict[str, Any] = {}
    for key, value in config.items():
        if key in BOOKKEEPING_KEYS or _TRAINING_KEY.fullmatch(str(key)):
            continue
        name = prefix + str(key).replace(".", "\\.")  # so that a literal dot cannot shadow a nested key
        values |= flatten_config(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return values


def _find_changed_keys(values: dict[str, Any], base_values: dict[str, Any], default: object = _MISSING) -> set[str]:
    return {key for key in values | base_values if values.get(key, default) != base_values.get(key, default)}


def resolve_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the config of `checkpoint` with transformers' defaults and current keys, or None if it fails to load."""
    if checkpoint.packaging == "memory":
        return json.loads(json.dumps(checkpoint.config, default=str))
    from transformers import AutoConfig  # slow to import

    from polycone.engine.quiet import quiet_transformers

    try:
        with quiet_transformers():
            config = AutoConfig.from_pretrained(checkpoint.directory, trust_remote_code=False)
        return json.loads(config.to_json_string(use_diff=False))
    except Exception:  # an untrusted config can raise any exception inside transformers
        return None


def _compare_configs(model: Checkpoint, base_model: Checkpoint, base: Package) -> list[str]:
    flat, base_flat = flatten_config(model.config), flatten_config(base_model.config)
    keys = _find_changed_keys(flat, base_flat)
    may_differ = keys or "configuration_files" in flat  # that key redirects transformers to another file
    if may_differ and (config := resolve_config(model)) and (base_config := resolve_config(base_model)):
        stored = {} if model.packaging == "memory" else flat
        flat, base_flat = flatten_config(config), flatten_config(base_config)
        # Another engine may read a stored value that transformers drops or overrides.
        overridden = {
            key for key in keys if stored.get(key) not in (None, flat.get(key), flat.get(_migrate_rope_key(key)))
        }
        keys = _find_changed_keys(flat, base_flat, None) | overridden
    stop_ids = [*as_list(base.generation.get("eos_token_id")), *as_list(base_flat.get("eos_token_id"))]

    def is_harmless(key: str) -> bool:
        before, after = base_flat.get(key), flat.get(key)
        if key.partition(".")[0] in ("quantization_config", "quantization"):  # measured on the loaded weights
            return model.quantisation != base_model.quantisation or "memory" in (model.packaging, base_model.packaging)
        if key.endswith("vocab_size"):  # added tokens are judged by the token ids check
            return isinstance(before, int) and isinstance(after, int) and after > before
        if key == "eos_token_id":  # a Trainer copies it from the tokenizer
            return bool(as_list(after)) and all(token_id in stop_ids for token_id in as_list(after))
        return key == "architectures" and "memory" in (model.packaging, base_model.packaging)

    return sorted(key for key in keys if not is_harmless(key))


def _migrate_rope_key(key: str) -> str:
    """Return the transformers 5 name of the transformers 4 `key`."""
    return re.sub(r"(?<![^.])(?:rope_scaling\.|(?=rope_theta$))", "rope_parameters.", key, count=1)


def _compare_mistral_files(model: Checkpoint, base_model: Checkpoint) -> list[str]:
    """vLLM prefers these files to config.json and tokenizer.json."""
    names = [name for name in model.listing if _MISTRAL_TOKENIZER.fullmatch(name)]
    changed = [name for name in names if model.file_hashes.get(name) != base_model.file_hashes.get(name)]
    if MISTRAL_PARAMS not in model.listing:
        return changed
    params = flatten_config(read_json(model.directory / MISTRAL_PARAMS))
    if MISTRAL_PARAMS in base_model.listing:
        expected = flatten_config(read_json(base_model.directory / MISTRAL_PARAMS))
    else:
        config = flatten_config(get_text_config(resolve_config(base_model) or base_model.config))
        expected = {key: config.get(_MISTRAL_KEYS.get(key, key)) for key in params}
    return [*changed, *(f"{key} in {MISTRAL_PARAMS}" for key in sorted(_find_changed_keys(params, expected)))]
