"""The best splitter: every cut of a few random columns, scored from histograms.

Draw d picks place ``draw * q >> 32`` of the forest's q columns, or the next place not yet picked.
After `max_features` draws, drawing goes on only until one column has a valid split. Ties go to
the earlier draw, then to the earlier cut. A threshold lies midway between the occupied bins on
its two sides. The levels of an unordered column are ranked by their mean target (for classes,
their share of the node's heaviest group), then by bin, and cut in that order; levels absent from
the node follow the heavier child, the left one on a tie.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline
from gpuimpute.backend.cpu.lanes import lowest_bit, nonzero_bits
from gpuimpute.backend.cpu.samples import GROUP_MASK, Node, row_of, weight_of
from gpuimpute.backend.cpu.trees import FIRST_DRAW, derive
from gpuimpute.backend.types import N_BINS, SPLIT_CLASSES, SUBSET_RULE, SUBSET_WORDS


class Histogram(NamedTuple):
    """One thread's scratch space. `sums`, `occupied` and `picked` are zero between nodes."""

    sums: np.ndarray  # a bin's weight and target sum, or its weight in each group
    occupied: np.ndarray
    order: np.ndarray  # the occupied bins, in the order in which they are cut
    ranks: np.ndarray
    left: np.ndarray  # the weight of each group left of the cut
    picked: np.ndarray
    picks: np.ndarray
    entropies: np.ndarray  # `entropy_table`, or empty for another criterion


def make_histogram(n_columns: int, entropies: np.ndarray) -> Histogram:
    return Histogram(
        sums=np.zeros(N_BINS * SPLIT_CLASSES, np.int64),
        occupied=np.zeros(N_BINS, np.uint8),
        order=np.zeros(N_BINS, np.uint8),
        ranks=np.zeros(N_BINS, np.float64),
        left=np.zeros(SPLIT_CLASSES, np.int64),
        picked=np.zeros(n_columns, np.uint8),
        picks=np.zeros(n_columns, np.uint32),
        entropies=entropies,
    )


@inline
def _tally(node: Node, column: np.ndarray, stride: int, histogram: Histogram) -> int:
    """Fill the histogram and list its occupied bins; return their number."""
    sums, occupied = histogram.sums, histogram.occupied
    if len(node.groups):
        for i in range(len(node.items)):
            value = column[row_of(node.items[i])]
            occupied[value] = 1
            sums[value * stride + (node.targets[i] & GROUP_MASK)] += weight_of(node.items[i])
    else:
        for i in range(len(node.items)):
            value = column[row_of(node.items[i])]
            occupied[value] = 1
            sums[value * 2] += weight_of(node.items[i])
            sums[value * 2 + 1] += weight_of(node.items[i]) * node.targets[i]
    n_occupied = 0
    for first in range(0, N_BINS, 64):
        bits = nonzero_bits(occupied, first)
        while bits:
            histogram.order[n_occupied & 255] = first + lowest_bit(bits)
            n_occupied += 1
            bits &= bits - 1
    for value in range(N_BINS):
        occupied[value] = 0
    return n_occupied


@inline
def _rank_levels(node: Node, order: np.ndarray, stride: int, histogram: Histogram) -> None:
    sums, ranks = histogram.sums, histogram.ranks
    heaviest = 0
    for group in node.groups:
        if node.group_weights[group] > node.group_weights[heaviest]:
            heaviest = group
    for i in range(len(order)):
        value = order[i]
        if len(node.groups):
            weight = 0
            for group in node.groups:
                weight += sums[value * stride + group]
            rank = sums[value * stride + heaviest] / weight
        else:
            rank = sums[value * 2 + 1] / sums[value * 2]
        place = i
        while place > 0 and ranks[place - 1] > rank:
            ranks[place], order[place] = ranks[place - 1], order[place - 1]
            place -= 1
        ranks[place], order[place] = rank, value


@inline
def _scan(
    node: Node, order: np.ndarray, stride: int, min_leaf: int, histogram: Histogram
) -> tuple[float, int, int]:
    """Empty the histogram; return the best score, and the bins and weight left of that cut."""
    sums, left, entropies = histogram.sums, histogram.left, histogram.entropies
    best_score, best_count, best_weight = -np.inf, 0, 0
    on_left, left_sum = 0, 0
    mean = node.target_sum / node.weight
    for group in node.groups:
        left[group] = 0
    for i in range(len(order)):
        first = order[i] * stride
        left_purity, right_purity = 0, 0
        if len(node.groups) == 0:
            on_left += sums[first]
            left_sum += sums[first + 1]
            sums[first], sums[first + 1] = 0, 0
        for group in node.groups:
            on_left += sums[first + group]
            in_left = left[group] + sums[first + group]
            in_right = node.group_weights[group] - in_left
            left[group], sums[first + group] = in_left, 0
            if len(entropies):
                left_purity += entropies[in_left] + entropies[in_right]
            else:
                left_purity += in_left * in_left
                right_purity += in_right * in_right
        on_right = node.weight - on_left
        if on_left < min_leaf or on_right < min_leaf:
            continue
        if len(node.groups) == 0:
            excess = float(left_sum) - on_left * mean
            score = excess * excess / (float(on_left) * float(on_right))
        elif len(entropies):
            score = float(left_purity - entropies[on_left] - entropies[on_right])
        else:
            score = left_purity / on_left + right_purity / on_right
        if score > best_score:
            best_score, best_count, best_weight = score, i + 1, on_left
    return best_score, best_count, best_weight


@inline
def _write_subset(order: np.ndarray, count: int, absent_go_left: bool, subset: np.ndarray) -> None:
    for word in range(SUBSET_WORDS):
        subset[word] = 0xFFFFFFFF if absent_go_left else 0
    for value in order[count:] if absent_go_left else order[:count]:
        subset[value >> 5] ^= 1 << (value & 31)


@inline
def split_best(
    node: Node,
    bins: np.ndarray,
    unordered: np.ndarray,
    n_columns: int,
    max_features: int,
    min_leaf: int,
    histogram: Histogram,
    subset: np.ndarray,
) -> tuple[int, int]:
    """Return the chosen column's place in the forest's list (-1 for none), and the rule.

    `bins` and `unordered` hold the forest's columns alone. A subset rule is written to `subset`.
    """
    stride = (node.groups[len(node.groups) - 1] + 1) & 63 if len(node.groups) else 2
    best_score, best_place, best_rule = -np.inf, -1, 0
    n_picked = 0
    while n_picked < n_columns and (n_picked < max_features or best_place < 0):
        place = derive(node.key, FIRST_DRAW + n_picked) * n_columns >> 32
        while histogram.picked[place]:
            place = place + 1 if place + 1 < n_columns else 0
        histogram.picked[place] = 1
        histogram.picks[n_picked] = place
        n_picked += 1

        order = histogram.order[: _tally(node, bins[:, place], stride, histogram)]
        if unordered[place]:
            _rank_levels(node, order, stride, histogram)
        score, count, on_left = _scan(node, order, stride, min_leaf, histogram)
        if score > best_score:
            best_score, best_place = score, place
            if unordered[place]:
                best_rule = SUBSET_RULE
                _write_subset(order, count, 2 * on_left >= node.weight, subset)
            else:
                best_rule = (order[count - 1] + (order[count] - 1)) >> 1 | 1 << 8
    for i in range(n_picked):
        histogram.picked[histogram.picks[i]] = 0
    return best_place, best_rule
