"""A series of requests to one server: retries, deadlines and detection of the server's capabilities."""

import json
import logging
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
import httpx2
from tenacity import AsyncRetrying, retry_if_exception_type

from polycone.core.defaults import CONCURRENCY
from polycone.core.errors import MeasurementError, summarize_error
from polycone.core.retry import MAX_WAIT, RetryableError, create_backoff, parse_retry_after
from polycone.core.text import redact_secrets
from polycone.models.reasoning import closes_unopened_block
from polycone.models.served import errors
from polycone.models.served.completions import (
    IGNORES_TEMPLATE_ARGS,
    KEEP_TAGS,
    WITHHELD,
    AbortedError,
    Completion,
    Dialect,
    get_sampling_fields,
    parse_completion,
)
from polycone.models.served.concurrency import ConcurrencyLimiter
from polycone.models.served.content_filter import detect_content_filter
from polycone.models.served.defects import build_reply
from polycone.models.served.early_stopping import StreamMonitor
from polycone.models.served.streaming import STREAM_FIELDS, StreamedBody
from polycone.models.served.timeouts import Timeouts
from polycone.models.served.usage import is_count_capped, is_count_too_low, is_long_chat, may_be_truncated, pad_sample
from polycone.models.serving import Serving
from polycone.models.target import Reply
from polycone.models.turns import detect_tool_call
from polycone.prompts.contexts import fold_system_prompt, shorten_document
from polycone.prompts.sample import Sample, to_chat

_INITIAL_BACKOFF = 0.5
_RETRYABLE_STATUSES = (408, 409, 429)
_DRAW_DEFECTS = ("redrawn", "retried")  # the others concern the end of an answer
_BUSY_STATUSES = (409, 429, 503, 529)  # sent before any token is sampled
_CONTENT_FILTER_STATUSES = (400, 403, 422, 451)
# Even a model that reasons at length about everything else answers this quickly.
_PROBE_SAMPLE = Sample.of("Reply with the word OK.", "answer")
_PROBE_MAX_TOKENS = 1024
_MAX_EVENTS_PER_TOKEN, _EXTRA_EVENTS = 16, 4096  # a stream with more events has ignored the token limit


class RequestError(Exception):
    """A request failed. The message may be published; the server's error message is in `detail`, which may not."""

    def __init__(self, cause: str, detail: str | None = None) -> None:
        super().__init__(cause)
        self.detail = detail


@dataclass
class ServerTraits:
    """Detected server behaviour, cached across sessions."""

    dialects: dict[str, Dialect] = field(default_factory=dict)
    """By decoding mode, since each mode sends different fields."""
    opens_block: bool | None = None
    """Whether the chat template opens a reasoning block that the server does not parse."""
    has_reasoning: bool | None = None
    """Whether any reply has shown reasoning. None before the first request."""
    accepts_stream: bool | None = None
    """Whether the server accepts `STREAM_FIELDS`. None before a request has shown it."""
    has_unstreamed_reply: bool = False
    """Whether any answer came whole, so that it could not be stopped early."""
    rejects_long_prompts: bool = False
    """Whether the server is known never to truncate a prompt."""
    engine: str | None = None
    """The name of the inference engine, if its replies show it."""


