"""Launchers for tables.cu."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.launcher import BLOCK, Kernels
from gpuimpute.backend.types import Array, StretchRule

_ROWS_A_THREAD = 64  # With fewer, the atomic additions would take longer than the counting.


def count_cells(kernels: Kernels, cells: Array) -> Array:
    """CuPy's own sum over the rows would give a tall table of 64 columns to just two blocks."""
    xp, (n_rows, n_columns) = kernels.xp, cells.shape
    most_strips = kernels.max_blocks * BLOCK // max(n_columns, 1)
    n_strips = max(1, min(n_rows // _ROWS_A_THREAD, most_strips))
    counts = xp.zeros(n_columns, np.int64)
    arguments = xp.ascontiguousarray(cells), cells.size, n_columns, n_strips, counts
    kernels.each("count_cells", n_strips * n_columns, *arguments)
    return counts


def find_stretches(kernels: Kernels, values: Array, gaps: Array, rule: StretchRule) -> np.ndarray:
    xp, (n_rows, n_columns) = kernels.xp, values.shape
    ordered = xp.sort(xp.ascontiguousarray(xp.where(gaps, np.inf, values).T), axis=1)
    n_gaps, found = count_cells(kernels, gaps), xp.empty((2, 2, n_columns))
    kernels.each("find_stretches", 2 * n_columns, ordered, n_gaps, n_rows, n_columns, *rule, found)
    return xp.asnumpy(found)


def random_words(kernels: Kernels, shape: tuple[int, int], seed: int) -> Array:
    words = kernels.xp.empty(shape, np.int64)
    kernels.each("random_words", words.size, seed << 32, words.size, words)
    return words
