"""Measure runs of gaps, so that a user hears of fills that the stated error does not describe.

A run lasts from the reading before it to its last gap, or from its first gap to the reading after
it, whichever is longer. The rule `max_gap` measures it in the same way.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.models.order import Order

# Errors grow with the length of a gap, but slowly. Up to this many times the longest gap that was
# tested, the stated error is still a fair guide.
FAR_LONGER = 3
_FEWEST_ROWS = 10  # A shorter run is no outage, whatever was tested.
_SPANS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def longest_runs(order: Order, gaps: Array, counted: Array, limits: np.ndarray) -> np.ndarray:
    """Return how long each column's longest run lasts, or 0 if none is beyond its host `limits`.

    `gaps` and `counted` are (n, p) bool. A run of `gaps` is measured from its first counted cell to
    its last, so that a real gap does not cut a hidden run in two. If `limits` are positive, runs
    of a few rows are passed over.
    """
    backend, xp, longest = order.backend, order.backend.xp, np.zeros(gaps.shape[1])
    moments = order.moment[order.rows]
    times, groups = order.times[moments], order.group[moments]
    columns, places = xp.nonzero((counted & order.placed[:, None])[order.rows].T)
    if not len(places):
        return longest

    # Two cells are in one run if they share a column and a group, and no reading lies between them.
    n_readings = xp.cumsum(~gaps[order.rows], axis=0, dtype=np.int32)[places, columns]
    parts = [(key[1:] != key[:-1]) for key in (columns, groups[places], n_readings)]
    is_break, true = parts[0] | parts[1] | parts[2], xp.ones(1, bool)
    starts, ends = xp.concatenate([true, is_break]), xp.concatenate([is_break, true])
    first, last, columns = places[starts], places[ends], columns[starts]

    before = xp.maximum(first - 1, order.group_starts[groups[first]])
    after = xp.minimum(last + 1, order.group_starts[groups[last] + 1] - 1)
    lengths = xp.maximum(times[last] - times[before], times[after] - times[first])
    limit = backend.to_device(limits)[columns]
    is_long = (lengths > limit) & ((last - first + 1 >= _FEWEST_ROWS) | (limit < 0))
    np.maximum.at(longest, backend.to_host(columns[is_long]), backend.to_host(lengths[is_long]))
    return longest


def describe_length(length: float, in_seconds: bool) -> str:
    """A length of time for a message, such as "36 hours"."""
    if not in_seconds:
        return f"{length:,.6g} units of time"
    name, size = next((span for span in _SPANS if length >= 2 * span[1]), _SPANS[-1])
    return f"{length / size:,.0f} {name}" if length >= 2 else f"{length:.3g} seconds"
