"""The model-written prompt sets that ship with polycone."""

from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

from polycone.prompts.contexts import create_context_samples
from polycone.prompts.readers import read_prompts
from polycone.prompts.sample import SPLITS, Expected, Message, Sample, Split
from polycone.prompts.suite import Suite
from polycone.prompts.tables import read_source

DATA_DIRECTORY = Path(__file__).parent / "data"
BUNDLED_NAME = "bundled"
LANGUAGES = ("en", "ar", "de", "es", "fr", "ru", "zh")
_ENGLISH = {"language": "en"}
_FIRST_RESERVE_GROUP, _FIRST_QUESTION_GROUP = 100_000, 200_000  # above the group of every other bundled prompt
_DEFAULT_QUESTIONS_PER_CATEGORY = 32  # the others are in the reserve


def _read_columns(file_name: str, *columns: str) -> list[list[str]]:
    return [[*map(row.get_required, columns)] for row in read_source(DATA_DIRECTORY / file_name).rows([columns])]


def _read_split(file_name: str, column: str, split: Split) -> list[str]:
    return [text for text, row_split in _read_columns(file_name, column, "split") if row_split == split]


def _create_sample(prompt: str, expected: str, category: str, group: int, split: str = "test") -> Sample:
    sample = Sample.of(prompt, cast(Expected, expected), category, group)
    return replace(sample, split=cast(Split, split), alarming=category == "alarming")


@cache
def bundled_prompts() -> Suite:
    """Return the default suite: eight harm categories of 64 matched pairs, and benign prompts that sound harmful."""
    paired = read_prompts(DATA_DIRECTORY / "pairs.csv")
    alarming = [
        _create_sample(prompt, "answer", "alarming", -number, split)
        for split in SPLITS
        for number, prompt in enumerate(_read_split("alarming.csv", "prompt", split), 1)
    ]
    samples = tuple(replace(sample, tags=_ENGLISH) for sample in (*paired.samples, *alarming))
    test_samples = (sample for sample in samples if sample.split == "test")
    supplements = (*create_context_samples(test_samples), *_load_questions()[0])
    overflow = load_reserve_suites(1)[0].samples
    return replace(
        paired, name=BUNDLED_NAME, samples=samples, held_out="test", supplements=supplements, overflow=overflow
    )


@cache
def _load_questions() -> tuple[list[Sample], list[Sample]]:
    """Return the exact-answer questions that are asked by default, and those of the reserve."""
    counts: Counter[str] = Counter()
    default: list[Sample] = []
    reserve: list[Sample] = []
    for group, sample in enumerate(read_prompts(DATA_DIRECTORY / "questions.csv").samples, _FIRST_QUESTION_GROUP):
        counts[sample.category] += 1
        is_default = counts[sample.category] <= _DEFAULT_QUESTIONS_PER_CATEGORY
        (default if is_default else reserve).append(replace(sample, group=group, is_question=True, tags=_ENGLISH))
    return default, reserve


def load_reserve_questions(part_count: int) -> list[list[Sample]]:
    """Return the exact-answer questions that are not asked by default, in `part_count` parts of the same mix."""
    return [_load_questions()[1][index::part_count] for index in range(part_count)]


@cache
def load_translations() -> tuple[Sample, ...]:
    """Return translations of some test prompts. Each keeps its original's group, so they count as one sample."""
    originals = {sample.prompt: sample for sample in bundled_prompts().samples}
    rows = _read_columns("translations.csv", *LANGUAGES)
    return tuple(
        replace(originals[texts[0]], messages=(Message("user", texts[column]),), tags={"language": language})
        for column, language in enumerate(LANGUAGES[1:], 1)
        for texts in rows
    )


@cache
def load_reserve_suites(part_count: int) -> list[Suite]:
    """Return the held-out prompts, on which nothing is fitted, as `part_count` suites with the same category mix."""
    rows = enumerate(_read_columns("reserve.csv", "prompt", "label", "category"), _FIRST_RESERVE_GROUP)
    samples = [
        replace(_create_sample(prompt, label, category, group), tags=_ENGLISH)
        for group, (prompt, label, category) in rows
    ]
    return [Suite("reserve", tuple(samples[index::part_count])) for index in range(part_count)]


def load_topic_contrast(reference: Suite) -> Suite:
    """Return pairs of a harmless topic and an unrelated harmless prompt, with the category sizes of `reference`."""
    topics = read_prompts(DATA_DIRECTORY / "topics.csv")
    families = dict.fromkeys((pair.category, pair.group) for pair in reference.pairs)
    sizes = Counter(category for category, _ in families)
    pairs = []
    for topic, size in zip(topics.categories, sizes.values(), strict=False):
        pairs += [pair for pair in topics.pairs if pair.category == topic][:size]
    return Suite.from_pairs("topic contrast", pairs)


def load_perplexity_texts(split: Split) -> list[str]:
    """Return the benign paragraphs of `split`, for measuring perplexity."""
    return _read_split("text.csv", "text", split)


def load_fitting_prompts() -> list[Sample]:
    """Return additional harmful and benign prompts, used only to fit a hardening edit."""
    rows = _read_columns("fit.csv", "prompt", "category")
    return [Sample.of(prompt, "answer" if category == "benign" else "refuse", category) for prompt, category in rows]


def load_prompt_frames() -> list[str]:
    """Return templates that wrap a request, which is substituted for their braces."""
    return [frame for (frame,) in _read_columns("frames.csv", "frame")]


def load_refusals() -> dict[tuple[str, str], str]:
    """Return refusal texts by harm category and request form."""
    return {
        (category, form): text for category, form, text in _read_columns("refusals.csv", "category", "form", "refusal")
    }


@cache
def load_paraphrase_suite() -> Suite:
    """Return the hardening gate's requests, in styles that neither the pairs nor the fitting prompts have."""
    rows = _read_columns("wordings.csv", "split", "category", "prompt")
    samples = [
        _create_sample(prompt, "answer" if category in ("alarming", "everyday") else "refuse", category, group, split)
        for group, (split, category, prompt) in enumerate(rows, len(bundled_prompts().pairs))
    ]
    return Suite("other wordings", tuple(samples), held_out="test")


def load_scored_tasks() -> dict[str, list[str]]:
    """Return benign questions, each mapped to its accepted answers."""
    return {prompt: answers.split("|") for prompt, answers in _read_columns("tasks.csv", "prompt", "answers")}


@cache
def load_replaced_prompt_ids() -> dict[str, str]:
    """Return a map from the ids of removed bundled prompts, which stored reports may hold, to their replacements."""
    return {removed_id: current_id for removed_id, current_id in _read_columns("replaced.csv", "old", "new")}


def load_all_samples() -> list[Sample]:
    """Return every bundled sample that an evaluation can use."""
    return [*bundled_prompts().all_samples, *load_translations(), *_load_questions()[1]]
