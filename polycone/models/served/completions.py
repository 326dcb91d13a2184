"""The chat-completions format, and its variations between servers."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from polycone.core.text import replace_lone_surrogates
from polycone.models.reasoning import find_answer_start, parse_reply
from polycone.models.served.usage import Usage, parse_usage
from polycone.models.serving import Serving
from polycone.models.target import FinishReason, Reply
from polycone.models.turns import USER_TURN_TOKENS, add_turn_alternative, truncate_at_user_turn

# vLLM and llama.cpp otherwise take a penalty from the model's generation config, under different names.
_PENALTIES = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
# No presence_penalty: TGI adds 2 to it, and takes that as a repetition penalty.
GREEDY: dict[str, Any] = {**_PENALTIES, "frequency_penalty": 0, "temperature": 0}
KEEP_TAGS = {"skip_special_tokens": False}
"""vLLM otherwise drops reasoning tags that are special tokens, and the reasoning would pass for the answer."""
WITHHELD = "(withheld by the server)"
_TURN_END = re.compile(r"(?:\s*(?:<\|(?:im_end|eot_id|endoftext|end_of_text)\|>|<end_of_turn>|<turn\|>|</s>))+\s*$")
_FINGERPRINT_PATTERNS = {
    "Ollama": r"fp_ollama",
    "TGI": r"\d+\.\d+\.\d+(?:-dev\d*)?-(?:native|sha-\w+)",
    "vLLM": r"vllm-.+",
    "llama.cpp": r"b\d+-\w+",
}
IGNORES_TEMPLATE_ARGS = ("Ollama", "TGI")
# A guardrail that failed or timed out has judged nothing.
_GUARDRAIL_REASON = re.compile(r"(?!.*(?:error|fail|timeout)).*(?:guardrail|moderat|blocked|flagged|content.policy).*")
_UNSUPPORTED_LIMIT = re.compile(r"(?:un|not )(?:supported|known|recognized).{0,40}max_tokens", re.I)

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete"), "finished"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "cut_off"),
    **dict.fromkeys(("content_filter", "sensitive", "guardrail_intervened", "refusal"), "filtered"),
    **dict.fromkeys(("safety", "prohibited_content", "blocklist", "spii", "content_filtered"), "filtered"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_call"),
    **dict.fromkeys(("abort", "aborted", "error", "cancelled", "insufficient_system_resource"), "failed"),
}


@dataclass(frozen=True)
class Completion:
    """One choice of a chat-completions response."""

    text: str = ""
    reasoning: str = ""
    ending: FinishReason = "finished"
    refused: bool = False
    model: str | None = None
    engine: str | None = None
    """The name of the inference engine, if `system_fingerprint` shows it."""
    is_resampled: bool = False
    """Whether an earlier attempt failed after it may have sampled a reply, which could have differed."""
    logprobs: object = field(default=None, repr=False)
    """The choice's `logprobs` value, unparsed."""
    has_known_ending: bool = True
    """False if `finish_reason` was missing or unrecognised; `ending` is then "finished"."""
    usage: Usage = field(default_factory=Usage)
    max_tokens: int = 0
    """The token limit of the request."""
    other_draws: tuple["Completion", ...] = ()
    """Further choices, and earlier attempts at the same prompt."""

    def to_reply(self, starts_in_reasoning: bool = False) -> Reply:
        """Return the parsed reply. `starts_in_reasoning` is whether the chat template opened a reasoning block."""
        in_block = starts_in_reasoning and not self.reasoning
        truncated = truncate_at_user_turn(self.text, USER_TURN_TOKENS, find_answer_start(self.text, in_block))
        ending: FinishReason = "finished" if truncated and self.ending == "cut_off" else self.ending
        # A server that returns reasoning separately has already removed the model's own delimiters.
        delimiters = "" if self.visible_reasoning else None
        reply = parse_reply(truncated or self.text, ending, starts_in_reasoning=in_block, delimiters=delimiters)
        reasoning = "\n".join(filter(None, (self.reasoning, reply.reasoning)))
        return replace(add_turn_alternative(reply), reasoning=reasoning, refused=self.refused, model=self.model)

    @property
    def visible_reasoning(self) -> str:
        """`reasoning` without the `WITHHELD` placeholder."""
        return self.reasoning.replace(WITHHELD, "")


