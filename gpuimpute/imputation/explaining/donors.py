"""Find the donors of a gap: the sampled rows that share its leaves in a forest for its column.

The trees never split on the column itself. They see gaps as a value of their own, and they learn
from copies of the rows with more cells removed. A row that lacks much therefore meets rows that
lack the same, and its donors vary as much as its value is uncertain.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Forest, LeafIndex
from gpuimpute.imputation.layout import Layout
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.correlation import correlation_strengths, strongest
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.seeds import EXPLANATIONS, spawn_seeds

N_DONORS = 100

# More trees, rows or columns give closer donors and slightly shorter intervals, and take longer.
_N_TREES, _ROWS_A_TREE, _MOST_PREDICTORS, _TRIED_COLUMNS = 24, 2**13, 48, 20
_BAG, _FEW_ROWS = 0.8, 50  # A tree takes this share of the rows, or all of so few.
_LEAST_LEAF, _LEAF_CAP = 5, 64
_RANDOM_COPIES, _LEAST_COPIES = 0.3, 1000  # More would take time from the usual patterns.
_CORRELATED_ROWS = 2**11
_CELLS_AT_ONCE = 2**12  # Their donors then stay in the processor's cache.
_N_SECTORS = 8  # An angle is predicted as one of this many directions.


class Donors(NamedTuple):
    """For each of g cells, its donors by falling weight. Unused places have the weight 0."""

    rows: np.ndarray  # (g, N_DONORS): rows of the sample. A row and its copy may both be there.
    weights: np.ndarray  # (g, N_DONORS) float64; a cell's add up to 1


def _plan_copies(gaps: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the (c,) rows to copy, and the (c, p) bool cells that the copies are to lack."""
    n_rows, n_columns = gaps.shape
    # Some copies lose their own random share of the cells, as a new record might.
    n_random = min(n_rows, max(int(_RANDOM_COPIES * n_rows), _LEAST_COPIES))
    at_random = random.random((n_random, n_columns)) < random.random((n_random, 1))
    # The others take the gaps of a row, which is chosen by its number of gaps.
    like_real = gaps[random.choice(np.nonzero(gaps)[0], n_rows if gaps.any() else 0)]
    copied = [random.choice(n_rows, n_random, replace=False), np.arange(len(like_real))]
    return np.concatenate(copied), np.concatenate([at_random, like_real])


class DonorFinder:
    """Searches the (s, p) host `sample`. A column's forest is grown when it is first needed."""

    def __init__(self, backend: Backend, layout: Layout, sample: np.ndarray, seed: int) -> None:
        self.backend, self.layout, self.sample, self.seed = backend, layout, sample, seed
        random = np.random.default_rng(spawn_seeds(seed, 1, EXPLANATIONS, 0))
        copied, removed = _plan_copies(np.isnan(sample), random)
        self._origins = np.concatenate([np.arange(len(sample)), copied])
        rows = np.concatenate([sample, np.where(removed, np.nan, sample[copied])])

        everywhere = np.ones(layout.n_columns, bool)
        on_device = backend.to_device(sample)
        self._binning = fit_binning(backend, on_device, layout.n_levels, 0.5, apart=everywhere)
        self._bins = self._binning(backend, backend.to_device(rows))
        self._latest: tuple[int, Forest, LeafIndex] | None = None

    def find(self, column: int, rows: np.ndarray) -> Iterator[tuple[slice, Donors]]:
        """Yield the donors of `column` for the (g, p) host `rows`, a slice of them at a time."""
        backend, column = self.backend, self._searched_as(column)
        if self._latest is None or self._latest[0] != column:
            self._latest = column, *self._grow(column)
        _, forest, index = self._latest
        for first in range(0, len(rows), _CELLS_AT_ONCE):
            part = slice(first, first + _CELLS_AT_ONCE)
            with backend.stage("donors"):
                bins = self._binning(backend, backend.to_device(rows[part]))
                nearest = backend.nearest(backend.apply(forest, bins), index, N_DONORS, True)
                found, weights = map(backend.to_host, nearest)
            # Unused places repeat the first donor, so that every row number can be looked up.
            found = np.where(found < 0, found[:, :1], found)
            yield part, Donors(self._origins[found], weights / weights.sum(axis=1, keepdims=True))

    def lost_share(self, column: int, rows: np.ndarray) -> np.ndarray:
        """(g,): how much of its best predictor's squared correlation a row lacks, from 0 to 1."""
        strengths = self._strengths(column) ** 2 * self._allowed(column)
        best_known = np.where(np.isnan(rows), 0.0, strengths).max(axis=1, initial=0.0)
        return 1 - best_known / strengths.max() if strengths.any() else np.zeros(len(rows))

    def _searched_as(self, column: int) -> int:
        """The members of a `one_of` set share the donors of the category that stands for them."""
        leaders = self.layout.leaders
        return (
            int(leaders[column]) if leaders is not None and self.layout.n_levels[column] else column
        )

    @cached_property
    def _some_rows(self) -> np.ndarray:
        return self.sample[:: -(-len(self.sample) // _CORRELATED_ROWS)]

    def _strengths(self, column: int) -> np.ndarray:
        return correlation_strengths(self._some_rows[:, [column]], self._some_rows)[0]

    def _allowed(self, column: int) -> np.ndarray:
        """(p,) bool. A column that models fill through another may not be read from that one."""
        leaders = self.layout.leaders
        return self.layout.predictors_of(column if leaders is None else int(leaders[column]))

    def _target(self, column: int) -> tuple[np.ndarray, int]:
        """Return what a column's trees predict in each row of the sample, and its classes."""
        layout = self.layout
        if layout.periods is not None and (period := layout.periods[column]):
            return np.floor(self.sample[:, column] / period * _N_SECTORS) % _N_SECTORS, _N_SECTORS
        return self.sample[:, column], int(layout.n_levels[column])

    def _grow(self, column: int) -> tuple[Forest, LeafIndex]:
        backend, (target, n_classes) = self.backend, self._target(column)
        is_known = ~np.isnan(target)[self._origins]
        n_known, on_device = int(is_known.sum()), backend.to_device(target[self._origins])
        is_donor = backend.to_device(is_known)
        predictors = strongest(self._strengths(column), _MOST_PREDICTORS, self._allowed(column))
        predictors = predictors[predictors >= 0]
        batch = make_batch(
            backend,
            n_levels=self.layout.n_levels,
            targets=(class_codes if n_classes else fixed_point)(backend, on_device),
            weights=is_donor,
            n_classes=n_classes,
            seeds=spawn_seeds(self.seed, 1, EXPLANATIONS, 1, column),
            n_trees=_N_TREES,
            columns=predictors if len(predictors) else np.array([column]),
            max_depth=None if len(predictors) else 0,
            max_features=_TRIED_COLUMNS,
            bag=1.0 if n_known < _FEW_ROWS else min(_BAG, _ROWS_A_TREE / n_known),
            min_leaf=_LEAST_LEAF,
            splitter="random",
            content="nothing",
        )
        with backend.stage("grow"):
            forest = backend.grow(self._bins, batch)
        leaves = backend.xp.where(is_donor, backend.apply(forest, self._bins), -1)
        return forest, backend.index_leaves(leaves.astype(np.int32), forest.offsets, _LEAF_CAP)
