"""An index of all the readings of one table, from which `evidence.py` takes a cell's neighbours.

It holds three things for each column. The *numbers* are the readings less the column's mean. The
*residuals* are what the linear model misses of them. The *spread* is a group's mean absolute
deviation, which puts large and small groups on one scale. `models/order.py` explains rows, places
and moments.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.imputation.series.shared import TimeTotals
from gpuimpute.models.keyed import Totals, modes
from gpuimpute.models.order import ObservedMoments, Order
from gpuimpute.storage import checks
from gpuimpute.tags import stored

NUMBERS, RESIDUALS, DEVIATIONS = range(3)  # the quantities that are summed over groups
_SPREAD_ROWS = 8  # A group with fewer readings takes the usual spread, since its own is noisy.
# The CPU is fastest on pieces that stay in its cache. A GPU is fastest on few, large ones.
_CPU_CELLS = 2**18
_BYTES_A_CELL = 640  # of the temporary arrays that the evidence for one cell takes

Span = tuple[Array, Array]  # the first places of some stretches, and the places after their last
SumsAndCounts = tuple[Array, Array]


def rows_at_once(backend: Backend, n_columns: int) -> int:
    """How many rows the stages of a series work on at a time. It changes no result."""
    n_cells = _CPU_CELLS if backend.name == "cpu" else backend.budget // _BYTES_A_CELL
    return max(1, n_cells // n_columns)


@stored("known groups")
@dataclass(frozen=True)
class KnownGroups:
    """What the fitted rows showed of G groups. The arrays after the first end in a row of zeros."""

    hashes: Array  # (G,) int64, ascending
    latest: Array  # (G + 1,) float64: the time of the last row
    counts: Array  # (G + 1, p) int32
    means: Array  # (3, G + 1, p) float32: of the numbers, the residuals and the deviations

    def check(self, n_columns: int) -> None:
        checks.check_array(self.hashes, np.int64, (None,), "known groups")
        size = len(self.hashes) + 1
        checks.check_finite(self.latest, (size,), "known groups")
        checks.check_array(self.counts, np.int32, (size, n_columns), "known groups")
        checks.check_array(self.means, np.float32, (3, size, n_columns), "known groups")
        checks.require(np.isfinite(self.means).all() and self.counts.min() >= 0, "known groups")


class Readings:
    """The readings of n rows, which fall into M moments.

    Parameters
    ----------
    values, numbers, residuals : (n, p)
        The encoded table, and the quantities that the module describes.
    known : KnownGroups, optional
        What a fit has seen of the groups.

    Attributes
    ----------
    numbers, residuals : (M, p)
        The mean of each moment's rows, or NaN.
    codes : (M, categories)
        The most frequent level of each moment's rows, or NaN.
    spreads, scores : (M, p)
        The group's spread, and the reading's distance from the group's mean in spreads. They are
        set by `standardise`, which only a table with times needs.
    other_groups : (M, p) or None
        The mean score of the other groups at the same time, once `compare_groups` has set it.
    """

    spreads: Array
    scores: Array
    other_groups: Array | None = None

    def __init__(
        self,
        order: Order,
        n_levels: np.ndarray,
        values: Array,
        numbers: Array,
        residuals: Array,
        known: KnownGroups | None = None,
    ) -> None:
        self.order, self.known, self.n_columns = order, known, len(n_levels)
        self.xp, backend = order.backend.xp, order.backend
        self._known_group = None if known is None else order.find(known.hashes)
        self.totals = [Totals(backend, matrix[order.rows]) for matrix in (numbers, residuals)]
        self.numbers = self._moment_means(NUMBERS)
        self.residuals = self._moment_means(RESIDUALS)
        self.observed = ObservedMoments(order, ~self.xp.isnan(self.numbers))
        self.categories = backend.to_device(np.flatnonzero(n_levels))
        codes = values[:, self.categories]
        if order.has_repeats:
            self.codes = modes(backend, order.moment, len(order.times), codes)[0]
        else:
            self.codes = codes[order.rows]

    def moment_span(self, moments: Array) -> Span:
        """The places of each moment's rows."""
        return self.order.starts[moments], self.order.starts[moments + 1]

    def group_span(self, moments: Array) -> Span:
        """The places of the rows of each moment's group that it may look at."""
        order, group = self.order, self.order.group[moments]
        stop = order.firsts[group + 1] if order.look_ahead else moments
        return order.group_starts[group], order.starts[stop]

    def with_known(self, quantity: int, moments: Array, own: SumsAndCounts) -> SumsAndCounts:
        """Bring what the fit saw of each moment's group into the table's `own` sums.

        The table may hold the fitted rows again, so the larger of the two sets is taken. Without
        `look_ahead`, the fitted rows count only if they all lie in the past, and are then added.
        During the fit itself no group is known yet, so `own` comes back as it is.
        """
        if self.known is None or self._known_group is None:
            return own
        xp, (sums, counts) = self.xp, own
        group = self._known_group[self.order.group[moments]]
        known_counts = self.known.counts[group]
        known_sums = self.known.means[quantity][group].astype(np.float64) * known_counts
        if self.order.look_ahead:
            counts_in_table = self.totals[NUMBERS].over(self.group_span(moments))[1]
            use_known = known_counts > counts_in_table
            return xp.where(use_known, known_sums, sums), xp.where(use_known, known_counts, counts)
        is_past = (self.order.times[moments] > self.known.latest[group])[:, None]
        return sums + is_past * known_sums, counts + is_past * known_counts

    def standardise(self, usual: Array | None = None) -> Array:
        """Set `spreads` and `scores`.

        Small groups have the `usual` (p,) spread. It is returned, and by default measured here.
        """
        xp, order = self.xp, self.order

        def deviations(moments: Array) -> Array:
            sums, counts = self._group_sums(NUMBERS, moments)
            return self.numbers[moments] - sums / xp.maximum(counts, 1)

        self.scores = self._for_all_moments(deviations)
        self.totals.append(Totals(order.backend, xp.abs(self.scores)[order.moment[order.rows]]))
        if usual is None:
            sums, counts = self.totals[DEVIATIONS].over((order.starts[:1], order.starts[-1:]))
            usual = xp.maximum(sums / xp.maximum(counts, 1), 1e-9)[0]
        usual_spread: Array = usual

        def spreads(moments: Array) -> Array:
            sums, counts = self._group_sums(DEVIATIONS, moments)
            own = xp.maximum(sums / xp.maximum(counts, 1), 1e-3 * usual_spread)
            return xp.where(counts >= _SPREAD_ROWS, own, usual_spread)

        self.spreads = self._for_all_moments(spreads)
        self.scores /= self.spreads
        return usual_spread

    def time_totals(self) -> TimeTotals:
        """Add up the groups' scores at each time."""
        return TimeTotals.of(self.order, self._completed_scores())

    def compare_groups(self, totals: TimeTotals | None = None) -> None:
        """Set `other_groups`. The `totals` are those of a whole table, if this is a piece of it."""
        order, scores = self.order, self._completed_scores()
        whole = TimeTotals.of(order, scores) if totals is None else totals
        self.other_groups = self._for_all_moments(
            lambda moments: whole.mean_of_others(order, moments, scores[moments])
        )

    def summary(self) -> KnownGroups:
        """What a fitted stage keeps of the groups."""
        xp, order = self.xp, self.order
        groups = xp.nonzero(order.has_keys)[0]
        span = order.group_starts[groups], order.group_starts[groups + 1]
        means = xp.zeros((3, len(groups) + 1, self.n_columns), np.float32)
        for quantity, totals in enumerate(self.totals):
            sums, counts = totals.over(span)
            means[quantity, :-1] = sums / xp.maximum(counts, 1)
        latest = xp.pad(order.times[order.firsts[groups + 1] - 1], (0, 1))
        counts = xp.pad(self.totals[NUMBERS].over(span)[1], ((0, 1), (0, 0)))
        return KnownGroups(order.hashes[groups], latest, counts, means)

    def departures(self, rows: Array, numbers: Array) -> Array:
        """How far the rows' `numbers` lie from the line between their neighbours, in spreads."""
        xp, moments = self.xp, self.order.moment[rows]
        sides = self.observed.sides(moments)
        found = (numbers - sides.near.line(xp, self.numbers)) / self.spreads[moments]
        return xp.where(sides.has_before | sides.has_after, found, np.nan)

    def _completed_scores(self) -> Array:
        """The scores with a line in each gap. A gap in one group would pass for a change in all."""

        def completed(moments: Array) -> Array:
            own, line = self.scores[moments], self.observed.sides(moments).near.line
            return self.xp.where(self.xp.isnan(own), line(self.xp, self.scores), own)

        return self._for_all_moments(completed)

    def _moment_means(self, quantity: int) -> Array:
        totals = self.totals[quantity]
        return self._for_all_moments(
            lambda moments: mean_or_nan(self.xp, *totals.over(self.moment_span(moments)))
        )

    def _group_sums(self, quantity: int, moments: Array) -> SumsAndCounts:
        own = self.totals[quantity].over(self.group_span(moments))
        return self.with_known(quantity, moments, own)

    def _for_all_moments(self, function: Callable[[Array], Array]) -> Array:
        """Return the (M, p) results of `function`, without the temporaries of all at once."""
        count, step = len(self.order.times), rows_at_once(self.order.backend, self.n_columns)
        result = self.xp.empty((count, self.n_columns))
        for first in range(0, count, step):
            result[first : first + step] = function(self.xp.arange(first, min(first + step, count)))
        return result


def mean_or_nan(xp: ArrayModule, sums: Array, counts: Array) -> Array:
    return xp.where(counts > 0, sums / xp.maximum(counts, 1), np.nan)
