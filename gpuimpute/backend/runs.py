"""Runs of items that lie one after another in a flat array."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuimpute.backend.types import Array, ArrayModule


def starts_of(xp: ArrayModule, sizes: Array) -> Array:
    """Return where runs of the given sizes start, and where the last one ends, as int64."""
    starts = xp.zeros(len(sizes) + 1, np.int64)
    starts[1:] = xp.cumsum(sizes, dtype=np.int64)
    return starts


def spans_within(starts: np.ndarray, room: int) -> Iterator[tuple[int, int]]:
    """Yield (first, last) groups of runs that fit in `room`. A run that is too long goes alone."""
    first = 0
    while first < len(starts) - 1:
        last = max(first + 1, int(np.searchsorted(starts, starts[first] + room, "right")) - 1)
        yield first, last
        first = last
