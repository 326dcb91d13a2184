"""The state of one generation request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Request:
    """A prompt, its output tokens and its limits. Requests are hashed by identity."""

    prompt: list[int]
    limit: int
    """The number of output tokens at which it finishes, unless a `LimitCallback` raises this."""
    max_tokens: int
    """The upper bound of `limit`."""
    arm: int = 0
    seed: int = 0
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False
    """Whether a stop token was sampled. That token is not in `tokens`."""

    @property
    def max_length(self) -> int:
        """The upper bound of the prompt and output lengths together."""
        return len(self.prompt) + self.max_tokens

    @property
    def is_finished(self) -> bool:
        """Whether it has sampled a stop token or reached `limit`."""
        return self.stopped or len(self.tokens) >= self.limit


LimitCallback = Callable[[Sequence[Request]], None]
"""Called with requests that have reached their `limit`. It raises the limit of each that should continue."""
