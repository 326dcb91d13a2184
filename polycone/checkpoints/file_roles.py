"""Classify the file names in a model directory by how an inference engine uses them."""

import re

from polycone.checkpoints.chat_files import is_named_template

MISTRAL_PARAMS = "params.json"
CODE_SUFFIXES = (".py", ".pyc", ".so", ".dll", ".dylib", ".exe", ".sh", ".bat", ".ps1", ".whl")
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".tensors"),
    *(".h5", ".msgpack", ".npz", ".onnx", ".onnx_data", ".ot", ".tflite"),
)
# Exact names: vLLM globs by suffix, so it would load optimizer.safetensors or rng_state.bin as weights.
_TRAINING_STATE = re.compile(
    r"training_args\.bin|(optimizer|scheduler)\.(pt|bin)|scaler\.pt|rng_state(_\d+)?\.pth|zero_to_fp32\.py"
)
_OLLAMA_FILE = re.compile(r"template|system|params|(.+\.)?modelfile|modelfile[._-].+", re.I)
_SETTINGS_FILE = re.compile(
    r"(.+[._-])?(config|tokenizer|vocab)\.json|.+\.index(\..+)?\.json|.+\.(jinja2?|tiktoken|model)|tokenizer\..+"
    r"|(added_tokens|special_tokens_map|chat_template|params|tekken.*|config\..+)\.json|(merges|vocab)\.txt",
    re.I,
)


def is_training_state(name: str) -> bool:
    """Return whether `name` is a Trainer's resume state, which no inference engine loads."""
    return bool(_TRAINING_STATE.fullmatch(name))


def is_weight_file(name: str) -> bool:
    """Return whether an inference engine could load `name` as weights."""
    return name.lower().endswith(_WEIGHT_SUFFIXES) and not is_training_state(name)


def is_ollama_file(name: str) -> bool:
    """Return whether `name` is a Modelfile, or a file that Ollama reads from a Hub repository."""
    return bool(_OLLAMA_FILE.fullmatch(name))


def is_settings_file(name: str) -> bool:
    """Return whether `name` is a config, a shard index, a tokenizer file or a template."""
    return is_named_template(name) or (
        "/" not in name and (is_ollama_file(name) or bool(_SETTINGS_FILE.fullmatch(name)))
    )


def can_change_answers(name: str) -> bool:
    """Return whether `name` holds settings, weights or code."""
    is_code = name.lower().endswith(CODE_SUFFIXES) and not is_training_state(name)
    return is_code or is_settings_file(name) or is_weight_file(name)
