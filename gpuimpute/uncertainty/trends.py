"""Linear trends for trees to split on. Without them, draws flatten regression slopes.

Every sum on the device is of whole numbers below 2**53, so its order cannot change it.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import N_BINS, Array

N_TRENDS = 4  # a category has a trend for each of this many of its commonest levels

_LEVELS = 12  # and enters other columns' trends with this many
_MAX_TERMS = 48
_ROWS_A_TERM = 8
_UNIT, _REACH = 2**8, 2**11  # terms count 256ths of a standard deviation, up to 8 deviations
_SLOPE_UNIT = 2**20
_RIDGE = 0.1  # in rows; only there to keep collinear terms solvable
_SAMPLE_ROWS = 2**13


class Trends:
    """The terms of m copies of a table, and regressions of each column on the others' terms.

    Parameters
    ----------
    values : (n, p) float64 with NaN for gaps, whose terms are 0 until `copy_rows` sets them.
    n_levels : host (p,) int32
    predictors : host (p,) bool, the columns that may inform others.
    """

    def __init__(
        self, backend: Backend, values: Array, n_levels: np.ndarray, predictors: np.ndarray, m: int
    ) -> None:
        self.backend = backend
        host = backend.to_host(values)
        parts = [_terms(host[:, j], levels) for j, levels in enumerate(n_levels)]
        self.owner = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        self.usable = predictors[self.owner]
        self.n_observed = np.count_nonzero(~np.isnan(host), axis=0)
        terms = np.concatenate(parts, axis=1)
        self.sample = terms[:: -(-len(terms) // _SAMPLE_ROWS)].astype(np.float64)
        self.terms = backend.xp.repeat(backend.to_device(terms)[None], m, axis=0)
        self._rankings: dict[int, np.ndarray] = {}

    def copy_rows(self, column: int, rows: Array, donors: Array) -> None:
        """Give (g,) `rows` of each copy the terms that its (m, g) `donors` have in `column`."""
        own = self.terms[:, :, slice(*np.searchsorted(self.owner, [column, column + 1]))]
        own[:, rows] = own[0][donors]

    def write_bins(self, column: int, weights: Array, bins: Array) -> int:
        """Regress `column` in each copy, with (m, n) row `weights`; return the number of trends.

        Their ranks go to the first places of (m, n, N_TRENDS) uint8 `bins`, and 0 to the rest.
        """
        backend, xp = self.backend, self.backend.xp
        own = np.flatnonzero(self.owner == column)[:N_TRENDS]
        chosen = self._ranked(column)[: min(_MAX_TERMS, self.n_observed[column] // _ROWS_A_TERM)]
        bins[...] = 0
        if not (q := len(chosen)):
            return 0
        terms = self.terms[:, :, backend.to_device(np.concatenate([chosen, own]))]
        terms = terms.astype(np.float64)
        weighted = terms * weights[:, :, None]
        products = backend.to_host(xp.matmul(weighted.transpose(0, 2, 1), terms))
        sums = backend.to_host(weighted.sum(axis=1))
        scatter = products - sums[:, :, None] * sums[:, None, :] / self.n_observed[column]
        ridge = _RIDGE * _UNIT**2 * np.eye(q)
        slopes = np.linalg.solve(scatter[:, :q, :q] + ridge, scatter[:, :q, q:])
        trends = xp.matmul(terms[:, :, :q], backend.to_device(np.rint(slopes * _SLOPE_UNIT)))
        for k in range(len(own)):
            trend = xp.ascontiguousarray(trends[:, :, k])
            ranks = xp.searchsorted(xp.sort(trend.ravel()), trend)
            bins[:, :, k] = (ranks * N_BINS // trend.size).astype(np.uint8)
        return len(own)

    def related(self, column: int) -> np.ndarray:
        """Return the other columns that may inform this one, the most correlated first."""
        owners = self.owner[self._ranked(column)]
        return owners[np.sort(np.unique(owners, return_index=True)[1])]

    def _ranked(self, column: int) -> np.ndarray:
        if column not in self._rankings:
            others = np.flatnonzero(self.usable & (self.owner != column))
            strength = np.abs(self.sample[:, self.owner == column].T @ self.sample).max(axis=0)
            self._rankings[column] = others[np.argsort(-strength[others], kind="stable")]
        return self._rankings[column]


def _terms(column: np.ndarray, n_levels: int) -> np.ndarray:
    """Return (n, k) int16: the standardised number, or an indicator for each common level."""
    observed = ~np.isnan(column)
    known = column[observed, None]
    if n_levels:
        known = known == np.arange(1 if n_levels == 2 else min(n_levels, _LEVELS))
    spread = known.std(axis=0)
    scores = (known - known.mean(axis=0)) / np.where(spread > 0, spread, 1)
    terms = np.zeros((len(column), known.shape[1]), np.int16)
    terms[observed] = np.rint(np.clip(scores * _UNIT, -_REACH, _REACH))
    return terms
