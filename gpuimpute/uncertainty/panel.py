"""Rows that belong together: the groups of a table, and their order in time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuimpute.table.keys import NO_GROUP, RowKeys

# A column is constant within groups if chance alone would have shown this many exceptions.
_LEAST_EXCEPTIONS = 5


class Round(NamedTuple):
    """Gaps that can be drawn at once, and how many places away their known neighbours are."""

    rows: np.ndarray  # (g,)
    reach: np.ndarray  # (g, 2): back and ahead in time; 0 for no neighbour


@dataclass(frozen=True)
class Panel:
    """All on the host. Without groups, the whole table is one."""

    groups: np.ndarray  # (n,) int64 codes from 0, all in use
    times: np.ndarray | None  # (n,) float64; a row with NaN has no neighbours

    @classmethod
    def of(cls, keys: RowKeys) -> Panel:
        """A row without a group is a group of its own."""
        hashes = np.where(keys.groups == NO_GROUP, 2 * np.arange(len(keys.groups)), keys.groups)
        return cls(np.unique(hashes, return_inverse=True)[1], keys.times)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows by group, then by time."""
        return np.lexsort((self.groups,) if self.times is None else (self.times, self.groups))

    @cached_property
    def starts(self) -> np.ndarray:
        """(n_groups + 1,): each group's first place in `order`."""
        return np.concatenate([[0], np.cumsum(np.bincount(self.groups))])

    @property
    def n_groups(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's place in `order`, and the first and last place of its series."""
        assert self.times is not None
        place, timed = np.argsort(self.order), ~np.isnan(self.times)
        first = self.starts[self.groups]
        last = first + np.bincount(self.groups[timed], minlength=self.n_groups)[self.groups] - 1
        return place, np.where(timed, first, place), np.where(timed, last, place)

    def first_rows(self, among: np.ndarray) -> np.ndarray:
        """(n_groups,): each group's first row of the (n,) bool `among`, or -1."""
        rows, first = np.flatnonzero(among)[::-1], np.full(self.n_groups, -1)
        first[self.groups[rows]] = rows
        return first

    def is_constant(self, column: np.ndarray) -> bool:
        """Whether the (n,) `column`, with NaN for gaps, describes groups and not single rows."""
        known = ~np.isnan(column)
        first = self.first_rows(known)
        if (column[known] != column[first[self.groups[known]]]).any():
            return False
        shares = np.unique(column[known], return_counts=True)[1] / known.sum()
        return bool((known.sum() - (first >= 0).sum()) * (1 - shares @ shares) >= _LEAST_EXCEPTIONS)

    def rounds(self, rows: np.ndarray) -> Iterator[Round]:
        """Order the gaps in `rows` so that each rests on cells that are known by then.

        Gaps that are redrawn from their next neighbours need L**2 passes to settle a run of L.
        Here the ends of a series come first, and then each run is halved again and again.
        """
        place, first, last = (each[rows] for each in self._places)
        known, waiting = np.ones(len(self.order), bool), np.ones(len(rows), bool)
        known[place] = False
        while waiting.any():
            anchors = np.concatenate([[-1], np.flatnonzero(known), [len(known)]])
            after = np.searchsorted(anchors, place)
            back = np.where(anchors[after - 1] >= first, place - anchors[after - 1], 0)
            ahead = np.where(anchors[after] <= last, anchors[after] - place, 0)
            level = np.frexp(np.where(waiting, back + ahead - 1, 0))[1]
            choices = (
                (place == first) & (ahead == 0),
                (place == first) | (place == last),
                (level == level.max()) & (back == (back + ahead) // 2),
            )
            now = next(choice & waiting for choice in choices if (choice & waiting).any())
            yield Round(rows[now], np.column_stack([back, ahead])[now])
            known[place[now]], waiting[now] = True, False

    def neighbours(self, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's (n, 2) neighbours at (n, 2) `reach`, and the later one's (n,) weight.

        A row with one neighbour has it twice, and a row with none has itself.
        """
        assert self.times is not None
        place, first, last = self._places
        before = self.order[np.maximum(place - reach[:, 0], first)]
        after = self.order[np.minimum(place + reach[:, 1], last)]
        rows = np.arange(len(place))
        before, after = (
            np.where(before == rows, after, before),
            np.where(after == rows, before, after),
        )
        span = self.times[after] - self.times[before]
        weight = np.divide(
            self.times - self.times[before], span, out=np.full(len(span), 0.5), where=span > 0
        )
        return np.column_stack([before, after]), weight
