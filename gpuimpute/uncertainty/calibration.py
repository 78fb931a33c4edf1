"""The observed cells on which per-cell intervals are calibrated."""

import math

import numpy as np

# Hidden cells are gaps to the rest of their row, so hiding many would widen the intervals.
_HIDDEN_SHARE, _MOST_HIDDEN = 0.1, 1000
_FEW_HIDDEN, _FEW_HIDDEN_SHARE = 40, 0.25  # a small column hides more, to have this many
_HIDDEN_RUNS_SHARE, _MOST_HIDDEN_IN_RUNS = 0.15, 3000  # the cells of one run err together
# Two columns are linked when a gap in one makes a gap in the other this much more likely.
_LINK_DEVIATIONS, _LEAST_LINK = 4, 0.1


def hide_cells(gaps: np.ndarray, columns: list[int], rng: np.random.Generator) -> np.ndarray:
    """Choose observed cells of `columns`, and with them those that tend to be missing together.

    A cell hidden alone is easier to fill than one whose related columns are missing too.
    """
    hidden = np.zeros_like(gaps)
    for j in columns:
        real, rows, linked = gaps[gaps[:, j]], np.flatnonzero(~gaps[:, j]), _linked(gaps, j)
        wanted = np.clip(_HIDDEN_SHARE * len(rows), _FEW_HIDDEN, _MOST_HIDDEN)
        # Linked columns hide each other's cells too, so they divide the number among them.
        n_sharing = real[:, columns][:, linked[columns]].sum(axis=1).mean()
        count = math.ceil(min(wanted, int(_FEW_HIDDEN_SHARE * len(rows))) / n_sharing)
        hidden[rng.choice(rows, count, replace=False)] |= rng.choice(real, count) & linked
    hidden &= ~gaps
    return hidden & (2 * hidden.sum(axis=0) <= len(gaps) - gaps.sum(axis=0))  # donors must remain


def hide_runs(
    gaps: np.ndarray, columns: list[int], order: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Copy some of each column's runs of gaps to other places in time, with what else they lack.

    `order` lists the rows by group and time. A cell beside known ones is easier than one in a run.
    """
    gaps, hidden, n = gaps[order], np.zeros_like(gaps), len(gaps)
    for j in columns:
        starts, stops = np.flatnonzero(np.diff(gaps[:, j], prepend=0, append=0)).reshape(-1, 2).T
        n_known, linked = n - gaps[:, j].sum(), _linked(gaps, j)
        wanted = min(_HIDDEN_RUNS_SHARE * n_known, _MOST_HIDDEN_IN_RUNS)
        for run in rng.choice(len(starts), _MOST_HIDDEN_IN_RUNS):
            if np.count_nonzero(hidden[:, j]) >= wanted:
                break
            length = min(stops[run] - starts[run], math.ceil(wanted))
            at = rng.integers(n - length + 1)
            hidden[at : at + length] |= gaps[starts[run] : starts[run] + length] & linked
    hidden &= ~gaps
    hidden &= 2 * hidden.sum(axis=0) <= n - gaps.sum(axis=0)
    return hidden[np.argsort(order)]


def _linked(gaps: np.ndarray, j: int) -> np.ndarray:
    """(p,) bool: column `j`, and those that tend to be missing with it."""
    real, rates = gaps[gaps[:, j]], gaps.mean(axis=0)
    noise = np.sqrt(rates * (1 - rates) / len(real))
    linked = real.mean(axis=0) - rates > np.maximum(_LINK_DEVIATIONS * noise, _LEAST_LINK)
    return linked | (np.arange(len(rates)) == j)
