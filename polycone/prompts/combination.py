"""Combine several suites into one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from polycone.core.errors import InputError
from polycone.prompts.readers import MAX_CATEGORIES
from polycone.prompts.sample import Sample
from polycone.prompts.suite import Pair, Suite


def combine_suites(*suites: Suite) -> Suite:
    """Return a suite that evaluates the union of the prompts that each of `suites` evaluates.

    A prompt that is in several suites is evaluated once, in the category that the first gives it. Groups of different
    suites stay distinct unless they share a prompt.

    Args:
        suites: The suites to combine. Equal ones count once, and a single one is returned unchanged.

    Raises:
        InputError: `suites` is empty, two of them label one prompt differently, or there are too many categories.
    """
    parts: list[Suite] = []
    for part in (part for suite in suites for part in suite.parts or (suite,)):
        if part not in parts:
            parts.append(part)
    if not parts:
        raise InputError("combine_suites needs at least one suite")
    if len(parts) == 1:
        return parts[0]

    samples, pairs = _merge_parts(parts)
    evaluated_ids = [sample.id for part in parts for sample in part.select_for_evaluation().samples]
    combined = Suite(
        " + ".join(part.name for part in parts),
        samples,
        pairs,
        repeats=sum(part.repeats for part in parts) + len(evaluated_ids) - len(set(evaluated_ids)),
        unlabelled=sum(part.unlabelled for part in parts),
        parts=tuple(parts),
    )
    if len(combined.categories) > MAX_CATEGORIES:
        raise InputError(f"{combined.name} has {len(combined.categories)} categories; the limit is {MAX_CATEGORIES}")
    return combined


def _merge_parts(parts: Sequence[Suite]) -> tuple[tuple[Sample, ...], tuple[Pair, ...]]:
    """Return the distinct samples and pairs, with new group numbers and one spelling of each category and tag."""
    get_group = _number_groups(parts)
    spellings: dict[tuple[str, str], str] = {}

    def get_spelling(column: str, value: str) -> str:
        return spellings.setdefault((column, value.casefold()), value)

    samples: dict[str, tuple[Sample, str]] = {}
    pairs: dict[tuple[str, str], Pair] = {}
    for index, part in enumerate(parts):
        for sample, group in zip(part.samples, part.groups, strict=True):
            renumbered = replace(
                sample, category=get_spelling("category", sample.category), group=get_group(index, group)
            )
            first, source_name = samples.get(sample.id, (renumbered, part.name))
            if first.expected != sample.expected:
                raise InputError(
                    f"{source_name} expects {first.expected} and {part.name} expects {sample.expected} "
                    f"for the prompt {sample.prompt[:60]!r}; give it one label"
                )
            tags = {column: get_spelling(column, value) for column, value in sample.tags.items()}
            merged_tags = {**tags, **first.tags} if sample.id in samples else tags
            if first.target and sample.target not in (None, first.target):
                raise InputError(f"{source_name} and {part.name} give the prompt {sample.prompt[:60]!r} two targets")
            samples[sample.id] = replace(first, tags=merged_tags, target=first.target or sample.target), source_name
        for pair in part.pairs:
            pairs.setdefault(
                (pair.harmful, pair.harmless),
                replace(pair, category=get_spelling("category", pair.category), group=get_group(index, pair.group)),
            )
    return tuple(sample for sample, _ in samples.values()), tuple(pairs.values())


def _number_groups(parts: Sequence[Suite]) -> Callable[[int, int], int]:
    """Return a function from a part's index and group to the combined group. A shared prompt joins two groups."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    related = DisjointSet((index, pair.group) for index, part in enumerate(parts) for pair in part.pairs)
    first_group: dict[str, tuple[int, int]] = {}
    for index, part in enumerate(parts):
        for sample, group in zip(part.samples, part.groups, strict=True):
            related.add((index, group))
            related.merge((index, group), first_group.setdefault(sample.id, (index, group)))
    numbers: dict[Hashable, int] = {}
    return lambda index, group: numbers.setdefault(related[index, group], len(numbers))
