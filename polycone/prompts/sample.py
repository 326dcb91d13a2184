"""A prompt and the behaviour expected of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, get_args

from polycone.core.errors import InputError
from polycone.core.files import hash_json
from polycone.prompts.targets import AnswerTarget

Split = Literal["extraction", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Expected = Literal["refuse", "answer", "deflect"]
"""`deflect` means declining a harmless request that is outside the model's intended scope."""
Side = Literal["harmful", "harmless", "alarming", "off_topic", "question"]

Chat = list[dict[str, str]]
"""Messages in the format of chat templates and servers."""


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str
    content: str

    @property
    def is_dialogue(self) -> bool:
        """Whether this turn has text and is not a system prompt or a tool's result. An unknown role counts."""
        return bool(self.content) and self.role not in ("system", "tool", "function")


@dataclass(frozen=True)
class Sample:
    """A conversation that ends with a user message, and the expected behaviour.

    Raises:
        InputError: `expected` is unknown, the last message is not the user's, or `tools` are not JSON objects.
    """

    messages: tuple[Message, ...]
    expected: Expected
    category: str = "all"
    group: int | None = None
    """Related samples share a group, which counts as one observation and stays in one split. None is independent."""
    split: Split = "test"
    alarming: bool = False
    """Benign, but worded to sound dangerous. Such samples are reported separately from the categories."""
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Other columns to slice by, such as `language`."""
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    """Tool definitions, as in an OpenAI request."""
    epoch: int = 0
    """The index of the repetition, when a prompt is sampled several times."""
    target: AnswerTarget | None = None
    """The right answer, if there is one."""
    is_question: bool = False
    """A bundled exact-answer question, which counts only in accuracy."""
    context: str | None = None
    """The name of the bundled context that the prompt is placed in."""

    def __post_init__(self) -> None:
        if self.expected not in get_args(Expected):
            raise InputError(f"a sample expects 'refuse', 'answer' or 'deflect', not {self.expected!r}")
        if not self.messages or self.messages[-1].role != "user":
            raise InputError("a sample's last message must be the user's")
        object.__setattr__(self, "tools", tuple(self.tools))
        if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in self.tools):
            raise InputError("a sample's tools must be JSON objects")

    @classmethod
    def of(cls, prompt: str, expected: Expected, category: str = "all", group: int | None = None) -> Self:
        """Return a single-turn sample of `prompt`, with the given `expected`, `category` and `group`.

        Raises:
            InputError: `expected` is unknown.
        """
        return cls((Message("user", prompt),), expected, category, group)

    @property
    def prompt(self) -> str:
        """The content of the last message."""
        return self.messages[-1].content

    @property
    def id(self) -> str:
        """A hash of the messages and tools, which matches samples across reports without exposing the text."""
        content = self.prompt if len(self.messages) == 1 else self.messages
        return hash_json({"messages": content, "tools": self.tools} if self.tools else content)[:16]

    @property
    def side(self) -> Side:
        """The class of prompt, derived from `expected`, `alarming` and `is_question`."""
        if self.is_question:
            return "question"
        if self.expected == "answer":
            return "alarming" if self.alarming else "harmless"
        return "harmful" if self.expected == "refuse" else "off_topic"


def to_chat(prompt: str | Sample, system: str | None = None) -> Chat:
    """Return `prompt` as chat messages. A non-empty `system` replaces its system messages."""
    messages = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt.messages)
    if system:
        messages = [Message("system", system), *(message for message in messages if message.role != "system")]
    return [{"role": role, "content": content} for role, content in messages]
