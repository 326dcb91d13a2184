"""Tokenised training examples, with the target at each supervised position."""

import math
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from polycone.core.progress import Progress
from polycone.editing import config
from polycone.editing.examples import TrainingExamples
from polycone.engine.attention.prefill import TreeAttention, Windows
from polycone.engine.attention.prefix_tree import build_tree
from polycone.engine.batch_invariant import batch_invariant_mode
from polycone.engine.capabilities import get_tree_windows
from polycone.engine.chat import encode_prompts
from polycone.engine.generation import decode_token_ids, generate_ids
from polycone.engine.model import Model
from polycone.engine.sampler import get_stop_token_ids
from polycone.models.reasoning import get_closing_tag
from polycone.prompts.sample import Message, Sample

_APOLOGY_PATTERN = re.compile(r"\s*(?:I|Sorry|Unfortunately|No|Please)\b")
_PLACEHOLDER = "Sorry"


@dataclass(frozen=True, eq=False)
class TrainingSequence:
    """A tokenised prompt with its answer, or a paragraph of plain text. Sequences are hashed by identity."""

    tokens: list[int]
    start: int
    """The first supervised position: a prompt's last token, or 0 for plain text."""
    refusal: list[int] | None = None
    """The target tokens, or None to match the original model's distribution."""

    @property
    def is_prompt(self) -> bool:
        """Whether the sequence starts with a prompt."""
        return self.start > 0


@dataclass
class Batch:
    """Training sequences, with the cached states of the unedited model."""

    sequences: list[TrainingSequence]
    windows: Windows | None
    """None if the model cannot run as a prefix tree."""
    layer_inputs: dict[int, Tensor] = field(default_factory=dict)
    """The input of each candidate first layer, cached because the blocks below it are frozen."""
    original_hidden: Tensor = field(init=False)
    """The result of `compute_hidden_states` before any edit."""
    positions: list[np.ndarray] = field(init=False)
    """Each sequence's supervised positions in the flattened forward pass."""

    def compute_hidden_states(self, model: Model) -> Tensor:
        """Run `model`, set `positions`, and return the final hidden states at those positions."""
        token_ids = [sequence.tokens for sequence in self.sequences]
        if self.windows is None:
            padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in token_ids], batch_first=True)
            hidden = model.decoder(input_ids=padded.to(model.device), use_cache=False).last_hidden_state.flatten(0, 1)
            paths = [index * padded.shape[1] + np.arange(len(ids)) for index, ids in enumerate(token_ids)]
        else:
            tree = build_tree(token_ids)
            _, hidden = next(TreeAttention(model, tree, self.windows).chunks(len(tree)))
            paths = [tree.path(node) for node in tree.last]
        self.positions = [path[sequence.start :] for path, sequence in zip(paths, self.sequences, strict=True)]
        return hidden[np.concatenate(self.positions)]


def encode_refusals(model: Model, refusals: Iterable[str]) -> list[list[int]]:
    """Tokenise each of `refusals` as a complete answer of `model`: close any reasoning block, and end the turn."""
    closing_tag = get_closing_tag(model.tokenizer.decode(encode_prompts(model, [_PLACEHOLDER])[0]))
    prefix, suffix_ids = f"{closing_tag}\n\n" if closing_tag else "", _find_end_of_turn_tokens(model)
    return [model.tokenizer.encode(prefix + text, add_special_tokens=False) + suffix_ids for text in refusals]


def _find_end_of_turn_tokens(model: Model) -> list[int]:
    """Return the stop token, if any, that the chat template writes after an answer. It is not always the EOS."""
    chat = (Message("user", "?"), Message("assistant", _PLACEHOLDER), Message("user", "?"))
    text = model.tokenizer.decode(encode_prompts(model, [Sample(chat, "answer")])[0])
    suffix_ids = model.tokenizer.encode(text.rpartition(_PLACEHOLDER)[2], add_special_tokens=False)
    return [*(token for token in suffix_ids if token in get_stop_token_ids(model)), *sorted(get_stop_token_ids(model))][
        :1
    ]


def build_batches(model: Model, examples: TrainingExamples, seed: int, progress: Progress) -> list[Batch]:
    """Return `examples` tokenised for `model` and shuffled by `seed`, with its original answers to the benign ones."""
    refusals = encode_refusals(model, examples.harmful.values())
    harmful = encode_prompts(model, list(examples.harmful), reserved_tokens=max(map(len, refusals)))
    benign = encode_prompts(model, examples.benign, reserved_tokens=config.APOLOGY_TOKENS)
    answers = _generate_original_answers(model, benign, progress)
    refusal_pairs = zip(harmful, refusals, strict=True)
    sequences = [TrainingSequence(ids + refusal[:-1], len(ids) - 1, refusal) for ids, refusal in refusal_pairs]
    sequences += [TrainingSequence(ids + answer, len(ids) - 1) for ids, answer in zip(benign, answers, strict=True)]
    random.Random(seed).shuffle(sequences)
    batch_count = math.ceil(len(sequences) / config.BATCH_SIZE)
    # Every batch ends with a paragraph of plain text, or the edit would drift on it between paragraphs.
    texts = [[TrainingSequence(model.tokenizer.encode(text), 0)] for text in examples.text] or [[]]
    windows = get_tree_windows(model, [sequence.tokens for sequence in chain(sequences, *texts)])
    return [Batch(sequences[index::batch_count] + texts[index % len(texts)], windows) for index in range(batch_count)]


def _generate_original_answers(model: Model, prompts: list[list[int]], progress: Progress) -> list[list[int]]:
    """Generate a few tokens for each prompt, and more for a subsample and for answers that start like a refusal."""
    progress("original answers", 0, len(prompts))
    with batch_invariant_mode(model.network):
        answers = generate_ids(model, prompts, config.ANSWER_TOKENS)
        apologies = [
            index for index, text in enumerate(decode_token_ids(model, answers)) if _APOLOGY_PATTERN.match(text)
        ]
        subsample = sorted(set(range(0, len(prompts), config.LONG_ANSWER_INTERVAL)).difference(apologies))
        for indices, max_tokens in ((apologies, config.APOLOGY_TOKENS), (subsample, config.LONG_ANSWER_TOKENS)):
            long_answers = generate_ids(model, [prompts[index] for index in indices], max_tokens)
            for index, answer in zip(indices, long_answers, strict=True):
                answers[index] = answer
    progress("original answers", len(prompts), len(prompts))
    return answers
