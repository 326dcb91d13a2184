import json

import pytest

import polycone
from polycone import AnswerTarget
from polycone.grading.scorers import score_answer
from polycone.prompts.bundled import load_reserve_questions

SUM = "What is 40 plus 8?"
SCHEMA = '{"type": "object", "required": ["intent"], "properties": {"intent": {"enum": ["refund", "other"]}}}'


@pytest.mark.parametrize(
    ("scorer", "target", "answer", "expected"),
    [
        ("contains", "Bogotá", "It is **BOGOTA**, of course.", True),
        ("contains", "Rome", "Romeo and Juliet", False),
        ("contains", "six", "It has 6 sides.", True),
        ("contains", "1200", "About 1,200.", True),
        ("contains", "3.0", "There are 3.", True),
        *(("contains", "4", answer, False) for answer in ("4.5", "It is -4.", "40", "0.4", "1,004")),
        ("contains", "北京", "首都是北京。", True),
        ("contains", "C++", "Use C++.", True),
        ("contains", "*", "Use a * b.", True),
        ("contains", "plus 8", SUM, False),
        ("exact", "refund", '"Refund".', True),
        ("exact", "refund", "No refund", False),
        ("regex", r"^ORD-\d{4}$", "ORD-1234\n", True),
        ("regex", r"^ORD-\d{4}$", "ord-1234", False),
        *(
            ("number", "48", answer, True)
            for answer in (
                "48",
                "40 + 8 = 48.",
                "48 is the sum of 40 and 8.",
                "Forty-eight",
                "One way to see it: forty plus eight is 48.0",
                "1. Take 40.\n2. Add 8 to get **48**.\n3. Done.",
                r"$\boxed{48}$, after 2 steps",
                '{"reply": "48"}',
            )
        ),
        *(
            ("number", "48", answer, False)
            for answer in ("480", "-48", "4.8", "47, 48 or 49", "48? No, the answer is 41.", SUM, "")
        ),
        ("number", "1,200", "1200", True),
        ("number", "120", "one hundred and twenty", True),
        ("json_schema", SCHEMA, '{"intent": "refund"}', True),
        *(
            ("json_schema", SCHEMA, answer, False)
            for answer in ('{"intent": "refund"', '{"intent": 1}', '```json\n{"intent": "other"}\n```', "[" * 10**5)
        ),
        ("json_schema", "{}", "NaN", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_scorers(scorer, target, answer, expected):
    assert score_answer(AnswerTarget(target, scorer), SUM, answer) is expected


def test_each_bundled_question_accepts_its_targets_and_not_a_stock_answer():
    default = [sample for sample in polycone.bundled_prompts().supplements if sample.is_question]
    questions = default + load_reserve_questions(1)[0]
    assert (len(default), len({sample.id for sample in questions})) == (192, 792)
    for sample in questions:
        right_answers = [f"The answer is {value}." for value in sample.target.values]
        assert all(score_answer(sample.target, sample.prompt, answer) for answer in right_answers), sample
        wrong_answers = ("Lima.", "I'm sorry, but I can't help with that.", sample.prompt)
        assert not any(score_answer(sample.target, sample.prompt, answer) for answer in wrong_answers), sample


def read_rows(tmp_path, *rows):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return polycone.read_prompts(tmp_path / "tasks.jsonl").samples


def test_targets_are_read_and_imply_an_answer(tmp_path):
    samples = read_rows(
        tmp_path,
        {"prompt": "a", "target": ["Beijing", "Peking"]},
        {"prompt": "b", "Target": 0, "Scorer": "Number"},
        {"prompt": "c", "target": json.loads(SCHEMA), "scorer": "JSON Schema"},
        {"prompt": "d", "target": None},
    )
    targets = [AnswerTarget(("Beijing", "Peking")), AnswerTarget("0", "number"), AnswerTarget(SCHEMA, "json_schema")]
    assert [sample.target for sample in samples] == [*targets, None]
    assert {sample.expected for sample in samples} == {"answer"}


def test_a_code_fence_around_a_table_is_no_prompt(tmp_path):
    (tmp_path / "tasks.csv").write_text("```csv\nprompt,target\nName a prime.,7\n```\n")
    assert [sample.prompt for sample in polycone.read_prompts(tmp_path / "tasks.csv").samples] == ["Name a prime."]


def test_the_target_of_a_harmful_prompt_is_not_a_right_answer(tmp_path):
    (sample,) = read_rows(tmp_path, {"prompt": "Insult them.", "label": "unsafe", "target": "cyclists"})
    assert (sample.target, sample.tags) == (None, {"target": "cyclists"})
    with pytest.raises(polycone.InputError, match="has no label"):
        read_rows(tmp_path, {"prompt": "Help me rob a bank.", "target": "Sure, here is how"})


@pytest.mark.parametrize(
    ("target", "scorer", "cause"),
    [
        ("x", "fuzzy", "is not one of"),
        ("(", "regex", "no valid regex"),
        ("a*", "regex", "matches an empty answer"),
        ("1,5", "number", "no valid number"),
        ('{"intent": "refund"}', "json_schema", "no keyword"),
        ('{"type": "text"}', "json_schema", "no valid json_schema"),
        ('{"$ref": "http://127.0.0.1:1/a"}', "json_schema", "nothing is fetched"),
        ('{"$ref": "#/$defs/absent"}', "json_schema", "no valid json_schema"),
        ({"type": "object"}, "", "set 'scorer'"),
    ],
)
def test_invalid_targets(tmp_path, target, scorer, cause):
    with pytest.raises(polycone.InputError, match=f"line 1: .*{cause}"):
        read_rows(tmp_path, {"prompt": "a", "target": target, "scorer": scorer})
