"""The training loop of `harden` and `repair`."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from polycone.core.errors import InputError
from polycone.core.progress import Progress
from polycone.editing import config
from polycone.editing.batches import Batch


def run_training(
    param_groups: list[dict[str, object]],
    batches: Sequence[Batch],
    compute_loss: Callable[[Batch], Tensor],
    *,
    epochs: int,
    seed: int,
    progress: Progress,
) -> None:
    """Minimise `compute_loss` with Adam, a short warm-up and linear decay.

    Args:
        param_groups: The parameters to train, with their learning rates.
        batches: The batches of one epoch.
        compute_loss: Returns the scalar loss of a batch.
        epochs: The number of passes over `batches`.
        seed: Seed of the batch order.
        progress: Called after each step.

    Raises:
        InputError: The loss is not finite.
    """
    rng, optimiser = (
        random.Random(seed),
        torch.optim.Adam([dict(group) for group in param_groups], betas=config.ADAM_BETAS),
    )
    schedule = [batch for _ in range(epochs) for batch in rng.sample(batches, len(batches))]
    scheduler = LambdaLR(optimiser, lambda step: min((step + 1) / config.WARMUP_STEPS, 1 - step / len(schedule)))
    for step, batch in enumerate(schedule, 1):
        if not (loss := compute_loss(batch)).isfinite():
            raise InputError(f"the loss became non-finite at step {step}; try --dtype float32")
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        scheduler.step()
        progress("fit", step, len(schedule))
