"""Draw the gaps of a series in rounds, so that each gap rests on cells that are known by then.

If every gap were redrawn from its next neighbours, a run of L gaps would need about L**2 passes to
settle. Here the ends of a series come first. Then the middle of each run is drawn from the cells at
its two ends, and so on until the runs are used up, as in Levy's construction of a Brownian bridge.

Distances are counted in rows of the series. The *level* of a round is the number of binary digits
in the length of the runs that it halves, and each level has its own model.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.models.order import Order


class Round(NamedTuple):
    """Gaps that can be drawn at once."""

    rows: Array  # (g,)
    distances: Array  # (g, 2): back and ahead to the nearest known cell, or 0 if there is none
    sides: int  # on how many sides these gaps have a known cell
    level: int


class TimeNeighbours(NamedTuple):
    """Two rows for each of n rows. A row with one neighbour has it twice, and with none, itself."""

    before: Array
    after: Array
    weight: Array  # of the later one, in the straight line between the two


def usual_distances(sides: int, level: int) -> np.ndarray:
    """Return (r, 2) distances that gaps have in such a round, for when no real gap is at hand."""
    if sides == 1:
        lengths = np.unique(np.geomspace(max(2 ** (level - 2), 1), 2**level - 1, 8).astype(int))
        backwards = np.column_stack([lengths, 0 * lengths])
        return np.concatenate([backwards, backwards[:, ::-1]])
    lengths = np.unique(np.linspace(2 ** (level - 1), 2**level - 1, 8).astype(int))
    back = (lengths + 1) // 2
    return np.column_stack([back, lengths + 1 - back])


class Timeline:
    """The rows of `order`, seen as series that each have a first and a last place."""

    def __init__(self, order: Order) -> None:
        self.order, self.xp = order, order.backend.xp
        self.first = order.group_starts[order.group_of_row]
        self.last = order.group_starts[order.group_of_row + 1] - 1

    @property
    def longest(self) -> int:
        """The number of rows in the longest series."""
        return int((self.last - self.first).max()) + 1

    def rounds(self, rows: Array) -> Iterator[Round]:
        """Divide the gaps in `rows` into rounds, in the order in which they are to be drawn."""
        xp, places = self.xp, self.order.places
        known_by_place = xp.ones(len(places), bool)
        known_by_place[places[rows]] = False
        while len(rows):
            distances = self._distances(rows, known_by_place)
            now, sides, level = self._next_round(rows, distances)
            yield Round(rows[now], distances[now], sides, level)
            known_by_place[places[rows[now]]] = True
            rows = rows[~now]

    def _distances(self, rows: Array, known_by_place: Array) -> Array:
        """Return `Round.distances` for the gaps in `rows`. A place is a position in the order."""
        xp, place = self.xp, self.order.places[rows]
        # A place beyond each end gives every gap two anchors. One outside its series counts as 0.
        start, stop = xp.full(1, -1), xp.full(1, len(known_by_place))
        anchors = xp.concatenate([start, xp.flatnonzero(known_by_place), stop])
        following = xp.searchsorted(anchors, place)
        before, after = anchors[following - 1], anchors[following]
        back = xp.where(before >= self.first[rows], place - before, 0)
        ahead = xp.where(after <= self.last[rows], after - place, 0)
        return xp.stack([back, ahead], axis=1)

    def _next_round(self, rows: Array, distances: Array) -> tuple[Array, int, int]:
        """Return which of the waiting `rows` come next, and that round's sides and level."""
        place, back, ahead = self.order.places[rows], distances[:, 0], distances[:, 1]
        is_first, span = place == self.first[rows], back + ahead
        starts_empty_series = is_first & (span == 0)
        if starts_empty_series.any():
            return starts_empty_series, 0, 0
        is_end = is_first | (place == self.last[rows])
        if is_end.any():
            # Ends are few, so two levels share a model: distances 1, 2 to 7, 8 to 31, and so on.
            level = int(span[is_end].max()).bit_length() | 1
            return is_end & (span >= 2**level // 4), 1, level
        # A run's span is its length plus one. The middles of the longest runs come next.
        level = (int(span.max()) - 1).bit_length()
        return (span > 2 ** (level - 1)) & (back == span // 2), 2, level

    def neighbours(self, distances: Array) -> TimeNeighbours:
        """Return the rows at (n, 2) `distances` from each row, or as far as its series goes."""
        xp, order = self.xp, self.order
        before = order.rows[xp.maximum(order.places - distances[:, 0], self.first)]
        after = order.rows[xp.minimum(order.places + distances[:, 1], self.last)]
        own = xp.arange(len(before))
        before, after = (
            xp.where(before == own, after, before),
            xp.where(after == own, before, after),
        )
        times = order.times[order.moment]
        span = times[after] - times[before]
        weight = xp.where(span > 0, (times - times[before]) / xp.where(span > 0, span, 1.0), 0.5)
        return TimeNeighbours(before, after, weight)
