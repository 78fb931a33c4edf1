"""Put values into bins, and send binned rows down trees."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.lanes import LANES, LINE, load, load_line, store, transpose, where
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cpu.trees import BAG_STREAM, derive, goes_left, in_subset
from gpuimpute.backend.types import COLUMN, LEFT, RIGHT, RULE, SUBSET_RULE, Batch, Forest

BLOCK = 2048  # rows that descend together; their state stays in the first-level cache
_DESCENT_NS = 25  # the rough time of one row in one tree
_GROUP_SLOTS = 2**15  # of trees that take each block in turn; they stay in the second-level cache
_SWEPT_COLUMNS = 256  # wider rows cost more to transpose than a sweep saves
_BRANCHES = 256  # that a byte tells apart


class Trees(NamedTuple):
    """A `Forest` and its bags, in types that Numba takes. No seeds means that no row is in bag."""

    n_trees: int
    offsets: np.ndarray
    nodes: np.ndarray
    subsets: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    entry_offsets: np.ndarray
    seeds: np.ndarray
    bags: np.ndarray
    weights: np.ndarray
    weights_of: np.ndarray


class Descent(NamedTuple):
    """One thread's scratch space for a block of rows."""

    tile: np.ndarray
    columns: np.ndarray  # the block's bins, transposed; no rows if they are too wide
    branches: np.ndarray  # of each row after a sweep
    links: np.ndarray  # where each branch leads
    queue: np.ndarray  # a branch, and the range of leaves under it
    active: np.ndarray  # link << 32 | place in the block, for the rows that are not at a leaf


def _make_descent(n_columns: int) -> Descent:
    return Descent(
        np.zeros((LANES, LANES), np.uint8),
        np.empty((n_columns + LANES if n_columns <= _SWEPT_COLUMNS else 0, BLOCK + LINE), np.uint8),
        np.empty(BLOCK, np.uint8),
        np.empty(_BRANCHES, np.int64),
        np.empty((2 * _BRANCHES, 3), np.int64),
        np.empty(BLOCK, np.int64),
    )


def make_trees(forest: Forest, batch: Batch | None) -> Trees:
    if batch is None:
        bags = (
            np.empty(0, np.uint32),
            np.empty((0, 0), np.int64),
            np.empty((0, 0), np.int32),
            np.empty(0, np.int32),
        )
    else:
        bags = (batch.seeds, batch.bags, batch.weights, batch.weights_of)
    return Trees._make([*(getattr(forest, name) for name in Trees._fields[: -len(bags)]), *bags])


def bin_values(
    threads: Threads, values: np.ndarray, edges: np.ndarray, gap_bins: np.ndarray
) -> np.ndarray:
    bins = np.empty(values.shape, np.uint8)
    cost = 5 * values.shape[1]
    threads.run(bin_rows, len(values), cost, values, edges, gap_bins, bins)
    return bins


def apply(
    threads: Threads, forest: Forest, bins: np.ndarray, out_of_bag: Batch | None
) -> np.ndarray:
    leaves = np.empty((len(forest.offsets) - 1, len(bins)), np.int32)
    threads.run(
        apply_trees,
        len(leaves),
        _DESCENT_NS * len(bins),
        make_trees(forest, out_of_bag),
        bins,
        np.arange(len(bins), dtype=np.int32),
        leaves,
        scratch=lambda: (_make_descent(bins.shape[1]),),
    )
    return leaves


def predict(
    threads: Threads,
    forest: Forest,
    bins: np.ndarray,
    rows: np.ndarray,
    row_offsets: np.ndarray,
    width: int,
    out_of_bag: Batch | None,
) -> np.ndarray:
    result, answers = np.zeros((len(rows), width)), np.zeros(len(rows), np.int32)
    threads.run(
        predict_queries,
        len(rows),
        _DESCENT_NS * forest.n_trees,
        make_trees(forest, out_of_bag),
        bins,
        rows,
        row_offsets,
        result,
        answers,
        scratch=lambda: (_make_descent(bins.shape[1]), np.empty(BLOCK, np.int32)),
    )
    result /= np.where(answers > 0, answers, np.nan)[:, None]
    return result


