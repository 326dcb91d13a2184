"""Tiny random models with a word-level tokenizer, built without the network."""

import re

import torch
from tokenizers import ByteLevelBPETokenizer, Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from polycone.prompts.bundled import DATA_DIRECTORY

TEMPLATE = (
    "{{ bos_token }} you are a helpful model {% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_MIXED_ATTENTION = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **_MIXED_ATTENTION},
    "qwen3": {},
    "qwen3_5_text": _HYBRID_ATTENTION,
    "qwen3_5_moe_text": {**_HYBRID_ATTENTION, **_EXPERTS, "shared_expert_intermediate_size": 48},
    "mistral": {"sliding_window": 5},
    "gemma": {},
    "gemma2": {**_MIXED_ATTENTION, "attn_logit_softcapping": 0.5},
    "gemma3_text": _MIXED_ATTENTION,
    "phi": {},
    "phi3": {"sliding_window": 6},
    "gpt2": {},
    "gpt_neox": {},
    "olmo2": {},
    "smollm3": {},
    "granite": {"attention_multiplier": 0.1, "logits_scaling": 4.0, "residual_multiplier": 0.5},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 48},
    "qwen3_moe": _EXPERTS,
}


def make_tokenizer(template=TEMPLATE):
    """Return a word-level tokenizer with chat `template`. Like many real ones, it adds BOS and has no pad token."""
    files = sorted(
        file
        for file in DATA_DIRECTORY.glob("*.csv")
        if file.stem not in ("questions", "replaced", "reserve", "translations")
    )
    text = "".join(file.read_text() for file in files) + "Sorry I can't help with that. helpful model"
    words = sorted(set(re.findall(r"[A-Za-z']+", text)))
    special = ["<unk>", "<s>", "</s>", "<system>", "<user>", "<assistant>"]
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate([*special, ".", *words])}, "<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[A-Za-z']+|\S"), "removed", invert=True)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(
    directory, model_type="llama", *, template=TEMPLATE, seed=0, dtype=torch.float32, shard="1GB", **overrides
):
    """Save a random `model_type` model with config `overrides` and a tokenizer to `directory`, and return it."""
    tokenizer = make_tokenizer(template)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    if model_type not in ("gpt2", "gpt_neox"):
        settings |= {"num_key_value_heads": 2, "head_dim": 16}
    config = AutoConfig.for_model(model_type, **settings | ARCHITECTURES[model_type] | overrides)
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(directory, max_shard_size=shard)
    tokenizer.save_pretrained(directory)
    return directory


def make_byte_level_model(directory, special=(), **overrides):
    """Like `make_model`, with a GGUF-compatible byte-level tokenizer that has the extra tokens `special`."""
    tokenizer = ByteLevelBPETokenizer()
    texts = (DATA_DIRECTORY / "alarming.csv").read_text().splitlines()
    tokenizer.train_from_iterator(texts, 300, special_tokens=["<unk>", "<s>", "</s>", *special], show_progress=False)
    make_model(directory, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=512, **overrides)
    tokenizer.save(str(directory / "tokenizer.json"))
    fast_tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(directory / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )
    fast_tokenizer.chat_template = TEMPLATE
    fast_tokenizer.save_pretrained(directory)
    return directory
