"""Put values into bins, and send binned rows down trees."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cpu.trees import BAG_STREAM, derive, goes_left, in_subset
from gpuimpute.backend.types import COLUMN, LEFT, RULE, SUBSET_RULE, Batch, Forest

BLOCK = 2048  # rows that descend together; their state stays in the first-level cache
_DESCENT_NS = 25  # the rough time of one row in one tree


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
        scratch=lambda: (np.empty(BLOCK, np.int64),),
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
        scratch=lambda: (np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int32)),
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
def _descend(
    trees: Trees,
    tree: int,
    bins: np.ndarray,
    rows: np.ndarray,
    active: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """Write the leaf of each of `rows`, or -1 where the tree drew the row.

    All rows take one step at a time. Their loads overlap and nothing branches on the data, which
    is several times as fast as following one row down.
    """
    nodes, subsets = trees.nodes[trees.offsets[tree] :], trees.subsets[trees.offsets[tree] :]
    n_active = np.uint64(0)
    if len(trees.seeds):
        forest, number = divmod(tree, trees.n_trees)
        bag_key = derive(derive(np.int64(trees.seeds[forest]), number), BAG_STREAM)
        weights, cut = trees.weights[trees.weights_of[forest]], trees.bags[forest, 0]
        for i in range(len(rows)):
            leaves[i], active[n_active] = -1, i
            n_active += np.uint64((weights[rows[i]] == 0) | (derive(bag_key, rows[i]) < cut))
    else:
        for i in range(len(rows)):
            active[i] = i
        n_active = np.uint64(len(rows))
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


@kernel
def apply_trees(
    first: int,
    last: int,
    trees: Trees,
    bins: np.ndarray,
    rows: np.ndarray,
    result: np.ndarray,
    active: np.ndarray,
) -> None:
    """Find the leaves of all rows in the trees from `first` up to `last`."""
    for tree in range(first, last):
        for start in range(0, len(rows), BLOCK):
            _descend(trees, tree, bins, rows[start : start + BLOCK], active, result[tree][start:])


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
    active: np.ndarray,
    leaves: np.ndarray,
) -> None:
    """Add the leaves of the queries from `first` up to `last` to `result`; count the `answers`."""
    for forest in range(len(row_offsets) - 1):
        begin, end = max(first, row_offsets[forest]), min(last, row_offsets[forest + 1])
        for tree in range(forest * trees.n_trees, (forest + 1) * trees.n_trees * (begin < end)):
            offset = trees.offsets[tree]
            for start in range(begin, end, BLOCK):
                block = rows[start : min(start + BLOCK, end)]
                sums, counts = result[start:], answers[start:]
                _descend(trees, tree, bins, block, active, leaves)
                if len(trees.entry_offsets) == 0:
                    means = trees.values[offset:]
                    for i in range(len(block) * (means[0] == means[0])):
                        answered = leaves[i] >= 0
                        sums[i, 0] += means[np.uint32(max(leaves[i], 0))] * np.float32(answered)
                        counts[i] += answered
                    continue
                entry_offsets = trees.entry_offsets[offset:]
                for i in range(len(block)):
                    if leaves[i] >= 0:
                        low, high = entry_offsets[leaves[i]], entry_offsets[leaves[i] + 1]
                        for entry in range(low, high):
                            sums[i, trees.labels[entry]] += trees.values[entry]
                        counts[i] += high > low
