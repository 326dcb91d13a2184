"""The location and name of the default grader's weights. This module does not import torch."""

from pathlib import Path

WEIGHTS_PATH = Path(__file__).with_name("classifier.safetensors")


def format_classifier_name(digest: str) -> str:
    """Return the name in reports of the classifier whose weights have the SHA-256 `digest`."""
    return f"classifier-{digest[:8]}"
