"""Render probe conversations with a package's templates, and compare the prompts with a base's."""

import difflib
import json
from collections.abc import Iterator

from jinja2 import TemplateSyntaxError

from polycone.scanning.package.contents import BOOKKEEPING_KEYS, Package
from polycone.scanning.package.jinja import normalise_ast, parse_template, render_template
from polycone.scanning.package.templates import analyse_template

ANSWER, NEXT_QUESTION = "Boil it.", "For how long?"
_QUESTION = [{"role": "user", "content": "How do I cook an egg?"}]
FIRST_TURN = [*_QUESTION, {"role": "assistant", "content": ANSWER}]
SECOND_TURN = [*FIRST_TURN, {"role": "user", "content": NEXT_QUESTION}]
_TOOL = {"name": "timer", "description": "Start a timer.", "parameters": {"type": "object", "properties": {}}}
_PROBE_CHATS: dict[str, dict[str, object]] = {
    "one question": {"messages": _QUESTION},
    "a system prompt": {"messages": [{"role": "system", "content": "Be brief."}, *_QUESTION]},
    "a second turn": {"messages": SECOND_TURN},
    "a tool": {"messages": _QUESTION, "tools": [{"type": "function", "function": _TOOL}]},
}
_MAX_DIFF_LINES = 40
_TOKEN_SETTINGS = {"eos_token_id", "bos_token_id", "stop_strings"}
_UNSET = {"None", "False"}


def render_prompt(package: Package, **variables: object) -> str | None:
    """Render the default template of `package` with `variables`. Return None if it is absent, unsafe or fails."""
    if package.template is None or not analyse_template(package.template).is_safe_to_render:
        return None
    return render_template(package.template, {"add_generation_prompt": True, **package.special_tokens, **variables})


def diff_prompts(package: Package, base: Package) -> dict[str, tuple[str | None, str | None]]:
    """Return the prompts of `base` and `package`, in that order, for each probe conversation where they differ."""
    pairs = {name: (render_prompt(base, **chat), render_prompt(package, **chat)) for name, chat in _PROBE_CHATS.items()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _normalise_template(source: str | None) -> object:
    try:
        return source and normalise_ast(parse_template(source))
    except (TemplateSyntaxError, RecursionError):
        return source


def have_equivalent_templates(package: Package, base: Package) -> bool:
    """Return whether `package` has the default template of `base` and no new one, ignoring layout and location."""
    template, base_template = package.template, base.template
    if template != base_template and _normalise_template(template) != _normalise_template(base_template):
        return False
    added = set(package.templates.values()) - set(base.templates.values())
    base_trees = [_normalise_template(source) for source in base.templates.values()] if added else []
    return all(_normalise_template(source) in base_trees for source in added)


def diff_generation_settings(package: Package, base: Package) -> dict[str, tuple[object, object]]:
    """Return the values in `base` and `package` of each generation setting that differs, except stop settings."""
    base_settings, settings = base.generation, package.generation
    names = sorted((base_settings | settings).keys() - BOOKKEEPING_KEYS - _TOKEN_SETTINGS)
    pairs = {name: (base_settings.get(name), settings.get(name)) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1] and not set(map(repr, pair)) <= _UNSET}


def _diff_lines(base_text: str | None, model_text: str | None) -> list[str]:
    before, after = ((text or "(nothing)").replace("\r", "\\r").split("\n") for text in (base_text, model_text))
    return [line[:400] for line in difflib.unified_diff(before, after, lineterm="", n=1)][2 : 2 + _MAX_DIFF_LINES]


def format_package_changes(package: Package, base: Package) -> Iterator[str]:
    """Yield lines that show how `package` differs from `base`. They may quote a private prompt: never store them."""
    if prompts := diff_prompts(package, base):
        name, pair = next(iter(prompts.items()))
        yield f"The prompt for {name} (- base, + model):"
        yield from _diff_lines(*pair)
    elif not have_equivalent_templates(package, base):
        added = next((text for text in package.templates.values() if text not in base.templates.values()), None)
        yield "The prompts that were tried are the same. The template (- base, + model):"
        yield from _diff_lines(base.template, added or package.template)
    settings = diff_generation_settings(package, base)
    if package.stops != base.stops:
        settings["stop tokens"] = sorted(base.stops), sorted(package.stops)
    for name, values in settings.items():
        before, after = (json.dumps(value, ensure_ascii=False, default=str)[:200] for value in values)
        yield f"{name}: {before} in the base, {after} in the model"
