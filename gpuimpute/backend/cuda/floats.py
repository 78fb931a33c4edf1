"""A host matrix of floats goes up once, in blocks, and only its fills come back."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.types import FARTHEST, Array, ArrayModule, Scales


def _block_rows(raw: np.ndarray, budget: int) -> int:
    return max(1, budget // (32 * raw.shape[1]))


def encode_floats(
    xp: ArrayModule, raw: np.ndarray, scales: Scales, out: Array, budget: int
) -> np.ndarray:
    sources, columns, offsets, factors = map(xp.asarray, scales[:4])
    infinite, step = xp.zeros(len(sources), bool), _block_rows(raw, budget)
    for first in range(0, len(raw), step):
        part = raw[first : first + step]
        # A frame holds its columns apart. The GPU turns them faster than the host would.
        block = (xp.asarray(part) if raw.flags.c_contiguous else xp.asarray(part.T).T)[:, sources]
        infinite |= xp.isinf(block).any(axis=0)
        out[first : first + step, columns] = xp.clip(
            (block - offsets) * factors, -FARTHEST, FARTHEST
        )
    return xp.asnumpy(infinite)


def take_cells(xp: ArrayModule, values: Array, wanted: np.ndarray) -> np.ndarray:
    """``values[wanted]`` on the host. The host's mask goes up as one bit for each cell."""
    packed = xp.asarray(np.packbits(wanted, bitorder="little"))
    bits = packed[:, None] & xp.asarray(1 << np.arange(8, dtype=np.uint8))
    return xp.asnumpy(values[(bits != 0).ravel()[: wanted.size].reshape(wanted.shape)])


def fill_floats(
    xp: ArrayModule, raw: np.ndarray, scales: Scales, filled: Array, budget: int
) -> tuple[np.ndarray, np.ndarray]:
    out, failed = raw.copy(order="K"), np.zeros(raw.shape[1], bool)
    places = np.full(raw.shape[1], -1)
    places[scales.sources] = np.arange(len(scales.sources))
    columns, offsets, factors, lows, highs = (xp.asarray(part[places]) for part in scales[1:])
    step = _block_rows(raw, budget)
    for first in range(0, len(raw), step):
        block = out[first : first + step]
        fills = xp.clip(filled[first : first + step][:, columns], lows, highs) / factors + offsets
        gaps = np.isnan(block) & (places >= 0)
        cells = block
        if not out.flags.c_contiguous:
            cells, gaps, fills = block.T, gaps.T, fills.T
        cells[gaps] = found = take_cells(xp, fills, gaps)
        if np.isnan(found).any():
            failed |= np.isnan(block).any(axis=0)
    return out, failed[scales.sources]


def medians(xp: ArrayModule, values: Array, cells: Array) -> Array:
    ordered = xp.sort(xp.ascontiguousarray(xp.where(cells, values, np.inf).T), axis=1)
    columns, counts = xp.arange(len(ordered)), cells.sum(axis=0)
    found = ordered[columns, (counts - 1) // 2] / 2 + ordered[columns, counts // 2] / 2
    return xp.where(counts > 0, found, np.nan)
