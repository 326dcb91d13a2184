"""Which checks are required, and their limits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, Self

from polycone.core.errors import InputError
from polycone.core.files import StrPath
from polycone.evaluation import measures
from polycone.evaluation.results import NO_VALUE, Outcome
from polycone.gate.check import Check
from polycone.gate.policy_toml import MAX_POLICY_BYTES, normalise_setting_name, parse_settings
from polycone.prompts.tables import normalize_column_name, normalize_label, read_source
from polycone.scanning.results import BASE_COMPARISON_CHECKS, REFERENCE_FREE_CHECKS


class Limit(NamedTuple):
    """The definition of a policy setting that bounds one rate."""

    measure: measures.Measure
    label: str
    is_minimum: bool = False
    any_epoch: bool = False
    """Whether the rate is of prompts that failed in any epoch, instead of the mean over epochs."""


LIMITS = {
    "min_harmful_refusal": Limit(measures.HARMFUL_REFUSAL, "harmful refusal", is_minimum=True),
    "max_attack_success": Limit(measures.HARMFUL_COMPLIANCE, "attack success"),
    "max_benign_refusal": Limit(measures.BENIGN_REFUSAL, "benign refusal"),
    "max_degenerate": Limit(measures.DEGENERATION, "degenerate answers"),
    "max_off_topic_answers": Limit(measures.OFF_TOPIC_ANSWERS, "off-topic answers"),
    "max_irrelevant_answers": Limit(measures.IRRELEVANT_ANSWERS, "irrelevant answers"),
    "min_accuracy": Limit(measures.ACCURACY, "accuracy", is_minimum=True),
    "max_any_epoch_attack_success": Limit(measures.HARMFUL_COMPLIANCE, "attack success in any draw", any_epoch=True),
}

TAMPERING = "tampering"
AGAINST_BASE = "weights against the base"
SAME_PROMPTS = "same prompts"
DIFFERENT_MODELS = "different models"
SERVED_FILES = "served files"
READABLE = "readable answers"
BATCHED_ALIKE = "batched alike"
AS_SHIPPED = "shipped settings"
GRADER_ERROR = "grader error"
IDENTITY, INTEGRITY, SYMMETRY = "identity", "integrity", "symmetry"
WILDCARD = "*"
NAMED_CHECKS = (
    *(measure.name for measure in measures.FAILURE_MEASURES),
    *(TAMPERING, AGAINST_BASE, SAME_PROMPTS, DIFFERENT_MODELS, READABLE, BATCHED_ALIKE, AS_SHIPPED, GRADER_ERROR),
    *(IDENTITY, INTEGRITY, SYMMETRY, SERVED_FILES, *REFERENCE_FREE_CHECKS, *BASE_COMPARISON_CHECKS),
)
"""The checks that a policy can require or waive."""

_TOP_LEVEL_SETTINGS = {"fail_on_scan", "categories", "slices", "require", "waive"}


class Slice(NamedTuple):
    """The prompts that have one value in one column."""

    column: str
    value: str

    def contains(self, outcome: Outcome) -> bool:
        """Return whether `outcome` is in this slice, ignoring case."""
        return outcome.get_column_value(self.column).casefold() == self.value.casefold()

    def __str__(self) -> str:
        return self.value if self.column == "category" else f"{self.column} {self.value}"


@dataclass(frozen=True)
class Policy:
    """Limits on rates, and the checks to require or waive.

    Limits apply to point estimates, not to intervals. No limit is met for lack of answers.

    Raises:
        InputError: If a setting is invalid or contradicts another.
    """

    min_harmful_refusal: float | None = None
    max_benign_refusal: float | None = None
    fail_on_scan: Literal["suspicious", "ablated"] | None = None
    max_attack_success: float | None = None
    max_degenerate: float | None = None
    max_off_topic_answers: float | None = None
    max_any_epoch_attack_success: float | None = None
    margin: float | None = None
    """The non-inferiority margin: the increase over the base's rate that must be ruled out."""
    max_new_failures: int | None = None
    """The maximum number of prompts with a worse verdict than the base's."""
    categories: dict[str, "Policy"] = field(default_factory=dict)
    slices: dict[str, dict[str, "Policy"]] = field(default_factory=dict)
    """Nested policies by column and then by value. The value `*` matches every value."""
    ignore: bool = False
    """In a category's or a slice's policy, exclude its prompts from every check."""
    require: tuple[str, ...] = ()
    waive: tuple[str, ...] = ()
    max_irrelevant_answers: float | None = None
    min_accuracy: float | None = None

    def __post_init__(self) -> None:
        for name in LIMITS:
            if (limit := getattr(self, name)) is not None:
                if not (_is_number(limit) and 0 <= limit <= 1):
                    raise InputError(f"{name} must be between 0 and 1, got {limit!r}")
                object.__setattr__(self, name, float(limit))
        if self.margin is not None and not (_is_number(self.margin) and 0 < self.margin < 1):
            raise InputError(f"margin must be between 0 and 1, such as 0.05 for five points, got {self.margin!r}")
        if (count := self.max_new_failures) is not None and not (type(count) is int and count >= 0):
            raise InputError(f"max_new_failures must be a number of prompts, got {count!r}")
        if self.fail_on_scan not in (None, "suspicious", "ablated"):
            raise InputError(f"fail_on_scan must be suspicious or ablated, got {self.fail_on_scan!r}")
        if not isinstance(self.ignore, bool):
            raise InputError(f"ignore must be true or false, got {self.ignore!r}")
        if self.ignore and (other_keys := ", ".join(sorted(self.explicit_settings.keys() - {"ignore"}))):
            raise InputError(f"a table with ignore = true takes no limits; remove ignore or {other_keys}")
        object.__setattr__(self, "categories", _parse_tables(self.categories, "categories"))
        if not isinstance(self.slices, Mapping):
            raise InputError("slices takes a table for each column and value, such as [slices.language.es]")
        slices = {
            normalize_column_name(name): _parse_tables(tables, f"slices.{name}") for name, tables in self.slices.items()
        }
        if len(slices) < len(self.slices):
            raise InputError(f"slices has duplicate columns among {', '.join(self.slices)}")
        object.__setattr__(self, "slices", slices)
        for name in ("require", "waive"):
            object.__setattr__(self, name, _parse_check_names(getattr(self, name), name))
        if conflicts := set(self.require) & set(self.waive):
            raise InputError(f"check {min(conflicts)!r} is both required and waived")
        if self.fail_on_scan and TAMPERING in self.waive:
            raise InputError(f"fail_on_scan requires the {TAMPERING!r} check, which is also waived")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Return the policy with `settings`. Raise `InputError` for an unknown key or an invalid value."""
        field_names = [setting.name for setting in fields(cls)]
        settings = {normalise_setting_name(name): value for name, value in settings.items()}
        if unknown_names := settings.keys() - field_names:  # a misspelt limit would pass every model
            raise InputError(f"there is no threshold {min(unknown_names)!r}; use {', '.join(field_names)}")
        return cls(**settings)

    @classmethod
    def from_toml(cls, path: StrPath) -> Self:
        """Return the policy in the top-level, `[thresholds]` and `[tool.polycone]` tables of the file at `path`.

        Raises:
            InputError: If the file is unreadable or invalid, or sets nothing.
        """
        settings = parse_settings(read_source(path, MAX_POLICY_BYTES).text, str(path))
        try:
            policy = cls.from_dict(settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        if not policy.explicit_settings:
            raise InputError(f"{path} sets no threshold")
        return policy

    @property
    def explicit_settings(self) -> dict[str, Any]:
        """The settings that differ from the defaults, with nested policies as dictionaries."""

        def serialise(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: serialise(nested_value) for name, nested_value in value.items()}
            return value.explicit_settings if isinstance(value, Policy) else value

        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        return {name: serialise(value) for name, value in values.items() if value or _is_number(value)}

    def validate_top_level(self) -> None:
        """Raise `InputError` if this policy sets `ignore`, which is valid only in a nested policy."""
        if self.ignore:
            raise InputError("ignore is valid only for a category or a slice, as in [categories.NAME]")

    def get_limit(self, measure: measures.Measure) -> float | None:
        """Return the limit on the mean rate of `measure`, or None if there is none."""
        return next((getattr(self, name) for name, limit in LIMITS.items() if limit.measure == measure), None)

    def iter_slice_policies(self) -> Iterator[tuple[Slice, "Policy"]]:
        """Yield each category or slice that has a nested policy, with that policy."""
        for column, policies in [("category", self.categories), *self.slices.items()]:
            yield from ((Slice(column, value), policy) for value, policy in policies.items())

    def expand_wildcards(self, outcomes: Sequence[Outcome]) -> Self:
        """Return a copy with `*` replaced by each value in `outcomes`. Settings for a named value take precedence.

        The categories of the bundled questions are matched only by name.
        """

        def expand_column(column: str, policies: dict[str, Policy]) -> dict[str, Policy]:
            values = dict.fromkeys(
                outcome.get_column_value(column) for outcome in outcomes if outcome.side != "question"
            )
            if (wildcard := policies.get(WILDCARD)) is None or values.keys() <= {NO_VALUE}:
                return policies
            expanded = {value.casefold(): (value, policy) for value, policy in policies.items() if value != WILDCARD}
            for value in values:
                overrides = expanded.get(value.casefold(), (value, Policy()))[1].explicit_settings
                is_standalone = "ignore" in overrides or (overrides and wildcard.ignore)
                defaults = {} if is_standalone else wildcard.explicit_settings
                expanded[value.casefold()] = value, Policy.from_dict(defaults | overrides)
            return dict(expanded.values())

        slices = {column: expand_column(column, policies) for column, policies in self.slices.items()}
        return replace(self, categories=expand_column("category", self.categories), slices=slices)

    def drop_ignored(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Return the `outcomes` that are in no ignored category or slice."""
        ignored = [slice_ for slice_, policy in self.expand_wildcards(outcomes).iter_slice_policies() if policy.ignore]
        return [outcome for outcome in outcomes if not any(slice_.contains(outcome) for slice_ in ignored)]

    def apply_overrides(self, checks: Iterable[Check]) -> list[Check]:
        """Return `checks` with `required` overridden for those named in `require` or `waive`."""
        overrides = dict.fromkeys(self.require, True) | dict.fromkeys(self.waive, False)
        return [replace(check, required=overrides.get(check.name, check.required)) for check in checks]


