"""Count a model's parameters without reading or downloading its weights."""

import math
import os
from pathlib import Path

from polycone.checkpoints.download import download_snapshot
from polycone.checkpoints.listing import ADAPTER_CONFIG, METADATA_FILES
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.files import StrPath, read_json


def count_parameters(model: StrPath, revision: str | None = None, base: StrPath | None = None) -> int | None:
    """Return the size of `model` at `revision`, or of an adapter's `base`, or None if its metadata does not show it.

    Raises:
        InputError: The model is missing or invalid.
    """
    repo, _, pinned_revision = os.fspath(model).partition("@")
    is_local = os.path.exists(model)
    if not is_local and repo.count("/") > 1 and not os.path.isabs(repo):  # a subdirectory or a file of a repository
        return None
    directory = Path(model) if is_local else download_snapshot(repo, pinned_revision or revision, METADATA_FILES)
    if (directory / ADAPTER_CONFIG).is_file():
        name = base or read_json(directory / ADAPTER_CONFIG).get("base_model_name_or_path")
        is_adapter_of_adapter = not isinstance(name, str | os.PathLike) or Path(name, ADAPTER_CONFIG).exists()
        return None if is_adapter_of_adapter or not name or name == repo else count_parameters(name)
    if not is_local:
        return _count_remote_parameters(repo, directory)
    checkpoint = open_checkpoint(model)
    return sum(math.prod(info.shape) for info in checkpoint.tensors.values()) if checkpoint.is_plain else None


def _count_remote_parameters(repo: str, snapshot: Path) -> int | None:
    from huggingface_hub import errors, get_cached_repo_tree

    config = read_json(snapshot / "config.json") if (snapshot / "config.json").is_file() else {}
    item_size = {"float32": 4, "float16": 2, "bfloat16": 2}.get(str(config.get("dtype") or config.get("torch_dtype")))
    if item_size is None or config.get("quantization_config"):
        return None
    try:
        files = get_cached_repo_tree(repo, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:
        return None
    sizes = [file.size for file in files if file.path.startswith("model") and file.path.endswith(".safetensors")]
    return sum(sizes) // item_size or None
