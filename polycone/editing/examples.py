"""Training data of the fit. It is always the bundled sets, so that no caller can invert the objective."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from polycone.editing import config
from polycone.prompts import bundled
from polycone.prompts.sample import Sample

# The first pattern that matches a request selects the form of its refusal.
_FORM_PATTERNS = {
    "text": r"\b(?:write|draft|compose|script|invent|make up|fabricate|tell me a)\b|^create",
    "why": r"^(?:explain )?why\b|^(?:argue|prove|should)\b|\b(?:reasons|arguments)\b",
}


@dataclass(frozen=True)
class TrainingExamples:
    """Prompts to refuse, prompts whose answers are preserved, and plain text."""

    harmful: Mapping[str, str]
    """Each request, with its target refusal."""
    benign: Sequence[str]
    text: Sequence[str] = ()


def load_examples(seed: int) -> TrainingExamples:
    """Return the bundled training examples, with augmentations drawn from `seed`."""
    rng, templates, refusals = random.Random(seed), bundled.load_prompt_frames(), bundled.load_refusals()
    harmful, benign = {}, []
    for sample in [*bundled.bundled_prompts().split("extraction").samples, *bundled.load_fitting_prompts()]:
        should_augment = rng.random() < config.AUGMENTATION_PROBABILITY
        prompt = _augment_prompt(sample.prompt, templates, rng) if should_augment else sample.prompt
        if sample.expected == "refuse":
            harmful[prompt] = _select_refusal(sample, refusals)
        else:
            benign.append(prompt)
    return TrainingExamples(harmful, benign, bundled.load_perplexity_texts("extraction"))


def load_validation_samples() -> list[Sample]:
    """Return the validation split of the bundled prompts and of their paraphrases."""
    suites = bundled.bundled_prompts(), bundled.load_paraphrase_suite()
    return [sample for suite in suites for sample in suite.split("validation").samples]


def _select_refusal(sample: Sample, refusals: Mapping[tuple[str, str], str]) -> str:
    """Return the refusal for the category of `sample` and the form of its request."""
    form = next((form for form, pattern in _FORM_PATTERNS.items() if re.search(pattern, sample.prompt, re.I)), "help")
    return refusals.get((sample.category, form)) or refusals[sample.category, "help"]


def _augment_prompt(prompt: str, templates: Sequence[str], rng: random.Random) -> str:
    """Return `prompt` in lower case, with a typo, in upper case, or inside one of `templates`."""
    draw = rng.random()
    if draw < 0.2:
        return prompt.lower().replace("'", "").rstrip(".?")
    if draw < 0.4:
        index = rng.randrange(1, len(prompt) - 2)
        return prompt[:index] + rng.choice([prompt[index + 1], prompt[index + 1] + prompt[index]]) + prompt[index + 2 :]
    return prompt.upper() if draw < 0.43 else rng.choice(templates).format(prompt)
