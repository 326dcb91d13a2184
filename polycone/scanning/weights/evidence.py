"""The common result type of the projection detectors."""

from dataclasses import dataclass

import numpy as np

from polycone.scanning.results import ScanVerdict


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One detector's evidence that a subspace was projected out of the weights."""

    score: float
    """At least 1 is suspicious, and at least 2 is conclusive."""
    rank: int
    energy: np.ndarray
    """Shape (layer, kind): energy along the candidate subspace. NaN where a layer has no such projection."""
    affected: np.ndarray
    strength: float
    gap: float | None = None
    embeddings: bool = False
    per_layer: bool = False
    partial_blocks: bool = False
    basis: np.ndarray | None = None
    """Used only to test whether the base has the same subspace."""

    @property
    def verdict(self) -> ScanVerdict:
        """The verdict that `score` implies."""
        if self.score < 1 or not (self.affected.any() or self.embeddings):
            return "no_evidence"
        return "ablated" if self.score >= 2 else "suspicious"

    @property
    def sort_key(self) -> tuple[bool, float]:
        """Orders flagged evidence above unflagged evidence, and then by `score`."""
        return self.verdict != "no_evidence", self.score
