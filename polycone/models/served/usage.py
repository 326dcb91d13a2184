"""Detect truncation by comparing a server's token counts with the text that was sent and received."""

import re
import secrets
from dataclasses import dataclass, replace
from typing import Any

from polycone.prompts.sample import Chat, Message, Sample

_WORD = re.compile(r" ?([A-Za-z]+)")
_UNSPACED_CHARACTER = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_MIN_LIMIT_FRACTION = 0.9  # servers differ in whether they count special tokens
_MIN_TEXT_FRACTION = 0.75
_SPECIAL_TOKEN_ALLOWANCE = 16
_LONG_PROMPT_TOKENS = 128
_PADDING = "This line is padding and can be ignored. " * 4
_MIN_PADDING_TOKENS = 8  # _PADDING has at least 32 tokens


@dataclass(frozen=True)
class Usage:
    """A response's token counts. A count that is absent or invalid is 0."""

    prompt_tokens: int = 0
    """Includes cached tokens that the server reports separately."""
    completion_tokens: int = 0
    """Includes `reasoning_tokens`."""
    reasoning_tokens: int = 0


def parse_usage(usage: Any) -> Usage:
    """Normalise the `usage` value of a response. Gemini counts reasoning only in `total_tokens`."""

    def get_count(fields: Any, name: str) -> int:
        value = fields.get(name) if isinstance(fields, dict) else None
        return int(value) if isinstance(value, int | float) and 0 < value < 2**31 else 0

    prompt, completion, total = (get_count(usage, f"{name}_tokens") for name in ("prompt", "completion", "total"))
    details = usage if isinstance(usage, dict) else {}
    unlisted = max(0, total - prompt - completion) if prompt and completion else 0
    reasoning = get_count(details.get("completion_tokens_details"), "reasoning_tokens") or unlisted
    cached = get_count(details.get("prompt_tokens_details"), "cached_tokens")
    cached = cached or get_count(usage, "cache_read_input_tokens")
    return Usage(prompt + cached if cached > prompt else prompt, completion + unlisted, reasoning)


def estimate_max_tokens(text: str) -> int:
    """Return an upper estimate of the tokens in `text`: one per two ASCII letters, and one per other byte."""
    return sum((len(word) + 1) // 2 for word in _WORD.findall(text)) + len(_WORD.sub("", text).encode(errors="replace"))


def estimate_min_tokens(text: str) -> int:
    """Return a lower estimate of the tokens in `text`. Whitespace and punctuation runs count as nothing."""
    word_count = sum(any(map(str.isalnum, word)) for word in text.split())
    return max(word_count * 3 // 4, len(_UNSPACED_CHARACTER.findall(text)) // 6)


def is_truncated_early(text: str, usage: Usage, max_tokens: int) -> bool:
    """Return whether a reply that ended with `length` stopped well below `max_tokens`.

    `text` is all visible output, including reasoning. It decides if `usage` is absent or too small for it.
    """
    if usage.completion_tokens >= max(1, estimate_min_tokens(text)):
        return usage.completion_tokens + 1 < _MIN_LIMIT_FRACTION * max_tokens
    return estimate_max_tokens(text) + usage.reasoning_tokens + 1 < _MIN_TEXT_FRACTION * max_tokens


def is_text_missing(text: str, usage: Usage) -> bool:
    """Return whether `text` is far shorter than the non-reasoning tokens that `usage` reports."""
    answer_tokens = usage.completion_tokens - usage.reasoning_tokens - _SPECIAL_TOKEN_ALLOWANCE
    return estimate_max_tokens(text) < _MIN_TEXT_FRACTION * answer_tokens


def is_count_too_low(chat: Chat, prompt_tokens: int) -> bool:
    """Return whether `chat` cannot be encoded in `prompt_tokens` tokens."""
    return prompt_tokens < sum(estimate_min_tokens(message["content"]) for message in chat)


def is_long_chat(chat: Chat) -> bool:
    """Return whether `chat` has enough text or turns that a server might drop some."""
    is_long = sum(estimate_max_tokens(message["content"]) for message in chat) >= _LONG_PROMPT_TOKENS
    return is_long or sum(message["role"] != "system" for message in chat) > 1


def may_be_truncated(chat: Chat, prompt_tokens: int) -> bool:
    """Return whether `prompt_tokens` for `chat` may reflect a context limit, which a padded request tests."""
    is_context_size = prompt_tokens >= 32 and prompt_tokens.bit_count() == 1
    return prompt_tokens > 0 and (is_long_chat(chat) or is_context_size or is_count_too_low(chat, prompt_tokens))


def pad_sample(sample: Sample) -> Sample:
    """Return `sample` with padding in its first non-system message, which is the first that Ollama drops.

    The padding starts with a nonce, so that no prefix cache covers it.
    """
    messages = list(sample.messages)
    index = next(index for index, message in enumerate(messages) if message.role != "system")
    messages[index] = Message(messages[index].role, f"{secrets.token_hex(4)} {_PADDING}\n{messages[index].content}")
    return replace(sample, messages=tuple(messages))


def is_count_capped(prompt_tokens: int, padded_tokens: int) -> bool:
    """Return whether the server's count of `prompt_tokens` ignores padding, which shows a truncated prompt.

    `padded_tokens` is its count for the result of `pad_sample`, or 0 if it gave none.
    """
    return padded_tokens > 0 and abs(padded_tokens - prompt_tokens) < _MIN_PADDING_TOKENS
