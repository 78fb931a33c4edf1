"""Generated tables, for sizes that no public table has."""

from __future__ import annotations

import numpy as np

N_FACTORS = 5


def complete(n_rows: int, n_columns: int, seed: int = 0) -> np.ndarray:
    """Return (n_rows, n_columns) noisy mixtures of five hidden factors; every other one is bent.

    The mixing depends on ``n_columns`` alone, so seeds give more rows of the same population.
    """
    mixing = np.random.default_rng(n_columns).normal(size=(N_FACTORS, n_columns))
    rng = np.random.default_rng([seed, 1])
    values = rng.normal(size=(n_rows, N_FACTORS)) @ (mixing / np.linalg.norm(mixing, axis=0))
    np.abs(values[:, ::2], out=values[:, ::2])
    for column in values.T:
        column += rng.normal(scale=0.2, size=n_rows)
    return values


def with_gaps(n_rows: int, n_columns: int, rate: float, seed: int = 0) -> np.ndarray:
    """Return ``complete`` with each cell NaN with probability ``rate``."""
    values = complete(n_rows, n_columns, seed)
    rng = np.random.default_rng([seed, 2])
    for column in values.T:
        column[rng.random(n_rows) < rate] = np.nan
    return values
