"""The rows in order of group and time, and the nearest readings on either side of a cell."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.models.keyed import pick
from gpuimpute.table.keys import RowKeys

NOWHERE = 2**31  # a reach past the end of any series
_STEP_SAMPLE = 2**14


class Order:
    """A moment is the rows that share a group and a time. Without times, it is a whole group.

    A row that lacks a key is a group of its own. Arrays are int64 unless noted, on the device.

    Attributes
    ----------
    rows, places : (n,)
        The rows in order, and each row's place in that order.
    moment : (n,)
        Of each row.
    starts : (M + 1,)
        Each moment's first place.
    group, times : (M,)
        Of each moment. Times are float64.
    firsts : (G + 1,)
        Each group's first moment.
    hashes : (G,)
        Ascending, and even for a row that lacks a key.
    """

    def __init__(self, backend: Backend, keys: RowKeys) -> None:
        self.backend, self.keys, xp, n = backend, keys, backend.xp, len(keys.groups)
        self.timed, self.look_ahead = keys.times is not None, keys.look_ahead
        self.placed = backend.to_device(keys.placed)
        hashes = xp.where(self.placed, backend.to_device(keys.groups), 2 * xp.arange(n))
        times = xp.zeros(n)
        if keys.times is not None:
            times = xp.where(self.placed, backend.to_device(keys.times), 0.0)
        rows = xp.argsort(times, kind="stable")
        self.rows = rows = rows[xp.argsort(hashes[rows], kind="stable")]
        hashes, times, true = hashes[rows], times[rows], xp.ones(1, bool)
        new_group = xp.concatenate([true, hashes[1:] != hashes[:-1], true])
        new_moment = new_group | xp.concatenate([true, times[1:] != times[:-1], true])
        self.places = xp.empty(n, np.int64)
        self.places[rows] = xp.arange(n)
        self.moment = (xp.cumsum(new_moment) - 1)[self.places]
        self.starts = xp.nonzero(new_moment)[0]
        self.group = xp.cumsum(new_group[self.starts[:-1]]) - 1
        self.times = times[self.starts[:-1]]
        self.firsts = xp.nonzero(new_group[self.starts])[0]
        self.hashes = hashes[self.starts[self.firsts[:-1]]]

    @property
    def has_repeats(self) -> bool:
        return len(self.times) < len(self.rows)

    @cached_property
    def step(self) -> float:
        """The usual time between readings: the mean of those near the median, as months differ."""
        steps = (self.times[1:] - self.times[:-1])[self.group[1:] == self.group[:-1]]
        some = np.sort(self.backend.to_host(steps[:_STEP_SAMPLE]))
        if not len(some):
            return 1.0
        return float(some[np.abs(some / some[len(some) // 2] - 1) < 0.25].mean())

    def find(self, known: Array) -> Array:
        """(G,): each group's index in the ascending `known` hashes, or their number if absent."""
        xp = self.backend.xp
        places = xp.searchsorted(known, self.hashes)
        padded = xp.concatenate([known, xp.zeros(1, np.int64)])
        return xp.where(padded[places] == self.hashes, places, len(known))


class Anchors(NamedTuple):
    """Two moments for each of (m, p) cells. A cell with one has it twice; with none, its own."""

    before: Array
    after: Array
    weight: Array  # of the later, in the line between them

    def line(self, xp: Array, matrix: Array) -> Array:
        """Interpolate (M, p) `matrix`."""
        first = pick(xp, matrix, self.before)
        return first + (pick(xp, matrix, self.after) - first) * self.weight


class Sides(NamedTuple):
    """The readings around (m, p) cells."""

    near: Anchors
    next: Anchors  # one reading further out
    has_before: Array
    has_after: Array


class Seen:
    """Finds the moments at which each column has a reading, given as (M, p) bool."""

    def __init__(self, order: Order, seen: Array) -> None:
        self.order, xp = order, order.backend.xp
        first = xp.zeros((1, seen.shape[1]), np.int32)
        self.ranks = xp.cumsum(xp.concatenate([first, seen]), axis=0, dtype=np.int32)
        self.moments = xp.concatenate([xp.nonzero(seen.T)[1].astype(np.int32), first[0, :1]])
        self.offsets = xp.cumsum(self.ranks[-1].astype(np.int64)) - self.ranks[-1]

    def sides(self, moments: Array, back: Array = 1, ahead: Array = 1) -> Sides:
        """The readings that are at least `back` moments before, and `ahead` moments after."""
        order, xp, own = self.order, self.order.backend.xp, moments[:, None]
        first, stop = order.firsts[order.group[moments]], order.firsts[order.group[moments] + 1]
        lowest, highest = self.ranks[first], self.ranks[stop] - 1
        before = pick(xp, self.ranks, xp.maximum(own - back + 1, first[:, None])) - 1
        after = pick(xp, self.ranks, xp.minimum(own + ahead, stop[:, None]))
        has_before, has_after = before >= lowest, (after <= highest) & order.look_ahead

        def anchors(before: Array, after: Array) -> Anchors:
            ranks = xp.where(has_before, before, after), xp.where(has_after, after, before)
            one, other = (
                xp.where(has_before | has_after, self.moments[self.offsets + rank], own)
                for rank in ranks
            )
            span = order.times[other] - order.times[one]
            elapsed = xp.where(span > 0, order.times[own] - order.times[one], 0.0)
            return Anchors(one, other, elapsed / xp.where(span > 0, span, 1.0))

        wider = anchors(xp.maximum(before - 1, lowest), xp.minimum(after + 1, highest))
        return Sides(anchors(before, after), wider, has_before, has_after)
