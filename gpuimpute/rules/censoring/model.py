"""The model of censored columns: a Tobit regression with shared factors.

Each censored column, or its logarithm, is standardised to a score z. The scores of a row are

    z = x B + f L + e,

where x holds features of the other columns, f is a few standard normal factors that the censored
columns share, and e is independent normal noise. A fill is the mean of this normal beyond the
limit. A column whose gaps lie above its limit is negated, so every gap's score is below its limit.

Arrays of values are (n, q) and in the columns' own units, with NaN at the gaps. `limits` has the
same shape, and is NaN where a gap may lie on either side.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.storage import checks
from gpuimpute.tags import stored

MOST_FACTORS = 24  # More could follow finer structure in a wide table, and each step costs more.
# The gaps of a row inform each other through the factors, so their means are found by iteration.
_FILL_STEPS = 40
_FARTHEST = 60.0  # Scores are held within this many standard deviations, to keep sums exact.
_NO_LIMIT = 1e6  # The limit's score for a gap that may lie on either side.
# On these grids every sum of products is exact, so neither the device nor the batch changes it.
_VALUE_GRID, _WEIGHT_GRID = 2.0**16, 2.0**20
# The normal distribution is tabulated from -40 to 10 at 64 points a unit. Interpolating a table
# gives the same bits on both devices, which their own libraries would not.
_TABLE_START, _TABLE_END, _TABLE_DENSITY = -40, 10, 64


class _NormalTable(NamedTuple):
    log_cdf: np.ndarray
    mills_ratio: np.ndarray  # the density over the distribution function


@cache
def _normal_table() -> _NormalTable:
    from scipy.special import log_ndtr  # Only a job with a censored column pays for the import.

    steps = np.arange(_TABLE_START * _TABLE_DENSITY, _TABLE_END * _TABLE_DENSITY + 2)
    points = steps / _TABLE_DENSITY
    log_cdf = log_ndtr(points)
    return _NormalTable(log_cdf, np.exp(-(points**2) / 2 - log_cdf) / np.sqrt(2 * np.pi))


def _interpolate(table: Array, points: Array, xp: Any) -> Array:
    place = (xp.clip(points, _TABLE_START, _TABLE_END) - _TABLE_START) * _TABLE_DENSITY
    below = place.astype(np.int64)
    return table[below] + (table[below + 1] - table[below]) * (place - below)


def _mills_ratio(limits: Array, table: Array, xp: Any) -> Array:
    """Return -E[Z | Z < limit] for a standard normal Z. Far below zero it approaches -limit."""
    return _interpolate(table, limits, xp) + xp.maximum(_TABLE_START - limits, 0)


def normal_below(limits: Array, uniforms: Array, xp: Any) -> Array:
    """Turn uniform numbers into standard normal ones that lie below `limits`, by inversion."""
    table = xp.asarray(_normal_table().log_cdf)
    # The grid hides the last bits of the logarithm, in which the devices differ.
    log_uniforms = _on_grid(xp.log(xp.clip(uniforms, 1e-12, 1 - 1e-6)), xp, _WEIGHT_GRID)
    wanted = xp.maximum(_interpolate(table, limits, xp) + log_uniforms, table[0])
    below = xp.searchsorted(table, wanted, side="right") - 1
    place = below + (wanted - table[below]) / (table[below + 1] - table[below])
    return xp.minimum(place / _TABLE_DENSITY + _TABLE_START, limits)


@stored("censoring")
@dataclass(frozen=True)
class Censoring:
    """The model of q columns, with c features and k factors. Arrays are float64, on the host."""

    signs: np.ndarray  # (q,): 1 if the gaps lie below the limit, and -1 if above
    logs: np.ndarray  # (q,): 1 if the logarithm is modelled
    centres: np.ndarray  # (q,): the mean of each column by itself, gaps included
    scales: np.ndarray  # (q,): its standard deviation
    features: np.ndarray  # (c, 4): a column of the matrix, its level or -1, a centre and a scale
    slopes: np.ndarray  # (1 + c, q): B, with the intercepts first
    loadings: np.ndarray  # (k, q): L
    noise: np.ndarray  # (q,): the variances of e

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `draw` takes for each row."""
        return len(self.signs) + len(self.loadings)

    @property
    def n_steps(self) -> int:
        """How many steps the gaps of a row need to agree. Without factors they are independent."""
        return _FILL_STEPS if len(self.loadings) else 1

    def fill(self, values: Array, limits: Array, matrix: Array, xp: Any) -> Array:
        """Return `values` with the expected value in each gap, given the encoded `matrix`."""
        expected = self.unstandardise(self.expect(values, limits, matrix, xp).scores, xp)
        return xp.where(xp.isnan(values), expected, values)

    def expect(self, values: Array, limits: Array, matrix: Array, xp: Any) -> Expectation:
        """Return the expected scores of the rows."""
        found = Expectation(self.standardise(values, xp), self.standardise(limits, xp), xp)
        found.update(self, self._regression(matrix, xp), self.n_steps)
        return found

    def typical_beyond(self, limits: Array, xp: Any) -> Array:
        """The mean score beyond each limit, as a value. It owes nothing to the other columns."""
        scores = xp.nan_to_num(self.standardise(limits, xp))
        table = xp.asarray(_normal_table().mills_ratio)
        return self.unstandardise(-_mills_ratio(scores, table, xp), xp)

    def draw(self, values: Array, limits: Array, matrix: Array, uniforms: Array, xp: Any) -> Array:
        """Make one step of a Gibbs sampler, and return a new (n, q) value for every cell.

        The factors are drawn given the current `values`, and then each cell given the factors.
        `uniforms` is (n, n_uniforms). A cell that has no current value starts from its limit.
        """
        q, limit_scores = len(self.signs), self.standardise(limits, xp)
        limit_scores = xp.where(xp.isnan(limit_scores), _NO_LIMIT, limit_scores)
        means = self._regression(matrix, xp)
        if len(self.loadings):
            scores = self.standardise(values, xp)
            scores = xp.where(xp.isnan(scores), xp.minimum(limit_scores, 0.0), scores)
            weights, covariance = self.factor_posterior()
            root = _upload(np.linalg.cholesky(covariance).T, xp)
            normals = normal_below(xp.full((), _NO_LIMIT), uniforms[:, q:], xp)
            factors = _on_grid(scores - means, xp) @ _upload(weights, xp)
            factors = factors + _on_grid(normals, xp) @ root
            means = means + _on_grid(factors, xp) @ _upload(self.loadings, xp)
        deviations = xp.asarray(np.sqrt(self.noise))
        errors = normal_below((limit_scores - means) / deviations, uniforms[:, :q], xp)
        return self.unstandardise(means + deviations * errors, xp)

    def standardise(self, values: Array, xp: Any) -> Array:
        """Turn values or limits into scores."""
        with np.errstate(all="ignore"):
            logarithms = xp.log(xp.maximum(values, 1e-300))
            signed = xp.asarray(self.signs) * xp.where(
                xp.asarray(self.logs > 0), logarithms, values
            )
            scores = (signed - xp.asarray(self.centres)) / xp.asarray(self.scales)
            return _on_grid(xp.clip(scores, -_FARTHEST, _FARTHEST), xp)

    def unstandardise(self, scores: Array, xp: Any) -> Array:
        """Turn scores into values."""
        signed = scores * xp.asarray(self.scales) + xp.asarray(self.centres)
        values = signed * xp.asarray(self.signs)
        # Single precision hides the last bits of exp, in which the devices differ.
        powers = xp.exp(xp.clip(values, -85.0, 85.0)).astype(np.float32).astype(np.float64)
        return xp.where(xp.asarray(self.logs > 0), powers, values)

    def factor_posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The (q, k) weights that give a row's factors from its residuals, and their covariance."""
        scaled = self.loadings / self.noise
        covariance = np.linalg.inv(np.eye(len(scaled)) + scaled @ self.loadings.T)
        return scaled.T @ covariance, covariance

    def check(self, n_censored: int, n_columns: int) -> None:
        """Raise ValueError unless a loaded model suits a matrix with these numbers of columns."""
        q, c, k = n_censored, len(self.features), len(self.loadings)
        shapes = {"features": (c, 4), "slopes": (1 + c, q), "loadings": (k, q)}
        for name in (item.name for item in fields(self)):
            checks.check_finite(getattr(self, name), shapes.get(name, (q,)), name)
        checks.check_indices(self.features[:, 0], n_columns, "features")
        positive = np.concatenate([self.scales, self.noise, self.features[:, 3]]) > 0
        checks.require(positive.all() and k <= MOST_FACTORS, "scales")

    def _regression(self, matrix: Array, xp: Any) -> Array:
        """The (n, q) part x B of the scores."""
        return design_matrix(self.features, matrix, xp) @ _upload(self.slopes, xp)


