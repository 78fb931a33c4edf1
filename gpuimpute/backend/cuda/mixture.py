"""The launcher for mixture.cu."""

from __future__ import annotations

from gpuimpute.backend.cuda.compiler import constant
from gpuimpute.backend.cuda.launcher import WARP, Kernels
from gpuimpute.backend.types import MIXTURE_FREEDOM, MIXTURE_TEMPER, Array, Mixture


def expect(kernels: Kernels, mixture: Mixture, scores: Array, budget: int) -> Array:
    xp, (n_rows, d), n_blocks = kernels.xp, scores.shape, len(mixture.means)
    n_vectors = constant("FIXED_VECTORS") + 2 * n_blocks + d
    fitting = max(1, budget // (8 * WARP * n_vectors * d))
    n_warps = min(kernels.blocks_for(n_rows, WARP // constant("COMPONENT_LANES")), fitting)
    memory, result = xp.empty((n_warps * WARP, n_vectors, d)), xp.empty(scores.shape)
    shape = {"freedom": MIXTURE_FREEDOM, "temper": MIXTURE_TEMPER, "n_blocks": n_blocks, "d": d}
    arguments = vars(mixture) | shape, scores, n_rows, memory, n_vectors, result
    kernels.launch("expect_rows", n_warps, WARP, *arguments)
    return result
