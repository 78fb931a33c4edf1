"""Fit a mixture of linear models to rows with gaps, by EM. It runs on the host, on a sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.cpu.lanes import LANES
from gpuimpute.backend.cpu.moments import sum_moments
from gpuimpute.backend.types import NO_COMPONENT, Mixture

MAX_COMPONENTS = 32
_ROWS_A_COLUMN = 6  # rows that a component needs for each of its columns
_RIDGE = 1e-3
# A category is a few points on its scale. Without this floor, components would each take one.
_CATEGORY_VARIANCE = 0.3
_LEAST_GAIN = 0.03  # in error on unseen rows, for which a mixture is preferred to one component


@dataclass(frozen=True)
class _Estimate:
    shares: np.ndarray  # (K,)
    means: np.ndarray  # (K, d)
    covariances: np.ndarray  # (K, d, d)

    def packed(self) -> Mixture:
        n_components, d = self.means.shape
        n_blocks = -(-n_components // LANES)

        def in_blocks(array: np.ndarray, spare: np.ndarray | float) -> np.ndarray:
            padded = np.empty((n_blocks * LANES, *array.shape[1:]))
            padded[:n_components], padded[n_components:] = array, spare
            return np.moveaxis(padded.reshape(n_blocks, LANES, *array.shape[1:]), 1, -1).copy()

        precisions = np.linalg.inv(self.covariances)
        log_weights = 2 * np.log(self.shares) - np.linalg.slogdet(self.covariances)[1]
        return Mixture(
            in_blocks(self.means, 0.0),
            in_blocks((precisions + precisions.transpose(0, 2, 1)) / 2, np.eye(d)),
            in_blocks(log_weights, NO_COMPONENT),
        )


@dataclass(frozen=True)
class _Prior:
    """Each covariance is pulled towards `covariance` as by `rows` rows, then raised by `floor`."""

    covariance: np.ndarray
    rows: float
    floor: np.ndarray


def _improve(
    host: CpuBackend, estimate: _Estimate, scores: np.ndarray, prior: _Prior, n_steps: int
) -> _Estimate:
    for _ in range(n_steps):
        sums = sum_moments(host.threads, estimate.packed(), scores)
        counts, firsts = sums[:, 0, 0] + 1e-3, sums[:, 0, 1:]
        moves = firsts / counts[:, None]
        scatter = sums[:, 1:, 1:] - moves[..., None] * firsts[:, None]
        covariances = (scatter + prior.rows * prior.covariance) / (counts + prior.rows)[
            :, None, None
        ]
        estimate = _Estimate(
            counts / counts.sum(), estimate.means + moves, covariances + prior.floor
        )
    return estimate


def _cluster(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return the centres that a few steps of k-means find."""
    centres = points[rng.choice(len(points), n_clusters, replace=False)]
    for _ in range(5):
        nearest = (2 * points @ centres.T - (centres**2).sum(axis=1)).argmax(axis=1)
        members = np.eye(n_clusters)[nearest]
        centres = (members.T @ points + centres) / (members.sum(axis=0)[:, None] + 1)
    return centres


def _error(host: CpuBackend, estimate: _Estimate, scores: np.ndarray) -> float:
    """The mean over columns of the log squared error, with gross misses counted as 3 deviations."""
    misses = np.minimum((host.expect(estimate.packed(), scores) - scores) ** 2, 9)
    counts = np.maximum((~np.isnan(scores)).sum(axis=0), 1)
    return float(np.log(np.nansum(misses, axis=0) / counts + 0.01).mean())


def fit_mixture(
    host: CpuBackend,
    scores: np.ndarray,
    is_category: np.ndarray,
    rng: np.random.Generator,
    fineness: float = 1,
) -> Mixture:
    """Fit (n, d) standardised `scores`, whose rows are in random order and whose gaps are NaN.

    One component is fitted, then `fineness` times as many as the rows support well. The larger
    model is kept only if it predicts rows that neither has seen clearly better.
    """
    n_rows, d = scores.shape
    seen, unseen = scores[: n_rows - n_rows // 6], scores[n_rows - n_rows // 6 :]
    points = np.nan_to_num(seen)
    start = points.T @ points / len(seen)
    np.fill_diagonal(start, np.maximum(start.diagonal(), 1) + 0.05)
    weak = _Prior(np.eye(d), 1.0, _RIDGE * np.eye(d))
    single = _Estimate(np.ones(1), np.zeros((1, d)), start[None])
    # The first steps only remove the bias of starting from mean-filled rows: a few rows will do.
    single = _improve(host, _improve(host, single, seen[: 20 * d + 500], weak, 3), seen, weak, 1)

    n_components = int(min(n_rows / (_ROWS_A_COLUMN * d), MAX_COMPONENTS) * fineness)
    if n_components > 1 and d > 1:
        shared = single.covariances[0] / 2
        local = _Prior(shared, d / 2, np.diag(_RIDGE + _CATEGORY_VARIANCE * is_category))
        points = np.where(np.isnan(seen), host.expect(single.packed(), seen), seen)
        # Round components at first, so that rows go to the nearest centre.
        several = _Estimate(
            np.full(n_components, 1 / n_components),
            _cluster(points.clip(-3, 3), n_components, rng),
            np.tile(0.1 * np.eye(d), (n_components, 1, 1)),
        )
        several = _improve(host, _improve(host, several, points, local, 1), seen, local, 4)
        if _error(host, several, unseen) < _error(host, single, unseen) - _LEAST_GAIN:
            return _improve(host, several, scores, local, 2).packed()
    return _improve(host, single, scores, weak, 2).packed()
