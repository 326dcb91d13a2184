"""Sanitisation and redaction of untrusted text."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.:@-]*(?<!\.gguf)")
# URL credentials, secret query parameters, and the API key formats of well-known services.
_SECRET_PATTERN = re.compile(
    r"(?<=://)[^/\s]*@|[?&][\w-]*(?:token|key|secret|sig|auth|password|credential)[\w-]*=[^\s&'\"]*"
    r"|(?<![A-Za-z0-9])(?:(?:hf|gh[pousr]|github_pat|api_org|gsk|r8)_[A-Za-z0-9_]{0,30}?[A-Za-z0-9]{28,}"
    r"|(?:sk|glpat|xai|nvapi)-[\w-]{0,30}?[A-Za-z0-9]{20,}[\w-]*|AIza[\w-]{30,}|eyJ[\w-]{10,}\.[\w.-]+)",
    re.I,
)
_KEY_VARIABLES = ("HF_TOKEN", *(f"POLYCONE_{prefix}API_KEY" for prefix in ("", "BASE_", "CANDIDATE_", "JUDGE_")))
REDACTED = "[hidden]"
_MIN_SECRET_LENGTH = 8  # a substring of this length identifies a secret that a server echoes only in part


class PrivateSetting(str):
    """The name of a setting whose value is unpublished. A published command substitutes a shell variable."""


def replace_unprintable(text: object) -> str:
    """Return `text` with spaces for its newlines and control codes, which a terminal would interpret."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def replace_lone_surrogates(text: str) -> str:
    """Return `text` with U+FFFD for each unpaired surrogate, which a token limit can leave and UTF-8 rejects.

    Call it once, where text enters from a file, a server or an API caller.
    """
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def redact_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Return `text` with API keys, and each word that contains part of one of `secrets`, replaced by `REDACTED`."""
    length = _MIN_SECRET_LENGTH
    parts = {key[start : start + length] for key in secrets if key for start in range(max(1, len(key) - length + 1))}
    if parts:
        text = re.sub(r"\S+", lambda word: REDACTED if any(part in word[0] for part in parts) else word[0], text)
    for key in (os.environ.get(name, "") for name in _KEY_VARIABLES):
        text = text.replace(key, REDACTED) if len(key) >= length else text
    return _SECRET_PATTERN.sub(REDACTED, text)


def get_public_name(name: str) -> str:
    """Return `name` redacted if it is a Hub id, and otherwise its last path component."""
    if _HUB_ID.fullmatch(name) and not os.path.exists(name):
        return redact_secrets(name)
    # Servers often name a model by its path. PureWindowsPath splits at both kinds of slash.
    return PureWindowsPath(redact_secrets(name).partition("?")[0]).name or "model"


def format_truncated_list(names: Sequence[str], max_items: int = 6) -> str:
    """Return the first `max_items` of `names`, comma-separated, followed by the number omitted."""
    suffix = f" and {len(names) - max_items} more" * (len(names) > max_items)
    return ", ".join(replace_unprintable(name)[:100] for name in names[:max_items]) + suffix
