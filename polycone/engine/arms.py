"""Run several arms of an experiment in one batch, and let a forward hook look up the arm of each token."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_ARM_INDICES: ContextVar[Tensor] = ContextVar("arm_indices")


@contextmanager
def use_arm_indices(arm_indices: Tensor) -> Iterator[None]:
    """Set `arm_indices`, which must broadcast to (batch, position), for the forward passes in the context."""
    reset_token = _ARM_INDICES.set(arm_indices)
    try:
        yield
    finally:
        _ARM_INDICES.reset(reset_token)


def select_by_arm(values_by_arm: Tensor) -> Tensor:
    """Return the row of `values_by_arm` for each token. Passes with no arm indices, such as probes, get row 0."""
    return values_by_arm[_ARM_INDICES.get(0)]
