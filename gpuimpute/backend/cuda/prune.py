"""The launcher for `prune.cu`."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.launcher import WARP, Kernels
from gpuimpute.backend.types import Array, Forest, Pruning


def prune(kernels: Kernels, forest: Forest, n_classes: int, rule: Pruning) -> tuple[Array, Array]:
    xp = kernels.xp
    nodes, n_slots, n_trees = forest.nodes.copy(), len(forest.nodes), len(forest.offsets) - 1
    leaf_counts = xp.zeros((n_slots, n_classes), np.int32)
    leaves = (forest.entry_offsets, forest.labels, forest.values, forest.leaf_weights)
    kernels.each("count_leaf_classes", n_slots, *leaves, n_slots, n_classes, leaf_counts)
    # Small blocks spread a few hundred trees over many multiprocessors.
    kernels.launch(
        "prune_trees",
        kernels.blocks_for(n_trees, WARP),
        WARP,
        forest.offsets,
        n_trees,
        n_classes,
        rule._asdict(),
        nodes,
        leaf_counts,
        xp.zeros((n_slots, n_classes), np.int32),
        xp.full(n_slots, -1, np.int32),
        xp.empty(n_slots, np.float64),
    )
    return nodes, leaf_counts
