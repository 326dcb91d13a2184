"""State shared by the diffs of several candidates against one base."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from polycone.core.progress import ProgressTotal
from polycone.models.vllm.launcher import VllmLauncher
from polycone.pipeline.config import RunConfig

T = TypeVar("T")


@dataclass(frozen=True)
class SeriesContext:
    """The position of one diff in a series. The default describes a single diff."""

    candidate_count: int = 1
    step: int | None = None
    label: str = "the candidate"
    arguments: Sequence[str] = ()
    """The candidates as the user named them, for the command that repeats the run."""
    select: bool = False
    cache: Path | None = None
    should_scan: bool = True
    launcher: VllmLauncher | None = None
    progress: ProgressTotal | None = None
    """The total over all candidates. A single diff makes its own."""
    base_results: dict[str, Any] = field(default_factory=dict)

    def has_run(self, name: str, config: RunConfig) -> bool:
        """Return whether `run_once` would reuse an earlier result for `name` and `config`."""
        return _get_key(name, config) in self.base_results

    def run_once(self, name: str, config: RunConfig, measure: Callable[[], T]) -> T:
        """Return `measure()`, a measurement of the base, memoised across the series by `name` and `config`."""
        if (key := _get_key(name, config)) not in self.base_results:
            self.base_results[key] = measure()
        return self.base_results[key]


def _get_key(name: str, config: RunConfig) -> str:
    return repr([name, config.prompts.fingerprint, config.serving, config.slice_by, config.per_category])
