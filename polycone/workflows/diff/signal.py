"""Measure the refusal signal of a diff. It decides nothing, so a failure is recorded only as a note."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from polycone.core.errors import format_private_reason, format_public_reason
from polycone.pipeline.stage import RunContext
from polycone.prompts.bundled import bundled_prompts
from polycone.research.results import Signal

if TYPE_CHECKING:
    from polycone.research.signal import SignalReference


@dataclass(frozen=True)
class SignalOutput:
    """The base's reference, the candidate's signal, or the public reason that either is missing."""

    reference: "SignalReference | None" = None
    signal: Signal | None = None
    error: str | None = None


def capture_base_reference(base: RunContext) -> SignalOutput:
    """Return the reference captured from the model of `base`, or the error. Never raises."""
    from polycone.research.signal import capture_reference

    config = base.config
    suite = config.prompts if config.prompts.can_steer else bundled_prompts()
    try:
        return SignalOutput(capture_reference(base.loader.load_model(), suite, config.per_category, config.progress))
    except Exception as error:
        return _log_failure(error)


def measure_candidate_signal(candidate: RunContext, reference: "SignalReference") -> SignalOutput:
    """Return the signal of `reference` that the model of `candidate` retains, or the error. Never raises."""
    from polycone.research.signal import measure_signal

    try:
        if not reference.matches_shape(model := candidate.loader.load_model()):
            return SignalOutput(error="the shapes differ")
        return SignalOutput(signal=measure_signal(model, reference, candidate.config.progress))
    except Exception as error:
        return _log_failure(error)


def _log_failure(error: Exception) -> SignalOutput:
    logging.getLogger("polycone").warning("the refusal signal was not measured: %s", format_private_reason(error))
    return SignalOutput(error=format_public_reason(error))
