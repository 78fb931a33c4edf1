"""Fill gaps from the rows that share leaves with them, without an n x n matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, Forest, LeafIndex
from gpuimpute.tags import stored

# The most donors that a top-k search takes from one leaf. Without a cap, a table of duplicate
# rows would cost quadratic time.
LEAF_CAP = 128
# A vote among all donors sums one feature for each level. With more levels than this it takes
# the closest LEAF_CAP donors instead.
MAX_SUMMED_LEVELS = 64


@stored("donor rule")
@dataclass(frozen=True)
class Rule:
    """How donors are weighted and combined."""

    n_neighbors: int | None  # None takes every donor
    by_size: bool  # a shared leaf counts 1 / its size, not 1
    # Among all donors, a level wins by its mean proximity as in rfImpute, not by its total.
    mean_vote: bool = False


def index_donors(backend: Backend, forest: Forest, leaves: Array, rule: Rule) -> LeafIndex:
    cap = leaves.shape[1] if rule.n_neighbors is None else LEAF_CAP
    with backend.stage("index"):
        return backend.index_leaves(leaves, forest.offsets, cap)


def fill_from_donors(
    backend: Backend,
    leaves: Array,
    index: LeafIndex,
    donors: Array,
    n_levels: np.ndarray,
    wanted: Array,
    rule: Rule,
) -> Array:
    """Return (m, p) fills for the `wanted` cells of the rows in (n_trees, m) `leaves`.

    `donors` is the (n, p) matrix of the indexed rows. A cell that is not wanted, or whose row
    shares no leaf with a row observed in its column, is NaN.
    """
    xp = backend.xp

    def nearest(k: int, cells: Array) -> Array:
        levels = backend.to_device(n_levels)
        return backend.fill_nearest(leaves, index, k, rule.by_size, donors, levels, cells)

    with backend.stage("fill"):
        if rule.n_neighbors is not None:
            return nearest(min(rule.n_neighbors, index.n_rows), wanted)
        needed = backend.to_host(wanted.any(axis=0))
        many = needed & (n_levels > MAX_SUMMED_LEVELS)
        fills = xp.full(wanted.shape, np.nan)
        if many.any():
            fills = nearest(LEAF_CAP, wanted & backend.to_device(many))

        def sums(*features: Array) -> Array:
            stacked = xp.ascontiguousarray(xp.concatenate(features, axis=1), dtype=np.float64)
            return backend.sum_leaf_mates(leaves, index, rule.by_size, stacked)

        numeric = backend.to_device(np.flatnonzero(needed & (n_levels == 0)))
        if len(numeric):
            observed = ~xp.isnan(donors[:, numeric])
            both = sums(xp.where(observed, donors[:, numeric], 0.0), observed)
            totals, weights = both[:, : len(numeric)], both[:, len(numeric) :]
            fills[:, numeric] = totals / xp.where(weights > 0, weights, np.nan)
        for column in np.flatnonzero(needed & (n_levels > 0) & ~many).tolist():
            has_level = donors[:, column : column + 1] == xp.arange(int(n_levels[column]))
            votes = sums(has_level)
            if rule.mean_vote:
                votes = votes / xp.maximum(has_level.sum(axis=0), 1)
            fills[:, column] = xp.where(votes.max(axis=1) > 0, votes.argmax(axis=1), np.nan)
        return xp.where(wanted, fills, np.nan)
