"""Steps over a whole table, in array operations. They define what `cuda/tables.cu` must give.

CuPy could run these functions too, but it would first compile a kernel for each operation in them.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.types import StretchRule

_LEAST_FOR_A_TAIL = 11  # With so many values, a column's tails hold at least one each.


def count_cells(threads: Threads, cells: np.ndarray) -> np.ndarray:
    return np.asarray(cells.sum(axis=0))


def find_stretches(
    threads: Threads, values: np.ndarray, gaps: np.ndarray, rule: StretchRule
) -> np.ndarray:
    ordered = np.sort(np.ascontiguousarray(np.where(gaps, np.inf, values).T), axis=1)
    counts = (~gaps).sum(axis=0)[:, None]
    columns, last = np.arange(len(ordered))[:, None], np.maximum(counts - 1, 0)
    tail_sizes = np.maximum((last * rule.tail_share).astype(np.int64), counts >= _LEAST_FOR_A_TAIL)
    # Each step of the walk is at this many places from the end.
    n_steps = max(int(len(values) * rule.tail_share), 1) + 1
    from_end = np.maximum(tail_sizes - np.arange(n_steps), 0)

    def walk(places: np.ndarray, opposite_place: np.ndarray) -> np.ndarray:
        steps = np.where(counts > 0, ordered[columns, places], 0.0)
        # The range of the rest runs from this step to where the opposite tail begins.
        ranges = np.abs(steps - np.where(counts > 0, ordered[columns, opposite_place], 0.0))
        jumps = np.abs(steps[:, 1:] - steps[:, :-1])
        is_far = (jumps > rule.n_ranges * ranges[:, :-1]) & (ranges[:, :-1] > 0)
        is_far &= (ranges[:, :1] > 0) | (from_end[:, :-1] <= rule.n_few)
        both_sides = steps[columns, is_far.argmax(axis=1)[:, None] + np.arange(2)]
        return np.where(is_far.any(axis=1), both_sides.T, np.nan)

    return np.stack([walk(from_end, last - tail_sizes), walk(last - from_end, tail_sizes)])


def random_words(threads: Threads, shape: tuple[int, int], seed: int) -> np.ndarray:
    words = np.arange(shape[0] * shape[1], dtype=np.uint64).reshape(shape)
    words += np.uint64(seed << 32)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words *= np.uint64(multiplier)
        words ^= words >> np.uint64(31)
    return (words >> np.uint64(32)).astype(np.int64)
