"""The interface between the runner and its stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from polycone.pipeline.config import RunConfig
from polycone.pipeline.loader import ModelLoader

T = TypeVar("T")


@dataclass(frozen=True)
class RunContext:
    """The inputs of a stage."""

    config: RunConfig
    loader: ModelLoader
    results: Mapping[str, Any] = field(default_factory=dict)
    """What the earlier stages returned, by stage name."""


@dataclass(frozen=True, kw_only=True)
class Stage(Generic[T]):
    """One measurement in a report."""

    name: str
    """The field of `Report` that stores the result."""
    result_type: type[T]
    prepare: Callable[[ModelLoader], object] = ModelLoader.load_model
    """Opens what `run` needs. It is called before any stage runs, so that bad input fails early."""
    run: Callable[[RunContext], T]
    cache_key: Callable[[RunContext], object] | None = None
    """Returns every input that determines the result, as JSON. If None, the runner caches nothing."""
    postprocess: Callable[[RunContext, T], T] = lambda _, result: result
    """Adds the parts of the result that are not cached."""
    cli_options: Callable[[RunContext], Mapping[str, object]]
    """Returns the published command-line options that reproduce the result."""
    relative_duration: int = 1
    """Its rough share of the time of a run with several stages, for the progress display."""
    in_audit: bool = False
    """Whether an audit runs this stage by default."""
