"""Have the draws forgotten their start? Traces by pass, and Gelman and Rubin's R-hat."""

from __future__ import annotations

import numpy as np
from scipy.special import fdtri

LEAST_PASSES = 5  # one to leave the start, and two halves of two
_SETTLED = 1.1  # the customary bound, for long chains
_FALSE_ALARM = 0.01  # for a whole table


def summarise(drawn: np.ndarray, is_category: bool) -> np.ndarray:
    """Return (m, 2): the mean and the spread of each table's (m, g) draws in one column.

    A category has the share of its commonest level, and the chance that two draws differ.
    """
    if not is_category:
        return np.column_stack([drawn.mean(axis=1), drawn.std(axis=1)])
    shares = [np.bincount(codes) / len(codes) for codes in drawn.astype(np.intp)]
    return np.array([[each[0], 1 - each @ each] for each in shares])


def rhat(traces: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each column's split R-hat, and the most that chains which have settled would show.

    `traces` is (passes, m, columns, 2), and a column gets the worse of its two. The first fifth of
    the passes is dropped and the rest cut in two halves of h, so that a common drift shows too.
    R-hat = sqrt((h - 1 + F) / h), where F is the variance ratio between and within the halves.
    """
    n_passes, m, n_columns, _ = traces.shape
    if n_passes < LEAST_PASSES:
        return np.full(n_columns, np.nan), np.nan
    h = 2 * n_passes // 5
    halves = np.concatenate([traces[-2 * h : -h], traces[-h:]], axis=1)
    halves = halves - halves[0, 0]  # keeps the variance of a constant at exactly 0
    within, between = (
        halves.var(axis=0, ddof=1).mean(axis=0),
        halves.mean(axis=0).var(axis=0, ddof=1),
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(between > 0, h * between / within, 1).max(axis=1)
    by_chance = fdtri(2 * m - 1, 2 * m * (h - 1), 1 - _FALSE_ALARM / (2 * n_columns))
    # Chains that remember a little of the pass before have a ratio above 1 when settled.
    limit = np.sqrt((h - 1 + by_chance) / h) * _SETTLED
    return np.sqrt((h - 1 + ratios) / h), float(limit)
