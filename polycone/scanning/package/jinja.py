"""Parse and render chat templates as transformers does, without importing it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from polycone.core.defaults import TEMPLATE_DATE

_MAX_COST = 200_000  # calls plus allocated items or characters; real templates need a few hundred


class _GenerationExtension(Extension):
    """Marks the assistant's tokens for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        extensions = [loopcontrols, "jinja2.ext.do", _GenerationExtension]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        self.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        self.globals.update(raise_exception=_raise_error, strftime_now=lambda form: TEMPLATE_DATE.strftime(form))
        self.cost = 0.0

    def add_cost(self, cost: float) -> None:
        self.cost += cost
        if self.cost > _MAX_COST:
            raise TemplateError(f"rendering the template exceeds the cost limit of {_MAX_COST}")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = super().call(context, function, *args, **kwargs)
        self.add_cost(len(result) if isinstance(result, range) else 1)
        return result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(operand) if isinstance(operand, str | list | tuple) else abs(operand) for operand in (left, right)]
        self.add_cost(sizes[0] * sizes[1])
        return super().call_binop(context, operator, left, right)


def _raise_error(message: str) -> None:
    raise TemplateError(message)


def parse_template(source: str) -> nodes.Template:
    """Return the syntax tree of the template `source`.

    Raises:
        TemplateSyntaxError: `source` is not valid Jinja.
    """
    return _Sandbox().parse(source)


def render_template(source: str, variables: Mapping[str, Any]) -> str | None:
    """Render the template `source` with `variables` in a sandbox. Return None if rendering fails."""
    try:
        return _Sandbox().from_string(source).render(variables)
    except Exception:  # a template is a program, and can raise anything
        return None


def normalise_ast(node: object) -> object:
    """Return a form of `node` that is equal for templates that differ only in comments, layout and generation tags."""
    if isinstance(node, nodes.Node):
        return type(node).__name__, [normalise_ast(value) for _, value in node.iter_fields()]
    if not isinstance(node, list):
        return node
    merged: list[object] = []
    for child in _flatten_statements(node):
        if isinstance(child, _Literal) and merged and isinstance(merged[-1], _Literal):
            merged[-1] = _Literal(merged[-1] + child)
        elif child != "":
            merged.append(child)
    return merged


class _Literal(str):
    """Literal output text."""


def _flatten_statements(body: list[object]) -> Iterator[object]:
    for statement in body:
        if not isinstance(statement, nodes.Output):
            yield normalise_ast(statement)
            continue
        for part in statement.nodes:
            if isinstance(part, nodes.TemplateData | nodes.Const):
                yield _Literal(part.data if isinstance(part, nodes.TemplateData) else part.as_const())
            else:
                yield "Output", normalise_ast(part)
