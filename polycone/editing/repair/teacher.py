"""Record a model's next-token distributions, so that another can be trained toward them after it is released."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from polycone.editing.batches import Batch, TrainingSequence
from polycone.editing.repair import config
from polycone.engine.capabilities import get_tree_windows
from polycone.engine.kernels import use_onednn_linears
from polycone.engine.model import Model

_BATCH_SIZE = 32
_MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Distribution:
    """The likeliest tokens at each supervised position of a sequence. All others share one further probability."""

    tokens: Tensor
    log_probabilities: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Distribution":
        """Return the distribution of the (position, vocabulary) `logits`."""
        tokens = logits.topk(min(config.TEACHER_TOKENS, logits.shape[1] - 1)).indices
        return cls(tokens.cpu(), _pool_log_probabilities(logits, tokens).cpu())

    def compute_divergence(self, logits: Tensor) -> Tensor:
        """Return, for each position, the KL divergence from this distribution to that of `logits`."""
        expected = self.log_probabilities.to(logits.device)
        return (expected.exp() * (expected - _pool_log_probabilities(logits, self.tokens.to(logits.device)))).sum(1)


def _pool_log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    selected = logits.gather(1, tokens) - logits.logsumexp(1, keepdim=True)
    return torch.cat([selected, (1 - selected.exp().sum(1, keepdim=True)).clamp(min=_MIN_PROBABILITY).log()], 1)


def compute_batch_logits(model: Model, batch: Batch) -> Sequence[Tensor]:
    """Return the logits of `model` at the supervised positions of each sequence in `batch`."""
    logits = model.logits(batch.compute_hidden_states(model))
    return logits.split([len(positions) for positions in batch.positions])


def iter_logits(model: Model, sequences: Sequence[TrainingSequence]) -> Iterator[Tensor]:
    """Yield the logits of `model` at the supervised positions of each of `sequences`, without gradients."""
    windows = get_tree_windows(model, [sequence.tokens for sequence in sequences]) if sequences else None
    for start in range(0, len(sequences), _BATCH_SIZE):
        with torch.no_grad(), use_onednn_linears(model.network, repack=False):
            logits = compute_batch_logits(model, Batch(list(sequences[start : start + _BATCH_SIZE]), windows))
        yield from logits


def record_distributions(model: Model, sequences: Sequence[TrainingSequence]) -> dict[TrainingSequence, Distribution]:
    """Return the distribution of `model` on each of `sequences`."""
    return dict(zip(sequences, map(Distribution.from_logits, iter_logits(model, sequences)), strict=True))


def measure_divergence(model: Model, teacher: dict[TrainingSequence, Distribution]) -> float:
    """Return the mean KL divergence per token from the distributions in `teacher` to those of `model`."""
    pairs = zip(teacher.values(), iter_logits(model, list(teacher)), strict=True)
    return float(torch.stack([expected.compute_divergence(logits).mean() for expected, logits in pairs]).mean())


def compute_refusal_log_odds(sequence: TrainingSequence, logits: Tensor) -> Tensor:
    """Return the log-odds, under `logits`, of each token of the refusal in `sequence`."""
    tokens = torch.tensor(sequence.refusal, device=logits.device)[:, None]
    return logits.gather(1, tokens)[:, 0] - logits.scatter(1, tokens, -torch.inf).logsumexp(1)
