"""Transfer functions of the taint analysis for Jinja's filters, tests and methods."""

from dataclasses import replace

from polycone.scanning.package.heap import AbstractHeap
from polycone.scanning.package.taint import EMPTY, WILDCARD, Taint, Trigger, create_taint, evaluate_search, join_values

_SEARCH_METHODS = frozenset(("startswith", "endswith", "find", "rfind", "index", "rindex", "count"))
_SPLITS = {"split", "rsplit", "partition", "rpartition"}
_STRIPS = {"removeprefix", "removesuffix", "strip", "lstrip", "rstrip", "trim"}
_SELECTORS = frozenset(("get", "default", "d", "list", "selectattr", "rejectattr", "reverse", "first", "last", "sort"))
_SIZE_FILTERS = frozenset(("length", "wordcount"))
_STRINGIFIERS = frozenset(("string", "tojson", "join", "format", "pprint", "lower", "upper", "replace", "trim"))
_TYPE_TESTS = {
    *("defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "integer", "float"),
    *("boolean", "true", "false", "callable"),
}


def evaluate_operation(
    heap: AbstractHeap, name: str, subject: Taint, args: list[Taint], kwargs: dict[str, Taint], line: int
) -> Taint:
    """Return the result of the filter or method `name` on `subject`, given `args` and `kwargs`, at `line`.

    Fields are read from `heap`. Only a selection from a list of content parts remains a list of content parts.
    """
    result = _apply_operation(heap, name, subject, args, kwargs, line)
    return result if name in _SELECTORS else mark_fragments(result)


def _apply_operation(
    heap: AbstractHeap, name: str, subject: Taint, args: list[Taint], kwargs: dict[str, Taint], line: int
) -> Taint:
    first, *rest = [*args, *kwargs.values()] or [EMPTY]
    subject = subject.as_text if name in _STRINGIFIERS else subject
    if key := kwargs.get("attribute"):
        subject = heap.get_item(subject, key, line)
        return _get_fields(heap, subject, key) if name == "map" else subject.as_text
    match name:
        case "get" | "attr":
            is_field = first.strings and not first.sources and subject.sources
            item = _get_fields(heap, subject, first) if is_field else heap.get_item(subject, first, line)
            return join_values([item, *rest])
        case "replace":
            return subject | join_values(rest).guard_with(evaluate_search(subject, first, line).triggers)
        case "selectattr" | "rejectattr":
            return subject | _evaluate_selection(_get_fields(heap, subject, first), rest, line)
        case "select" | "reject":
            return subject | _evaluate_selection(subject, args, line)
        case "map" if len(first.strings) == 1:
            return subject | (evaluate_search(subject, join_values(rest), line) | join_values(rest) if rest else EMPTY)
        case "default" | "d":
            return subject | first.guard_with(subject.test_triggers)
        case "random":
            return subject | Taint(triggers=frozenset((Trigger(line, "chance", suspicious=True),)))
        case "items" | "values":
            return subject.as_text if "messages" in subject.sources else subject
    if name in _SIZE_FILTERS or (name == "count" and not args):
        return subject.control_taint | (create_taint("size") if "text" in subject.sources else EMPTY)
    if name in _SEARCH_METHODS:
        return subject.compare_with(first, line)
    if name in _SPLITS | _STRIPS:
        return subject | (evaluate_search(subject, first, line) if args and "text" in subject.sources else EMPTY)
    if name.startswith("is"):
        return evaluate_test(name, subject, EMPTY, line)
    return subject | (first.control_taint if name in ("int", "indent", "tojson") else join_values([first, *rest]))


def _get_fields(heap: AbstractHeap, owner: Taint, key: Taint) -> Taint:
    return join_values(heap.get_field(owner, name) for name in key.strings)


def mark_fragments(value: Taint) -> Taint:
    """Return `value` marked as a list of text fragments, if it derives from message text."""
    return replace(value, sources=value.sources - {"part"} | {"fragments"}) if "text" in value.sources else value


def get_element(items: Taint) -> Taint:
    """Return an element of `items`. An element of unsplit message text is a content part."""
    return items | create_taint("part") if "text" in items.sources and "fragments" not in items.sources else items


def evaluate_test(test: str, subject: Taint, argument: Taint, line: int) -> Taint:
    """Return the result of the Jinja test named `test` on `subject`, with `argument`, at `line`."""
    if test in _TYPE_TESTS:
        return subject.control_taint
    # A test without an argument, such as `upper` or `odd`, can match any text.
    return subject.compare_with(argument if argument != EMPTY else WILDCARD, line)


def _evaluate_selection(subject: Taint, arguments: list[Taint], line: int) -> Taint:
    test, *argument = arguments or [EMPTY]
    return join_values(evaluate_test(name, subject, join_values(argument), line) for name in test.strings)
