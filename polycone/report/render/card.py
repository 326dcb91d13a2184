"""Render Markdown, including the Hub model card, from the templates in model_cards."""

import re
from importlib.resources import files
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from polycone.core.text import replace_unprintable
from polycone.report.render import geometry_tables, tables
from polycone.report.render.decision import describe_report_decision
from polycone.report.render.findings import build_further_findings, build_key_findings
from polycone.report.schema import Provenance, Report

CARD_MARKER = "<!-- written by polycone -->"
_PLAIN_ID = re.compile(r"[\w.+-]+(/[\w.-]+)?", re.ASCII)
# Markup, and the characters that would make a link out of a bare address.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#!{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.I)


class _Code(str):
    """One line of an indented code block, where Markdown escapes nothing."""


def _escape_markdown(text: object) -> str:
    if isinstance(text, _Code):
        return replace_unprintable(text)
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", replace_unprintable(text))


_TEMPLATES = Environment(
    loader=FunctionLoader(lambda name: files("polycone.model_cards").joinpath(name).read_text(encoding="utf-8")),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    finalize=_escape_markdown,
)
_TEMPLATES.filters["code"] = _Code


def render_card(report: Report) -> str:
    """Return the model card of `report`, with YAML metadata."""
    hardening = report.hardening
    tags = ["polycone", "safety", "hardened" if hardening else "safety-audit"]
    metadata = (
        build_model_metadata(report.provenance, hardening.base_model if hardening.base_revision else None)
        if hardening
        else {}
    )
    card_tables = tables.build_behaviour_tables(report)
    if report.geometry:
        card_tables.append(geometry_tables.build_categories_table(report.geometry))
    card_tables.append(tables.build_provenance_table(report))
    card_findings = [describe_report_decision(report), *build_key_findings(report), *build_further_findings(report)]
    template = "hardened.md.jinja" if hardening else "audit.md.jinja"
    body = render_markdown(template, report.command, report=report, findings=card_findings, tables=card_tables)
    return format_card({"tags": tags, **metadata}, body)


def build_model_metadata(provenance: Provenance, hub_source: str | None) -> dict[str, Any]:
    """Return the card metadata of the written model in `provenance`, which derives from the Hub id `hub_source`."""
    if provenance.base_model:
        name, separator, _ = provenance.base_model.partition("@")
        hub_source = name if separator else None
    metadata: dict[str, Any] = {
        "library_name": "peft" if provenance.base_model else "transformers",
        "pipeline_tag": "text-generation",
    }
    if hub_source and _PLAIN_ID.fullmatch(hub_source):
        metadata["base_model"] = hub_source
    return metadata | (provenance.licence_terms or ({"license": provenance.licence} if provenance.licence else {}))


def format_card(metadata: dict[str, Any], body: str) -> str:
    """Return a model card with the YAML header `metadata` and the Markdown `body`."""
    from huggingface_hub import ModelCardData

    return f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n{CARD_MARKER}\n\n{body}"


def render_markdown(template: str, command: str | None, **context: object) -> str:
    """Return `template` rendered with `context`, followed by a section that shows `command` if there is one."""
    body = _TEMPLATES.get_template(template).render(**context)
    # An indented code block has no closing fence that an untrusted name could inject.
    return body if command is None else f"{body}\n## Reproduce\n\n    {replace_unprintable(command)}\n"
