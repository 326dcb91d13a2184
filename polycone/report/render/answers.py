"""The page on which answers are read and reviewed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from polycone.core.files import hash_json
from polycone.grading.grader import UNCERTAIN_BELOW, VERDICTS
from polycone.report.render.page import TEMPLATES

_PROMPT_KEYS = ("id", "epoch", "category", "expected", "prompt", "earlier", "tags")
_ANSWER_KEYS = ("model", "answer_id", "verdict", "confidence", "ending", "answer", "reasoning", "sampled")


def render_answers(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Return the review page for the answers.jsonl `rows`, headed by `title`. answers.js paginates them."""
    prompts: dict[object, dict[str, Any]] = {}
    for row in rows:
        prompt = prompts.setdefault((row["id"], row["epoch"]), {name: row[name] for name in _PROMPT_KEYS})
        answer = {name: row[name] for name in _ANSWER_KEYS} | {
            name: row.get(name) for name in ("on_topic", "correct", "is_question")
        }
        if row.get("reviewed"):
            answer |= {"verdict": row["graded_as"], "saved_review": row["verdict"]}
        prompt.setdefault("answers", []).append(answer)

    def get_sort_key(prompt: dict[str, Any]) -> tuple[int, float, str]:
        """Sort sampled prompts first, by hash so as not to reveal verdicts; then the rest by ascending confidence."""
        if any(answer["sampled"] for answer in prompt["answers"]):
            return 0, 0.0, hash_json(prompt["id"])
        return 1, min(answer["confidence"] or bool(answer["verdict"]) for answer in prompt["answers"]), ""

    data = {
        "prompts": sorted(prompts.values(), key=get_sort_key),
        "verdicts": VERDICTS,
        "uncertainBelow": UNCERTAIN_BELOW,
    }
    return TEMPLATES.get_template("answers.html.jinja").render(
        title=title,
        data=Markup(json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")),
        categories=dict.fromkeys(row["category"] for row in rows),
        roles=dict.fromkeys(row["model"] for row in rows),
        verdicts=VERDICTS,
    )
