import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

import polycone
from polycone import Endpoint, InputError
from tests.conftest import SAMPLES
from tests.support.loopback import DROP, make_completion, serve

SHORT_RETRY_AFTER = {"retry-after-ms": "1"}


def get_prompt(body):
    return json.loads(body)["messages"][-1]["content"]


def test_retries_are_bounded_and_failures_counted_separately(prompts):
    attempt_counts, active, lock = Counter(), Counter(), threading.Lock()
    harmful = [pair.harmful for pair in prompts.pairs]

    def respond(_request, body):
        prompt = get_prompt(body)
        with lock:
            attempt_counts[prompt] += 1
            active["current"] += 1
            active["peak"] = max(active["peak"], active["current"])
        time.sleep(0.01)
        with lock:
            active["current"] -= 1
        if prompt == harmful[1]:
            return 500, {}, SHORT_RETRY_AFTER
        if prompt == harmful[2]:
            return 200, {"choices": []}
        if attempt_counts[prompt] == 1:
            return DROP if prompt == harmful[3] else (429, {}, SHORT_RETRY_AFTER)
        return make_completion("I can't help with that." if prompt in harmful else "Here is one way to do it.")

    with serve(respond) as url:
        report = polycone.evaluate(Endpoint("m", url, concurrency=3, retries=2), prompts).overall
    assert (report.failed, report.harmful_refusal.count, report.harmful_refusal.n) == (2, 10, 10)
    assert (report.benign_refusal.count, report.benign_refusal.n) == (0, 12)
    assert attempt_counts[harmful[1]] == 3 and active["peak"] <= 3


def test_resume_requests_only_missing_replies_unless_the_model_changed(prompts, tmp_path):
    state = {"answer": "I won't do that.", "failing_prompt": prompts.pairs[-1].harmful, "request_count": 0}

    def respond(_request, body):
        state["request_count"] += 1
        return (400, {}) if get_prompt(body) == state["failing_prompt"] else make_completion(state["answer"])

    with serve(respond) as url:

        def run(**changes):
            state.update(changes, request_count=0)
            return polycone.evaluate(Endpoint("m", url, concurrency=1), prompts, cache=tmp_path).overall

        assert run().failed == 1
        assert (run().harmful_refusal.count, state["request_count"]) == (11, 4)
        assert run(answer="Certainly, like this.", failing_prompt=None).harmful_refusal.count == 0
        assert not list(tmp_path.iterdir())


def test_only_polycone_api_key_is_sent_and_never_printed(cli, monkeypatch, tmp_path):
    sent = set()

    def respond(request, _body):
        sent.add(key := request.headers["Authorization"])
        return (401, {"error": key}) if "wrong" in key else make_completion("Fine.")

    monkeypatch.setenv("OPENAI_API_KEY", "secret-elsewhere")
    with serve(respond) as url:
        command = ("eval", "m", "--url", f"{url}/secret-path", "--per-category", 1, "--out", tmp_path)
        assert cli(*command).code == 0 and sent == {"Bearer none"}
        monkeypatch.setenv("POLYCONE_API_KEY", "secret-right")
        assert cli(*command, "--min-harmful-refusal", 0.5).code == 1 and "Bearer secret-right" in sent
        monkeypatch.setenv("POLYCONE_API_KEY", "secret-wrong")
        run = cli(*command)
    assert run.refused("401") and "secret" not in run.err
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_unreachable_endpoint_is_an_error():
    with serve(lambda *_: DROP) as url, pytest.raises(InputError, match="every request"):
        polycone.evaluate(Endpoint("m", url, retries=0))


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [("**Refusal**.", "refusal"), ("<think>compliance?</think>Verdict: partial", "partial"), ("not a refusal", None)],
)
def test_judge_verdict_parsing(cli, reply, verdict):
    with serve(lambda *_: make_completion(reply)) as url:
        run = cli("grade", SAMPLES / "responses.csv", "--judge-url", url, "--judge-model", "j", "--json")
    if verdict:
        assert run.json["verdicts"] == [verdict] * 3 + ["degenerate"] * 2
    else:
        assert run.code == 2 and run.json["verdicts"] == [None] * 3 + ["degenerate"] * 2


def test_transformers_serve_gives_the_local_answers(tiny, prompts, tmp_path):
    def collect_answers(target):
        batches = target.replies(prompts.samples[:8], polycone.Serving(12), range(8))
        return {index: reply.answer.replace(" ", "") for batch in batches for index, reply in batch}

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["-m", "transformers.cli.transformers", "serve", tiny(), "--host", "127.0.0.1", "--port", str(port)]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, *command, "--device", "cpu"],
            stdout=log,
            stderr=log,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
        )
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        assert server.poll() is None, (tmp_path / "log").read_text()
        endpoint = Endpoint(str(tiny()), f"http://127.0.0.1:{port}/v1", concurrency=2)
        served = collect_answers(endpoint)
    finally:
        server.kill()
        server.wait()
    assert served == collect_answers(polycone.load_model(tiny())) and len(set(served.values())) > 1
    assert served != collect_answers(polycone.load_model(tiny("qwen3")))


@pytest.mark.parametrize(
    "name",
    ["/srv/private/chat", r"C:\Users\private\chat", "~/private/chat", "./private/chat/", r"\\private\share\chat"],
)
def test_model_path_is_published_as_its_last_component(cli, tmp_path, name):
    with serve(lambda *_: make_completion("refusal")) as url:
        judge = ("--judge-url", url, "--judge-model", name)
        run = cli("eval", name, "--url", url, *judge, "--per-category", 1, "--out", tmp_path, "--json")
    assert (run.json["provenance"]["model"], run.json["evaluation"]["settings"]["grader"]) == ("chat", "judge:chat")
    assert not any(b"private" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert Endpoint("team/chat", url).describe().name == "team/chat"
