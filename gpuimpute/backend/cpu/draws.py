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

_DESCENT_NS = 100  # the rough time of one row in one tree, when rows descend one at a time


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
    threads.run(_pick_rows, len(bins), cost, make_trees(forest, None), bins, chances, members)
    return members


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
    first: int, last: int, trees: Trees, bins: np.ndarray, chances: np.ndarray, members: np.ndarray
) -> None:
    for forest in range(len(chances)):
        for row in range(first, last):
            # The whole part of this number chooses the tree, and its fraction the member.
            chance = chances[forest, row] * trees.n_trees
            offset, link = trees.offsets[forest * trees.n_trees + int(chance)], 0
            while True:
                slot = np.uint64(offset + link)
                rule = np.int64(trees.nodes[slot, RULE])
                value = np.int64(bins[row, np.uint32(trees.nodes[slot, COLUMN])])
                if rule == SUBSET_RULE:
                    left = in_subset(trees.subsets[slot], value)
                else:
                    left = goes_left(rule, value)
                link = trees.nodes[slot, LEFT + (not left)]
                if link < 0:
                    break
            leaf = offset + ~link
            start, stop = trees.entry_offsets[leaf], trees.entry_offsets[leaf + 1]
            place = start + int((chance - int(chance)) * (stop - start))
            members[forest, row] = trees.labels[place]