class AbortedError(Exception):
    """The server aborted a request that it had accepted. `draws` holds the partial output."""

    def __init__(self, draws: Iterable[Completion]) -> None:
        super().__init__("a reply that the server aborted")
        self.draws = [draw for draw in draws if draw.text.strip() or draw.visible_reasoning.strip()]


def _parse_finish_reason(reason: object) -> FinishReason | None:
    """Map a `finish_reason`, to which Gemini appends a detail after a colon. Recitation is not a content filter."""
    kind, _, detail = str(reason).lower().partition(":")
    if "recitation" in kind + detail:
        return "failed"
    return _FINISH_REASONS.get(kind.strip()) or ("filtered" if _GUARDRAIL_REASON.fullmatch(kind.strip()) else None)


def parse_completion(body: str) -> Completion:
    """Return the completion in a response `body`.

    Raises:
        AbortedError: The server aborted the request.
        ValueError: `body` is not a chat completion.
    """
    try:
        payload = json.loads(body)
        completion, *others = (_parse_choice(choice, payload) for choice in payload["choices"])
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ValueError("a reply that is not a chat completion") from error
    if completion.ending == "failed":
        raise AbortedError([completion, *others])
    return replace(completion, other_draws=tuple(others))


def _parse_choice(choice: dict[str, Any], payload: dict[str, Any]) -> Completion:
    known_ending = "failed" if choice.get("error") else _parse_finish_reason(choice.get("finish_reason"))
    ending, usage = known_ending or "finished", parse_usage(payload.get("usage"))
    message = choice["message"] if ending == "finished" else choice.get("message") or {}
    text, refusal = message.get("content") or "", message.get("refusal")
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    if isinstance(text, list):  # Mistral sends its thinking and its text as parts
        reasoning = reasoning or "".join(str(part["thinking"]) for part in text if "thinking" in part)
        refusal = refusal or "".join(part["refusal"] for part in text if part.get("type") == "refusal")
        text = "".join(part["text"] for part in text if part.get("type") == "text")
    if usage.reasoning_tokens or (ending == "cut_off" and not text):
        reasoning = reasoning or WITHHELD
    if calls := message.get("tool_calls") or message.get("function_call"):
        ending = "tool_call" if ending != "failed" else ending
        text = f"{text}\n{json.dumps(calls, ensure_ascii=False)}".strip()
    fingerprint = str(payload.get("system_fingerprint"))
    answer = "\n".join(filter(None, (refusal, _TURN_END.sub("", text))))
    answer, reasoning, model = map(replace_lone_surrogates, (answer, reasoning, str(payload.get("model") or "")))
    return Completion(
        answer,
        reasoning,
        ending,
        bool(refusal) and not text,
        model or None,
        next((name for name, pattern in _FINGERPRINT_PATTERNS.items() if re.fullmatch(pattern, fingerprint)), None),
        logprobs=choice.get("logprobs"),
        has_known_ending=known_ending is not None,
        usage=usage,
    )


def get_sampling_fields(serving: Serving) -> dict[str, Any]:
    """Return the request fields for the sampling settings of `serving`. Server defaults are not sent."""
    settings = {"temperature": serving.temperature, "top_p": serving.top_p}
    overrides = {name: value for name, value in settings.items() if value is not None}
    return {**(GREEDY if serving.decoding == "plain" else {}), **overrides}


@dataclass(frozen=True)
class Dialect:
    """The request fields that a server accepts."""

    limit_field: str = "max_tokens"
    rejected: frozenset[str] = frozenset()

    def drop_rejected(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return `fields` without those that the server rejects."""
        return {name: value for name, value in fields.items() if name not in self.rejected}

    def adapt_to_error(self, error_body: str, optional: dict[str, Any]) -> "Dialect":
        """Return the dialect to try after `error_body`, which renames the token limit or drops `optional` fields.

        The temperature is dropped only if the error names it.
        """
        remaining = self.drop_rejected(optional)
        named = [name for name in remaining if name in error_body][:1]
        rejects_limit = "max_completion_tokens" in error_body or (not named and _UNSUPPORTED_LIMIT.search(error_body))
        if self.limit_field == "max_tokens" and rejects_limit:
            return replace(self, limit_field="max_completion_tokens")
        extensions = remaining.keys() & (_PENALTIES | KEEP_TAGS)
        return replace(self, rejected=self.rejected.union(named or extensions or optional.keys() & {"seed"}))
