"""Device selection and CUDA diagnostics."""

import logging
import os
import shutil
import subprocess
from typing import Any

import torch

from polycone.core.errors import InputError, summarize_error


def resolve_device(device: str | dict[str, Any]) -> str | dict[str, Any]:
    """Return `device`, a torch device or device map, with "auto" replaced by "mps" or "cpu" if CUDA is unusable.

    Raises:
        InputError: `device` is a CUDA device and CUDA is unusable.
    """
    if device in ("cpu", "mps"):
        return device
    if (cuda_error := _diagnose_cuda()) is None:
        return device
    if str(device).startswith("cuda"):
        raise InputError(f"device {device} was asked for, but {cuda_error}")
    if device != "auto":
        return device
    if gpu_name := _get_nvidia_gpu_name():
        logging.getLogger("polycone").warning(
            "running on the CPU, although this machine has a GPU, %s: %s", gpu_name, cuda_error
        )
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _diagnose_cuda() -> str | None:
    """Return the reason that CUDA is unusable, or None if it works."""
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "torch sees no CUDA device, since it was built for the CPU; install a CUDA build"
        return f"torch sees no CUDA device; check that the driver supports CUDA {torch.version.cuda}"
    try:
        torch.ones(1, device="cuda").sum().item()  # a build can detect a GPU that it has no kernels for
    except RuntimeError as error:
        if "memory" not in str(error):
            return f"torch cannot run on it: {summarize_error(error)}"
    return None


def _get_nvidia_gpu_name() -> str | None:
    """Return the first GPU name from nvidia-smi, or None if there is none or CUDA_VISIBLE_DEVICES hides all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    try:
        gpu_listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return gpu_listing.partition(": ")[2].partition(" (")[0] if gpu_listing.startswith("GPU") else None
