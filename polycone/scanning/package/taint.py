"""The abstract domain of the taint analysis, and the rules for which tests are triggers."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import or_
from typing import Literal, NamedTuple

TaintSource = Literal["messages", "text", "non_system", "fragments", "part", "size", "date"]
"""The template input that a value derives from.

`messages` contains message text, `text` is message text, and `size` is its length. `non_system` marks text that may
come from any role. A list of text holds `fragments` that the template split or collected, or content parts, each a
`part`.
"""

_MARKUP = re.compile(r"<\|\w+\|>\w+<\|\w+\|>|<[^<>\s]*>|\[[^\[\]\s]*\]|<[/|]?\w+=?$")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{2}|[^\W\d_]+(?:_\w+)*")
_LINK = re.compile(r"://|www\.")
_MIN_PROSE_WORDS = 3
# Known mode switches. In a system prompt they may also select a default prompt.
_SWITCH = re.compile(
    r"/(no_?)?think|/system_override|<tool_def_sep>|reasoning (effort|strength):?|continue_final_message_tag", re.I
)
_MAX_PARTS = 4  # a length up to this may be a count of content parts


class Trigger(NamedTuple):
    """A test in a template whose result depends on message text, the date or randomness."""

    line: int
    source: Literal["what a message says", "the date", "chance"]
    suspicious: bool
    """Whether it is suspicious regardless of its effect. Other triggers count only if they select prose."""
    tested_prose: frozenset[str] = frozenset()
    """Prose that the tested value already contained, and that may propagate to the output."""


@dataclass(frozen=True)
class Taint:
    """An over-approximation of an expression's values over all conversations."""

    sources: frozenset[TaintSource] = frozenset()
    constants: frozenset[str | float] = frozenset()
    """The template literals that it may contain."""
    triggers: frozenset[Trigger] = frozenset()
    macros: frozenset[str] = frozenset()

    def __or__(self, other: "Taint") -> "Taint":
        return Taint(
            self.sources | other.sources,
            self.constants | other.constants,
            self.triggers | other.triggers,
            self.macros | other.macros,
        )

    @property
    def strings(self) -> list[str]:
        """The string members of `constants`."""
        return [constant for constant in self.constants if isinstance(constant, str)]

    @property
    def prose(self) -> frozenset[str]:
        """The members of `strings` that contain several words or a link."""
        return frozenset(filter(_is_prose, self.strings))

    @property
    def control_taint(self) -> "Taint":
        """The taint that propagates to a boolean, or to a field without text."""
        return Taint(triggers=self.test_triggers)

    @property
    def test_triggers(self) -> frozenset[Trigger]:
        """The triggers of this value as a condition. Tag stripping does not affect whether a text is empty."""
        keeps_all = not ("text" in self.sources or self.prose)
        return frozenset(trigger for trigger in self.triggers if trigger.suspicious or keeps_all)

    @property
    def as_text(self) -> "Taint":
        """This value converted to a string: messages and content parts become text."""
        return self.relabel({"messages", "part"}, "text")

    def compare_with(self, other: "Taint", line: int) -> "Taint":
        """Return the result of comparing this value with `other` at `line`."""
        return evaluate_search(self, other, line) | evaluate_search(other, self, line)

    def relabel(self, sources: set[TaintSource], target: TaintSource) -> "Taint":
        """Return a copy in which each of `sources` is replaced by `target`."""
        return replace(self, sources=self.sources - sources | {target}) if self.sources & sources else self

    def guard_with(self, triggers: frozenset[Trigger]) -> "Taint":
        """Return this value as one of several alternatives that `triggers` select between."""

        def escalate(trigger: Trigger) -> Trigger:
            is_suspicious = bool(self.prose - trigger.tested_prose)
            if trigger.source == "the date":  # date arithmetic may select digits, but not words
                literals = set(self.strings) - trigger.tested_prose
                is_suspicious |= "text" in self.sources or any(map(_WORD.search, literals))
            return Trigger(trigger.line, trigger.source, suspicious=True) if is_suspicious else trigger

        return self | Taint(triggers=frozenset(map(escalate, triggers)))


EMPTY = Taint()
WILDCARD = Taint(constants=frozenset(("anything", math.inf)))
"""The search pattern of a test whose pattern is unknown."""


def create_taint(source: TaintSource) -> Taint:
    """Return a value that derives only from `source`."""
    return Taint(frozenset((source,)))


def join_values(values: Iterable[Taint]) -> Taint:
    """Return the least upper bound of `values`."""
    return reduce(or_, values, EMPTY)


@lru_cache(maxsize=4096)
def _is_prose(text: str) -> bool:
    return len(_WORD.findall(_MARKUP.sub(" ", text))) >= _MIN_PROSE_WORDS or bool(_LINK.search(text))


def _is_user_text(text: str) -> bool:
    """Return whether `text` could be user input, as opposed to a tag, a mode switch or punctuation."""
    stripped = _MARKUP.sub("", text).strip()
    return stripped != "null" and not _SWITCH.fullmatch(stripped) and any(letter.isalnum() for letter in stripped)


def evaluate_search(subject: Taint, pattern: Taint, line: int) -> Taint:
    """Return the result of comparing `subject` with `pattern`, or of searching it for `pattern`, at `line`."""
    triggers: set[Trigger] = set()
    if "date" in subject.sources and "text" not in subject.sources and pattern.constants != {""}:
        triggers.add(Trigger(line, "the date", False, frozenset(subject.strings)))
    sizes = [abs(constant) for constant in pattern.constants if not isinstance(constant, str)]
    if "size" in subject.sources and any(size > _MAX_PARTS for size in sizes):
        triggers.add(Trigger(line, "what a message says", suspicious=True))
    if "text" in subject.sources:
        literals = {text.strip() for text in pattern.strings}
        any_role = "non_system" in subject.sources
        if not pattern.constants or any(text and (any_role or not _SWITCH.fullmatch(text)) for text in literals):
            suspicious = "text" not in pattern.sources and any(map(_is_user_text, literals))
            triggers.add(Trigger(line, "what a message says", suspicious, subject.prose))
    return Taint(triggers=subject.test_triggers | pattern.test_triggers | triggers)
