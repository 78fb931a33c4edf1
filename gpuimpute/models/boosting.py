"""Boost several outputs at once, round after round, on one binned matrix.

The backend grows a round of trees from 16 columns, each coarsened to 32 codes. This module chooses
those anew for every round, so that the rounds together see all the columns and all 256 bins:

- The columns that have gained most so far are kept, and the others take turns.
- A number's codes begin at a random bin, and its gaps lie at a random end.
- A category's levels are put in a random order.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import (
    BOOST_COLUMNS,
    BOOST_UNIT,
    CODE_SHIFT,
    N_BINS,
    N_CODES,
    Array,
    BoostingPlan,
    Forest,
)
from gpuimpute.seeds import derive_seeds

_CODE_BINS = 2**CODE_SHIFT
BOOST_EDGES = N_BINS - _CODE_BINS - 2  # the most for a number, so that its bins can be shifted
# Keeping more columns makes better use of the known ones, and takes longer to find the others.
_KEPT_COLUMNS = 8
_MEMORY = 0.7  # the share of a column's importance that lasts from one round to the next


class BoostingSettings(NamedTuple):
    """The fields of `BoostingPlan` that all outputs share, and the size of a bag."""

    n_trees: int  # in a round
    max_leaves: int
    min_leaf: int
    rate: float
    penalty: float
    # A tree learns from all the examples, or from a half, a quarter and so on to stay under this.
    bag_rows: int


class BinnedTable(NamedTuple):
    """An (n, p) uint8 matrix, and on the host what its columns hold."""

    bins: Array
    last_bins: np.ndarray  # (p,): each column's highest bin. For a number it must be under 248.
    has_gaps: np.ndarray  # (p,) bool: the highest bin holds gaps, and empty bins lie below it
    unordered: np.ndarray  # (p,) bool


class Examples(NamedTuple):
    """What F outputs learn from, output after output. A target less a score is within [-1, 1]."""

    rows: Array  # (m,) int32
    targets: Array  # (m,) float64
    scores: Array  # (m,) float64: the predictions to begin from
    offsets: np.ndarray  # host (F + 1,) int64: where each output's examples begin
    lows: np.ndarray  # host (F,) float64: the range within which predictions will be held
    highs: np.ndarray


class Booster:
    """Grows rounds of trees. An output's trees do not depend on which others are grown with it.

    `candidates` is host (F, q): the columns that each output may split on, the most promising
    first, padded with -1. `seeds` is host (F,) uint32.
    """

    def __init__(
        self,
        backend: Backend,
        table: BinnedTable,
        examples: Examples,
        candidates: np.ndarray,
        seeds: np.ndarray,
        settings: BoostingSettings,
    ) -> None:
        self.backend, self.table, self.settings, self.seeds = backend, table, settings, seeds
        self.rows, self.offsets = examples.rows, examples.offsets
        self.targets, self.scores, self.lows, self.highs = (
            (numbers * BOOST_UNIT).astype(np.int32)
            for numbers in (examples.targets, examples.scores, examples.lows, examples.highs)
        )
        excess = np.maximum(np.diff(examples.offsets) / settings.bag_rows, 1)
        self.halvings = np.ceil(np.log2(excess)).astype(np.int32)
        padding = max(BOOST_COLUMNS - candidates.shape[1], 0)
        self.candidates = np.pad(candidates, ((0, 0), (0, padding)), constant_values=-1)
        # Each candidate's share of the recent gains, and the last round in which it was offered.
        self.importances = np.zeros(self.candidates.shape)
        self.last_offered = np.full(self.candidates.shape, -1)

    def grow(self, outputs: np.ndarray, number: int) -> Forest:
        """Grow round `number` for some outputs. Each is to add the sum of its trees' leaves."""
        places = self._choose_columns(outputs)
        columns = self.candidates[outputs[:, None], places].astype(np.int32)
        seeds = derive_seeds(self.seeds[outputs], number)
        factors, shifts = self._shuffle_bins(columns, derive_seeds(~seeds[:, None], columns))
        settings = self.settings
        plan = BoostingPlan(
            self.rows,
            self.targets,
            self.scores,
            starts=self.offsets[outputs],
            ends=self.offsets[outputs + 1],
            lows=self.lows[outputs],
            highs=self.highs[outputs],
            columns=columns,
            factors=factors,
            shifts=shifts,
            seeds=seeds,
            halvings=self.halvings[outputs],
            n_trees=settings.n_trees,
            max_leaves=settings.max_leaves,
            min_leaf=settings.min_leaf,
            rate=settings.rate,
            penalty=settings.penalty,
        )
        with self.backend.stage("boost"):
            forest, gains = self.backend.boost(self.table.bins, plan)
        if self.candidates.shape[1] > BOOST_COLUMNS:
            shares = self.backend.to_host(gains)
            shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
            self.importances[outputs] *= _MEMORY
            self.importances[outputs[:, None], places] += shares
            self.last_offered[outputs[:, None], places] = number
        return forest

    def _choose_columns(self, outputs: np.ndarray) -> np.ndarray:
        """Return each output's places among its candidates for this round, in ascending order."""
        importances = self.importances[outputs]
        ranks = np.argsort(np.argsort(-importances, axis=1, kind="stable"), axis=1)
        kept = (ranks < _KEPT_COLUMNS) & (importances > 0)
        turns = np.where(kept, -np.inf, self.last_offered[outputs])
        turns[self.candidates[outputs] < 0] = np.inf
        return np.sort(np.argsort(turns, axis=1, kind="stable")[:, :BOOST_COLUMNS], axis=1)

    def _shuffle_bins(self, columns: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the factor and the shift that spread each column's bins over the codes."""
        last_bins, draws = self.table.last_bins[columns].astype(np.int64), draws.astype(np.int64)
        factors = np.clip((N_BINS - _CODE_BINS) // (last_bins + 1), 1, _CODE_BINS)
        # A shift that carries the gaps' bin past 255 brings it round to the low end.
        gaps_first = self.table.has_gaps[columns] & (draws >> 16 & 1 == 1)
        shifts = draws % _CODE_BINS - gaps_first * last_bins * factors

        # An odd factor permutes the bins. Levels that are few enough keep a code each.
        odd_factors = (draws >> 8 | 1) * np.where(last_bins < N_CODES, _CODE_BINS, 1)
        unordered = self.table.unordered[columns]
        factors = np.where(unordered, odd_factors, factors) * (columns >= 0)
        shifts = np.where(unordered, draws, shifts)
        return (factors % N_BINS).astype(np.uint8), (shifts % N_BINS).astype(np.uint8)
