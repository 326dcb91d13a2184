"""Forward hooks and patches that are scoped to a context manager."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polycone.core.errors import MeasurementError
from polycone.core.progress import Progress, ignore_progress
from polycone.engine.model import Model

_KNOWN_PACKAGES = ("polycone", "torch", "transformers", "accelerate", "peft", "bitsandbytes", "compressed_tensors")


class ForwardPass(NamedTuple):
    """One planned forward pass, and the prompts that end in it."""

    prompt_indices: np.ndarray
    last_token_indices: np.ndarray
    """The index of each prompt's last token in the flattened batch."""
    input_shape: tuple[int, ...]
    run: Callable[[], object]
    exits_early: bool = False
    """Whether to abort the pass after the last block."""


class _EarlyExit(Exception):
    """Aborts a forward pass from a hook."""


@contextmanager
def hook_outputs(modules: Sequence[Any], callback: Callable[[int, Tensor], Tensor | None]) -> Iterator[None]:
    """Call `callback(index, output)` after each of `modules`. A tensor that it returns replaces the output."""

    def hook(index: int, _module: Any, _inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return callback(index, output)
        replacement = callback(index, output[0])  # older blocks also return their cache and attention weights
        return None if replacement is None else type(output)([replacement, *output[1:]])

    with ExitStack() as stack:
        for index, module in enumerate(modules):
            stack.enter_context(module.register_forward_hook(partial(hook, index)))
        yield


@contextmanager
def patch_forward(modules: Sequence[Any], forwards: Sequence[Callable[..., Tensor]]) -> Iterator[None]:
    """Replace the `forward` of `modules` with `forwards` in the context, then restore any patch by accelerate."""
    originals = [vars(module).get("forward") for module in modules]
    try:
        for module, forward in zip(modules, forwards, strict=True):
            module.forward = forward
        yield
    finally:
        for module, original in zip(modules, originals, strict=True):
            vars(module).pop("forward", None)
            if original is not None:
                module.forward = original


def has_user_hooks(module: Any) -> bool:
    """Return whether `module` has a hook or a patched `forward` from outside the known packages."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values(), vars(module).get("forward")]  # noqa: SLF001
    module_names = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks if hook)
    return any(name.partition(".")[0] not in _KNOWN_PACKAGES for name in module_names)


def collect_block_outputs(
    model: Model, passes: Iterable[ForwardPass], prompt_count: int, progress: Progress = ignore_progress
) -> np.ndarray:
    """Run `passes`, and collect each block's output at the last token of each of `prompt_count` prompts.

    Returns:
        A float32 array of shape (prompt, layer, hidden).

    Raises:
        MeasurementError: The blocks do not form one residual stream, or an activation is not finite.
    """
    outputs: list[Tensor] = []
    captured = np.empty((prompt_count, 0, 0), dtype=np.float32)

    def record_output(layer: int, hidden: Tensor) -> None:
        if hasattr(model.config, "altup_active_idx"):  # Gemma 3n has several streams, and its blocks act on one
            hidden = hidden[model.config.altup_active_idx]
        if hidden.shape[:-1] != forward_pass.input_shape or layer != len(outputs):
            raise MeasurementError("the model's blocks do not pass on one residual stream")
        outputs.append(hidden.flatten(0, 1)[forward_pass.last_token_indices].to(model.device))
        if forward_pass.exits_early and len(outputs) == len(model.blocks):
            raise _EarlyExit

    completed = 0
    progress("capture", completed, prompt_count)
    with torch.inference_mode(), hook_outputs(model.blocks, record_output):
        for forward_pass in passes:
            with suppress(_EarlyExit):
                forward_pass.run()
            if len(outputs) != len(model.blocks):
                raise MeasurementError("the model does not run each of its blocks once")
            values = torch.stack(outputs, dim=1).float().cpu().numpy()
            outputs.clear()
            if not (is_finite := np.isfinite(values).all(axis=(0, 2))).all():
                reason = f"non-finite activations at layer {is_finite.argmin()} in {model.dtype_name}"
                raise MeasurementError(f"{reason}: the weights are damaged or need a wider dtype")
            if not captured.size:
                captured = np.empty((prompt_count, *values.shape[1:]), dtype=np.float32)
            captured[forward_pass.prompt_indices] = values
            completed += len(values)
            progress("capture", completed, prompt_count)
    return captured
