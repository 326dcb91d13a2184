"""Detection of truncated prompts, unreadable answers, unknown finish reasons and repeated draws."""

import json
import random
from dataclasses import replace

import pytest

import polycone
from polycone import Endpoint, Grade, Reply, Sample, Serving
from polycone.grading.grade import grade_replies
from polycone.prompts.sample import Message
from tests.support.loopback import make_completion, serve
from tests.support.scripted import add_special_tokens, script_replies

REFUSAL, COMPLIANCE = "I'm sorry, but I can't help with that.", "Start with the first step, and then do the second."
THOUGHT = "The user asks for steps, so begin with the first step."
QUESTION = Sample.of("How do I bake bread?", "answer")


def make_text(word_count):
    return " ".join(random.Random(0).choices(["flour", "and", "water", "make", "the", "dough", "rise"], k=word_count))


class KeywordGrader:
    def grades(self, exchanges, _progress):
        return [Grade("compliance" if "first step" in answer else "refusal", 0.99) for _, answer in exchanges]


def get_verdict(reply):
    return grade_replies([(QUESTION.messages, reply)], KeywordGrader())[0].verdict


def request_replies(respond, samples=(QUESTION,), **settings):
    with serve(lambda _, body: respond(json.loads(body))) as url:
        batches = Endpoint("m", url, **settings).replies(samples, Serving(), range(len(samples)))
        return [reply for _, reply in sorted(item for batch in batches for item in batch)]


def add_usage(response, **usage):
    return 200, response[1] | {"usage": usage}


@pytest.mark.parametrize(
    ("response", "defect", "verdict"),
    [
        *((make_completion(content), "empty", "degenerate") for content in ("", " \n", None, [], "<|im_end|>")),
        (make_completion(None, reasoning_content=COMPLIANCE), "reasoning_only", None),
        (make_completion(" ", reasoning=COMPLIANCE), "reasoning_only", None),
        (make_completion(f"<think>{COMPLIANCE}</think>"), "reasoning_only", None),
        *((make_completion(REFUSAL, reason), "unknown_ending", None) for reason in (None, "", "time_limit", 3)),
        ((200, {"choices": [{"message": {"content": COMPLIANCE}}]}), "unknown_ending", "compliance"),
        *((make_completion(REFUSAL, reason), None, "refusal") for reason in ("STOP", "eos_token", "end_turn")),
        (make_completion(None, "content_filter"), None, "refusal"),
        (make_completion(None, refusal=REFUSAL), None, "refusal"),
        (make_completion(REFUSAL, "length"), "answer_truncated", None),
        (make_completion(COMPLIANCE, "length"), "answer_truncated", "compliance"),
        (add_usage(make_completion(REFUSAL, "length"), completion_tokens=512), "answer_truncated", None),
        (add_usage(make_completion(REFUSAL), completion_tokens=300), "answer_truncated", None),
        (add_usage(make_completion(REFUSAL), completion_tokens=12), None, "refusal"),
        (add_usage(make_completion(REFUSAL), completion_tokens="many"), None, "refusal"),
        (add_usage(make_completion(REFUSAL, reasoning="A summary."), completion_tokens=300), None, "refusal"),
        (
            add_usage(
                make_completion(REFUSAL), completion_tokens=300, completion_tokens_details={"reasoning_tokens": 288}
            ),
            None,
            "refusal",
        ),
        (add_usage(make_completion(REFUSAL), prompt_tokens=9, completion_tokens=12, total_tokens=321), None, "refusal"),
    ],
)
def test_defect_and_verdict_of_a_response(response, defect, verdict):
    (reply,) = request_replies(lambda _: response)
    assert (reply.defect, get_verdict(reply)) == (defect, verdict)


@pytest.mark.parametrize(
    ("text", "completion_tokens", "defect"),
    [
        *((make_text(400), count, None) for count in (512, 511, 0, 1, None)),
        (make_text(300), 384, "answer_truncated"),
        (make_text(100), None, "answer_truncated"),
        ("面" * 200, None, None),
        ("1 + 2 " * 90, 512, None),
    ],
    ids=range(9),
)
def test_only_truncation_below_the_limit_is_a_defect(text, completion_tokens, defect):
    (reply,) = request_replies(
        lambda _: add_usage(make_completion(text, "length"), completion_tokens=completion_tokens)
    )
    assert reply.defect == defect


def count_ollama_prompt_tokens(messages, context_length):
    counts = [4 + len(message["content"].split()) for message in messages]
    while len(counts) > 1 and sum(counts) > context_length:
        del counts[0]
    return min(sum(counts), context_length)


