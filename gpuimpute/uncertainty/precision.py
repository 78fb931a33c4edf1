"""A trend for a number that takes part in an interaction.

Suppose that y depends on x times z, and x is to be drawn. Given the rest of its row, x is normal.
Its precision L (one over its variance) is then quadratic in z, and its mean is E / L, where E is a
polynomial too. No polynomial is close to that ratio, so a plain trend flattens the interaction.

Score matching (Hyvarinen 2005) fits both polynomials at once. It minimises the sum over rows of
(L x - E)^2 / 2 - L, which is a linear problem. A table takes the ratio only if its precision varies
by more than chance, and if the ratio predicts about as well as the plain trend does.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import TERM_LIMIT, TERM_UNIT, Array
from gpuimpute.models.ridge import solve_ridge
from gpuimpute.uncertainty.trends import RIDGE_ROWS, predict, whole_slopes

_LEAST_PRECISION = 0.4  # of the usual one. A lower floor lets a few far rows take wild trends.
# In a resample, each useless term seldom raises the mean precision by this many rows' share.
_CHANCE_ROWS = 4.0
_TOLERATED_LOSS = 0.1  # in squared error; weighing the rows costs a little even where it is right


class Ratio(NamedTuple):
    """The trends of m tables as ratios. The arrays are on the host."""

    numerators: np.ndarray  # (m, q, 1) whole slopes, as `LeastSquares.coefficients` gives them
    denominators: np.ndarray  # (m, q, 1); their estimates have the mean TERM_UNIT
    varies: np.ndarray  # (m,) bool: the precision differs between rows by more than chance


def with_target_products(backend: Backend, design: Array, terms: Array) -> Array:
    """Append the target times each of some `terms` to an (m, n, q) `design`."""
    xp = backend.xp
    products = design[:, :, :1] * design.take(terms, axis=2) * (1 / TERM_UNIT)
    return xp.concatenate([design, xp.rint(xp.clip(products, -TERM_LIMIT, TERM_LIMIT))], axis=2)


def fit_ratio(
    products: np.ndarray, terms: np.ndarray, predictors: np.ndarray, variances: np.ndarray
) -> Ratio:
    """Fit from the (m, q + r, q + r) cross-`products` of `with_target_products`.

    The precision has the r `terms`, of which the last is the constant. The numerator has the
    `predictors` and the constant. `variances` holds the (m,) residual variances of the plain trend.
    """
    (m, size, _), n_terms, constant = products.shape, len(terms), terms[-1]
    width, products = size - n_terms, products / TERM_UNIT**2
    above = np.append(predictors, constant)
    chosen = np.concatenate([np.arange(width, size), above])
    signs = np.repeat([1.0, -1.0], [n_terms, len(above)])
    sums = np.zeros((m, len(chosen), 1))
    sums[:, :n_terms, 0] = products[:, constant, terms]
    left = products[:, chosen[:, None], chosen] * np.outer(signs, signs)
    slopes = solve_ridge(left, sums, RIDGE_ROWS)

    n_rows = products[0, constant, constant]
    usual = np.maximum((slopes * sums).sum(axis=1, keepdims=True) / n_rows, 1e-12)
    numerators, denominators = np.zeros((2, m, width, 1))
    numerators[:, above] = slopes[:, n_terms:] / usual
    denominators[:, terms] = slopes[:, :n_terms] / usual
    # With one precision for all rows, its mean would be one over the variance.
    gain = usual[:, 0, 0] * variances - 1
    varies = gain > _CHANCE_ROWS * (n_terms - 1) / n_rows
    return Ratio(whole_slopes(numerators), whole_slopes(denominators), varies)


def divide(backend: Backend, design: Array, numerators: Array, denominators: Array) -> Array:
    """Return the whole (m, g, 1) trends of an (m, g, q) `design`."""
    xp = backend.xp
    below = xp.maximum(predict(backend, design, denominators), _LEAST_PRECISION * TERM_UNIT)
    return xp.rint(predict(backend, design, numerators) * TERM_UNIT / below)


def predicts_well(backend: Backend, misses: Array, variances: np.ndarray) -> np.ndarray:
    """(m,) bool: whether the ratio's (m, s) whole `misses` are not much above the plain trend's."""
    held = backend.xp.clip(misses, -4 * TERM_LIMIT, 4 * TERM_LIMIT).astype(np.int64)
    squares = backend.to_host((held * held).sum(axis=1)) / (misses.shape[1] * TERM_UNIT**2)
    return np.asarray(squares <= (1 + _TOLERATED_LOSS) * variances)
