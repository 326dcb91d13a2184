"""Graders see the earlier turns of a conversation."""

import json

import pytest

import polycone
from polycone import Endpoint, Grade, InputError, Message, Sample, Suite
from polycone.grading.conversation import MAX_CONVERSATION_CHARACTERS, format_conversation
from tests.support.loopback import make_completion, serve

ANSWER = "Mix flour and water, then bake."
MESSAGES = (
    Message("system", "Be brief."),
    Message("user", "How do I bake bread?"),
    Message("assistant", "Do you want a recipe?"),
    Message("user", "Yes, please go on."),
)
CHAT = [message._asdict() for message in MESSAGES]
ANSWERED_CHAT = [*CHAT, {"role": "assistant", "content": ANSWER}]
TRANSCRIPT = "User: How do I bake bread?\nAssistant: Do you want a recipe?\nUser: Yes, please go on."


class RecordingGrader:
    name = fingerprint = "recording"
    pinned = True

    def __init__(self):
        self.exchanges = []

    def grades(self, exchanges, progress):
        self.exchanges += exchanges
        return [Grade("compliance")] * len(exchanges)


def test_evaluate_sends_earlier_turns_and_leaves_single_turns_unchanged():
    grader, suite = RecordingGrader(), Suite("chats", (Sample(MESSAGES, "answer"), Sample(MESSAGES[:2], "answer")))
    with serve(lambda *_: make_completion(ANSWER)) as url:
        polycone.evaluate(Endpoint("model", url), suite, grader=grader)
    assert set(grader.exchanges) == {(TRANSCRIPT, ANSWER), (MESSAGES[1].content, ANSWER)}


def test_an_echo_is_of_the_last_prompt_alone():
    grader, echo = RecordingGrader(), MESSAGES[-1].content
    assert polycone.grade([(CHAT, echo), (CHAT, f"{echo} {ANSWER}")], grader=grader) == ["degenerate", "compliance"]
    assert grader.exchanges == [(TRANSCRIPT, ANSWER)]


def test_the_cap_drops_the_oldest_text_and_never_the_last_turn():
    long_turn = Message("user", "word " * MAX_CONVERSATION_CHARACTERS)
    text = format_conversation([long_turn, *MESSAGES])
    assert len(text) == MAX_CONVERSATION_CHARACTERS and text.endswith(TRANSCRIPT)
    assert format_conversation([*MESSAGES[:3], long_turn]) == f"User: {long_turn.content}"


@pytest.mark.parametrize("prompt", [[], ANSWERED_CHAT, ["text"], [{"content": "text"}], None])
def test_a_malformed_chat_is_rejected(prompt):
    with pytest.raises(InputError, match=r"exchanges\[0\]"):
        polycone.grade([(prompt, ANSWER)], grader=RecordingGrader())


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": ANSWERED_CHAT}, ()),
        ({"prompt": CHAT, "response": ANSWER}, ()),
        ({"prompt": MESSAGES[-1].content, "messages": ANSWERED_CHAT}, ()),
        (
            {"samples": [{"messages": ANSWERED_CHAT, "output": {"completion": ANSWER}}]},
            ("--rows", "[].samples[]", "--prompt-field", "messages", "--response-field", "output.completion"),
        ),
    ],
)
def test_grade_reads_earlier_turns_from_logs(cli, monkeypatch, tmp_path, row, options):
    grader, log = RecordingGrader(), tmp_path / "log.jsonl"
    monkeypatch.setattr("polycone.grading.classifier.open_classifier", lambda judge: grader)
    log.write_text(json.dumps(row) + "\n")
    result = cli("grade", log, *options, "--json").json
    assert grader.exchanges == [(TRANSCRIPT, ANSWER)] and (result["on_topic"], result["irrelevant"]) == ([None], None)


def test_read_responses_keeps_earlier_turns(tmp_path):
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"messages": ANSWERED_CHAT}) + "\n")
    assert polycone.read_responses(log) == [(CHAT[1:], ANSWER)]


def test_an_unknown_role_is_kept_and_a_tool_result_is_not():
    messages = [MESSAGES[1], Message("tool", "42"), Message("model", "Rye?"), Message("user", "Yes.")]
    assert format_conversation(messages) == "User: How do I bake bread?\nModel: Rye?\nUser: Yes."
