"""Error-based pruning (Quinlan, C4.5, 1993), from the leaves up.

A subtree becomes a leaf when an upper confidence limit on that leaf's errors is no worse than the
sum of such limits over the subtree's leaves. The node in slot k then turns into leaf k, which lies
within it, so no slot moves.
"""

from __future__ import annotations

import math

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.types import LEFT, RIGHT, Forest, Pruning

_LEAF, _NODE = 0, 1
_SERIES_TERMS = 40  # enough for exp(x) up to x = 7, that is, a confidence down to 0.001
_SLACK = 0.1  # C4.5 prefers the leaf within this many errors


def prune(
    threads: Threads, forest: Forest, n_classes: int, rule: Pruning
) -> tuple[np.ndarray, np.ndarray]:
    nodes, n_slots, n_trees = forest.nodes.copy(), len(forest.nodes), len(forest.offsets) - 1
    counts = np.zeros((2, n_slots, n_classes), np.int32)
    threads.run(
        _prune_trees,
        n_trees,
        (100 + 5 * n_classes) * n_slots // n_trees,
        forest.offsets,
        forest.entry_offsets,
        forest.labels,
        forest.values,
        forest.leaf_weights,
        rule,
        nodes,
        counts,
        np.full(n_slots, -1, np.int32),
        np.empty(n_slots),
    )
    return nodes, counts[_LEAF]


@inline
def _normal_limit(n: float, wrong: float, z: float) -> float:
    if wrong + 0.5 >= n:
        return n
    share = (wrong + 0.5) / n
    spread = math.sqrt(share * (1.0 - share) / n + z * z / (4.0 * n * n))
    return n * (share + z * z / (2.0 * n) + z * spread) / (1.0 + z * z / n)


@inline
def _leaf_errors(counts: np.ndarray, rule: Pruning) -> float:
    total, most = 0, 0
    for count in counts:
        total, most = total + count, max(most, count)
    n, wrong = max(total / rule.unit, 1.0), (total - most) / rule.unit
    if wrong >= 1.0:
        return _normal_limit(n, wrong, rule.z)
    # With no error the limit is exact: 1 - confidence ** (1 / n), by a series that devices share.
    x, excess = rule.surprise / n, 0.0
    for term in range(_SERIES_TERMS, 0, -1):
        excess = (1.0 + excess) * (x / term)
    pure = n * (excess / (1.0 + excess))
    return pure + wrong * (_normal_limit(n, 1.0, rule.z) - pure)


@kernel
def _prune_trees(
    first: int,
    last: int,
    offsets: np.ndarray,
    entry_offsets: np.ndarray,
    labels: np.ndarray,
    shares: np.ndarray,
    leaf_weights: np.ndarray,
    rule: Pruning,
    nodes: np.ndarray,
    counts: np.ndarray,
    parents: np.ndarray,
    errors: np.ndarray,
) -> None:
    for tree in range(first, last):
        base = offsets[tree]
        for slot in range(base, offsets[tree + 1]):
            for entry in range(entry_offsets[slot], entry_offsets[slot + 1]):
                weight = np.float64(shares[entry]) * leaf_weights[slot]
                counts[_LEAF, slot, labels[entry]] = int(weight + 0.5)
        node = np.int64(0)
        while True:
            slot = base + node
            left, right = nodes[slot, LEFT], nodes[slot, RIGHT]
            child = left if left > 0 and parents[base + left] < 0 else right
            if child > 0 and parents[base + child] < 0:
                parents[base + child], node = node, np.int64(child)
                continue
            if node == 0:
                break
            own, below = counts[_NODE, slot], 0.0
            for link in (left, right):
                theirs = counts[_NODE, base + link] if link > 0 else counts[_LEAF, base + ~link]
                below += errors[base + link] if link > 0 else _leaf_errors(theirs, rule)
                for label in range(len(own)):
                    own[label] += theirs[label]
            errors[slot] = below
            if _leaf_errors(own, rule) <= below + _SLACK:
                for label in range(len(own)):
                    counts[_LEAF, slot, label] = own[label]
                for side in (LEFT, RIGHT):
                    if nodes[base + parents[slot], side] == node:
                        nodes[base + parents[slot], side] = ~node
            node = np.int64(parents[slot])
