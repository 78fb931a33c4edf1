"""Rules about the runs of gaps in a series: `max_gap` and `monotone`.

A run is the rows between two readings of a column, within a group and in the order of time. If rows
may not look ahead, nothing that comes after a gap has a say in its fill.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.models.order import Order


class Runs:
    """The cells of one column that have no reading, each with the readings around its run.

    Arrays have one entry for each such cell, in the order of group and time. A row that lacks its
    group or its time is in no run.

    Attributes
    ----------
    rows : int array
        Each cell's row in the table.
    before, after : float array
        The group's nearest reading on each side, or NaN if it has none there.
    """

    def __init__(self, order: Order, readings: Array) -> None:
        """`readings` holds the (n,) column, with NaN wherever it has none."""
        self.order, self.xp = order, order.backend.xp
        xp, n_rows = self.xp, len(readings)
        self._ordered = ordered = readings[order.rows]
        has_reading = ~xp.isnan(ordered)
        places = xp.nonzero(~has_reading & order.placed[order.rows])[0]
        self.rows = order.rows[places]

        # The places of all the readings, with one more beyond each end of the table.
        known = xp.concatenate([xp.full(1, -1), xp.nonzero(has_reading)[0], xp.full(1, n_rows)])
        rank = xp.searchsorted(known, places)
        group = order.group_of_row[self.rows]
        group_start, group_stop = order.group_starts[group], order.group_starts[group + 1]
        self._first = xp.maximum(known[rank - 1] + 1, group_start)  # the run's first place
        self._last = xp.minimum(known[rank], group_stop) - 1
        self._places = places
        has_before = self._first > group_start
        has_after = (self._last + 1 < group_stop) & order.look_ahead
        self._place_before = xp.where(has_before, self._first - 1, places)
        self._place_after = xp.where(has_after, self._last + 1, places)
        self.before, self.after = ordered[self._place_before], ordered[self._place_after]

    def _time(self, places: Array) -> Array:
        return self.order.times[self.order.moment[self.order.rows[places]]]

    def longer_than(self, limit: float) -> Array:
        """Bool: the cells whose run lasts longer than `limit`, or whose group has no reading.

        A run lasts from the reading before it to its last gap, or from its first gap to the reading
        after it, whichever is longer. So six hourly gaps last six hours.
        """
        xp, has_before, has_after = self.xp, ~self.xp.isnan(self.before), ~self.xp.isnan(self.after)
        end = self._last if self.order.look_ahead else self._places
        since = xp.where(has_before, self._time(end) - self._time(self._place_before), 0.0)
        until = xp.where(has_after, self._time(self._place_after) - self._time(self._first), 0.0)
        # Times such as 0.1 and 0.3 are not exact, and a run of just the limit must pass.
        return (xp.maximum(since, until) > limit * (1 + 1e-9)) | ~(has_before | has_after)

    def make_rising(self, fills: Array, uniforms: Array | None = None) -> Array:
        """Return fills that never fall, from the reading before their run to the one after it.

        A fill outside those two readings shows that the model is lost there. It is replaced by the
        straight line between them, or with `uniforms` by a random point between them.
        """
        xp, before, after = self.xp, self.before, self.after
        share = uniforms
        if share is None:
            start = self._time(self._place_before)
            span = self._time(self._place_after) - start
            share = (self._time(self._places) - start) / xp.where(span > 0, span, 1.0)
        is_lost = ((fills < before) | (fills > after)) & (before <= after)
        fills = xp.where(is_lost, before + share * (after - before), fills)
        fills = xp.fmin(xp.fmax(fills, before), after)
        if not self.order.look_ahead:
            return self._running_maximum(fills)
        # Sorting a run's fills brings them no further from any rising truth, and keeps their mean.
        by_value = xp.argsort(fills, kind="stable")
        return fills[by_value[xp.argsort(self._first[by_value], kind="stable")]]

    def breaks_rise(self, fills: Array) -> Array:
        """Bool: the fills that are below an earlier value, or above the next reading."""
        outside = (fills < self.before) | (fills > self.after)
        return outside | (fills < self._running_maximum(self.xp.where(outside, np.nan, fills)))

    def count_falls(self) -> int:
        """The number of readings that are below the previous one of their group."""
        places = self.xp.nonzero(~self.xp.isnan(self._ordered))[0]
        readings, groups = self._ordered[places], self.order.group_of_row[self.order.rows[places]]
        return int(((readings[1:] < readings[:-1]) & (groups[1:] == groups[:-1])).sum())

    def _running_maximum(self, fills: Array) -> Array:
        """The greatest fill so far in each run. CuPy has no such scan, so each step doubles."""
        xp, depth = self.xp, self._places - self._first
        cells, distance = xp.arange(len(fills)), 1
        deepest = int(depth.max()) if len(fills) else 0
        while distance <= deepest:
            fills = xp.fmax(fills, fills[cells - xp.minimum(depth, distance)])
            distance *= 2
        return fills
