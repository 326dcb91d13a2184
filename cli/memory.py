"""Memory settings for the CLI process. The library never changes those of its caller."""

import ctypes
import gc
import os
import platform

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_memory() -> None:
    """Tune the garbage collector and the allocator. Call this before importing torch."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # importing torch creates many long-lived objects
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # transparent huge pages reduce page faults
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory for the next batch, since the kernel would zero each returned page again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
