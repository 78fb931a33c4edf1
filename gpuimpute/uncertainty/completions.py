"""The m completed copies of a table that a chain works on, and their random numbers.

A random number is a hash of the seed, the table's number, what the number is for, and the row's
position in the whole input. A draw therefore does not depend on the device, on how the input is cut
into chunks, or on the rows that follow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.models.binning import Binning
from gpuimpute.models.order import Order
from gpuimpute.seeds import DRAWS, spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import stored
from gpuimpute.uncertainty.timeline import Timeline

# A value that this share of a column holds, such as a count of 0, is passed on by a donor as it is.
# With a lower share, the draws of a coarse column would follow its trend less closely.
_COMMON_SHARE = 0.05
_N_QUANTILES = 1024  # These many stand for a column's distribution when a chain starts.


class Purpose(IntEnum):
    """What a stream of random numbers is for. Stored models rely on these numbers."""

    START = 0
    SHUFFLE = 1
    SAMPLE = 2
    TREES = 3
    DONOR = 4
    DISTANCE = 5
    VARIANCE = 6
    GROUP_EFFECT = 7
    CENSORED = 8
    RULES = 9
    NETWORK = 10


@stored("observed values")
@dataclass(frozen=True)
class ObservedValues:
    """The values that the gaps of one column can take."""

    distinct: Array  # (d,) float64, ascending
    is_common: Array  # (d,) bool
    quantiles: Array  # float64: evenly spaced among the observed cells

    @classmethod
    def of(cls, backend: Backend, values: Array) -> ObservedValues:
        """Summarise the (n,) observed `values` of a column."""
        xp, n_values = backend.xp, len(values)
        distinct, counts = xp.unique(values, return_counts=True)
        n_quantiles = min(n_values, _N_QUANTILES)
        ranks = (2 * xp.arange(n_quantiles) + 1) * n_values // (2 * n_quantiles)
        quantiles = distinct[xp.searchsorted(xp.cumsum(counts), ranks, side="right")]
        return cls(distinct, counts >= max(2, _COMMON_SHARE * n_values), quantiles)

    @cached_property
    def midpoints(self) -> Array:
        """(d - 1,): a search among these finds the distinct value that is nearest to a number."""
        return (self.distinct[1:] + self.distinct[:-1]) / 2

    def check(self, n_levels: int) -> None:
        checks.check_array(self.is_common, bool, self.distinct.shape, "common values")
        for values in (self.distinct, self.quantiles):
            checks.check_finite(values, (None,), "observed values")
            checks.require(len(values), "observed values")
            checks.check_codes(values[:, None], np.array([n_levels]), "observed values")


class Completions:
    """m copies of the (n, p) encoded `values`, whose gaps hold the latest draws.

    Parameters
    ----------
    observed : for each column, what its gaps can take, or None if it is not drawn.
    order : the order of the rows, if they have groups or times.
    first_row : the position of the first of these rows in the whole input.

    Attributes
    ----------
    tables : (n, m, p) float64
    bins : (n, m, p) uint8, the same cells as trees read them.
    gaps : (n, p) bool
    from_network : by column, (m, n) estimates from the other groups, as in `network.py`.
    """

    def __init__(
        self,
        backend: Backend,
        values: Array,
        observed: Sequence[ObservedValues | None],
        binning: Binning,
        order: Order | None,
        *,
        m: int,
        seed: int,
        first_row: int = 0,
    ) -> None:
        self.backend, self.xp = backend, backend.xp
        self.values, self.observed, self.binning = values, observed, binning
        self.m, self.seed, self.first_row = m, seed, first_row
        # A row that lacks only its time has no neighbours, but it still belongs to its group.
        self.groups = None if order is None else order.with_untimed_rows()
        self.timeline = Timeline(order) if order is not None and order.timed else None
        self.gaps = self.xp.isnan(values)
        self.tables = self.xp.repeat(values[:, None], m, axis=1)
        self.bins = self.xp.repeat(binning(backend, values)[:, None], m, axis=1)
        self.table_numbers = self.xp.arange(m)[:, None]
        self.from_network: dict[int, Array] = {}

    def start(self, column: int, rows: Array) -> None:
        """Put random observed values of `column` into its (g,) `rows`."""
        quantiles = self.observed_in(column).quantiles
        chances = self.row_uniforms(rows, Purpose.START, column)
        self.write(column, rows, quantiles[(chances * len(quantiles)).astype(np.int64)])

    def observed_in(self, column: int) -> ObservedValues:
        observed = self.observed[column]
        assert observed is not None
        return observed

    def read(self, column: int, rows: Array) -> Array:
        """Return the (m, g) values of `column` in the (g,) `rows`."""
        return self.tables[:, :, column][rows].T

    def write(self, column: int, rows: Array, values: Array) -> None:
        """Put (m, g) `values` into `column` in the (g,) `rows`."""
        one = slice(column, column + 1)
        cells = self.backend.to_device(values.reshape(-1, 1))
        bins = self.backend.bin_values(cells, self.binning.edges[one], self.binning.gap_bins[one])
        self.tables[:, :, column][rows] = values.T
        self.bins[:, :, column][rows] = bins.reshape(values.shape).T

    def seeds(self, purpose: Purpose, *stream: int, count: int = 1) -> np.ndarray:
        """Return host (m * count,) uint32 seeds. Those of one table do not depend on m."""
        return spawn_seeds(self.seed, self.m * count, DRAWS, purpose, *stream)

    def uniforms(self, labels: Array, purpose: Purpose, *stream: int) -> Array:
        """Return (m, g) numbers in (0, 1): in each table, one for each of (g,) int64 `labels`."""
        return self.backend.uniforms(self.backend.to_device(self.seeds(purpose, *stream)), labels)

    def row_uniforms(self, rows: Array, purpose: Purpose, *stream: int) -> Array:
        """As `uniforms`, for (g,) `rows` of these tables."""
        return self.uniforms(rows + self.first_row if self.first_row else rows, purpose, *stream)

    def keys(self, count: int, purpose: Purpose, *stream: int) -> Array:
        """Return (count,) keys for `Backend.uniforms`, which belong to no single table."""
        return self.backend.to_device(spawn_seeds(self.seed, count, DRAWS, purpose, *stream))

    def shared_uniforms(self, count: int, purpose: Purpose, *stream: int) -> Array:
        """Return (count,) numbers in (0, 1) that serve all the tables."""
        return self.backend.uniforms(self.keys(1, purpose, *stream), self.xp.arange(count))[0]
