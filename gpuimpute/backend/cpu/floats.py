"""Single passes over a whole matrix of floats, in either memory order: in, out, and medians."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuimpute.backend.cpu.compiler import kernel
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.types import FARTHEST, Scales

_STREAMS = 64  # columns that one pass over the rows copies out


def encode_floats(threads: Threads, raw: np.ndarray, scales: Scales, out: np.ndarray) -> np.ndarray:
    infinite = np.zeros(len(scales.sources), bool)
    threads.run(_encode, len(raw), 4 * raw.shape[1], raw, scales, out, infinite)
    return infinite


@kernel
def _encode(
    first: int, last: int, raw: np.ndarray, scales: Scales, out: np.ndarray, infinite: np.ndarray
) -> None:
    for i in range(np.uint64(first), np.uint64(last)):
        for k in range(np.uint64(len(scales.sources))):
            given = raw[i, np.uint64(scales.sources[k])]
            if abs(given) == np.inf:
                infinite[k] = True
            value = (given - scales.offsets[k]) * scales.factors[k]
            value = FARTHEST if value > FARTHEST else value
            out[i, np.uint64(scales.columns[k])] = -FARTHEST if value < -FARTHEST else value


def fill_floats(
    threads: Threads, raw: np.ndarray, scales: Scales, filled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    out = np.empty_like(raw) if len(scales.sources) == raw.shape[1] else raw.copy(order="K")
    failed = np.zeros(len(scales.sources), bool)
    threads.run(_fill, len(raw), 4 * raw.shape[1], raw, scales, filled, out, failed)
    return out, failed


@kernel
def _fill(
    first: int,
    last: int,
    raw: np.ndarray,
    scales: Scales,
    filled: np.ndarray,
    out: np.ndarray,
    failed: np.ndarray,
) -> None:
    for i in range(np.uint64(first), np.uint64(last)):
        for k in range(np.uint64(len(scales.sources))):
            source, fill = np.uint64(scales.sources[k]), filled[i, np.uint64(scales.columns[k])]
            given, low, high = raw[i, source], scales.lows[k], scales.highs[k]
            fill = low if fill < low else fill
            fill = (high if fill > high else fill) / scales.factors[k] + scales.offsets[k]
            # By bits, as a branch on the gaps would be mispredicted.
            mask = -np.int64(given != given)
            bits = np.float64(fill).view(np.int64) & mask | np.float64(given).view(np.int64) & ~mask
            out[i, source] = value = np.int64(bits).view(np.float64)
            if value != value:
                failed[k] = True


def medians(threads: Threads, values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    (n, p), found = values.shape, np.full(values.shape[1], np.nan)
    width = min(_STREAMS, -(-p // threads.count))

    def work(spans: Iterator[tuple[int, int]]) -> None:
        packed = np.empty((width, n + 8))
        for first in (line * width for span in spans for line in range(*span)):
            counts = np.zeros(min(width, p - first), np.int64)
            _pack(values, cells, first, packed, counts)
            for k in np.flatnonzero(counts):
                column, middle = packed[k, : counts[k]], counts[k] // 2
                column.partition(middle)
                found[first + k] = column[: middle + counts[k] % 2].max() / 2 + column[middle] / 2

    threads.share(work, -(-p // width), 10 * width * n)
    return found


@kernel
def _pack(
    values: np.ndarray, cells: np.ndarray, first: int, packed: np.ndarray, counts: np.ndarray
) -> None:
    for i in range(np.uint64(len(values))):
        for k in range(np.uint64(len(counts))):
            packed[k, np.uint64(counts[k])] = values[i, np.uint64(first) + k]
            counts[k] += cells[i, np.uint64(first) + k]
