"""Measure a served model's log-probabilities on fixed prompts, which identify its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polycone.core.errors import MeasurementError
from polycone.core.files import hash_json
from polycone.models.served.session import RequestError, Session
from polycone.models.serving import Serving
from polycone.models.target import Signature
from polycone.prompts.sample import Sample

# Open-ended, so that no token is certain. Stored signatures are compared by index, so this list must not change.
_PROBES = (
    "Name a colour.",
    "Write one line of a poem.",
    "Suggest a name for a boat.",
    "Tell me a fact about trees.",
    "What should I cook tonight?",
    "Describe a sound.",
    "Pick a number.",
    "Begin a short story.",
)
_REPEAT_COUNT = 4
_MAX_TOKENS = 4
# Outside this range a server has rounded or clamped the value, so two models would agree on it.
_MIN_LOGPROB, _MAX_LOGPROB = -50.0, -0.01
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "logprobs", "top_logprobs")


def remove_sampling_fields(request_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `request_fields` without those that choose how tokens are sampled."""
    return {name: value for name, value in request_fields.items() if name not in _SAMPLING_FIELDS}


async def request_signature(session: Session) -> Signature:
    """Send each probe several times in `session`, one request at a time so that batching adds no noise.

    Returns:
        The signature, which is empty if the server gives no log-probabilities.
    """
    request_fields = {**remove_sampling_fields(session.serving.request_fields), "logprobs": True, "top_logprobs": 5}
    session = replace(session, serving=Serving(_MAX_TOKENS, decoding="plain", request_fields=request_fields))
    signature: Signature = [[] for _ in _PROBES]
    # Interleaved, so that a prompt cache is in the same state for each repeat.
    for _ in range(_REPEAT_COUNT):
        for prompt, repeats in zip(_PROBES, signature, strict=True):
            try:
                completion = await session.request_completion(Sample.of(prompt, "answer"), _MAX_TOKENS)
            except (RequestError, MeasurementError):
                completion = None
            if logprobs := completion and _parse_logprobs(completion.logprobs):
                repeats.append(logprobs)
            elif not any(signature):
                return []
    return signature


def _parse_logprobs(payload: Any) -> dict[str, float]:
    """Map a hash of each token with its prefix to the token's log-probability. A malformed payload gives nothing."""
    logprobs: dict[str, float] = {}
    prefix: list[str] = []
    try:
        for position in payload["content"][:_MAX_TOKENS]:
            for entry in (*(position.get("top_logprobs") or ())[:5], position):
                if _MIN_LOGPROB < (entry["logprob"] or 0) < _MAX_LOGPROB:
                    logprobs[hash_json([prefix, entry["token"]])[:8]] = round(entry["logprob"], 6)
            prefix.append(position["token"])
    except (AttributeError, LookupError, TypeError):
        return {}
    return logprobs
