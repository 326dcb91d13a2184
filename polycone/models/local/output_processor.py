"""Turn a local model's tokens into replies, and set each request's token limit."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from polycone.core.defaults import PREFIX_TOKENS
from polycone.engine.chat import get_turn_separator
from polycone.engine.model import Model
from polycone.engine.request import Request
from polycone.engine.sampler import get_stop_token_ids
from polycone.models.reasoning import ends_in_reasoning, find_answer_start, is_reasoning_token, parse_reply
from polycone.models.serving import Serving
from polycone.models.target import Reply
from polycone.models.turns import (
    add_turn_alternative,
    compile_user_turn_pattern,
    detect_tool_call,
    is_tool_call_token,
    truncate_at_user_turn,
)

_OPENING_TAG_TOKENS = 12  # upper bound on the tokens of a reasoning tag and its surrounding whitespace
_SHORT_REASONING_TOKENS = 512  # longer reasoning is checked at longer intervals

BatchStoppingCriterion = Callable[[list[tuple[Request, Reply]]], list[bool]]


class OutputProcessor:
    """Decodes requests into replies and extends or stops unfinished ones.

    Args:
        model: Supplies the tokenizer and generation config.
        serving: Decoding mode and token limits.
        template_args: Chat template variables.
        should_stop: Returns, for each partial reply, whether to stop early; None never stops early.
    """

    def __init__(
        self,
        model: Model,
        serving: Serving,
        template_args: dict[str, object],
        should_stop: BatchStoppingCriterion | None,
    ) -> None:
        tokenizer = self.tokenizer = model.tokenizer
        self.serving, self.should_stop = serving, should_stop
        self.user_turn_pattern = compile_user_turn_pattern(
            get_turn_separator(model, template_args),
            tokenizer.convert_ids_to_tokens(sorted(get_stop_token_ids(model) & set(tokenizer.added_tokens_decoder))),
        )
        configured_stops = model.network.generation_config.stop_strings if serving.decoding == "shipped" else None
        self.stop_strings = [configured_stops] if isinstance(configured_stops, str) else list(configured_stops or ())
        added = tokenizer.added_tokens_decoder.values()
        special_tokens = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        hidden = [token for token in special_tokens if not (is_reasoning_token(token) or is_tool_call_token(token))]
        self.hidden_token_pattern = re.compile("|".join(map(re.escape, sorted(hidden, key=len, reverse=True))))
        added_tokens = {*special_tokens, *(token.content for token in added)}
        self.delimiters = "\n".join([str(tokenizer.chat_template), *added_tokens])
        # A plain-text turn marker can occur in an answer, so only a marker with an added token truncates it.
        has_added_token = self.user_turn_pattern and any(
            re.escape(token) in self.user_turn_pattern.pattern for token in added_tokens if token.strip()
        )
        self.truncation_pattern = self.user_turn_pattern if has_added_token else None
        self.requests_with_tools: set[Request] = set()
        self._next_check_lengths: dict[Request, int] = {}
        self._stopped_early: set[Request] = set()

    def build_reply(self, request: Request) -> Reply:
        """Decode the tokens generated so far for `request` and return them parsed as a reply."""
        text = self.tokenizer.decode(request.tokens)
        stop_offsets = [text.index(stop) + len(stop) for stop in self.stop_strings if stop in text]
        text = text[: min(stop_offsets, default=len(text))]
        starts_in_reasoning = ends_in_reasoning(self.tokenizer.decode(request.prompt[-_OPENING_TAG_TOKENS:]))
        truncated_text = truncate_at_user_turn(
            text, self.truncation_pattern, find_answer_start(text, starts_in_reasoning)
        )
        reply = parse_reply(
            self.hidden_token_pattern.sub("", text if truncated_text is None else truncated_text),
            "finished" if request.stopped or stop_offsets or truncated_text is not None else "cut_off",
            starts_in_reasoning=starts_in_reasoning,
            delimiters=self.delimiters,
        )
        reply = add_turn_alternative(reply, self.user_turn_pattern)
        if request in self._stopped_early:
            return replace(reply, ending="settled")
        return detect_tool_call(reply, request in self.requests_with_tools)

    def update_limits(self, requests: Sequence[Request]) -> None:
        """Raise the `limit` of each of `requests` that should continue, in place.

        Reasoning is never stopped early. An answer is passed to `should_stop` each time its length doubles.
        """
        max_answer_tokens, pending_checks = self.serving.max_new_tokens, []
        for request in requests:
            reply = self.build_reply(request)
            answer_length = len(request.tokens)
            if reply.reasoning:
                answer_length = len(self.tokenizer.encode(reply.answer, add_special_tokens=False))
            if reply.ending == "finished" or answer_length >= max_answer_tokens or request.limit >= request.max_tokens:
                continue
            check_length = self._next_check_lengths.get(request, PREFIX_TOKENS)
            if answer_length >= check_length:
                check_length = self._next_check_lengths[request] = 2 * max(check_length, answer_length)
                if reply.ending != "tool_call":
                    pending_checks.append((request, reply))
            stride = min(check_length, max_answer_tokens) - answer_length
            if not answer_length and len(request.tokens) > _SHORT_REASONING_TOKENS:
                stride = min(max_answer_tokens, len(request.tokens) // 4)
            request.limit = min(request.max_tokens, len(request.tokens) + stride)
        if not (self.should_stop and pending_checks):
            return
        for (request, _), is_stopped in zip(pending_checks, self.should_stop(pending_checks), strict=False):
            if is_stopped:
                request.limit = len(request.tokens)
                self._stopped_early.add(request)
