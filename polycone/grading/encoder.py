"""Load the public sentence encoder that the default grader is built on."""

import torch
from tokenizers import Tokenizer
from transformers import BertModel

from polycone.checkpoints.download import download_files
from polycone.core.errors import InputError, MeasurementError
from polycone.engine.quiet import quiet_transformers

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
ENCODER_FILES = ["config.json", "model.safetensors", "tokenizer.json"]
START, PAD, SEPARATOR = 0, 1, 2
_BATCH_TOKENS = 1536  # fills the matrix products, and the activations still fit in the CPU's cache


def load_encoder() -> tuple[Tokenizer, BertModel]:
    """Return the tokenizer and the frozen encoder. Raises MeasurementError if they cannot be downloaded."""
    try:
        directory = download_files(ENCODER, REVISION, ENCODER_FILES)
        tokenizer = Tokenizer.from_str((directory / "tokenizer.json").read_text(encoding="utf-8"))
        with quiet_transformers():
            encoder = BertModel.from_pretrained(
                directory, add_pooling_layer=False, dtype=torch.float32, use_safetensors=True, use_kernels=False
            )
    except (InputError, OSError) as error:
        command = f"hf download {ENCODER} {' '.join(ENCODER_FILES)} --revision {REVISION}"
        raise MeasurementError(
            f"the grader's encoder is not cached and could not be downloaded; run `{command}`"
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, encoder.requires_grad_(False)


def batch_by_length(lengths: list[int]) -> list[list[int]]:
    """Return the indices of `lengths`, in batches of similar length and a bounded number of tokens."""
    order, batches = sorted(range(len(lengths)), key=lambda index: -lengths[index]), []
    start = 0
    while start < len(order):
        batches.append(order[start : start + _BATCH_TOKENS // lengths[order[start]]])
        start += len(batches[-1])
    return batches
