"""Parquet files, and files in Hub datasets."""

import io
from collections.abc import Iterator
from typing import Any

from polycone.checkpoints.download import download_dataset_file
from polycone.core.errors import InputError, summarize_error

HUB_PREFIX = "hf://"
PARQUET_MAGIC = b"PAR1"


def resolve_local_path(path: str, max_bytes: int) -> str:
    """Return `path`, or its download if it is on the Hub. Raises InputError if that fails or exceeds `max_bytes`."""
    return str(download_dataset_file(path, max_bytes)) if path.startswith(HUB_PREFIX) else path


def read_parquet_records(name: str, data: bytes, max_bytes: int) -> Iterator[dict[str, Any]]:
    """Yield the records in the Parquet bytes `data` of the file `name`.

    Raises:
        InputError: `data` is invalid, or decompresses to more than `max_bytes`.
    """
    import pyarrow
    import pyarrow.parquet

    size_error = InputError(f"{name} unpacks to more than the limit of {max_bytes >> 20} MiB")
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        if sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)) > max_bytes:
            raise size_error
        for batch in file.iter_batches(batch_size=256):
            if (max_bytes := max_bytes - batch.nbytes) < 0:
                raise size_error
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{name} is not readable Parquet: {summarize_error(error)}") from error
