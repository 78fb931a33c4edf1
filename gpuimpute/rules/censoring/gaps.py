"""The censored gaps of an encoded matrix: fill them, draw them, or put a stand-in there.

A censored gap still says something about its row, namely that the value is beyond the limit. The
models of other columns may learn from that, but not from the gap's fill. The fill was computed from
those columns, so a model would read its own target back from it. They see a stand-in, which
depends on the limit alone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.rules.censoring.fitting import CensoredSample, fit_censoring, update_censoring
from gpuimpute.rules.censoring.model import Censoring

# The model is fitted on a sample. A larger one would take longer, and hardly change it.
_SAMPLE_ROWS, _SAMPLE_CELLS = 2**13, 2**21


@dataclass(frozen=True)
class CensoredGaps:
    """Where n rows have censored gaps, in q columns.

    `fills`, `stand_ins` and `draws` take the rows' encoded `matrix`, and return the (n, q) encoded
    values that are to replace ``matrix[:, columns]``. Only the censored gaps change.
    """

    backend: Backend
    columns: list[int]  # of the matrix
    limits: Array  # (n, q), in the columns' own units; NaN for a cell that is no censored gap
    offsets: Array  # (q,): a value is encoded as (value - offset) * factor
    factors: Array
    # What fitting needs, as `CensoredSample` describes it. These are on the host.
    signs: np.ndarray
    n_levels: np.ndarray
    allowed: np.ndarray
    shares_factors: np.ndarray

    def fit(self, matrix: Array) -> Censoring:
        """Fit the model to a sample of the rows, whatever `matrix` holds in the censored gaps."""
        return fit_censoring(self._sample(matrix, None))

    def update(self, model: Censoring, matrix: Array, rng: np.random.Generator) -> Censoring:
        """Move `model` towards the current table of a chain of draws.

        The rows get the random weights of a Bayesian bootstrap, so that the model differs between
        draws as far as it is uncertain.
        """
        return update_censoring(model, self._sample(matrix, rng))

    def _sample(self, matrix: Array, rng: np.random.Generator | None) -> CensoredSample:
        n_rows, p = len(matrix), len(self.n_levels)
        size = min(n_rows, _SAMPLE_ROWS, max(200, _SAMPLE_CELLS // p))
        rows = np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))
        on_device, to_host = self.backend.to_device(rows), self.backend.to_host
        some, limits = matrix[on_device], to_host(self.limits[on_device])
        weights = np.ones(size) if rng is None else rng.exponential(size=size)
        return CensoredSample(
            values=np.where(np.isnan(limits), to_host(self.own_units(some)), np.nan),
            limits=limits,
            signs=self.signs,
            weights=weights / weights.mean(),
            matrix=to_host(some),
            n_levels=self.n_levels,
            allowed=self.allowed,
            shares_factors=self.shares_factors,
        )

    def take(self, rows: Array | slice) -> CensoredGaps:
        """The gaps of some of the rows."""
        return replace(self, limits=self.limits[rows])

    def own_units(self, matrix: Array) -> Array:
        """The censored columns of `matrix`, decoded."""
        return matrix[:, self.columns] / self.factors + self.offsets

    def encoded(self, values: Array) -> Array:
        """Undo `own_units`."""
        return (values - self.offsets) * self.factors

    def fills(self, model: Censoring, matrix: Array) -> Array:
        """The expected value beyond the limit, given the observed cells of the row."""
        expected = model.fill(self.own_units(matrix), self.limits, matrix, self.backend.xp)
        return self._in_gaps(expected, matrix)

    def stand_ins(self, model: Censoring, matrix: Array) -> Array:
        """A typical value beyond the limit, for the models of other columns to learn from."""
        return self._in_gaps(model.typical_beyond(self.limits, self.backend.xp), matrix)

    def draws(self, model: Censoring, matrix: Array, uniforms: Array) -> Array:
        """A random value beyond the limit, given the current values of the row.

        This is one step of a chain of draws. `matrix` is the chain's current table, and `uniforms`
        holds (n, model.n_uniforms) numbers from [0, 1). A row's draw depends on nothing but that
        row of each.
        """
        drawn = model.draw(self.own_units(matrix), self.limits, matrix, uniforms, self.backend.xp)
        return self._in_gaps(drawn, matrix)

    def _in_gaps(self, values: Array, matrix: Array) -> Array:
        xp = self.backend.xp
        return xp.where(xp.isnan(self.limits), matrix[:, self.columns], self.encoded(values))
