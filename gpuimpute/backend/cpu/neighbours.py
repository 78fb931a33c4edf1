"""From leaves to neighbours and to fills, through the inverted index. `Backend` has the rules."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cpu.trees import mix
from gpuimpute.backend.runs import starts_of
from gpuimpute.backend.types import LEAF_UNIT, NUMPY, LeafIndex

_LAST_ROW = 0x7FFFFFFF  # a donor's key is weight << 32 | _LAST_ROW - row: larger is closer
_LEAF_SUM_BYTES = 2**22  # leaf sums are read in no order, so they should stay in cache


class Index(NamedTuple):
    offsets: np.ndarray
    starts: np.ndarray
    members: np.ndarray
    by_size: bool


class SearchScratch(NamedTuple):
    weights: np.ndarray  # one for each donor; zero between queries
    keys: np.ndarray
    spans: np.ndarray  # the query's place in `members`, for each tree


def make_index(index: LeafIndex, by_size: bool) -> Index:
    return Index(index.offsets, index.starts, index.members, bool(by_size))


def make_scratch(index: LeafIndex) -> SearchScratch:
    return SearchScratch(
        np.zeros(index.n_rows, np.int32),
        np.empty(index.n_rows + 1, np.int64),
        np.empty((len(index.offsets) - 1, 2), np.int64),
    )


def index_leaves(threads: Threads, leaves: np.ndarray, offsets: np.ndarray, cap: int) -> LeafIndex:
    n_trees, n_rows = leaves.shape
    sizes = np.zeros(offsets[-1], np.int32)
    threads.run(count_members, n_trees, 2 * n_rows, leaves, offsets, sizes)
    starts = starts_of(NUMPY, np.minimum(sizes, min(cap, n_rows)))
    index = LeafIndex(offsets, starts, np.empty(starts[-1], np.int32), n_rows)
    most_leaves = np.diff(offsets).max()
    threads.run(
        place_members,
        n_trees,
        5 * n_rows,
        leaves,
        sizes,
        make_index(index, False),
        scratch=lambda: (np.empty(most_leaves, np.int32), np.empty(n_rows, np.int32)),
    )
    return index


def nearest(
    threads: Threads, leaves: np.ndarray, index: LeafIndex, k: int, by_size: bool
) -> tuple[np.ndarray, np.ndarray]:
    n_trees, n_queries = leaves.shape
    rows, weights = np.full((n_queries, k), -1, np.int32), np.zeros((n_queries, k), np.int32)
    threads.run(
        find_nearest,
        n_queries,
        100 * n_trees,
        leaves,
        make_index(index, by_size),
        rows,
        weights,
        scratch=lambda: (make_scratch(index),),
    )
    return rows, weights


def fill_nearest(
    threads: Threads,
    leaves: np.ndarray,
    index: LeafIndex,
    k: int,
    by_size: bool,
    donors: np.ndarray,
    n_levels: np.ndarray,
    wanted: np.ndarray,
) -> np.ndarray:
    fills = np.full(wanted.shape, np.nan)
    threads.run(
        fill_queries,
        len(wanted),
        100 * len(leaves),
        leaves,
        make_index(index, by_size),
        int(k),
        donors,
        n_levels,
        wanted,
        fills,
        scratch=lambda: (
            make_scratch(index),
            np.empty((index.n_rows, 2), np.int32),
            np.zeros(n_levels.max(), np.int64),
        ),
    )
    return fills


def sum_leaf_mates(
    threads: Threads,
    leaves: np.ndarray,
    index: LeafIndex,
    by_size: bool,
    features: np.ndarray,
    budget: int,
) -> np.ndarray:
    (n_trees, n_queries), width = leaves.shape, features.shape[1]
    result = np.zeros((n_queries, width))
    most_leaves = int(np.diff(index.offsets).max())
    step = max(1, min(budget, _LEAF_SUM_BYTES) // (8 * max(width, 1) * most_leaves))
    sums = np.empty((step * most_leaves, width))
    for first in range(0, n_trees, step):
        offsets = index.offsets[first : first + step + 1]
        threads.run(
            sum_leaves,
            int(offsets[-1] - offsets[0]),
            width * (1 + index.n_rows // most_leaves) // 4,
            make_index(index, by_size),
            offsets[0],
            features,
            sums,
        )
        threads.run(
            add_leaves,
            n_queries,
            step * width // 4,
            leaves[first : first + step],
            offsets - offsets[0],
            sums,
            result,
        )
    return result


def count_shared(threads: Threads, leaves: np.ndarray) -> np.ndarray:
    n_rows = leaves.shape[1]
    counts = np.zeros((n_rows, n_rows), np.int32)
    threads.run(count_pairs, n_rows, leaves.size // 8, leaves, counts)
    return counts


@kernel
def count_members(
    first: int, last: int, leaves: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> None:
    for tree in range(first, last):
        own = sizes[offsets[tree] :]
        for leaf in leaves[tree]:
            if leaf >= 0:
                own[leaf] += 1


@kernel
def place_members(
    first: int,
    last: int,
    leaves: np.ndarray,
    sizes: np.ndarray,
    index: Index,
    ends: np.ndarray,
    by_leaf: np.ndarray,
) -> None:
    for tree in range(first, last):
        offset, n_leaves = index.offsets[tree], index.offsets[tree + 1] - index.offsets[tree]
        total = 0
        for leaf in range(n_leaves):
            ends[leaf] = total
            total += sizes[offset + leaf]
        for row in range(leaves.shape[1]):
            leaf = leaves[tree, row]
            if leaf >= 0:
                by_leaf[ends[leaf]] = row
                ends[leaf] += 1
        for leaf in range(n_leaves):
            size, start = sizes[offset + leaf], index.starts[offset + leaf]
            kept = index.starts[offset + leaf + 1] - start
            for j in range(kept):
                rank = j if kept == size else (j * size + mix(tree) % size) // kept
                index.members[start + j] = by_leaf[ends[leaf] - size + rank]


@inline
def _sift(heap: np.ndarray, size: int, place: int) -> None:
    """Move a key down a max-heap. The key at `size` must not exceed any in the heap."""
    key = heap[place]
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += heap[child + 1] > heap[child]
        if heap[child] <= key:
            break
        heap[place], place = heap[child], child
    heap[place] = key


@inline
def _pop(heap: np.ndarray, size: int) -> tuple[int, int]:
    """Take the closest donor from a heap of `size` keys; return its row and weight."""
    key, heap[0] = heap[0], heap[size - 1]
    heap[size - 1] = 0
    _sift(heap, size - 1, 0)
    return _LAST_ROW - (key & _LAST_ROW), key >> 32


@inline
def _gather(leaves: np.ndarray, index: Index, scratch: SearchScratch) -> np.int64:
    """Make a heap of one query's leaf-mates in `scratch.keys`; return their number."""
    weights, keys, spans = scratch
    # A loop of its own, so that these cache misses overlap.
    for tree in range(len(leaves)):
        slot = index.offsets[tree] + max(leaves[tree], 0)
        spans[tree, 0], spans[tree, 1] = (
            index.starts[slot],
            index.starts[slot + (leaves[tree] >= 0)],
        )
    size = np.uint64(0)
    for tree in range(len(leaves)):
        members = index.members[spans[tree, 0] : spans[tree, 1]]
        weight = max(1, LEAF_UNIT // max(len(members), 1)) if index.by_size else 1
        for member in members:
            row = np.uint32(member)
            keys[size] = row
            size += np.uint64(weights[row] == 0)
            weights[row] += weight
    for i in range(size):
        donor = keys[i] & _LAST_ROW
        keys[i], weights[donor] = np.int64(weights[donor]) << 32 | _LAST_ROW - donor, 0
    keys[size] = 0
    for place in range(np.int64(size) // 2 - 1, -1, -1):
        _sift(keys, np.int64(size), place)
    return np.int64(size)


@kernel
def find_nearest(
    first: int,
    last: int,
    leaves: np.ndarray,
    index: Index,
    rows: np.ndarray,
    weights: np.ndarray,
    scratch: SearchScratch,
) -> None:
    for query in range(first, last):
        size = _gather(leaves[:, query], index, scratch)
        for rank in range(min(size, rows.shape[1])):
            rows[query, rank], weights[query, rank] = _pop(scratch.keys, size - rank)


@kernel
def fill_queries(
    first: int,
    last: int,
    leaves: np.ndarray,
    index: Index,
    k: int,
    donors: np.ndarray,
    n_levels: np.ndarray,
    wanted: np.ndarray,
    fills: np.ndarray,
    scratch: SearchScratch,
    ranked: np.ndarray,
    votes: np.ndarray,
) -> None:
    """`ranked` takes (row, weight) pairs as they leave the heap; `votes` is zero between cells."""
    for query in range(first, last):
        size, n_ranked = -1, 0
        for column in range(wanted.shape[1]):
            if not wanted[query, column]:
                continue
            if size < 0:
                size = _gather(leaves[:, query], index, scratch)
            rank, n_used, total, total_weight, winner = 0, 0, 0.0, 0, 0
            while rank < size and n_used < k:
                if rank == n_ranked:
                    ranked[rank, 0], ranked[rank, 1] = _pop(scratch.keys, size - rank)
                    n_ranked += 1
                value, weight = donors[ranked[rank, 0], column], ranked[rank, 1]
                rank += 1
                observed = value == value
                n_used += observed
                total_weight += weight * observed
                total += weight * (value if observed else 0.0)
                if n_levels[column] and observed:
                    level = int(value)
                    votes[level] += weight
                    if (votes[level], -level) > (votes[winner], -winner):
                        winner = level
            if n_used:
                fills[query, column] = winner if n_levels[column] else total / total_weight
            for used in range(rank if n_levels[column] else 0):
                value = donors[ranked[used, 0], column]
                if value == value:
                    votes[int(value)] = 0


@kernel
def sum_leaves(
    first: int, last: int, index: Index, base: int, features: np.ndarray, sums: np.ndarray
) -> None:
    """Sum the features in each leaf. Row i of `sums` is slot ``base + i``."""
    for i in range(first, last):
        members = index.members[index.starts[base + i] : index.starts[base + i + 1]]
        own = sums[i]
        for j in range(len(own)):
            own[j] = 0.0
        for member in members:
            for j in range(len(own)):
                own[j] += features[member, j]
        if index.by_size and len(members):
            for j in range(len(own)):
                own[j] /= len(members)


@kernel
def add_leaves(
    first: int,
    last: int,
    leaves: np.ndarray,
    offsets: np.ndarray,
    sums: np.ndarray,
    result: np.ndarray,
) -> None:
    for block in range(first, last, 256):
        for tree in range(len(leaves)):
            for query in range(block, min(block + 256, last)):
                if leaves[tree, query] >= 0:
                    own, leaf_sum = result[query], sums[offsets[tree] + leaves[tree, query]]
                    for j in range(len(own)):
                        own[j] += leaf_sum[j]


@kernel
def count_pairs(first: int, last: int, leaves: np.ndarray, counts: np.ndarray) -> None:
    for row in range(first, last):
        own = counts[row]
        for tree in range(len(leaves)):
            others, leaf = leaves[tree], leaves[tree, row]
            for other in range(len(others) * (leaf >= 0)):
                own[other] += others[other] == leaf
