"""The structs of trees.cuh."""

from __future__ import annotations

from gpuimpute.backend.cuda.launcher import Struct
from gpuimpute.backend.types import ArrayModule, Batch


def bags_of(xp: ArrayModule, batch: Batch | None) -> Struct:
    """Return the kernels' `Bags`. With no batch, no row is in bag."""
    if batch is None:
        return dict.fromkeys(("seeds", "cuts", "weights", "weights_of")) | {
            "n_rows": 0,
            "n_trees": 1,
        }
    return {
        "seeds": xp.asarray(batch.seeds),
        "cuts": xp.asarray(batch.bags),
        "weights": batch.weights,
        "weights_of": xp.asarray(batch.weights_of),
        "n_rows": batch.weights.shape[1],
        "n_trees": batch.n_trees,
    }
