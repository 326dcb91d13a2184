"""Compare the tensors of a model with those of its base, and classify the change."""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from scipy.linalg import eigvalsh

from polycone.checkpoints.architectures import is_attention_mask, is_embedding, strip_wrapper_prefixes
from polycone.checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint, consume_chunks
from polycone.core.progress import Progress
from polycone.core.text import format_truncated_list
from polycone.scanning.results import Relation
from polycone.scanning.weights.spectrum import accumulate_gram, allocate_gram

_LOW_RANK_SAMPLES = 3  # an adapter has one rank throughout, so a few small matrices suffice
_PREFIX_SIZE = 1024  # values tested first: they nearly always reveal training, and rounding a full tensor is slow


@dataclass
class TensorDiff:
    """The differences between the tensors of a model and its base."""

    quantisation_differs: bool
    added: list[str]
    removed: list[str]
    changed: list[str] = field(default_factory=list)
    rounded: bool = False
    low_rank: list[bool] = field(default_factory=list)
    """Whether the change is low-rank, for each sampled changed tensor."""

    def classify(self, relative_change: float) -> Relation:
        """Return the relation to the base, given the projections' `relative_change` and that it is no projection."""
        if self.quantisation_differs:
            return "quantised"
        if self.changed:
            return "low_rank_update" if self.low_rank and all(self.low_rank) else "fine_tune"
        # Projections stored under other names, such as fused experts, appear only in `relative_change`.
        if relative_change > 0.01:
            return "fine_tune"
        return "changed" if self.added or self.removed else "dtype_change" if self.rounded else "identical"

    def format_lines(self, *, include_changed: bool = True) -> list[str]:
        """Return one line each for the added and the removed tensors, after the changed ones if `include_changed`."""
        groups = {"changed": self.changed if include_changed else [], "added": self.added, "removed": self.removed}
        return [f"tensors {label}: {format_truncated_list(names)}" for label, names in groups.items() if names]


def _equal_after_rounding(weights: np.ndarray, base_weights: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return any(
            np.array_equal(rounded.astype(np.float32), other.astype(np.float32))
            for dtype in (ml_dtypes.bfloat16, np.float16)
            for rounded, other in ((base_weights.astype(dtype), weights), (weights.astype(dtype), base_weights))
        )


def _compare_tensor(model: Checkpoint, name: str, base: Checkpoint, base_name: str) -> bool | None:
    """Return whether tensor `name` differs from the base's `base_name`, or None if it differs only by rounding."""
    info, base_info = model.tensors[name], base.tensors[base_name]
    if info.shape != base_info.shape or (info.dtype in FLOAT_DTYPES) != (base_info.dtype in FLOAT_DTYPES):
        consume_chunks(model.iter_chunks(name) if info.dtype in FLOAT_DTYPES else ())
        return True
    if info.dtype not in FLOAT_DTYPES:
        return not np.array_equal(model.read_unchecked(name, None), base.read_unchecked(base_name, None))
    result: bool | None = False
    for chunk, base_chunk in zip(chunks := model.iter_chunks(name), base.iter_chunks(base_name), strict=True):
        if chunk.dtype != base_chunk.dtype or chunk.tobytes() != base_chunk.tobytes():
            prefixes = chunk.flat[:_PREFIX_SIZE], base_chunk.flat[:_PREFIX_SIZE]
            if not (_equal_after_rounding(*prefixes) and _equal_after_rounding(chunk, base_chunk)):
                consume_chunks(chunks)
                return True
            result = None
    return result


def _index_tensor_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Map unprefixed names to tensor names, omitting what transformers ignores: masks, frequencies and a tied head."""
    names: dict[str, str] = {}
    for name in checkpoint.tensors:
        if not (is_attention_mask(name) or name.endswith("inv_freq")):
            names[name if strip_wrapper_prefixes(name) in names else strip_wrapper_prefixes(name)] = name
    embedding = next(filter(is_embedding, checkpoint.tensors), None)
    head = names.get("lm_head.weight")
    if embedding and head and not _compare_tensor(checkpoint, head, checkpoint, embedding):
        del names["lm_head.weight"]
    return names


def compare_tensors(model: Checkpoint, base: Checkpoint, progress: Progress) -> TensorDiff:
    """Return how the tensors of `model` differ from those of `base`, reporting to `progress`.

    Raises:
        MeasurementError: A weight of `model` is non-finite. Every weight is read.
    """
    names, base_names = _index_tensor_names(model), _index_tensor_names(base)
    added = [name for key, name in names.items() if key not in base_names]
    removed = [name for key, name in base_names.items() if key not in names]
    diff = TensorDiff(model.quantisation != base.quantisation, added, removed)
    shared = {name: base_names[key] for key, name in names.items() if key in base_names}
    for name in model.weight_names:
        if name not in shared:
            consume_chunks(model.iter_chunks(name))
    for done, name in enumerate(sorted(shared, key=lambda name: math.prod(model.tensors[name].shape)), 1):
        base_name, info = shared[name], model.tensors[name]
        shows_rank = "embed" not in name and "head" not in name  # adapters often train these in full
        is_matrix = len(info.shape) == 2 and info.shape == base.tensors[base_name].shape and info.dtype in FLOAT_DTYPES
        is_sample = shows_rank and is_matrix and all(diff.low_rank) and len(diff.low_rank) < _LOW_RANK_SAMPLES
        with model.cache_tensors([name] * is_sample), base.cache_tensors([base_name] * is_sample):
            if differs := _compare_tensor(model, name, base, base_name):
                diff.changed.append(name)
                if is_sample or (shows_rank and not is_matrix):
                    diff.low_rank.append(is_sample and _is_low_rank(model.read(name), base.read(base_name)))
        diff.rounded |= differs is None
        progress("check", done, len(shared))
    diff.changed = sorted(diff.changed, key=list(shared).index)
    return diff


def _is_low_rank(weights: np.ndarray, base_weights: np.ndarray) -> bool:
    """Return whether the lowest three quarters of the change's spectrum are within rounding error."""
    values = weights.astype(np.float32)
    change = values - base_weights.astype(np.float32)
    change = change if len(change) <= change.shape[1] else change.T
    gram = allocate_gram(len(change))
    accumulate_gram(gram, change, 1.0)
    energies = eigvalsh(gram, lower=False)
    rounding = float(ml_dtypes.finfo(weights.dtype).eps) ** 2 / 12 * float(np.square(values).sum(dtype=np.float64))
    return bool(energies[: -max(1, len(gram) // 4)].sum() <= rounding + 1e-3 * energies.sum())
