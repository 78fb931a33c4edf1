"""The launcher for boost.cu."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.compiler import constant
from gpuimpute.backend.cuda.launcher import WARP, Kernels
from gpuimpute.backend.types import (
    BOOST_COLUMNS,
    N_CODES,
    Array,
    BoostingPlan,
    Forest,
    boosted_forest,
)

_MOST_THREADS = 512  # the kernel's launch bound
_ROWS_A_THREAD = 8  # With fewer rows than this, a thread would mostly wait at barriers.


def boost(kernels: Kernels, bins: Array, plan: BoostingPlan, budget: int) -> tuple[Forest, Array]:
    xp, n_outputs = kernels.xp, len(plan.seeds)
    n_rows = max(int((plan.ends - plan.starts).max()), 1)
    histogram_entries = plan.max_leaves * N_CODES * BOOST_COLUMNS
    block_bytes = n_rows * (BOOST_COLUMNS + 1) + 8 * histogram_entries
    n_blocks = max(1, min(n_outputs, kernels.max_blocks, budget // block_bytes))
    n_threads = min(_MOST_THREADS, WARP * -(-n_rows // (WARP * _ROWS_A_THREAD)))

    # Everything is allocated before the launch, so a retry for lack of memory finds the scores as
    # they were.
    scratch = {
        "codes": xp.empty(n_blocks * n_rows * BOOST_COLUMNS, np.uint8),
        "leaves": xp.empty(n_blocks * n_rows, np.uint8),
        "histograms": xp.empty(n_blocks * histogram_entries, np.int64),
        "n_rows": n_rows,
    }
    fields = {
        name: xp.asarray(field, order="C") if isinstance(field, np.ndarray) else field
        for name, field in plan._asdict().items()
    }
    nodes = xp.empty((n_outputs, plan.n_trees, plan.max_leaves, 4), np.int32)
    values, gains = xp.empty(nodes.shape[:3], np.float32), xp.zeros((n_outputs, BOOST_COLUMNS))
    forest = boosted_forest(nodes, values, xp.asarray)
    arguments = bins, bins.shape[1], fields, n_outputs, scratch, nodes, values, gains
    kernels.launch("boost_outputs", n_blocks, n_threads, *arguments, shared=constant("TREE_BYTES"))
    return forest, gains
