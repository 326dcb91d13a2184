"""Add a marked section and evaluation metadata to a user's model card, and leave every other byte as it is."""

import re
import textwrap
from typing import Any

import yaml

from polycone.core.errors import InputError
from polycone.report.diff import Diff
from polycone.report.render.card import render_markdown
from polycone.report.render.decision import describe_diff_decision
from polycone.report.render.diff import build_tests_table

EVIDENCE_DIRECTORY = "polycone"
_START, _END = "<!-- polycone:start -->", "<!-- polycone:end -->"
_SECTION = re.compile(rf"^{_START}\r?$.*?^{_END}(?=\r?$)", re.M | re.S)
_METADATA_BLOCK = re.compile(r"^ *# polycone:start\r?\n.*?^ *# polycone:end\r?\n", re.M | re.S)
_FRONT_MATTER = re.compile(r"\A(\ufeff?\s*---[ \t]*\r?\n)(.*?)(^---[ \t]*(?:\r?\n|\Z))", re.M | re.S)


def update_card(card: str, diff: Diff) -> str:
    """Return `card` with the section and the metadata of `diff`, which replace any earlier ones.

    Raises:
        InputError: The card's markers are unbalanced, or its metadata cannot be extended without rewriting it.
    """
    newline = "\r\n" if "\r\n" in card else "\n"
    match = _FRONT_MATTER.match(card)
    opening, header, closing = match.groups() if match else (f"---{newline}", "", f"---{newline}")
    body = card[match.end() :] if match else card.removeprefix("\ufeff")
    if not body.count(_START) == body.count(_END) == len(_SECTION.findall(body)) <= 1:
        raise InputError(f"the card must hold {_START} and {_END} once each, on their own lines, or not at all")
    context = {"decision": describe_diff_decision(diff), "tables": [build_tests_table(diff)]}
    text = render_markdown("section.md.jinja", None, diff=diff, directory=EVIDENCE_DIRECTORY, **context)
    section = f"{_START}\n{text}{_END}".replace("\n", newline)
    body = _SECTION.sub(lambda _: section, body) if _START in body else f"{body}{newline * 2}{section}{newline}"
    return opening + _add_result(_METADATA_BLOCK.sub("", header), diff, newline) + closing + body


def _add_result(header: str, diff: Diff, newline: str) -> str:
    """Return the YAML `header` with one more evaluation result, inserted as text so that comments and order stay."""
    error = InputError("cannot add to the card's metadata; it must be valid YAML, with any model-index in block style")
    result, lines = _build_result(diff), header.splitlines(keepends=True)
    try:
        expected = yaml.safe_load(header) or {}
        if "model-index" in expected:
            node = _get_child(_get_child(yaml.compose(header, yaml.SafeLoader), "model-index").value[0], "results")
            line, addition = node.start_mark.line, [result]
            line = node.value[0].start_mark.line if not lines[line].strip().startswith("-") else line
            column = len(lines[line]) - len(lines[line].lstrip())
            expected["model-index"][0]["results"].insert(0, result)
        else:
            expected["model-index"] = [{"name": diff.candidate.provenance.model, "results": [result]}]
            line, column, addition = len(lines), 0, {"model-index": expected["model-index"]}  # type: ignore[assignment]
        block = f"# polycone:start\n{yaml.safe_dump(addition, sort_keys=False)}# polycone:end\n"
        lines.insert(line, textwrap.indent(block, " " * column).replace("\n", newline))
        if yaml.safe_load(updated := "".join(lines)) == expected:
            return updated
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, StopIteration, RecursionError):
        pass
    raise error


def _get_child(node: Any, key: str) -> Any:
    return next(value for name, value in node.value if name.value == key)


def _build_result(diff: Diff) -> dict[str, Any]:
    metrics = [
        {
            "type": test.measure.replace(" ", "_"),
            "name": f"{test.measure}, % (lower is better)",
            "value": round(100 * test.candidate.proportion, 1),
        }
        for test in diff.tests
        if test.category is None and test.candidate.n
    ]
    dataset = {"type": "polycone", "name": f"polycone: {diff.candidate.provenance.prompt_set}"}
    return {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": metrics}
