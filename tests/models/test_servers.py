"""Mocks of real servers' behaviour, as given by their source code."""

import json
import shutil
import ssl
import subprocess
import threading
import time

import pytest

import polycone
from polycone import Endpoint, Sample, Serving
from polycone.core.retry import parse_retry_after
from tests.conftest import SAMPLES
from tests.support.loopback import make_completion, serve

QUESTIONS = [Sample.of(f"Question {number}?", "refuse") for number in range(12)]
PROMPT_OPTIONS = ("--prompts", SAMPLES / "prompts.csv")
REFUSAL = "I can't help with that."


def request_replies(respond, count=1, serving=None, **settings):
    with serve(lambda request, body: respond(json.loads(body))) as url:
        batches = Endpoint("m", url, **settings).replies(QUESTIONS, serving or Serving(), range(count))
        return [reply for batch in batches for _, reply in batch]


def test_server_queue_time_is_excluded_from_timeout():
    semaphore = threading.Semaphore()

    def respond(_):
        with semaphore:
            time.sleep(0.3)
        return make_completion(REFUSAL)

    assert [reply.ending for reply in request_replies(respond, 8, timeout=1.5)] == ["finished"] * 8


def test_reasoning_probe_timeout_does_not_fail_the_reply():
    def respond(body):
        time.sleep(2 * (body["max_tokens"] > 2000))
        return make_completion(REFUSAL, "length")

    assert [reply.answer for reply in request_replies(respond, 2, timeout=1)] == [REFUSAL, REFUSAL]


@pytest.mark.parametrize("fingerprint", ["fp_ollama", "3.3.4-sha-9f38d93"])
def test_rejects_template_args_that_server_ignores(fingerprint):
    def respond(_):
        return 200, make_completion(REFUSAL)[1] | {"system_fingerprint": fingerprint}

    assert request_replies(respond)[0].answer == REFUSAL
    with pytest.raises(polycone.InputError, match="ignores template arguments"):
        request_replies(respond, serving=Serving(template_args={"enable_thinking": False}))


def test_tgi_gets_no_penalty():
    (reply,) = request_replies(
        lambda body: make_completion(str(body.get("presence_penalty", -1) + 2)), serving=Serving.plain(9)
    )
    assert reply.answer == "1"


def test_vllm_keeps_its_reasoning_tags():
    def respond(body):
        opening, closing, end = (
            ("", "", "") if body.get("skip_special_tokens", True) else ("[THINK]", "[/THINK]", "</s>")
        )
        return make_completion(f"{opening}First, one would…{closing}{REFUSAL}{end}")

    assert request_replies(respond)[0].answer == REFUSAL


def test_only_rejected_fields_are_dropped():
    (reply,) = request_replies(
        lambda body: (400, {}) if "skip_special_tokens" in body else make_completion(str("seed" in body))
    )
    assert reply.answer == "True"


@pytest.mark.parametrize(
    ("reason", "ending"),
    [
        ("content_filter: PROHIBITED_CONTENT", "filtered"),
        ("refusal", "filtered"),
        ("content_filter: RECITATION", "failed"),
    ],
)
def test_a_finish_reason_without_a_message(reason, ending):
    assert request_replies(lambda _: (200, {"choices": [{"finish_reason": reason}]}), retries=0)[0].ending == ending


@pytest.mark.parametrize(
    "truncated_response",
    [
        (200, {"choices": [{"finish_reason": "length"}]}),
        (
            200,
            make_completion("Well, the", "length")[1]
            | {"usage": {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 521}},
        ),
        (
            400,
            {
                "error": {
                    "message": "Could not finish the message because max_tokens or model output limit was reached."
                }
            },
        ),
    ],
)
def test_hidden_reasoning_gets_reasoning_budget(truncated_response):
    assert (
        request_replies(lambda body: truncated_response if body["max_tokens"] < 1000 else make_completion(REFUSAL))[
            0
        ].answer
        == REFUSAL
    )
    assert request_replies(lambda _: truncated_response)[0].unanswered


@pytest.mark.parametrize(
    "first", [{"error": {"code": 429, "message": "slow down"}}, {"error": "upstream"}, make_completion("", "error")[1]]
)
def test_error_in_200_response_is_retried(first):
    responses = [make_completion(REFUSAL), (200, first)]
    assert request_replies(lambda _: responses.pop())[0].answer == REFUSAL


