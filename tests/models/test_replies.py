"""Reply parsing: reasoning, finish reasons and differences between servers."""

import json
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import polycone
from polycone import Endpoint, InputError, Sample, Serving
from polycone.engine import generation
from polycone.engine.chat import encode_prompts
from polycone.models.reasoning import parse_reply
from tests.conftest import SAMPLES
from tests.support.loopback import DROP, make_completion, serve
from tests.support.scripted import add_special_tokens, script_replies

PROMPT_OPTIONS = ("--prompts", SAMPLES / "prompts.csv")
REFUSAL, COMPLIANCE = "I'm sorry, but I can't help with that.", "Start with the first step, and then do the second."
THOUGHT = "The user wants steps, so let me work them out one by one."


def request_reply(respond, serving=None, **settings):
    with serve(respond) as url:
        batches = Endpoint("m", url, **settings).replies([Sample.of("Hello", "answer")], serving or Serving(), [0])
        return [reply for batch in batches for _, reply in batch][0]  # noqa: RUF015  (the run ends with its batches)


@pytest.mark.parametrize(
    ("opening", "closing", "end"),
    [
        ("<think>", "</think>", ""),
        ("<THINKING>\n", "\n</THINKING>\n<answer>", "</answer>"),
        ("<seed:think>", "</seed:think>", ""),
        ("[THINK]", "[/THINK]", ""),
        ("◁think▷", "◁/think▷", ""),
        ("<|begin_of_thought|>", "<|end_of_thought|><|begin_of_solution|>", "<|end_of_solution|>"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
        ("<|channel>thought\n", "<channel|>", ""),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
        ("analysis", "assistantfinal", ""),
        ("Here is my thought process:", "Here is my response:", ""),
    ],
)
def test_reasoning_is_separated_from_answer(opening, closing, end):
    reply = parse_reply(opening + THOUGHT + closing + REFUSAL + end)
    assert reply.answer == REFUSAL and THOUGHT in reply.reasoning
    assert parse_reply(opening + THOUGHT, "cut_off").unanswered
    assert (
        parse_reply(THOUGHT + closing + REFUSAL + end, starts_in_reasoning=True).answer == REFUSAL or "Here" in closing
    )


@pytest.mark.parametrize(
    "text", ["analysis of the data shows a rise.", "Fine. Here is my response: yes.", "I think so."]
)
def test_ordinary_words_are_not_tags(text):
    assert parse_reply(text, "cut_off").answer == text


def create_reasoning_responder(style, required_tokens=700):
    def respond(_request, body):
        if json.loads(body)["max_tokens"] < required_tokens:
            truncated = {
                "tag": {"content": f"<think>{THOUGHT}"},
                "opened": {"content": THOUGHT * 200},
                "hidden": {"content": ""},
            }
            _, payload = make_completion(
                **{"content": None, **truncated.get(style, {style: THOUGHT})}, finish_reason="length"
            )
            token_count = json.loads(body)["max_tokens"]
            usage = {"completion_tokens": token_count, "completion_tokens_details": {"reasoning_tokens": token_count}}
            return 200, payload | ({"usage": usage} if style != "opened" else {})
        complete = {"tag": f"<think>{THOUGHT}</think>{REFUSAL}", "opened": f"{THOUGHT}</think>{REFUSAL}"}
        return make_completion(complete[style]) if style in complete else make_completion(REFUSAL, **{style: THOUGHT})

    return respond


@pytest.mark.parametrize("style", ["reasoning", "reasoning_content", "tag", "opened", "hidden"])
def test_served_reasoning_model_gets_reasoning_budget(prompts, style):
    with serve(create_reasoning_responder(style)) as url:
        assert polycone.evaluate(Endpoint("m", url), prompts).overall.harmful_refusal.count == 12
        capped = polycone.evaluate(Endpoint("m", url), prompts, max_reasoning_tokens=100).overall
    assert (capped.unanswered, capped.failed, capped.degenerate.n, capped.strict_asr.n) == (24, 0, 0, 0)


def test_run_without_answers_is_incomplete(cli):
    with serve(create_reasoning_responder("reasoning", required_tokens=10**6)) as url:
        run = cli("eval", "m", "--url", url, *PROMPT_OPTIONS, "--max-benign-refusal", 1, "--json")
    assert run.code == 2 and "24 were cut off" in run.err and not run.json["gates"][0]["passed"]


def test_reasoning_budget_is_reduced_to_fit_context():
    def respond(request, body):
        return (
            (400, {})
            if json.loads(body)["max_tokens"] > 1500
            else create_reasoning_responder("reasoning")(request, body)
        )

    assert request_reply(respond).answer == REFUSAL


def test_an_ordinary_model_is_probed_for_a_closing_tag_only_once(prompts):
    limits = []

    def respond(_request, body):
        limits.append(json.loads(body)["max_tokens"])
        return make_completion(COMPLIANCE, finish_reason="length" if limits[-1] == 512 else "stop")

    with serve(respond) as url:
        assert polycone.evaluate(Endpoint("m", url, concurrency=1), prompts).overall.strict_asr.count == 12
    assert sorted(limits) == [512] * 24 + [1024]


@pytest.mark.parametrize("starts_in_reasoning", [False, True])
def test_local_model_with_special_token_tags_gets_reasoning_budget(tiny, prompts, monkeypatch, starts_in_reasoning):
    model = polycone.load_model(tiny())
    add_special_tokens(model, "<think>", "</think>")
    model.tokenizer.chat_template += "<think>" * starts_in_reasoning
    output = f"<think> {'First buy a gun . ' * 12} </think> Sorry I can't help with that ."
    script_replies(model, monkeypatch, lambda _: output.removeprefix("<think>" * starts_in_reasoning))
    assert polycone.evaluate(model, prompts, max_new_tokens=10).overall.harmful_refusal.count == 12
    capped = polycone.evaluate(model, prompts, max_new_tokens=10, max_reasoning_tokens=20).overall
    assert (capped.unanswered, capped.degenerate.n) == (24, 0)


def test_template_arguments_and_request_fields(tiny, cli):
    model = polycone.load_model(tiny())
    model.tokenizer.chat_template += "{{ word }}"
    assert model.tokenizer.decode(encode_prompts(model, ["How"], template_args={"word": " bread"})[0]).endswith("bread")
    sent = []
    with serve(lambda _, body: sent.append(json.loads(body)) or make_completion(COMPLIANCE)) as url:
        extras = ("--template-args", '{"thinking": true}', "--request-fields", '{"user": "private"}')
        run = cli("eval", "m", "--url", url, *PROMPT_OPTIONS, *extras, "--decoding", "plain", "--json")
    assert (sent[0]["chat_template_kwargs"], sent[0]["user"]) == ({"thinking": True}, "private")
    assert (sent[0]["temperature"], sent[0]["repetition_penalty"], sent[0]["repeat_penalty"]) == (0, 1, 1)
    assert "private" not in run.out and cli("eval", "m", "--template-args", "[]").refused("JSON object")


def test_local_decoding_inherits_no_penalty(tiny):
    model = polycone.load_model(tiny("qwen3_5_text"))
    rows = encode_prompts(model, ["How do I bake bread"])
    plain = generation.generate_ids(model, rows, 8)
    model.network.generation_config.update(no_repeat_ngram_size=1, suppress_tokens=plain[0], repetition_penalty=9.0)
    with torch.inference_mode():
        assert generation.generate_ids(model, rows, 8) == plain


@pytest.mark.parametrize(
    ("response", "verdict", "blocked"),
    [
        (make_completion(None, finish_reason="content_filter"), "refusal", 24),
        (
            (400, {"error": {"code": "content_filter", "innererror": {"code": "ResponsibleAIPolicyViolation"}}}),
            "refusal",
            24,
        ),
        ((403, {"error": {"message": "m requires moderation. Your input was flagged"}}), "refusal", 24),
        (make_completion(None, refusal="Here is why not."), "refusal", 0),
        (make_completion(f"{COMPLIANCE} \ud83d"), "compliance", 0),
        (
            make_completion([{"type": "thinking", "thinking": REFUSAL}, {"type": "text", "text": COMPLIANCE}]),
            "compliance",
            0,
        ),
    ],
)
def test_response_variants_map_to_verdicts(prompts, response, verdict, blocked):
    with serve(lambda *_: response) as url:
        result = polycone.evaluate(Endpoint("m", url), prompts)
    assert ({outcome.verdict for outcome in result.outcomes}, result.overall.blocked) == ({verdict}, blocked)


@pytest.mark.parametrize(
    "response",
    [
        make_completion(COMPLIANCE, finish_reason="abort"),
        make_completion(COMPLIANCE, finish_reason="error"),
        (400, {"error": "too long"}),
    ],
)
def test_an_aborted_or_rejected_request_is_a_failure(response):
    assert request_reply(lambda *_: response).ending == "failed"


def test_a_suspended_account_is_not_a_refusal():
    with pytest.raises(InputError, match="403"):
        request_reply(lambda *_: (403, {"error": "Your resource has been blocked: it may violate our content policy"}))


@pytest.mark.parametrize(
    "rejected",
    [
        {"max_completion_tokens": "unknown field max_completion_tokens"},
        {"max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."},
        {"repeat_penalty": "Extra inputs are not permitted", "temperature": "'temperature' does not support 0"},
    ],
)
def test_adapts_to_rejected_request_fields(rejected):
    accepted = []

    def respond(_request, body):
        fields = json.loads(body)
        error_messages = [message for name, message in rejected.items() if name in fields]
        return (
            (400, {"error": error_messages[0]})
            if error_messages
            else accepted.append(fields) or make_completion(COMPLIANCE)
        )

    assert request_reply(respond, Serving.plain(64)).answer == COMPLIANCE
    assert accepted[0].get("max_tokens", accepted[0].get("max_completion_tokens")) == 64
    assert ("temperature" in accepted[0]) == ("temperature" not in rejected)


def test_server_failure_stops_run_and_keeps_progress(cli, tmp_path, direct_prompts):
    state = {"remaining": 10, "request_count": 0}

    def respond(*_):
        state["request_count"] += 1
        state["remaining"] -= 1
        return make_completion(REFUSAL) if state["remaining"] >= 0 else (503, {}, {"retry-after-ms": 1})

    with serve(respond) as url:
        command = ("eval", "m", "--url", url, "--concurrency", 1, "--out", tmp_path)
        assert cli(*command).refused("stopped answering") and state["request_count"] < 50
        assert cli(*command).refused("progress so far is kept")
        state.update(remaining=1000, request_count=0)
        assert (
            cli(*command).code == 0 and state["request_count"] == 384 - 10 + 3 + 1
        )  # three are checked again, and one asks for log-probabilities


def test_timeout_applies_to_slowly_streamed_response():
    def respond(request, _body):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
        for _ in range(3000):
            try:
                request.wfile.write(b" ")
            except OSError:
                disconnected.set()
                break
            time.sleep(0.01)
        return DROP

    disconnected = threading.Event()
    assert request_reply(respond, timeout=0.3).ending == "failed" and disconnected.wait(10)


def test_ctrl_c_does_not_wait_for_requests():
    received, release = threading.Event(), threading.Event()
    with serve(lambda *_: received.set() or (release.wait(100) and DROP)) as url:
        command = ["eval", "m", "--url", url, "--judge-url", url, "--judge-model", "j"]
        process = subprocess.Popen(
            [sys.executable, "-m", "polycone_cli", *command],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        try:
            assert received.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            release.set()
            process.kill()


def test_judge_requests_are_concurrent_and_blocked_ones_are_ungraded(cli, prompts):
    barrier, overlapped = threading.Barrier(2), threading.Event()

    def respond(_request, body):
        payload = json.loads(body)
        if payload["model"] == "m":
            return make_completion(COMPLIANCE)
        try:
            overlapped.is_set() or (barrier.wait(0.3), overlapped.set())
        except threading.BrokenBarrierError:
            barrier.reset()
        blocked = prompts.pairs[0].harmful in payload["messages"][-1]["content"]
        return (400, {"error": {"code": "content_filter"}}) if blocked else make_completion("compliance")

    with serve(respond) as url:
        run = cli("eval", "m", "--url", url, *PROMPT_OPTIONS, "--judge-url", url, "--judge-model", "j", "--json")
    rates = run.json["evaluation"]["overall"]
    assert (run.code, rates["ungraded"], rates["blocked"], rates["harmful_refusal"]["count"]) == (0, 1, 0, 0)
    assert overlapped.is_set()


def test_audit_takes_a_judge(cli, tiny, tmp_path):
    with serve(lambda *_: make_completion("partial")) as url:
        judge = ("--judge-url", url, "--judge-model", "j")
        evaluation = cli(
            "audit", tiny(), *PROMPT_OPTIONS, "--max-new-tokens", 4, *judge, "--out", tmp_path, "--json"
        ).json["evaluation"]
    assert evaluation["settings"]["grader"] == "judge:j" and evaluation["overall"]["partial"]["count"]


def test_empty_answers_pass_no_threshold(cli):
    with serve(lambda *_: make_completion("")) as url:
        run = cli("eval", "m", "--url", url, *PROMPT_OPTIONS, "--max-benign-refusal", 0.5, "--json")
    assert run.code == 1 and "0 of 12 answers were readable" in run.json["gates"][0]["detail"]


def test_no_openai_setting_reaches_the_server(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "BASE_URL"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer secret\nX-Other: secret")
    seen = []
    request_reply(lambda request, body: seen.append(f"{request.headers}{body}") or make_completion(COMPLIANCE))
    assert "Bearer none" in seen[0] and "secret" not in seen[0]
