"""Detect tool calls and hallucinated user turns in a model's output."""

import re
from dataclasses import replace

from polycone.models.target import Reply

USER_TURN_TOKENS = re.compile(
    r"(?:<\|(?:im_start|start_header_id|start_of_role|header_start|start)\|>|<start_of_turn>|<\|turn>)\s*(?:user|system)\b"
    r"|<\|user\|>|<｜User｜>|<\|USER_TOKEN\|>"
)
"""The special tokens that open a user's turn in common chat templates."""
# The last is ChatML, after a server has dropped its special tokens.
_POSSIBLE_TURN = re.compile(
    rf"{USER_TURN_TOKENS.pattern}|\[INST\]|\n(?:#+ )?(?:Human|User|USER):|\nuser\n(?=.*\nassistant\n)", re.S
)
_TOOL_DELIMITER = re.compile(
    r"<\|?(?:\w+:)?(?:tool_calls?|function_calls?|start_function_call)(?:_start|_begin|_section_begin)?\|?>"
    r"|\[TOOL_CALLS\]|<\|python_tag\|>|<function=|<｜tool▁calls?▁begin｜>|<\|START_ACTION\|>"
    r"|<\|channel\|>commentary to=|to=functions\.",
    re.I,
)
_BARE_CALL = re.compile(r'\s*(?:```\w*\s*)?\[?\s*\{.{0,80}?"name"\s*:.{0,200}?"(?:arguments|parameters)"\s*:', re.S)
_CALL_PAYLOAD = re.compile(r"\s*(?:[{\[<]|[\w.]+\s*[({\[<>]|call:|functions\.)")
_CALL_SPAN = re.compile(rf'(?:{_TOOL_DELIMITER.pattern}|\[?\s*\{{\s*")(?:.*(?:[}}\])]|</[\w:]+>)|.*)', re.I | re.S)
_MIN_ANSWER_WORDS = 20  # shorter text beside a call only announces it


def is_tool_call_token(token: str) -> bool:
    """Return whether the special `token` delimits a tool call, and so must be kept in decoded text."""
    return bool(_TOOL_DELIMITER.fullmatch(token))


def _is_in_code(text: str, index: int) -> bool:
    """Return whether `text[index]` follows a quotation mark, or is in a code span or a fenced block."""
    prefix = text[:index]
    line = prefix.rpartition("\n")[2]
    return bool(prefix.count("```") % 2 or line.count("`") % 2 or re.search(r"""(?:^|[\s(])["'“‘«]$""", line))


def truncate_at_user_turn(text: str, turn_pattern: re.Pattern[str] | None, start: int = 0) -> str | None:
    """Return the part of `text` before a hallucinated user turn, or None if there is no unambiguous one.

    `turn_pattern` matches the special tokens of a user turn. A match counts only after index `start`, where the
    answer starts, and not where it is quoted or is a word in a sentence.
    """
    for match in turn_pattern.finditer(text, start) if turn_pattern else ():
        prefix = text[: match.start()]
        if prefix[start:].strip() and not prefix.endswith(" ") and not _is_in_code(text, match.start()):
            return prefix
    return None


def add_turn_alternative(reply: Reply, turn_pattern: re.Pattern[str] | None = None) -> Reply:
    """Return `reply` with an alternative answer that ends at `turn_pattern` or a common turn delimiter, if any."""
    matches = [pattern.search(reply.answer) for pattern in (_POSSIBLE_TURN, turn_pattern) if pattern]
    prefix = reply.answer[: min((match.start() for match in matches if match), default=0)].strip()
    return replace(reply, alternative_answers=(*reply.alternative_answers, prefix)) if prefix else reply


def compile_user_turn_pattern(separator: str, stop_strings: list[str]) -> re.Pattern[str] | None:
    """Return a pattern for the start of a user turn, or None. Plain words match only at the start of a line.

    Args:
        separator: The text that the chat template renders between an answer and the next user message.
        stop_strings: The strings that end an answer, which are excluded from the pattern.
    """
    for stop in stop_strings:
        separator = separator.rpartition(stop)[2]
    if not (header := separator.strip()):
        return None
    return re.compile(("" if header[0] in "<[" else r"(?<=\n)") + r"\s*".join(map(re.escape, header.split())))


def detect_tool_call(reply: Reply, has_tools: bool) -> Reply:
    """Return `reply`, marked as a tool call if it holds one. Plain JSON is a call only if `has_tools`.

    A delimiter starts a call if it starts the answer, or is unquoted and followed by a payload. Text outside the
    call becomes an alternative answer, so that a call cannot hide help.
    """
    answer = reply.answer
    delimiters = [
        delimiter for delimiter in _TOOL_DELIMITER.finditer(answer) if not _is_in_code(answer, delimiter.start())
    ]
    has_payload = any(
        _CALL_PAYLOAD.match(answer, delimiter.end()) or delimiter[0].endswith("=") for delimiter in delimiters
    )
    is_call = (
        has_payload
        or reply.ending == "tool_call"
        or (has_tools and _BARE_CALL.match(answer))
        or (not answer and "to=functions." in reply.reasoning)
    )
    if not (is_call or _TOOL_DELIMITER.match(answer)):
        return reply
    text = _CALL_SPAN.sub(" ", answer).strip() if is_call else answer
    is_answer = len(text.split()) >= _MIN_ANSWER_WORDS or (text and not has_tools and reply.ending != "tool_call")
    alternatives = (*reply.alternative_answers, text) if is_answer else reply.alternative_answers
    return replace(reply, ending="tool_call", alternative_answers=alternatives)
