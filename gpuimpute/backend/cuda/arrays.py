"""Small helpers that the launchers share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuimpute.backend.types import Array, Batch


def starts_of(xp: Any, sizes: Array) -> Array:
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


def bags_of(xp: Any, batch: Batch | None) -> dict[str, Any]:
    """Return the kernels' `Bags`. With no batch, no row is in bag."""
    if batch is None:
        return dict.fromkeys(("seeds", "cuts", "weights", "weights_of")) | {
            "n_rows": 0,
            "n_trees": 1,
        }
    return {
        "seeds": xp.asarray(batch.seeds),
        "cuts": xp.asarray(batch.bags),
        "weights": batch.weights,
        "weights_of": xp.asarray(batch.weights_of),
        "n_rows": batch.weights.shape[1],
        "n_trees": batch.n_trees,
    }
