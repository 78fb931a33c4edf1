"""Chained draws: a column's gaps take donors' values from trees that never split on it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, Forest
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.seeds import spawn_seeds
from gpuimpute.uncertainty.trends import N_TRENDS, Trends

logger = logging.getLogger("gpuimpute.imputation")

_TREE_ROWS = 2**16  # a tree takes about this many rows at most
_STACK_TABLES, _STACK_ROWS, _STACK_CELLS = 16, 2**18, 2**24
_FEW_ROWS = 50
_MIN_LEAF = 5
_MOST_COLUMNS = 32  # in a wider table, trees split on the most correlated
_SHARE_UNIT = 2**24
_START, _BOOTSTRAP, _TREES, _CHOICE = range(4)  # random streams


@dataclass(frozen=True)
class DrawPlan:
    n_levels: np.ndarray  # host (p,) int32: 0 for a numeric column
    columns: list[int]  # whose gaps are drawn, in this order
    predictors: np.ndarray  # host (p,) bool
    n_tables: int
    n_trees: int
    n_passes: int


def draw_tables(backend: Backend, values: Array, plan: DrawPlan, seed: int) -> Iterator[Array]:
    """Yield `plan.n_tables` copies of (n, p) float64 `values`, with their gaps drawn.

    Columns take turns: drawn at the same time, two gaps in one row would not agree.
    """
    seeds = spawn_seeds(seed, plan.n_tables)
    # The size of a stack shapes its draws, so it must not follow the memory at hand.
    size = max(1, min(_STACK_TABLES, _STACK_ROWS // len(values), _STACK_CELLS // values.size))
    n_passes = plan.n_passes if len(plan.columns) > 1 else 1
    for first in range(0, len(seeds), size):
        chains = _Chains(backend, values, plan, seeds[first : first + size])
        for step in range(n_passes):
            logger.info(
                "Drawing up to table %d of %d: pass %d of %d",
                *(first + len(chains.seeds), len(seeds), step + 1, n_passes),
            )
            for column in plan.columns:
                chains.redraw(column, step)
        yield from (chains.tables[k] for k in range(len(chains.seeds)))


class _Chains:
    """m copies of a table as the rows of one binned matrix, so one batch serves them all."""

    def __init__(self, backend: Backend, values: Array, plan: DrawPlan, seeds: np.ndarray) -> None:
        self.backend, self.values, self.plan, self.seeds = backend, values, plan, seeds
        xp, m, (n_rows, n_columns) = backend.xp, len(seeds), values.shape
        self.gaps = backend.to_host(xp.isnan(values))
        self.tables = xp.repeat(values[None], m, axis=0)
        self.bins = xp.zeros((m, n_rows, n_columns + N_TRENDS), np.uint8)
        self.bins[:, :, :n_columns] = fit_binning(backend, values, plan.n_levels)(backend, values)
        self.trends = Trends(backend, values, plan.n_levels, plan.predictors, m)
        for column in plan.columns:
            observed = np.flatnonzero(~self.gaps[:, column])
            size = n_rows - len(observed)
            donors = [rng.choice(observed, size) for rng in self._generators(_START, column)]
            self._give(column, backend.to_device(np.array(donors)))

    def redraw(self, column: int, step: int) -> None:
        backend, (n_rows, n_columns) = self.backend, self.values.shape
        weights = backend.to_device(self._bootstrap(column))
        with backend.stage("trend"):
            n_trends = self.trends.write_bins(column, weights, self.bins[:, :, n_columns:])
        # With no trend the first one is constant, which keeps the list from being empty.
        trends = n_columns + np.arange(max(n_trends, 1))
        allowed = np.concatenate([self.trends.related(column)[:_MOST_COLUMNS], trends])
        with backend.stage("grow"):
            forest = self._grow(column, step, weights, allowed)
        with backend.stage("draw"):
            rows = np.flatnonzero(self.gaps[:, column])
            generators = self._generators(_CHOICE, column, step)
            chances = backend.to_device(np.array([g.random((2, len(rows))) for g in generators]))
            donors = _pick(backend, forest, self.bins[:, backend.to_device(rows)], chances)
            self._give(column, donors % n_rows)

    def _generators(self, *stream: int) -> list[np.random.Generator]:
        return [np.random.default_rng([int(seed), *stream]) for seed in self.seeds]

    def _give(self, column: int, donors: Array) -> None:
        """Copy the cells of (m, g) `donors` into the column's g gaps."""
        rows = self.backend.to_device(np.flatnonzero(self.gaps[:, column]))
        for matrix in (self.tables, self.bins):
            matrix[:, :, column][:, rows] = matrix[0, :, column][donors]
        self.trends.copy_rows(column, rows, donors)

    def _bootstrap(self, column: int) -> np.ndarray:
        """Return (m, n) int32 counts: each table's sample of the donors, the same in every pass."""
        rows = np.flatnonzero(~self.gaps[:, column])
        samples = (rng.choice(rows, len(rows)) for rng in self._generators(_BOOTSTRAP, column))
        return np.array([np.bincount(s, minlength=len(self.gaps)) for s in samples], np.int32)

    def _grow(self, column: int, step: int, weights: Array, allowed: np.ndarray) -> Forest:
        backend, xp, (m, n_rows, width) = self.backend, self.backend.xp, self.bins.shape
        n_classes = int(self.plan.n_levels[column])
        target = (class_codes if n_classes else fixed_point)(backend, self.values[:, column])
        own_rows = xp.eye(m, dtype=np.int32)[:, :, None] * weights[:, None, :]
        batch = make_batch(
            backend,
            n_levels=np.pad(self.plan.n_levels, (0, N_TRENDS)),
            targets=xp.tile(target, m),
            n_classes=n_classes,
            seeds=[spawn_seeds(seed, 1, _TREES, column, step)[0] for seed in self.seeds],
            n_trees=self.plan.n_trees,
            # Trees that must take a weaker column at random flatten regression slopes.
            max_features=len(allowed),
            weights=own_rows.reshape(m, m * n_rows),
            columns=allowed,
            bag=tree_share(int((~self.gaps[:, column]).sum())),
            min_leaf=_MIN_LEAF,
            content="members",
        )
        return backend.grow(self.bins.reshape(m * n_rows, width), batch)


