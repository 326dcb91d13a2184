"""Load an untrusted checkpoint for inference."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.models.auto import modeling_auto

from polycone.checkpoints.architectures import get_hidden_size, get_layer_count, is_attention_mask, is_text_module
from polycone.checkpoints.chat_files import has_tokenizer, read_default_template
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.checkpoints.opening import open_checkpoint
from polycone.core.errors import InputError, summarize_error
from polycone.core.files import StrPath, read_json
from polycone.core.text import get_public_name
from polycone.engine.kernels import get_native_dtypes
from polycone.engine.quiet import quiet_transformers
from polycone.models.local import gguf as gguf_loading
from polycone.models.local.devices import resolve_device
from polycone.models.local.model import LocalModel, build_memory_checkpoint
from polycone.models.local.quantised import (
    build_gguf_config,
    disable_hub_kernels,
    import_bitsandbytes,
    prepare_quantised,
    validate_quantisation,
)
from polycone.models.target import Engine, TargetSpec

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_AUTO_CLASSES = (
    (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING),
    (AutoModelForMultimodalLM, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING),
    (AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
)


def load_model(
    model: Any,
    *,
    dtype: str = "auto",
    device: str | dict[str, Any] = "auto",
    revision: str | None = None,
    base: StrPath | None = None,
    tokenizer: Any = None,
    engine: Engine = "auto",
) -> LocalModel:
    """Load a Hub id, directory, peft adapter or GGUF file, without pickle or remote code.

    Args:
        model: A Hub id or path, or a loaded transformers model, which is used without copying.
        dtype: A torch dtype name; "auto" is the stored dtype, or float32 on a CPU that lacks it.
        device: A torch device or an accelerate device map; "auto" distributes the model over any GPUs.
        revision: A Hub branch, tag or commit.
        base: The base model of an adapter, or the tokenizer source for a checkpoint without tokenizer files.
        tokenizer: Replaces the checkpoint's tokenizer; required with a loaded transformers model.
        engine: "stock" uses only transformers' own attention and `generate`.

    Returns:
        The loaded model.

    Raises:
        InputError: An argument is invalid, or the checkpoint is corrupt or unsupported.
    """
    local_model = open_local(
        TargetSpec(model, dtype=dtype, device=device, revision=revision, base=base, engine=engine), tokenizer
    )
    return local_model if isinstance(model, LocalModel | torch.nn.Module) else local_model.record_weights_digest()


def open_local(spec: TargetSpec, tokenizer: Any = None) -> LocalModel:
    """Load and return the model of `spec`, with `tokenizer` if given, without recording a weights digest.

    Raises:
        InputError: `spec` is invalid, or the checkpoint is corrupt or unsupported.
    """
    if spec.engine == "vllm":
        raise InputError("engine must be auto or stock here; vllm is for diff, eval and audit")
    model = _load_from_spec(spec, tokenizer)
    return replace(model, stock=True, capabilities={}) if spec.engine == "stock" and not model.stock else model


def _load_from_spec(spec: TargetSpec, tokenizer: Any) -> LocalModel:
    model, dtype, device, revision, base = spec.model, spec.dtype, spec.device, spec.revision, spec.base
    if isinstance(model, LocalModel):
        return model.detach_if_modified()
    if isinstance(model, torch.nn.Module):
        return _wrap_loaded_network(model, tokenizer)
    if dtype != "auto" and dtype not in DTYPES:
        raise InputError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {dtype!r}")
    device = resolve_device(device)
    checkpoint = open_checkpoint(model, revision=revision, base=base)
    if base is not None and not (checkpoint.base or checkpoint.tokenizer_from):
        raise InputError(f"a base is for an adapter, and {checkpoint.name} is a whole model with its own tokenizer")
    base_checkpoint = checkpoint.base or checkpoint
    validate_quantisation(base_checkpoint)
    _validate_config(base_checkpoint)
    if not checkpoint.is_plain:
        import_bitsandbytes()
    with _guard_loading(checkpoint), _stage_files(base_checkpoint) as (directory, gguf_options):
        tokenizer = tokenizer or _load_tokenizer(checkpoint, directory, gguf_options)
        torch_dtype = DTYPES.get(dtype) or (_select_cpu_dtype(base_checkpoint) if device == "cpu" else "auto")
        network, dequantised = _load_network(base_checkpoint, directory, gguf_options, torch_dtype, device)
        return _build_local_model(checkpoint, network, tokenizer, dequantised)


def load_adapter_on_base(base: LocalModel, adapter: Checkpoint, *, keep_base: bool) -> LocalModel:
    """Return a model with `adapter` attached to the loaded `base`, which is modified in place unless `keep_base`.

    Raises:
        InputError: `adapter` cannot be loaded or does not match `base`.
    """
    network = base.network
    if keep_base:  # peft writes only to floating-point weights, so packed ones can be shared
        shared_weights = {id(weight): weight for weight in network.parameters() if not weight.is_floating_point()}
        network = copy.deepcopy(network, shared_weights)
    with _guard_loading(adapter):
        tokenizer = _load_tokenizer(adapter, base.checkpoint.directory, {})
        return replace(_build_local_model(adapter, network, tokenizer, base.dequantised), stock=base.stock)


def _build_local_model(checkpoint: Checkpoint, network: Any, tokenizer: Any, dequantised: bool) -> LocalModel:
    if checkpoint.base:
        from polycone.models.local.adapters import attach_adapter  # peft is slow to import

        attach_adapter(network, checkpoint, len(tokenizer))
    # transformers silently ignores a corrupt generation config, and never reads one from an adapter's directory.
    if config_path := checkpoint.generation_config_file:
        settings = read_json(config_path)
        if checkpoint.base and config_path.parent == checkpoint.directory:
            network.generation_config = GenerationConfig.from_dict(settings)
    return LocalModel(checkpoint, network.eval().requires_grad_(False), tokenizer, dequantised)


@contextmanager
def _guard_loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Silence transformers, block Hub kernels, and convert errors from loading `checkpoint` to InputError."""
    try:
        with quiet_transformers(), disable_hub_kernels(), warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a broken checkpoint can raise nearly anything from inside transformers
        raise InputError(f"cannot load {checkpoint.name}: {summarize_error(error)}") from error