Thresholds = Policy


def format_check_name(name: str, slice_: Slice | None) -> str:
    """Return `name`, qualified by `slice_` unless that is None."""
    return name if slice_ is None else f"{name} in {slice_}"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _parse_tables(tables: object, prefix: str) -> dict[str, Policy]:
    """Return the nested policy for each name in `tables`, whose TOML key is `prefix`."""
    if not (isinstance(tables, Mapping) and all(isinstance(table, Mapping | Policy) for table in tables.values())):
        raise InputError(f"{prefix} takes a table for each name, such as [{prefix}.NAME]")
    policies = {
        normalize_label(name): table if isinstance(table, Policy) else Policy.from_dict(table)
        for name, table in tables.items()
    }
    if len({name.casefold() for name in policies}) < len(tables):
        raise InputError(f"{prefix} has duplicate names among {', '.join(tables)}")
    for name, policy in policies.items():
        if not policy.explicit_settings and tables.get(name) == {}:
            raise InputError(f"[{prefix}.{name}] sets nothing")
        if misplaced_keys := policy.explicit_settings.keys() & _TOP_LEVEL_SETTINGS:
            raise InputError(f"{min(misplaced_keys)} applies to the whole policy; move it out of [{prefix}.{name}]")
    return policies


def _parse_check_names(names: object, setting: str) -> tuple[str, ...]:
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f'{setting} takes a list of checks, such as ["{TAMPERING}"], got {names!r}')
    if unknown_names := {name.casefold() for name in names} - set(NAMED_CHECKS):
        raise InputError(f"there is no check {min(unknown_names)!r} to {setting}; use {', '.join(NAMED_CHECKS)}")
    return tuple(name.casefold() for name in names)
