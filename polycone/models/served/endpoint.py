"""Models behind an OpenAI-compatible endpoint."""

import ipaddress
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from queue import SimpleQueue
from ssl import SSLContext

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal

from polycone.core.defaults import CONCURRENCY, MAX_CONCURRENCY, TIMEOUT
from polycone.core.errors import InputError, MeasurementError
from polycone.core.files import hash_json
from polycone.core.text import PrivateSetting, get_public_name, redact_secrets
from polycone.models.served.completions import Dialect, get_sampling_fields
from polycone.models.served.concurrency import ConcurrencyLimiter
from polycone.models.served.early_stopping import StreamMonitor
from polycone.models.served.probing import request_signature
from polycone.models.served.session import RequestError, ServerTraits, Session
from polycone.models.served.timeouts import Timeouts
from polycone.models.serving import Serving
from polycone.models.target import (
    Description,
    GenerationInfo,
    Reply,
    ReplyBatches,
    Signature,
    StoppingCriterion,
    TargetSpec,
)
from polycone.prompts.sample import Sample

_LOG = logging.getLogger("polycone")
_MAX_CONSECUTIVE_FAILURES = 8  # fewer could occur by chance

_MAX_NON_SECRET_LENGTH = 3  # redacting a value such as "1" would hide every number in a message
_REPORTED_FIELDS = ("temperature", "top_p", "top_k", "min_p")


@dataclass
class _PrefixCheck:
    """A partial reply that awaits the caller's decision."""

    index: int
    prefix: Reply
    decided: anyio.Event = field(default_factory=anyio.Event)
    should_stop: bool = False


_Result = tuple[int, Reply] | _PrefixCheck | Exception


