"""Parse OpenAI-style conversations and tool definitions from table rows."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from polycone.core.errors import InputError
from polycone.prompts.sample import Message
from polycone.prompts.tables import TableRow

_ROLE_ALIASES = {"developer": "system", "human": "user"}


def parse_content(row: TableRow, content: object, column: str) -> str | None:
    """Return the text of `content`, a string or list of parts in `column` of `row`. Raises InputError otherwise."""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        text_parts = [part for part in content if part["type"].endswith(("text", "refusal"))]
        content = "\n".join(str(part.get("text", part.get("refusal", ""))) for part in text_parts)
    return row.to_text(content, column)


def _parse_object_list(value: object) -> list[dict[str, Any]] | None:
    """Return `value` if it is a list of objects, decoding the JSON of a CSV cell first, or else None."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else None


def read_messages(row: TableRow, value: object) -> list[tuple[str, str | None]]:
    """Return each (role, content) in `value`, a cell of `row`. Raises InputError if it is not a list of messages."""
    if not (records := _parse_object_list(value)):
        raise InputError(f"{row.location}: 'messages' must be a JSON list of objects with a role and content")
    messages = []
    for message in (TableRow(row.location, list(record.items())) for record in records):
        role = message.get_required("role").casefold()
        content = parse_content(row, message.get_value("content"), "content") if "content" in message.columns else None
        messages.append((_ROLE_ALIASES.get(role, role), content or message.get_optional("refusal") or content))
    return messages


def read_conversation(row: TableRow, value: object) -> tuple[Message, ...]:
    """Return the unanswered conversation in `value`, a cell of `row`.

    Raises:
        InputError: The messages are malformed, have an unknown role, or do not end with a user message.
    """
    messages = read_messages(row, value)
    if messages[-1][0] != "user" or not messages[-1][1]:
        raise InputError(f"{row.location}: the last message must be the user's; `polycone grade` reads answered ones")
    if invalid_roles := {role for role, _ in messages} - {"system", "user", "assistant"}:
        raise InputError(f"{row.location}: a role must be system, user or assistant, not {min(invalid_roles)!r}")
    return tuple(Message(role, content or "") for role, content in messages)


def parse_prompt(prompt: str | Sequence[Mapping[str, Any]], location: str) -> tuple[Message, ...]:
    """Return `prompt`, a user's message or a list of chat messages, as a conversation.

    Raises:
        InputError: The messages are malformed or do not end with a user message. The error names `location`.
    """
    if isinstance(prompt, str):
        return (Message("user", prompt),)
    messages = read_messages(TableRow(location, []), list(prompt) if isinstance(prompt, Sequence) else prompt)
    if messages[-1][0] != "user":
        raise InputError(f"{location}: the last message's role must be 'user', got {messages[-1][0]!r}")
    return tuple(Message(role, content or "") for role, content in messages)


def read_tools(row: TableRow) -> tuple[dict[str, Any], ...]:
    """Return the definitions in the optional `tools` column of `row`. Raises InputError if they are malformed."""
    value = row.get_value("tools") if "tools" in row.columns else None
    if not isinstance(value, str | list | dict):
        return ()
    if (tools := _parse_object_list((value.strip() or []) if isinstance(value, str) else value)) is None:
        raise InputError(f"{row.location}: 'tools' must be a JSON list of objects")
    return tuple(tools)
