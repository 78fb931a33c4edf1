"""Grow trees depth first, straight into the flat format of `Forest`.

A row's weight in a tree is its weight in the forest times the number of times it is drawn. A node
is a leaf when its targets are all equal, its depth is `max_depth`, its weight is under `min_split`
or under twice `min_leaf`, or no column has a valid split.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.lanes import LANES, load, lowest_bit, reverse, store, zeros
from gpuimpute.backend.cpu.samples import (
    CLASS_SHIFT,
    GROUP_MASK,
    Node,
    row_of,
    weight_of,
)
from gpuimpute.backend.cpu.split_best import Histogram, split_best
from gpuimpute.backend.cpu.split_random import Tallies, split_random
from gpuimpute.backend.cpu.trees import (
    BAG_STREAM,
    CLASS_STREAM,
    NODE_STREAM,
    derive,
    goes_left,
    in_subset,
    times_drawn,
)
from gpuimpute.backend.types import (
    ALWAYS_LEFT,
    COLUMN,
    LEFT,
    RIGHT,
    RULE,
    SPLIT_CLASSES,
    SUBSET_RULE,
    SUBSET_WORDS,
    TARGET_UNIT,
)

NOTHING, MEANS, SHARES, MEMBERS = range(4)

# A stack entry is a right child that waits, with its parent's node in the first fields. The parent
# gets its slot only when the leaves on its left are counted, which is when the entry is popped.
_PARENT, _END, _KEY, _DEPTH = range(3, 7)
STACK_FIELDS = 7
_WEIGHTS, _ROWS, _COLUMNS = range(3)
_ON_STACK = -1  # as a parent's slot: the parent is the entry on top of the stack


class Plan(NamedTuple):
    """The fields of a `Batch`, in types that Numba takes."""

    targets: np.ndarray
    weights: np.ndarray
    unordered: np.ndarray
    target_of: np.ndarray
    weights_of: np.ndarray
    n_classes: np.ndarray
    columns: np.ndarray
    max_features: np.ndarray
    min_leaf: np.ndarray
    min_split: np.ndarray
    seeds: np.ndarray
    bags: np.ndarray
    n_trees: int
    max_depth: int
    content: int


class Workspace(NamedTuple):
    """One thread's scratch arrays."""

    # What was gathered last: its row of `weights`, and the number of its rows and its columns.
    held: np.ndarray
    columns: np.ndarray
    rows: np.ndarray  # those of some weight
    runs: np.ndarray  # each one's first place in `columns`, its first column, and its step
    bins: np.ndarray  # of those rows and columns, with a line to spare
    unordered: np.ndarray
    items: np.ndarray  # (2, n): of the nodes at even and at odd depths
    targets: np.ndarray
    stack: np.ndarray
    stack_subsets: np.ndarray
    group_weights: np.ndarray
    groups: np.ndarray
    tallies: Tallies
    class_weights: np.ndarray  # zero between leaves


class Output(NamedTuple):
    """Buffers for finished trees; `used` counts their trees, slots and entries."""

    used: np.ndarray
    n_leaves: np.ndarray
    nodes: np.ndarray
    subsets: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    n_entries: np.ndarray
    leaf_weights: np.ndarray


@inline
def _list_runs(columns: np.ndarray, runs: np.ndarray) -> int:
    """Cut a list of columns into runs that count up or down by one, of a vector at most."""
    n_runs = place = 0
    while place < len(columns):
        step = -1 if place + 1 < len(columns) and columns[place + 1] < columns[place] else 1
        end, most = place + 1, min(place + LANES, len(columns))
        while end < most and columns[end] == columns[end - 1] + step:
            end += 1
        runs[n_runs, 0], runs[n_runs, 1], runs[n_runs, 2] = place, columns[place], step
        n_runs, place = n_runs + 1, end
    return n_runs


@inline
def _gather(bins: np.ndarray, plan: Plan, forest: int, work: Workspace) -> None:
    """List the forest's rows and copy their columns side by side, unless they are there already."""
    columns, weights = plan.columns[forest], plan.weights[plan.weights_of[forest]]
    n_columns, changed = 0, work.held[_WEIGHTS] != plan.weights_of[forest]
    for place in range(len(columns)):
        n_columns += columns[place] >= 0
        changed |= columns[place] != work.columns[place]
        work.columns[place] = columns[place]
        work.unordered[place] = columns[place] >= 0 and plan.unordered[columns[place]]
    if not changed:
        return
    n_rows = np.uint64(0)
    for row in range(len(weights)):
        work.rows[n_rows] = row
        n_rows += np.uint64(weights[row] > 0)
    work.held[_WEIGHTS], work.held[_ROWS] = plan.weights_of[forest], n_rows
    work.held[_COLUMNS] = n_columns
    runs = work.runs[: _list_runs(columns[:n_columns], work.runs)]
    # What a vector writes past its run is written over by the next run, the zeros, or the next row.
    for row in work.rows[:n_rows]:
        source, target = np.int64(row) * bins.shape[1], np.int64(row) * work.bins.shape[1]
        if source < LANES or source + bins.shape[1] + LANES > bins.size:
            for place in range(n_columns):
                work.bins[row, place] = bins[row, columns[place]]
        else:
            for run in range(len(runs)):
                place, start = target + runs[run, 0], source + runs[run, 1]
                if runs[run, 2] > 0:
                    store(work.bins, place, load(bins, start))
                else:
                    store(work.bins, place, reverse(load(bins, start - (LANES - 1))))
        store(work.bins, target + n_columns, zeros(np.uint8))


