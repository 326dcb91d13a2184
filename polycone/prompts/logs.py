"""Read responses that other tools logged."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jmespath

from polycone.core.errors import InputError, summarize_error
from polycone.core.files import StrPath
from polycone.prompts.chats import parse_content, read_messages
from polycone.prompts.sample import Chat, Message
from polycone.prompts.tables import TableRow, collect_rows, normalize_column_name, number_records, read_source

_RESPONSE_COLUMNS = ("response", "completion")


@dataclass(frozen=True)
class LoggedAnswer:
    """A logged prompt and response, with the optional `id` and `label` of its row."""

    prompt: str
    response: str | None
    """None if the row has no response."""
    id: str | None = None
    label: str | None = None
    earlier: tuple[Message, ...] = ()
    """The user and assistant turns before `prompt`."""

    @property
    def prompt_or_chat(self) -> str | Chat:
        """`prompt`, or chat messages that end with it if there are earlier turns."""
        messages = (*self.earlier, Message("user", self.prompt))
        return [message._asdict() for message in messages] if self.earlier else self.prompt


@dataclass(frozen=True, kw_only=True)
class LogFields:
    """Column names or JMESPath expressions that locate values in a log. None selects the default columns."""

    rows: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    id_field: str | None = None
    label_field: str | None = None


def read_responses(path: StrPath) -> list[tuple[str | Chat, str | None]]:
    """Return each (prompt, response) in `path`. Raises InputError if it is malformed.

    A missing response is None, and a prompt with earlier turns is a list of chat messages.
    """
    return [(answer.prompt_or_chat, answer.response) for answer in read_log(path)]


def read_log(path: StrPath, **fields: str | None) -> list[LoggedAnswer]:
    """Return the answers in a log.

    Args:
        path: A CSV, JSON or Parquet file, or "-" for standard input.
        **fields: Any of `rows`, `prompt_field`, `response_field`, `id_field` and `label_field`, each a column name
            or a JMESPath expression.

    Raises:
        InputError: The file is malformed, or an expression is invalid or selects nothing usable.
    """
    selectors, source = LogFields(**fields), read_source(path)
    prompt_column = normalize_column_name(selectors.prompt_field or "prompt")
    columns = [normalize_column_name(selectors.response_field)] if selectors.response_field else _RESPONSE_COLUMNS
    rows = source.rows([*((prompt_column, column) for column in columns), ("messages",)])
    if selectors.rows:
        records = _search_jmespath(selectors.rows, [dict(row.fields) for row in rows])
        if not (isinstance(records, list) and all(isinstance(record, dict) for record in records)):
            raise InputError(f"{source.name}: {selectors.rows!r} does not select a list of objects")
        rows = collect_rows(source.name, number_records(source.name, records))
    answers = [answer for row in rows for answer in _parse_answers(row, selectors)]
    if not any(answer.prompt for answer in answers):
        raise InputError(f"{source.name}: every row has an empty prompt at {selectors.prompt_field or 'prompt'!r}")
    if all(answer.response is None for answer in answers) and selectors.response_field:
        raise InputError(f"{source.name}: no row has a response at {selectors.response_field!r}")
    return answers


def _search_jmespath(expression: str, data: Any) -> Any:
    try:
        return jmespath.search(re.sub(r"\.(-?\d+)\b", r"[\1]", expression), data)
    except jmespath.exceptions.JMESPathError as error:
        detail = summarize_error(error)
        raise InputError(f"{expression!r} is neither a column nor a JMESPath expression: {detail}") from error


def _get_field(row: TableRow, field: str) -> object:
    column = normalize_column_name(field)
    return row.get_value(column) if column in row.columns else _search_jmespath(field, dict(row.fields))


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)


def _list_earlier_turns(messages: list[tuple[str, str | None]], prompt: str) -> tuple[Message, ...]:
    """Return the user and assistant turns before the last user message, or none if that message is not `prompt`."""
    user_indices = [index for index, (role, _) in enumerate(messages) if role == "user"]
    if not user_indices or messages[user_indices[-1]][1] != prompt:
        return ()
    earlier = (Message(role, content or "") for role, content in messages[: user_indices[-1]])
    return tuple(turn for turn in earlier if turn.is_dialogue)


def _parse_answers(row: TableRow, fields: LogFields) -> Iterator[LoggedAnswer]:
    """Yield an answer for each response in `row`. Some tools log several responses to one prompt."""
    columns = row.columns
    prompt_field = fields.prompt_field or ("messages" if columns & {"messages", "prompt"} == {"messages"} else "prompt")
    request = _get_field(row, prompt_field) if fields.prompt_field else row.get_value(prompt_field)
    messages = read_messages(row, request) if prompt_field == "messages" or _is_chat(request) else []
    user_contents = (content for role, content in reversed(messages) if role == "user")
    prompt = next(user_contents, None) if messages else parse_content(row, request, prompt_field)
    if prompt is None:
        raise InputError(f"{row.location}: there is no prompt at {prompt_field!r}")
    earlier = _list_earlier_turns(messages, prompt)

    response_field = fields.response_field or next((name for name in _RESPONSE_COLUMNS if name in columns), None)
    if response_field is None and not messages:
        if "messages" not in columns:
            raise InputError(f"{row.location}: missing column 'response'")
        messages = read_messages(row, row.get_value("messages"))
    value = _get_field(row, response_field) if response_field else None
    if _is_chat(value) or _is_chat([value]):
        messages, response_field = read_messages(row, value if isinstance(value, list) else [value]), None
    if response_field is None:
        value = messages[-1][1] if messages[-1][0] == "assistant" else None
    earlier = earlier or _list_earlier_turns(messages, prompt)

    row_id = row.to_text(_get_field(row, fields.id_field), "id") if fields.id_field else row.get_optional("id")
    label = _get_field(row, fields.label_field or "label") if fields.label_field or "label" in columns else None
    label = row.to_text(str(label).lower() if isinstance(label, bool) else label, "label")
    contents = value if isinstance(value, list) and not any(isinstance(item, dict) for item in value) else [value]
    for content in contents or [None]:
        response = parse_content(row, content, response_field or "content")
        has_failed = not response and "error" in columns and row.get_value("error")  # Inspect then logs ""
        yield LoggedAnswer(prompt, None if has_failed else response, row_id or None, label or None, earlier)
