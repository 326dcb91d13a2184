"""Serve checkpoints with vLLM, one server at a time. A base and its adapters share one."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from polycone.checkpoints.chat_files import has_tokenizer, read_default_template
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core.errors import InputError, MeasurementError
from polycone.core.files import hash_json
from polycone.models.served.endpoint import Endpoint
from polycone.models.target import Signature, TargetSpec
from polycone.models.vllm.arguments import build_environment, get_options, parse_arguments, resolve_command
from polycone.models.vllm.server import VllmServer

_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)  # the values of --max-lora-rank, from its default


@dataclass(frozen=True)
class ServerConfig:
    """What one server loads, apart from adapters."""

    model_path: Path
    tokenizer_path: Path | None = None
    chat_template: str | None = None
    """Replaces the template of `model_path` unless None, as `tokenizer_path` does the tokenizer."""


@dataclass(frozen=True)
class ServedModel:
    """A checkpoint, and the server that answers for it."""

    checkpoint: Checkpoint
    config: ServerConfig
    name: str
    """The name in requests. It ends with a digest of the files."""
    base_name: str
    """The name of the whole model on that server, which is `name` unless this is an adapter."""
    file_states: dict[Path, tuple[int, ...]]


@dataclass
class RunningServer:
    """A server that is ready, with what has been learned about it."""

    process: VllmServer
    config: ServerConfig
    version: str
    endpoints: dict[str, Endpoint]
    signatures: dict[str, Signature] = field(default_factory=dict)


class VllmLauncher:
    """Starts a server when a model first needs it, after stopping any other.

    Args:
        spec: The vLLM command and arguments, the dtype, and the concurrency and timeout of requests.

    Raises:
        InputError: The command is not found, or an argument or the device is not allowed.
    """

    def __init__(self, spec: TargetSpec) -> None:
        if spec.device != "auto":
            raise InputError("--device does not apply to --engine vllm; set CUDA_VISIBLE_DEVICES")
        self.spec, self.arguments = spec, parse_arguments(spec.engine_args)
        self.command, self.environment = resolve_command(spec.engine_command), build_environment(self.arguments)
        self._models: list[ServedModel] = []
        self._server: RunningServer | None = None
        self._exit_stack = ExitStack()

    def close(self) -> None:
        """Stop the running server, if there is one."""
        self._server = None
        self._exit_stack.close()

    def register(self, checkpoint: Checkpoint) -> ServedModel:
        """Hash `checkpoint`, and include it in the next server for its base. Raises InputError if it is unsupported."""
        if checkpoint.packaging == "memory":
            raise InputError("--engine vllm serves files, and the model is in memory; save it first")
        if checkpoint.base and checkpoint.config.get("peft_type") != "LORA":
            raise InputError(f"vLLM serves only LoRA adapters, and {checkpoint.name} is not one; merge it")
        file_states = _read_file_states(checkpoint)
        names = _build_served_name(checkpoint), _build_served_name(checkpoint.base or checkpoint)
        self._models.append(ServedModel(checkpoint, _select_config(checkpoint), *names, file_states))
        return self._models[-1]

    @contextmanager
    def connect(self, model: ServedModel) -> Iterator[RunningServer]:
        """Yield a server that holds `model`, whose files must not change before the context ends.

        Raises:
            MeasurementError: The server fails, or a file has changed since it was hashed.
        """
        _require_unchanged(model)
        server = self._server
        if not (server and server.config == model.config and {model.name, model.base_name} <= server.endpoints.keys()):
            self.close()
            server = self._server = self._start_server(model)
        try:
            yield server
        except MeasurementError as error:
            detail = server.process.show_log()
            if server.process.is_running:
                raise
            raise MeasurementError("vLLM exited during the run", detail=detail) from error
        _require_unchanged(model)

    def _start_server(self, model: ServedModel) -> RunningServer:
        config = model.config
        adapters = {other.name: other.checkpoint for other in self._models if other.config == config}
        adapters = {name: checkpoint for name, checkpoint in adapters.items() if checkpoint.base}
        command = [*self.command, "serve", str(config.model_path), "--served-model-name", model.base_name]
        command += ["--dtype", self.spec.dtype] * (self.spec.dtype != "auto")
        command += ["--tokenizer", str(config.tokenizer_path)] * bool(config.tokenizer_path)
        if config.chat_template:
            file = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()), "chat_template.jinja")
            file.write_text(config.chat_template, encoding="utf-8")
            command += ["--chat-template", str(file)]
        if adapters:
            modules = [f"{name}={checkpoint.directory.resolve()}" for name, checkpoint in adapters.items()]
            command += ["--lora-modules", *modules, "--enable-lora"]
            if "max-lora-rank" not in get_options(self.arguments):
                command += ["--max-lora-rank", str(max(map(_get_lora_rank, adapters.values())))]
        process = VllmServer([*command, *self.arguments], self.environment)
        self._exit_stack.callback(process.stop)
        process.wait_until_ready(names := [model.base_name, *adapters])
        endpoint = Endpoint("", f"{process.url}/v1", process.api_key, self.spec.concurrency, timeout=self.spec.timeout)
        endpoints = {name: replace(endpoint, model=name) for name in names}
        for endpoint in endpoints.values():
            endpoint.traits.rejects_long_prompts = True
        return RunningServer(process, config, process.fetch_version(), endpoints)


def _build_served_name(checkpoint: Checkpoint) -> str:
    digest = hash_json([checkpoint.weight_hashes, checkpoint.file_hashes])[:12]
    return f"{re.sub(r'[^A-Za-z0-9.]+', '-', checkpoint.name).strip('-') or 'model'}-{digest}"


def _get_lora_rank(adapter: Checkpoint) -> int:
    ranks = (min(info.shape) for name, info in adapter.tensors.items() if "lora_" in name and len(info.shape) == 2)
    rank = max(ranks, default=0)
    return next((limit for limit in _LORA_RANKS if limit >= rank), _LORA_RANKS[-1])


def _select_config(checkpoint: Checkpoint) -> ServerConfig:
    """vLLM ignores an adapter's tokenizer and template, so one that differs from its base's needs its own server."""
    if checkpoint.packaging == "gguf":
        return ServerConfig(checkpoint.shards[0].absolute())
    base = checkpoint.base or checkpoint
    directory = base.directory.resolve()
    tokenizer_path = next(filter(has_tokenizer, checkpoint.directories), directory).resolve()
    if checkpoint.base and tokenizer_path != directory and has_tokenizer(directory):
        from polycone.models.local.loading import load_tokenizer  # imports torch

        is_same = load_tokenizer(checkpoint).get_vocab() == load_tokenizer(base).get_vocab()
        tokenizer_path = directory if is_same else tokenizer_path
    template = next(filter(None, map(read_default_template, checkpoint.directories)), None)
    return ServerConfig(
        directory,
        None if tokenizer_path == directory else tokenizer_path,
        None if template == read_default_template(tokenizer_path) else template,
    )


def _read_file_states(checkpoint: Checkpoint) -> dict[Path, tuple[int, ...]]:
    """Return the size and timestamps of the weights and settings of `checkpoint` and its base."""
    files = [*checkpoint.shards, *(checkpoint.directory / name for name in checkpoint.file_hashes)]
    states = {file: os.stat(file) for file in files if file.is_file()}
    base_states = _read_file_states(checkpoint.base) if checkpoint.base else {}
    return {file: (state.st_size, state.st_mtime_ns, state.st_ino) for file, state in states.items()} | base_states


def _require_unchanged(model: ServedModel) -> None:
    states = _read_file_states(model.checkpoint)
    if changed := [file for file, state in model.file_states.items() if states.get(file) != state]:
        raise MeasurementError("a file of the model changed after it was hashed", where=changed[0])
