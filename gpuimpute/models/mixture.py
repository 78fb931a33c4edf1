"""Fit a mixture of linear models to rows with gaps, by EM. It runs on the host, on a sample.

Each component is a multivariate distribution with a mean and a covariance, so within it a cell's
expectation is linear in the row's other cells. The E step, `sum_moments`, shares each row among the
components and fills its gaps with their expectations. The M step re-estimates every component.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.cpu.lanes import LANES
from gpuimpute.backend.cpu.moments import sum_moments
from gpuimpute.backend.types import NO_COMPONENT, Mixture

MAX_COMPONENTS = 32  # at a fineness of 1. The time grows with every 16.
_ROWS_A_COLUMN = 6  # A component needs this many rows for each column, or it would overfit.
_RIDGE = 1e-3  # This much variance is added to each column, so that no covariance is singular.
# A category is a few points on its scale. Without this floor, components would each take one.
_CATEGORY_VARIANCE = 0.3
_LEAST_GAIN = 0.03  # in error on unseen rows, for which a mixture is preferred to one component


@dataclass(frozen=True)
class _Parameters:
    shares: np.ndarray  # (K,)
    means: np.ndarray  # (K, d)
    covariances: np.ndarray  # (K, d, d)

    def packed(self) -> Mixture:
        """The form that the kernels read: blocks of 16 components, which lie side by side."""
        n_components, d = self.means.shape
        n_blocks = -(-n_components // LANES)

        def in_blocks(array: np.ndarray, padding: np.ndarray | float) -> np.ndarray:
            padded = np.empty((n_blocks * LANES, *array.shape[1:]))
            padded[:n_components], padded[n_components:] = array, padding
            side_by_side = padded.reshape(n_blocks, LANES, -1).swapaxes(1, 2).copy()
            return side_by_side.reshape(n_blocks, *array.shape[1:], LANES)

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


def fit_mixture(
    host: CpuBackend,
    scores: np.ndarray,
    is_category: np.ndarray,
    rng: np.random.Generator,
    fineness: int = 1,
    most_components: int = MAX_COMPONENTS,
) -> Mixture:
    """Fit (n, d) standardised `scores`, whose rows are in random order and whose gaps are NaN.

    One component is fitted, and then `fineness` times as many as the rows support well. The larger
    model is kept only if it is clearly better on a sixth of the rows, which neither has seen.
    """
    n_rows, d = scores.shape
    seen, unseen = scores[: n_rows - n_rows // 6], scores[n_rows - n_rows // 6 :]
    weak_prior = _Prior(np.eye(d), 1.0, _RIDGE * np.eye(d))
    single = _fit_single(host, seen, weak_prior)

    n_components = int(min(n_rows / (_ROWS_A_COLUMN * d), most_components) * fineness)
    if n_components > 1 and d > 1:
        # A component is expected to look like the whole table, with half its variance.
        floor = np.diag(_RIDGE + _CATEGORY_VARIANCE * is_category)
        prior = _Prior(single.covariances[0] / 2, d / 2, floor)
        completed = np.where(np.isnan(seen), host.expect(single.packed(), seen), seen)
        # The components are round at first, so that each row goes to the nearest centre.
        several = _Parameters(
            np.full(n_components, 1 / n_components),
            _cluster(completed.clip(-3, 3), n_components, rng),
            np.tile(0.1 * np.eye(d), (n_components, 1, 1)),
        )
        several = _improve(host, several, completed, prior, n_steps=1)
        several = _improve(host, several, seen, prior, n_steps=4)
        if _error(host, several, unseen) < _error(host, single, unseen) - _LEAST_GAIN:
            return _improve(host, several, scores, prior, n_steps=2).packed()
    return _improve(host, single, scores, weak_prior, n_steps=2).packed()


def _fit_single(host: CpuBackend, scores: np.ndarray, prior: _Prior) -> _Parameters:
    """Fit one component, starting from the covariance of the rows with their gaps at the mean."""
    n_rows, d = scores.shape
    mean_filled = np.nan_to_num(scores)
    covariance = mean_filled.T @ mean_filled / n_rows
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), 1) + 0.05)
    estimate = _Parameters(np.ones(1), np.zeros((1, d)), covariance[None])
    # The first steps only remove the bias of that start, and a few rows will do for them.
    estimate = _improve(host, estimate, scores[: 20 * d + 500], prior, n_steps=3)
    return _improve(host, estimate, scores, prior, n_steps=1)


def _improve(
    host: CpuBackend, estimate: _Parameters, scores: np.ndarray, prior: _Prior, n_steps: int
) -> _Parameters:
    """Make steps of EM."""
    for _ in range(n_steps):
        # These are the sums of 1, of the deviations from each mean, and of their products.
        moments = sum_moments(host.threads, estimate.packed(), scores)
        counts, deviations = moments[:, 0, 0] + 1e-3, moments[:, 0, 1:]
        moves = deviations / counts[:, None]
        scatter = moments[:, 1:, 1:] - moves[..., None] * deviations[:, None]
        scatter += prior.rows * prior.covariance
        covariances = scatter / (counts + prior.rows)[:, None, None] + prior.floor
        estimate = _Parameters(counts / counts.sum(), estimate.means + moves, covariances)
    return estimate


def _cluster(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return the centres that a few steps of k-means find."""
    centres = points[rng.choice(len(points), n_clusters, replace=False)]
    for _ in range(5):
        nearest = (points @ (2 * centres.T) - (centres**2).sum(axis=1)).argmax(axis=1)
        members = np.eye(n_clusters)[nearest]
        # The old centre counts as a member, so that an empty cluster stays where it is.
        sizes = np.bincount(nearest, minlength=n_clusters) + 1
        centres = (members.T @ points + centres) / sizes[:, None]
    return centres


def _error(host: CpuBackend, estimate: _Parameters, scores: np.ndarray) -> float:
    """The mean over columns of the log squared error, with gross misses counted as 3 deviations."""
    misses = np.minimum((host.expect(estimate.packed(), scores) - scores) ** 2, 9)
    counts = np.maximum((~np.isnan(scores)).sum(axis=0), 1)
    return float(np.log(np.nansum(misses, axis=0) / counts + 0.01).mean())
