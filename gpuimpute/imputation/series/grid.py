"""Place the moments of a table on an even grid of times, as an autoregression needs them.

A few absent times in a row become empty slots of the grid. After a longer pause the series starts
a new *segment*, which owes nothing to the one before. The grid therefore grows with the rows, and
not with the time that they span.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.models.keyed import Totals, spans
from gpuimpute.models.order import Order

_LONGEST_STEP = 4  # in usual steps; it bridges a long weekend, and bounds the empty slots
_EVEN_SHARE = 0.7  # of the steps, which must be near the usual one for a series to count as even
_STANDARD_ERRORS = 4  # Chance passes this in about one column of a thousand.
_SAMPLE = 2**14  # moments that go to the host for a decision


class TimeGrid(NamedTuple):
    """T slots, in segments that follow each other."""

    slots: Array  # the slot of each time that was placed
    ages: Array  # (T,): the number of earlier slots in each slot's segment


def place_on_grid(
    xp: ArrayModule, times: Array, series: Array, step: float, longest_segment: int
) -> TimeGrid:
    """Place `times`, which ascend within each run of equal `series`."""
    steps = xp.rint(xp.clip((times[1:] - times[:-1]) / step, 1, _LONGEST_STEP + 1))
    continues = (series[1:] == series[:-1]) & (steps <= _LONGEST_STEP)
    zero = xp.zeros(1, np.int64)
    slots = xp.cumsum(xp.concatenate([zero, xp.where(continues, steps, 1).astype(np.int64)]))
    starts = xp.concatenate([zero, slots[1:][~continues]])
    every_slot = xp.arange(int(slots[-1]) + 1)
    ages = every_slot - starts[xp.searchsorted(starts, every_slot, side="right") - 1]
    return TimeGrid(slots, ages % longest_segment)


def is_evenly_spaced(order: Order) -> bool:
    """Whether most rows have a time of their own, one usual step after the one before."""
    if not order.timed or len(order.times) < 0.9 * len(order.rows):
        return False
    some = slice(_SAMPLE)
    times, groups = (
        order.backend.to_host(order.times[some]),
        order.backend.to_host(order.group[some]),
    )
    steps = np.diff(times)[np.diff(groups) == 0] / order.step
    return len(steps) > 0 and np.mean(np.abs(steps - 1) < 0.25) >= _EVEN_SHARE


def moment_means(order: Order, values: Array) -> Array:
    """Return the (M, p) means of each moment's observed cells in (n, p) `values`, or NaN."""
    if not order.has_repeats:
        return values[order.rows]
    xp, totals = order.backend.xp, Totals(order.backend, values[order.rows])
    sums, counts = totals.over((order.starts[:-1], order.starts[1:]))
    # A lone row keeps its exact value, so that it does not matter whether others have repeats.
    is_alone = (order.starts[1:] - order.starts[:-1] == 1)[:, None]
    means = xp.where(counts > 0, sums / xp.maximum(counts, 1), np.nan)
    return xp.where(is_alone, values[order.rows[order.starts[:-1]]], means)


def has_shared_movements(order: Order, values: Array, columns: np.ndarray) -> bool:
    """Whether groups rise and fall at the same times, in one of the bool `columns` of `values`.

    Each reading's direction of change is compared with the sum of the other groups' directions at
    that time. For independent groups the products have the mean 0, and a variance that follows from
    the number of pairs. The answer is no where other groups may not be looked at.
    """
    backend, xp = order.backend, order.backend.xp
    later = xp.nonzero(order.group[1:] == order.group[:-1])[0] + 1
    if not (order.look_ahead and order.n_groups > 1 and len(later) and columns.any()):
        return False
    values = moment_means(order, values[:, backend.to_device(np.flatnonzero(columns))])
    later = later[xp.argsort(order.times[later], kind="stable")]
    times = order.times[later]
    directions = xp.sign(values[later] - values[later - 1])
    totals, sizes = Totals(backend, directions), Totals(backend, xp.abs(directions))
    same_time = spans(xp, times, xp.unique(times)[:_SAMPLE])
    sums, counts = (backend.to_host(part) for part in totals.over(same_time))
    squares = backend.to_host(sizes.over(same_time)[0])
    # A trend that all groups share is no sign that one can stand in for another.
    drift = sums.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    squares = squares - 2 * drift * sums + counts * drift**2
    sums = sums - drift * counts
    products = (sums**2 - squares).sum(axis=0)
    variances = (2 * squares**2 * (1 - 1 / np.maximum(counts, 1))).sum(axis=0)
    return bool((products > _STANDARD_ERRORS * np.sqrt(variances) + 1e-9).any())
