"""Launchers for `bayes.cu`."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.launcher import Kernels
from gpuimpute.backend.types import Array, ClassRuns


def sum_by_class(
    kernels: Kernels,
    values: Array,
    level_starts: np.ndarray,
    runs: ClassRuns,
    weights: Array,
) -> tuple[Array, Array]:
    xp, n_fits, n_classes = kernels.xp, len(weights), len(runs.first_run) - 1
    moments = xp.zeros((n_fits, len(runs.starts) - 1, values.shape[1], 3), np.float64)
    counts = xp.zeros((n_fits, n_classes, int(level_starts[-1])), np.int32)
    arrays = (values, xp.asarray(level_starts), *runs, weights)
    sizes = (n_fits, *values.shape, n_classes)
    kernels.each("sum_by_class", moments.size // 3, *arrays, *sizes, moments, counts)
    return moments, counts


def log_likelihood(
    kernels: Kernels,
    values: Array,
    level_starts: np.ndarray,
    gaussians: Array,
    log_shares: Array,
    fits: Array,
    rows: Array,
) -> Array:
    xp, n_classes = kernels.xp, gaussians.shape[1]
    result = xp.empty((len(rows), n_classes), np.float64)
    arrays = (values, xp.asarray(level_starts), gaussians, log_shares, fits, rows)
    sizes = (len(rows), values.shape[1], n_classes)
    kernels.each("log_likelihood", result.size, *arrays, *sizes, result)
    return result