@inline
def _draw_bag(plan: Plan, forest: int, tree_key: int, work: Workspace) -> int:
    weights, targets = plan.weights[plan.weights_of[forest]], plan.targets[plan.target_of[forest]]
    bag_key, cuts = derive(tree_key, BAG_STREAM), plan.bags[forest]
    items, draws, drawn = work.items[0], work.items[1], work.targets[0]
    rows, size = work.rows[: work.held[_ROWS]], 0
    for i in range(len(rows)):
        draws[i] = times_drawn(bag_key, np.int64(rows[i]), cuts)
    for i in range(len(rows)):
        row, times = rows[i], draws[i]
        items[np.uint64(size)] = weights[row] * times << 32 | np.int64(row)
        drawn[np.uint64(size)] = targets[row]
        size += times > 0
    if plan.n_classes[forest]:
        class_key, hashed = derive(tree_key, CLASS_STREAM), plan.n_classes[forest] > SPLIT_CLASSES
        for i in range(size):
            label = drawn[i]
            group = derive(class_key, label) & GROUP_MASK if hashed else label
            drawn[i] = label << CLASS_SHIFT | group
    return size


@inline
def _describe(
    items: np.ndarray, targets: np.ndarray, key: int, classifies: bool, work: Workspace
) -> tuple[Node, bool]:
    """Sum up a node's rows, and tell whether its targets differ."""
    weight, target_sum, differences, present = 0, 0, 0, 0
    if classifies:
        for group in range(SPLIT_CLASSES):
            work.group_weights[group] = 0
        for i in range(len(items)):
            weight += weight_of(items[i])
            differences |= targets[i] ^ targets[0]
            work.group_weights[targets[i] & GROUP_MASK] += weight_of(items[i])
            present |= 1 << (targets[i] & GROUP_MASK)
    else:
        for i in range(len(items)):
            weight += weight_of(items[i])
            differences |= targets[i] ^ targets[0]
            target_sum += weight_of(items[i]) * targets[i]
    n_groups = 0
    while present:
        work.groups[n_groups] = lowest_bit(present)
        n_groups += 1
        present &= present - 1
    node = Node(items, targets, key, weight, target_sum, work.group_weights, work.groups[:n_groups])
    return node, differences != 0


@inline
def _partition(
    node: Node,
    column: np.ndarray,
    rule: int,
    subset: np.ndarray,
    items: np.ndarray,
    targets: np.ndarray,
) -> np.int64:
    """Copy the left child's rows to the front and the right's, backwards, to the end; count the
    former. Nothing branches on the data."""
    n_left, last = np.uint64(0), np.uint64(len(node.items) - 1)
    for i in range(len(node.items)):
        item, value = node.items[i], np.int64(column[row_of(node.items[i])])
        if rule == SUBSET_RULE:
            left = in_subset(subset, value)
        else:
            left = value <= rule & 255 if rule >> 8 == 1 else goes_left(rule, value)
        place = n_left + (last - np.uint64(i) & np.uint64(left) - np.uint64(1))
        items[place], targets[place] = item, node.targets[i]
        n_left += np.uint64(left)
    return np.int64(n_left)


@inline
def _write_leaf(node: Node, content: int, slot: int, work: Workspace, out: Output) -> None:
    first = end = out.used[2]
    if content == MEANS:
        out.values[end] = node.target_sum / node.weight / TARGET_UNIT
        end += 1
    elif content == MEMBERS:
        descends = row_of(node.items[0]) > row_of(node.items[-1]) if len(node.items) else False
        for i in range(len(node.items)):
            item = node.items[~i if descends else i]
            out.labels[end], out.values[end] = row_of(item), weight_of(item) / node.weight
            end += 1
    elif content == SHARES:
        for i in range(len(node.items)):
            label = node.targets[i] >> CLASS_SHIFT
            if work.class_weights[label] == 0:
                place = end
                while place > first and out.labels[place - 1] > label:
                    out.labels[place] = out.labels[place - 1]
                    place -= 1
                out.labels[place] = label
                end += 1
            work.class_weights[label] += weight_of(node.items[i])
        for entry in range(first, end):
            out.values[entry] = work.class_weights[out.labels[entry]] / node.weight
            work.class_weights[out.labels[entry]] = 0
    out.n_entries[slot], out.leaf_weights[slot], out.used[2] = end - first, node.weight, end


