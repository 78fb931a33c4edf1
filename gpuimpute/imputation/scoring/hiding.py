"""Choose observed cells to hide, in the way that the table lacks its own.

An error that is measured on hidden cells holds for the real gaps only if the two are alike. So
columns that go missing together are hidden together, in the patterns of real rows. And a row is the
likelier to lose a cell the more it resembles the rows that lack that column.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.imputation.patterns import draw_patterns
from gpuimpute.imputation.scoring.resemblance import chances
from gpuimpute.imputation.training import Training
from gpuimpute.models.correlation import correlation_strengths

# A column loses this share of its observed cells, up to a number. Hiding more would measure the
# error more closely, but the trial's models would lack those cells, and overstate it.
_MOST_HIDDEN, _CELLS_A_COLUMN = 0.1, 1000
_ROWS_A_BLOCK = 0.15  # This share of the rows gets a pattern of gaps in each block of columns.
# A linked column also loses this share singly, which sets the blend for rows that lack it alone.
_SINGLE_IN_A_BLOCK = 0.04
# A forest looks for rows that resemble a column's gaps. It needs a few gaps, and costs time.
_FEWEST_GAPS, _MOST_SEARCHED = 10, 64
# A row's odds are held within these multiples of the usual odds. Otherwise the trial would lose all
# the rows that resemble the gaps, and could not learn about them.
_LEAST_ODDS, _MOST_ODDS = 0.05, 8.0
# No real gap is in a row that lacks a complete column. So those columns lose their cells last, and
# mostly in other rows. A higher penalty, in log odds, would crowd them all into the same few rows.
_SPARING_PENALTY = 3.0
# When a row's chance of a gap is this share of the way from the usual rate to 1, next to no
# observed rows are like it.
_CERTAIN = 0.95
_CORRELATED_COLUMNS = 512  # In a wider table, the matrix of correlations would cost too much.


class Odds(NamedTuple):
    log_odds: dict[int, np.ndarray]  # (n,) for some columns: of a gap in each row, over the usual
    unlike: np.ndarray  # as in `Hiding`


@dataclass
class Hiding:
    """All on the host."""

    hidden: np.ndarray  # (n, p) bool
    weights: np.ndarray  # (n, p) float64: a hidden cell's weight in its column's error
    unlike: np.ndarray  # (p,): the share of the column's gaps in rows unlike all that have it

    def following(self, leaders: np.ndarray | None, sample: np.ndarray) -> Hiding:
        """Hide a column's observed cells where its leader is hidden, as `Layout.leaders` asks."""
        if leaders is None:
            return self
        hidden = self.hidden[:, leaders] & ~np.isnan(sample)
        return Hiding(hidden, self.weights[:, leaders], self.unlike[leaders])


def log_odds_of_gaps(training: Training, sample: np.ndarray, rng: np.random.Generator) -> Odds:
    """Estimate from the other columns how likely each row of the host `sample` is to lack each.

    Only the columns with the most gaps get odds. The result also has each column's share of gaps
    whose rows are unlike any row that has the value.
    """
    gaps, links = np.isnan(sample), training.links
    counts, unlike = gaps.sum(axis=0), np.zeros(sample.shape[1])
    columns = np.flatnonzero((counts >= _FEWEST_GAPS) & (counts < len(sample)))
    columns = columns[np.argsort(-counts[columns], kind="stable")[:_MOST_SEARCHED]]
    if not len(columns):
        return Odds({}, unlike)

    # A linked column, or the flag of an `only_if` rule, would only tell that it is missing too.
    usable = ~(links.linked & (links.blocks == links.blocks[columns, None]))
    usable[np.arange(len(columns)), columns] = False
    for column, (flag, _) in training.conditions.items():
        usable[columns == column, flag] = False
    is_gap = gaps[:, columns].T
    gap_chances = chances(training.backend, sample, training.layout.n_levels, is_gap, usable, rng)

    rates = is_gap.mean(axis=1, keepdims=True)
    # A gap is certain if its chance lies nearly all the way from the column's rate to 1.
    is_certain = gap_chances > _CERTAIN + (1 - _CERTAIN) * rates
    unlike[columns] = (is_certain & is_gap).sum(axis=1) / counts[columns]
    # The gaps that an `only_if` rule leaves empty are the most unlike of all, and do not count.
    for column, (_, staying) in training.conditions.items():
        unlike[column] = max(unlike[column] - staying, 0) / (1 - staying) if staying < 1 else 0

    odds_ratios = gap_chances / np.maximum(1 - gap_chances, 1e-9) * (1 - rates) / rates
    log_odds = np.log(odds_ratios.clip(_LEAST_ODDS, _MOST_ODDS))
    return Odds(dict(zip(columns.tolist(), log_odds, strict=True)), unlike)


