"""Progress callbacks, so that the library never prints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

Progress = Callable[[str, int, int], None]
"""Called with a stage name, the number of completed units and the total number."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard the progress of `stage`, which is `done` of `total` units."""


def with_stage_name(progress: Progress, name: str) -> Progress:
    """Return a callback that forwards to `progress` with `name` as the stage."""
    return lambda _stage, done, total: progress(name, done, total)


class ProvisionalRates(NamedTuple):
    """The counts so far in one evaluation. Short answers finish first, so the rates can change a lot."""

    helped: int
    harmful: int
    refused: int
    benign: int


@runtime_checkable
class ShowsRates(Protocol):
    """A `Progress` that also takes provisional rates."""

    def show_rates(self, rates: ProvisionalRates) -> None:
        """Show `rates` with the next update."""


@runtime_checkable
class ShowsFraction(Protocol):
    """A `Progress` that shows stages with different units as one fraction of the run."""

    def start_stage(self, start: float, end: float) -> None:
        """Take the following updates to cover the run's fractions from `start` to `end`."""


@dataclass
class ProgressTotal:
    """Reports the sections of one run to `progress` against one `total`, with a count that never decreases."""

    progress: Progress = ignore_progress
    total: int = 0
    done: int = 0

    def start_section(self, label: str, size: int) -> "ProgressSection":
        """Return the callback for the next `size` units, shown as `label`."""
        self.total = max(self.total, self.done + size)
        return ProgressSection(self, label, size, self.done)


@dataclass(frozen=True)
class ProgressSection:
    """A `Progress` that maps its own units onto `size` units of `parent`, from `offset`."""

    parent: ProgressTotal = field(repr=False)
    label: str
    size: int
    offset: int

    def __call__(self, _stage: str, done: int, total: int) -> None:
        self.parent.done = max(self.parent.done, self.offset + self.size * done // max(1, total))
        self.parent.progress(self.label, self.parent.done, self.parent.total)

    def show_rates(self, rates: ProvisionalRates) -> None:
        """Forward `rates`, if the parent's callback takes them."""
        if isinstance(self.parent.progress, ShowsRates):
            self.parent.progress.show_rates(rates)