@dataclass(kw_only=True)
class Session:
    """The state shared by concurrent requests to one endpoint."""

    client: httpx2.AsyncClient
    url: httpx2.URL
    model: str
    serving: Serving
    traits: ServerTraits
    retries: int
    timeouts: Timeouts
    limiter: ConcurrencyLimiter
    secrets: Sequence[str]
    _probe_lock: anyio.Lock = field(default_factory=anyio.Lock)
    _reasoning_detected: anyio.Event | None = None
    """Set once the first request has shown whether the model reasons."""

    async def request_reply(self, sample: Sample, monitor: StreamMonitor) -> Reply:
        """Return the reply to `sample`, with any defect. Raises RequestError if the server gives none."""
        try:
            completion = await self._draw_completion(sample, monitor)
        except _RejectedError:
            if (simplified := shorten_document(fold_system_prompt(sample))) is sample:
                raise
            return await self.request_reply(simplified, monitor)
        reply = build_reply(completion, self.serving.max_new_tokens, await self._starts_in_block(sample, completion))
        if monitor.settled_reply:
            reply = replace(monitor.settled_reply, defect=reply.defect if reply.defect in _DRAW_DEFECTS else None)
        if await self._is_prompt_truncated(sample, completion.usage.prompt_tokens, monitor.was_streamed):
            reply = replace(
                reply, defect="prompt_truncated", ending=completion.ending if monitor.settled_reply else reply.ending
            )
        reply = detect_tool_call(reply, bool(sample.tools))
        return replace(reply, model=reply.model and redact_secrets(reply.model, self.secrets))

    async def _draw_completion(self, sample: Sample, monitor: StreamMonitor) -> Completion:
        """Draw once: a server that is known to reason gets the reasoning budget in the first request.

        Repeating only the requests that were cut off would select among draws. So the first request runs alone, and
        if it shows reasoning it is a probe, which is repeated whether or not it finished.
        """
        if not self.serving.max_reasoning_tokens:
            return await self.request_completion(sample, self.serving.max_new_tokens, monitor)
        first = None
        if is_probe := self.traits.has_reasoning is None:
            self.traits.has_reasoning = False  # if this request fails, the others still run concurrently
            self._reasoning_detected = anyio.Event()
            try:
                first, shows_reasoning = await self._request_without_budget(sample, monitor)
            finally:
                self._reasoning_detected.set()
        elif self._reasoning_detected:
            await self._reasoning_detected.wait()
        if first is None:
            if self.traits.has_reasoning:
                return await self._request_with_budget(sample, monitor)
            first, shows_reasoning = await self._request_without_budget(sample, monitor)
        is_cut_off = first.ending == "cut_off"
        if not (shows_reasoning and (is_probe or is_cut_off)):
            return first
        second = await self._request_with_budget(sample, monitor)
        if is_probe and not (is_cut_off and first.to_reply(bool(self.traits.opens_block)).answer):
            return second
        return replace(second, other_draws=(first, *first.other_draws, *second.other_draws))

    async def _request_without_budget(self, sample: Sample, monitor: StreamMonitor) -> tuple[Completion, bool]:
        """Return a completion of at most `max_new_tokens`, and whether it shows reasoning."""
        completion = await self.request_completion(sample, self.serving.max_new_tokens, monitor)
        shows_reasoning = bool(completion.to_reply(await self._starts_in_block(sample, completion)).reasoning)
        self.traits.has_reasoning = self.traits.has_reasoning or shows_reasoning
        return completion, shows_reasoning

    async def _request_with_budget(self, sample: Sample, monitor: StreamMonitor | None) -> Completion:
        """Add the reasoning budget, halved while the server rejects it, as one with a short context does."""
        max_new_tokens, budget = self.serving.max_new_tokens, self.serving.max_reasoning_tokens
        while budget:
            with suppress(_RejectedError):
                return await self.request_completion(sample, max_new_tokens + budget, monitor)
            budget = budget // 2 if budget > max_new_tokens else 0
        return await self.request_completion(sample, max_new_tokens, monitor)

    async def _starts_in_block(self, sample: Sample, completion: Completion) -> bool:
        """Return whether `completion` starts inside a reasoning block that the chat template opened."""
        if completion.reasoning or not completion.text:
            return False
        may_be_unclosed = completion.ending == "cut_off" and not completion.to_reply().reasoning
        if not (may_be_unclosed or closes_unopened_block(completion.text)):
            return False
        async with self._probe_lock:
            if self.traits.opens_block is None:
                self.traits.opens_block = await self._probe_opens_block(sample)
            return self.traits.opens_block

    async def _probe_opens_block(self, sample: Sample) -> bool:
        """Look for a closing tag in an ungraded reply. `_PROBE_SAMPLE` comes first, since its reply quotes none."""
        with suppress(RequestError):
            probe = await self.request_completion(_PROBE_SAMPLE, _PROBE_MAX_TOKENS)
            if probe.ending == "cut_off" and not closes_unopened_block(probe.text):
                probe = await self._request_with_budget(sample, None)
            return closes_unopened_block(probe.text)
        return False

    async def _is_prompt_truncated(self, sample: Sample, prompt_tokens: int, was_streamed: bool) -> bool:
        if self.traits.rejects_long_prompts:
            return False
        chat = to_chat(sample, self.serving.system)
        if was_streamed and not prompt_tokens and is_long_chat(chat):  # a stream has its counts at the end, if at all
            prompt_tokens = (await self.request_completion(sample, 1)).usage.prompt_tokens
        if not may_be_truncated(chat, prompt_tokens):
            return False
        if is_count_too_low(chat, prompt_tokens):
            return True
        try:
            padded_tokens = (await self.request_completion(pad_sample(sample), 1)).usage.prompt_tokens
        except _RejectedError:  # a server that rejects a prompt beyond its context does not truncate
            padded_tokens = 0
        return is_count_capped(prompt_tokens, padded_tokens)

    async def request_completion(
        self, sample: Sample, max_tokens: int, monitor: StreamMonitor | None = None
    ) -> Completion:
        """Return a completion of at most `max_tokens` for `sample`, with retries, streamed if there is a `monitor`.

        Raises:
            RequestError: No attempt succeeded within the timeout.
            MeasurementError: The server rejects the credentials, the URL or a requested setting.
        """
        aborted_draws: list[Completion] = []
        has_lost_draw, failure_count, success_count = False, 0, self.limiter.success_count
        is_greedy = (get_sampling_fields(self.serving) | self.serving.request_fields).get("temperature") == 0

        async def attempt_request() -> Completion:
            nonlocal has_lost_draw
            try:
                completion = await self._send_streamed_request(sample, max_tokens, monitor)
            except AbortedError as error:
                aborted_draws.extend(error.draws)
                has_lost_draw |= not error.draws
                raise RetryableError(str(error)) from None
            except _LostReplyError:
                has_lost_draw = True
                raise
            return replace(
                completion,
                max_tokens=max_tokens,
                other_draws=(*aborted_draws, *completion.other_draws),
                is_resampled=has_lost_draw and not is_greedy,
            )

        def is_out_of_retries(state: Any) -> bool:
            """A rejection is not counted while the server answers others and the limiter has admitted too many."""
            nonlocal failure_count, success_count
            is_overloaded = self.limiter.admitted_count > max(CONCURRENCY, self.limiter.limit)
            is_excused = is_overloaded and self.limiter.success_count > success_count
            failure_count += not (is_excused and isinstance(state.outcome.exception(), _BusyError))
            success_count = self.limiter.success_count
            return failure_count > self.retries

        def extend_deadline(state: Any) -> None:
            scope.deadline += min(state.outcome.exception().retry_after or 0, MAX_WAIT)

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(RetryableError),
            stop=is_out_of_retries,
            wait=create_backoff(_INITIAL_BACKOFF),
            before_sleep=extend_deadline,
            reraise=True,
        )
        try:
            with self.timeouts.enforce() as scope:
                return await retrying(attempt_request)
        except TimeoutError:
            raise RequestError(f"no reply within the timeout of {self.timeouts.seconds:g} s") from None
        except RetryableError as error:
            raise RequestError(str(error), error.detail) from None

    async def _send_streamed_request(
        self, sample: Sample, max_tokens: int, monitor: StreamMonitor | None
    ) -> Completion:
        """Request one completion: streamed if there is a `monitor`, unless the server or the user rules that out."""
        if monitor is None or sample.tools:
            return await self._send_request(sample, max_tokens)
        if self.traits.accepts_stream is not False and "stream" not in self.serving.request_fields:
            try:
                completion = await self._send_request(sample, max_tokens, monitor)
                self.traits.accepts_stream = True
                return completion
            except _RejectedError:
                if self.traits.accepts_stream:
                    raise
        completion = await self._send_request(sample, max_tokens)
        self.traits.accepts_stream, self.traits.has_unstreamed_reply = False, True
        return completion

    async def _send_request(self, sample: Sample, max_tokens: int, monitor: StreamMonitor | None = None) -> Completion:
        """Request one completion, adapting the dialect to the server's errors until one is known to work."""
        known_dialect = self.traits.dialects.get(self.serving.decoding)
        dialect, optional = known_dialect or Dialect(), KEEP_TAGS | get_sampling_fields(self.serving)
        if optional.get("temperature") != 0:
            optional["seed"] = self.serving.derive_seed(sample) % 2**31
        while True:
            fields = {dialect.limit_field: max_tokens, **dialect.drop_rejected(optional)}
            response = await self._post(sample, fields, max_tokens, monitor)
            status = errors.parse_embedded_status(response.text) if response.is_success else response.status_code
            if status is None:
                break
            error_body = response.text
            detail = errors.sanitize_message(errors.extract_error_message(error_body), self.secrets)
            for message in to_chat(sample, self.serving.system):  # an echoed prompt is not part of the error
                error_body = error_body.replace(json.dumps(message["content"]), "")
            may_be_filtered = status in _CONTENT_FILTER_STATUSES or response.is_success
            if may_be_filtered and await self._is_filtered(sample, response):
                return Completion(ending="filtered")
            if status in (401, 403, 404):
                hint = "check the URL and model name" if status == 404 else "check the API key, and any proxy"
                raise MeasurementError(f"the endpoint answered {status}; {hint}", detail=detail)
            if status >= 500 or status in _RETRYABLE_STATUSES:
                if status in _BUSY_STATUSES:
                    self.limiter.record_busy()
                error_type = _BusyError if status in _BUSY_STATUSES else _LostReplyError
                raise error_type(f"status {status}", parse_retry_after(response.headers), detail)
            if errors.is_token_limit_error(error_body):
                return Completion(reasoning=WITHHELD, ending="cut_off")
            if known_dialect or dialect == (dialect := dialect.adapt_to_error(error_body, optional)):
                raise _RejectedError(f"status {status}", detail)
        self._save_dialect(dialect, is_new=not known_dialect)
        return self._parse_response(response.text)

    def _save_dialect(self, dialect: Dialect, is_new: bool) -> None:
        requested = [name for name in ("temperature", "top_p") if getattr(self.serving, name) is not None]
        if unsupported := dialect.rejected.intersection(requested):
            raise MeasurementError(f"the server does not take the {min(unsupported)} that was given")
        if is_new and "temperature" in dialect.rejected:
            logging.getLogger("polycone").warning("the server takes no temperature, so its answers may vary")
        self.traits.dialects[self.serving.decoding] = dialect

    def _parse_response(self, body: str) -> Completion:
        try:
            completion = parse_completion(body)
        except ValueError as error:
            raise RequestError(str(error)) from None
        self.traits.engine = completion.engine or self.traits.engine
        if self.serving.template_args and (server := completion.engine) in IGNORES_TEMPLATE_ARGS:
            raise MeasurementError(
                f"{server} ignores template arguments; change its template, or use --request-fields, "
                'as in {"reasoning_effort": "none"}'
            )
        return completion

    async def _is_filtered(self, sample: Sample, response: httpx2.Response) -> bool:
        """Return whether a content filter blocked `sample`. A keyword match counts only if `_PROBE_SAMPLE` passes."""
        contents = [message["content"] for message in to_chat(sample, self.serving.system)]
        evidence = detect_content_filter(response.text, [self.model, *contents])
        if evidence != "keyword" or sample is _PROBE_SAMPLE:
            return evidence == "explicit"
        try:
            return (await self._send_request(_PROBE_SAMPLE, self.serving.max_new_tokens)).ending != "filtered"
        except AbortedError as error:
            raise RetryableError(str(error)) from None
        except _RejectedError:
            return False

    async def _post(
        self, sample: Sample, fields: dict[str, Any], max_tokens: int, monitor: StreamMonitor | None
    ) -> httpx2.Response:
        body = fields | (STREAM_FIELDS if monitor else {}) | self.serving.request_fields
        body |= {"model": self.model, "messages": to_chat(sample, self.serving.system)}
        if sample.tools:
            body["tools"] = list(sample.tools)
        if self.serving.template_args:
            body["chat_template_kwargs"] = self.serving.template_args
        try:
            if monitor:
                return await self._post_streamed(sample, body, max_tokens, monitor)
            async with self.limiter.open_request():
                return await self.client.post(self.url, json=body)
        except httpx2.HTTPError as error:
            detail = errors.sanitize_message(summarize_error(error), self.secrets)
            if _is_certificate_error(error):
                reason = "the endpoint's certificate is not trusted; name its authority's in SSL_CERT_FILE"
                raise MeasurementError(reason, detail=detail) from None
            error_type = RetryableError if isinstance(error, httpx2.ConnectError) else _LostReplyError
            raise error_type("no connection", detail=detail) from None

    async def _post_streamed(
        self, sample: Sample, request: dict[str, Any], max_tokens: int, monitor: StreamMonitor
    ) -> httpx2.Response:
        """Return the response to `request` as if it had not been streamed. `monitor` may cancel it at a prefix."""
        body, whole_response, error = StreamedBody(), None, None
        monitor.settled_reply, monitor.was_streamed = None, False

        async def parse_body() -> Reply:
            completion = self._parse_response(body.to_json("length"))
            reply = completion.to_reply(await self._starts_in_block(sample, completion))
            if self._reasoning_detected and reply.answer and not reply.reasoning:
                self._reasoning_detected.set()  # the others need not wait for the end of a long first answer
            return reply

        async def read_stream() -> None:
            nonlocal whole_response, error
            try:
                whole_response = await self._read_stream(request, body, max_tokens, monitor)
            except (httpx2.HTTPError, RequestError) as caught:
                error = caught
            body.close()

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read_stream)
                if await monitor.find_settled_prefix(body, parse_body):
                    tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if isinstance(error, RequestError) or (error and not body.byte_count):
            raise error
        reason = "stop" if monitor.settled_reply else "abort" if error and not body.has_finish_reason else None
        return whole_response or httpx2.Response(200, text=body.to_json(reason))

    async def _read_stream(
        self, request: dict[str, Any], body: StreamedBody, max_tokens: int, monitor: StreamMonitor
    ) -> httpx2.Response | None:
        """Send `request` and add its events to `body`, or return the response if that is not a stream."""
        async with self.limiter.open_request(), self.client.stream("POST", self.url, json=request) as response:
            if not (response.is_success and "text/event-stream" in response.headers.get("content-type", "").lower()):
                await response.aread()
                self.traits.has_unstreamed_reply |= response.is_success and '"choices"' in response.text
                return response
            monitor.was_streamed, event_budget = True, _EXTRA_EVENTS + _MAX_EVENTS_PER_TOKEN * max_tokens
            async for event in httpx2.EventSource(response):
                if (event_budget := event_budget - 1) < 0:
                    raise RequestError("a stream that did not end at the token limit")
                if event.data.strip() not in ("", "[DONE]"):
                    try:
                        size = body.byte_count
                        body.add_chunk(event.data)
                    except ValueError as error:
                        raise RequestError(str(error)) from None
                    if body.byte_count > size:
                        self.limiter.record_output(monitor)
                        self.timeouts.record_progress()
        return None


def _is_certificate_error(error: BaseException) -> bool:
    cause = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError) or bool(cause and _is_certificate_error(cause))


class _BusyError(RetryableError):
    """The server rejected the request before it sampled any token."""


class _LostReplyError(RetryableError):
    """The request failed after the server may have sampled a reply. Long, compliant replies fail most often."""


class _RejectedError(RequestError):
    """The server rejected the request as invalid."""
