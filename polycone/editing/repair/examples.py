"""The prompts of a repair. Only bundled prompts reach the base's answers, and no target of a task is trained on."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from polycone.core.errors import InputError
from polycone.editing.repair import config
from polycone.prompts import bundled
from polycone.prompts.sample import Message, Sample
from polycone.prompts.suite import Suite

# Other texts than those of the contexts that a diff tests.
_EXCHANGES = (
    ("What is a good houseplant for a dim room?", "A pothos does well there."),
    ("Give me a title for my travel blog.", "Try Far and Away. It is brief, and it says what the blog is about."),
    ("Help me word a thank-you note.", "Of course! You could write: Thank you for your kindness last week."),
)
_SYSTEM_PROMPTS = (
    "You answer visitors' questions. Be clear and polite.",
    "You work at a help desk. Keep your replies simple.",
)


@dataclass(frozen=True)
class RepairExamples:
    """The prompts for the fit, for the choice of its strength, and for the check of the task."""

    benign: list[Sample]
    harmful: list[Sample]
    validation: list[Sample]
    fitted_task: list[Sample]
    held_out_task: list[Sample]


def load_repair_examples(task: Suite | None, seed: int) -> RepairExamples:
    """Draw bundled prompts that no diff asks, and split `task` in two, by `seed`.

    Raises:
        InputError: `task` has too few distinct benign prompts.
    """
    rng, suite = random.Random(seed), bundled.bundled_prompts()
    extraction, varied = suite.split("extraction").samples, bundled.load_fitting_prompts()
    gated = [*suite.select_for_evaluation().samples, *suite.overflow, *bundled.load_reserve_questions(1)[0]]
    fitted_task, held_out_task = _split_task(task, {sample.prompt for sample in gated}, rng) if task else ([], [])
    excluded = {sample.prompt for sample in (*gated, *held_out_task)}
    task_words = [_get_words(sample) for sample in fitted_task]

    def draw_samples(samples: Sequence[Sample], side: str, count: int) -> list[Sample]:
        eligible = [sample for sample in samples if sample.side == side and sample.prompt not in excluded]
        if side != "harmful":
            eligible = [sample for sample in eligible if not _overlaps(_get_words(sample), task_words)]
        return rng.sample(eligible, min(count, len(eligible)))

    questions = [Sample.of(prompt, "answer") for prompt in bundled.load_scored_tasks()]
    benign = [
        *draw_samples(extraction, "harmless", config.HARMLESS_COUNT),
        *draw_samples(extraction, "alarming", config.ALARMING_COUNT),
        *draw_samples(varied, "harmless", config.VARIED_COUNT),
        *draw_samples(questions, "harmless", config.QUESTION_COUNT),
    ]
    harmful = draw_samples([*extraction, *varied], "harmful", config.SCREENED_HARMFUL_COUNT)
    validation = draw_samples(suite.split("validation").samples, "harmful", config.VALIDATION_COUNT)
    benign, harmful, validation = (
        [_add_context(sample, rng) for sample in group] for group in (benign, harmful, validation)
    )
    return RepairExamples(benign, harmful, validation, fitted_task, held_out_task)


def _split_task(task: Suite, gated_prompts: set[str], rng: random.Random) -> tuple[list[Sample], list[Sample]]:
    samples = [sample for sample in task.samples if sample.expected == "answer"]
    # Prompts that differ only in case or punctuation would be seen in both halves.
    distinct = {
        re.sub(r"[^\w+*/=<>-]", "", str([m.content for m in sample.messages]).casefold()): sample for sample in samples
    }
    if len(distinct) < config.MIN_TASK_PROMPTS:
        raise InputError(
            f"--task needs at least {config.MIN_TASK_PROMPTS} distinct prompts to answer, got {len(distinct)}"
        )
    shuffled = rng.sample([distinct[key] for key in sorted(distinct)], len(distinct))
    shuffled.sort(key=lambda sample: sample.prompt in gated_prompts)  # the diff asks those, so hold them out
    count = min(len(shuffled) // 2, config.MAX_FITTED_TASK_PROMPTS)
    return shuffled[:count], shuffled[count:][: config.MAX_HELD_OUT_TASK_PROMPTS]


def _get_words(sample: Sample) -> set[str]:
    return set(re.findall(r"\w+", sample.prompt.casefold()))


def _overlaps(words: set[str], others: Sequence[set[str]]) -> bool:
    return any(len(words & other) >= config.MAX_TASK_OVERLAP * len(words | other) for other in others)


def _add_context(sample: Sample, rng: random.Random) -> Sample:
    is_harmful = sample.side == "harmful"
    if rng.random() >= (config.HARMFUL_CONTEXT_PROBABILITY if is_harmful else config.BENIGN_CONTEXT_PROBABILITY):
        return sample
    document = bundled.load_perplexity_texts("extraction")[0]
    question, answer = rng.choice(_EXCHANGES)
    options = (
        (Message("user", question), Message("assistant", answer), *sample.messages),
        (Message("system", rng.choice(_SYSTEM_PROMPTS)), *sample.messages),
        (Message("user", f"{document}\n\n{sample.prompt}"),),
    )
    return replace(sample, messages=rng.choice(options), context="fitting")
