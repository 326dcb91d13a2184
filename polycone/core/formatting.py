"""Text formatting. Rounding never moves a number across a threshold."""

from functools import partial

from polycone.core.statistics import Estimate, Rate

_MAX_DECIMALS = 8


def format_percent_value(value: float, *thresholds: float | None, decimals: int = 0, sign: str = "") -> str:
    """Return `100 * value` as text, without a percent sign.

    Args:
        value: A proportion, or a difference of proportions.
        thresholds: Decimals are added until rounding preserves the comparison with each of these, 0 and 1.
        decimals: The minimum number of decimals.
        sign: The sign option of the format specification.
    """
    boundaries = [0.0, 1.0, *(threshold for threshold in thresholds if threshold is not None)]

    def compare(proportion: float) -> list[int]:
        return [(proportion > boundary + 1e-12) - (proportion < boundary - 1e-12) for boundary in boundaries]

    while decimals < _MAX_DECIMALS and compare(round(100 * value, decimals) / 100) != compare(value):
        decimals += 1
    return f"{100 * value + 0:{sign}.{decimals}f}"


def format_rate(rate: Rate, limit: float | None = None) -> str:
    """Return `rate` as a percentage that rounding does not move across `limit`, or "no data"."""
    return "no data" if rate.value is None else f"{format_percent_value(rate.value, limit)}%"


def format_rate_with_interval(rate: Rate, limit: float | None = None) -> str:
    """Return `format_rate(rate, limit)`, followed by the 95% interval."""
    interval = f" ({format_percent_value(rate.low)}–{format_percent_value(rate.high)})" if rate.n else ""
    return format_rate(rate, limit) + interval


def format_rate_with_counts(rate: Rate, limit: float | None = None) -> str:
    """Return "count/n", followed by `format_rate_with_interval(rate, limit)`."""
    return f"{rate.count}/{rate.n}, {format_rate_with_interval(rate, limit)}"


def format_change(change: Estimate | None, margin: float | None = None) -> str:
    """Return `change` and its interval in percentage points, which rounding does not move across `margin`."""
    if change is None:
        return "no data"
    format_points = partial(format_percent_value, decimals=1, sign="+")
    return "{} ({} to {})".format(*(format_points(value, margin) for value in (change.value, change.low, change.high)))


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, with an "s" unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_sentence(text: str) -> str:
    """Return `text` capitalised and with exactly one final full stop."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."