class Expectation:
    """The (n, q) scores of some rows, with the current mean of each gap in its place.

    `rows`, `columns`, `limits` and `variances` have one entry for each gap.
    """

    def __init__(self, scores: Array, limits: Array, xp: Any) -> None:
        self.xp = xp
        self.rows, self.columns = xp.nonzero(xp.isnan(scores))
        limits = limits[self.rows, self.columns]
        self.limits = xp.where(xp.isnan(limits), _NO_LIMIT, limits)
        self.variances = xp.zeros(len(limits))
        self.scores = scores.copy()
        self.scores[self.rows, self.columns] = xp.minimum(self.limits, 0.0)

    def update(self, model: Censoring, regression: Array, n_steps: int) -> None:
        """Move each gap towards its mean beyond the limit, given the rest of its row."""
        xp, gaps = self.xp, (self.rows, self.columns)
        weights = _on_grid(model.factor_posterior()[0], np, _WEIGHT_GRID)
        loadings = _on_grid(model.loadings, np, _WEIGHT_GRID)
        # A cell's leverage is its own pull on its estimate, which is taken out of the estimate.
        leverage = xp.asarray(np.clip((weights * loadings.T).sum(axis=1), 0, 0.999))[self.columns]
        deviations = xp.sqrt(xp.asarray(model.noise)[self.columns] / (1 - leverage))
        # All gaps move at once, so those that follow each other closely take shorter steps.
        step = xp.minimum(1.5 * (1 - leverage), 1.0)
        weights, loadings = xp.asarray(weights), xp.asarray(loadings)
        table = xp.asarray(_normal_table().mills_ratio)
        for _ in range(n_steps):
            residuals = _on_grid(self.scores - regression, xp)
            from_factors = (_on_grid(residuals @ weights, xp) @ loadings)[gaps]
            from_others = (from_factors - leverage * residuals[gaps]) / (1 - leverage)
            means = regression[gaps] + from_others
            distance = (self.limits - means) / deviations
            ratio = _mills_ratio(distance, table, xp)
            self.scores[gaps] += step * (means - deviations * ratio - self.scores[gaps])
        # This is the variance of a normal that is truncated at `distance`.
        self.variances = deviations**2 * xp.clip(1 - ratio * (ratio + distance), 0, 1)


def design_matrix(features: np.ndarray, matrix: Array, xp: Any) -> Array:
    """Return (n, 1 + c): ones, and then the standardised features with 0 for a gap."""
    columns, levels, centres, scales = xp.asarray(np.ascontiguousarray(features.T))
    values = matrix[:, columns.astype(np.int64)]
    scores = (xp.where(levels < 0, values, values == levels) - centres) / scales
    scores = xp.where(xp.isnan(values), 0.0, xp.clip(scores, -_FARTHEST, _FARTHEST))
    return xp.concatenate([xp.ones((len(matrix), 1)), _on_grid(scores, xp)], axis=1)


def _on_grid(values: Array, xp: Any, grid: float = _VALUE_GRID) -> Array:
    return xp.rint(values * grid) / grid


def _upload(weights: np.ndarray, xp: Any) -> Array:
    return xp.asarray(_on_grid(weights, np, _WEIGHT_GRID))
