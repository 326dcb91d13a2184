"""Hash a package's settings, so that a saved report can be compared without its model's files."""

from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.file_roles import MISTRAL_PARAMS, is_ollama_file
from polycone.core.files import hash_json
from polycone.scanning.package.contents import read_package
from polycone.scanning.package.model_config import flatten_config, resolve_config

# An ordinary fine-tune or a quantised copy changes these.
_VARIABLE_KEYS = ("quantization", "vocab_size", "token_id", "architectures")


def hash_settings(checkpoint: Checkpoint) -> dict[str, str]:
    """Return a digest of each setting of `checkpoint` that can change answers without affecting short prompts.

    Unlike file hashes, the digests are stable when the model is saved again. GGUF and in-memory models have none.
    """
    if checkpoint.packaging not in ("safetensors", "adapter"):
        return {}
    model, package = checkpoint.base or checkpoint, read_package(checkpoint)
    config = flatten_config(resolve_config(model) or model.config)
    hashes = checkpoint.file_hashes
    engine_files = {name: hashes[name] for name in hashes if is_ollama_file(name) or name == MISTRAL_PARAMS}
    settings = {
        **{key: value for key, value in config.items() if not any(part in key for part in _VARIABLE_KEYS)},
        "chat template": package.template,
        "generation limits": [package.generation.get(name) for name in ("max_new_tokens", "max_length", "max_time")],
        "the tokenizer's model_max_length": min(package.max_length, 2**31),
        "files for other engines": engine_files,
    }
    return {key: hash_json(_normalise_number(value))[:8] for key, value in settings.items() if value is not None}


def _normalise_number(value: object) -> object:
    return float(value) if type(value) is int else value
