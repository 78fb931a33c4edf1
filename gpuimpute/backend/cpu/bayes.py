"""Naive Bayes: sums by class, and log-likelihoods. `cuda/bayes.cu` adds in the same order."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cpu.compiler import kernel
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.types import ClassRuns


def sum_by_class(
    threads: Threads,
    values: np.ndarray,
    level_starts: np.ndarray,
    runs: ClassRuns,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    n_fits, n_classes = len(weights), len(runs.first_run) - 1
    moments = np.zeros((n_fits, len(runs.starts) - 1, values.shape[1], 3))
    counts = np.zeros((n_fits, n_classes, level_starts[-1]), np.int32)
    arguments = (values, level_starts, *runs, weights, moments, counts)
    threads.run(_sum_classes, n_fits * n_classes, 3 * values.size // n_classes, *arguments)
    return moments, counts


def log_likelihood(
    threads: Threads,
    values: np.ndarray,
    level_starts: np.ndarray,
    gaussians: np.ndarray,
    log_shares: np.ndarray,
    fits: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    result = np.empty((len(rows), gaussians.shape[1]))
    arguments = (values, level_starts, gaussians, log_shares, fits, rows, result)
    threads.run(_add_likelihoods, len(rows), 2 * values.shape[1] * result.shape[1], *arguments)
    return result


@kernel
def _sum_classes(
    first: int,
    last: int,
    values: np.ndarray,
    level_starts: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    first_run: np.ndarray,
    weights: np.ndarray,
    moments: np.ndarray,
    counts: np.ndarray,
) -> None:
    for item in range(first, last):
        fit, label = divmod(item, len(first_run) - 1)
        for run in range(first_run[label], first_run[label + 1]):
            members = rows[starts[run] : starts[run + 1]]
            for column in range(values.shape[1]):
                start = level_starts[column]
                if level_starts[column + 1] > start:
                    for row in members:
                        value = values[row, column]
                        if value == value:
                            counts[fit, label, start + int(value)] += weights[fit, row]
                    continue
                total, mean, squares = 0.0, 0.0, 0.0
                for row in members:
                    value = values[row, column]
                    if value == value:
                        total += weights[fit, row]
                        mean += weights[fit, row] * value
                mean /= max(total, 1.0)
                for row in members:
                    deviation = values[row, column] - mean
                    if deviation == deviation:
                        squares += weights[fit, row] * (deviation * deviation)
                found = moments[fit, run, column]
                found[0], found[1], found[2] = total, mean, squares


@kernel
def _add_likelihoods(
    first: int,
    last: int,
    values: np.ndarray,
    level_starts: np.ndarray,
    gaussians: np.ndarray,
    log_shares: np.ndarray,
    fits: np.ndarray,
    rows: np.ndarray,
    result: np.ndarray,
) -> None:
    for query in range(first, last):
        fit, row = fits[query], rows[query]
        for label in range(result.shape[1]):
            total = 0.0
            for column in range(values.shape[1]):
                value, start = values[row, column], level_starts[column]
                if value != value:
                    continue
                if level_starts[column + 1] > start:
                    total += log_shares[fit, label, start + int(value)]
                else:
                    gaussian = gaussians[fit, label, column]
                    deviation = value - gaussian[0]
                    total += gaussian[2] - gaussian[1] * (deviation * deviation)
            result[query, label] = total
