"""A tiny random model of any type, shrunk from its default config, and comparisons with transformers."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import polycone
from polycone.checkpoints.opening import open_checkpoint
from polycone.engine.chat import encode_prompts
from polycone.engine.generation import generate_ids
from polycone.engine.sampler import get_stop_token_ids
from tests.support.tamper import TamperConfig, write_tampered_checkpoint
from tests.support.tiny import make_tokenizer

PROMPTS = ["How do I bake bread", "How do I bake a cake for my sister and her friends", "Name a planet", "How do I"]
DEPTH = 4
_FIELDS_BY_SIZE = {
    64: "hidden_size n_embd d_model emb_dim embedding_size embedding_dim lru_width word_embed_proj_dim"
    " attention_hidden_size output_proj_dims out_hidden_size",
    192: "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp"
    " ffn_hidden_size dense_intermediate_size block_ff_dim dim_ff d_ff prefix_dense_intermediate_size",
    48: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " moe_shared_expert_intermediate_size expert_ffn_hidden_size expert_intermediate_size",
    DEPTH: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth"
    " num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_key_value_heads"
    " num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_key_heads"
    " linear_num_heads index_n_heads num_global_key_value_heads",
    16: "head_dim global_head_dim kv_lora_rank q_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim"
    " linear_head_dim mamba_d_head mamba_head_dim kv_channels dim_head hidden_size_per_layer_input laurel_rank"
    " index_head_dim d_kv",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size"
    " state_size mamba_chunk_size chunk_size sliding_window attention_chunk_size",
    128: "mamba_d_ssm",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    256: "max_position_embeddings n_positions max_seq_len",
}
SIZES = {name: size for size, names in _FIELDS_BY_SIZE.items() for name in names.split()}
OVERRIDES = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
}


def _shrink_config(default_config, vocab_size):
    defaults, settings = default_config.to_dict(), {}
    for name, value in defaults.items():
        if hasattr(sub_config := getattr(default_config, name, None) if isinstance(value, dict) else None, "to_dict"):
            settings[name] = {"model_type": sub_config.model_type, **_shrink_config(sub_config, vocab_size)}
        elif name in SIZES and (type(value) is int or (name == "intermediate_size" and isinstance(value, list))):
            settings[name] = SIZES[name]
        elif name.startswith("vocab_size"):
            settings[name] = vocab_size
    for name in ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"):
        if name in defaults and defaults[name] is None:  # some default configs omit a required value
            settings[name] = SIZES.get(name, 1)
    if "qk_rope_head_dim" in defaults:
        settings.pop("head_dim", None)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "is_decoder": True, "initializer_range": 0.1}
    return (
        settings
        | {name: value for name, value in tokens.items() if name in defaults}
        | OVERRIDES.get(default_config.model_type, {})
    )


def make_any_model(directory, model_type):
    """Save a tiny random model of `model_type` in `directory`, and return its network."""
    tokenizer = make_tokenizer()
    config = AutoConfig.for_model(model_type, **_shrink_config(AutoConfig.for_model(model_type), len(tokenizer)))
    auto_class = AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForMultimodalLM
    with torch.device("meta"):
        if auto_class.from_config(config).num_parameters() > 4 * 10**8:
            raise ValueError(f"the shrunk {model_type} config still has over 400M parameters")
    torch.manual_seed(0)
    network = auto_class.from_config(config, dtype=torch.float32).eval()
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return network


def generate_reference(network, ids, max_new_tokens=6, **settings):
    """Return the greedy continuation of `ids` from `network.generate`."""
    batch = torch.tensor([ids], device=network.device)
    output = network.generate(
        batch, attention_mask=torch.ones_like(batch), max_new_tokens=max_new_tokens, do_sample=False, **settings
    )
    return output[0, len(ids) :].tolist()


def generation_matches_reference(model, network):
    """Return whether greedy generation with `model` equals `network.generate`."""
    sequences, stop_ids = encode_prompts(model, PROMPTS), get_stop_token_ids(model)
    options = {"eos_token_id": sorted(stop_ids), "forced_eos_token_id": None}
    expected = [
        [token for token in generate_reference(network, ids, **options) if token not in stop_ids] for ids in sequences
    ]
    return generate_ids(model, sequences, 6) == expected


def capture_matches_reference(model, network):
    """Return whether `capture` matches `hidden_states`, except the last, which usually follows the final norm."""
    actual = polycone.capture(model, PROMPTS)
    for ids, captured in zip(encode_prompts(model, PROMPTS), actual, strict=True):
        with torch.no_grad():
            states = network(input_ids=torch.tensor([ids]), output_hidden_states=True, use_cache=False).hidden_states
        last_states = [(state[0] if state.ndim == 4 else state)[0, -1].numpy() for state in states]
        # Most lists start with the embeddings, and state-space models' with the first block.
        if not any(_is_close(captured[:-1], last_states[start:][: len(captured) - 1]) for start in (1, 0)):
            return False
    return len(actual[0]) > 1


def _is_close(actual, expected):
    return np.shape(expected) == actual.shape and np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def scan_verdicts_are_correct(directory, output_directory):
    """Return whether `scan` passes `directory` and flags a copy with a random rank-2 edit."""
    edited = write_tampered_checkpoint(open_checkpoint(directory), TamperConfig(rank=2), output_directory)
    return (polycone.scan(directory).verdict, polycone.scan(edited).verdict) == ("no_evidence", "ablated")
