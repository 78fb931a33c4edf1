"""The loops of multiple imputation: hashed random numbers, regression terms, and donors.

`cuda/draws.cu` holds their twins.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cpu.route import Trees, make_trees
from gpuimpute.backend.cpu.trees import derive, goes_left, in_subset
from gpuimpute.backend.types import (
    COLUMN,
    LEFT,
    RULE,
    SUBSET_RULE,
    TERM_LIMIT,
    TERM_UNIT,
    Forest,
    Terms,
)

_DESCENT_NS = 50  # the rough time of one row in one tree, or of one search
# Rows take each step of a descent or a search together, so that their waits for memory overlap.
_BLOCK = 256


def uniforms(threads: Threads, keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    result = np.empty((len(keys), len(positions)))
    threads.run(_hash_positions, len(positions), 2 * len(keys), keys, positions, result)
    return result


def evaluate_terms(
    threads: Threads, terms: Terms, tables: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    result = np.empty((tables.shape[1], rows.shape[1], terms.count))
    arguments = terms.columns, terms.levels, terms.centres, terms.factors, terms.products
    cost = 2 * tables.shape[1] * terms.count
    threads.run(_evaluate_rows, rows.shape[1], cost, *arguments, tables, rows, result)
    return result


def pick_members(
    threads: Threads, forest: Forest, bins: np.ndarray, chances: np.ndarray
) -> np.ndarray:
    members = np.empty(chances.shape, np.int64)
    cost = _DESCENT_NS * len(chances)
    arguments = make_trees(forest, None), bins, chances, members
    threads.run(
        _pick_rows, len(bins), cost, *arguments, scratch=lambda: (np.empty((3, _BLOCK), np.int64),)
    )
    return members


def search_sorted(threads: Threads, ascending: np.ndarray, values: np.ndarray) -> np.ndarray:
    places = np.zeros(values.size, np.int64)
    threads.run(_search_values, values.size, _DESCENT_NS, ascending, values.ravel(), places)
    return places.reshape(values.shape)


@kernel
def _hash_positions(
    first: int, last: int, keys: np.ndarray, positions: np.ndarray, result: np.ndarray
) -> None:
    for table in range(len(keys)):
        for i in range(first, last):
            high, low = positions[i] >> 32 & 0xFFFFFFFF, positions[i] & 0xFFFFFFFF
            word = derive(derive(derive(np.int64(keys[table]), low), high), np.int64(keys[table]))
            result[table, i] = (word + 0.5) / 2**32


@inline
def _to_grid(value: float) -> float:
    return np.rint(min(max(value, -TERM_LIMIT), TERM_LIMIT))


@kernel
def _evaluate_rows(
    first: int,
    last: int,
    columns: np.ndarray,
    levels: np.ndarray,
    centres: np.ndarray,
    factors: np.ndarray,
    products: np.ndarray,
    tables: np.ndarray,
    rows: np.ndarray,
    result: np.ndarray,
) -> None:
    n_simple = len(columns)
    for i in range(first, last):
        for table in range(tables.shape[1]):
            cells, out = tables[rows[table if len(rows) > 1 else 0, i], table], result[table, i]
            for term in range(n_simple):
                value = cells[np.uint64(columns[term])]
                raw = value if levels[term] < 0 else np.float64(value == levels[term])
                score = _to_grid((raw - centres[term]) * factors[term])
                out[term] = score if value == value else 0.0
            for term in range(len(products)):
                product = float(TERM_UNIT)
                for place in range(3):
                    if products[term, place] >= 0:
                        product *= out[np.uint64(products[term, place])] * (1 / TERM_UNIT)
                out[n_simple + term] = _to_grid(product)


@kernel
def _pick_rows(
    first: int,
    last: int,
    trees: Trees,
    bins: np.ndarray,
    chances: np.ndarray,
    members: np.ndarray,
    state: np.ndarray,
) -> None:
    offsets, links, active = state[0], state[1], state[2]
    for forest in range(len(chances)):
        for start in range(first, last, _BLOCK):
            n_active = n_rows = min(_BLOCK, last - start)
            for i in range(n_rows):
                # The whole part of this number chooses the tree, and its fraction the member.
                tree = int(chances[forest, start + i] * trees.n_trees)
                offsets[i], links[i], active[i] = trees.offsets[forest * trees.n_trees + tree], 0, i
            while n_active:
                n_kept = 0
                for place in range(n_active):
                    i = np.uint64(active[place])  # type: ignore[assignment]
                    slot = np.uint64(offsets[i] + links[i])
                    rule = np.int64(trees.nodes[slot, RULE])
                    column = np.uint32(trees.nodes[slot, COLUMN])
                    value = np.int64(bins[np.uint64(start) + i, column])
                    if rule == SUBSET_RULE:
                        left = in_subset(trees.subsets[slot], value)
                    else:
                        left = goes_left(rule, value)
                    links[i] = trees.nodes[slot, np.uint64(LEFT + 1 - left)]
                    active[np.uint64(n_kept)] = i
                    n_kept += links[i] >= 0
                n_active = n_kept
            for i in range(n_rows):
                chance, leaf = chances[forest, start + i] * trees.n_trees, offsets[i] + ~links[i]
                low, high = trees.entry_offsets[leaf], trees.entry_offsets[leaf + 1]
                place = low + int((chance - int(chance)) * (high - low))
                members[forest, start + i] = trees.labels[place]


@kernel
def _search_values(
    first: int, last: int, ascending: np.ndarray, values: np.ndarray, places: np.ndarray
) -> None:
    for start in range(first, last, _BLOCK):
        own, found = values[start : min(start + _BLOCK, last)], places[start:]
        length = len(ascending)
        while length > 0:
            half = (length + 1) // 2
            for i in range(len(own)):
                found[i] += half * (ascending[np.uint64(found[i] + half - 1)] < own[i])
            length -= half