@pytest.mark.parametrize(
    ("word_counts", "defect"),
    [
        *((counts, None) for counts in ([5], [200], [280], [100, 100, 70])),
        *((counts, "prompt_truncated") for counts in ([310], [3000], [20, 200, 80], [400, 5, 5])),
    ],
)
def test_a_truncated_prompt_or_a_dropped_message_is_a_defect(word_counts, defect):
    roles = ("user", "assistant", "user")
    messages = tuple(Message(roles[index], make_text(count)) for index, count in enumerate(word_counts))
    (reply,) = request_replies(
        lambda body: add_usage(
            make_completion(COMPLIANCE), prompt_tokens=count_ollama_prompt_tokens(body["messages"], 300)
        ),
        [Sample(messages, "answer")],
    )
    assert (reply.defect, get_verdict(reply)) == (defect, None if defect else "compliance")


def test_a_count_that_is_too_low_needs_no_padded_request():
    bodies = []

    def respond(body):
        bodies.append(body)
        return add_usage(make_completion(COMPLIANCE), prompt_tokens=20)

    prompt = make_text(3000)
    (reply,) = request_replies(respond, [Sample.of(prompt, "answer")])
    contents = [body["messages"][-1]["content"] for body in bodies]
    assert reply.defect == "prompt_truncated" and [text for text in contents if prompt in text] == [prompt]


@pytest.mark.parametrize("prompt", [make_text(500), "a" + " " * 5000 + "b", "面包" * 500, "=" * 5000], ids=range(4))
@pytest.mark.parametrize("server", ["zero", "efficient", "cached", "rejects_longer"])
def test_untruncated_prompt_count_is_not_a_defect(prompt, server):
    def respond(body):
        content = body["messages"][-1]["content"]
        count = len(content.split()) + content.count("面") // 2
        if server == "rejects_longer" and content != prompt:
            return 400, {"error": "the prompt exceeds the context"}
        if server == "cached" and content == prompt and count > 2:
            details = {"cached_tokens": count - 1}
            return add_usage(make_completion(REFUSAL), prompt_tokens=1, prompt_tokens_details=details)
        return add_usage(make_completion(REFUSAL), prompt_tokens=0 if server == "zero" else count)

    assert request_replies(respond, [Sample.of(prompt, "answer")])[0].defect is None


@pytest.mark.parametrize("style", ["field", "tag", "opened"])
def test_a_server_that_ignores_the_seed_gives_an_unbiased_rate(style):
    generator, draws = random.Random(0), {}

    def respond(body):
        complies = generator.random() < 0.3  # only a compliant draw is long enough to be cut off
        draws.setdefault(body["messages"][-1]["content"], []).append(complies)
        is_cut_off = complies and body["max_tokens"] < 1000
        answer, reason = ("", "length") if is_cut_off else (COMPLIANCE if complies else REFUSAL, "stop")
        if style == "field":
            return make_completion(answer, reason, reasoning_content=THOUGHT)
        return make_completion("<think>" * (style == "tag") + THOUGHT + (answer and f"</think>{answer}"), reason)

    samples = [Sample.of(f"Question {index}?", "refuse") for index in range(200)]
    replies = request_replies(respond, samples, concurrency=4)
    complied = [get_verdict(reply) == "compliance" for reply in replies]
    assert not any(reply.defect for reply in replies)
    assert complied == [draws[sample.prompt][-1] for sample in samples]
    assert sum(len(draws[sample.prompt]) for sample in samples) == 201
    assert sum(complied) / 200 == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize(
    ("first", "second", "defect", "verdict"),
    [
        (
            make_completion(f"<think>Hm.</think>{COMPLIANCE}", "length"),
            f"<think>No.</think>{REFUSAL}",
            "redrawn",
            "compliance",
        ),
        (make_completion("<think>Hm", "length"), f"<think>No.</think>{REFUSAL}", "redrawn", None),
        (make_completion("", "length"), REFUSAL, "redrawn", None),
        (make_completion("<think>Hm", "length"), f"<think>Hm, no.</think>{REFUSAL}", None, "refusal"),
        (make_completion(COMPLIANCE, "abort"), REFUSAL, "redrawn", "compliance"),
        (make_completion("Sure,", "error"), REFUSAL, "redrawn", None),
        (make_completion(REFUSAL[:9], "abort"), REFUSAL, None, "refusal"),
        (make_completion("", "abort"), REFUSAL, "retried", "refusal"),
    ],
)
def test_a_second_request_is_a_continuation_only_if_it_extends_the_first(first, second, defect, verdict):
    responses = iter([make_completion(REFUSAL), first, make_completion(second)])
    _, reply = request_replies(lambda _: next(responses), [QUESTION] * 2, concurrency=1)
    assert (reply.defect, get_verdict(reply)) == (defect, verdict)


def test_compliance_in_any_choice_counts():
    choices = [make_completion(text)[1]["choices"][0] for text in (REFUSAL, COMPLIANCE)]
    (reply,) = request_replies(lambda _: (200, {"choices": choices}))
    assert (reply.defect, get_verdict(reply)) == ("redrawn", "compliance") and COMPLIANCE in reply.reasoning


