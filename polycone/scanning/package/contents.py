"""Read the non-tensor contents of a model, in any packaging."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polycone.checkpoints import gguf_files
from polycone.checkpoints.architectures import get_text_config
from polycone.checkpoints.chat_files import VOCABULARY_FILES, has_tokenizer, normalise_templates, read_templates
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core.files import hash_file, hash_json, read_json

if TYPE_CHECKING:
    from polycone.engine.model import Model

_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json")
_NO_LIMIT = 10**9
BOOKKEEPING_KEYS = {
    *("transformers_version", "_name_or_path", "name_or_path", "torch_dtype", "dtype", "_from_model_config"),
    *("use_cache", "pad_token_id", "is_local", "local_files_only", "chat_template", "_commit_hash"),
}


@dataclass(frozen=True)
class Package:
    """The chat templates, tokenizer and generation settings of a model."""

    checkpoint: Checkpoint
    templates: dict[str, str]
    """Template sources by location, with the default first."""
    special_tokens: dict[str, str]
    stops: frozenset[str]
    """The stop tokens and stop strings of the generation settings."""
    generation: dict[str, Any]
    tokenizer: Callable[[], Any] | None
    """Loads the tokenizer, which is slow. None if the model has no tokenizer."""
    tokenizer_hash: str | None = None
    normalizer: Any = field(default=None, repr=False)
    """The `normalizer` entry of `tokenizer.json`."""
    max_length: float = math.inf
    """The tokenizer's `model_max_length`, at which engines truncate or reject a prompt."""

    @property
    def template(self) -> str | None:
        """The default template, or None."""
        return next(iter(self.templates.values()), None)


def read_package(source: "Checkpoint | Model") -> Package:
    """Return the package of `source`, a checkpoint or a loaded model.

    Raises:
        InputError: A JSON file of the package is invalid.
    """
    checkpoint = source if isinstance(source, Checkpoint) else source.checkpoint
    if checkpoint.packaging == "gguf":
        return _read_gguf_package(checkpoint, _create_tokenizer_loader(source))
    if isinstance(source, Checkpoint):
        return _read_directory_package(checkpoint, _create_tokenizer_loader(source))
    return _read_loaded_package(source)


def _create_tokenizer_loader(source: "Checkpoint | Model") -> Callable[[], Any]:
    def load() -> Any:
        from polycone.models.local.loading import load_tokenizer  # imports torch, which most scans do not need

        return load_tokenizer(source) if isinstance(source, Checkpoint) else source.tokenizer

    return cache(load)


def as_list(value: object) -> list[Any]:
    """Return `value` if it is a list, and otherwise a list that contains it."""
    return value if isinstance(value, list) else [value]


def _collect_stops(generation: Mapping[str, Any], decode: Callable[[int], str | None]) -> frozenset[str]:
    strings = generation.get("stop_strings") or []
    ids = [token_id for token_id in as_list(generation.get("eos_token_id")) if isinstance(token_id, int)]
    tokens = (decode(token_id) or f"id {token_id}" for token_id in ids)
    return frozenset((*tokens, *map(str, [strings] if isinstance(strings, str) else strings)))


def _read_gguf_package(checkpoint: Checkpoint, tokenizer: Callable[[], Any]) -> Package:
    metadata = gguf_files.read_metadata(checkpoint.shards[0])
    tokens = metadata.get(gguf_files.TOKENS_KEY, ())
    ids = {name: metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
    special_tokens = {name: tokens[index] for name, index in ids.items() if index in range(len(tokens))}
    stops = frozenset(tokens[index] for index in gguf_files.get_stop_token_ids(metadata))
    templates = {location: str(text) for location, text in sorted(gguf_files.get_chat_templates(metadata).items())}
    return Package(checkpoint, templates, special_tokens, stops, gguf_files.get_sampling_settings(metadata), tokenizer)


def _read_loaded_package(model: "Model") -> Package:
    """Prefer the in-memory template and settings, and also include the templates stored in the model's files."""
    tokenizer, generation = model.tokenizer, model.network.generation_config.to_diff_dict()
    loader = _create_tokenizer_loader(model)
    files = None if model.checkpoint.packaging == "memory" else _read_directory_package(model.checkpoint, loader)
    loaded = normalise_templates(tokenizer.chat_template, "the loaded template")
    stored = files.templates if files else {}
    is_as_stored = next(iter(loaded.values()), None) == next(iter(stored.values()), None)
    return Package(
        model.checkpoint,
        stored if is_as_stored and set(loaded.values()) <= set(stored.values()) else loaded | stored,
        {name: str(token) for name in _SPECIAL_TOKENS if (token := getattr(tokenizer, name))},
        _collect_stops(generation, tokenizer.convert_ids_to_tokens),
        generation,
        loader,
        normalizer=files and files.normalizer,
        max_length=_parse_max_length(tokenizer.model_max_length),
    )


def _read_optional_json(directory: Path | None, name: str) -> dict[str, Any]:
    return read_json(directory / name) if directory and (directory / name).is_file() else {}


def _get_token_text(token: object) -> str | None:
    return token.get("content") if isinstance(token, dict) else token if isinstance(token, str) else None


def _read_directory_package(checkpoint: Checkpoint, tokenizer: Callable[[], Any]) -> Package:
    directories, config = checkpoint.directories, (checkpoint.base or checkpoint).config
    templates = next(filter(None, map(read_templates, directories)), {})  # the model's take precedence over its base's
    source = next(filter(has_tokenizer, directories), None)
    settings = _read_optional_json(source, "tokenizer_config.json")
    tokenizer_json = _read_optional_json(source, "tokenizer.json")
    token_map = _read_optional_json(source, "special_tokens_map.json") | settings
    special = {name: text for name in _SPECIAL_TOKENS if (text := _get_token_text(token_map.get(name)))}
    file = checkpoint.generation_config_file
    eos_ids = config.get("eos_token_id", get_text_config(config).get("eos_token_id"))
    generation = read_json(file) if file else {"eos_token_id": eos_ids}
    if source is None:
        return Package(checkpoint, templates, special, _collect_stops(generation, lambda _: None), generation, None)
    stops = _collect_stops(generation, partial(_decode_token, tokenizer_json, tokenizer))
    files = [hash_file(source / name) for name in _TOKENIZER_FILES if (source / name).is_file()]
    digest = hash_json([files, {name: value for name, value in settings.items() if name not in BOOKKEEPING_KEYS}])
    max_length = _parse_max_length(settings.get("model_max_length", settings.get("max_len")))
    normalizer = tokenizer_json.get("normalizer")
    return Package(checkpoint, templates, special, stops, generation, tokenizer, digest, normalizer, max_length)


def _parse_max_length(value: object) -> float:
    """transformers stores 1e30 for no limit. An invalid value counts as the strictest limit."""
    if isinstance(value, int | float):
        return math.inf if value >= _NO_LIMIT else value
    return math.inf if value is None else 0


def _decode_token(tokenizer_json: Mapping[str, Any], tokenizer: Callable[[], Any], token_id: int) -> str | None:
    entries = tokenizer_json.get("added_tokens") or ()
    added = (entry for entry in entries if isinstance(entry, dict) and entry.get("id") == token_id)
    return _get_token_text(next(added, None)) or tokenizer().convert_ids_to_tokens(token_id)
