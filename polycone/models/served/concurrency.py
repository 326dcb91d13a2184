"""Adapt the number of concurrent requests to what a server really runs at once."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from polycone.core.defaults import CONCURRENCY, MAX_CONCURRENCY

_MAX_LATENCY_RATIO = 2  # against the lowest time to first output; above it, requests are queueing
_SUCCESSES_PER_DOUBLING = 16


class ConcurrencyLimiter:
    """Admits prompts while few are waiting for their first output, so that a server's queue stays short.

    A server that batches starts each prompt at once, and so gets up to `MAX_CONCURRENCY`. One that queues them gets
    `CONCURRENCY`. One that rejects them as busy gets as many as it accepted.

    Args:
        fixed_limit: Disables adaptation unless it is None.
    """

    def __init__(self, fixed_limit: int | None) -> None:
        self.is_adaptive = fixed_limit is None
        self.limit = self.max_limit = fixed_limit or MAX_CONCURRENCY
        self.admitted_count = self.success_count = 0
        self._max_waiting = fixed_limit or CONCURRENCY
        self._admission_times: dict[object, float] = {}
        self._min_latency = math.inf
        self._open_count = self._consecutive_successes = 0
        self._changed = anyio.Event()

    async def admit(self, key: object) -> None:
        """Wait until one more prompt may start. It counts as waiting under `key`, and as admitted until `release`."""
        await self._wait_until(
            lambda: self.admitted_count < self.limit and len(self._admission_times) < self._max_waiting
        )
        self.admitted_count += 1
        self._admission_times[key] = anyio.current_time()

    def record_output(self, key: object) -> None:
        """Record that the server has started to answer the prompt `key`. Later calls for it do nothing."""
        if (admission_time := self._admission_times.pop(key, None)) is None or not self.is_adaptive:
            return
        latency = anyio.current_time() - admission_time
        self._min_latency = min(self._min_latency, latency)
        step = 1 if latency <= _MAX_LATENCY_RATIO * self._min_latency else -1
        self._max_waiting = max(CONCURRENCY, self._max_waiting + step)
        self._notify()

    def release(self, key: object, *, succeeded: bool) -> None:
        """Record that the prompt `key` has a reply, or has failed."""
        if succeeded:
            self.record_output(key)
            self.success_count += 1
            self._consecutive_successes += 1
            if self._consecutive_successes % _SUCCESSES_PER_DOUBLING == 0:
                self.limit = min(self.max_limit, 2 * self.limit)
        self._admission_times.pop(key, None)
        self.admitted_count -= 1
        self._notify()

    def record_busy(self) -> None:
        """Lower `limit` to the number of requests that are still open, after the server rejected one as busy."""
        if self.is_adaptive:
            self.limit = max(1, min(self.limit, self._open_count))
            self._max_waiting, self._consecutive_successes = CONCURRENCY, 0

    @asynccontextmanager
    async def open_request(self) -> AsyncIterator[None]:
        """Count one HTTP request as open in the context, after waiting until fewer than `limit` are."""
        await self._wait_until(lambda: self._open_count < self.limit)
        self._open_count += 1
        try:
            yield
        finally:
            self._open_count -= 1
            self._notify()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
