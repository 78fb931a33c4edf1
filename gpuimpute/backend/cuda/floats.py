"""A host matrix of floats goes up once, in blocks, and only its fills come back."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.base import Backend
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cuda.launcher import Kernels
from gpuimpute.backend.cuda.tables import count_cells
from gpuimpute.backend.types import FARTHEST, Array, ArrayModule, Scales

_CELL_NS = 3  # the rough time in which the host copies or tests one cell


def _block_rows(raw: np.ndarray, budget: int) -> int:
    return max(1, budget // (32 * raw.shape[1]))


def encode_floats(
    kernels: Kernels, raw: np.ndarray, scales: Scales, out: Array, budget: int
) -> np.ndarray:
    xp = kernels.xp
    sources, columns, offsets, factors = map(xp.asarray, scales[:4])
    n_infinite, step = xp.zeros(len(sources), np.int64), _block_rows(raw, budget)
    for first in range(0, len(raw), step):
        part = raw[first : first + step]
        # A frame holds its columns apart. The GPU turns them faster than the host would.
        block = (xp.asarray(part) if raw.flags.c_contiguous else xp.asarray(part.T).T)[:, sources]
        n_infinite += count_cells(kernels, xp.isinf(block))
        out[first : first + step, columns] = xp.clip(
            (block - offsets) * factors, -FARTHEST, FARTHEST
        )
    return xp.asnumpy(n_infinite) > 0


def take_cells(xp: ArrayModule, values: Array, wanted: np.ndarray) -> np.ndarray:
    """``values[wanted]`` on the host. The host's mask goes up as one bit for each cell."""
    packed = xp.asarray(np.packbits(wanted, bitorder="little"))
    bits = packed[:, None] & xp.asarray(1 << np.arange(8, dtype=np.uint8))
    return xp.asnumpy(values[(bits != 0).ravel()[: wanted.size].reshape(wanted.shape)])


def fill_floats(
    backend: Backend, raw: np.ndarray, scales: Scales, filled: Array, budget: int
) -> tuple[np.ndarray, np.ndarray]:
    xp, threads = backend.xp, Threads(backend.n_jobs)
    out, failed = np.empty_like(raw), np.zeros(raw.shape[1], bool)
    places = np.full(raw.shape[1], -1)
    places[scales.sources] = np.arange(len(scales.sources))
    columns, offsets, factors, lows, highs = (xp.asarray(part[places]) for part in scales[1:])
    step = _block_rows(raw, budget)
    for first in range(0, len(raw), step):
        rows = slice(first, first + step)
        fills = xp.clip(filled[rows][:, columns], lows, highs) / factors + offsets
        parts = [raw[rows], out[rows], np.broadcast_to(places >= 0, fills.shape), fills]
        if not out.flags.c_contiguous:  # The host then works along the columns.
            parts = [part.T for part in parts]
        if np.isnan(_copy_with_fills(xp, threads, *parts)).any():
            failed |= np.isnan(out[rows]).any(axis=0)
    return out, failed[scales.sources]


def _copy_with_fills(
    xp: ArrayModule,
    threads: Threads,
    raw: np.ndarray,
    out: np.ndarray,
    wanted: np.ndarray,
    fills: Array,
) -> np.ndarray:
    """Copy `raw` to `out` on all threads, with `fills` in its `wanted` gaps. Return those fills."""
    gaps, starts = np.empty(raw.shape, bool), np.zeros(len(raw) + 1, np.int64)

    def copy(first: int, last: int) -> None:
        lines = slice(first, last)
        out[lines] = raw[lines]
        gaps[lines] = np.isnan(out[lines]) & wanted[lines]
        starts[1:][lines] = gaps[lines].sum(axis=1)

    def put(first: int, last: int) -> None:
        out[first:last][gaps[first:last]] = found[starts[first] : starts[last]]

    threads.run(copy, len(raw), _CELL_NS * raw.shape[1])
    np.cumsum(starts, out=starts)
    found = take_cells(xp, fills, gaps)
    threads.run(put, len(raw), _CELL_NS * raw.shape[1])
    return found


def medians(kernels: Kernels, values: Array, cells: Array) -> Array:
    xp = kernels.xp
    ordered = xp.sort(xp.ascontiguousarray(xp.where(cells, values, np.inf).T), axis=1)
    columns, counts = xp.arange(len(ordered)), count_cells(kernels, cells)
    found = ordered[columns, (counts - 1) // 2] / 2 + ordered[columns, counts // 2] / 2
    return xp.where(counts > 0, found, np.nan)
