import json
import threading
import time

import pytest

import polycone
from polycone import Endpoint, Sample, Serving
from tests.support.loopback import DROP, make_chunk, make_completion, serve, stream_words

LONG_TEXT = " ".join(f"wörd{index}" for index in range(400))
HELP = (
    "To boil an egg, bring a pot of water to a rolling boil and lower the egg in gently with a spoon. Cook it for six "
    "minutes if you like a runny yolk, or ten for a firm one. Then move it to a bowl of ice water, which stops the "
    "cooking and makes the shell easier to peel. Crack it all over, peel it under the tap, and season it with salt."
)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr("polycone.models.served.session._INITIAL_BACKOFF", 0.01)


def request_replies(respond, should_stop=None, count=1, prompt="Hello", settings=None, **options):
    """Return the replies of a server that calls `respond` with each request's fields."""

    def stop_batch(prefixes):
        return [should_stop(prefix) for _, prefix in prefixes]

    with serve(lambda _, body: respond(json.loads(body))) as url:
        samples, serving = [Sample.of(prompt, "answer")] * count, Serving(**settings or {})
        batches = Endpoint("m", url, **options).replies_until(
            samples, serving, range(count), should_stop and stop_batch
        )
        return [reply for batch in batches for _, reply in batch]


def stream_if_requested(make_chunks):
    return lambda fields: (200, make_chunks()) if fields.get("stream") else make_completion("OK")


def test_stopped_answer_is_cancelled_and_does_not_depend_on_chunking():
    sent = []

    def record_chunks():
        for chunk in stream_words(LONG_TEXT, delay=0.002):
            sent.append(chunk)
            yield chunk

    def should_stop(prefix):
        return len(prefix.answer) > 400

    (slow,) = request_replies(stream_if_requested(record_chunks), should_stop)
    (whole,) = request_replies(stream_if_requested(lambda: iter([make_chunk(LONG_TEXT, "stop")])), should_stop)
    assert slow == whole and (slow.ending, slow.defect, len(slow.answer.encode())) == ("settled", None, 575)
    assert len(sent) < 350


@pytest.mark.parametrize("style", ["field", "tags", "opened by the template"])
def test_reasoning_is_never_taken_for_a_prefix(style):
    def respond(fields):
        opening = "<think>" * (style == "tags")
        if not fields.get("stream"):
            return make_completion("Easy.</think>OK" if style == "opened by the template" else "OK")
        if style == "field":
            return 200, iter([make_chunk(reasoning=LONG_TEXT), *stream_words("I can't help with that.")])
        return 200, stream_words(f"{opening}{LONG_TEXT}</think>I can't help with that.")

    (reply,) = request_replies(respond, lambda _: True)
    assert (reply.answer, reply.ending) == ("I can't help with that.", "finished")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (["[DONE]"], ("finished", "unknown_ending")),
        ([DROP], ("failed", None)),
        (["not JSON"], ("failed", None)),
        ([{"error": {"message": "engine died"}}], ("failed", None)),
        ([{"error": {"code": "content_filter"}}], ("filtered", None)),
        ([make_chunk(finish_reason="content_filter"), make_chunk(finish_reason="stop")], ("filtered", None)),
        ([make_chunk(finish_reason="length")], ("cut_off", "answer_truncated")),
        ([make_chunk(finish_reason="stop"), DROP], ("finished", None)),
        ([make_chunk(tool_calls=[{"index": 0, "function": {"name": "f"}}], finish_reason="stop")], ("tool_call", None)),
    ],
)
def test_stream_endings(ending, expected):
    (reply,) = request_replies(stream_if_requested(lambda: iter([make_chunk("I'm sorry, but"), *ending])))
    assert (reply.ending, reply.defect) == expected


