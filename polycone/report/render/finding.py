"""A renderer-independent finding, used by the HTML page, the model card and the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["neutral", "good", "warning", "not-run"]


@dataclass(frozen=True)
class NextStep:
    """Something to do, with the `command` or link that does it."""

    text: str
    command: str | None = None

    @property
    def sentence(self) -> str:
        """`text`, ending with a colon if a command follows."""
        return self.text.rstrip(".") + (":" if self.command else ".")


@dataclass(frozen=True)
class Finding:
    """The answer to `question`: a short `headline`, its `detail` and `caveat`, and bullet `points`."""

    question: str
    headline: str
    detail: str
    caveat: str = ""
    tone: Tone = "neutral"
    points: Sequence[str] = ()
    next_steps: Sequence[NextStep] = ()