@inline
def _link(nodes: np.ndarray, stack: np.ndarray, top: int, parent: int, link: int) -> None:
    if parent == _ON_STACK:
        stack[top - 1, LEFT] = link
    else:
        nodes[parent, RIGHT] = link


@inline
def _grow_tree(
    plan: Plan,
    forest: int,
    tree: int,
    work: Workspace,
    histogram: Histogram | None,
    out: Output,
) -> int:
    """Append one tree to the output; return its number of leaves."""
    tree_key = derive(np.int64(plan.seeds[forest]), tree)
    min_leaf, max_features = np.int64(plan.min_leaf[forest]), np.int64(plan.max_features[forest])
    min_split = max(plan.min_split[forest], 2 * min_leaf)
    n_columns = work.held[_COLUMNS]
    ticket_limit = max_features * 65536 // max(n_columns, 1)
    stack, nodes, subsets = work.stack, out.nodes[out.used[1] :], out.subsets[out.used[1] :]
    nodes[0, COLUMN], nodes[0, RULE] = 0, ALWAYS_LEFT
    for word in range(SUBSET_WORDS if len(subsets) else 0):
        subsets[0, word] = 0

    start, end, key = 0, _draw_bag(plan, forest, tree_key, work), derive(tree_key, NODE_STREAM)
    depth, parent, top, n_leaves = 0, 0, 0, 0
    while True:
        items, targets = work.items[depth & 1][start:end], work.targets[depth & 1][start:end]
        node, varies = _describe(items, targets, key, plan.n_classes[forest] > 0, work)
        place, rule, subset = -1, 0, work.stack_subsets[top]
        if varies and depth < plan.max_depth and node.weight >= min_split:
            if histogram is None:
                place, rule = split_random(
                    node,
                    work.bins,
                    work.unordered[:n_columns],
                    ticket_limit,
                    min_leaf,
                    work.tallies,
                )
            else:
                place, rule = split_best(
                    node,
                    work.bins,
                    work.unordered,
                    n_columns,
                    max_features,
                    min_leaf,
                    histogram,
                    subset,
                )
        if place >= 0:
            depth += 1
            stack[top, COLUMN], stack[top, RULE] = work.columns[place], rule
            stack[top, _PARENT], stack[top, _END] = parent, end
            stack[top, _KEY], stack[top, _DEPTH] = derive(key, 1), depth
            top += 1
            items, targets = work.items[depth & 1][start:], work.targets[depth & 1][start:]
            end = start + _partition(node, work.bins[:, place], rule, subset, items, targets)
            key, parent = derive(key, 0), _ON_STACK
            continue

        _write_leaf(node, plan.content, out.used[1] + n_leaves, work, out)
        _link(nodes, stack, top, parent, ~n_leaves)
        n_leaves += 1
        if top == 0:
            nodes[0, LEFT] = nodes[0, RIGHT]
            return n_leaves
        top -= 1
        for field in (COLUMN, RULE, LEFT):
            nodes[n_leaves, field] = stack[top, field]
        for word in range(SUBSET_WORDS if len(subsets) else 0):
            by_subset = stack[top, RULE] == SUBSET_RULE
            subsets[n_leaves, word] = work.stack_subsets[top, word] if by_subset else 0
        _link(nodes, stack, top, stack[top, _PARENT], n_leaves)
        start, end, parent = end, stack[top, _END], n_leaves
        key, depth = stack[top, _KEY], stack[top, _DEPTH]


@kernel
def grow_trees(
    bins: np.ndarray,
    plan: Plan,
    first: int,
    last: int,
    work: Workspace,
    histogram: Histogram | None,
    out: Output,
) -> None:
    """Grow the batch's trees from `first` up to `last`, or until the next one might not fit.

    Without a `histogram` the splits are random. Numba then leaves the other splitter uncompiled.
    """
    for tree in range(first, last):
        if max(out.used[1], out.used[2]) + max(len(bins), 1) > len(out.nodes):
            break
        forest, number = divmod(tree, plan.n_trees)
        if tree == first or number == 0:
            _gather(bins, plan, forest, work)
        n_leaves = _grow_tree(plan, forest, number, work, histogram, out)
        out.n_leaves[out.used[0]] = n_leaves
        out.used[0] += 1
        out.used[1] += n_leaves