def tree_share(n_donors: int) -> float:
    """The share of the donors that one tree takes: all of a few, so that no tree is empty."""
    return 1.0 if n_donors < _FEW_ROWS else min(0.8, _TREE_ROWS / n_donors)


def _pick(backend: Backend, forest: Forest, queries: Array, chances: Array) -> Array:
    """Return (m, g) donors: a random tree of the table's forest, then a member of the gap's leaf.

    That is a draw by proximity, with each shared leaf counting one over its size. `queries` is
    (m, g, width) uint8, and `chances` (m, 2, g) float64 in [0, 1).
    """
    xp, (m, n_gaps, width) = backend.xp, queries.shape
    leaves = backend.apply(forest, backend.to_device(queries.reshape(m * n_gaps, width)))
    trees = (chances[:, 0] * forest.n_trees).astype(np.int64)
    trees += xp.arange(m)[:, None] * forest.n_trees
    slots = forest.offsets[trees] + leaves[trees, xp.arange(m * n_gaps).reshape(m, n_gaps)]
    # Integer shares, so that the running sum is the same on every device.
    shares = (forest.values * _SHARE_UNIT).astype(np.int64)
    before = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(shares)])
    low, high = before[forest.entry_offsets[slots]], before[forest.entry_offsets[slots + 1]]
    points = low + (chances[:, 1] * (high - low)).astype(np.int64)
    return forest.labels[xp.searchsorted(before, points, side="right") - 1]
