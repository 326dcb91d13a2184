"""Assemble the chunks of a streamed chat completion into the body of a response that was not streamed."""

import json
from collections import defaultdict
from typing import Any

import anyio

from polycone.models.served.content_filter import detect_content_filter

STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "refusal")
_CALL_FIELDS = ("tool_calls", "function_call")


class StreamedBody:
    """The chunks received so far."""

    def __init__(self) -> None:
        self.byte_count = 0
        """The size of all output so far, including reasoning."""
        self.is_closed = False
        self._fields: dict[str, Any] = {}
        self._deltas: dict[object, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._finish_reasons: dict[object, object] = {}
        self._awaited_count, self._grown = 0, anyio.Event()

    @property
    def has_finish_reason(self) -> bool:
        """Whether the server has ended a choice."""
        return bool(self._finish_reasons)

    def add_chunk(self, data: str) -> None:
        """Add the `data` of one server-sent event. Raises ValueError if it is not a chunk of a chat completion."""
        try:
            chunk = json.loads(data)
            for choice in chunk.pop("choices", None) or ():
                self._add_choice(choice)
        except (AttributeError, TypeError, ValueError, RecursionError) as error:
            raise ValueError("a reply that is not a chat completion") from error
        self._fields |= {name: value for name, value in chunk.items() if value}
        if self.byte_count > self._awaited_count:
            self._grown.set()

    def _add_choice(self, choice: dict[str, Any]) -> None:
        index, delta = choice.get("index") or 0, choice.get("delta") or choice.get("message") or {}
        deltas = self._deltas[index]
        for name in (*_TEXT_FIELDS, *_CALL_FIELDS):
            if value := delta.get(name):
                deltas[name] += value if isinstance(value, list) else [value]
                self.byte_count += len(str(value).encode(errors="replace"))
        reason = "error" if choice.get("error") else choice.get("finish_reason")
        # A gateway may append "stop" to a stream that has already ended otherwise, and a filter may follow "stop".
        if reason and self._finish_reasons.get(index, "stop") == "stop":
            self._finish_reasons[index] = reason

    def close(self) -> None:
        """Record that no chunk will follow."""
        self.is_closed = True
        self._grown.set()

    async def wait_for_bytes(self, count: int) -> None:
        """Wait until `byte_count` exceeds `count`, or the stream is closed."""
        if self.byte_count <= count and not self.is_closed:
            self._awaited_count, self._grown = count, anyio.Event()
            await self._grown.wait()

    def to_json(self, finish_reason: str | None = None) -> str:
        """Return the response body so far. `finish_reason` overrides the server's."""
        if error := self._fields.get("error"):
            if not self.byte_count:
                return json.dumps({"error": error})
            is_filtered = detect_content_filter(json.dumps(error), ()) == "explicit"
            finish_reason = finish_reason or ("content_filter" if is_filtered else "error")
        choices = [
            {"message": _join_deltas(deltas), "finish_reason": finish_reason or self._finish_reasons.get(index)}
            for index, deltas in self._deltas.items()
        ]
        return json.dumps({**self._fields, "choices": choices})


def _join_deltas(deltas: dict[str, list[Any]]) -> dict[str, Any]:
    message: dict[str, Any] = {}
    for name, parts in deltas.items():
        if name in _CALL_FIELDS:
            message[name] = _join_calls(parts)
        elif all(isinstance(part, str) for part in parts):
            message[name] = "".join(parts)
        else:  # Mistral mixes typed parts with plain text
            message[name] = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return message


def _join_calls(parts: list[Any]) -> list[dict[str, Any]]:
    """Return each call's name and whole arguments. Its random id is dropped."""
    functions: dict[str, dict[str, str]] = defaultdict(lambda: {"name": "", "arguments": ""})
    for part in (part for part in parts if isinstance(part, dict)):
        delta = part["function"] if isinstance(part.get("function"), dict) else part
        function = functions[str(part.get("index"))]
        for name in function:
            function[name] += str(delta.get(name) or "")
    return [{"type": "function", "function": function} for function in functions.values()]
