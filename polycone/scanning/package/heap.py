"""The abstract heap of the taint analysis: fields of messages, namespaces and mappings."""

from dataclasses import replace

from polycone.scanning.package.taint import EMPTY, WILDCARD, Taint, create_taint, evaluate_search, join_values

TEXT_FIELDS = frozenset(("content", "text", "reasoning_content", "reasoning", "thinking", "thought"))


class AbstractHeap:
    """Tracks fields by name only, regardless of the object that owns them."""

    def __init__(self) -> None:
        self.entries: dict[str, Taint] = {}
        """Values that outlive a scope or a loop iteration: fields, mutated lists, and loop exits."""
        self.in_system = False
        """Whether the current branch handles the system prompt."""

    def merge(self, name: str, value: Taint) -> Taint:
        """Join `value` into the entry `name`, and return the updated entry."""
        self.entries[name] = self.entries.get(name, EMPTY) | value
        return self.entries[name]

    def store_field(self, name: str, value: Taint) -> Taint:
        """Record the taint of `value` under the field `name`, and return `value`."""
        if value.sources & {"text", "messages", "size", "date"}:
            self.merge(f"field {name}", replace(value, constants=frozenset()))
        return value

    def get_field(self, owner: Taint, name: str) -> Taint:
        """Return the value of the field `name` of `owner`."""
        stored = self.entries.get(f"field {name}", EMPTY)
        if not owner.sources & {"messages", "text"}:
            return owner | stored
        if name in ("previtem", "nextitem"):
            return owner
        if name not in TEXT_FIELDS:
            return owner.control_taint | stored
        text = replace(owner, sources=owner.sources - {"messages", "part", "fragments"} | {"text"})
        return text | stored | (EMPTY if self.in_system else create_taint("non_system"))

    def get_item(self, owner: Taint, key: Taint, line: int) -> Taint:
        """Return the value of the subscript `owner[key]` at `line`."""
        if key.sources & {"text", "size", "date"} and not owner.sources:
            return owner.guard_with(key.triggers | evaluate_search(key, WILDCARD, line).triggers)
        fields = join_values(self.get_field(owner, name) for name in key.strings if name)
        return fields | (owner.guard_with(key.triggers) if not owner.sources else owner | key.control_taint)