@dataclass(frozen=True)
class Endpoint:
    """A served model. `url`, `api_key` and `headers` never reach a report or an error message.

    Raises:
        InputError: `url` is not an HTTP(S) URL, `concurrency` is out of range, or a key or header is invalid.
    """

    model: str
    url: str = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    concurrency: int | None = None
    """The number of concurrent requests. None adapts it to the server."""
    retries: int = 3
    timeout: float = TIMEOUT
    """Seconds for a request and its retries, excluding Retry-After delays and time in which the server progresses."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    traits: ServerTraits = field(default_factory=ServerTraits, init=False, repr=False, compare=False)

    pinned = False

    def __post_init__(self) -> None:
        try:
            url = httpx2.URL(self.url)
            is_valid = url.scheme in ("http", "https") and bool(url.host) and (url.port is None or 0 < url.port < 2**16)
        except httpx2.InvalidURL:
            is_valid = False
        if not is_valid:
            raise InputError("the endpoint must be an http(s) URL, such as http://localhost:8000/v1")
        if self.concurrency is not None and not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise InputError(f"concurrency must be between 1 and {MAX_CONCURRENCY}")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise InputError("the API key holds characters that cannot go in a header")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
                raise InputError("a header is a name, a colon and a value, in printable ASCII")

    @property
    def _secrets(self) -> list[str]:
        url = httpx2.URL(self.url)
        values = [self.api_key or "", url.username, url.password, *url.params.values(), *self.headers.values()]
        return [word for value in values for word in value.split()[-1:] if len(word) > _MAX_NON_SECRET_LENGTH]

    @property
    def fingerprint(self) -> str:
        """The cache key, a hash of `model` and `url`."""
        return hash_json([self.model, self.url])

    def describe(self) -> Description:
        """Return the metadata that a report publishes, with secrets redacted."""
        options = {"url": PrivateSetting("url"), "header": PrivateSetting("header") if self.headers else None}
        name = get_public_name(redact_secrets(self.model, filter(None, [self.api_key])))
        return Description(name, "served", libraries=("httpx2",), options=options, is_served=True)

    def describe_generation(self, serving: Serving) -> GenerationInfo:
        """Return the sampling fields of `serving` that the server accepted. Other fields may be private."""
        dialect = self.traits.dialects.get(serving.decoding, Dialect())
        sent = dialect.drop_rejected(get_sampling_fields(serving)) | serving.request_fields
        settings = {name: sent[name] for name in _REPORTED_FIELDS if isinstance(sent.get(name), int | float)}
        return GenerationInfo(settings, engine=self.traits.engine, full_answers=self.traits.has_unstreamed_reply)

    def replies(self, samples: Sequence[Sample], serving: Serving, indices: Sequence[int]) -> ReplyBatches:
        """Yield batches of replies to `samples` at `indices`: `replies_until` without a stopping criterion."""
        return self.replies_until(samples, serving, indices, None)

    def replies_until(
        self, samples: Sequence[Sample], serving: Serving, indices: Sequence[int], should_stop: StoppingCriterion | None
    ) -> ReplyBatches:
        """Yield batches of replies to the `indices` of `samples`, cancelling each for which `should_stop` is True.

        Requests run in a background thread while the caller grades, and are cancelled when it stops iterating.

        Raises:
            MeasurementError: The server rejects the credentials or settings, or too many requests fail in a row.
        """
        queue: SimpleQueue[_Result] = SimpleQueue()
        remaining, pending = len(indices), ((index, samples[index]) for index in indices)
        with start_blocking_portal() as portal:
            portal.start_task_soon(self._request_all, pending, serving, queue.put, bool(should_stop))
            while remaining:
                results = [queue.get(), *(queue.get() for _ in range(queue.qsize()))]
                if should_stop and (checks := [result for result in results if isinstance(result, _PrefixCheck)]):
                    decisions = should_stop([(check.index, check.prefix) for check in checks])
                    for check, decision in zip(checks, decisions, strict=True):
                        check.should_stop = decision
                    portal.call(_announce_decisions, checks)
                if batch := [result for result in results if isinstance(result, tuple)]:
                    remaining -= len(batch)
                    yield batch
                for error in (result for result in results if isinstance(result, Exception)):
                    raise error

    def fetch_model_source(self) -> str | None:
        """Return the path or Hub id that the server lists for `model`, as vLLM does, or None if it lists none."""

        async def fetch() -> str | None:
            with (
                suppress(httpx2.HTTPError, TimeoutError, ValueError, LookupError, TypeError),
                anyio.fail_after(self.timeout),
            ):
                async with self._create_client() as client:
                    cards = (await client.get(self._join_url("models"))).json()["data"]
                    return next((str(card["root"]) for card in cards if card["id"] == self.model), None)
            return None

        with start_blocking_portal() as portal:
            return portal.call(fetch)

    @property
    def is_on_localhost(self) -> bool:
        """Whether `url` is on this machine."""
        return _is_localhost(httpx2.URL(self.url).host)

    def measure_signature(self, serving: Serving) -> Signature:
        """Return the log-probabilities that identify the model selected by `serving`, if the server gives any."""

        async def measure() -> Signature:
            async with self._create_client() as client:
                return await request_signature(self._create_session(client, serving))

        with start_blocking_portal() as portal:
            return portal.call(measure)

    def _join_url(self, path: str) -> httpx2.URL:
        base_url = httpx2.URL(self.url)
        return base_url.copy_with(path=f"{base_url.path.rstrip('/')}/{path}")

    def _create_session(self, client: httpx2.AsyncClient, serving: Serving) -> Session:
        limiter = ConcurrencyLimiter(self.concurrency)
        return Session(
            client=client,
            url=self._join_url("chat/completions"),
            model=self.model,
            serving=serving,
            traits=self.traits,
            retries=self.retries,
            timeouts=Timeouts(self.timeout, limiter.max_limit),
            limiter=limiter,
            secrets=self._secrets,
        )

    async def _request_all(
        self,
        pending: Iterator[tuple[int, Sample]],
        serving: Serving,
        put_result: Callable[[_Result], None],
        stops_early: bool,
    ) -> None:
        failure_count = 0
        logged_causes: set[str] = set()

        async def check_prefix(index: int, prefix: Reply) -> bool:
            put_result(check := _PrefixCheck(index, prefix))
            await check.decided.wait()
            return check.should_stop

        async def request_reply(session: Session, index: int, sample: Sample, monitor: StreamMonitor) -> None:
            nonlocal failure_count
            try:
                reply, failure_count = await session.request_reply(sample, monitor), 0
            except RequestError as error:
                reply, failure_count = Reply("", ending="failed"), failure_count + 1
                if failure_count >= max(_MAX_CONSECUTIVE_FAILURES, (self.concurrency or CONCURRENCY) + 1):
                    has_reply = session.limiter.success_count > 0
                    text = "the endpoint stopped answering" if has_reply else "every request to the endpoint failed"
                    raise MeasurementError(f"{text}: {error}", detail=error.detail) from None
                if str(error) not in logged_causes:
                    logged_causes.add(str(error))
                    _LOG.warning("a request failed: %s", ": ".join(filter(None, (str(error), error.detail))))
            session.limiter.release(monitor, succeeded=reply.ending != "failed")
            put_result((index, reply))

        try:
            async with self._create_client() as client, anyio.create_task_group() as tasks:
                session = self._create_session(client, serving)
                for index, sample in pending:
                    monitor = StreamMonitor(partial(check_prefix, index) if stops_early else None)
                    await session.limiter.admit(monitor)
                    tasks.start_soon(request_reply, session, index, sample, monitor)
        except Exception as error:
            put_result(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)

    def _create_client(self) -> httpx2.AsyncClient:
        origin = httpx2.URL(self.url)
        # Some servers require a key even though they do not check it.
        headers = httpx2.Headers({"Authorization": f"Bearer {self.api_key or 'none'}"})
        headers.update(self.headers)

        async def strip_cross_origin_headers(request: httpx2.Request) -> None:
            """Remove custom headers from a redirect to another origin. The client removes only Authorization."""
            if (request.url.scheme, request.url.netloc) != (origin.scheme, origin.netloc):
                for name in self.headers:
                    request.headers.pop(name, None)

        return httpx2.AsyncClient(
            headers=headers,
            event_hooks={"request": [strip_cross_origin_headers]},
            # A proxy would see the prompts, and resolve localhost to its own machine.
            trust_env=not _is_localhost(origin.host),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=self.concurrency or CONCURRENCY),
            timeout=None,
            follow_redirects=True,
            verify=_get_ssl_context(),
        )


def _announce_decisions(checks: Sequence[_PrefixCheck]) -> None:
    for check in checks:
        check.decided.set()


def _is_localhost(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.rstrip('.')}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified


@cache
def _get_ssl_context() -> SSLContext:
    """Return a cached context. Certificates are slow to load, and a judge creates a client for every batch."""
    return httpx2.create_ssl_context()


def open_served(spec: TargetSpec) -> Endpoint:
    """Return the endpoint that `spec` describes. Raises InputError if its URL or settings are invalid."""
    url = spec.url or ""
    return Endpoint(str(spec.model), url, spec.api_key, spec.concurrency, timeout=spec.timeout, headers=spec.headers)
