"""Add up a few corrections to an estimate, with weights for each column and kind of gap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages.linear import one_thread
from gpuimpute.imputation.state import FillState

_MOST_ROWS, _MOST_CELLS = 2**14, 2**18
_PRIOR_ROWS = 3.0  # pull a kind's weights towards the column's, and those towards 0
_TYPICAL = 3.0  # root mean squares: a larger row counts as one of this size


class Examples(NamedTuple):
    """Rows to learn weights from, on the host."""

    missed: np.ndarray  # (m, p): what the estimate missed; NaN for a cell that is no example
    terms: np.ndarray  # (p, m, k)
    kinds: np.ndarray  # (m, p) int


def rows_to_learn_from(state: FillState, seed: int) -> Array:
    most = min(_MOST_ROWS, max(1000, _MOST_CELLS // state.values.shape[1]))
    return state.backend.to_device(np.sort(state.some_rows(most, np.random.default_rng(seed))))


def examples(backend: Backend, missed: Array, terms: Iterable[Array], kinds: Array) -> Examples:
    stacked = np.stack([backend.to_host(term).T for term in terms], axis=2)
    return Examples(backend.to_host(missed), stacked, backend.to_host(kinds))


def corrected(
    xp: Array, start: Array, terms: Iterable[Array], kinds: Array, weights: Array
) -> Array:
    """`start` plus the weighted (n, p) `terms`. `weights` is (terms, kinds, p)."""
    columns = xp.arange(start.shape[1])
    for place, term in enumerate(terms):
        start = start + term * weights[place][kinds, columns]
    return start


def fit_weights(parts: list[Examples], n_kinds: int) -> np.ndarray:
    """Ridge regression for each column and kind: w = (X'X + D)^-1 (X'y + D w0).

    D is the diagonal of X'X for _PRIOR_ROWS rows, and w0 the weights for all kinds together.
    """
    missed = np.concatenate([part.missed for part in parts]).T
    kinds = np.where(np.isnan(missed), -1, np.concatenate([part.kinds for part in parts]).T)
    terms = np.concatenate([part.terms for part in parts], axis=1)
    rows = np.concatenate([terms, np.nan_to_num(missed)[..., None]], axis=2)
    rows *= (kinds >= 0)[..., None]
    sizes, n_rows = (rows**2).sum(axis=2), np.maximum((kinds >= 0).sum(axis=1, keepdims=True), 1)
    typical = _TYPICAL**2 * sizes.sum(axis=1, keepdims=True) / n_rows + 1e-300
    rows *= np.sqrt(typical / np.maximum(sizes, typical))[..., None]
    with one_thread():
        products = np.stack(
            [rows.swapaxes(1, 2) @ (rows * (kinds == k)[..., None]) for k in range(n_kinds)]
        )

        def solve(sums: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
            matrix = sums[..., :-1, :-1] + ridge[..., None] * np.eye(ridge.shape[-1])
            return np.linalg.solve(matrix, (sums[..., :-1, -1] + ridge * prior)[..., None])[..., 0]

        squares = np.diagonal(products.sum(axis=0), axis1=1, axis2=2) / n_rows
        # A term far larger than what is missed needs no large ridge: the rows pin its weight down.
        ridge = _PRIOR_ROWS * np.minimum(squares[:, :-1], squares[:, -1:])
        ridge += 1e-9 * n_rows * squares.max(axis=1, keepdims=True) + 1e-300
        return solve(products, solve(products.sum(axis=0), 0.0)).transpose(2, 0, 1).copy()
