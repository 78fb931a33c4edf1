"""How much each column's splits lower a forest's impurity (Breiman's measure). All on the host."""

from __future__ import annotations

import numpy as np
from scipy.special import entr

from gpuimpute.backend.types import COLUMN, LEFT, RIGHT, Forest


def impurity_decreases(
    forest: Forest, weights: np.ndarray, n_columns: int, n_classes: int, entropy: bool
) -> np.ndarray:
    """Return (n_columns,) shares that add up to 1, or zeros. `weights` is each leaf's, by slot."""
    total = np.zeros(n_columns)
    for first, stop in zip(forest.offsets[:-1], forest.offsets[1:], strict=True):
        nodes, own = forest.nodes[first:stop], weights[first:stop, None].astype(np.float64)
        if n_classes:
            starts, means = (
                forest.entry_offsets[first : stop + 1],
                np.zeros((len(nodes), n_classes)),
            )
            leaves, entries = (
                np.repeat(np.arange(len(nodes)), np.diff(starts)),
                slice(starts[0], starts[-1]),
            )
            means[leaves, forest.labels[entries]] = forest.values[entries]
        else:
            means = np.nan_to_num(forest.values[first:stop, None])
        # The node in slot k has a run of leaves on each side of k, so running sums give its sides.
        running = np.cumsum(np.pad(np.hstack([own, own * means]), [(1, 0), (0, 0)]), axis=0)
        middle = running[1:-1]
        left = middle - running[_outermost(nodes, LEFT)]
        right = running[_outermost(nodes, RIGHT) + 1] - middle
        gains = _purity(left, entropy) + _purity(right, entropy) - _purity(left + right, entropy)
        found = np.bincount(nodes[1:, COLUMN], np.maximum(gains, 0), n_columns)
        total += found / (found.sum() or 1)
    return np.asarray(total / (total.sum() or 1))


def _outermost(nodes: np.ndarray, side: int) -> np.ndarray:
    """The last leaf on one side below each inner node of a tree."""
    links = nodes[1:, side].copy()
    while (inner := links > 0).any():
        links[inner] = nodes[links[inner], side]
    return ~links


def _purity(sums: np.ndarray, entropy: bool) -> np.ndarray:
    """Minus weight times impurity, up to a term that a split leaves as it is."""
    weight, means = sums[:, 0], sums[:, 1:] / np.maximum(sums[:, :1], 1e-300)
    return np.asarray(weight * (-entr(means.clip(0)) if entropy else means**2).sum(axis=1))
