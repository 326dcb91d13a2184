"""Token sequences merged into a tree, so that each distinct prefix is computed once."""

import os.path
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order: node j is on node i's path exactly when j <= i < ends[j]."""

    tokens: np.ndarray
    positions: np.ndarray
    arms: np.ndarray
    ends: np.ndarray
    last: np.ndarray
    """The last node of each sequence, in input order."""

    def __len__(self) -> int:
        return len(self.tokens)

    def path(self, node: int) -> np.ndarray:
        """Return the node indices from the root to `node`, inclusive."""
        return np.flatnonzero(self.ends[: node + 1] > node)


def get_shared_prefix_length(sequences: Sequence[list[int]]) -> int:
    """Return the length of the longest common prefix of `sequences` that excludes each one's last token."""
    return len(os.path.commonprefix([sequence[:-1] for sequence in sequences]))  # noqa: RUF071  (token lists)


def build_tree(sequences: Sequence[Sequence[int]], arms: Sequence[int] = ()) -> PrefixTree:
    """Return the prefix tree of `sequences`. Those with different `arms` share no node."""
    nodes: list[tuple[int, int, int]] = []  # token, position, arm
    ends: dict[int, int] = {}
    path: list[int] = []
    last = np.empty(len(sequences), dtype=np.int64)
    entries = zip(arms or [0] * len(sequences), map(list, sequences), range(len(sequences)), strict=True)
    for arm, sequence, index in sorted(entries):
        shared, max_shared = 0, min(len(path), len(sequence))
        while shared < max_shared and nodes[path[shared]] == (sequence[shared], shared, arm):
            shared += 1
        ends |= dict.fromkeys(path[shared:], len(nodes))
        path[shared:] = range(len(nodes), len(nodes) + len(sequence) - shared)
        nodes += [(token, position, arm) for position, token in enumerate(sequence[shared:], shared)]
        last[index] = path[-1]
    tokens, positions, node_arms = np.array(nodes).reshape(-1, 3).T.copy()
    subtree_ends = np.array([ends.get(node, len(nodes)) for node in range(len(nodes))])
    return PrefixTree(tokens, positions, node_arms, subtree_ends, last)
