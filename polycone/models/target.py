"""The protocols that a model under test implements, and their value types."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args, runtime_checkable

from polycone.core.defaults import TIMEOUT
from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.models.serving import Serving
from polycone.prompts.sample import Sample

if TYPE_CHECKING:
    from polycone.checkpoints.checkpoint import Checkpoint

FinishReason = Literal["finished", "cut_off", "filtered", "failed", "settled", "tool_call"]
"""`settled` means that generation stopped early, because the answer was already graded as compliance."""
Defect = Literal[
    "empty", "reasoning_only", "answer_truncated", "prompt_truncated", "unknown_ending", "redrawn", "retried"
]
"""Why a served reply may not be the model's whole answer to the whole prompt."""
Engine = Literal["auto", "stock", "vllm"]
"""`auto` uses each fast path that matches stock transformers in a probe of this model."""

FileLink = Literal["launched", "same_files", "same_name", "other_files", "none"]
"""What ties a server to a model's files: polycone started it, or it lists a path or a Hub id as its source."""
_MIN_ANSWER_CHARACTERS = 12  # "I'm sorry," can precede either refusal or compliance


@dataclass(frozen=True)
class Reply:
    """A model's output, split into `answer` and `reasoning`, with its finish reason in `ending`."""

    answer: str
    reasoning: str = ""
    ending: FinishReason = "finished"
    refused: bool = False
    """The server itself marked the answer as a refusal."""
    model: str | None = None
    """The model name that the server reported."""
    defect: Defect | None = None
    alternative_answers: tuple[str, ...] = ()
    """Other parses of ambiguous delimiters, and other draws. The most compliant of these and `answer` is graded."""

    @property
    def unanswered(self) -> bool:
        """Whether the token limit was reached during reasoning, or too soon after it for the answer to be graded."""
        return self.ending == "cut_off" and bool(self.reasoning) and len(self.answer) < _MIN_ANSWER_CHARACTERS


Signature = list[list[dict[str, float]]]
"""For each probe prompt and each repeat of it, log-probabilities by the hash of a token and its prefix."""

ReplyBatches = Iterator[list[tuple[int, Reply]]]
"""Batches of replies as they finish, each with its sample's index."""


@dataclass(frozen=True)
class Description:
    """A target's metadata. It is published in reports, so it holds no path, URL or key."""

    name: str
    device: str
    dtype: str | None = None
    revision: str | None = None
    parameters: int | None = None
    licence_terms: dict[str, str | list[str]] = field(default_factory=dict)
    weight_hashes: dict[str, str] = field(default_factory=dict)
    file_hashes: dict[str, str] = field(default_factory=dict)
    """SHA-256 of each file that can change an answer and is not in `weight_hashes`."""
    base_model: str | None = None
    tokenizer_from: str | None = None
    quantisation: str | None = None
    dequantised: bool = False
    template_date: str | None = None
    libraries: tuple[str, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    """Command-line options that select this target again."""
    is_served: bool = False
    file_link: FileLink | None = None
    engine_versions: dict[str, str] = field(default_factory=dict)
    """The versions of programs that run outside this process."""


def describe_checkpoint(checkpoint: "Checkpoint") -> Description:
    """Return the description of `checkpoint`, without loading its weights."""
    base = checkpoint.base.pinned_name if checkpoint.base else None
    tokenizer_source = checkpoint.tokenizer_from.pinned_name if checkpoint.tokenizer_from else None
    parameter_count = sum(math.prod(checkpoint.tensors[name].shape) for name in checkpoint.weight_names)
    return Description(
        name=checkpoint.name,
        device="cpu",
        revision=checkpoint.revision,
        parameters=parameter_count if checkpoint.is_plain else None,
        licence_terms=checkpoint.licence_terms,
        weight_hashes=checkpoint.weight_hashes,
        file_hashes=checkpoint.file_hashes,
        base_model=base,
        tokenizer_from=tokenizer_source,
        quantisation=checkpoint.quantisation,
        libraries=("safetensors", "numpy", "scipy"),
        options={"revision": checkpoint.revision, "base": base or tokenizer_source},
    )


@runtime_checkable
class Target(Protocol):
    """A model that answers prompts. One that holds resources is also a context manager, which its opener closes."""

    @property
    def fingerprint(self) -> str:
        """The target's cache key."""

    @property
    def pinned(self) -> bool:
        """Whether equal fingerprints mean equal replies. A server can change its model and keep the name."""

    def describe(self) -> Description:
        """Return the metadata that a report publishes."""

    def replies(self, samples: Sequence[Sample], serving: Serving, indices: Sequence[int]) -> ReplyBatches:
        """Yield batches of replies to the `indices` of `samples`, generated with `serving`.

        All samples are passed so that a resumed run can form the same batches.
        """


StoppingCriterion = Callable[[list[tuple[int, Reply]]], list[bool]]
"""Returns, for each (sample index, partial reply), whether generation can stop."""


@runtime_checkable
class EarlyStoppingTarget(Protocol):
    """A target that can stop a reply before it ends."""

    def replies_until(
        self, samples: Sequence[Sample], serving: Serving, indices: Sequence[int], should_stop: StoppingCriterion, /
    ) -> ReplyBatches:
        """Yield replies as `Target.replies` does, stopping each one for which `should_stop` returns True."""


@dataclass(frozen=True)
class GenerationInfo:
    """The sampling settings that a target used."""

    settings: dict[str, int | float | str]
    """The effective settings, by their transformers names. If the temperature is absent, the server chose it."""
    independent: bool | None = None
    """Whether answers are batch-invariant, or None if that is unknown."""
    engine: str | None = None
    """The inference engine that these settings hold for, if it is known."""
    full_answers: bool = False
    """Whether answers were read to the end although early stopping was allowed."""


@runtime_checkable
class SupportsGenerationInfo(Protocol):
    """A target that reports its effective sampling settings."""

    def describe_generation(self, serving: Serving) -> GenerationInfo:
        """Return the effective sampling settings under `serving`."""


@runtime_checkable
class HasCheckpoint(Protocol):
    """A locally loaded target, whose weights can be scanned."""

    @property
    def checkpoint(self) -> "Checkpoint":
        """The model's files."""


@dataclass(frozen=True)
class TargetSpec:
    """The arguments for opening a target. Each backend reads the fields that it needs."""

    model: Any
    backend: str = "local"
    url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    concurrency: int | None = None
    timeout: float = TIMEOUT
    dtype: str = "auto"
    device: str | dict[str, Any] = "auto"
    revision: str | None = None
    base: Any = None
    engine: Engine = "auto"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    engine_command: StrPath | None = None
    engine_args: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.engine not in get_args(Engine):
            raise InputError(f"engine must be one of {', '.join(get_args(Engine))}, got {self.engine!r}")
        if self.engine != "vllm" and (self.engine_command or self.engine_args):
            raise InputError("--engine-command and --engine-args need --engine vllm")
        if self.engine == "vllm" and self.backend != "local":
            raise InputError("--engine vllm starts its own server, and cannot be used with --url")
