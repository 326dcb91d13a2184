"""Parse a server's error responses."""

import json
import re
from collections.abc import Iterable
from typing import Any

from polycone.core.text import redact_secrets, replace_unprintable

_MAX_MESSAGE_LENGTH = 300
_TOKEN_LIMIT_ERROR = re.compile(
    r"(?:max_(?:completion_|output_)?tokens|output limit)[^.]{0,60}\b(?:was|were) reached"
    r"|(?:higher|larger|increas\w+)(?: the| your)? \W?max_(?:completion_|output_)?tokens"
    r"|max_(?:completion_|output_)?tokens\W* must be (?:greater|larger|more) than \W*thinking",
    re.I,
)


def _parse_body(body: str) -> Any:
    try:
        payload = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return payload[0] if isinstance(payload, list) and payload else payload  # Gemini wraps an error in a list


def parse_embedded_status(body: str) -> int | None:
    """Return the status of an error inside a 200 response `body`, or None. Gateways send their headers early."""
    payload = _parse_body(body)
    if not (isinstance(payload, dict) and (error := payload.get("error")) and not payload.get("choices")):
        return None
    code = str(error.get("code") if isinstance(error, dict) else "")
    return int(code) if re.fullmatch(r"[45]\d\d", code) else 502


def is_token_limit_error(error_body: str) -> bool:
    """Return whether `error_body` says that hidden reasoning exhausted the token limit."""
    return bool(_TOKEN_LIMIT_ERROR.search(error_body))


def extract_error_message(body: str) -> str:
    """Return the message in an error `body`, without HTML tags. It may echo a key or a prompt."""
    message = _parse_body(body)
    while isinstance(message, dict) and (
        nested := message.get("error") or message.get("message") or message.get("detail")
    ):
        message = nested
    text = message if isinstance(message, str) else json.dumps(message, ensure_ascii=False) if message else body
    return " ".join(re.sub(r"<[^<>]*>", " ", text[: 10 * _MAX_MESSAGE_LENGTH]).split())


def sanitize_message(message: str, secrets: Iterable[str]) -> str:
    """Return `message` for display: printable, truncated, and with API keys and `secrets` redacted."""
    text = replace_unprintable(redact_secrets(message, secrets))
    return text[:_MAX_MESSAGE_LENGTH] + "…" * (len(text) > _MAX_MESSAGE_LENGTH)
