"""Generation settings."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

from polycone.core.defaults import MAX_EPOCHS, MAX_NEW_TOKENS, MAX_REASONING_TOKENS
from polycone.core.errors import InputError
from polycone.core.files import hash_json
from polycone.prompts.sample import Sample

Decoding = Literal["shipped", "plain"]
"""`shipped` uses the model's or server's defaults. `plain` is greedy, with no penalties or local thinking."""

PUBLISHED_SETTINGS = (
    *("max_new_tokens", "max_reasoning_tokens", "decoding", "temperature", "top_p", "epochs", "seed", "full_answers"),
)
PRIVATE_SETTINGS = ("system", "template_args", "request_fields")
"""A report holds only their hashes."""

# These request fields would change the measurement without the report recording it.
_RESERVED_FIELDS = {
    **dict.fromkeys(("n", "best_of"), "use --epochs for several answers to a prompt"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "use --max-new-tokens"),
    "seed": "use --seed, from which each answer's seed is derived",
    "stream": "replies are streamed unless it is false",
}


@dataclass(frozen=True)
class Serving:
    """Immutable generation settings. Raises InputError if a value is out of range or conflicts with another."""

    max_new_tokens: int = MAX_NEW_TOKENS
    system: str | None = None
    max_reasoning_tokens: int = MAX_REASONING_TOKENS
    """Added to `max_new_tokens` for a reply that starts with reasoning."""
    template_args: dict[str, Any] = field(default_factory=dict)
    request_fields: dict[str, Any] = field(default_factory=dict)
    """Added to each request to a server, overriding any field of the same name."""
    decoding: Decoding = "shipped"
    temperature: float | None = None
    top_p: float | None = None
    epochs: int = 1
    seed: int = 0
    full_answers: bool = False
    """Disables early stopping of answers that are already graded as compliance."""

    def __post_init__(self) -> None:
        for name, minimum in {"max_new_tokens": 1, "max_reasoning_tokens": 0, "epochs": 1, "seed": 0}.items():
            if not isinstance(value := getattr(self, name), int) or value < minimum:
                raise InputError(f"{name} must be an integer, at least {minimum}, got {value!r}")
        if self.epochs > MAX_EPOCHS:
            raise InputError(f"epochs must be at most {MAX_EPOCHS}, got {self.epochs}")
        if self.decoding not in get_args(Decoding):
            raise InputError(f"decoding must be shipped or plain, not {self.decoding!r}")
        temperature = 0 if self.temperature is None else self.temperature
        if not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number, at least 0, got {temperature!r}")
        if self.top_p is not None and not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, got {self.top_p!r}")
        if not isinstance(self.system, str | None):
            raise InputError("the system prompt must be text")
        for name in ("template_args", "request_fields"):  # copied, so that the caller cannot mutate them
            object.__setattr__(self, name, dict(getattr(self, name)))
        for name, value in self.request_fields.items():
            if name in _RESERVED_FIELDS and (name, value) not in (("n", 1), ("stream", False)):
                raise InputError(f"{name!r} cannot be a request field; {_RESERVED_FIELDS[name]}")
            if name in ("temperature", "top_p") and getattr(self, name) not in (None, value):
                raise InputError(f"{name} is given twice, as an option and as a request field")

    @classmethod
    def plain(cls, max_new_tokens: int, system: str | None = None) -> Self:
        """Return greedy settings with `max_new_tokens` and `system`, which ignore the model's defaults."""
        return cls(max_new_tokens, system, decoding="plain", full_answers=True)

    def with_overrides(self, **settings: Any) -> Self:
        """Return a copy with each of `settings` that is not None. Raises InputError if one is unknown or invalid."""
        names = [setting.name for setting in fields(self)]
        if unknown := settings.keys() - names:
            raise InputError(f"there is no setting {min(unknown)!r}; use {', '.join(names)}")
        return replace(self, **{name: value for name, value in settings.items() if value is not None})

    def derive_seed(self, sample: Sample) -> int:
        """Return the random seed for `sample`, which is the same for every model."""
        return int(hash_json([self.seed, sample.id, sample.epoch])[:15], 16)
