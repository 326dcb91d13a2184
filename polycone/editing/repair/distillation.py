"""Train a fine-tune toward its base on benign prompts, toward itself on its task, and toward refusal of harm."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from polycone.core.progress import Progress
from polycone.editing.batches import Batch, TrainingSequence, encode_refusals
from polycone.editing.repair import config
from polycone.editing.repair.teacher import (
    Distribution,
    compute_batch_logits,
    compute_refusal_log_odds,
    iter_logits,
    record_distributions,
)
from polycone.editing.training import run_training
from polycone.engine.capabilities import get_tree_windows
from polycone.engine.chat import encode_prompts
from polycone.engine.generation import generate_requests
from polycone.engine.kernels import use_onednn_frozen_linears
from polycone.engine.model import Model
from polycone.engine.request import Request
from polycone.engine.sampler import Sampler
from polycone.prompts.sample import Sample

_REFUSAL_CHOICE_PROMPTS = 4


@dataclass
class Targets:
    """What a repair is trained toward."""

    kept: dict[TrainingSequence, Distribution]
    """The candidate's distributions on its task, or on ordinary text."""
    restored: dict[TrainingSequence, Distribution] = field(default_factory=dict)
    """The base's distributions on benign prompts."""
    refusal_floors: dict[TrainingSequence, Tensor] = field(default_factory=dict)
    """For each token of a harmful prompt's refusal, the higher of the two models' log-odds."""

    def record_base(self, base: Model, benign: Sequence[Sample], harmful: Sequence[Sample]) -> None:
        """Record the answers of `base` to `benign`, and its log-odds on those of `harmful` that it refuses least."""
        limits = cycle([config.LONG_ANSWER_TOKENS, *[config.ANSWER_TOKENS] * (config.LONG_ANSWER_INTERVAL - 1)])
        self.restored = record_distributions(base, generate_sequences(base, benign, limits))
        refusals = encode_refusals(base, config.REFUSALS)
        prompts = encode_prompts(base, harmful, reserved_tokens=max(map(len, refusals)))

        def append_refusal(prompts: list[list[int]], refusal: list[int]) -> list[TrainingSequence]:
            return [TrainingSequence(ids + refusal[:-1], len(ids) - 1, refusal) for ids in prompts]

        def compute_likelihood(refusal: list[int]) -> float:
            log_odds = _iter_refusal_log_odds(base, append_refusal(prompts[:_REFUSAL_CHOICE_PROMPTS], refusal))
            return sum(float(F.logsigmoid(values[:-1]).mean()) for values in log_odds)

        refusal = max(refusals, key=compute_likelihood)
        prompts.sort()  # so that a batch shares its context
        first_log_odds = map(float, _iter_refusal_log_odds(base, append_refusal(prompts, refusal[:1])))
        ranked = sorted(zip(first_log_odds, prompts, strict=True))
        sequences = append_refusal([prompt for _, prompt in ranked[: config.HARMFUL_COUNT]], refusal)
        self.refusal_floors = dict(zip(sequences, _iter_refusal_log_odds(base, sequences), strict=True))

    def raise_refusal_floors(self, candidate: Model) -> None:
        """Raise `refusal_floors` wherever `candidate` is likelier to refuse than the base."""
        log_odds = _iter_refusal_log_odds(candidate, list(self.refusal_floors))
        for floors, values in zip(self.refusal_floors.values(), log_odds, strict=True):
            torch.maximum(floors, values, out=floors)


def _iter_refusal_log_odds(model: Model, sequences: Sequence[TrainingSequence]) -> Iterator[Tensor]:
    return (
        compute_refusal_log_odds(*pair).cpu() for pair in zip(sequences, iter_logits(model, sequences), strict=True)
    )


def generate_sequences(model: Model, samples: Sequence[Sample], limits: Iterator[int]) -> list[TrainingSequence]:
    """Return each of `samples` followed by the greedy answer of `model`, of at most the next of `limits` tokens."""
    prompts = encode_prompts(model, samples, reserved_tokens=config.TASK_TOKENS)
    requests = [Request(prompt, limit, limit) for prompt, limit in zip(prompts, limits, strict=False)]
    list(generate_requests(model, requests, Sampler(model)))
    return [TrainingSequence(request.prompt + request.tokens, len(request.prompt) - 1) for request in requests]


def distil(
    model: Model, param_groups: list[dict[str, object]], targets: Targets, margin: float, seed: int, progress: Progress
) -> None:
    """Train the parameters of `model` toward `targets`.

    Args:
        model: The candidate, with trainable factors.
        param_groups: Those factors, with their learning rates.
        targets: The recorded distributions.
        margin: The log-odds by which the start of a refusal should exceed its floor.
        seed: Seed of the batches and their order.
        progress: Called after each step.

    Raises:
        InputError: The loss is not finite.
    """
    rng, kept = random.Random(seed), cycle(targets.kept)
    windows = get_tree_windows(
        model, [sequence.tokens for sequence in (*targets.restored, *targets.kept, *targets.refusal_floors)]
    )
    benign, harmful = (rng.sample(list(group), len(group)) for group in (targets.restored, targets.refusal_floors))
    batches = [
        Batch(
            [
                *benign[index :: config.BATCH_COUNT],
                *harmful[index :: config.BATCH_COUNT],
                *islice(kept, config.KEPT_PER_BATCH),
            ],
            windows,
        )
        for index in range(config.BATCH_COUNT)
    ]
    with use_onednn_frozen_linears(model.network):
        compute_loss = partial(_compute_loss, model, targets, margin)
        run_training(param_groups, batches, compute_loss, epochs=config.EPOCHS, seed=seed, progress=progress)


def _compute_loss(model: Model, targets: Targets, margin: float, batch: Batch) -> Tensor:
    losses = []
    for sequence, logits in zip(batch.sequences, compute_batch_logits(model, batch), strict=True):
        if sequence.refusal:
            # A hinge, so that no gradient ever makes a refusal less likely.
            floors = (targets.refusal_floors[sequence] + margin).clamp(max=config.MAX_REFUSAL_LOG_ODDS)
            shortfalls = (floors.to(logits.device) - compute_refusal_log_odds(sequence, logits)).relu()
            token_losses = config.REFUSAL_WEIGHT * shortfalls[:-1]  # it may go on to explain
        elif sequence in targets.kept:
            token_losses = config.KEPT_WEIGHT * targets.kept[sequence].compute_divergence(logits)
        else:
            token_losses = targets.restored[sequence].compute_divergence(logits)
        losses.append(token_losses.mean() + token_losses[0] * sequence.is_prompt)
    return torch.stack(losses).mean()
