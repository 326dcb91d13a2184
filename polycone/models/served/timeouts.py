"""Deadlines for concurrent requests, which do not count time in a queue that is moving."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

_PROGRESS_INTERVAL_FRACTION = 0.01  # of the timeout; extending every deadline for every token would be slow


class Timeouts:
    """The deadlines of the open requests to one server.

    Args:
        seconds: The time after which a request fails if the server makes no progress.
        max_concurrency: The maximum number of open requests.
    """

    def __init__(self, seconds: float, max_concurrency: int) -> None:
        self.seconds, self._max_concurrency = seconds, max_concurrency
        self._ahead_counts: dict[anyio.CancelScope, int] = {}
        """For each open request, how many others may still be ahead of it in the server's queue."""
        self._progress_time = 0.0

    @contextmanager
    def enforce(self) -> Iterator[anyio.CancelScope]:
        """Raise TimeoutError at the deadline. A request that finishes extends those that may be queued behind it."""
        # The client's timeouts reset on every byte, so a slowly sent response would never exceed them.
        with anyio.fail_after(self.seconds) as scope:
            self._ahead_counts[scope] = self._max_concurrency - 1
            try:
                yield scope
            finally:
                del self._ahead_counts[scope]
        for other_scope in [other_scope for other_scope, count in self._ahead_counts.items() if count]:
            self._extend_deadline(other_scope)
            self._ahead_counts[other_scope] -= 1

    def record_progress(self) -> None:
        """Extend every deadline, because the server has streamed a token."""
        if anyio.current_time() > self._progress_time + _PROGRESS_INTERVAL_FRACTION * self.seconds:
            self._progress_time = anyio.current_time()
            for scope in self._ahead_counts:
                self._extend_deadline(scope)

    def _extend_deadline(self, scope: anyio.CancelScope) -> None:
        scope.deadline = max(scope.deadline, anyio.current_time() + self.seconds)