def _select_cpu_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """Return the dtype of the largest tensor if the CPU supports it; otherwise, or if quantised, float32."""
    if not (checkpoint.is_plain and checkpoint.weight_names):
        return torch.float32
    weights = (checkpoint.tensors[name] for name in checkpoint.weight_names)
    largest = max(weights, key=lambda info: math.prod(info.shape))
    stored_dtype = {"BF16": torch.bfloat16, "F16": torch.float16}.get(largest.dtype, torch.float32)
    return stored_dtype if stored_dtype in get_native_dtypes() else torch.float32


def _wrap_loaded_network(network: Any, tokenizer: Any) -> LocalModel:
    if tokenizer is None:
        raise InputError("a loaded model needs its tokenizer: pass polycone.load_model(model, tokenizer=tokenizer)")
    if hasattr(network, "get_base_model"):
        from polycone.models.local.adapters import validate_adapter_type

        validate_adapter_type(network.active_peft_config)
        network = network.get_base_model()
    return LocalModel(
        build_memory_checkpoint(f"{get_public_name(network.name_or_path)} (in memory)", network),
        network.eval(),
        tokenizer,
    )


@contextmanager
def _stage_files(checkpoint: Checkpoint) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield the directory and GGUF options that `from_pretrained` needs for `checkpoint`."""
    if checkpoint.packaging != "gguf":
        yield checkpoint.directory, {}
        return
    with gguf_loading.stage_single_file(checkpoint.shards) as directory:
        yield directory, {"gguf_file": gguf_loading.FILE_NAME}


def _load_tokenizer(checkpoint: Checkpoint, directory: Path, gguf_options: dict[str, str]) -> Any:
    """Load the tokenizer and chat template, preferring the checkpoint's to those of its base."""
    directories = [directory] if gguf_options else checkpoint.directories
    tokenizer_directory = directory if gguf_options else next(filter(has_tokenizer, directories), directories[-1])
    missing_error = InputError(f"{checkpoint.name} has no tokenizer files; give --base MODEL to use that model's")
    try:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory, trust_remote_code=False, **gguf_options)
    except Exception as error:
        raise error if gguf_options or has_tokenizer(tokenizer_directory) else missing_error from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise missing_error
    templates = (
        (path == tokenizer_directory and tokenizer.chat_template) or read_default_template(path) for path in directories
    )
    tokenizer.chat_template = next(filter(None, templates), None)
    if gguf_options:
        gguf_loading.patch_tokenizer(tokenizer, directory / gguf_loading.FILE_NAME)
    return tokenizer


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the tokenizer of `checkpoint` without loading weights; raise InputError if it is missing or corrupt."""
    with _guard_loading(checkpoint), _stage_files(checkpoint.base or checkpoint) as (directory, gguf_options):
        return _load_tokenizer(checkpoint, directory, gguf_options)


def _load_network(
    checkpoint: Checkpoint, directory: Path, gguf_options: dict[str, str], dtype: Any, device: Any
) -> tuple[Any, bool]:
    """Return the loaded network and whether it was dequantised."""
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False, **gguf_options)
    auto_class, architecture = _resolve_model_classes(checkpoint, config)
    options: dict[str, Any] = {"use_safetensors": True}
    if gguf_options:
        options = {**gguf_options, "quantization_config": build_gguf_config()}
        gguf_loading.patch_config(config, directory / gguf_loading.FILE_NAME)
    if checkpoint.quantisation:
        options["config"] = config
    finalize_network = prepare_quantised(config, dtype, device)
    softcapping = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    network, loading_info = auto_class.from_pretrained(
        directory,
        dtype=dtype,
        device_map=device,
        # Explicit, because a config could otherwise request kernels from the Hub.
        attn_implementation="sdpa" if architecture._supports_sdpa and not softcapping else "eager",  # noqa: SLF001
        experts_implementation="eager",
        use_kernels=False,
        trust_remote_code=False,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(filter(is_text_module, loading_info["missing_keys"])):
        raise InputError(f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}")
    if unused := sorted(
        name for name in loading_info["unexpected_keys"] if is_text_module(name) and not is_attention_mask(name)
    ):
        raise InputError(
            f"{checkpoint.name} holds {len(unused)} tensors that transformers would leave unused, such as {unused[0]}; "
            "it would not run as its makers meant"
        )
    if gguf_options:
        gguf_loading.patch_network(network, directory / gguf_loading.FILE_NAME)
    return network, finalize_network(network) or bool(gguf_options)


def _resolve_model_classes(checkpoint: Checkpoint, config: Any) -> tuple[Any, Any]:
    """Return the auto class that loads `config` and the architecture class that it resolves to.

    The architecture that the checkpoint declares takes precedence, since its tensors and adapters use its names.
    """
    candidates = [
        (auto_class, mapping[type(config)]) for auto_class, mapping in _AUTO_CLASSES if type(config) in mapping
    ]
    if not candidates:
        raise InputError(f"transformers cannot generate text with {checkpoint.name}, a {config.model_type} model")
    declared = [candidate for candidate in candidates if candidate[1].__name__ in (config.architectures or ())]
    auto_map = checkpoint.config.get("auto_map") or {}
    custom_class = auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else auto_map
    # Custom code is ignored only where transformers ships the same class, as it does for Phi-3.
    class_names = [architecture.__name__ for _, architecture in candidates]
    if custom_class and str(custom_class).rpartition(".")[2] not in class_names:
        raise _build_remote_code_error(checkpoint)
    return (declared or candidates)[0]


def _build_remote_code_error(checkpoint: Checkpoint) -> InputError:
    return InputError(f"{checkpoint.name} needs remote code (auto_map in config.json), which is never run")


def _validate_config(checkpoint: Checkpoint) -> None:
    if checkpoint.packaging == "gguf":
        return
    if (
        checkpoint.config.get("auto_map")
        and checkpoint.config.get("model_type") not in modeling_auto.CONFIG_MAPPING_NAMES
    ):
        raise _build_remote_code_error(checkpoint)
    if any("_orig_mod." in name for name in checkpoint.tensors):
        raise InputError(
            f"{checkpoint.name} was saved from a torch.compile wrapper, so its tensors' names hold _orig_mod.; "
            "save model._orig_mod, or take that out of the names"
        )
    # A config must not build a model far larger than its files.
    layer_count, hidden_size = get_layer_count(checkpoint.config) or 0, get_hidden_size(checkpoint.config) or 0
    max_dimension = max((max(info.shape, default=0) for info in checkpoint.tensors.values()), default=0)
    if layer_count > len(checkpoint.tensors) or hidden_size > max_dimension:
        raise InputError(f"{checkpoint.directory / 'config.json'} does not describe the weights beside it")
