"""Histogram gradient boosting with squared error, in the manner of LightGBM.

A tree is grown best first: the leaf whose split gains most is split next. A side with the residual
sum S over n rows scores S^2 / (n + penalty), and a split gains its sides' scores less its leaf's.
Ties go to the lower code, then the earlier column, then the older leaf.

Rows are never moved. Each has a byte that names its leaf, and a split tests a whole line of rows at
once. Only the smaller child's histogram is summed, since the other's is its parent's less that one.
A tree learns from the rows of its bag, but it moves the scores of all rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.lanes import (
    LANES,
    LINE,
    Vector,
    greatest,
    lane,
    lane_numbers,
    least,
    load,
    load_line,
    lowest_bit,
    mask_bits,
    reinterpret,
    store,
    transpose,
    where,
    zeros,
)
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cpu.trees import derive
from gpuimpute.backend.types import (
    ALWAYS_LEFT,
    BOOST_COLUMNS,
    BOOST_UNIT,
    CODE_SHIFT,
    COLUMN,
    COUNT_BITS,
    LEFT,
    N_CODES,
    RIGHT,
    RULE,
    BoostingPlan,
    Forest,
    boosted_forest,
)

_COUNT_MASK = 2**COUNT_BITS - 1
_HISTOGRAM = N_CODES * BOOST_COLUMNS  # entries: all columns' code 0, then their code 1, and so on
# Adding an integer below 2^51 to the bits of this number adds it to its value.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**52, 0x4338000000000000
_ZERO: Any = np.int64(0)  # With a literal 0, Numba would compile each callee twice.
_ROW_NS = 20  # the rough time of one row in one tree


class Rows(NamedTuple):
    """One thread's copy of the examples of an output. Each array is padded to whole lines."""

    codes: np.ndarray  # (n, BOOST_COLUMNS) uint8: the shuffled bins, whose top bits are the code
    by_column: np.ndarray  # the same, transposed
    leaves: np.ndarray  # (n,) uint8
    residuals: np.ndarray  # (n,) int32
    bag: np.ndarray  # (n / LINE,) int64: a bit for each row that the tree learns from
    listed: np.ndarray  # (n,) uint32: the rows of the bag in the leaf that is being summed


class Leaves(NamedTuple):
    """The growing tree. Leaves are numbered by age, and split k made leaf k on its right."""

    histograms: np.ndarray  # (leaves, _HISTOGRAM) int64: residual sums, above COUNT_BITS of count
    totals: np.ndarray  # int64, packed in the same way
    # Each leaf's best split: its gain, its column's place, its last code on the left, and the
    # packed total of its left side.
    gains: np.ndarray
    places: np.ndarray
    cuts: np.ndarray
    left_totals: np.ndarray
    ranks: np.ndarray  # each leaf's place from the left
    links: np.ndarray  # where in the flat `splits` the link to each leaf is
    splits: np.ndarray  # (leaves, 4) int32: nodes as in `Forest`, but with links by age
    steps: np.ndarray  # int32: what each leaf adds to its rows' scores


def boost(threads: Threads, bins: np.ndarray, plan: BoostingPlan) -> tuple[Forest, np.ndarray]:
    n_outputs, n_leaves = len(plan.seeds), plan.max_leaves
    nodes = np.empty((n_outputs, plan.n_trees, n_leaves, 4), np.int32)
    values = np.empty(nodes.shape[:3], np.float32)
    gains = np.zeros((n_outputs, BOOST_COLUMNS))
    most_rows = int((plan.ends - plan.starts).max())
    n_lines = most_rows // LINE + 1

    def scratch() -> tuple[Rows, Leaves]:
        rows = Rows(
            np.zeros((n_lines * LINE, BOOST_COLUMNS), np.uint8),
            # With an odd number of lines, the columns do not compete for the cache's sets.
            np.empty((BOOST_COLUMNS, (n_lines | 1) * LINE), np.uint8),
            np.empty(n_lines * LINE, np.uint8),
            np.empty(n_lines * LINE, np.int32),
            np.empty(n_lines, np.int64),
            np.empty((n_lines + 1) * LINE, np.uint32),
        )
        leaves = Leaves(
            histograms=np.empty((n_leaves, _HISTOGRAM), np.int64),
            totals=np.empty(n_leaves, np.int64),
            gains=np.empty(n_leaves),
            places=np.empty(n_leaves, np.int64),
            cuts=np.empty(n_leaves, np.int64),
            left_totals=np.empty(n_leaves, np.int64),
            ranks=np.empty(n_leaves, np.int64),
            links=np.empty(n_leaves, np.int64),
            splits=np.empty((n_leaves, 4), np.int32),
            steps=np.empty(n_leaves, np.int32),
        )
        return rows, leaves

    cost = _ROW_NS * plan.n_trees * (most_rows + 30 * n_leaves)
    threads.run(boost_outputs, n_outputs, cost, bins, plan, nodes, values, gains, scratch=scratch)
    return boosted_forest(nodes, values, np.asarray), gains


