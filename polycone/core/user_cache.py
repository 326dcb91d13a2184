"""The directory for results that are shared between output directories."""

import os
from contextlib import suppress
from pathlib import Path


def get_user_cache() -> Path | None:
    """Create and return $POLYCONE_CACHE or its default. Return None if that variable is empty or it is not writable."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "polycone")
    if name := os.environ.get("POLYCONE_CACHE", default):
        with suppress(OSError):
            os.makedirs(name, mode=0o700, exist_ok=True)
            return Path(name) if os.access(name, os.W_OK) else None
    return None
