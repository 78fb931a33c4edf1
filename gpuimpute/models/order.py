"""The rows in order of group and time, and the nearest readings on either side of a cell.

Fills, rules, draws and explanations all take their order from here. Three kinds of index occur:
a *row* is a position in the user's table, a *place* is a position in the sorted order, and a
*moment* numbers the distinct pairs of group and time in that order.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.models.keyed import Totals, pick
from gpuimpute.table.keys import NO_GROUP, RowKeys

_STEP_SAMPLE = 2**14  # The usual step is measured on this many steps, which go to the host.
_GROUP_SAMPLE = 2**12  # The frequencies of a column's values are measured on this many groups.
# A column counts as constant within groups if chance alone would have shown this many exceptions.
# With 3, a column that only happens to agree passes at most once in twenty times.
_LEAST_EXCEPTIONS = 3


class Order:
    """The n rows of a table, sorted into G groups and M moments.

    A moment is the rows that share a group and a time. Without times, it is a whole group. A row
    that lacks a key is a group of its own. Rows of one moment keep their order in the table.
    Arrays are int64 unless noted, and on the backend's device.

    Attributes
    ----------
    rows, places : (n,)
        The rows in order, and each row's place in that order.
    placed : (n,) bool
        The rows that have all their keys.
    moment : (n,)
        Each row's moment.
    starts : (M + 1,)
        Each moment's first place.
    group, times : (M,)
        Each moment's group and time. Times are float64, and 0 if there are none.
    firsts : (G + 1,)
        Each group's first moment.
    hashes : (G,)
        Each group's hash, in ascending order. It is even for a row that lacks a key.
    """

    def __init__(self, backend: Backend, keys: RowKeys) -> None:
        self.backend, self.keys = backend, keys
        self.timed, self.look_ahead = keys.times is not None, keys.look_ahead
        xp, n_rows = backend.xp, len(keys.groups)
        self.placed = backend.to_device(keys.placed)
        hashes = xp.where(self.placed, backend.to_device(keys.groups), 2 * xp.arange(n_rows))
        times = xp.zeros(n_rows)
        if keys.times is not None:
            times = xp.where(self.placed, backend.to_device(keys.times), 0.0)

        by_time = xp.argsort(times, kind="stable")
        self.rows = by_time[xp.argsort(hashes[by_time], kind="stable")]
        self.places = xp.empty(n_rows, np.int64)
        self.places[self.rows] = xp.arange(n_rows)

        hashes, times = hashes[self.rows], times[self.rows]
        starts_group = _changes(xp, hashes)
        starts_moment = starts_group | _changes(xp, times)
        self.moment = (xp.cumsum(starts_moment) - 1)[self.places]
        self.starts = xp.nonzero(starts_moment)[0]
        self.group = xp.cumsum(starts_group[self.starts[:-1]]) - 1
        self.times = times[self.starts[:-1]]
        self.firsts = xp.nonzero(starts_group[self.starts])[0]
        self.hashes = hashes[self.starts[self.firsts[:-1]]]

    @property
    def n_groups(self) -> int:
        return len(self.hashes)

    @property
    def has_repeats(self) -> bool:
        """Whether some rows share a moment."""
        return len(self.times) < len(self.rows)

    @cached_property
    def group_of_row(self) -> Array:
        """(n,): each row's group, from 0 to G - 1."""
        return self.group[self.moment]

    @cached_property
    def group_starts(self) -> Array:
        """(G + 1,): each group's first place."""
        return self.starts[self.firsts]

    @cached_property
    def has_keys(self) -> Array:
        """(G,) bool: the true groups, as opposed to single rows that lack a key."""
        return self.hashes % 2 == 1

    @cached_property
    def step(self) -> float:
        """The usual time between readings: the mean of those near the median, as months differ."""
        within_group = self.group[1:] == self.group[:-1]
        steps = (self.times[1:] - self.times[:-1])[within_group]
        sample = np.sort(self.backend.to_host(steps[:_STEP_SAMPLE]))
        if not len(sample):
            return 1.0
        median = sample[len(sample) // 2]
        return float(sample[np.abs(sample / median - 1) < 0.25].mean())

    def with_untimed_rows(self) -> Order:
        """Return an order in which a row that lacks only its time is the last of its group.

        Such a row has no neighbours, but it shares whatever is constant within its group.
        """
        keys = self.keys
        if keys.times is None or not np.isnan(keys.times[keys.groups != NO_GROUP]).any():
            return self
        times = np.nan_to_num(keys.times, nan=np.finfo(float).max)
        return Order(self.backend, RowKeys(keys.groups, times, keys.look_ahead))

    def find(self, known: Array) -> Array:
        """(G,): each group's index in the ascending `known` hashes, or their number if absent."""
        xp = self.backend.xp
        positions = xp.searchsorted(known, self.hashes)
        padded = xp.concatenate([known, xp.zeros(1, np.int64)])
        return xp.where(padded[positions] == self.hashes, positions, len(known))

    def group_sums(self, values: Array) -> tuple[Array, Array]:
        """Return the (G, p) sums and counts of each group's observed cells in (n, p) `values`."""
        totals = Totals(self.backend, values[self.rows])
        return totals.over((self.group_starts[:-1], self.group_starts[1:]))

    def first_observed(self, values: Array) -> tuple[Array, Array]:
        """Return each group's first observed value in each column of (n, p) `values`, and where.

        Both results are (G, p). Where a group has none, the value is NaN and the place is
        meaningless.
        """
        xp, (n_rows, n_columns) = self.backend.xp, values.shape
        ordered = values[self.rows]
        # Cells are numbered column after column, so that one search serves all the columns.
        columns, places = xp.nonzero(~xp.isnan(ordered.T))
        observed = xp.concatenate([columns * n_rows + places, xp.full(1, n_rows * n_columns)])
        bounds = self.group_starts[:, None] + xp.arange(n_columns) * n_rows
        found = observed[xp.searchsorted(observed, xp.ascontiguousarray(bounds[:-1]))]
        first_places = found % n_rows
        return xp.where(found < bounds[1:], pick(xp, ordered, first_places), np.nan), first_places

    def constant_within_groups(self, values: Array) -> np.ndarray:
        """Return host (p,) bool: the columns of (n, p) `values` that describe groups, not rows.

        In such a column no group has two different values, although by chance some would.
        """
        order, backend, xp = self.with_untimed_rows(), self.backend, self.backend.xp
        first, observed = order.first_observed(values)[0], ~xp.isnan(values)
        differs = (observed & (values != first[order.group_of_row])).any(axis=0)
        n_later = observed.sum(axis=0) - (~xp.isnan(first)).sum(axis=0)
        n_agreeing = backend.to_host(xp.where(differs, 0, n_later))
        constant = np.zeros(values.shape[1], bool)
        for column in np.flatnonzero(n_agreeing).tolist():
            sample = backend.to_host(first[:, column][~xp.isnan(first[:, column])][:_GROUP_SAMPLE])
            shares = np.unique(sample, return_counts=True)[1] / len(sample)
            chance_of_differing = 1 - (shares**2).sum()
            constant[column] = n_agreeing[column] * chance_of_differing >= _LEAST_EXCEPTIONS
        return constant


def _changes(xp: ArrayModule, ordered: Array) -> Array:
    """(n + 1,) bool: the places at which a new value starts, and the place after the last."""
    changes = xp.ones(len(ordered) + 1, bool)
    changes[1:-1] = ordered[1:] != ordered[:-1]
    return changes


class Anchors(NamedTuple):
    """The two moments between which each of (m, p) cells is interpolated.

    A cell with a reading on one side only has that moment twice. A cell with none has its own.
    """

    before: Array
    after: Array
    weight: Array  # of the later reading, in the line between the two

    def line(self, xp: ArrayModule, matrix: Array) -> Array:
        """Interpolate the (M, p) `matrix` linearly in time."""
        first = pick(xp, matrix, self.before)
        return first + (pick(xp, matrix, self.after) - first) * self.weight


class Sides(NamedTuple):
    """The readings around (m, p) cells."""

    near: Anchors
    next: Anchors  # one reading further out on each side
    has_before: Array
    has_after: Array


class ObservedMoments:
    """An index of the moments at which each column has a reading, given as (M, p) bool."""

    def __init__(self, order: Order, observed: Array) -> None:
        self.order, xp = order, order.backend.xp
        zeros = xp.zeros((1, observed.shape[1]), np.int32)
        # A reading's rank is the number of earlier readings in its column.
        self.ranks = xp.cumsum(xp.concatenate([zeros, observed]), axis=0, dtype=np.int32)
        # The moments of all readings, column after column, and where each column starts in them.
        self.moments = xp.concatenate([xp.nonzero(observed.T)[1].astype(np.int32), zeros[0, :1]])
        self.offsets = xp.cumsum(self.ranks[-1].astype(np.int64)) - self.ranks[-1]

    def sides(self, moments: Array, back: Array | int = 1, ahead: Array | int = 1) -> Sides:
        """Find the group's nearest readings at least `back` moments before, and `ahead` after.

        `moments` is (m,), and the distances are numbers or (m, p). Without `look_ahead`, no cell
        has a reading after it.
        """
        order, xp, own = self.order, self.order.backend.xp, moments[:, None]
        group = order.group[moments]
        first, stop = order.firsts[group], order.firsts[group + 1]
        lowest_rank, highest_rank = self.ranks[first], self.ranks[stop] - 1
        rank_before = pick(xp, self.ranks, xp.maximum(own - back + 1, first[:, None])) - 1
        rank_after = pick(xp, self.ranks, xp.minimum(own + ahead, stop[:, None]))
        has_before = rank_before >= lowest_rank
        has_after = (rank_after <= highest_rank) & order.look_ahead
        has_any = has_before | has_after

        def anchors(before: Array, after: Array) -> Anchors:
            ranks = xp.where(has_before, before, after), xp.where(has_after, after, before)
            earlier, later = (
                xp.where(has_any, self.moments[self.offsets + rank], own) for rank in ranks
            )
            span = order.times[later] - order.times[earlier]
            elapsed = xp.where(span > 0, order.times[own] - order.times[earlier], 0.0)
            return Anchors(earlier, later, elapsed / xp.where(span > 0, span, 1.0))

        wider = anchors(
            xp.maximum(rank_before - 1, lowest_rank), xp.minimum(rank_after + 1, highest_rank)
        )
        return Sides(anchors(rank_before, rank_after), wider, has_before, has_after)
