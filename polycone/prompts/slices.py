"""Select the tag columns that a report publishes."""

from collections.abc import Iterable

from polycone.core.errors import InputError
from polycone.core.text import format_truncated_list
from polycone.prompts.contexts import CONTEXT_COLUMN
from polycone.prompts.suite import Suite
from polycone.prompts.tables import normalize_column_name

MAX_SLICE_VALUES, MAX_VALUE_LENGTH = 256, 100


def get_tag_columns(suite: Suite) -> list[str]:
    """Return the tag names in `suite`, in order of first occurrence."""
    return list(dict.fromkeys(column for sample in suite.samples for column in sample.tags))


def select_published_columns(suite: Suite, slice_by: Iterable[str]) -> list[str]:
    """Return the columns of `suite` to publish: `language` and `slice_by`. Others may hold private text.

    Raises:
        InputError: A column in `slice_by` is missing, or has too many or too long values.
    """
    available, columns = {normalize_column_name(column): column for column in get_tag_columns(suite)}, []
    requested = [normalize_column_name(name) for name in ([slice_by] if isinstance(slice_by, str) else slice_by)]
    has_contexts = any(sample.context for sample in suite.all_samples)  # published without being requested
    for name in dict.fromkeys(["language"] * ("language" in available) + requested):
        if name == "category" or (name == CONTEXT_COLUMN and name not in available and has_contexts):
            continue
        if name not in available:
            choices = format_truncated_list(["category", *available], 12)
            raise InputError(f"{suite.name} has no column {name!r} to slice by; it has {choices}")
        values = {sample.tags.get(available[name], "") for sample in suite.samples}
        if len(values) <= MAX_SLICE_VALUES and max(map(len, values)) <= MAX_VALUE_LENGTH:
            columns.append(available[name])
        elif name in requested:
            limits = f"{MAX_SLICE_VALUES} values of up to {MAX_VALUE_LENGTH} characters"
            raise InputError(f"the column {name!r} cannot be sliced by; the limit is {limits}")
    return columns
