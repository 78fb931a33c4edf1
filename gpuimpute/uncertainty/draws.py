"""Chained draws: a column's gaps take donors' values from trees that never split on it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import N_BINS, Array, Forest
from gpuimpute.imputation.state import Layout
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.uncertainty.convergence import summarise
from gpuimpute.uncertainty.panel import Panel
from gpuimpute.uncertainty.steps import Step, plan_steps
from gpuimpute.uncertainty.trends import N_TRENDS, Terms, Trends

logger = logging.getLogger("gpuimpute.imputation")

_TREE_ROWS = 2**16  # a tree takes about this many rows at most
_STACK_TABLES, _STACK_ROWS, _STACK_CELLS = 16, 2**18, 2**24
_FEW_ROWS = 50
_MIN_LEAF, _BAG = 5, 0.8
_MOST_COLUMNS = 32  # in a wider table, trees split on the most correlated
_COMMON_VALUE = 0.05  # a value that this share of the donors hold, such as 0, is never moved
_SHARE_UNIT = 2**24
_N_EXTRA = N_TRENDS + 2  # after a table's bins come its trends', and two neighbours' in time
_TRIES = 20  # to draw within a rule's bounds

Limits = Callable[[Array, int], tuple[Array, Array]]


@dataclass(frozen=True)
class _Observed:
    """The values that a column's gaps can take."""

    rows: np.ndarray  # host (n,) bool
    values: Array  # (d,) float64: the distinct ones, ascending
    is_common: Array  # (d,) bool


