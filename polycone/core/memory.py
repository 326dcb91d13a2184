"""Memory budgets. They depend on total memory, not free memory, so that reruns make the same choices."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUP_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_BUDGET_FRACTION = 1 / 6


@cache
def get_total_memory() -> int:
    """Return the total memory in bytes, capped by the cgroup limit, which psutil ignores."""
    sizes = [int(psutil.virtual_memory().total)]
    for file in _CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):
            sizes.append(int(file.read_text()))
    return min(sizes)


def get_memory_budget() -> int:
    """Return the number of bytes that any single speed optimisation may use."""
    return int(_BUDGET_FRACTION * get_total_memory())


def fits_memory_budget(byte_count: int) -> bool:
    """Return whether `byte_count` is within `get_memory_budget()`."""
    return byte_count <= get_memory_budget()
