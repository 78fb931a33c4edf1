"""The movement that all groups share: the sum of their standardised readings at each time.

The sums are whole numbers, so those of the pieces of a table add up exactly to those of the whole.
A table can therefore be filled a few groups at a time, with the same result as all at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import NUMPY, Array, ArrayModule
from gpuimpute.models.keyed import UNIT, as_whole_numbers, spans
from gpuimpute.models.order import Order


@dataclass(frozen=True)
class TimeTotals:
    """The sums and counts of p columns at T times."""

    times: Array  # (T,) float64, ascending. The last is infinite, and collects rows without a key.
    sums: Array  # (T, p) int64, in parts of `UNIT`
    counts: Array  # (T, p) int64

    @classmethod
    def of(cls, order: Order, scores: Array) -> TimeTotals:
        """Add up the (M, p) `scores` of the moments in `order`."""
        xp = order.backend.xp
        counts = (~xp.isnan(scores)).astype(np.int64)
        return _add_by_time(xp, _times(order), as_whole_numbers(xp, scores), counts)

    @staticmethod
    def merge(pieces: Sequence[TimeTotals]) -> TimeTotals:
        """Combine the totals of several pieces of a table, on the host."""
        parts = zip(*((piece.times, piece.sums, piece.counts) for piece in pieces), strict=True)
        return _add_by_time(NUMPY, *map(np.concatenate, parts))

    def mean_of_others(self, order: Order, moments: Array, own: Array) -> Array:
        """Return the (m, p) means at the times of `moments`, without their `own` scores, or NaN."""
        xp, times = order.backend.xp, _times(order, moments)
        places = xp.searchsorted(self.times, times)
        sums = (self.sums[places] - as_whole_numbers(xp, own)) / UNIT
        counts = self.counts[places] - ~xp.isnan(own)
        has_others = (counts > 0) & ~xp.isinf(times)[:, None]
        return xp.where(has_others, sums / xp.maximum(counts, 1), np.nan)


def _times(order: Order, moments: Array | slice = slice(None)) -> Array:
    has_keys = order.has_keys[order.group[moments]]
    return order.backend.xp.where(has_keys, order.times[moments], np.inf)


def _add_by_time(xp: ArrayModule, times: Array, sums: Array, counts: Array) -> TimeTotals:
    by_time = xp.argsort(times, kind="stable")
    distinct = xp.unique(xp.concatenate([times, xp.full(1, np.inf)]))
    first, stop = spans(xp, times[by_time], distinct)

    def add(terms: Array) -> Array:
        running = xp.cumsum(xp.pad(terms[by_time], ((1, 0), (0, 0))), axis=0)
        return running[stop] - running[first]

    return TimeTotals(distinct, add(sums), add(counts))
