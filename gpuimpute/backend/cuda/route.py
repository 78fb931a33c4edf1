"""Launchers for route.cu."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.launcher import Kernels, Struct
from gpuimpute.backend.cuda.trees import bags_of
from gpuimpute.backend.types import Array, Batch, Forest


def bin_values(kernels: Kernels, values: Array, edges: Array, gap_bins: Array) -> Array:
    bins = kernels.xp.empty(values.shape, np.uint8)
    kernels.each("bin_values", bins.size, values, edges, gap_bins, bins.size, bins.shape[1], bins)
    return bins


def apply(kernels: Kernels, forest: Forest, bins: Array, out_of_bag: Batch | None) -> Array:
    leaves = kernels.xp.empty((len(forest.offsets) - 1, len(bins)), np.int32)
    route = _trees(forest, bins), bags_of(kernels.xp, out_of_bag)
    kernels.each("apply_trees", leaves.size, *route, len(bins), leaves.size, leaves)
    return leaves


def predict(
    kernels: Kernels,
    forest: Forest,
    bins: Array,
    rows: Array,
    row_offsets: np.ndarray,
    width: int,
    out_of_bag: Batch | None,
) -> Array:
    xp = kernels.xp
    result = xp.zeros((len(rows), int(width)))
    route = _trees(forest, bins), bags_of(xp, out_of_bag)
    entry_offsets = forest.entry_offsets if len(forest.entry_offsets) else None
    leaves = forest.values, forest.labels, entry_offsets
    queries = rows, xp.asarray(row_offsets, order="C"), len(row_offsets) - 1, len(rows)
    kernels.each("predict_queries", len(rows), *route, *leaves, *queries, width, result)
    return result


def _trees(forest: Forest, bins: Array) -> Struct:
    return {
        "offsets": forest.offsets,
        "nodes": forest.nodes,
        "subsets": forest.subsets,
        "bins": bins,
        "n_columns": bins.shape[1],
        "n_trees": forest.n_trees,
    }