def choose_hidden(
    training: Training, sample: np.ndarray, rng: np.random.Generator, odds: Odds | None = None
) -> Hiding:
    """Hide cells of the (n, p) host `sample`: linked columns in real patterns, others singly."""
    log_odds, unlike = odds or log_odds_of_gaps(training, sample, rng)
    hider = _Hider(sample, log_odds, rng)
    for block in range(training.links.n_blocks):
        hider.hide_patterns(np.flatnonzero(training.links.blocks == block).tolist())
    is_complete = hider.n_observed == len(sample)
    for column in np.flatnonzero(~is_complete).tolist():
        hider.hide_singly(column)
    hider.penalties += _SPARING_PENALTY * hider.hidden.any(axis=0)
    for column in np.flatnonzero(is_complete).tolist():
        hider.hide_singly(column)
    return Hiding(hider.hidden.T, hider.weights.T, unlike)


class _Hider:
    """Hides cells, one column or block after another. Its arrays are (p, n)."""

    def __init__(
        self, sample: np.ndarray, log_odds: dict[int, np.ndarray], rng: np.random.Generator
    ) -> None:
        self.gaps, self.log_odds, self.rng = np.isnan(sample).T, log_odds, rng
        self.n_observed = len(sample) - self.gaps.sum(axis=1)
        self.quotas = np.minimum(_MOST_HIDDEN * self.n_observed, _CELLS_A_COLUMN).astype(int)
        self.hidden, self.weights = np.zeros(self.gaps.shape, bool), np.zeros(self.gaps.shape)
        # A row that has lost a cell is made less likely to lose another, in log odds. Two cells
        # hidden in one row by mere chance would overstate the error, above all if they correlate.
        self.penalties = np.zeros(self.gaps.shape)
        self.pair_penalties = None
        if sample.shape[1] <= _CORRELATED_COLUMNS:
            self.pair_penalties = 2 + 10 * _rank_correlations(sample[:1000]) ** 2

    def hide_patterns(self, columns: list[int]) -> None:
        """Copy the gaps that incomplete rows have in these linked columns onto other rows."""
        n_rows = self.gaps.shape[1]
        count = min(int(_ROWS_A_BLOCK * n_rows), 3 * _CELLS_A_COLUMN)
        if not (count and self.gaps[columns].any()):
            return
        patterns = draw_patterns(self.gaps[columns].T, count, self.rng)

        # A pattern was drawn for one of its columns, and goes to a row that resembles its gaps.
        receivers, is_free = np.full(count, -1), np.ones(n_rows, bool)
        for place in self.rng.permutation(np.unique(patterns.columns)):
            column, drawn = columns[place], np.flatnonzero(patterns.columns == place)
            n_wanted = min(len(drawn), 2 * self.quotas[column])
            rows = self._choose_rows(column, is_free & ~self.gaps[column], n_wanted)
            receivers[drawn[: len(rows)]], is_free[rows] = rows, False

        for column in columns:
            gaps = self.gaps[column]
            is_hidden = (receivers >= 0) & gaps[patterns.rows] & ~gaps[receivers]
            if is_hidden.any():
                weights = patterns.weights[is_hidden]
                self._hide(column, receivers[is_hidden], weights / weights.mean())

    def hide_singly(self, column: int) -> None:
        count, weight = self.quotas[column], 1.0
        if self.hidden[column].sum() >= min(count, _FEWEST_GAPS) > 0:
            # The patterns already measure this column's error, so these cells do not count in it.
            count, weight = min(count, int(_SINGLE_IN_A_BLOCK * self.n_observed[column])), 0.0
        is_free = ~self.gaps[column] & ~self.hidden[column]
        self._hide(column, self._choose_rows(column, is_free, count), weight)

    def _choose_rows(self, column: int, is_free: np.ndarray, count: int) -> np.ndarray:
        """Sample rows by their odds, without replacement: take the largest Gumbel keys."""
        keys = self.rng.gumbel(size=len(is_free)) + self.log_odds.get(column, 0.0)
        keys -= self.penalties[column]
        rows = np.flatnonzero(is_free)
        if count < len(rows):  # Random keys are never equal, so no tie needs a rule.
            rows = rows[np.argpartition(-keys[rows], count)[:count]]
        return rows[np.argsort(-keys[rows])]

    def _hide(self, column: int, rows: np.ndarray, weights: float | np.ndarray) -> None:
        self.hidden[column, rows], self.weights[column, rows] = True, weights
        if self.pair_penalties is not None:
            new_penalties = self.pair_penalties[column, :, None]
            self.penalties[:, rows] = np.maximum(self.penalties[:, rows], new_penalties)


def _rank_correlations(sample: np.ndarray) -> np.ndarray:
    """The (p, p) absolute values of Spearman's correlation, with a gap at the middle rank."""
    ranks = np.where(np.isnan(sample), np.nan, sample.argsort(axis=0).argsort(axis=0))
    strengths = correlation_strengths(ranks, ranks)
    own = np.sqrt(np.maximum(strengths.diagonal(), 1e-300))
    return np.asarray(strengths / own / own[:, None])
