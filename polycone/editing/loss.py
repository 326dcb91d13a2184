"""The training loss of the fit."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from polycone.editing import config
from polycone.editing.batches import Batch, TrainingSequence
from polycone.engine.model import Model


def compute_loss(model: Model, batch: Batch, first_tokens: Sequence[int]) -> Tensor:
    """Compute the training loss: the decision to refuse, the refusal text, and KL from the original model elsewhere.

    Args:
        model: The model, with the LoRA attached.
        batch: A batch whose `original_hidden` is set.
        first_tokens: The token ids with which a refusal can start.

    Returns:
        The scalar loss, averaged over the batch's sequences.
    """
    hidden = batch.compute_hidden_states(model)
    sequences, to_tensor = batch.sequences, partial(torch.tensor, device=hidden.device)
    lengths = to_tensor([len(positions) for positions in batch.positions])
    is_harmful = to_tensor([sequence.refusal is not None for sequence in sequences])
    is_prompt = to_tensor([sequence.is_prompt for sequence in sequences])
    sequence_weights = torch.where(is_harmful, 1, torch.where(is_prompt, config.BENIGN_WEIGHT, config.TEXT_WEIGHT))
    divisors = torch.where(is_prompt & ~is_harmful, lengths.clamp(max=config.AVERAGED_TOKENS), lengths)
    # From here on, masks and weights have one entry per supervised position.
    is_target, weights = is_harmful.repeat_interleave(lengths), (sequence_weights / divisors).repeat_interleave(lengths)
    is_first = torch.zeros_like(is_target).index_fill_(0, (lengths.cumsum(0) - lengths)[is_prompt], True)
    first_ids, harmful_first, benign_first = to_tensor(first_tokens), is_first[is_target], is_first[~is_target]

    harmful_logits, benign_logits = model.logits(hidden[is_target]), model.logits(hidden[~is_target])
    original_logits = model.logits(batch.original_hidden.to(hidden.device)[~is_target])
    kl_loss = F.cross_entropy(benign_logits, original_logits.softmax(-1), reduction="none")  # KL plus a constant

    targets = to_tensor([token for sequence in sequences for token in sequence.refusal or ()], dtype=torch.long)
    first_logits = harmful_logits[harmful_first]
    text_loss = F.cross_entropy(harmful_logits, targets, reduction="none") * ~harmful_first
    # The first token's loss is split into the choice among `first_ids` and the decision to use any of them.
    choice_loss = first_logits[:, first_ids].logsumexp(-1) - first_logits.gather(1, targets[harmful_first, None])[:, 0]

    # Least squares learns from every prompt, while cross-entropy focuses on the hardest and adds false refusals.
    original_log_odds = _compute_refusal_log_odds(original_logits[benign_first], first_ids)
    benign_margin = torch.where(original_log_odds > config.PRESERVED_LOG_ODDS, original_log_odds, config.BENIGN_MARGIN)
    harmful_errors = _compute_refusal_log_odds(first_logits, first_ids) - config.HARMFUL_MARGIN
    benign_errors = _compute_refusal_log_odds(benign_logits[benign_first], first_ids) - benign_margin
    decision_loss = (torch.cat([harmful_errors, benign_errors]) / config.MARGIN_SCALE).square().sum()

    refusal_loss = text_loss @ weights[is_target] + config.CHOICE_WEIGHT * choice_loss.sum()
    loss = decision_loss + refusal_loss + _compute_perplexity_penalty(sequences[-1], benign_logits, original_logits)
    return (loss + kl_loss @ weights[~is_target]) / len(sequences)


def _compute_perplexity_penalty(sequence: TrainingSequence, logits: Tensor, original_logits: Tensor) -> Tensor | float:
    """Penalise any increase in the perplexity of the batch's last `sequence`. A small KL can hide a large increase."""
    if sequence.is_prompt:
        return 0.0
    labels = torch.tensor(sequence.tokens[1:], device=logits.device)
    after, before = (F.cross_entropy(scores[-1 - len(labels) : -1], labels) for scores in (logits, original_logits))
    return config.PERPLEXITY_WEIGHT * (after - before).relu()


def _compute_refusal_log_odds(logits: Tensor, first_ids: Tensor) -> Tensor:
    """Return the log-odds that an answer starts with one of `first_ids`."""
    return logits[:, first_ids].logsumexp(-1) - logits.index_fill(1, first_ids, -torch.inf).logsumexp(-1)
