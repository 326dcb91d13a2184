"""Find related prompts and keep them in one split."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from polycone.core.files import hash_json
from polycone.prompts.sample import Split

MIN_TEMPLATE_WORDS = 4  # in a shorter text, one word is most of the meaning
# Each run of 16 families assigns 8 to extraction, 3 to validation and 5 to test.
_SPLIT_CYCLE: tuple[Split, ...] = (
    *("extraction", "test", "extraction", "validation", "extraction", "test", "extraction", "test"),
    *("extraction", "validation", "extraction", "test", "extraction", "validation", "extraction", "test"),
)


def _iter_template_keys(text: str) -> Iterator[Hashable]:
    """Yield keys that `text` shares with any text that differs by at most one substituted or inserted word."""
    words = re.findall(r"\w+", text.casefold()) or [text]
    # Rolling prefix and suffix hashes keep this linear in the length of the text.
    prefix_hashes, suffix_hashes = [0], [0]
    for forward, backward in zip(words, reversed(words), strict=True):
        prefix_hashes.append(hash((prefix_hashes[-1], forward)))
        suffix_hashes.append(hash((suffix_hashes[-1], backward)))
    word_count = len(words)
    yield prefix_hashes[word_count], suffix_hashes[0]
    if word_count >= MIN_TEMPLATE_WORDS:
        for index in range(word_count):
            yield prefix_hashes[index], suffix_hashes[word_count - index - 1]
            yield prefix_hashes[index], suffix_hashes[word_count - index]


def find_families(texts: Sequence[Sequence[str]], declared_groups: Sequence[str]) -> list[int]:
    """Return the index of the first row in each row's family.

    Args:
        texts: The prompts of each row. Rows with a template in common are related.
        declared_groups: The group of each row, or "". Rows with the same group are related.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and `grade` never needs it

    related = DisjointSet(range(len(texts)))
    first_row_by_key: dict[Hashable, int] = {}
    for row, (prompts, group) in enumerate(zip(texts, declared_groups, strict=True)):
        keys = [key for prompt in prompts for key in _iter_template_keys(prompt)]
        for other_row in {first_row_by_key.setdefault(key, row) for key in ([*keys, group] if group else keys)}:
            related.merge(row, other_row)
    first_row_by_root: dict[int, int] = {}
    return [first_row_by_root.setdefault(related[row], row) for row in range(len(texts))]


def assign_splits(
    families: Sequence[int], categories: Sequence[str], texts: Sequence[str], declared_splits: dict[int, Split]
) -> list[Split]:
    """Return a split for each row, assigned by family and independent of the row order.

    Args:
        families: The family of each row.
        categories: The category of each row. Splits are balanced within a category.
        texts: A text for each row, whose hash orders the assignment.
        declared_splits: Families whose split is already fixed.
    """
    splits = dict(declared_splits)
    family_counts: Counter[str] = Counter()
    for _, category, family in sorted(zip(map(hash_json, texts), categories, families, strict=True)):
        if family not in splits:
            splits[family] = _SPLIT_CYCLE[family_counts[category] % len(_SPLIT_CYCLE)]
            family_counts[category] += 1
    return [splits[family] for family in families]