@kernel
def bin_rows(
    first: int,
    last: int,
    values: np.ndarray,
    edges: np.ndarray,
    gap_bins: np.ndarray,
    bins: np.ndarray,
) -> None:
    for block in range(first, last, 256):
        for column in range(values.shape[1]):
            cuts = edges[column]
            for row in range(block, min(block + 256, last)):
                value, below = values[row, column], 0
                for level in range(8):
                    step = 128 >> level
                    below += step * (cuts[(below + step - 1) & 255] < value)
                bins[row, column] = below if value == value else gap_bins[column]


@inline
def _transpose(bins: np.ndarray, rows: np.ndarray, own: Descent) -> None:
    width, step = bins.shape[1], own.columns.shape[1]
    for at in range(0, len(rows) if len(own.columns) else 0, LANES):
        for first in range(0, width, LANES):
            for i in range(min(LANES, len(rows) - at)):
                row = np.int64(rows[np.uint64(at + i)])
                if row * width + first + LANES <= bins.size:
                    store(own.tile, i * LANES, load(bins, row * width + first))
                else:
                    for column in range(first, width):
                        own.tile[i, column - first] = bins[row, column]
            transpose(own.tile, own.columns, first * step + at, step)


@inline
def _sweep(nodes: np.ndarray, n_rows: int, own: Descent) -> None:
    """Take a block through the top of a tree, testing each node on a line of rows at once.

    Most of those rows are elsewhere in the tree, yet it is the faster way while a few are here.
    """
    branches, links, queue = own.branches, own.links, own.queue
    for i in range(n_rows):
        branches[i] = 0
    links[0], queue[0, 0], queue[0, 1], queue[0, 2] = nodes[0, LEFT], 0, 0, len(nodes)
    # A node's share of the leaves stands for its share of the rows.
    few_leaves = len(nodes) * (3 + n_rows // 256) // n_rows
    head, n_branches = 0, 1
    while len(own.columns) and head < 2 * n_branches - 1 and n_branches < _BRANCHES:
        branch, low, high = queue[head, 0], queue[head, 1], queue[head, 2]
        head, slot = head + 1, links[branch]
        if slot < 0 or high - low <= few_leaves or nodes[slot, RULE] == SUBSET_RULE:
            continue
        column, rule = own.columns[nodes[slot, COLUMN]], nodes[slot, RULE]
        for at in range(0, n_rows, LINE):
            values, found = load_line(column, at), load_line(branches, at)
            if rule >> 8 != 1:
                values = values * (rule >> 8) + (rule >> 16)
            store(branches, at, where((found == branch) & (values > rule), n_branches, found))
        links[branch], links[n_branches] = nodes[slot, LEFT], nodes[slot, RIGHT]
        left, right = queue[2 * n_branches - 1], queue[2 * n_branches]
        left[0], left[1], left[2] = branch, low, slot
        right[0], right[1], right[2] = n_branches, slot, high
        n_branches += 1


@inline
def _descend(
    trees: Trees, tree: int, bins: np.ndarray, rows: np.ndarray, own: Descent, leaves: np.ndarray
) -> None:
    """Write the leaf of each of the transposed `rows`, or -1 where the tree drew the row.

    After the sweep, all rows take one step at a time. Their loads overlap and nothing branches on
    the data, which is several times as fast as following one row down.
    """
    first, last = trees.offsets[tree], trees.offsets[tree + 1]
    nodes, subsets, active = trees.nodes[first:last], trees.subsets[first:last], own.active
    _sweep(nodes, len(rows), own)
    for i in range(len(rows)):
        leaves[i] = ~own.links[own.branches[i]]
    if len(trees.seeds):
        forest, number = divmod(tree, trees.n_trees)
        bag_key = derive(derive(np.int64(trees.seeds[forest]), number), BAG_STREAM)
        weights, cut = trees.weights[trees.weights_of[forest]], trees.bags[forest, 0]
        for i in range(len(rows)):
            drawn = (weights[np.uint32(rows[i])] != 0) & (derive(bag_key, rows[i]) >= cut)
            leaves[i] |= -np.int32(drawn)
    n_active, lowest = np.uint64(0), np.int32(0)
    for i in range(len(rows)):
        lowest = min(lowest, leaves[i])
    for i in range(len(rows) * (lowest < -1)):
        active[n_active] = ~np.int64(leaves[i]) << 32 | i
        n_active += np.uint64(leaves[i] < -1)
    while n_active:
        n_still = np.uint64(0)
        for j in range(n_active):
            place, slot = np.uint32(active[j]), np.uint32(active[j] >> 32)
            value = np.int64(bins[np.uint32(rows[place]), np.uint32(nodes[slot, COLUMN])])
            rule = np.int64(nodes[slot, RULE])
            if len(subsets) and rule == SUBSET_RULE:
                left = in_subset(subsets[slot], value)
            else:
                left = goes_left(rule, value)
            link = np.int64(nodes[slot, LEFT + (not left)])
            leaves[place], active[n_still] = ~link, link << 32 | np.int64(place)
            n_still += np.uint64(link >= 0)
        n_active = n_still


@inline
def _end_of_group(trees: Trees, first: int, last: int) -> int:
    end = first + 1
    while end < last and trees.offsets[end + 1] - trees.offsets[first] <= _GROUP_SLOTS:
        end += 1
    return end


@inline
def _add_leaves(
    trees: Trees, tree: int, leaves: np.ndarray, sums: np.ndarray, counts: np.ndarray
) -> None:
    if len(trees.entry_offsets) == 0:
        means = trees.values[trees.offsets[tree] :]
        for i in range(len(leaves) * (means[0] == means[0])):
            answered = leaves[i] >= 0
            sums[i, 0] += means[np.uint32(max(leaves[i], 0))] * np.float32(answered)
            counts[i] += answered
        return
    entry_offsets = trees.entry_offsets[trees.offsets[tree] :]
    for i in range(len(leaves)):
        if leaves[i] >= 0:
            low, high = entry_offsets[leaves[i]], entry_offsets[leaves[i] + 1]
            for entry in range(low, high):
                sums[i, trees.labels[entry]] += trees.values[entry]
            counts[i] += high > low


@kernel
def apply_trees(
    first: int,
    last: int,
    trees: Trees,
    bins: np.ndarray,
    rows: np.ndarray,
    result: np.ndarray,
    own: Descent,
) -> None:
    """Find the leaves of all rows in the trees from `first` up to `last`."""
    while first < last:
        end = _end_of_group(trees, first, last)
        for start in range(0, len(rows), BLOCK):
            block = rows[start : start + BLOCK]
            _transpose(bins, block, own)
            for tree in range(first, end):
                _descend(trees, tree, bins, block, own, result[tree][start:])
        first = end


@kernel
def predict_queries(
    first: int,
    last: int,
    trees: Trees,
    bins: np.ndarray,
    rows: np.ndarray,
    row_offsets: np.ndarray,
    result: np.ndarray,
    answers: np.ndarray,
    own: Descent,
    leaves: np.ndarray,
) -> None:
    """Add the leaves of the queries from `first` up to `last` to `result`; count the `answers`."""
    for forest in range(len(row_offsets) - 1):
        begin, end = max(first, row_offsets[forest]), min(last, row_offsets[forest + 1])
        group, last_tree = forest * trees.n_trees, (forest + 1) * trees.n_trees
        while begin < end and group < last_tree:
            next_group = _end_of_group(trees, group, last_tree)
            for start in range(begin, end, BLOCK):
                block = rows[start : min(start + BLOCK, end)]
                _transpose(bins, block, own)
                for tree in range(group, next_group):
                    _descend(trees, tree, bins, block, own, leaves)
                    _add_leaves(trees, tree, leaves[: len(block)], result[start:], answers[start:])
            group = next_group
