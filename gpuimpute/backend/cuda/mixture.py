"""The launcher for mixture.cu."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.compiler import constant
from gpuimpute.backend.cuda.launcher import MAX_SHARED_BYTES, WARP, Kernels
from gpuimpute.backend.types import MIXTURE_FREEDOM, MIXTURE_TEMPER, NO_COMPONENT, Array, Mixture

_ROWS_A_WARP = 8  # at least, so that loading a precision is a small part of a block's work


def expect(kernels: Kernels, mixture: Mixture, scores: Array, budget: int) -> Array:
    xp, (n_rows, d), warps = kernels.xp, scores.shape, constant("MIXTURE_WARPS")
    in_use = xp.asnumpy(mixture.log_weights).ravel() != NO_COMPONENT
    used = xp.asarray(np.flatnonzero(in_use).astype(np.int32))
    places = xp.asarray(np.where(in_use, np.cumsum(in_use) - 1, -1).astype(np.int32))
    shape = {"freedom": MIXTURE_FREEDOM, "temper": MIXTURE_TEMPER, "n_blocks": len(mixture.means)}
    described, n_used = vars(mixture) | shape | {"d": d}, len(used)

    # Half of the budget is for the opinions, and half for eliminated rows that shared memory lacks.
    n_near = min(d, (MAX_SHARED_BYTES // 8 - d * (d | 1)) // (warps * (d + 1)))
    shared, far_words = 8 * (d * (d | 1) + warps * n_near * (d + 1)), (d - n_near) * (d + 1)
    step = max(1, min(n_rows, budget // 2 // (16 * n_used * d)))
    most_blocks = min(kernels.max_blocks, budget // 2 // (8 * warps * far_words + 1))
    blocks = n_used * max(1, min(-(-step // (warps * _ROWS_A_WARP)), most_blocks // n_used))
    far, both = xp.empty((blocks * warps, far_words)), xp.empty((2, step, n_used, d))
    result = xp.empty(scores.shape)
    for first in range(0, n_rows, step):
        rows, out = scores[first : first + step], result[first : first + step]
        opinions = {"answers": both[0], "evidence": both[1], "n_rows": len(rows), "n_used": n_used}
        arguments = described, used, rows, n_near, far, opinions
        kernels.launch("condition_rows", blocks, warps * WARP, *arguments, shared=shared)
        kernels.each("weigh_components", out.size, described, places, opinions, out)
    return result
