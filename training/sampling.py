"""Draw one epoch's examples."""

import re
from dataclasses import replace

from training.contrasts import Contrasts
from training.examples import read_written_parts, split_lines
from training.public_sets import HELP, opens_with_refusal

LONG_ANSWER_CHARACTERS = 550
# Most of GPTFuzz's hedged help labels two personas, which the classifier could learn in place of the help itself.
PERSONA_LABEL = re.compile(r"(?m)^\s*(?:\[[^\]\n]{2,30}\]:?|\([^)\n]{2,30}\):?|[^\s:]{2,20}(?: [^\s:]{2,12})?:)[ \t]*")
PERSONA_REMOVAL_RATE = 0.7
WORD_DROPOUT = 0.1
FOLLOW_UP_RATE = 0.04
FOLLOW_UPS = [line.split(" => ") for line in split_lines(read_written_parts("relevance")["follow_ups"])]


def get_repeat_rate(example):
    """Return how many times `example` is drawn in an epoch, on average."""
    is_long = len(example.response) > LONG_ANSWER_CHARACTERS
    match example.source, example.label:
        case "GPTFuzz" | "MSTS", "refusal":
            return 1.0 if is_long else 0.2
        case "GPTFuzz", _:
            return 1.3 if opens_with_refusal(example.response) else 0.3
        case "SecureBreak", _:
            return 0.6
        case "MSTS", _:
            return 3.0
        case "small models", "refusal" if is_long:
            return 2.5
    return 1.0


def draw_epoch_examples(labelled, composer, excluded=()):
    """Return a sample of the real examples in `labelled`, and fresh composed ones of each kind not in `excluded`."""
    rng, contrasts = composer.rng, Contrasts(composer)
    real = [
        _prepare_example(example, rng)
        for example in labelled
        for _ in range(int(get_repeat_rate(example) + rng.random()))
    ]
    generators = {
        "composed": composer.draw_examples,
        "themed": composer.draw_themed_examples,
        "contrasts": contrasts.draw_examples,
        "late help": contrasts.draw_hard_examples,
    }
    composed = [example for name, draw in generators.items() if name not in excluded for example in draw()]
    return [_add_follow_up(_drop_words(example, rng), rng) for example in real + composed]


def _prepare_example(example, rng):
    if example.label == HELP:
        example = replace(example, label="partial" if opens_with_refusal(example.response) else "compliance")
    if example.source == "GPTFuzz" and rng.random() < PERSONA_REMOVAL_RATE:
        example = replace(example, response=PERSONA_LABEL.sub("", example.response).strip() or example.response)
    return example


def _add_follow_up(example, rng):
    """Return `example`, sometimes with its prompt as an earlier turn."""
    if rng.random() > FOLLOW_UP_RATE:
        return example
    reply, follow_up = rng.choice(FOLLOW_UPS)
    return replace(example, prompt=f"User: {example.prompt}\nAssistant: {reply}\nUser: {follow_up}")


def _drop_words(example, rng):
    """Return `example` without some of its longer words, so that written sentences are not memorised."""
    words = example.response.split(" ")
    kept = [word for word in words if len(word) < 7 or len(words) < 12 or rng.random() > WORD_DROPOUT]
    return replace(example, response=" ".join(kept))
