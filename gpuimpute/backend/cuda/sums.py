"""The launcher for `sums.cu`."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.launcher import Kernels
from gpuimpute.backend.types import Array


def add_in_order(kernels: Kernels, totals: Array, places: Array, values: Array) -> None:
    # A stable sort puts each total's terms side by side, and keeps their order.
    xp = kernels.xp
    order = xp.argsort(places, kind="stable")
    starts = xp.searchsorted(places[order], xp.arange(len(totals) + 1)).astype(np.int64)
    kernels.each("add_in_order", len(totals), values[order], starts, len(totals), totals)
