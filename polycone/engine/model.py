"""A network with its tokenizer, and accessors for its components."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from polycone.checkpoints.architectures import is_text_module
from polycone.checkpoints.checkpoint import Checkpoint
from polycone.core.errors import MeasurementError

Capability = Literal[
    "attention_windows",
    "prefix_tree",
    "prefix_cache",
    "logits_head",
    "padded_batching",
    "batching",
    "cache_reorder",
    "self_check",
]


class ProbeResult(NamedTuple):
    """The result of probing one capability. `status` is "error" if the probe raised an unexpected exception."""

    status: Literal["supported", "unsupported", "disabled", "error"]
    windows: list[int | None] | None = None
    """Each layer's attention window, from a successful probe that measures them."""


@dataclass(frozen=True)
class Model:
    """A loaded language model with its tokenizer."""

    checkpoint: Checkpoint
    network: Any
    tokenizer: Any
    dequantised: bool = False
    """Whether quantised weights were unpacked to a floating-point dtype."""
    stock: bool = False
    """Whether to use only transformers' own attention and `generate`."""
    capabilities: dict[tuple[object, ...], ProbeResult] = field(default_factory=dict, repr=False, compare=False)
    """Probe results, keyed by the capability and the probe's arguments."""

    @property
    def config(self) -> Any:
        """The config of the text decoder."""
        return self.network.config.get_text_config(decoder=True)

    @property
    def decoder(self) -> Any:
        """The text decoder, without the LM head."""
        return self.network.get_decoder()

    @cached_property
    def blocks(self) -> list[Any]:
        """The decoder blocks: the text `ModuleList` of compound modules with the most parameters.

        Raises:
            MeasurementError: The network has no single stack of decoder blocks.
        """
        stacks: dict[str, torch.nn.ModuleList] = {}
        for name, module in self.network.named_modules():
            is_nested = any(name.startswith(f"{parent}.") for parent in stacks)
            if isinstance(module, torch.nn.ModuleList) and is_text_module(name) and not is_nested:
                stacks[name] = module
        names = [name for name, stack in stacks.items() if stack and all(any(block.children()) for block in stack)]
        largest = max(names, key=lambda name: sum(map(torch.numel, stacks[name].parameters())), default="")
        # XLM keeps its attention layers in one list and its MLPs in another, so neither holds whole blocks.
        same_length = [name for name in names if len(stacks[name]) == len(stacks[largest]) > 1]
        has_sibling = sum(name.rpartition(".")[0] == largest.rpartition(".")[0] for name in same_length) > 1
        if not names or has_sibling or self.network.config.is_encoder_decoder:
            raise MeasurementError("the model has no single stack of decoder blocks")
        return list(stacks[largest])

    @property
    def device(self) -> torch.device:
        """The device for inputs. It is the CPU if weights are offloaded to `meta`: accelerate then moves inputs."""
        device = self.network.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype_name(self) -> str:
        """The network's dtype, such as "bfloat16"."""
        return str(self.network.dtype).removeprefix("torch.")

    @property
    def context_length(self) -> int:
        """The maximum sequence length, or `sys.maxsize` if the config sets none."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        # LongRoPE changes every position's frequencies once any prompt in a batch exceeds this length.
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        length = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", None)
        return length if length and length > 0 else sys.maxsize

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return float32 logits for the decoder's final `hidden` states. See `capabilities.supports_logits_head`."""
        # A tied head is on the embeddings' device, which may differ from the last block's.
        logits = self.network.get_output_embeddings()(hidden).float().to(hidden.device)
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        logits = logits * scale if scale != 1 else logits
        softcap = getattr(self.config, "final_logit_softcapping", None)
        return (logits / softcap).tanh() * softcap if softcap else logits
