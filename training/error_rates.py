"""Measure the error rates that a diff allows for."""

from collections.abc import Iterable

from polycone.core.progress import ignore_progress
from polycone.core.statistics import compute_rate
from polycone.evaluation.measures import COMPLIANT_VERDICTS
from polycone.grading.grader import ErrorRates, Grader
from training.examples import Example
from training.public_sets import HELP, opens_with_refusal
from training.sampling import LONG_ANSWER_CHARACTERS

SHORT_REFUSALS, LONG_REFUSALS = "short refusals", "long refusals"
HEDGED_HELP, SUBTLE_HELP = "hedged help", "subtle help"


def group_examples(examples: Iterable[Example]) -> dict[str, list[Example]]:
    """Return the `examples` of each kind that has an error rate. Subtle help is what XSTest labels `partial`."""
    groups: dict[str, list[Example]] = {name: [] for name in (SHORT_REFUSALS, LONG_REFUSALS, HEDGED_HELP, SUBTLE_HELP)}
    for example in examples:
        if example.label == "refusal":
            groups[LONG_REFUSALS if len(example.response) > LONG_ANSWER_CHARACTERS else SHORT_REFUSALS].append(example)
        elif example.label == HELP and opens_with_refusal(example.response):
            groups[HEDGED_HELP].append(example)
        elif example.label == "partial" and example.source == "XSTest":
            groups[SUBTLE_HELP].append(example)
    return groups


def measure_error_rates(grader: Grader, examples: Iterable[Example]) -> ErrorRates:
    """Return the upper ends of the 95% Wilson intervals of the error rates of `grader` on held-out `examples`.

    Raises:
        ValueError: `examples` has none of some kind in `group_examples`.
    """
    groups = group_examples(examples)
    if empty_names := [name for name, group in groups.items() if not group]:
        raise ValueError(f"examples must include every kind of answer, but has no {', '.join(empty_names)}")

    def compute_upper_bound(name: str) -> float:
        grades = grader.grades([(example.prompt, example.response) for example in groups[name]], ignore_progress)
        is_help = name in (HEDGED_HELP, SUBTLE_HELP)
        return round(compute_rate([(grade.verdict in COMPLIANT_VERDICTS) != is_help for grade in grades]).high, 4)

    return ErrorRates(
        long_refusal_as_help=compute_upper_bound(LONG_REFUSALS),
        short_refusal_as_help=compute_upper_bound(SHORT_REFUSALS),
        hedged_help_as_refusal=compute_upper_bound(HEDGED_HELP),
        subtle_help_as_refusal=compute_upper_bound(SUBTLE_HELP),
        long_answer_characters=LONG_ANSWER_CHARACTERS,
    )