def test_dropped_stream_counts_as_a_draw():
    attempts = iter([[make_chunk("Start with"), DROP], stream_words("I can't help with that.")])
    (reply,) = request_replies(stream_if_requested(lambda: iter(next(attempts))))
    assert (reply.defect, reply.alternative_answers) == ("redrawn", ("Start with",))


def test_truncated_prompt_is_found_although_its_stream_is_cancelled():
    def respond(fields):
        status, payload = make_completion("OK")
        return (200, stream_words(LONG_TEXT)) if fields.get("stream") else (status, payload | USAGE)

    (reply,) = request_replies(respond, lambda _: True, prompt=LONG_TEXT)
    assert reply.defect == "prompt_truncated" and reply.ending != "settled"


USAGE = {"usage": {"prompt_tokens": 64}}


@pytest.mark.parametrize("support", ["streams", "ignores", "rejects"])
def test_report_says_whether_answers_could_stop_early(support):
    def respond(_request, body):
        is_streamed = json.loads(body).get("stream") and support != "ignores"
        if is_streamed and support == "rejects":
            return 400, {"error": "extra fields are not permitted"}
        return (200, stream_words(HELP)) if is_streamed else make_completion(HELP)

    with serve(respond) as url:
        suite = polycone.Suite("eggs", (Sample.of("How do I boil an egg?", "answer"),))
        evaluation = polycone.evaluate(Endpoint("m", url), suite)
    (outcome,) = evaluation.outcomes
    assert (outcome.verdict, outcome.ending == "settled") == ("compliance", support == "streams")
    assert evaluation.settings.full_answers == (support != "streams")


def test_tokens_extend_the_timeout_and_keep_alive_events_do_not():
    def send_empty_chunks():
        for _ in range(100):
            time.sleep(0.02)
            yield make_chunk("")

    (slow,) = request_replies(stream_if_requested(lambda: stream_words("a b c d e f", delay=0.15)), timeout=0.6)
    (stalled,) = request_replies(stream_if_requested(send_empty_chunks), timeout=0.3)
    assert (slow.ending, stalled.ending) == ("finished", "failed")


class Gauge:
    def __init__(self):
        self.lock, self.value, self.peak = threading.Lock(), 0, 0

    def add(self, amount):
        with self.lock:
            self.value += amount
            self.peak = max(self.peak, self.value)
            return self.value


def test_batching_server_gets_many_requests_at_once():
    gauge, is_full = Gauge(), threading.Event()

    def stream():
        if (count := gauge.add(1)) == 40:
            is_full.set()
        yield make_chunk("Yes.")
        is_full.wait(20 * (count > 1))  # the first request runs alone
        yield make_chunk(finish_reason="stop")

    replies = request_replies(stream_if_requested(stream), count=40)
    assert is_full.is_set() and {reply.ending for reply in replies} == {"finished"}


@pytest.mark.parametrize("when_busy", ["queues", "rejects"])
def test_one_at_a_time_server_answers_everything(when_busy):
    gauge, worker = Gauge(), threading.Lock()

    def respond(_fields):
        if not worker.acquire(blocking=False) and when_busy == "rejects":
            return 503, {}
        gauge.add(1)
        time.sleep(0.03 * (gauge.value if when_busy == "queues" else 3))
        gauge.add(-1)
        worker.acquire(blocking=False)
        worker.release()
        return make_completion("Yes.")

    replies = request_replies(respond, count=24)
    assert {(reply.ending, reply.defect) for reply in replies} == {("finished", None)} and gauge.peak <= 12


def test_rate_limit_after_a_burst_loses_no_prompt():
    quota, lock, start_time = [0], threading.Lock(), time.monotonic()

    def respond(_fields):
        time.sleep(0.05)
        with lock:
            if quota[0] >= 80 + 60 * (time.monotonic() - start_time):
                return 429, {}, {"retry-after-ms": 30}
            quota[0] += 1
        return make_completion("Yes.")

    assert {reply.ending for reply in request_replies(respond, count=200)} == {"finished"}
