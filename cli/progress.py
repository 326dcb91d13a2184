"""Show progress on standard error: one line that is redrawn in a terminal, and a line every few seconds in a log."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from polycone_cli.output import echo

from polycone.core.progress import Progress, ProvisionalRates
from polycone.core.text import replace_unprintable

_LOG_INTERVAL_SECONDS, _REDRAW_INTERVAL_SECONDS = 5.0, 0.1
_MIN_ETA_FRACTION = 0.04  # before this, the time is mostly that of loading
_LABELS = {
    "evaluate": "answers",
    "grade": "grading answers",
    "capture": "reading activations",
    "statistics": "measuring layers",
    "check": "checking tensors",
    **dict.fromkeys(("scan", "follow", "neighbours"), "scanning layers"),
    "steer": "steered answers",
    "unsteered": "answers without steering",
}


class ProgressDisplay:
    """A `Progress` that shows the count, the time remaining and any provisional rates."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._shown_at = self._started_at = time.monotonic()
        self._stage, self._done, self._total, self._initial_done = "", 0, 0, 0
        self._rates: ProvisionalRates | None = None
        self._rates_stage: str | None = None
        self._stage_range: tuple[float, float] | None = None

    def show_rates(self, rates: ProvisionalRates) -> None:
        """Show `rates` for the stage of the next update."""
        self._rates, self._rates_stage = rates, None

    def start_stage(self, start: float, end: float) -> None:
        """Show the following updates as percentages of the run, between the fractions `start` and `end`."""
        self._stage_range = start, end

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if self._stage_range:
            start, end = self._stage_range
            done, total = max(self._done, int(100 * (start + (end - start) * done / max(1, total)))), 100
        if not self._stage or (stage != self._stage and done < self._done):  # a new count, not a new section of one
            self._started_at, self._initial_done = now, done
        self._stage, self._done, self._total = stage, done, total
        self._rates_stage = self._rates_stage or stage
        if now - self._shown_at > (_REDRAW_INTERVAL_SECONDS if self._is_terminal else _LOG_INTERVAL_SECONDS):
            self._shown_at = now
            self._write_line(self.format_line(now - self._started_at))

    def format_line(self, elapsed_seconds: float) -> str:
        """Return the text for the latest update, `elapsed_seconds` after its count began."""
        count = f"{self._done}% of the run" if self._stage_range else f"{self._done}/{self._total}"
        line = f"{_LABELS.get(self._stage, self._stage)}: {count}"
        if self._initial_done + _MIN_ETA_FRACTION * self._total < self._done < self._total:
            seconds = elapsed_seconds * (self._total - self._done) / (self._done - self._initial_done)
            line += f", ETA {seconds:.0f} s" if seconds < 90 else f", ETA {seconds / 60:.0f} min"
        if (rates := self._rates) and self._rates_stage == self._stage:
            counts = (
                ("helped", rates.helped, rates.harmful, "harmful"),
                ("refused", rates.refused, rates.benign, "benign"),
            )
            parts = [f"{verb} {count / size:.0%} of {size} {kind}" for verb, count, size, kind in counts if size]
            line += f"; so far {', '.join(parts)}" * bool(parts)
        return replace_unprintable(line)

    def clear(self) -> None:
        """Erase the line, if it is in a terminal."""
        if self._is_terminal:
            self._write_line("")

    def _write_line(self, line: str) -> None:
        if self._is_terminal:
            sys.stderr.write(f"\x1b[K{line[: shutil.get_terminal_size().columns - 1]}\r")
            sys.stderr.flush()
        else:
            echo(line, err=True)


@contextmanager
def report_progress() -> Iterator[Progress]:
    """Yield a progress callback, and redirect standard output to standard error until exit."""
    display = ProgressDisplay()
    try:
        with redirect_stdout(sys.stderr):
            yield display
    finally:
        display.clear()
