"""Infer a model's architecture from its config and tensor names. Imports neither torch nor transformers."""

import re
from typing import Any, Literal

ProjectionKind = Literal["attention", "mlp"]
"""Any token mixer counts as attention, state-space and convolution layers included."""

# The shape of a square matrix does not identify its output axis. These model types store (input, output).
_TRANSPOSED_MODEL_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt")
_TRANSPOSED_MOE_TYPES = ("gpt_oss", "llama4", "llama4_text", "aria_text")

POST_NORMS: dict[ProjectionKind, str] = {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
"""A block with both applies them after its output projections. Llama has only the first, and applies it pre-MLP."""

_MIXER = re.compile(r"att(?:n|ention)|mixer|mamba|conv|temporal|lstm", re.I)
_FEED_FORWARD = re.compile(r"mlp|moe|expert|feed_forward|ffn", re.I)
_MIXER_OUTPUTS = {"o_proj", "out_proj", "o", "wo", "out", "output", "dense", "c_proj", "out_lin", "linear_out"}
_MLP_OUTPUTS = {"down_proj", "w2", "fc2", "c_proj", "dense_4h_to_h", "fc_out", "output_linear", "lin2", "proj_down"}
_MLP_OUTPUT_PATHS = re.compile(r"(?:^|\.)(?:output\.dense|feed_forward\.value|ffn\.2|w_out|wo)$")
_NON_TEXT_MODULE = re.compile(r"vis(?:ion|ual)|audio|image|speech|projector|mtp")
_BLOCK_TENSOR_NAME = re.compile(r"(.+?)\.(\d{1,6})\.(.+)")
_WRAPPER_PREFIXES = r"(?:(?:model|language_model|transformer|gpt_neox|backbone)\.)*"


def get_projection_kind(path: str) -> ProjectionKind | None:
    """Return the kind of output projection at the block-relative module `path`, or None for any other module."""
    parent, _, leaf = path.rpartition(".")
    in_mixer = bool(_MIXER.search(parent)) and not _FEED_FORWARD.search(parent)
    if in_mixer and leaf.lower() in _MIXER_OUTPUTS:
        return "attention"
    # Nemotron-H names every sublayer "mixer", including MLPs.
    if (leaf in _MLP_OUTPUTS or _MLP_OUTPUT_PATHS.search(path)) and (not in_mixer or parent == "mixer"):
        return "mlp"
    return None


def parse_tensor_name(name: str) -> tuple[str, int, str] | None:
    """Split tensor `name` into (stack prefix, layer index, module path), or return None if it is not in a block."""
    match = _BLOCK_TENSOR_NAME.fullmatch(name)
    return (match[1], int(match[2]), match[3].removesuffix(".weight")) if match else None


def is_text_module(stack: str) -> bool:
    """Return whether the name `stack` is outside the vision, audio and multi-token prediction modules."""
    return not _NON_TEXT_MODULE.search(stack)


def strip_wrapper_prefixes(name: str) -> str:
    """Return tensor `name` without the wrapper prefixes that differ between saves of one model."""
    return re.sub(f"^{_WRAPPER_PREFIXES}", "", name)


def is_attention_mask(name: str) -> bool:
    """Return whether tensor `name` is a mask buffer of an older GPT-2 or GPT-NeoX checkpoint, which may hold -inf."""
    return re.search(r"\.(?:attn|attention)\.(?:masked_)?bias$", name) is not None


def get_text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's config nested in `config`, or `config` itself."""
    for name in ("text_config", "language_config", "llm_config", "thinker_config"):
        if isinstance(config.get(name), dict):
            return get_text_config(config[name])
    return config


def _get_positive_int(config: dict[str, Any], *names: str) -> int | None:
    return next((size for name in names if type(size := config.get(name)) is int and size > 0), None)


def get_layer_count(config: dict[str, Any]) -> int | None:
    """Return the number of decoder layers in `config`, or None if unspecified."""
    names = ("decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    return _get_positive_int(get_text_config(config), *names)


def get_hidden_size(config: dict[str, Any]) -> int | None:
    """Return the hidden size in `config`, or None if unspecified."""
    return _get_positive_int(get_text_config(config), "hidden_size", "n_embd", "d_model", "emb_dim", "n_embed")


def get_head_size(config: dict[str, Any]) -> int | None:
    """Return the dimension of an attention value head in `config`, or None if it cannot be derived."""
    text_config, hidden_size = get_text_config(config), get_hidden_size(config)
    head_count = _get_positive_int(text_config, "num_attention_heads", "n_head", "n_heads")
    default = hidden_size // head_count if head_count and hidden_size else None
    return _get_positive_int(text_config, "v_head_dim", "head_dim") or default


def is_embedding(name: str) -> bool:
    """Return whether tensor `name` is a text token embedding matrix."""
    return bool(
        re.search(r"(?:^|\.)(?:embed_tokens|wte|embed_in|word_embeddings|embeddings?)\.weight$", name)
    ) and is_text_module(name)


def get_norm_gain_offset(config: dict[str, Any]) -> float:
    """Return the offset to add to stored norm weights: 1 if `config` is Gemma 1 to 3, otherwise 0."""
    return float(get_text_config(config).get("model_type") in ("gemma", "gemma2", "gemma3", "gemma3_text"))


def is_transposed(config: dict[str, Any], shape: tuple[int, ...]) -> bool:
    """Return whether a model with `config` stores an output projection of `shape` as (input, output)."""
    if shape[-1] != shape[-2]:
        return shape[-1] == get_hidden_size(config)
    return get_text_config(config).get("model_type") in (
        _TRANSPOSED_MODEL_TYPES if len(shape) == 2 else _TRANSPOSED_MOE_TYPES
    )


def uses_layer_norm(config: dict[str, Any]) -> bool:
    """Return whether `config` uses LayerNorm, which unlike RMSNorm removes the all-ones direction."""
    return "rms_norm_eps" not in get_text_config(config)
