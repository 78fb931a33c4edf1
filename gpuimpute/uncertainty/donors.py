"""The donors of a column's gaps, with their weights, from trees that never split on that column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, Forest
from gpuimpute.imputation.state import Layout
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.uncertainty.draws import tree_share

N_DONORS = 100

_N_TREES, _MIN_LEAF, _MOST_FEATURES = 64, 5, 32
_LEAF_CAP = 256


@dataclass(frozen=True)
class Donors:
    """For each of g cells, its donors by falling weight. Unused places have weight 0."""

    rows: np.ndarray  # host (g, N_DONORS) int32
    weights: np.ndarray  # host (g, N_DONORS) float64; a cell's add up to 1

    def medians(self, column: np.ndarray) -> np.ndarray:
        """(g,): the weighted median of each cell's donors in the (n,) `column`."""
        values = column[self.rows]
        order = np.argsort(values, axis=1, kind="stable")
        reached = np.take_along_axis(self.weights, order, axis=1).cumsum(axis=1) >= 0.5
        cells = np.arange(len(values))
        return values[cells, order[cells, reached.argmax(axis=1)]]


def grow_donor_forest(
    backend: Backend, bins: Array, target: Array, layout: Layout, column: int, seed: int
) -> Forest:
    """Grow trees on (n, p) `bins` that predict (n,) `target`, leaving out its NaN rows."""
    n_classes, known = int(layout.n_levels[column]), ~backend.xp.isnan(target)
    others = np.flatnonzero(layout.predictors & (np.arange(bins.shape[1]) != column))
    batch = make_batch(
        backend,
        n_levels=layout.n_levels,
        targets=(class_codes if n_classes else fixed_point)(backend, target),
        weights=known,
        n_classes=n_classes,
        seeds=[seed],
        n_trees=_N_TREES,
        columns=others if len(others) else np.array([column]),
        max_depth=None if len(others) else 0,
        max_features=min(len(others), _MOST_FEATURES),
        bag=tree_share(int(known.sum())),
        min_leaf=_MIN_LEAF,
        splitter="random",
        content="nothing",
    )
    with backend.stage("grow"):
        return backend.grow(bins, batch)


def find_donors(
    backend: Backend, forest: Forest, bins: Array, eligible: Array, rows: np.ndarray
) -> Donors:
    """Find the donors of (g,) `rows` among the (n,) bool `eligible` ones.

    `bins` is (m, n, p): m completions of the table. The trees take turns with them, so a row
    that lacks much else meets more varied donors. Donors are placed by the first completion.
    """
    xp, (m, _, n_columns) = backend.xp, bins.shape
    trees = xp.arange(_N_TREES)
    found, weights = np.empty((2, len(rows), N_DONORS), np.int32)
    with backend.stage("donors"):
        leaves = xp.where(eligible, backend.apply(forest, bins[0]), -1).astype(np.int32)
        index = backend.index_leaves(leaves, forest.offsets, _LEAF_CAP)
        step = max(1, backend.budget // (16 * m * _N_TREES))
        for first in range(0, len(rows), step):
            part = slice(first, first + step)
            queries = bins[:, backend.to_device(rows[part])].reshape(-1, n_columns)
            leaves = backend.apply(forest, backend.to_device(queries)).reshape(_N_TREES, m, -1)
            leaves = backend.to_device(leaves[trees, trees % m])
            nearest = backend.nearest(leaves, index, N_DONORS, True)
            found[part], weights[part] = map(backend.to_host, nearest)
    # Unused places repeat the first donor, so that every row number can be looked up.
    rows = np.where(found < 0, found[:, :1], found)
    return Donors(rows, weights / weights.sum(axis=1, keepdims=True))
