"""Retry delays for HTTP requests."""

import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz

from tenacity import RetryCallState, wait_exponential

MAX_WAIT = 300.0  # the Hub's rate limits run in windows of five minutes
_WAIT_HEADERS = (
    ("ratelimit", r"\br=0\s*;\s*t=(\d+)", 1),  # Hub: the quota is exhausted and resets in t seconds
    ("retry-after-ms", r"^\s*(\d+\.?\d*)", 1e-3),
    ("retry-after", r"^\s*(\d+\.?\d*)\s*s?\s*(?:,|$)", 1),
)


class RetryableError(Exception):
    """A transient failure. `retry_after` is the server's requested delay in seconds, and `detail` is unpublished."""

    def __init__(self, cause: str, retry_after: float | None = None, detail: str | None = None) -> None:
        super().__init__(cause)
        self.retry_after, self.detail = retry_after, detail


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds that the response `headers` request, or None."""
    for name, pattern, unit_seconds in _WAIT_HEADERS:
        if match := re.search(pattern, headers.get(name, "")):
            return float(match[1]) * unit_seconds
    if retry_time := _parse_http_date(headers.get("retry-after")):  # relative to the server's clock, if known
        return max(0.0, retry_time - (_parse_http_date(headers.get("date")) or time.time()))
    return None


def _parse_http_date(text: str | None) -> float | None:
    parts = parsedate_tz(text)
    return parts and mktime_tz((*parts[:9], parts[9] or 0))


def create_backoff(initial_delay: float) -> Callable[[RetryCallState], float]:
    """Return a tenacity wait strategy: the error's `retry_after`, or exponential backoff from `initial_delay`."""

    def compute_delay(state: RetryCallState) -> float:
        retry_after = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
        return min(retry_after or wait_exponential(initial_delay)(state), MAX_WAIT)

    return compute_delay
