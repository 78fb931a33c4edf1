"""Slow, obvious versions of the primitives."""

import numpy as np

from gpuimpute.backend.types import LEAF_UNIT, SUBSET_RULE


def mix(word):
    word = (word ^ word >> 16) * 0x7FEB352D % 2**32
    word = (word ^ word >> 15) * 0x846CA68B % 2**32
    return word ^ word >> 16


def leaf_of(forest, tree, row):
    first, slot = forest.offsets[tree], 0
    while slot >= 0:
        column, rule, left, right = forest.nodes[first + slot].tolist()
        value = int(row[column])
        if rule == SUBSET_RULE:
            goes_left = forest.subsets[first + slot, value // 32] >> value % 32 & 1
        else:
            goes_left = (value * (rule >> 8 & 255) + (rule >> 16)) % 256 <= rule & 255
        slot = left if goes_left else right
    return ~slot


def dense_weights(leaves, cap, by_size):
    """The (n, n) weight of every donor for every row, with the cap on huge leaves."""
    weights = np.zeros((leaves.shape[1],) * 2, np.int64)
    for tree, own in enumerate(leaves):
        for leaf in set(own.tolist()) - {-1}:
            rows = donors = np.flatnonzero(own == leaf)
            if len(rows) > cap:
                donors = rows[(np.arange(cap) * len(rows) + mix(tree) % len(rows)) // cap]
            weights[np.ix_(rows, donors)] += LEAF_UNIT // len(donors) if by_size else 1
    return weights


def dense_fill(weights, values, n_levels, k, mean_vote=False):
    fills = np.full(values.shape, np.nan)
    for row, column in np.argwhere(np.isnan(values)):
        observed = ~np.isnan(values[:, column])
        donors = np.flatnonzero(observed & (weights[row] > 0))
        donors = donors[np.argsort(-weights[row, donors], kind="stable")][:k]
        if len(donors) and n_levels[column]:
            levels = values[donors, column].astype(int)
            votes = np.bincount(levels, weights[row, donors], n_levels[column])
            if mean_vote:
                counts = np.bincount(values[observed, column].astype(int), None, n_levels[column])
                votes = votes / np.maximum(counts, 1)
            fills[row, column] = votes.argmax()
        elif len(donors):
            fills[row, column] = np.average(values[donors, column], weights=weights[row, donors])
    return fills