class Chains:
    """m completions of a table, which each pass redraws.

    Parameters
    ----------
    values : (n, p) float64 with NaN for gaps
    columns : those whose gaps are drawn.
    limits : gives the least and greatest value of a column in each row of a completed table.

    Attributes
    ----------
    traces : host (passes, m, len(columns), 2), as `summarise` gives them.
    """

    def __init__(
        self,
        backend: Backend,
        values: Array,
        layout: Layout,
        columns: list[int],
        panel: Panel | None,
        *,
        m: int,
        n_trees: int,
        seed: int,
        limits: Limits | None = None,
    ) -> None:
        self.backend, self.layout, self.columns, self.panel = backend, layout, columns, panel
        self.n_trees, self.seed, self.limits = n_trees, seed, limits
        host = np.array(backend.to_host(values))
        self.gaps = {j: np.flatnonzero(np.isnan(host[:, j])) for j in columns}
        constant = [] if panel is None else _share_within_groups(host, columns, panel)
        self.values = backend.to_device(host)
        self.steps = plan_steps(host, columns, constant, panel)
        self.terms = Terms(host, layout)
        self.binning = fit_binning(backend, self.values, layout.n_levels)
        self.observed = {j: _observe(backend, host[:, j]) for j in columns}
        self.traces = np.empty((0, m, len(columns), 2))
        rng, self._drawn = np.random.default_rng(seed), {}
        for j, rows in self.gaps.items():
            starts = rng.choice(host[self.observed[j].rows, j], (m, len(rows)))
            self._drawn[j] = np.where(np.isnan(host[rows, j]), starts, host[rows, j])

    @property
    def is_exact(self) -> bool:
        """Whether no draw rests on the pass before, so that one pass is enough."""
        return len(self.columns) <= 1 and all(step.reach is None for step in self.steps)

    def advance(self, n_passes: int) -> None:
        """Make more passes. Columns take turns: drawn at once, a row's gaps would not agree."""
        done, m = self.traces.shape[:2]
        self.traces = np.pad(self.traces, [(0, n_passes), (0, 0), (0, 0), (0, 0)])
        if not self.columns:
            return
        # The size of a stack shapes its draws, so it must not follow the memory at hand.
        size = min(_STACK_TABLES, _STACK_ROWS // len(self.values), _STACK_CELLS // self.values.size)
        for first in range(0, m, max(size, 1)):
            part = slice(first, min(first + max(size, 1), m))
            stack = _Stack(self, self._tables(part))
            for number in range(done, done + n_passes):
                logger.info("Drawing up to table %d of %d: pass %d", part.stop, m, number + 1)
                rng = np.random.default_rng([self.seed, first, number + 1])
                for step in self.steps:
                    stack.redraw(step, rng)
                for k, (j, rows) in enumerate(self.gaps.items()):
                    drawn = stack.tables[:, :, j][:, self.backend.to_device(rows)]
                    self._drawn[j][part] = drawn = self.backend.to_host(drawn)
                    self.traces[number, part, k] = summarise(drawn, self.layout.n_levels[j] > 0)

    def tables(self) -> Iterator[Array]:
        """Yield the m completions, each (n, p) float64."""
        return (self._tables(slice(k, k + 1))[0] for k in range(self.traces.shape[1]))

    def _tables(self, part: slice) -> Array:
        to_device = self.backend.to_device
        tables = self.backend.xp.repeat(self.values[None], part.stop - part.start, axis=0)
        for j, rows in self.gaps.items():
            tables[:, :, j][:, to_device(rows)] = to_device(self._drawn[j][part])
        return tables


def _share_within_groups(values: np.ndarray, columns: list[int], panel: Panel) -> list[int]:
    """Return the columns with one value for each group, and copy it into the group's gaps."""
    constant = [j for j in columns if panel.is_constant(values[:, j])]
    for j in constant:
        source = panel.first_rows(~np.isnan(values[:, j]))[panel.groups]
        values[:, j] = np.where(source < 0, np.nan, values[source, j])
    return constant


def _observe(backend: Backend, column: np.ndarray) -> _Observed:
    rows = ~np.isnan(column)
    values, counts = np.unique(column[rows], return_counts=True)
    is_common = counts >= max(2, _COMMON_VALUE * rows.sum())
    return _Observed(rows, backend.to_device(values), backend.to_device(is_common))


class _Stack:
    """Some of the completions as the rows of one binned matrix, so one batch serves them all."""

    def __init__(self, chains: Chains, tables: Array) -> None:
        self.chains, self.backend, self.tables = chains, chains.backend, tables
        m, n_rows, n_columns = tables.shape
        self.bins = self.backend.xp.zeros((m, n_rows, n_columns + _N_EXTRA), np.uint8)
        bins = chains.binning(self.backend, tables.reshape(m * n_rows, n_columns))
        self.bins[:, :, :n_columns] = bins.reshape(tables.shape)
        self.trends = Trends(self.backend, chains.terms, chains.panel, tables)

    def redraw(self, step: Step, rng: np.random.Generator) -> None:
        backend, (m, n_rows, _) = self.backend, self.tables.shape
        donors, neighbours = self._donors(step, rng)
        # Each table learns from its own bootstrap sample, which carries the model's uncertainty.
        samples = rng.choice(np.flatnonzero(donors), (m, donors.sum()))
        counts = np.array([np.bincount(sample, minlength=n_rows) for sample in samples], np.int32)
        weights = backend.to_device(counts)
        with backend.stage("trend"):
            trends, spreads = self.trends.fit(step, donors, weights, neighbours, rng)
            allowed = self._bin_extras(step, trends, neighbours)
        with backend.stage("grow"):
            forest = self._grow(step.column, weights, int(donors.sum()), allowed, rng)
        with backend.stage("draw"):
            rows = backend.to_device(step.rows)

            def draw() -> Array:
                chances = backend.to_device(rng.random((m, 2, len(rows))))
                picked = _pick(backend, forest, self.bins[:, rows], chances)
                return self._carry_over(step.column, picked, rows, trends, spreads)

            self._write(step, self._within_limits(draw, step.column, rows, rng))

    def _within_limits(
        self, draw: Callable[[], Array], column: int, rows: Array, rng: np.random.Generator
    ) -> Array:
        """Draw again while a value breaks a bound. Then any observed value within them will do."""
        values, xp, limits = draw(), self.backend.xp, self.chains.limits
        if limits is None:
            return values
        ends = [limits(table, column) for table in self.tables]
        low, high = (xp.stack([pair[side][rows] for pair in ends]) for side in range(2))
        for _ in range(_TRIES):
            if not (outside := (values < low) | (values > high)).any():
                return values
            values = xp.where(outside, draw(), values)
        # The fifth of them that is nearest to the donors' values.
        known, chances = self.chains.observed[column].values, xp.asarray(rng.random(low.shape)) / 5
        first, stop = xp.searchsorted(known, low), xp.searchsorted(known, high, side="right")
        places = first + (xp.where(values < low, chances, 0.999 - chances) * (stop - first))
        spare = known[xp.clip(places.astype(np.int64), 0, len(known) - 1)]
        return xp.where(((values < low) | (values > high)) & (stop > first), spare, values)

    def _donors(
        self, step: Step, rng: np.random.Generator
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray] | None]:
        """Return the (n,) bool rows to learn from, and each row's neighbours, if any."""
        donors, panel = self.chains.observed[step.column].rows, self.chains.panel
        if panel is not None and step.whole_groups:
            return np.isin(np.arange(len(donors)), panel.first_rows(donors)), None
        if panel is None or step.reach is None:
            return donors, None
        # A donor looks as far as a random gap has to, or it would have the easier task.
        reach = rng.choice(step.reach, len(donors))
        reach[step.rows] = step.reach
        neighbours = panel.neighbours(reach)
        accompanied = donors & (neighbours[0][:, 0] != np.arange(len(donors)))
        return (accompanied, neighbours) if accompanied.any() else (donors, None)

    def _bin_extras(
        self, step: Step, trends: Array, neighbours: tuple[np.ndarray, np.ndarray] | None
    ) -> np.ndarray:
        """Write the bins that follow the table's, and return the columns to split on."""
        xp, (m, n_rows, n_columns) = self.backend.xp, self.tables.shape
        extras = list(range(n_columns, n_columns + trends.shape[2]))
        for k, place in enumerate(extras):
            trend = xp.ascontiguousarray(trends[:, :, k])
            edges = xp.sort(trend.ravel())[xp.arange(1, N_BINS) * (m * n_rows) // N_BINS]
            self.bins[:, :, place] = xp.searchsorted(edges, trend).astype(np.uint8)
        if neighbours is not None:
            rows = self.backend.to_device(neighbours[0])
            self.bins[:, :, -2:] = self.bins[:, :, step.column][:, rows]
            extras += [n_columns + N_TRENDS, n_columns + N_TRENDS + 1]
        return np.concatenate([self.chains.terms.related(step)[:_MOST_COLUMNS], extras])

    def _grow(
        self,
        column: int,
        weights: Array,
        n_donors: int,
        allowed: np.ndarray,
        rng: np.random.Generator,
    ) -> Forest:
        backend, xp, (m, n_rows, width) = self.backend, self.backend.xp, self.bins.shape
        n_levels = self.chains.layout.n_levels
        n_classes = int(n_levels[column])
        target = (class_codes if n_classes else fixed_point)(backend, self.chains.values[:, column])
        own_rows = xp.eye(m, dtype=np.int32)[:, :, None] * weights[:, None, :]
        batch = make_batch(
            backend,
            n_levels=np.concatenate([n_levels, [0] * N_TRENDS, [n_classes] * 2]),
            targets=xp.tile(target, m),
            n_classes=n_classes,
            seeds=rng.integers(2**32, size=m),
            n_trees=self.chains.n_trees,
            # Trees that must take a weaker column at random flatten regression slopes.
            max_features=len(allowed),
            weights=own_rows.reshape(m, m * n_rows),
            columns=allowed,
            bag=tree_share(n_donors),
            min_leaf=_MIN_LEAF,
            splitter="best",
            content="members",
        )
        return backend.grow(self.bins.reshape(m * n_rows, width), batch)

    def _carry_over(
        self, column: int, donors: Array, rows: Array, trends: Array, spreads: Array
    ) -> Array:
        """Return the (m, g) values that `donors`, rows of the stack, give to (g,) `rows`.

        A number keeps its donor's place about the trend, and takes the nearest observed value.
        Otherwise the width of a leaf would blur a close relation a little more in each pass.
        """
        xp, observed = self.backend.xp, self.chains.observed[column]
        values = self.chains.values[:, column][donors % self.tables.shape[1]]
        if self.chains.layout.n_levels[column]:
            return values
        centre = self.chains.terms.centres[self.chains.terms.of(column)][0]
        misses = (values - centre - trends.ravel()[donors]) / spreads.ravel()[donors]
        moved = centre + trends[:, :, 0][:, rows] + misses * spreads[:, rows]
        middles = (observed.values[1:] + observed.values[:-1]) / 2
        stays = observed.is_common[xp.searchsorted(observed.values, values)]
        return xp.where(stays, values, observed.values[xp.searchsorted(middles, moved)])

    def _write(self, step: Step, values: Array) -> None:
        backend, column, rows = self.backend, step.column, step.rows
        if (panel := self.chains.panel) is not None and step.whole_groups:
            rows = np.flatnonzero(~self.chains.observed[column].rows)
            owners = np.searchsorted(panel.groups[step.rows], panel.groups[rows])
            values = values[:, backend.to_device(owners)]
        places = backend.to_device(rows)
        self.tables[:, :, column][:, places] = values
        bins = backend.xp.searchsorted(self.chains.binning.edges[column], values)
        self.bins[:, :, column][:, places] = bins.astype(np.uint8)
        self.trends.write(column, places, values)


def tree_share(n_donors: int) -> float:
    """The share of the donors that one tree takes: all of a few, so that no tree is empty."""
    return 1.0 if n_donors < _FEW_ROWS else min(_BAG, _TREE_ROWS / n_donors)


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
