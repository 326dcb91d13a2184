"""Restrict the tests of irrelevant answers to diffs in which the grader assessed relevance."""

from collections.abc import Sequence

from polycone.evaluation.measures import IRRELEVANT_ANSWERS
from polycone.evaluation.results import BENIGN_SIDES, Outcome
from polycone.gate.check import Check
from polycone.gate.checks.regression import PairedTest
from polycone.gate.paired import OutcomePairs
from polycone.gate.status import Status

RELEVANCE_ADVICE = "Evaluate with a grader that assesses relevance, such as the default."


def is_relevance_assessed(outcomes: Sequence[Outcome]) -> bool:
    """Return whether `on_topic` is set for some benign `outcomes`, and for each of them that was graded as help."""
    selected = IRRELEVANT_ANSWERS.select_outcomes(outcomes)
    return bool(selected) and not any(outcome.lacks_relevance for outcome in selected)


def is_relevance_comparable(pairs: OutcomePairs) -> bool:
    """Return whether relevance was assessed on both sides of `pairs`. A side that never helps needs no assessment."""
    return is_relevance_assessed([outcome for pair in pairs for outcome in pair])


def drop_unassessed_tests(
    tests: list[PairedTest], checks: list[Check], pairs: OutcomePairs
) -> tuple[list[PairedTest], list[Check]]:
    """Return `tests` and `checks`, without those of irrelevant answers unless `pairs` can be compared on them.

    A candidate's irrelevant answers are in no other measure, so if it has any, an unchecked check replaces the tests.
    """
    if is_relevance_comparable(pairs):
        return tests, checks
    dropped_names = {test.name for test in tests if test.measure == IRRELEVANT_ANSWERS.name}
    checks = [check for check in checks if check.name not in dropped_names]
    if count := sum(candidate.is_irrelevant for _, candidate in pairs):
        benign_count = sum(candidate.side in BENIGN_SIDES for _, candidate in pairs)
        reason = f"{count} of the candidate's {benign_count} benign answers, but not all answers were assessed"
        checks.append(Check(IRRELEVANT_ANSWERS.name, Status.UNCHECKED, reason, RELEVANCE_ADVICE))
    return [test for test in tests if test.name not in dropped_names], checks
