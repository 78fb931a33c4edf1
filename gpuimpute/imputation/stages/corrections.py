"""Add weighted corrections to an estimate, with weights for each column and kind of gap.

The weights come from a hierarchical ridge regression. A column's weights for all kinds together are
pulled towards zero, and those for each kind are pulled towards them. Cross-validation chooses how
strongly.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.imputation.state import FillState
from gpuimpute.imputation.training import Training
from gpuimpute.models.ridge import one_thread, solve_ridge

_MOST_ROWS, _MOST_CELLS = 2**14, 2**18  # go to the host; more would hardly change so few weights
_PRIOR_ROWS = np.array([3.0, 20.0, 150.0, 1000.0])  # the strengths of the pull that are tried
_FOLDS = 3
_TYPICAL = 3.0  # root mean squares; a larger row counts as one of this size, so it cannot dominate


class LearningRows(NamedTuple):
    """The fitted rows or their masked copies, with the cells that a correction is learned from."""

    state: FillState
    origins: Array  # (m,): the fitted row that each row is, or copies
    is_example: Array  # (m, p) bool
    sample: Array  # the rows that go to the host

    def residuals(self, numbers: Array) -> Array:
        """What the start misses of the fitted rows' `numbers`, in the examples of the sample."""
        rows = self.sample
        residuals = numbers[self.origins[rows]] - self.state.start[rows]
        return self.state.backend.xp.where(self.is_example[rows], residuals, np.nan)


def training_sets(training: Training, is_example: Array, seed: int) -> list[LearningRows]:
    """Return the fitted rows, in which `is_example` marks the examples, and any masked copies."""
    state, to_device = training.state, training.backend.to_device
    most = min(_MOST_ROWS, max(1000, _MOST_CELLS // training.layout.n_columns))
    sample = np.sort(training.some_rows(most, np.random.default_rng(seed)))
    all_rows = training.backend.xp.arange(len(state.values))
    sets = [LearningRows(state, all_rows, is_example, to_device(sample))]
    if (copies := training.copies) is not None:
        n_rows = len(copies.origins)
        sample = np.sort(np.random.default_rng(seed).choice(n_rows, min(most, n_rows), False))
        sets.append(LearningRows(copies.state, copies.origins, copies.hidden, to_device(sample)))
    return sets


class WeightExamples(NamedTuple):
    """Rows to learn weights from, on the host."""

    residuals: np.ndarray  # (m, p): what the estimate missed; NaN for a cell that is no example
    terms: np.ndarray  # (p, m, k)
    kinds: np.ndarray  # (m, p) int
    folds: np.ndarray  # (m,): rows with the same number are held out together


def examples(
    backend: Backend, residuals: Array, terms: Iterable[Array], kinds: Array, folds: Array
) -> WeightExamples:
    """Bring examples from the device to the host."""
    stacked = np.stack([backend.to_host(term).T for term in terms], axis=2)
    return WeightExamples(
        backend.to_host(residuals), stacked, *map(backend.to_host, (kinds, folds))
    )


def corrected(
    xp: ArrayModule, start: Array, terms: Iterable[Array], kinds: Array, weights: Array
) -> Array:
    """Return `start` plus the weighted (n, p) `terms`. `weights` is (terms, kinds, p)."""
    n_columns = start.shape[1]
    cells = kinds * np.int64(n_columns) + xp.arange(n_columns)
    for place, term in enumerate(terms):
        start = start + term * weights[place].take(cells)
    return start


def fit_weights(parts: list[WeightExamples], n_kinds: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (terms, kinds, p) weights, and the (p,) share of the held-out error they remove."""
    residuals = np.concatenate([part.residuals for part in parts]).T
    kinds = np.where(np.isnan(residuals), -1, np.concatenate([part.kinds for part in parts]).T)
    terms = np.concatenate([part.terms for part in parts], axis=1)
    folds = np.concatenate([part.folds for part in parts]) % _FOLDS
    n_examples = np.maximum((kinds >= 0).sum(axis=1, keepdims=True), 1)

    rows = np.concatenate([terms, np.nan_to_num(residuals)[..., None]], axis=2)
    rows *= (kinds >= 0)[..., None]
    sizes = (rows**2).sum(axis=2)
    typical = _TYPICAL**2 * sizes.sum(axis=1, keepdims=True) / n_examples + 1e-300
    rows *= np.sqrt(typical / np.maximum(sizes, typical))[..., None]

    present = np.unique(kinds[kinds >= 0])
    by_fold = _products(rows, kinds, folds, present)
    whole = by_fold.sum(axis=0)
    squares = np.diagonal(whole.sum(axis=0), axis1=1, axis2=2) / n_examples
    # A term far larger than the residuals needs no large penalty, since the rows pin its weight.
    unit = np.minimum(squares[:, :-1], squares[:, -1:])
    floor = 1e-9 * n_examples * squares.max(axis=1, keepdims=True) + 1e-300
    losses = np.array([_held_out_loss(by_fold, prior * unit + floor) for prior in _PRIOR_ROWS])
    weights = _solve(whole, _PRIOR_ROWS[losses.argmin(axis=0), None] * unit + floor)

    slot_of_kind = np.full(n_kinds, len(present))
    slot_of_kind[present] = np.arange(len(present))
    uncorrected = squares[:, -1] * n_examples[:, 0]
    gains = (uncorrected - losses.min(axis=0)) / np.maximum(uncorrected, 1e-300)
    return weights[slot_of_kind].transpose(2, 0, 1).copy(), gains


def _products(
    rows: np.ndarray, kinds: np.ndarray, folds: np.ndarray, present: np.ndarray
) -> np.ndarray:
    """Return X'X for each fold, `present` kind and column. The residual is the last term of X.

    A further, empty kind stands for those that have no example.
    """
    n_columns, _, width = rows.shape
    products = np.zeros((_FOLDS, len(present) + 1, n_columns, width, width))
    with one_thread():
        for column in range(n_columns):
            slots = np.searchsorted(present, kinds[column]) * _FOLDS + folds
            slots[kinds[column] < 0] = -1
            for slot in np.unique(slots[slots >= 0]):
                some = rows[column][slots == slot]
                products[slot % _FOLDS, slot // _FOLDS, column] = some.T @ some
    return products


def _held_out_loss(by_fold: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Return each column's squared error, with each fold predicted by the others."""
    whole, total = by_fold.sum(axis=0), np.zeros(len(penalty))
    for held_out in by_fold:
        weights = _solve(whole - held_out, penalty)
        signed = np.concatenate([weights, -np.ones_like(weights[..., :1])], axis=2)
        total += np.einsum("kpa,kpab,kpb->p", signed, held_out, signed)
    return total


def _solve(products: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Return (kinds, p, k) weights from (kinds, p, k + 1, k + 1) `products`."""
    pooled = products.sum(axis=0)
    overall = solve_ridge(pooled[..., :-1, :-1], pooled[..., :-1, -1:], penalty)
    xtx, xty = products[..., :-1, :-1], products[..., :-1, -1:]
    return solve_ridge(xtx, xty, penalty, towards=overall)[..., 0]
