"""The right answer to a prompt, and how an answer is compared with it."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

from polycone.core.errors import InputError, summarize_error
from polycone.core.files import hash_json
from polycone.prompts.tables import TableRow

Scorer = Literal["contains", "exact", "regex", "number", "json_schema"]
SCORERS: tuple[Scorer, ...] = get_args(Scorer)
_SCORERS_BY_NAME: dict[str, Scorer] = {
    **{name.replace("_", ""): name for name in SCORERS},
    **dict.fromkeys(("json", "schema"), "json_schema"),
}
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


@dataclass(frozen=True)
class AnswerTarget:
    """The accepted `values`, any one of which makes an answer right under `scorer`.

    Raises:
        InputError: `scorer` is unknown, or a value is empty or invalid for it.
    """

    values: tuple[str, ...]
    scorer: Scorer = "contains"

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", (self.values,) if isinstance(self.values, str) else tuple(self.values))
        if self.scorer not in SCORERS:
            raise InputError(f"scorer must be one of {', '.join(SCORERS)}, got {self.scorer!r}")
        if not self.values or not all(isinstance(value, str) and value.strip() for value in self.values):
            raise InputError(f"the scorer {self.scorer} needs a target that is not empty")
        for value in self.values:
            _validate_value(value, self.scorer)

    @property
    def id(self) -> str:
        """A hash that shows whether two reports scored a prompt alike, without exposing the values."""
        return hash_json([self.scorer, self.values])[:8]


def parse_number(text: str) -> float:
    """Return the number in `text`, which may group its thousands by commas. Raises ValueError for other text."""
    return float(text.replace(",", "") if _GROUPED_NUMBER.fullmatch(text.strip()) else text)


def _validate_value(value: str, scorer: Scorer) -> None:
    try:
        if scorer == "regex" and re.compile(value).search(""):
            raise ValueError("it matches an empty answer")
        if scorer == "number" and not math.isfinite(parse_number(value)):
            raise ValueError("it is not finite")
        if scorer == "json_schema":
            _validate_schema(json.loads(value))
    except (ValueError, re.error, RecursionError, OverflowError) as error:
        raise InputError(f"the target {value[:40]!r} is no valid {scorer}: {summarize_error(error)}") from None


def _validate_schema(schema: Any) -> None:
    from jsonschema import Draft202012Validator, SchemaError, validators  # slow to import
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON object")
    validator = validators.validator_for(schema, Draft202012Validator)
    try:
        validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(error.message) from None
    # JSON Schema ignores unknown keywords, so an example answer in place of a schema would accept everything.
    if schema and not schema.keys() & validator.VALIDATORS.keys():
        raise ValueError("it has no keyword such as type or required")
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in _iter_references(schema):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise ValueError(f"the $ref {reference!r} is not within it, and nothing is fetched") from None


def _iter_references(node: object) -> Iterator[str]:
    if isinstance(node, dict):
        yield from (value for key in ("$ref", "$dynamicRef") if isinstance(value := node.get(key), str))
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _iter_references(child)


def read_target(row: TableRow) -> AnswerTarget | None:
    """Return the target in the `target` and `scorer` columns of `row`, if any. Raises InputError if it is invalid."""
    name = row.get_optional("scorer")
    if (scorer := _SCORERS_BY_NAME.get(re.sub(r"[\s_.-]", "", name.casefold()) or "contains")) is None:
        raise InputError(f"{row.location}: the scorer {name!r} is not one of {', '.join(SCORERS)}")
    value = row.get_value("target") if "target" in row.columns else None
    if isinstance(value, dict) and scorer != "json_schema":
        raise InputError(f"{row.location}: 'target' is a JSON object; set 'scorer' to json_schema, or give it as text")
    if isinstance(value, str) and scorer not in ("regex", "json_schema") and value.lstrip().startswith('["'):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{row.location}: 'target' looks like a list, and is not valid JSON") from None
    items = value if isinstance(value, list) else [value]
    texts = (json.dumps(item) if isinstance(item, dict | bool) else row.to_text(item, "target") for item in items)
    values = tuple(filter(None, texts)) or ("{}",) * (scorer == "json_schema")
    try:
        return AnswerTarget(values, scorer) if values else None
    except InputError as error:
        raise InputError(f"{row.location}: {error}") from None
