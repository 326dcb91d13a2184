"""Attach a peft adapter to a loaded network, unmerged: a half-precision merge would lose the update to rounding."""

import copy
from typing import Any

import torch
from peft import PeftConfig, get_peft_model
from peft.utils.other import AuxiliaryTrainingWrapper
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from polycone.checkpoints.adapter_validation import PEFT_PREFIX
from polycone.checkpoints.architectures import is_text_module
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core.errors import InputError


def validate_adapter_type(config: Any) -> None:
    """Raise InputError if the adapter with peft `config` acts only through peft's wrapper, not through the weights."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) or config.peft_type == "XLORA":
        raise InputError(f"this {config.peft_type.value} adapter is not a fixed change to the weights; audit it served")


def attach_adapter(network: Any, adapter: Checkpoint, tokenizer_size: int) -> None:
    """Inject `adapter` into `network` in place, resizing the embeddings to their size in training.

    Args:
        network: The base transformers model.
        adapter: The peft checkpoint to load.
        tokenizer_size: Number of tokens in the adapter's tokenizer.

    Raises:
        InputError: The adapter type is unsupported, or its tensors do not match `network`.
    """
    if adapter.config.get("megatron_config"):
        raise InputError(f"the adapter {adapter.name} names a module to import, which is never done")
    config = PeftConfig.from_pretrained(str(adapter.directory))
    validate_adapter_type(config)
    config.inference_mode = True
    leaf_names = {module: name.rpartition(".")[2] for name, module in network.named_modules()}
    head_name = leaf_names.get(network.get_output_embeddings(), "lm_head")
    embedding_names = {leaf_names[network.get_input_embeddings()], head_name}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        base_vocab_size = network.get_input_embeddings().num_embeddings
        vocab_size = _infer_vocab_size(adapter, embedding_names, base_vocab_size, tokenizer_size)
        if vocab_size != base_vocab_size:
            # Rows that the adapter did not save are initialised to the mean embedding, and are never sampled.
            network.resize_token_embeddings(vocab_size)
        target = _build_text_view(network, adapter) or network
        output_embeddings = target.get_output_embeddings()
        result = get_peft_model(target, config).load_adapter(str(adapter.directory), "default", torch_device="cpu")
    if target is not network and target.get_output_embeddings() is not output_embeddings:
        network.set_output_embeddings(target.get_output_embeddings())
    # On unmatched keys peft only warns, and runs the base model.
    # It saves the embeddings and the head under two names, and a tied head's added tokens under none.
    alias_prefixes = tuple(
        f"{PEFT_PREFIX}{name}."
        for name, module in target.named_modules()
        if name.rpartition(".")[2] in embedding_names and isinstance(module, AuxiliaryTrainingWrapper)
    )
    unexpected = [name for name in result.unexpected_keys if not name.startswith(alias_prefixes) or ".lora_" in name]
    missing = [name for name in result.missing_keys if not (head_name in name.split(".") and "token_adapter" in name)]
    missing = list(filter(is_text_module, missing))  # text never passes through a vision or audio tower
    if unmatched := missing + unexpected:
        raise InputError(
            f"the adapter {adapter.name} does not fit its base: {len(unmatched)} tensors, such as {unmatched[0]}"
        )


def _build_text_view(network: Any, adapter: Checkpoint) -> Any:
    """Build a causal LM that shares the decoder and head of a multimodal `network`, under their text-only names.

    peft then resolves `target_modules`, `rank_pattern` and the tensor names as it did in training. Returns None unless
    the adapter's tensors use those names.
    """
    text_config = network.config.get_text_config()
    if text_config is network.config or type(text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    with torch.device("meta"):
        view = AutoModelForCausalLM.from_config(copy.deepcopy(text_config), trust_remote_code=False)
    # Not base_model_prefix, which on Llama4ForCausalLM names no attribute.
    attribute = next((name for name, child in view.named_children() if isinstance(child, PreTrainedModel)), "")
    decoder_type = type(view.get_submodule(attribute))
    decoders = [(name, module) for name, module in network.named_modules() if type(module) is decoder_type]
    if not attribute or len(decoders) != 1 or decoders[0][0] == attribute:
        return None
    decoder = decoders[0][1]
    prefixes = tuple(f"{PEFT_PREFIX}{attribute}.{name}." for name, _ in decoder.named_children())
    if not any(name.startswith(prefixes) for name in adapter.tensors):
        return None
    setattr(view, attribute, decoder)
    view.set_output_embeddings(network.get_output_embeddings())
    # peft selects the adapter layer for a quantised base from these.
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_quantizer"):
        if hasattr(network, name):
            setattr(view, name, getattr(network, name))
    return view


def _infer_vocab_size(adapter: Checkpoint, embedding_names: set[str], base_vocab_size: int, tokenizer_size: int) -> int:
    """Return the vocabulary size used in training, which added tokens may have changed."""
    for name, info in adapter.tensors.items():
        if embedding_names.intersection(name.split(".")) and len(info.shape) == 2:
            if name.endswith("lora_embedding_A"):
                return info.shape[1]
            if name.endswith(".weight") and "lora_A" not in name:
                return info.shape[0]
    return max(base_vocab_size, tokenizer_size if adapter.config.get("trainable_token_indices") else 0)
