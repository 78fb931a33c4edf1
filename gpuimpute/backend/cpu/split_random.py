"""The random splitter: one random cut in each column, scored 16 columns at a time.

For the column at place d of the forest's list, with h = draw d of the node:

- an unordered column's bins are shuffled, by factor ``h & 255 | 1`` and shift ``h >> 8 & 255``;
- the cut is ``low + ((h >> 16) * (high - low) >> 16)``, from the node's range of those bins;
- its ticket is ``mix(h) >> 16``, and it is a candidate when ticket < max_features * 65536 // q.

The candidate with the highest score wins; ties go to the lower ticket, then to the earlier place.
If no candidate is valid, the valid column with the lowest ticket is taken.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline
from gpuimpute.backend.cpu.lanes import (
    LANES,
    LINE,
    Vector,
    convert,
    greatest,
    lane,
    lane_numbers,
    least,
    load,
    load_line,
    store,
    where,
    zeros,
)
from gpuimpute.backend.cpu.samples import GROUP_MASK, NO_SPLIT, Node, row_of, weight_of
from gpuimpute.backend.cpu.trees import FIRST_DRAW, MULTIPLIER_A, MULTIPLIER_B, STEP
from gpuimpute.backend.types import SPLIT_CLASSES

# In a node whose weight fits in these bits, one int64 adds up both weights and targets.
_WEIGHT_BITS = 13
_FEW_TICKETS = 65536 // 8  # with more, nearly every 16 columns hold a candidate


class Tallies(NamedTuple):
    """One thread's scratch space."""

    counts: np.ndarray  # the weight of each group that goes left; zero between nodes
    ranges: np.ndarray  # the lowest bins of a line of columns, and then the highest
    amounts: np.ndarray  # each sample's weighted target, above its weight


def make_tallies() -> Tallies:
    return Tallies(
        np.zeros(SPLIT_CLASSES * LANES, np.int32),
        np.empty(2 * LINE, np.uint8),
        np.empty(2**_WEIGHT_BITS, np.int64),
    )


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
def _find_ranges(node: Node, bins: np.ndarray, first: int, ranges: np.ndarray) -> None:
    """For a line of columns at once, as their bins lie."""
    low = high = load_line(bins, row_of(node.items[0]) * bins.shape[1] + first)
    for item in node.items:
        values = load_line(bins, row_of(item) * bins.shape[1] + first)
        low, high = where(values < low, values, low), where(values > high, values, high)
    store(ranges, 0, low)
    store(ranges, LINE, high)


@inline
def _sum_left(
    node: Node, bins: np.ndarray, block: int, factor: Vector, shift: Vector, cut: Vector
) -> tuple[Vector, Vector]:
    weights, sums = zeros(np.int32), zeros(np.int64)
    for i in range(len(node.items)):
        item = node.items[i]
        left = _shuffled(bins, item, block, factor, shift) <= cut
        weights = where(left, weights + weight_of(item), weights)
        sums = where(left, sums + weight_of(item) * node.targets[i], sums)
    return weights, sums


@inline
def _sum_left_packed(
    node: Node,
    bins: np.ndarray,
    block: int,
    factor: Vector,
    shift: Vector,
    cut: Vector,
    is_ordered: bool,
    amounts: np.ndarray,
) -> tuple[Vector, Vector]:
    """`_sum_left` in half the time, for a light node."""
    cuts, sums = convert(cut, np.uint8), zeros(np.int64)
    for i in range(len(node.items) * is_ordered):
        left = load(bins, row_of(node.items[i]) * bins.shape[1] + block) <= cuts
        sums = where(left, sums + amounts[i], sums)
    for i in range(len(node.items) * (not is_ordered)):
        left = _shuffled(bins, node.items[i], block, factor, shift) <= cut
        sums = where(left, sums + amounts[i], sums)
    return convert(sums & 2**_WEIGHT_BITS - 1, np.int32), sums >> _WEIGHT_BITS


@inline
def _score_numbers(node: Node, weights: Vector, sums: Vector) -> Vector:
    on_left = convert(weights, np.float64)
    on_right = convert(zeros(np.int32) + node.weight - weights, np.float64)
    excess = convert(sums, np.float64) - on_left * (node.target_sum / node.weight)
    return excess * excess / (on_left * on_right)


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
    tallies: Tallies,
) -> tuple[int, int]:
    """Return the chosen column's place in the forest's list (-1 for none), and the rule.

    `bins` and `unordered` hold the forest's columns alone, and zeros follow to fill a vector.
    A line can be read from any place in `bins`.
    """
    is_light, line = len(node.groups) == 0 and node.weight < 2**_WEIGHT_BITS, -LINE
    for i in range(len(node.items) * is_light):
        tallies.amounts[i] = weight_of(node.items[i]) * ((node.targets[i] << _WEIGHT_BITS) + 1)
    best_score, best_ticket, best_place, best_rule = NO_SPLIT, 0, -1, 0
    for block in range(0, len(unordered), LANES):
        draws = _mix((lane_numbers() + (block + FIRST_DRAW + 1)) * STEP + node.key)
        tickets = _mix(draws) >> 16
        # Columns that are no candidates can win only by a lower ticket than another such.
        rival = best_ticket if best_score < 0 else 0
        if (
            ticket_limit < _FEW_TICKETS
            and best_place >= 0
            and least(tickets) >= max(ticket_limit, rival)
        ):
            continue
        shuffles = load(unordered, block) > 0
        factor = convert(where(shuffles, draws & 255 | 1, 1), np.uint16)
        shift = convert(where(shuffles, draws >> 8 & 255, 0), np.uint16)

        is_ordered = greatest(load(unordered, block)) == 0
        if is_ordered:
            if block >= line + LINE:
                line = block
                _find_ranges(node, bins, line, tallies.ranges)
            low = convert(load(tallies.ranges, block - line), np.uint16)
            high = convert(load(tallies.ranges, block - line + LINE), np.uint16)
        else:
            low, high = zeros(np.uint16) + 255, zeros(np.uint16)
            for item in node.items:
                values = _shuffled(bins, item, block, factor, shift)
                low = where(values < low, values, low)
                high = where(values > high, values, high)
        cut = low + convert((draws >> 16) * convert(high - low, np.uint32) >> 16, np.uint16)

        if len(node.groups):
            on_left, scores = _score_classes(node, bins, block, factor, shift, cut, tallies.counts)
        else:
            if is_light:
                on_left, sums = _sum_left_packed(
                    node, bins, block, factor, shift, cut, is_ordered, tallies.amounts
                )
            else:
                on_left, sums = _sum_left(node, bins, block, factor, shift, cut)
            scores = _score_numbers(node, on_left, sums)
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
