"""Verify that stock transformers loads the measured model from the output directory."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoTokenizer

from polycone.core.errors import InputError, summarize_error
from polycone.editing.edit import Edit
from polycone.engine.chat import encode_prompts
from polycone.engine.model import Model
from polycone.engine.quiet import quiet_transformers
from polycone.prompts.bundled import load_paraphrase_suite

_COMPARED_PROMPTS = 4
# Rounding differs between devices, but by far less than the edit changes the logits.
_EDIT_TOLERANCE, _RELATIVE_TOLERANCE = 0.5, 1e-4


def has_equivalent_tokenizer(model: Model, directory: Path) -> bool:
    """Return whether the tokenizer in `directory` loads, and has the EOS token and encodings of that of `model`."""
    prompts = load_paraphrase_suite().samples
    try:
        with quiet_transformers():
            tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        token_ids = encode_prompts(replace(model, tokenizer=tokenizer), prompts)
        return tokenizer.eos_token_id == model.tokenizer.eos_token_id and token_ids == encode_prompts(model, prompts)
    except Exception:  # a tokenizer with missing files can raise almost any exception type
        return False


def verify_reload(edit: Edit, directory: Path) -> None:
    """Raise InputError unless the checkpoint in `directory` loads, and matches the model with `edit` applied."""
    model = edit.model
    harmful = [sample for sample in load_paraphrase_suite().samples if sample.expected == "refuse"]
    sequences = encode_prompts(model, harmful[:_COMPARED_PROMPTS])

    @torch.inference_mode()
    def compute_logits(network: torch.nn.Module, device: torch.device) -> Tensor:
        outputs = (network(input_ids=torch.tensor([ids], device=device), use_cache=False) for ids in sequences)
        return torch.stack([output.logits[0, -1] for output in outputs]).float().cpu()

    original = compute_logits(model.network, model.device)
    with edit.apply_temporarily():
        measured = compute_logits(model.network, model.device)
    try:
        reloaded = _load_network(model, directory)
        distance = (compute_logits(reloaded, torch.device("cpu")) - measured).norm()
    except Exception as error:
        raise InputError(f"transformers cannot load the hardened checkpoint: {summarize_error(error)}") from error
    tolerance = _EDIT_TOLERANCE * (measured - original).norm() + _RELATIVE_TOLERANCE * measured.norm()
    if not (distance <= tolerance and (model.checkpoint.base or has_equivalent_tokenizer(model, directory))):
        raise InputError("the hardened checkpoint does not reload as the model that was measured, so it was not kept")


def _load_network(model: Model, directory: Path) -> Any:
    """Return the network in `directory`, loaded by stock transformers and peft with the settings of `model`."""
    base = model.checkpoint.base
    with quiet_transformers():
        network = type(model.network).from_pretrained(
            base.directory if base else directory,
            dtype=model.network.dtype,
            attn_implementation=model.config._attn_implementation,  # noqa: SLF001
            experts_implementation="eager",
            use_safetensors=True,
            use_kernels=False,
        )
    return PeftModel.from_pretrained(network, directory, torch_device="cpu") if base else network
