"""The random splitter: one random cut in each column, scored 16 columns at a time.

For the column at place d of the forest's list, with h = draw d of the node:

- an unordered column's bins are shuffled, by factor ``h & 255 | 1`` and shift ``h >> 8 & 255``;
- the cut is ``low + ((h >> 16) * (high - low) >> 16)``, from the node's range of those bins;
- its ticket is ``mix(h) >> 16``, and it is a candidate when ticket < max_features * 65536 // q.

The candidate with the highest score wins; ties go to the lower ticket, then to the earlier place.
If no candidate is valid, the valid column with the lowest ticket is taken.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cpu.compiler import inline
from gpuimpute.backend.cpu.lanes import (
    LANES,
    Vector,
    convert,
    greatest,
    lane,
    lane_numbers,
    least,
    load,
    store,
    where,
    zeros,
)
from gpuimpute.backend.cpu.samples import GROUP_MASK, NO_SPLIT, Node, row_of, weight_of
from gpuimpute.backend.cpu.trees import FIRST_DRAW, MULTIPLIER_A, MULTIPLIER_B, STEP


@inline
def _mix(words: Vector) -> Vector:
    words = (words ^ words >> 16) * MULTIPLIER_A
    words = (words ^ words >> 15) * MULTIPLIER_B
    return words ^ words >> 16


@inline
def _shuffled(bins: np.ndarray, item: int, block: int, factor: Vector, shift: Vector) -> Vector:
    values = convert(load(bins, row_of(item) * bins.shape[1] + block), np.uint16)
    return (values * factor + shift) & 255


@inline
def _score_numbers(
    node: Node, bins: np.ndarray, block: int, factor: Vector, shift: Vector, cut: Vector
) -> tuple[Vector, Vector]:
    weights, sums = zeros(np.int32), zeros(np.int64)
    for i in range(len(node.items)):
        item = node.items[i]
        left = _shuffled(bins, item, block, factor, shift) <= cut
        weights = where(left, weights + weight_of(item), weights)
        sums = where(left, sums + weight_of(item) * node.targets[i], sums)
    on_left = convert(weights, np.float64)
    on_right = convert(zeros(np.int32) + node.weight - weights, np.float64)
    excess = convert(sums, np.float64) - on_left * (node.target_sum / node.weight)
    return weights, excess * excess / (on_left * on_right)


@inline
def _score_classes(
    node: Node,
    bins: np.ndarray,
    block: int,
    factor: Vector,
    shift: Vector,
    cut: Vector,
    counts: np.ndarray,
) -> tuple[Vector, Vector]:
    for i in range(len(node.items)):
        item = node.items[i]
        left = _shuffled(bins, item, block, factor, shift) <= cut
        place = (node.targets[i] & GROUP_MASK) * LANES
        so_far = load(counts, place)
        store(counts, place, where(left, so_far + weight_of(item), so_far))
    weights, left_squares, right_squares = zeros(np.int32), zeros(np.float64), zeros(np.float64)
    for group in node.groups:
        count = load(counts, group * LANES)
        store(counts, group * LANES, zeros(np.int32))
        weights = weights + count
        in_left = convert(count, np.float64)
        in_right = in_left - node.group_weights[group]
        left_squares = left_squares + in_left * in_left
        right_squares = right_squares + in_right * in_right
    on_right = convert(zeros(np.int32) + node.weight - weights, np.float64)
    return weights, left_squares / convert(weights, np.float64) + right_squares / on_right


@inline
def split_random(
    node: Node,
    bins: np.ndarray,
    unordered: np.ndarray,
    ticket_limit: int,
    min_leaf: int,
    counts: np.ndarray,
) -> tuple[int, int]:
    """Return the chosen column's place in the forest's list (-1 for none), and the rule.

    `bins` and `unordered` hold the forest's columns alone, padded with zeros to whole vectors.
    `counts` is (SPLIT_CLASSES * LANES,) int32, zero on entry and on return.
    """
    best_score, best_ticket, best_place, best_rule = NO_SPLIT, 0, -1, 0
    for block in range(0, bins.shape[1], LANES):
        draws = _mix((lane_numbers() + (block + FIRST_DRAW + 1)) * STEP + node.key)
        shuffles = load(unordered, block) > 0
        factor = convert(where(shuffles, draws & 255 | 1, 1), np.uint16)
        shift = convert(where(shuffles, draws >> 8 & 255, 0), np.uint16)

        low, high = zeros(np.uint16) + 255, zeros(np.uint16)
        for item in node.items:
            values = _shuffled(bins, item, block, factor, shift)
            low = where(values < low, values, low)
            high = where(values > high, values, high)
        cut = low + convert((draws >> 16) * convert(high - low, np.uint32) >> 16, np.uint16)

        if len(node.groups):
            on_left, scores = _score_classes(node, bins, block, factor, shift, cut, counts)
        else:
            on_left, scores = _score_numbers(node, bins, block, factor, shift, cut)
        tickets = _mix(draws) >> 16
        scores = where(tickets < ticket_limit, scores, -1.0)
        valid = (on_left >= min_leaf) & (on_left <= node.weight - min_leaf)
        scores = where(valid, scores, NO_SPLIT)

        score = greatest(scores)
        winner = int(least(where(scores == score, tickets << 4 | lane_numbers(), 1 << 20)))
        ticket, number = winner >> 4, winner & 15
        if score > best_score or (score == best_score and ticket < best_ticket):
            best_score, best_ticket, best_place = score, ticket, block + number
            rules = convert(cut | factor << 8, np.int32) | convert(shift, np.int32) << 16
            best_rule = lane(rules, number)
    return best_place, best_rule
