"""Choose observed cells to hide, in the way that the table lacks its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.imputation.patterns import draw_patterns
from gpuimpute.imputation.scoring.resemblance import chances
from gpuimpute.imputation.training import Training

# A hidden cell is lost to the trial's models, so hiding many overstates the error.
_MOST_HIDDEN, _CELLS_A_COLUMN = 0.1, 1000
_ROWS_A_BLOCK = 0.15
_SINGLE_IN_A_BLOCK = 0.04  # they set the blend for rows that lack one linked column alone
_FEWEST_GAPS, _MOST_SEARCHED = 10, 64  # for a search for rows like a column's gaps
_MOST_ODDS = 8.0  # times the usual, or the trial would lose all the rows that resemble the gaps
_CERTAIN = 0.95  # a chance of a gap at which a row has next to no observed rows like it
_RELATED_COLUMNS = 512
Odds = tuple[dict[int, np.ndarray], np.ndarray]


@dataclass
class Hiding:
    """All on the host."""

    hidden: np.ndarray  # (n, p) bool
    weights: np.ndarray  # (n, p) float64: a hidden cell's say in its column's error
    unlike: np.ndarray  # (p,): the share of the column's gaps in rows unlike all that have it

    def following(self, leaders: np.ndarray | None, sample: np.ndarray) -> Hiding:
        """Hide a column's observed cells where its leader is hidden, as `Layout.leaders` asks."""
        if leaders is None:
            return self
        hidden = self.hidden[:, leaders] & ~np.isnan(sample)
        return Hiding(hidden, self.weights[:, leaders], self.unlike[leaders])


def log_odds_of_gaps(training: Training, sample: np.ndarray, rng: np.random.Generator) -> Odds:
    """Each row's log odds of lacking a column, over the usual, and `Hiding.unlike`."""
    gaps, p, links = np.isnan(sample), sample.shape[1], training.links
    counts, unlike = gaps.sum(axis=0), np.zeros(p)
    columns = np.flatnonzero((counts >= _FEWEST_GAPS) & (counts < len(sample)))
    columns = columns[np.argsort(-counts[columns], kind="stable")[:_MOST_SEARCHED]]
    if not len(columns):
        return {}, unlike
    # A linked column would only tell that it is missing too.
    usable = ~(links.linked & (links.blocks == links.blocks[columns, None]))
    usable[np.arange(len(columns)), columns] = False
    for j, (flag, _) in training.conditions.items():  # and so would its flag
        usable[columns == j, flag] = False
    events = gaps[:, columns].T
    found = chances(training.backend, sample, training.layout.n_levels, events, usable, rng)
    rates = events.mean(axis=1, keepdims=True)
    certain = found > _CERTAIN + (1 - _CERTAIN) * rates
    unlike[columns] = (certain & events).sum(axis=1) / counts[columns]
    for j, (_, left) in training.conditions.items():  # gaps that stay are the most unlike of all
        unlike[j] = max(unlike[j] - left, 0) / (1 - left) if left < 1 else 0
    odds = found / np.maximum(1 - found, 1e-9) * (1 - rates) / rates
    return dict(zip(columns.tolist(), np.log(odds.clip(0.05, _MOST_ODDS)), strict=True)), unlike


def _clashes(sample: np.ndarray) -> np.ndarray | None:
    """(p, p) penalties, in log odds, for hiding two columns in one row by mere chance."""
    if sample.shape[1] > _RELATED_COLUMNS:
        return None
    ranks = np.where(np.isnan(sample), np.nan, sample.argsort(axis=0).argsort(axis=0))
    points = np.nan_to_num(ranks - ((~np.isnan(sample)).sum(axis=0) - 1) / 2)
    points /= np.maximum(np.sqrt((points**2).sum(axis=0)), 1e-300)
    return (2 + 10 * (points.T @ points) ** 2).round(3)  # type: ignore[no-any-return]


def choose_hidden(
    training: Training, sample: np.ndarray, rng: np.random.Generator, odds: Odds | None = None
) -> Hiding:
    """Hide cells of the (n, p) host `sample`: linked columns in real patterns, others singly.

    A row is the likelier to be chosen the more it resembles the rows that lack the column.
    """
    gaps, (n_rows, p), links = np.isnan(sample), sample.shape, training.links
    log_odds, unlike = odds or log_odds_of_gaps(training, sample, rng)
    clashes = _clashes(sample[:1000])
    hidden, weights = np.zeros((p, n_rows), bool), np.zeros((p, n_rows))
    penalties = np.zeros((p, n_rows))

    def hide(column: int, rows: np.ndarray, weight: float | np.ndarray) -> None:
        hidden[column, rows], weights[column, rows] = True, weight
        if clashes is not None:
            penalties[:, rows] = np.maximum(penalties[:, rows], clashes[column, :, None])

    def choose(column: int, free: np.ndarray, count: int) -> np.ndarray:
        """The largest Gumbel keys are a weighted sample without replacement."""
        keys = rng.gumbel(size=n_rows) + log_odds.get(column, 0.0) - penalties[column]
        rows = np.flatnonzero(free)
        if count < len(rows):  # Random keys are never equal, so no tie needs a rule.
            rows = rows[np.argpartition(-keys[rows], count)[:count]]
        return rows[np.argsort(-keys[rows])]

    n_observed = n_rows - gaps.sum(axis=0)
    most = np.minimum(_MOST_HIDDEN * n_observed, _CELLS_A_COLUMN).astype(int).tolist()
    for block in range(links.n_blocks):
        columns = np.flatnonzero(links.blocks == block).tolist()
        count = min(int(_ROWS_A_BLOCK * n_rows), 3 * _CELLS_A_COLUMN)
        if not (count and gaps[:, columns].any()):
            continue
        models, seeds, say = draw_patterns(gaps[:, columns], count, rng)
        rows, free = np.full(count, -1), np.ones(n_rows, bool)
        for seed in rng.permutation(np.unique(seeds)):
            column, events = columns[seed], np.flatnonzero(seeds == seed)
            chosen = choose(column, free & ~gaps[:, column], min(len(events), 2 * most[column]))
            rows[events[: len(chosen)]], free[chosen] = chosen, False
        for column in columns:
            taken = (rows >= 0) & gaps[models, column] & ~gaps[rows, column]
            hide(column, rows[taken], say[taken] / say[taken].mean() if taken.any() else 0.0)

    for column in range(p):
        count, weight = most[column], 1.0
        if hidden[column].sum() >= min(count, _FEWEST_GAPS) > 0:
            count, weight = min(count, int(_SINGLE_IN_A_BLOCK * n_observed[column])), 0.0
        hide(column, choose(column, ~gaps[:, column] & ~hidden[column], count), weight)
    return Hiding(hidden.T, weights.T, unlike)
