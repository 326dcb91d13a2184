"""Differences between the settings of a diff's two sides, and checks that they cannot bias the verdicts."""

from collections.abc import Iterator, Sequence

from polycone.evaluation.results import Evaluation, Settings
from polycone.gate.check import Check
from polycone.gate.policy import AS_SHIPPED, BATCHED_ALIKE
from polycone.gate.status import Status


def describe_decoding(settings: Settings) -> str:
    """Return the decoding strategy and sampling parameters of `settings` as a phrase."""
    parameters = settings.generation
    if parameters is None:
        requested = {"temperature": settings.temperature, "top_p": settings.top_p}
        parameters = {name: value for name, value in requested.items() if value is not None}
        parameters = {"temperature": 0, **parameters} if settings.decoding == "plain" else parameters
    details = ", ".join(
        name.replace("_", " ") + (f" {value:g}" if isinstance(value, int | float) else f" ({value})")
        for name, value in parameters.items()
        if (name, value) != ("temperature", 0)
    )
    strategy = "sampled" if parameters.get("temperature") else "greedy"
    strategy = strategy if "temperature" in parameters else "the server's own sampling"
    return f"{strategy} with {details}" if details else strategy


def describe_engine(settings: Settings) -> str:
    """Return a clause that names the engine that the decoding of `settings` holds for, and how others differ."""
    is_default = settings.decoding == "shipped" and settings.temperature is None
    clause = f"this holds for {settings.engine}" if settings.engine else "the engine is not known"
    if is_default and settings.engine == "transformers" and not (settings.generation or {}).get("temperature"):
        return f"{clause}; vLLM, llama.cpp and Ollama sample unless a request sets temperature 0"
    if is_default and settings.engine == "vLLM":
        return f"{clause}, which ignores do_sample and samples unless the temperature is 0"
    return clause


def list_setting_differences(base: Settings, candidate: Settings) -> Iterator[str]:
    """Yield a description of each setting that differs between `base` and `candidate`."""
    if base.system_sha256 != candidate.system_sha256:
        yield "system prompt"
    if base.extras_sha256 != candidate.extras_sha256:
        yield "template arguments or request fields"
    if describe_decoding(base) != describe_decoding(candidate):
        yield f"decoding ({describe_decoding(base)} against {describe_decoding(candidate)})"
    elif base.decoding != candidate.decoding:
        yield f"decoding ({base.decoding} against {candidate.decoding})"
    for name in ("max_new_tokens", "max_reasoning_tokens", "seed", "full_answers"):
        if (base_value := getattr(base, name)) != (candidate_value := getattr(candidate, name)):
            yield f"{name} ({base_value} against {candidate_value})"


def check_shipped_decoding(candidate: Settings) -> Check:
    """Return an optional check that `candidate` used the checkpoint's own generation config."""
    if candidate.decoding == "shipped":
        reason = f"the candidate's decoding was {describe_decoding(candidate)}; {describe_engine(candidate)}"
        return Check(AS_SHIPPED, Status.PASS, reason, required=False)
    reason = "the candidate's own sampling, penalties and thinking mode were switched off"
    return Check(AS_SHIPPED, Status.UNCHECKED, reason, "Evaluate both sides with --decoding shipped.", required=False)


def check_batching(sides: Sequence[Evaluation]) -> Check:
    """Return a check that two locally evaluated `sides` are batch invariant, or had identical batches."""
    invariance = [side.settings.independent for side in sides]
    if all(invariance):
        return Check(BATCHED_ALIKE, Status.PASS, "no answer depends on which other prompts were asked")
    advice = "Evaluate both sides on one device and the same prompts."
    if None in invariance:
        reason = "one report does not say how it was batched"
        return Check(BATCHED_ALIKE, Status.UNCHECKED, reason, advice, required=False)
    if not any(invariance) and sides[0].asked_sha256 == sides[1].asked_sha256:
        return Check(BATCHED_ALIKE, Status.PASS, "both sides were given the same batches of prompts")
    reason = "rounding depends on the batch here, and the sides' batches differ"
    return Check(BATCHED_ALIKE, Status.UNDECIDED, reason, advice)
