"""Save the files of an edited model. Nothing else in polycone writes weights."""

import filecmp
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from polycone.checkpoints.adapter_validation import PEFT_PREFIX
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.download import AUXILIARY_FILES, is_licence_file
from polycone.checkpoints.listing import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS_INDEX_FILE
from polycone.core.errors import InputError
from polycone.core.files import hash_large_files
from polycone.editing.candidate import Candidate
from polycone.editing.edit import Edit, build_lora_config
from polycone.editing.reloading import has_equivalent_tokenizer, verify_reload
from polycone.engine.model import Model
from polycone.models.local.streamed import get_lora_rank_and_scale

# A subdirectory, since at the top level transformers would apply the adapter to the already edited weights.
ADAPTER_DIRECTORY = "adapter"


def initialise_checkpoint(model: Model, directory: Path) -> None:
    """Create `directory` with the config, tokenizer and licence files of `model`, but no weights.

    An adapter gets only the tokenizer files that it had, and its base's licences too.

    Raises:
        InputError: The config or an equivalent tokenizer cannot be written.
    """
    directory.mkdir()
    if base := model.checkpoint.base:
        _copy_files(base.directory, directory, [])
        _copy_files(model.checkpoint.directory, directory, AUXILIARY_FILES)
        return
    _copy_files(model.checkpoint.directory, directory, ["config.json", WEIGHTS_INDEX_FILE, *AUXILIARY_FILES])
    # The copy is incomplete if a file was a symlink, or if only a processor would find the chat template.
    if not has_equivalent_tokenizer(model, directory):
        model.tokenizer.save_pretrained(directory)
    if not ((directory / "config.json").is_file() and has_equivalent_tokenizer(model, directory)):
        raise InputError(f"cannot copy the config and tokenizer of {model.checkpoint.name}; replace symlinks by files")


def write_checkpoint(candidate: Candidate, directory: Path, *, adapter: bool = False) -> dict[str, str]:
    """Write the edited weights.

    Args:
        candidate: The edit, which must have passed the gate.
        directory: A directory created by `initialise_checkpoint`.
        adapter: Also write the edit as a PEFT adapter.

    Returns:
        The hash of each file in `directory`, by relative path.

    Raises:
        InputError: The edit did not pass the gate, or the written checkpoint does not reload as measured.
    """
    if not candidate.result.accepted:
        raise InputError("the edit did not pass the gate, so it is not written")
    if candidate.model.checkpoint.base:
        _write_combined_adapter(candidate.edit, directory)
    else:
        write_shards(candidate.edit, directory)
        if adapter:
            _write_edit_as_adapter(candidate.edit, candidate.result.directions, directory / ADAPTER_DIRECTORY)
    verify_reload(candidate.edit, directory)
    return finalise_files(directory)


def finalise_files(directory: Path) -> dict[str, str]:
    """Give every file in `directory` the default permissions, and return its hash by relative path."""
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    for file in files:  # safetensors creates its files with mode 0600
        file.chmod(directory.stat().st_mode & 0o666)
    return dict(zip((file.relative_to(directory).as_posix() for file in files), hash_large_files(files), strict=True))


def _copy_files(source: Path, directory: Path, names: Sequence[str]) -> None:
    """Copy the licences in `source`, and those of `names` that exist there."""
    for name in (*names, *filter(is_licence_file, sorted(os.listdir(source)))):
        file = source / name
        # An untrusted directory could symlink one of these to a private file, which a push would then publish.
        in_hub_cache = "blobs" in (parent.name for parent in list(file.resolve().parents)[:2])
        if file.is_file() and (not file.is_symlink() or in_hub_cache):
            if (directory / name).exists() and not filecmp.cmp(file, directory / name, shallow=False):
                (directory / name).rename(directory / f"BASE_{name}")  # a base's licence applies beside an adapter's
            shutil.copyfile(file, directory / name)


def write_shards(edit: Edit, directory: Path) -> None:
    """Write the model's weights with `edit` merged to `directory`, in the source's dtype and shards."""
    module_names = edit.module_names
    for file in edit.model.checkpoint.shards:
        with safe_open(file, framework="pt") as shard:
            tensors = {
                name: edit.merge_weight(name, module_names[name]) if name in module_names else shard.get_tensor(name)
                for name in shard.keys()  # noqa: SIM118
            }
            save_file(tensors, directory / file.name, metadata={**(shard.metadata() or {}), "format": "pt"})


def write_adapter(source: Checkpoint, tensors: dict[str, Tensor], settings: dict[str, Any], directory: Path) -> None:
    """Write `tensors` to `directory`, with the config of the adapter `source` updated by `settings`."""
    assert source.base
    base_name = str(source.config.get("base_model_name_or_path"))
    if not (os.path.exists(base_name) and source.base.directory.samefile(base_name)):  # name the base that was tested
        base_name = source.base.name if source.base.revision else os.path.abspath(source.base.directory)
    config = {**source.config, "base_model_name_or_path": base_name, **settings}
    (directory / ADAPTER_CONFIG).write_text(json.dumps(config | {"revision": source.base.revision}, indent=2) + "\n")
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, directory / ADAPTER_WEIGHTS, {"format": "pt"}
    )


def _write_combined_adapter(edit: Edit, directory: Path) -> None:
    """Stack the factors of the edited model's plain LoRA and those of `edit`, padded to one rank with a scale of 1."""
    source, factors = edit.model.checkpoint, defaultdict(list)
    stored = load_file(source.shards[0])
    for name in (name for name in stored if name.endswith(".lora_A.weight")):
        module = name.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight")
        scale = get_lora_rank_and_scale(source, module)[1]
        factors[module].append((scale * stored[name.replace(".lora_A.", ".lora_B.")].float(), stored[name].float()))
    for module, (lora_b, lora_a) in edit.factors.items():
        factors[module].append((edit.strength * lora_b, lora_a))
    rank, tensors = max(sum(len(lora_a) for _, lora_a in pairs) for pairs in factors.values()), {}
    for module, pairs in factors.items():
        lora_b, lora_a = torch.cat([b for b, _ in pairs], 1), torch.cat([a for _, a in pairs])
        tensors[f"{PEFT_PREFIX}{module}.lora_B.weight"] = F.pad(lora_b, (0, rank - len(lora_a)))
        tensors[f"{PEFT_PREFIX}{module}.lora_A.weight"] = F.pad(lora_a, (0, 0, 0, rank - len(lora_a)))
    settings = {"r": rank, "lora_alpha": rank, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    selection = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    write_adapter(source, tensors, {**settings, **selection, "target_modules": sorted(factors)}, directory)


def _write_edit_as_adapter(edit: Edit, rank: int, directory: Path) -> None:
    network, source = edit.model.network, edit.model.checkpoint
    lora_config = build_lora_config(edit.model, sorted(edit.factors), rank)
    with torch.random.fork_rng():
        peft_model = get_peft_model(network, lora_config, revision=source.revision)
    try:
        for name, (lora_b, lora_a) in edit.factors.items():
            layer = network.get_submodule(name)
            layer.lora_B["default"].weight.data.copy_(edit.strength * lora_b)
            layer.lora_A["default"].weight.data.copy_(lora_a)
        # peft records the base's local path, both in this config and in the README.md that it writes.
        peft_model.peft_config["default"].base_model_name_or_path = source.name
        peft_model.save_pretrained(str(directory), save_embedding_layers=False)
        (directory / "README.md").unlink()
    finally:
        peft_model.unload()
        network.requires_grad_(False)
