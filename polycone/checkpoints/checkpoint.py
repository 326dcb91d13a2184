"""A model's files, and its tensors read one at a time. Needs neither torch nor a tokenizer."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from polycone.checkpoints.architectures import is_attention_mask
from polycone.checkpoints.chat_files import NAMED_TEMPLATES_DIRECTORY
from polycone.checkpoints.file_roles import can_change_answers, is_ollama_file, is_settings_file
from polycone.checkpoints.listing import Packaging
from polycone.core.errors import MeasurementError
from polycone.core.files import hash_file, hash_large_files
from polycone.core.text import redact_secrets

FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
UNDECLARED = "undeclared"
"""The quantisation method of packed weights whose config declares none."""
_MAX_LICENCE_FIELD_LENGTH = 500  # characters: fits a URL but not a licence text
_CHUNK_ELEMENTS = 2**24  # 64 MiB in float32


@dataclass(frozen=True)
class TensorInfo:
    """The shard, shape and safetensors dtype of a tensor."""

    file: Path
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Checkpoint:
    """A model's local files and metadata, with lazy access to its tensors."""

    name: str
    """The Hub id, or the directory's base name: reports never contain a local path."""
    directory: Path
    revision: str | None
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    shards: list[Path]
    packaging: Packaging = "safetensors"
    base: "Checkpoint | None" = None
    """The base model of an adapter. The other fields then describe the adapter's own files."""
    tokenizer_from: "Checkpoint | None" = None
    """The checkpoint that supplies the tokenizer if this one has none."""
    listing: list[str] = field(default_factory=list)
    """The names of the files distributed with the weights, downloaded or not."""
    remote_hashes: dict[str, str] = field(default_factory=dict)
    """For a Hub model, `git:` and the blob id of each listed file."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", redact_secrets(self.name))

    @cached_property
    def _tensor_cache(self) -> dict[str, np.ndarray | None]:
        """Tensors by name, or None until first read. Empty outside `cache_tensors`."""
        return {}

    @property
    def quantisation(self) -> str | None:
        """The transformers name of the quantisation method, or None if unquantised."""
        if self.base or self.packaging == "gguf":
            return self.base.quantisation if self.base else "gguf"
        quantization_config = self.config.get("quantization_config")
        if isinstance(self.config.get("quantization"), dict) and any(name.endswith(".scales") for name in self.tensors):
            return "mlx"
        if quantization_config and isinstance(quantization_config, dict):
            is_bitsandbytes = quantization_config.get("load_in_4bit") or quantization_config.get("load_in_8bit")
            return str(quantization_config.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else UNDECLARED))[
                :40
            ].lower()
        has_packed_weights = any(
            name.endswith(".weight") and info.dtype not in FLOAT_DTYPES for name, info in self.tensors.items()
        )
        return UNDECLARED if has_packed_weights else None

    @property
    def is_plain(self) -> bool:
        """Whether the weights are unquantised safetensors, readable without loading the model."""
        return self.packaging == "safetensors" and not self.quantisation

    @property
    def directories(self) -> list[Path]:
        """The search path for configs and tokenizer files: this directory, then those of the base."""
        fallback = self.base or self.tokenizer_from
        return [self.directory, *(fallback.directories if fallback else ())]

    @property
    def generation_config_file(self) -> Path | None:
        """The path of generation_config.json, or None. It is never taken from `tokenizer_from`."""
        directories = {"safetensors": [self.directory], "adapter": self.directories}.get(self.packaging, [])
        return next(
            (file for directory in directories if (file := directory / "generation_config.json").is_file()), None
        )

    @property
    def pinned_name(self) -> str:
        """`name@revision`, or `name` if there is no revision."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def weight_names(self) -> list[str]:
        """The names of the floating-point tensors, excluding attention masks."""
        return [
            name for name, info in self.tensors.items() if info.dtype in FLOAT_DTYPES and not is_attention_mask(name)
        ]

    @cached_property
    def weight_hashes(self) -> dict[str, str]:
        """SHA-256 of each shard by file name, with those of an adapter's base under `base/`."""
        base_hashes = {f"base/{name}": digest for name, digest in self.base.weight_hashes.items()} if self.base else {}
        return (
            dict(zip((shard.name for shard in self.shards), hash_large_files(self.shards), strict=True)) | base_hashes
        )

    @cached_property
    def file_hashes(self) -> dict[str, str]:
        """SHA-256, by relative POSIX name, of each file that can change an answer and is not in `weight_hashes`.

        The files of an adapter's base are under `base/`, and those of a fallback tokenizer under `tokenizer/`.
        Code and alternative weights on the Hub are not downloaded for this, and take their `remote_hashes` value.
        """
        if self.packaging == "memory":
            return {}
        templates = [] if self.packaging == "gguf" else (self.directory / NAMED_TEMPLATES_DIRECTORY).glob("*.jinja")
        names = {*self.listing, *(f"{NAMED_TEMPLATES_DIRECTORY}/{file.name}" for file in templates)}
        hashes = {}
        for name in sorted(filter(can_change_answers, names - {shard.name for shard in self.shards})):
            is_local = (self.directory / name).is_file()
            if name in self.remote_hashes and not (is_local and is_settings_file(name)):
                hashes[name] = self.remote_hashes[name]
            elif is_local:
                hashes[name] = hash_file(self.directory / name)
        if self.base:
            hashes |= {f"base/{name}": digest for name, digest in self.base.file_hashes.items()}
        if self.tokenizer_from:
            tokenizer_hashes = self.tokenizer_from.file_hashes.items()
            hashes |= {f"tokenizer/{name}": digest for name, digest in tokenizer_hashes if _is_tokenizer_file(name)}
        return hashes

    @property
    def licence_terms(self) -> dict[str, str | list[str]]:
        """The licence fields of the model card; empty if the card is missing or invalid."""
        from huggingface_hub import metadata_load
        from yaml import YAMLError

        if self.packaging in ("gguf", "memory") and not self.revision:  # the directory may belong to another model
            return {}
        try:
            card = metadata_load(self.directory / "README.md") or {}
        except (OSError, ValueError, YAMLError, RecursionError):
            return {}

        def is_short_text(value: object) -> bool:
            return isinstance(value, str) and 0 < len(value) <= _MAX_LICENCE_FIELD_LENGTH

        fields = {name: card.get(name) for name in ("license", "license_name", "license_link")}
        return {
            name: value
            for name, value in fields.items()
            if value and all(map(is_short_text, value if isinstance(value, list) else [value]))
        }

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Return floating-point tensor `name`, or the slice `rows` of its first axis, in the stored dtype.

        Raises:
            MeasurementError: A value is NaN or infinite.
        """
        if name not in self._tensor_cache:
            return self._read_finite(name, rows)
        if (tensor := self._tensor_cache[name]) is None:
            tensor = self._tensor_cache[name] = self._read_finite(name, None)
        return tensor if rows is None else tensor[rows]

    @contextmanager
    def cache_tensors(self, names: Iterable[str]) -> Iterator[None]:
        """Cache the tensors in `names` within the context, so that each is read from disk at most once."""
        added = set(names) - self._tensor_cache.keys()
        self._tensor_cache.update(dict.fromkeys(added))
        try:
            yield
        finally:
            for name in added:
                del self._tensor_cache[name]

    def count_bytes(self, names: Iterable[str]) -> int:
        """Return the total size in bytes of the floating-point tensors in `names`."""
        return sum(math.prod(info.shape) * int(info.dtype[-2:]) // 8 for info in map(self.tensors.__getitem__, names))

    def _read_finite(self, name: str, rows: slice | None) -> np.ndarray:
        values = self.read_unchecked(name, rows)
        if not all_finite(values):
            raise MeasurementError(f"tensor {name} holds non-finite weights", where=self.tensors[name].file)
        return values

    def read_unchecked(self, name: str, rows: slice | None) -> np.ndarray:
        """Return tensor `name`, or its slice `rows`, bypassing the cache and the finiteness check."""
        import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy; slow to import)

        # Reopening drops the mapped pages, so memory does not grow with the file.
        with safe_open(self.tensors[name].file, framework="np") as shard:
            return shard.get_tensor(name) if rows is None else shard.get_slice(name)[rows]

    def iter_chunks(self, name: str) -> Iterator[np.ndarray]:
        """Yield tensor `name` in bounded chunks along its first axis, validated as in `read`."""
        shape = self.tensors[name].shape
        if math.prod(shape) <= _CHUNK_ELEMENTS:
            yield self.read(name)
            return
        step = max(1, _CHUNK_ELEMENTS // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            yield self.read(name, slice(start, min(start + step, shape[0])))


def _is_tokenizer_file(name: str) -> bool:
    """Includes config.json, whose `model_type` selects the tokenizer class."""
    name = name.removeprefix("base/").removeprefix("tokenizer/")
    is_model_setting = name in ("generation_config.json", "adapter_config.json") or ".index." in name
    return is_settings_file(name) and not (is_model_setting or is_ollama_file(name))


def all_finite(values: np.ndarray) -> bool:
    """Return whether all `values` are finite. Compares bit patterns, because 16-bit float arithmetic is slow."""
    bits = np.dtype(f"u{values.itemsize}")
    infinity = np.array(np.inf, dtype=values.dtype).view(bits)
    return bool((values.view(bits) & (np.iinfo(bits).max >> 1)).max(initial=0) < infinity)


def consume_chunks(chunks: Iterable[np.ndarray]) -> None:
    """Exhaust `chunks`, so that `Checkpoint.read` raises MeasurementError on any non-finite value."""
    for _ in chunks:
        pass
