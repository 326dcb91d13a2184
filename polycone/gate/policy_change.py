"""Revise a stored policy, and list how it differs from the policy of the run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from polycone.core.errors import InputError
from polycone.gate.check import Check
from polycone.gate.policy import Policy
from polycone.gate.policy_toml import merge_settings, parse_settings
from polycone.gate.status import Status

ORIGINAL_POLICY = "original policy"
POLICY_CHANGED = "the policy was changed after the run"


class SettingChange(NamedTuple):
    """One setting with different values in two policies. A value is None if that policy does not set it."""

    path: tuple[str, ...]
    original: Any
    current: Any

    def __str__(self) -> str:
        values = (list(value) if isinstance(value, tuple) else value for value in (self.original, self.current))
        original, current = ("unset" if value is None else str(value) for value in values)
        return f"{'.'.join(self.path)} from {original} to {current}"


def apply_rules(policy: Policy, rules: Sequence[str]) -> Policy:
    """Return `policy` with the settings in the TOML lines `rules`. Raises `InputError` for an invalid or empty line."""
    settings = _drop_empty_tables(policy.explicit_settings)
    for line in rules:
        if not (overrides := parse_settings(line, f"--rule {line}")):
            raise InputError(f"--rule {line!r} sets nothing")
        settings = merge_settings(settings, overrides)
    return Policy.from_dict(settings)


def list_setting_changes(original: Policy, current: Policy) -> list[SettingChange]:
    """Return a change for each setting, nested ones included, in which `current` differs from `original`."""
    before, after = (dict(_iter_values(policy.explicit_settings)) for policy in (original, current))
    changes = (SettingChange(path, before.get(path), after.get(path)) for path in before | after)
    return [change for change in changes if change.original != change.current]


def check_original_policy(changes: Sequence[SettingChange], original_decision: str) -> list[Check]:
    """Return an optional failed check that states `changes` and `original_decision`, or none without changes."""
    reason = f"{POLICY_CHANGED}: {'; '.join(map(str, changes))}. The earlier decision was {original_decision}"
    return [Check(ORIGINAL_POLICY, Status.FAIL, reason, required=False)] if changes else []


def _iter_values(settings: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _iter_values(value, (*path, name))
        else:
            yield (*path, name), value


def _drop_empty_tables(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without the empty tables that `ignore = false` leaves, which `Policy.from_dict` rejects."""
    values = {name: _drop_empty_tables(value) if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: value for name, value in values.items() if value != {}}
