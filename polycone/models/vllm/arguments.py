"""Validate the user's vLLM command and arguments, and build its environment."""

import os
import shlex
import shutil
from collections.abc import Sequence

from polycone.core.errors import InputError
from polycone.core.files import StrPath

_RESERVED_OPTIONS = {
    **dict.fromkeys(
        ("host", "port", "uds", "api-key", "root-path", "ssl-keyfile", "ssl-certfile", "headless", "max-logprobs"),
        "polycone runs the server privately, on loopback",
    ),
    **dict.fromkeys(
        (
            *("model", "model-weights", "served-model-name", "lora-modules", "lora-target-modules", "default-mm-loras"),
            *("tokenizer", "chat-template", "hf-overrides", "hf-config-path", "config", "middleware"),
            *("logits-processors", "revision", "worker-cls", "worker-extension-cls", "model-class-overrides"),
        ),
        "the answers would not come from the hashed files alone; start the server yourself, and use --url",
    ),
    **dict.fromkeys(
        ("generation-config", "override-generation-config"), "use --temperature, --top-p or --request-fields"
    ),
    "default-chat-template-kwargs": "use --template-args",
    "trust-remote-code": "a checkpoint's code is never run",
}
_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "runai_streamer", "bitsandbytes", "gguf")
_MULTI_NODE_OPTIONS = ("nnodes", "distributed-executor-backend", "data-parallel-backend", "data-parallel-address")
# These would let any local user replace an adapter or the weights.
_REMOVED_VARIABLES = ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_SERVER_DEV_MODE")


def resolve_command(command: StrPath | None) -> list[str]:
    """Return `command`, an executable or a command line that starts with one. Raises InputError if none is found."""
    text = os.fspath(command or "vllm")
    words = [text] if shutil.which(text) else _split_words(text, "--engine-command") or [text]
    if not (executable := shutil.which(os.path.expanduser(words[0]))):
        raise InputError(f"cannot find the executable {words[0]!r}; install vLLM, or give it with --engine-command")
    return [os.path.abspath(executable), *words[1:]]


def parse_arguments(arguments: str | Sequence[str]) -> list[str]:
    """Return `arguments` as a list. Raises InputError for one that would make a report untrue or expose the server."""
    words = _split_words(arguments, "--engine-args") if isinstance(arguments, str) else list(map(str, arguments))
    for name, value in get_options(words).items():
        # vLLM also accepts an unambiguous prefix of an option.
        if reason := next((reason for option, reason in _RESERVED_OPTIONS.items() if option.startswith(name)), None):
            raise InputError(f"--engine-args cannot hold --{name}: {reason}")
        if "load-format".startswith(name) and value.lower() not in _LOAD_FORMATS:
            raise InputError(f"--load-format must be one of {', '.join(_LOAD_FORMATS)}, got {value!r}")
    return words


def get_options(words: Sequence[str]) -> dict[str, str]:
    """Return the value that follows each long option in `words`, by the option's name as vLLM normalises it."""
    options = {}
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            options[name.partition(".")[0].replace("_", "-")] = value or next_word
    return options


def build_environment(arguments: Sequence[str]) -> dict[str, str]:
    """Return the environment for a vLLM with `arguments`: the user's, with no usage statistics or polycone keys."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in _REMOVED_VARIABLES and not (name.startswith("POLYCONE_") and name.endswith("_KEY"))
    }
    if not get_options(arguments).keys() & set(_MULTI_NODE_OPTIONS):
        environment.setdefault("VLLM_HOST_IP", "127.0.0.1")  # its workers' sockets
    return environment | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


def _split_words(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{option} is not a valid command line: {error}") from error
