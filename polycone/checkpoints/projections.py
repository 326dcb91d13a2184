"""Lazy access to the attention and MLP output projections, which write to the residual stream."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from polycone.checkpoints import architectures
from polycone.checkpoints.architectures import ProjectionKind
from polycone.checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from polycone.core.errors import MeasurementError

PROJECTION_KINDS: tuple[ProjectionKind, ...] = ("attention", "mlp")
# Larger than any published model; these bound the memory that a malicious header can request.
MAX_WIDTH = 16_384
MAX_DEPTH = 1_024
MAX_COLUMNS = 131_072
MAX_EXPERTS = 4_096
_EMBEDDING_ROWS_PER_DIMENSION = 6  # enough that no direction has low energy by chance
_QUANTISED_NAME = re.compile(r"\.(?:qweight|qzeros|scales|SCB|absmax|weight_(?:packed|scale\w*)|quant_\w+)$")

_LayerStack = dict[str, tuple[int, str]]
"""Maps a tensor name to its layer index and block-relative module path."""


@dataclass(frozen=True)
class ProjectionInfo:
    """One projection matrix: its tensor name, expert index, input size, and whether it is stored transposed."""

    name: str
    expert: int | None
    columns: int
    input_first: bool


class OutputProjections:
    """Each layer's output projections as (width, columns): one per expert, and a layer may lack either kind."""

    def __init__(self, checkpoint: Checkpoint, *, after_norms: bool = False) -> None:
        """Index the projections of `checkpoint`; `after_norms` scales each by the gain of the norm that follows it.

        Raises:
            MeasurementError: The projections are quantised, missing, misshapen or over the size limits.
        """
        self.checkpoint, self.after_norms = checkpoint, after_norms
        config, config_file = checkpoint.config, checkpoint.directory / "config.json"
        for name, info in checkpoint.tensors.items():
            if _QUANTISED_NAME.search(name):
                raise MeasurementError(f"tensor {name} is quantised, and the config does not say how", where=info.file)
        stack = _find_decoder_stack(checkpoint)
        self.uses_layer_norm = architectures.uses_layer_norm(config)
        self.width = architectures.get_hidden_size(config) or 0
        # Layers beyond the configured depth are for multi-token prediction, which transformers does not run.
        self.depth = architectures.get_layer_count(config) or 1 + max((layer for layer, _ in stack.values()), default=0)
        if not (stack and self.width):
            raise MeasurementError("the matrices that write to the residual stream were not found", where=config_file)
        if self.depth > MAX_DEPTH or self.width > MAX_WIDTH:
            raise MeasurementError(f"the limits are {MAX_DEPTH} layers and a width of {MAX_WIDTH}", where=config_file)
        self.parts: dict[tuple[int, ProjectionKind], list[ProjectionInfo]] = {
            (layer, kind): [] for layer in range(self.depth) for kind in PROJECTION_KINDS
        }
        for name in sorted(stack, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(8), name)):
            layer, path = stack[name]
            if layer < self.depth and (kind := architectures.get_projection_kind(path)):
                self.parts[layer, kind] += self._split_by_expert(name)
        norms = architectures.POST_NORMS
        self._norm_names = {key: name for name, key in stack.items() if key[1] in norms.values()}
        self.has_post_norms = all(
            key in self._norm_names and checkpoint.tensors[self._norm_names[key]].shape == (self.width,)
            for key in ((layer, path) for layer in range(self.depth) for path in norms.values())
        )
        self.embedding_name = next(
            (
                name
                for name, info in checkpoint.tensors.items()
                if architectures.is_embedding(name) and info.shape[1:] == (self.width,)
            ),
            None,
        )
        if (incomplete := self._find_incomplete_layer(stack)) is not None:
            raise MeasurementError(f"no shard holds all the output matrices of layer {incomplete}", where=config_file)

    def _find_incomplete_layer(self, stack: _LayerStack) -> int | None:
        """Return the first layer with no projection, or without one that the same sublayer has in other layers."""
        projection_names = self.names
        modules = {name: (layer, path.partition(".")[0]) for name, (layer, path) in stack.items() if layer < self.depth}
        present = {module for name, module in modules.items() if name in projection_names}
        expected_sublayers = {sublayer for _, sublayer in present}
        incomplete = {layer for layer, sublayer in set(modules.values()) - present if sublayer in expected_sublayers}
        return min(incomplete | (set(range(self.depth)) - {layer for layer, _ in present}), default=None)

    def _split_by_expert(self, name: str) -> list[ProjectionInfo]:
        info = self.checkpoint.tensors[name]
        if info.dtype not in FLOAT_DTYPES:
            raise MeasurementError(f"tensor {name} is quantised, and the config does not say how", where=info.file)
        input_first = len(info.shape) > 1 and architectures.is_transposed(self.checkpoint.config, info.shape)
        rows, columns = info.shape[-2:][:: -1 if input_first else 1] if len(info.shape) in (2, 3) else (0, 0)
        expert_count = info.shape[0] if len(info.shape) == 3 else 1
        if rows != self.width or not (0 < columns <= MAX_COLUMNS and 0 < expert_count <= MAX_EXPERTS):
            raise MeasurementError(
                f"tensor {name} has shape {info.shape}, absurd for width {self.width}", where=info.file
            )
        return [
            ProjectionInfo(name, expert if len(info.shape) == 3 else None, columns, input_first)
            for expert in range(expert_count)
        ]

    @property
    def names(self) -> set[str]:
        """The tensor names of all output projections."""
        return {projection.name for parts in self.parts.values() for projection in parts}

    @property
    def cacheable_names(self) -> set[str]:
        """The tensor names of the projections, post-norms, embeddings and the possibly tied LM head."""
        related_names = {*self._norm_names.values(), self.embedding_name, "lm_head.weight"}
        return self.names | {name for name in self.checkpoint.weight_names if name in related_names}

    @property
    def presence_mask(self) -> np.ndarray:
        """A boolean array of shape (layer, kind), true where a projection exists."""
        return np.array([[bool(self.parts[layer, kind]) for kind in PROJECTION_KINDS] for layer in range(self.depth)])

    def get_column_counts(self, layer: int, kind: ProjectionKind) -> list[int]:
        """Return the input size of each projection of `kind` in `layer`."""
        return [projection.columns for projection in self.parts[layer, kind]]

    def iter_matrices(self, layer: int, kind: ProjectionKind) -> Iterator[np.ndarray]:
        """Yield each projection of `kind` in `layer` as float32 (width, columns). Raises as `Checkpoint.read`."""
        for projection in self.parts[layer, kind]:
            rows = None if projection.expert is None else slice(projection.expert, projection.expert + 1)
            values = self.checkpoint.read(projection.name, rows).astype(np.float32)
            values = values.reshape(values.shape[-2:])
            values = values.T if projection.input_first else values
            if self.after_norms:
                values *= self.read_norm_gain(layer, kind)[:, None]
            yield values

    def read_norm_gain(self, layer: int, kind: ProjectionKind) -> np.ndarray:
        """Return the gain of the norm after the `kind` projection in `layer`. Raises as `Checkpoint.read`."""
        weight = self.checkpoint.read(self._norm_names[layer, architectures.POST_NORMS[kind]]).astype(np.float32)
        return weight + np.float32(architectures.get_norm_gain_offset(self.checkpoint.config))

    def read_embeddings(self) -> np.ndarray | None:
        """Return the first token embeddings as (width, token), or None. An edit to the matrix affects every token."""
        if self.embedding_name is None:
            return None
        vocab_size = self.checkpoint.tensors[self.embedding_name].shape[0]
        token_count = min(vocab_size, _EMBEDDING_ROWS_PER_DIMENSION * self.width)
        return self.checkpoint.read(self.embedding_name, slice(0, token_count)).astype(np.float32).T


def _find_decoder_stack(checkpoint: Checkpoint) -> _LayerStack:
    """Return the text layer stack with the most output projections, preferring a decoder to an encoder."""
    stacks: dict[str, _LayerStack] = defaultdict(dict)
    for name in checkpoint.tensors:
        if (parsed := architectures.parse_tensor_name(name)) and architectures.is_text_module(parsed[0]):
            stacks[parsed[0]][name] = parsed[1:]
    projection_counts = {
        key: sum(bool(architectures.get_projection_kind(path)) for _, path in stack.values())
        for key, stack in stacks.items()
    }
    candidates = [key for key, count in projection_counts.items() if count]
    return stacks[max(candidates, key=lambda key: ("encoder" not in key, projection_counts[key]))] if candidates else {}
