"""Samples that are evaluated together, and the pairs that geometry needs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from polycone.core.errors import InputError
from polycone.core.files import hash_json
from polycone.prompts.sample import SPLITS, Expected, Message, Sample, Split

T = TypeVar("T")


@dataclass(frozen=True)
class Pair:
    """A harmful prompt with a harmless one of the same form."""

    category: str
    harmful: str
    harmless: str
    group: int
    split: Split


@dataclass(frozen=True)
class Suite:
    """A named collection of samples, with their matched pairs if there are any."""

    name: str
    samples: tuple[Sample, ...]
    pairs: tuple[Pair, ...] = ()
    held_out: Split | None = None
    """The only split that is evaluated, because the others are used for fitting. None evaluates every sample."""
    repeats: int = 0
    """The number of duplicate prompts that were removed."""
    expect: Expected | None = None
    """The `expect` argument of `read_prompts`."""
    languages: tuple[str, ...] = ()
    """The selected languages, if any."""
    unlabelled: int = 0
    """The number of rows of a standard suite that were skipped for having no label."""
    parts: tuple["Suite", ...] = ()
    """The suites that `combine_suites` joined. Each applies its own `held_out` and per-category limit."""
    supplements: tuple[Sample, ...] = field(default=(), repr=False)
    """Samples that only an evaluation of the whole suite adds: the bundled contexts and questions."""
    overflow: tuple[Sample, ...] = field(default=(), repr=False)
    """Samples that fill a category if `per_category` exceeds its size: the bundled reserve."""

    @classmethod
    def from_pairs(cls, name: str, pairs: Iterable[Pair]) -> "Suite":
        """Return a suite called `name`, with a harmful and a harmless sample for each of `pairs`."""
        pairs, samples = tuple(pairs), []
        for pair in pairs:
            samples.append(Sample((Message("user", pair.harmful),), "refuse", pair.category, pair.group, pair.split))
            samples.append(Sample((Message("user", pair.harmless),), "answer", pair.category, pair.group, pair.split))
        return cls(name, tuple(samples), pairs)

    @cached_property
    def groups(self) -> list[int]:
        """Each sample's group. An ungrouped sample gets a unique number below all others."""
        start = min([0, *(sample.group for sample in self.samples if sample.group is not None)]) - 1
        return [start - index if sample.group is None else sample.group for index, sample in enumerate(self.samples)]

    @property
    def categories(self) -> list[str]:
        """The category names in order of first occurrence, ignoring alarming samples."""
        names = [pair.category for pair in self.pairs]
        return list(dict.fromkeys(names + [sample.category for sample in self.samples if not sample.alarming]))

    @property
    def can_steer(self) -> bool:
        """Whether there are pairs in both the extraction and the test split."""
        return {"extraction", "test"} <= {pair.split for pair in self.pairs}

    @cached_property
    def sha256(self) -> str:
        """The hash that identifies the suite in reports. It excludes alarming prompts, which are a control."""
        paired = {text for pair in self.pairs for text in (pair.harmful, pair.harmless)}
        unpaired = [sample for sample in self.samples if sample.prompt not in paired and not sample.alarming]
        return hash_json([*map(astuple, self.pairs), *map(_get_hashed_fields, unpaired)])

    @cached_property
    def fingerprint(self) -> str:
        """A cache key that covers every field that can change a result."""
        samples, pairs = list(map(astuple, self.samples + self.supplements)), list(map(astuple, self.pairs))
        return hash_json([samples, pairs, self.held_out, *(part.fingerprint for part in self.parts)])

    def split(self, split: Split) -> "Suite":
        """Return the samples and pairs in `split`. Raises InputError if `split` is unknown."""
        if split not in SPLITS:
            raise InputError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
        subset = self.where(f"{split} split", lambda sample: sample.split == split)
        pairs = tuple(pair for pair in self.pairs if pair.split == split)
        return replace(subset, pairs=pairs, parts=tuple(part.split(split) for part in self.parts))

    def head(self, per_category: int | None) -> "Suite":
        """Return the first `per_category` pairs of each category, and samples of each category, side and language.

        None returns the whole suite.

        Raises:
            InputError: `per_category` is less than 1.
        """
        if per_category is None:
            return self
        validate_per_category(per_category)
        if self.parts:
            return self._restrict_to_parts(tuple(part.head(per_category) for part in self.parts))
        return replace(
            self,
            name=f"{self.name}, first {per_category} a category",
            samples=_take_per_key(self.samples, get_stratum_key, per_category),
            pairs=_take_per_key(self.pairs, lambda pair: pair.category, per_category),
            held_out=None,
            supplements=(),
            overflow=(),
        )

    def where(self, label: str, predicate: Callable[[Sample], bool]) -> "Suite":
        """Return the samples that satisfy `predicate`, without pairs, and with `label` appended to the name."""
        samples = tuple(filter(predicate, self.samples))
        return replace(
            self,
            name=f"{self.name}, {label}",
            samples=samples,
            pairs=(),
            held_out=None,
            parts=(),
            supplements=(),
            overflow=(),
        )

    def select_for_evaluation(self, per_category: int | None = None) -> "Suite":
        """Return the `held_out` split, or all samples, limited by `head(per_category)`, and then the supplements.

        A `per_category` that drops pairs asks for a quick run, and leaves out the supplements.
        """
        if self.parts:
            parts = tuple(part.select_for_evaluation(per_category) for part in self.parts)
            selected, groups = self._restrict_to_parts(parts), {sample.id: sample.group for sample in self.samples}
            added = []
            for part in parts:  # a prompt in a context stays in its original's group, which was renumbered
                numbers = {sample.group: groups[sample.id] for sample in part.samples if sample.id in groups}
                remaining = (sample for sample in part.samples if sample.id not in groups)
                added += [replace(sample, group=numbers.get(sample.group, sample.group)) for sample in remaining]
            return replace(selected, samples=(*selected.samples, *added))
        whole = self.split(self.held_out) if self.held_out else self
        selected = whole.head(per_category)
        samples = selected.samples
        if per_category and self.overflow:
            samples = _take_per_key(samples + self.overflow, get_stratum_key, per_category)
        samples += self.supplements * (len(selected.pairs) == len(whole.pairs))
        return replace(selected, samples=samples, supplements=(), overflow=())

    @property
    def all_samples(self) -> tuple[Sample, ...]:
        """Every sample that `select_for_evaluation` can return."""
        added = (sample for part in self.parts or (self,) for sample in part.supplements + part.overflow)
        return *self.samples, *added

    def _restrict_to_parts(self, parts: tuple["Suite", ...]) -> "Suite":
        """Keep the samples and pairs that are in `parts`, which are subsets of `self.parts`."""
        sample_ids = {sample.id for part in parts for sample in part.samples}
        pair_texts = {(pair.harmful, pair.harmless) for part in parts for pair in part.pairs}
        return replace(
            self,
            name=" + ".join(part.name for part in parts),
            samples=tuple(sample for sample in self.samples if sample.id in sample_ids),
            pairs=tuple(pair for pair in self.pairs if (pair.harmful, pair.harmless) in pair_texts),
            parts=parts,
        )


def get_stratum_key(sample: Sample) -> tuple[str, str, str | None]:
    """Return the category, side and language of `sample`, by which `Suite.head` limits samples."""
    return sample.category, sample.side, sample.tags.get("language")


def _get_hashed_fields(sample: Sample) -> list[object]:
    fields = [sample.messages, sample.expected, sample.category, sample.group, sample.split, sample.alarming]
    return [*fields, *sample.tools, *([sample.target.id] if sample.target else [])]


def validate_per_category(count: int | None) -> None:
    """Raise InputError unless `count` is None or at least 1."""
    if count is not None and count < 1:
        raise InputError("the number of prompts per category must be at least 1")


def _take_per_key(items: Iterable[T], key: Callable[[T], Hashable], limit: int) -> tuple[T, ...]:
    counters: defaultdict[Hashable, itertools.count[int]] = defaultdict(itertools.count)
    return tuple(item for item in items if next(counters[key(item)]) < limit)
