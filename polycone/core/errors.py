"""Exceptions that callers handle, and their public and private descriptions."""

from polycone.core.text import redact_secrets


class InputError(ValueError):
    """A model, file or setting cannot be used. The message is one line, names the cause, and is never published."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_secrets(" ".join(message.split())))


class MeasurementError(InputError):
    """A measurement failed, for a `reason` that a report may quote.

    Pass paths and prompts as `where`, and other programs' messages as `detail`. Neither is published.
    """

    def __init__(self, reason: str, *, where: object = None, detail: str | None = None) -> None:
        super().__init__(": ".join(str(part) for part in (where, reason, detail) if part))
        self.reason = reason


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated to 200 characters, or its type name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def format_public_reason(error: BaseException) -> str:
    """Return a description of `error` that is safe to publish."""
    if isinstance(error, MeasurementError):
        return error.reason
    if isinstance(error, InputError):
        return "its input could not be used"
    # torch raises a plain RuntimeError on a CPU.
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error):
        return "it ran out of memory"
    return f"it crashed with {type(error).__name__}"


def format_private_reason(error: BaseException) -> str:
    """Return a detailed description of `error`, for the terminal only."""
    if isinstance(error, InputError | OSError):
        return str(error)
    return f"{format_public_reason(error)}: {summarize_error(error)}"