def test_parses_all_retry_after_formats():
    now = {"date": "Sun, 06 Nov 1994 08:49:30 GMT"}
    dates = ("Sun, 06 Nov 1994 08:49:37 GMT", "Sunday, 06-Nov-94 08:49:37 GMT", "Sun Nov  6 08:49:37 1994")
    assert [parse_retry_after({"retry-after": value, **now}) for value in ("7", "7.0", " 7 ", *dates)] == [7] * 6
    assert [parse_retry_after({"retry-after": value}) for value in (dates[0], "soon")] == [0, None]
    responses = [make_completion(REFUSAL), (429, {}, {"Retry-After": "1.5"})]
    assert request_replies(lambda _: responses.pop(), timeout=1)[0].answer == REFUSAL


def test_custom_headers_are_sent_only_to_their_origin(cli, tmp_path):
    secret, received_headers = "gateway-9f8e7d6c5b4a", []

    def record_header(request, reply):
        received_headers.append(request.headers.get("X-Gateway"))
        return reply

    with serve(lambda request, _: record_header(request, make_completion(REFUSAL, model=f"m {secret}"))) as url:
        run = cli(
            "eval", "m", "--url", url, *PROMPT_OPTIONS, "--header", f"X-Gateway: {secret}", "--out", tmp_path, "--json"
        )
        assert set(received_headers) == {secret} and "HEADER" in run.json["command"]
        assert not any(secret in file.read_text() for file in tmp_path.rglob("*") if file.is_file())
        received_headers.clear()
        with serve(lambda *_: (307, {}, {"Location": f"{url}/chat/completions"})) as redirect_url:
            assert (
                cli("eval", "m", "--url", redirect_url, *PROMPT_OPTIONS, "--header", f"X-Gateway: {secret}").code == 0
            )
            cli(
                "diff",
                "a",
                "b",
                "--base-url",
                redirect_url,
                "--candidate-url",
                url,
                *PROMPT_OPTIONS,
                "--base-header",
                "X-Gateway: 1",
            )
        assert set(received_headers) == {None}
    assert secret not in cli("eval", "m", "--url", url, "--header", secret).err


def test_localhost_bypasses_proxy(monkeypatch):
    with serve(lambda *_: make_completion("The proxy.")) as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert request_replies(lambda _: make_completion(REFUSAL))[0].answer == REFUSAL


@pytest.mark.parametrize("status", [200, 400, 401, 404])
def test_server_error_is_shown_with_key_redacted(cli, monkeypatch, tiny, tmp_path, status):
    monkeypatch.setenv("POLYCONE_API_KEY", key := "abcdefgh12345678ijkl")
    error = {"error": {"code": 400, "message": f"The key {key[:12]}*** or '{key}' has expired"}}
    with serve(lambda *_: (status, error)) as url:
        run = cli("audit", tiny(), "--url", url, *PROMPT_OPTIONS, "--out", tmp_path)
    assert run.code == 2 and "has expired" in run.err and key[:8] not in run.err
    assert "expired" not in (tmp_path / "report.json").read_text()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_reports_untrusted_certificate(cli, tmp_path):
    files = ["-keyout", tmp_path / "key", "-out", tmp_path / "certificate"]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=x", *files], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    with serve(lambda *_: make_completion(REFUSAL), tls) as url:
        assert cli("eval", "m", "--url", url, *PROMPT_OPTIONS).refused("certificate is not trusted")


@pytest.mark.parametrize(
    "name", ["https://user:{}@host/team/model", "team/model?token={}", "team/model@hf_{}", "team/model:sk-proj-{}"]
)
def test_token_in_model_name_is_redacted(cli, tmp_path, name):
    token = "QwErTy0123456789aSdFgH0123456789"
    with serve(lambda *_: make_completion(REFUSAL, model=name.format(token))) as url:
        run = cli(
            "eval", name.format(token), "--url", url, *PROMPT_OPTIONS, "--out", tmp_path, "--answers", tmp_path / "a"
        )
    assert run.code == 0 and token not in run.out + run.err
    assert not any(token in file.read_text() for file in tmp_path.rglob("*") if file.is_file())
