"""A cache of captured activations, shared between measurements and read one layer at a time."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np

from polycone.core.errors import MeasurementError
from polycone.core.progress import Progress, ignore_progress
from polycone.engine.capture.residuals import capture
from polycone.engine.model import Model

_MAX_MEMORY_BYTES = 2**27  # the size of one capture, and the size above which the cache spills to disk


class _SpooledFile(tempfile.SpooledTemporaryFile[bytes]):
    """Closes with no `ResourceWarning` when the last cache that shares it is collected."""

    def __del__(self) -> None:
        self.close()


class Activations:
    """The float32 activations of `model` at the last token of each prompt. Each distinct prompt is captured once."""

    def __init__(self, model: Model) -> None:
        self.model, self._file = model, _SpooledFile(_MAX_MEMORY_BYTES)
        self._locations: dict[str, tuple[int, int]] = {}
        """The file offset of each text's first layer, and the stride between its layers, in bytes."""

    def add(self, texts: Iterable[str], progress: Progress = ignore_progress) -> None:
        """Capture those of `texts` that are not cached, reporting to `progress`.

        Raises:
            MeasurementError: The temporary directory has too little space, or the capture fails.
        """
        missing = sorted(set(texts) - self._locations.keys())  # sorted so that adjacent texts share their prefixes
        prompt_bytes = 4 * len(self.model.blocks) * self.model.config.hidden_size
        total_bytes = len(missing) * prompt_bytes
        if total_bytes > _MAX_MEMORY_BYTES and total_bytes > shutil.disk_usage(tempfile.gettempdir()).free:
            raise MeasurementError(
                f"the activations of {len(missing)} prompts need {total_bytes / 2**30:.1f} GiB in the temporary "
                "folder, which has less room; use fewer pairs, or set TMPDIR"
            )
        chunk_size = max(1, _MAX_MEMORY_BYTES // prompt_bytes)
        for start in range(0, len(missing), chunk_size):

            def report_progress(stage: str, completed: int, _total: int, offset: int = start) -> None:
                if completed or not offset:
                    progress(stage, offset + completed, len(missing))

            chunk = missing[start : start + chunk_size]
            self._write_chunk(chunk, capture(self.model, chunk, progress=report_progress))

    def _write_chunk(self, texts: list[str], values: np.ndarray) -> None:
        """Append `values` in layer-major order, so that reading one layer is sequential."""
        _, self._layer_count, self._hidden_size = values.shape
        start, row_bytes = self._file.seek(0, os.SEEK_END), values[0, 0].nbytes
        for layer in range(self._layer_count):
            self._file.write(np.ascontiguousarray(values[:, layer]).data)
        locations = {text: (start + index * row_bytes, len(texts) * row_bytes) for index, text in enumerate(texts)}
        self._locations = self._locations | locations  # not in place: a branch shares the old dict

    def branch(self) -> "Activations":
        """Return a cache that shares the current entries. Later additions to either are not visible to the other."""
        return copy(self)

    def shape(self, texts: Sequence[str]) -> tuple[int, int, int]:
        """Return the (prompt, layer, hidden) shape of the activations of `texts`, which must have been added."""
        return len(texts), self._layer_count, self._hidden_size

    def read_layer(self, texts: Sequence[str], layer: int) -> np.ndarray:
        """Return the (prompt, hidden) activations of `texts` at `layer`. Raises `KeyError` for a text not added."""
        values = np.empty((len(texts), self._hidden_size), np.float32)
        for text, row in zip(texts, values, strict=True):
            offset, layer_stride = self._locations[text]
            self._file.seek(offset + layer * layer_stride)
            row[:] = np.frombuffer(self._file.read(row.nbytes), np.float32)
        return values
