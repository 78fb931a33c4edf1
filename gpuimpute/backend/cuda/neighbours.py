"""Launchers for neighbours.cu. `Backend` says what each of them returns."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.compiler import constant
from gpuimpute.backend.cuda.launcher import BLOCK, Kernels
from gpuimpute.backend.runs import spans_within, starts_of
from gpuimpute.backend.types import Array, LeafIndex

SHARED_KEYS = 4096
"""The largest table of donors in shared memory: 32 KB, which leaves room for several blocks."""

_BYTES_PER_SORTED_KEY = 24
_MAX_SORTED_KEYS = 2**30


def index_leaves(
    kernels: Kernels, leaves: Array, offsets: Array, cap: int, budget: int
) -> LeafIndex:
    xp, (n_trees, n_rows) = kernels.xp, leaves.shape
    sizes = xp.zeros(int(offsets[-1]), np.int32)
    kernels.each("count_members", leaves.size, leaves, offsets, n_rows, leaves.size, sizes)
    uncapped_starts = starts_of(xp, sizes)
    starts = starts_of(xp, xp.minimum(sizes, int(min(cap, n_rows))))
    members = xp.empty(int(starts[-1]), np.int32)
    step = max(1, min(_MAX_SORTED_KEYS, budget // _BYTES_PER_SORTED_KEY) // max(n_rows, 1))
    for first in range(0, n_trees, step):
        part, part_offsets = leaves[first : first + step], offsets[first:]
        keys = xp.empty(part.size, np.int64)
        kernels.each("key_members", part.size, part, part_offsets, n_rows, part.size, keys)
        keys.sort()
        place = part_offsets, first, len(part), uncapped_starts, starts, members
        kernels.each("place_members", part.size, keys, part.size, *place)
    return LeafIndex(offsets, starts, members, n_rows)


def nearest(
    kernels: Kernels, leaves: Array, index: LeafIndex, k: int, by_size: bool, budget: int
) -> tuple[Array, Array]:
    rows, weights = (kernels.xp.empty((leaves.shape[1], int(k)), np.int32) for _ in range(2))
    _rank_donors(kernels, "find_nearest", leaves, index, by_size, budget, k, rows, weights)
    return rows, weights


def fill_nearest(
    kernels: Kernels,
    leaves: Array,
    index: LeafIndex,
    k: int,
    by_size: bool,
    donors: Array,
    n_levels: Array,
    wanted: Array,
    budget: int,
) -> Array:
    fills = kernels.xp.full(wanted.shape, np.nan)
    cells = donors, n_levels, wanted, wanted.any(axis=1), wanted.shape[1], fills
    _rank_donors(kernels, "fill_queries", leaves, index, by_size, budget, k, *cells)
    return fills


def _rank_donors(
    kernels: Kernels,
    kernel: str,
    leaves: Array,
    index: LeafIndex,
    by_size: bool,
    budget: int,
    *arguments: object,
) -> None:
    """Launch a kernel in which a block ranks one query's donors, with tables that hold any."""
    xp, (n_trees, n_queries) = kernels.xp, leaves.shape
    search = {
        "leaves": leaves,
        "offsets": index.offsets,
        "starts": index.starts,
        "members": index.members,
        "n_queries": n_queries,
        "n_donors": index.n_rows,
        "n_trees": n_trees,
        "by_size": bool(by_size),
    }
    most_mates = xp.zeros(1, np.int64)
    kernels.each("count_mates", n_queries, search, most_mates)
    size = table_size(min(int(most_mates[0]), index.n_rows))
    blocks, spill = kernels.blocks_for(n_queries, 1), None
    if size > SHARED_KEYS:
        blocks = min(blocks, max(1, budget // (8 * size)))
        spill = xp.empty((blocks, size), np.uint64)
    shared_size = min(size, SHARED_KEYS)
    tables = {"spill": spill, "spill_size": size, "shared_size": shared_size}
    kernels.launch(kernel, blocks, BLOCK, search, tables, *arguments, shared=8 * shared_size)


def table_size(n_donors: int) -> int:
    """Keys in a hash table that stays at most two thirds full."""
    return n_donors + n_donors // 2 + 1


def sum_leaf_mates(
    kernels: Kernels,
    leaves: Array,
    index: LeafIndex,
    by_size: bool,
    features: Array,
    budget: int,
) -> Array:
    xp, n_queries, width = kernels.xp, leaves.shape[1], features.shape[1]
    result = xp.zeros((n_queries, width))
    offsets = xp.asnumpy(index.offsets)
    for first, last in spans_within(offsets, budget // (8 * max(width, 1))):
        sums = xp.empty((int(offsets[last] - offsets[first]), width))
        members = index.starts[int(offsets[first]) :], index.members
        kernels.each(
            "sum_leaves", sums.size, *members, bool(by_size), features, width, sums.size, sums
        )
        trees = leaves[first:last], index.offsets[first:], last - first
        kernels.each("add_leaves", result.size, *trees, sums, n_queries, width, result)
        del sums
    return result


def count_shared(kernels: Kernels, leaves: Array) -> Array:
    n_trees, n_rows = leaves.shape
    counts = kernels.xp.empty((n_rows, n_rows), np.int32)
    n_strips = -(-n_rows // constant("ROWS_PER_THREAD")) * n_rows
    kernels.each("count_pairs", n_strips, leaves, n_trees, n_rows, n_strips, counts)
    return counts
