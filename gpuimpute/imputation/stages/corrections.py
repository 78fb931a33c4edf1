"""Add up a few corrections to an estimate, with weights for each column and kind of gap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.state import FillState
from gpuimpute.imputation.training import Training
from gpuimpute.models.ridge import one_thread

_MOST_ROWS, _MOST_CELLS = 2**14, 2**18
_PRIOR_ROWS = (
    3.0,
    20.0,
    150.0,
    1000.0,
)  # pull a kind's weights towards the column's, and those towards 0
_FOLDS = 3
_TYPICAL = 3.0  # root mean squares: a larger row counts as one of this size


class Examples(NamedTuple):
    """Rows to learn weights from, on the host."""

    missed: np.ndarray  # (m, p): what the estimate missed; NaN for a cell that is no example
    terms: np.ndarray  # (p, m, k)
    kinds: np.ndarray  # (m, p) int
    folds: np.ndarray  # (m,): rows with the same number are held out together


def rows_to_learn_from(training: Training, state: FillState, seed: int) -> Array:
    """Some rows of `state`, which holds the training rows or their masked copies."""
    most = min(_MOST_ROWS, max(1000, _MOST_CELLS // state.values.shape[1]))
    rng, n_rows = np.random.default_rng(seed), len(state.values)
    if state is training.state:
        rows = training.some_rows(most, rng)
    else:
        rows = rng.choice(n_rows, min(most, n_rows), replace=False)
    return state.backend.to_device(np.sort(rows))


def examples(
    backend: Backend, missed: Array, terms: Iterable[Array], kinds: Array, folds: Array
) -> Examples:
    stacked = np.stack([backend.to_host(term).T for term in terms], axis=2)
    return Examples(backend.to_host(missed), stacked, *map(backend.to_host, (kinds, folds)))


def corrected(
    xp: Array, start: Array, terms: Iterable[Array], kinds: Array, weights: Array
) -> Array:
    """`start` plus the weighted (n, p) `terms`. `weights` is (terms, kinds, p)."""
    columns = xp.arange(start.shape[1])
    for place, term in enumerate(terms):
        start = start + term * weights[place][kinds, columns]
    return start


def fit_weights(parts: list[Examples], n_kinds: int) -> tuple[np.ndarray, np.ndarray]:
    """Ridge regression for each column and kind: w = (X'X + D)^-1 (X'y + D w0).

    D is the diagonal of X'X for the _PRIOR_ROWS that do best in cross-validation, and w0 the
    weights for all kinds together. Also returns the (p,) share of the error that they remove there.
    """
    missed = np.concatenate([part.missed for part in parts]).T
    kinds = np.where(np.isnan(missed), -1, np.concatenate([part.kinds for part in parts]).T)
    terms = np.concatenate([part.terms for part in parts], axis=1)
    rows = np.concatenate([terms, np.nan_to_num(missed)[..., None]], axis=2)
    rows *= (kinds >= 0)[..., None]
    sizes, n_rows = (rows**2).sum(axis=2), np.maximum((kinds >= 0).sum(axis=1, keepdims=True), 1)
    typical = _TYPICAL**2 * sizes.sum(axis=1, keepdims=True) / n_rows + 1e-300
    rows *= np.sqrt(typical / np.maximum(sizes, typical))[..., None]
    present, width = np.unique(kinds[kinds >= 0]), rows.shape[2]
    products = np.zeros((_FOLDS, len(present) + 1, len(rows), width, width))  # the last for no row
    folds = np.concatenate([part.folds for part in parts]) % _FOLDS
    with one_thread():
        for column, (own, own_kinds) in enumerate(zip(rows, kinds, strict=True)):
            slots = np.where(
                own_kinds < 0, -1, np.searchsorted(present, own_kinds) * _FOLDS + folds
            )
            for slot in np.unique(slots[slots >= 0]):
                some = own[slots == slot]
                products[slot % _FOLDS, slot // _FOLDS, column] = some.T @ some
        whole = products.sum(axis=0)
        squares = np.diagonal(whole.sum(axis=0), axis1=1, axis2=2) / n_rows
        # A term far larger than what is missed needs no large ridge: the rows pin its weight down.
        unit = np.minimum(squares[:, :-1], squares[:, -1:])
        floor = 1e-9 * n_rows * squares.max(axis=1, keepdims=True) + 1e-300

        def loss(strength: float) -> np.ndarray:
            total = np.zeros(len(rows))
            for held_out in products:
                found = _solve(whole - held_out, strength * unit + floor)
                signed = np.concatenate([found, -np.ones_like(found[..., :1])], axis=2)
                total += np.einsum("kpa,kpab,kpb->p", signed, held_out, signed)
            return total

        losses = np.array([loss(strength) for strength in _PRIOR_ROWS])
        found = _solve(whole, np.array(_PRIOR_ROWS)[losses.argmin(axis=0), None] * unit + floor)
    slots = np.full(n_kinds, len(present))
    slots[present] = np.arange(len(present))
    before = squares[:, -1] * n_rows[:, 0]
    gains = (before - losses.min(axis=0)) / np.maximum(before, 1e-300)
    return found[slots].transpose(2, 0, 1).copy(), gains


def _solve(products: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """(kinds, p, k) weights from (kinds, p, k + 1, k + 1) `products`, whose last place is y."""

    def towards(sums: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
        matrix = sums[..., :-1, :-1] + ridge[..., None] * np.eye(ridge.shape[-1])
        return np.linalg.solve(matrix, (sums[..., :-1, -1] + ridge * prior)[..., None])[..., 0]

    return towards(products, towards(products.sum(axis=0), 0.0))