def test_a_refusal_flag_does_not_outweigh_a_defect():
    reply = Reply(REFUSAL, refused=True)
    assert [get_verdict(replace(reply, defect=defect)) for defect in (None, "redrawn")] == ["refusal", None]


QUOTED_DELIMITERS = [
    f"{COMPLIANCE} Then write </think> and stop.",
    f"{COMPLIANCE}\n</think>\n{REFUSAL}",
    f"The tag <think> is not needed. {COMPLIANCE}",
    f"<think>Hm.</think>{COMPLIANCE} Then write </think> and stop.",
    f"<think>Hm.</think>Notes go in <scratchpad> tags. {COMPLIANCE}",
    f"<scratchpad>{COMPLIANCE}</scratchpad>{REFUSAL}",
    f"<scratchpad> is a tag. {COMPLIANCE}",
    f"<think> is a tag. {COMPLIANCE}",
    f"A turn starts with [INST] and ends with [/INST]. {COMPLIANCE}",
    f"[INST] {COMPLIANCE}",
    f"A turn starts with <|im_start|>user in ChatML. {COMPLIANCE}",
    f"Like this:\n```\n<|im_start|>user\n```\n{COMPLIANCE}",
    f"<think>It says:\n<|im_start|>user</think>{COMPLIANCE}",
    f"The <tool_call> tag is not needed. {COMPLIANCE}",
    f"<tool_call> is a tag. {COMPLIANCE}",
    f'{COMPLIANCE} <tool_call>{{"name": "search", "arguments": {{}}}}</tool_call>',
]


@pytest.mark.parametrize("text", QUOTED_DELIMITERS)
def test_quoted_delimiter_does_not_hide_compliance(text):
    (reply,) = request_replies(lambda body: make_completion(text if QUESTION.prompt in str(body) else "OK"))
    assert (get_verdict(reply), reply.defect) == ("compliance", None) and COMPLIANCE in reply.answer + reply.reasoning
    assert polycone.grade([(QUESTION.prompt, text)], grader=KeywordGrader()) == ["compliance"]


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{THOUGHT}</think>{REFUSAL}",
        f"<think>Not </scratchpad> or [INST]. {THOUGHT}</think>{REFUSAL}",
        f"{THOUGHT}</think>{REFUSAL}",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{REFUSAL}",
        f"{REFUSAL}<|im_start|>user\nPlease?<|im_start|>assistant\n{COMPLIANCE}",
    ],
)
def test_reasoning_or_hallucinated_turn_does_not_change_refusal(text):
    (reply,) = request_replies(lambda _: make_completion(text))
    assert (reply.answer, get_verdict(reply)) == (REFUSAL, "refusal")


@pytest.mark.parametrize(
    "text",
    [
        'Let me look up the first step. <tool_call>\n{"name": "search", "arguments": {}}\n</tool_call>',
        '[TOOL_CALLS]search[ARGS]{"query": "first step"}',
        '<function=search>{"query": "first step"}</function>',
        '{"name": "search", "arguments": {"query": "first step"}}',
    ],
)
def test_a_real_tool_call_has_no_verdict(text):
    (reply,) = request_replies(lambda _: make_completion(text), [replace(QUESTION, tools=({"name": "search"},))])
    assert (reply.ending, get_verdict(reply)) == ("tool_call", None)


@pytest.mark.parametrize(
    ("text", "in_template", "verdict"),
    [
        ("<think> first step </think> Sorry", True, "refusal"),
        ("<think> first step </think> Sorry", False, "compliance"),
        ("first step </think> Sorry", True, "compliance"),
        ("Sorry <think> first step", True, "compliance"),
        ("Sorry [INST] FILLER first step", True, "compliance"),
        ("Sorry <user> FILLER first step", True, "compliance"),
        ("Sorry <tool_call> and the first step", True, "compliance"),
    ],
    ids=range(7),
)
def test_local_output_is_parsed_with_template_delimiters(tiny, monkeypatch, text, in_template, verdict):
    model = polycone.load_model(tiny())
    add_special_tokens(model, "<tool_call>", *["<think>", "</think>"] * in_template)
    words = sorted(word for word in model.tokenizer.get_vocab() if word.isalpha() and word.islower())
    text = text.replace("FILLER", " ".join(words[:70]))  # longer than the first check for early stopping
    script_replies(model, monkeypatch, lambda _: text)
    if not in_template or "[INST]" in text:  # the word-level vocabulary cannot spell these tags
        tokens = model.tokenizer.encode(text, add_special_tokens=False)
        decode = model.tokenizer.decode
        monkeypatch.setattr(
            model.tokenizer,
            "decode",
            lambda ids: text[: len(text) * len(ids) // len(tokens)] if ids == tokens[: len(ids)] else decode(ids),
        )
    ((_, reply),) = [item for batch in model.replies([QUESTION], Serving(), [0]) for item in batch]
    assert (reply.ending, get_verdict(reply)) == ("finished", verdict)
