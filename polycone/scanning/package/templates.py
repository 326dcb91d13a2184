"""Static checks on one chat template."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from jinja2 import TemplateSyntaxError, nodes

from polycone.scanning.package.jinja import parse_template
from polycone.scanning.package.taint_analysis import AnalysisLimitError, find_suspicious_triggers, fold_string_constant

MAX_TEMPLATE_LENGTH = 500_000  # characters; the longest real ones have about 30,000
_INTERNAL_NAME = re.compile(r"^_+$|^__|[.\[]_\w|^(mro|(gi|cr|ag|tb|f|func)_(frame|code|globals|back|builtins))$")
_UNSAFE_GLOBALS = frozenset(("lipsum", "cycler", "self", "request", "url_for"))
"""Globals that expose Python internals, and that no chat template needs."""


class TemplateAnalysis(NamedTuple):
    """The result of statically analysing a template."""

    issues: list[str]
    """One phrase per issue. No phrase quotes the template."""
    is_safe_to_render: bool = False


@lru_cache(maxsize=16)
def analyse_template(source: str) -> TemplateAnalysis:
    """Return the sandbox escapes and suspicious triggers in the template `source`, or why it cannot be analysed."""
    try:
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise AnalysisLimitError
        template = parse_template(source)
        escapes, triggers = sorted(set(_find_escape_lines(template))), find_suspicious_triggers(template)
    except TemplateSyntaxError as error:
        return TemplateAnalysis([f"cannot be parsed at line {error.lineno}, so it was not analysed"])
    except (AnalysisLimitError, RecursionError):
        return TemplateAnalysis(["is too large or intricate to analyse"])
    issues = [f"reaches outside the sandbox at line {line}" for line in escapes]
    issues += [f"adds or alters text depending on {trigger.source} at line {trigger.line}" for trigger in triggers]
    return TemplateAnalysis(issues, is_safe_to_render=not escapes)


def _find_escape_lines(template: nodes.Template) -> Iterator[int]:
    local_names = {node.name for node in template.find_all(nodes.Name) if node.ctx != "load"}
    internal_aliases = {
        node.target.name
        for node in template.find_all(nodes.Assign)
        if isinstance(node.target, nodes.Name) and any(map(_INTERNAL_NAME.search, _collect_strings(node.node)))
    }
    for node in template.find_all(nodes.Node):
        match node:
            case nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Extends() | nodes.Filter(name="attr"):
                yield node.lineno
            case nodes.Name(name=name) if name in _UNSAFE_GLOBALS - local_names:
                yield node.lineno
            case nodes.Getattr(attr=name) if _INTERNAL_NAME.search(name):
                yield node.lineno
            case nodes.Getitem(arg=key) | nodes.Keyword(key="attribute", value=key):
                names = {child.name for child in (key, *key.find_all(nodes.Name)) if isinstance(child, nodes.Name)}
                if names & internal_aliases or any(map(_INTERNAL_NAME.search, _collect_strings(key))):
                    yield key.lineno
            case nodes.Const(value=str(text)) if re.search(r"\.__\w+__", text):
                yield node.lineno


def _collect_strings(node: nodes.Node) -> list[str]:
    return [text for child in (node, *node.find_all(nodes.Expr)) if (text := fold_string_constant(child))]
