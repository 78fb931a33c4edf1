"""Choose cells to hide in a table of series: its own gaps, moved to other groups and times.

That keeps runs as runs, whole rows as whole rows, and outages that all groups share as such.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.imputation.scoring.hiding import Hiding, Odds, choose_hidden, log_odds_of_gaps
from gpuimpute.imputation.training import Training
from gpuimpute.models.order import Order
from gpuimpute.table.keys import RowKeys

_MOST_HIDDEN, _CELLS_A_COLUMN = 0.1, 3000  # the cells of one run tell little more than one does
_ROUNDS = 8
_FEWEST = 10  # cells; a column with less is tried in single cells


class _Series:
    """The (n, p) bool `gaps` in the order of group and time, on the host."""

    def __init__(self, gaps: np.ndarray, order: Order) -> None:
        self.gaps, self.order = gaps[order.rows] & order.placed[order.rows, None], order
        bounds = order.starts[order.firsts]
        self.sizes, self.group = np.diff(bounds), order.group[order.moment[order.rows]]
        self.firsts, self.places = bounds[:-1], np.arange(len(gaps))
        seen = np.concatenate([np.zeros_like(gaps[:1], int), np.cumsum(~self.gaps, axis=0)])
        none_before = seen[:-1] == seen[bounds[self.group]]
        none_after = seen[1:] == seen[bounds[self.group + 1]]
        # A gap at the end of a series is harder than one within it, so it must stay at an end.
        if not order.timed:
            self.ends = none_before & none_after & self.gaps
        else:
            self.ends = (none_before | (none_after & order.look_ahead)) & self.gaps

    def moved(self, rng: np.random.Generator) -> np.ndarray:
        """Each group takes the gaps of one of like size, all shifted by the same time."""
        n_groups = len(self.sizes)
        alike = np.argsort(np.log(self.sizes) + rng.normal(0, 0.2, n_groups), kind="stable")
        donors = np.empty(n_groups, np.int64)
        donors[alike] = np.roll(alike, 1)
        first, size = self.firsts[donors[self.group]], self.sizes[donors[self.group]]
        rank, own_size = self.places - self.firsts[self.group], self.sizes[self.group]
        shift = int(rng.uniform(0.05, 0.95) * np.median(own_size)) + 1
        within = (self.gaps & ~self.ends)[first + (rank + shift) % size]
        scaled = rank * size // own_size
        ends, mirrored = (self.ends[first + at] & ~self.gaps for at in (scaled, size - 1 - scaled))
        # Where all groups stop at once, only their starts can stand in for their ends.
        ends = np.where(2 * ends.sum(axis=0) >= mirrored.sum(axis=0), ends, mirrored)
        return (within | ends) & ~self.gaps  # type: ignore[no-any-return]

    def runs(self, cells: np.ndarray) -> np.ndarray:
        """The first place of each cell's run."""
        follows = np.roll(cells | self.gaps, 1, axis=0)
        follows[self.firsts] = False
        return np.maximum.accumulate(np.where(follows, 0, self.places[:, None]), axis=0)


def _rounds(series: _Series, most: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Add whole runs until each column has about its `most` cells."""
    hidden = np.zeros_like(series.gaps)
    for _ in range(_ROUNDS):
        cells = series.moved(rng) & ~hidden
        shares = (most - hidden.sum(axis=0)) / np.maximum(cells.sum(axis=0), 1)
        # One draw for each place, so that columns that are missing together stay so.
        hidden = hidden | (cells & (rng.random(len(cells))[series.runs(cells)] < shares))
        yield hidden


def choose_runs(
    training: Training, sample: np.ndarray, keys: RowKeys, rng: np.random.Generator
) -> Hiding:
    """Hide cells of the (n, p) host `sample`, whose rows have these `keys`."""
    gaps, order = np.isnan(sample), Order(CpuBackend(1), keys)
    n_observed = (~gaps).sum(axis=0)
    most = np.minimum(_MOST_HIDDEN * n_observed, _CELLS_A_COLUMN)
    for hidden in _rounds(_Series(gaps, order), most, rng):
        if ((hidden.sum(axis=0) > 0.7 * most) | ~gaps.any(axis=0)).all():
            break
    hidden = hidden[order.places] & ~gaps
    counts = hidden.sum(axis=0)
    # Some of a column must remain to learn from.
    moved = (counts >= np.minimum(_FEWEST, most)) & (counts > 0) & (2 * counts <= n_observed)
    log_odds, unlike = log_odds_of_gaps(training, sample, rng)
    weights = np.ones(gaps.shape)
    for column, odds in log_odds.items():
        weights[:, column] = np.exp(odds)
    single = choose_hidden(training, sample, rng, Odds(log_odds, unlike))
    # A hidden cell is lost to its neighbours too, so a column with no gaps gives up few.
    few = rng.random(len(gaps))[:, None] < np.where(gaps.any(axis=0), 1, 100 / np.maximum(most, 1))
    hidden = np.where(moved, hidden, single.hidden & few)
    return Hiding(hidden, np.where(moved, weights, single.weights), unlike)
