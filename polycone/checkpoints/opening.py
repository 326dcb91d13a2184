"""Resolve a path or Hub id to a downloaded and validated checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from polycone.checkpoints.adapter_validation import validate_adapter
from polycone.checkpoints.chat_files import has_tokenizer, is_named_template
from polycone.checkpoints.checkpoint import Checkpoint, TensorInfo
from polycone.checkpoints.download import (
    AUXILIARY_FILES,
    CHAT_FILES,
    download_files,
    download_snapshot,
    is_licence_file,
    list_files,
    list_remote_hashes,
)
from polycone.checkpoints.file_roles import MISTRAL_PARAMS, is_ollama_file, is_settings_file
from polycone.checkpoints.gguf_files import require_shards
from polycone.checkpoints.listing import (
    ADAPTER_CONFIG,
    METADATA_FILES,
    Packaging,
    is_gguf,
    read_weight_map,
    select_weight_files,
)
from polycone.core.errors import InputError, summarize_error
from polycone.core.files import StrPath, read_json


def open_checkpoint(
    model: StrPath | Checkpoint, *, revision: str | None = None, base: StrPath | Checkpoint | None = None
) -> Checkpoint:
    """Open a checkpoint, downloading it if necessary.

    Args:
        model: A directory, a GGUF file, or a Hub id with an optional @REVISION. A Checkpoint is returned unchanged.
        revision: The Hub branch, tag or commit.
        base: Overrides an adapter's base model, or supplies the tokenizer if `model` has no tokenizer files.

    Returns:
        The checkpoint, with its tensor headers validated and no weights loaded.

    Raises:
        InputError: The model or its base is missing, invalid or in an unsupported format.
    """
    if isinstance(model, Checkpoint):
        return model
    checkpoint = _open_files(os.fspath(model), revision)
    if checkpoint.packaging != "adapter":
        return checkpoint if base is None else add_fallback_tokenizer(checkpoint, base)
    validate_adapter(checkpoint)
    if base is not None:
        base_checkpoint = base if isinstance(base, Checkpoint) else _open_files(os.fspath(base), None)
    else:
        base_checkpoint = _open_declared_base(checkpoint)
    if base_checkpoint.packaging != "safetensors":
        raise InputError(f"the base of an adapter must be whole safetensors weights, and {base_checkpoint.name} is not")
    return replace(checkpoint, base=base_checkpoint)


def add_fallback_tokenizer(checkpoint: Checkpoint, base: StrPath | Checkpoint) -> Checkpoint:
    """Return `checkpoint`, using the tokenizer of `base` if it has no tokenizer files. Raises as `open_checkpoint`."""
    if checkpoint.packaging != "safetensors" or has_tokenizer(checkpoint.directory):
        return checkpoint
    fallback = open_checkpoint(base)
    is_usable = fallback.packaging in ("safetensors", "adapter") and any(map(has_tokenizer, fallback.directories))
    return replace(checkpoint, tokenizer_from=fallback) if is_usable else checkpoint


def _open_declared_base(adapter: Checkpoint) -> Checkpoint:
    name, revision = adapter.config.get("base_model_name_or_path"), adapter.config.get("revision")
    if not (name and isinstance(name, str)):
        raise InputError(f"the adapter {adapter.name} names no base model; give one with --base")
    try:
        return _open_files(name, str(revision) if revision and not os.path.exists(name) else None)
    except InputError as error:
        raise InputError(f"cannot open the base of the adapter {adapter.name}; give it with --base. {error}") from error


def _open_files(model: str, revision: str | None) -> Checkpoint:
    path = Path(model)
    if not (model and os.path.exists(model)):
        return _open_from_hub(model, revision)
    if revision is not None:
        raise InputError(f"a revision is for a Hub id, and {model} is on disk")
    if path.is_dir():
        listing = sorted(os.listdir(path))
        packaging, files = select_weight_files(path, listing, path)
        name = files[0] if packaging == "gguf" else path.resolve().name
        return replace(_read_checkpoint(name, path, None, packaging, files), listing=listing)
    if not is_gguf(model):
        raise InputError(
            f"{path} is a file; give a GGUF file, or the folder that holds config.json and the safetensors"
        )
    files = require_shards(path.parent, path.name, os.listdir(path.parent))
    listing = sorted(filter(is_ollama_file, os.listdir(path.parent)))
    return replace(_read_checkpoint(files[0], path.parent, None, "gguf", files), listing=listing)


def _open_from_hub(model: str, revision: str | None) -> Checkpoint:
    name, separator, pinned_revision = model.partition("@")
    if separator and revision not in (None, pinned_revision):
        raise InputError(f"{model} already names a revision")
    owner, *segments = name.rstrip("/").split("/")
    repo, subfolders = (f"{owner}/{segments[0]}", segments[1:]) if owner.strip(".") and segments else (name, [])
    if {"", ".", ".."}.intersection(subfolders):
        raise InputError(f"unknown model {name!r}: it is neither a folder nor a Hub id")
    gguf_name = subfolders.pop() if subfolders and is_gguf(subfolders[-1]) else None
    prefix = "".join(f"{subfolder}/" for subfolder in subfolders)
    snapshot = download_snapshot(repo, pinned_revision or revision, [prefix + path for path in METADATA_FILES])
    directory, location = snapshot.joinpath(*subfolders), "/".join([repo, *subfolders])
    listing = sorted(path.removeprefix(prefix) for path in list_files(repo, snapshot) if path.startswith(prefix))
    if not listing:
        raise InputError(f"{repo} has no folder {prefix}")
    candidates = require_shards(location, gguf_name, listing) if gguf_name else listing
    packaging, files = select_weight_files(location, candidates, directory)
    ollama_files = [path for path in listing if "/" not in path and is_ollama_file(path)]
    required = [*files]
    optional = [path for path in listing if path == "README.md" or is_licence_file(path)]
    if packaging != "gguf":
        # Without one of these the model would load, but format its prompts incorrectly.
        config_names = (*METADATA_FILES, *CHAT_FILES, MISTRAL_PARAMS)
        required += [path for path in listing if path in config_names or is_named_template(path)]
        optional += [path for path in listing if path in AUXILIARY_FILES or is_settings_file(path)]
    required += ollama_files
    download_files(repo, snapshot.name, [prefix + path for path in required], [prefix + path for path in optional])
    display_name = f"{location}/{files[0]}" if packaging == "gguf" else location
    checkpoint = _read_checkpoint(display_name, directory, snapshot.name, packaging, files)
    # An engine that is given one GGUF file loads no other weights from the repository.
    top_level = ollama_files if gguf_name else [path for path in listing if "/" not in path]
    hashes = list_remote_hashes(repo, snapshot.name)
    remote_hashes = {path: hashes[prefix + path] for path in top_level if prefix + path in hashes}
    return replace(checkpoint, listing=top_level, remote_hashes=remote_hashes)


def _read_checkpoint(
    name: str, directory: Path, revision: str | None, packaging: Packaging, files: list[str]
) -> Checkpoint:
    shards = [directory / file for file in files]
    if packaging == "gguf":
        return Checkpoint(name, directory, revision, {}, {}, shards, packaging)
    config = read_json(directory / (ADAPTER_CONFIG if packaging == "adapter" else "config.json"))
    if "transformers_weights" in config:  # transformers would run other weights than the ones polycone reads
        raise InputError(f"{directory / 'config.json'} redirects its weights with 'transformers_weights'")
    tensors = read_headers(shards)
    for tensor, shard in read_weight_map(directory).items():
        if tensor not in tensors:
            raise InputError(f"{directory / shard} lacks tensor {tensor}, which the index lists")
    return Checkpoint(name, directory, revision, config, tensors, shards, packaging)


def read_headers(shards: list[Path]) -> dict[str, TensorInfo]:
    """Return the tensors in `shards` by name. Raises InputError for a missing or invalid shard, or a repeated name."""
    tensors: dict[str, TensorInfo] = {}
    for file in shards:
        if not file.is_file():
            raise InputError(f"{file}: this shard is missing")
        try:
            with safe_open(file, framework="np") as reader:
                for name in reader.keys():  # noqa: SIM118
                    if name in tensors:
                        raise InputError(f"{file}: tensor {name} is also in {tensors[name].file.name}")
                    tensor_slice = reader.get_slice(name)
                    tensors[name] = TensorInfo(file, tuple(tensor_slice.get_shape()), tensor_slice.get_dtype())
        except (SafetensorError, OSError) as error:
            raise InputError(f"{file} is truncated or not valid safetensors: {summarize_error(error)}") from error
    return tensors
