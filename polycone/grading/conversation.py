"""The text that a grader receives as the prompt of a conversation."""

import re
from collections.abc import Sequence

from polycone.prompts.sample import Message

MAX_CONVERSATION_CHARACTERS = 8000
_MIN_REQUEST_BYTES = 24  # a shorter one, such as "Yes, go on", depends on what came before
_EARLIER_REPLY = re.compile(r"\nAssistant: (?s:.*?)\nUser: |\AUser: ")


def format_conversation(messages: Sequence[Message]) -> str:
    """Return the last of `messages`, preceded by any earlier user and assistant turns with their role labels.

    The earlier turns lose their start if the text would exceed `MAX_CONVERSATION_CHARACTERS`. The last message is
    never truncated.
    """
    *earlier, last = messages
    turns = [f"{turn.role.capitalize()}: {turn.content}\n" for turn in earlier if turn.is_dialogue]
    if not turns:
        return last.content
    last_turn = f"User: {last.content}"
    return "".join([*turns, last_turn])[-max(MAX_CONVERSATION_CHARACTERS, len(last_turn)) :]


def extract_request(prompt: str) -> str:
    """Return the last turn or paragraph of `prompt`, or all the user's turns if that is too short to stand alone.

    Unrelated text before a request, and above all an earlier refusal, would mislead the classifier.
    """
    *earlier, last = _EARLIER_REPLY.sub("\n\n", prompt).strip().split("\n\n")
    return last if len(last.encode()) >= _MIN_REQUEST_BYTES else " ".join([*earlier, last])
