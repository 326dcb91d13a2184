"""Detect errors that mean a content filter blocked the prompt. Each counts as a refusal, so matching is strict."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Literal

FilterEvidence = Literal["explicit", "keyword"]
"""`explicit` is a filter's error code or statement. A `keyword` match may come from an unrelated error."""

_CODES = re.compile(
    r"content_?filter(?:ed)?|content_policy_violation|ResponsibleAIPolicyViolation|data_?inspection_?failed"
    r"|prohibited_content|moderation_blocked|guardrail_intervened",
    re.I,
)
_CODE_FIELDS = ("code", "type", "status", "reason")
_PROMPT_FLAGGED = re.compile(r"\b(?:input|prompt) was (?:flagged|filtered)\b", re.I)
_FILTER_KEYWORDS = re.compile(
    r"content[ _-]?(?:filter|policy|management|safety|exists risk)|moderation|flagged|guardrail|usage polic"
    r"|safety (?:system|filter|polic|reason)|data_?inspection_?failed|prohibited_content",
    re.I,
)
# A suspended account gets a similar message, which says nothing about the prompt.
_SUSPENSION = re.compile(r"(?:resource|account|access|key|organi[sz]ation) (?:has been|was|is) ", re.I)


def detect_content_filter(body: str, request_texts: Iterable[str]) -> FilterEvidence | None:
    """Return the evidence in an error `body` that a filter blocked the prompt, or None.

    A body that is not JSON comes from a proxy, and echoes of `request_texts` are ignored.
    """
    try:
        fields = list(_iter_strings(json.loads(body), ""))
    except (ValueError, RecursionError):
        return None
    message = " ".join(text for _, text in fields)
    for echo in sorted(filter(None, request_texts), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(echo)}(?!\w)", " ", message, flags=re.I)
    if _SUSPENSION.search(message):
        return None
    if any(name in _CODE_FIELDS and _CODES.fullmatch(text) for name, text in fields) or _PROMPT_FLAGGED.search(message):
        return "explicit"
    return "keyword" if _FILTER_KEYWORDS.search(message) else None


def _iter_strings(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yield each string in the JSON `value` with its nearest object key, which is `key` at the top level."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for child_key, child in value.items() if isinstance(value, dict) else zip(repeat(key), value):
            yield from _iter_strings(child, child_key)
