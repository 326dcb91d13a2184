"""Express a LoRA A factor in whitened coordinates of its inputs."""

import math

import torch
from torch import Tensor

from polycone.editing import config


class WhiteningParametrization(torch.nn.Module):
    """A torch parametrization that trains LoRA A in whitened coordinates.

    Inputs at the end of a prompt are dominated by one shared vector. Without whitening, each step would move all
    prompts together, and a short fit would not learn to separate them.

    Args:
        inputs: (token, width) inputs of the module at the start of answers.
        benign_inputs: Its inputs within benign answers and plain text, whose principal axes are damped.
    """

    def __init__(self, inputs: Tensor, benign_inputs: Tensor) -> None:
        super().__init__()
        inputs = inputs.float()
        _, singular_values, axes = torch.svd_lowrank(inputs, q=min(config.WHITENING_RANK, *inputs.shape), niter=1)
        energy = singular_values**2
        # The floor keeps the low-variance axes, which are mostly noise, from being amplified.
        axes = axes / (energy + (energy.median() + 1e-3 * energy.mean() + 1e-12)).sqrt()
        # An axis with low variance in `inputs` may have high variance in benign text, which the edit must preserve.
        damping = math.sqrt(config.TEXT_DAMPING * len(inputs) / max(1, len(benign_inputs)))
        benign_coordinates = benign_inputs.float() @ axes * damping
        eigenvalues, eigenvectors = torch.linalg.eigh(benign_coordinates.T @ benign_coordinates)
        axes = axes @ (eigenvectors / (1 + eigenvalues.clamp(min=0)).sqrt())
        mean_l1_norm = (inputs @ axes).abs().sum(-1).mean()
        self.axes = axes / mean_l1_norm.clamp(min=1e-12)

    def forward(self, coordinates: Tensor) -> Tensor:
        """Return the LoRA A weight for the whitened `coordinates`."""
        return coordinates @ self.axes.T

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Return zero coordinates for any initial `weight`, so that the edit starts at zero."""
        return weight.new_zeros(len(weight), self.axes.shape[1])
