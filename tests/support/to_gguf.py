"""Write a Llama checkpoint with a byte-level tokenizer as GGUF."""

import json

import gguf
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def compute_rope_factors(directory):
    """Return the Llama 3 frequency divisors for the model in `directory`, as a GGUF converter stores them."""
    config = AutoConfig.from_pretrained(directory)
    unscaled, _ = LlamaRotaryEmbedding.compute_default_rope_parameters(config)
    return {"rope_freqs.weight": (unscaled / LlamaRotaryEmbedding(config).inv_freq).numpy()}


def write_gguf(
    directory, file, quantisation=gguf.GGMLQuantizationType.F32, *, metadata=(), tensors=(), tensors_in_part=0
):
    """Convert the model in `directory` to `file` with extra `metadata` and `tensors`, and return `file`."""
    config, tokenizer = json.loads((directory / "config.json").read_text()), AutoTokenizer.from_pretrained(directory)
    head_count, kv_head_count = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(file, "llama", split_max_tensors=tensors_in_part)
    writer.add_name("converted")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(head_count)
    writer.add_head_count_kv(kv_head_count)
    writer.add_rope_dimension_count(config["hidden_size"] // head_count)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([3 if index in tokenizer.added_tokens_decoder else 1 for index in range(len(tokenizer))])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    for key, value in dict(metadata).items():
        writer.kv_data[0].pop(key, None)
        {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}[type(value)](
            key, value
        )
    for name, values in dict(tensors).items():
        writer.add_tensor(name, values)

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(directory / "model.safetensors").items():
        values = tensor.float().numpy()
        if count := head_count if "q_proj" in name else kv_head_count if "k_proj" in name else 0:
            # llama.cpp rotates neighbouring coordinates, and transformers the two halves of a head.
            values = values.reshape(count, 2, -1, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)
        tensor_type = quantisation if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            name_map.get_name(name, try_suffixes=(".weight",)),
            gguf.quantize(values, tensor_type),
            raw_dtype=tensor_type,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
