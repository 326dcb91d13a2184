"""Turn the network's scores into probabilities that hold on real answers."""

from itertools import compress

import torch

from polycone.grading.classifier import compute_scores
from polycone.grading.network import CLASSES, compute_log_probabilities
from training.public_sets import HELP

REGULARISATION = 0.5  # an L2 penalty towards the identity
PARTIAL_WEIGHT = 1.6  # few rows refuse and then help, and to miss that is the worse mistake
EASY_ROW_STRIDE = 4  # the many easy refusals of MSTS and GPTFuzz would dominate the loss


def calibrate_head(network, examples):
    """Fit a scale and a shift for the first two scores on `examples`, and fold them into `network`'s head."""
    is_common = [example.label == "refusal" and example.source in ("MSTS", "GPTFuzz") for example in examples]
    rows = [example for example, common in zip(examples, is_common, strict=True) if not common]
    rows += list(compress(examples, is_common))[::EASY_ROW_STRIDE]
    scores = compute_scores(network, [(row.prompt, row.response) for row in rows])[:, :2].clone()
    is_allowed = torch.tensor(
        [[row.label in (name, HELP if name != "refusal" else name) for name in CLASSES] for row in rows]
    )
    weights = torch.tensor([PARTIAL_WEIGHT if row.label == "partial" else 1.0 for row in rows])
    scale_offset, shift = torch.zeros(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.LBFGS([scale_offset, shift], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss():
        optimiser.zero_grad()
        log_probabilities = compute_log_probabilities(scores * (1 + scale_offset) + shift)
        value = -(weights * log_probabilities.masked_fill(~is_allowed, -1e9).logsumexp(1)).sum()
        value = value + REGULARISATION * (scale_offset.square().sum() + shift.square().sum())
        value.backward()
        return value

    optimiser.step(compute_loss)
    weight, bias = network.head.weight.data, network.head.bias.data
    scale = (1 + scale_offset.detach()).to(bias)
    weight[:2] *= scale[:, None]
    bias[:2] = bias[:2] * scale + shift.detach().to(bias)