@inline
def _gather(bins: np.ndarray, plan: BoostingPlan, output: int, rows: Rows) -> int:
    """Copy the output's columns of its examples, shuffled by their rules. Count the columns."""
    examples, columns = plan.rows[plan.starts[output] : plan.ends[output]], plan.columns[output]
    width = 0
    for place in range(BOOST_COLUMNS):
        width += columns[place] >= 0
    for i in range(len(examples)):
        row = np.uint32(examples[i])
        for place in range(width):
            rows.codes[i, place] = bins[row, np.uint32(columns[place])]
    # A place that is not used has the factor 0, so all its rows have one code.
    factors, shifts = load(plan.factors[output], 0), load(plan.shifts[output], 0)
    for first in range(0, len(examples), LANES):
        for i in range(first, first + LANES):
            store(rows.codes, i * LANES, load(rows.codes, i * LANES) * factors + shifts)
        transpose(rows.codes[first:], rows.by_column, first, rows.by_column.shape[1])
    return width


@inline
def _draw_bag(tree_key: int, n_halvings: int, n_rows: int, bag: np.ndarray) -> None:
    """Each halving drops the rows whose bit is 0 in a hash of their 32 neighbours' number."""
    for line in range(n_rows // LINE + 1):
        bits = (1 << n_rows - line * LINE) - 1 if line == n_rows // LINE else -1
        for halving in range(n_halvings):
            key = derive(tree_key, halving)
            bits &= derive(key, 2 * line) | derive(key, 2 * line + 1) << 32
        bag[line] = bits


@inline
def _sum_histogram(leaf: int, n_rows: int, width: int, rows: Rows, histogram: np.ndarray) -> None:
    n_listed = np.uint64(0)
    for line in range(n_rows // LINE + 1):
        bits = mask_bits(load_line(rows.leaves, line * LINE) == leaf) & rows.bag[line]
        # Four rows are listed at a time, even where there are fewer, as a branch would cost more.
        while True:
            for _ in range(4):
                rows.listed[n_listed] = line * LINE + lowest_bit(bits | -(2**63))
                n_listed += np.uint64(bits != 0)
                bits &= bits - 1
            if not bits:
                break
    for entry in range(0, _HISTOGRAM, LANES):
        store(histogram, entry, zeros(np.int64))
    for i in range(n_listed):
        row = rows.listed[i]
        amount = (np.int64(rows.residuals[row]) << COUNT_BITS) + 1
        for first in range(0, BOOST_COLUMNS, 4):
            if first < width:
                for place in range(first, first + 4):
                    code = np.int64(rows.codes[row, place]) >> CODE_SHIFT
                    histogram[np.uint64(code * BOOST_COLUMNS + place)] += amount


@inline
def _as_floats(integers: Vector) -> Vector:
    """Convert exactly. Most CPUs have no instruction that does it for vectors of int64."""
    return reinterpret(integers + _ROUNDER_BITS, np.float64) - _ROUNDER


@inline
def _find_split(leaf: int, min_leaf: int, penalty: float, leaves: Leaves) -> None:
    histogram, total = leaves.histograms[leaf], leaves.totals[leaf]
    whole_sum, whole_count = float(total >> COUNT_BITS), float(total & _COUNT_MASK)
    leaves.gains[leaf] = 0.0
    if whole_count < 2 * min_leaf:
        return
    left, best_scores, best_cuts = zeros(np.int64), zeros(np.float64), zeros(np.float64)
    for code in range(N_CODES - 1):
        left = left + load(histogram, code * BOOST_COLUMNS)
        counts, sums = _as_floats(left & _COUNT_MASK), _as_floats(left >> COUNT_BITS)
        other_sums = sums - whole_sum
        sizes, other_sizes = counts + penalty, counts * -1.0 + (whole_count + penalty)
        scores = sums * sums * other_sizes + other_sums * other_sums * sizes
        scores = scores / (sizes * other_sizes)
        better = (scores > best_scores) & (counts >= min_leaf) & (counts <= whole_count - min_leaf)
        best_scores, best_cuts = where(better, scores, best_scores), where(better, code, best_cuts)
    best = greatest(best_scores)
    place = np.int64(least(where(best_scores == best, lane_numbers(), LANES)))
    cut, left_total = np.int64(lane(best_cuts, place)), 0
    for code in range(cut + 1):
        left_total += histogram[code * BOOST_COLUMNS + place]
    leaves.gains[leaf] = best - whole_sum * whole_sum / (whole_count + penalty)
    leaves.places[leaf], leaves.cuts[leaf], leaves.left_totals[leaf] = place, cut, left_total


@inline
def _split(plan: BoostingPlan, output: int, old: int, new: int, rows: Rows, leaves: Leaves) -> None:
    """Make the `new` leaf from the right side of the `old` one, which keeps the left."""
    place, cut = leaves.places[old], (leaves.cuts[old] + 1 << CODE_SHIFT) - 1
    column = rows.by_column[place]
    for at in range(0, plan.ends[output] - plan.starts[output], LINE):
        found = load_line(rows.leaves, at)
        store(rows.leaves, at, where((found == old) & (load_line(column, at) > cut), new, found))
    leaves.totals[new] = leaves.totals[old] - leaves.left_totals[old]
    leaves.totals[old] = leaves.left_totals[old]

    splits, link = leaves.splits, leaves.links[old]
    splits[link // 4, link % 4] = new
    splits[new, COLUMN] = plan.columns[output, place]
    splits[new, LEFT], splits[new, RIGHT] = ~old, ~new
    splits[new, RULE] = cut | plan.factors[output, place] << 8 | plan.shifts[output, place] << 16
    leaves.links[old], leaves.links[new] = 4 * new + LEFT, 4 * new + RIGHT
    for leaf in range(new):
        leaves.ranks[leaf] += leaves.ranks[leaf] > leaves.ranks[old]
    leaves.ranks[new] = leaves.ranks[old] + 1


@inline
def _grow_tree(
    plan: BoostingPlan, output: int, width: int, rows: Rows, leaves: Leaves, gains: np.ndarray
) -> int:
    """Grow one tree on the residuals, add its splits' gains to `gains`, and count its leaves."""
    n_rows, histograms = plan.ends[output] - plan.starts[output], leaves.histograms
    leaves.ranks[0], leaves.links[0] = 0, LEFT
    leaves.splits[0, COLUMN], leaves.splits[0, RULE], leaves.splits[0, LEFT] = 0, ALWAYS_LEFT, ~0
    # The leaves of the last split. At the root both are leaf 0.
    old = new = summed = _ZERO
    while True:
        _sum_histogram(summed, n_rows, width, rows, histograms[new])
        if new == 0:
            leaves.totals[0] = 0
            for code in range(N_CODES):
                leaves.totals[0] += histograms[0, code * BOOST_COLUMNS]
        else:
            for entry in range(0, _HISTOGRAM, LANES):
                smaller = load(histograms[new], entry)
                larger = load(histograms[old], entry) - smaller
                store(histograms[summed], entry, smaller)
                store(histograms[old + new - summed], entry, larger)
        for child in range(1 + (new > 0)):
            _find_split(new if child else old, plan.min_leaf, plan.penalty, leaves)

        old, new = _ZERO, new + 1
        for leaf in range(new):
            if leaves.gains[leaf] > leaves.gains[old]:
                old = leaf
        if leaves.gains[old] <= 0:
            return new
        gains[leaves.places[old]] += leaves.gains[old]
        _split(plan, output, old, new, rows, leaves)
        if new + 1 == plan.max_leaves:
            return new + 1
        is_smaller = leaves.totals[new] & _COUNT_MASK < leaves.totals[old] & _COUNT_MASK
        summed = new if is_smaller else old


@inline
def _write_tree(
    plan: BoostingPlan, n_leaves: int, leaves: Leaves, nodes: np.ndarray, values: np.ndarray
) -> None:
    """Set the leaves' steps, and write the tree with its leaves numbered from the left."""
    for leaf in range(n_leaves):
        total, slot = leaves.totals[leaf], leaves.ranks[leaf]
        size = (total & _COUNT_MASK) + plan.penalty
        leaves.steps[leaf] = np.int32(plan.rate * (total >> COUNT_BITS) / size)
        values[slot] = leaves.steps[leaf] / BOOST_UNIT
        nodes[slot, COLUMN] = leaves.splits[leaf, COLUMN]
        nodes[slot, RULE] = leaves.splits[leaf, RULE]
        for side in range(LEFT, RIGHT + 1):
            link = leaves.splits[leaf, side if leaf else LEFT]
            nodes[slot, side] = leaves.ranks[link] if link >= 0 else ~leaves.ranks[~link]
    for slot in range(n_leaves, plan.max_leaves):
        nodes[slot, COLUMN], nodes[slot, RULE], values[slot] = 0, ALWAYS_LEFT, 0
        nodes[slot, LEFT] = nodes[slot, RIGHT] = ~0


@kernel
def boost_outputs(
    first: int,
    last: int,
    bins: np.ndarray,
    plan: BoostingPlan,
    nodes: np.ndarray,
    values: np.ndarray,
    gains: np.ndarray,
    rows: Rows,
    leaves: Leaves,
) -> None:
    for output in range(first, last):
        start, end = plan.starts[output], plan.ends[output]
        targets, scores = plan.targets[start:end], plan.scores[start:end]
        low, high = plan.lows[output], plan.highs[output]
        width = _gather(bins, plan, output, rows)
        for tree in range(plan.n_trees):
            for i in range(len(scores)):
                rows.residuals[i] = targets[i] - min(max(scores[i], low), high)
                rows.leaves[i] = 0
            tree_key = derive(np.int64(plan.seeds[output]), tree)
            _draw_bag(tree_key, plan.halvings[output], len(scores), rows.bag)
            n_leaves = _grow_tree(plan, output, width, rows, leaves, gains[output])
            _write_tree(plan, n_leaves, leaves, nodes[output, tree], values[output, tree])
            for i in range(len(scores)):
                scores[i] += leaves.steps[rows.leaves[i]]
