"""The regression behind a column's draws: its trend, the spread about it, and group effects.

Trees alone would flatten slopes, because a leaf holds donors from a range of values. So each table
regresses the column on the others. Trees may split on this trend, and a donor passes on its
residual from it, scaled by the spread that is expected in the gap's row.

Every sum on the device is of whole numbers below 2**53, so its order cannot change it. Only the
small matrices of those sums go to the host, which solves the equations.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from gpuimpute.backend import Backend
from gpuimpute.backend.types import TERM_LIMIT, TERM_UNIT, Array
from gpuimpute.models.keyed import shrunken_means
from gpuimpute.models.ridge import solve_ridge
from gpuimpute.storage import checks
from gpuimpute.tags import stored
from gpuimpute.uncertainty.completions import Purpose
from gpuimpute.uncertainty.design import Design, sum_stretches

_SLOPE_UNIT = 2**20  # Slopes are whole multiples of one over this, so that trends are exact.
_STEEPEST = 2**12  # Steeper slopes could take a sum past 2**53.
RIDGE_ROWS = 0.1  # The penalty is only there to keep collinear terms solvable.
_LEAST_SPREAD = 0.3  # of the usual one. A residual is divided by it, so it must not come near 0.
# In a half sample, a useless term explains about this many rows' noise. The spread follows the
# terms only as far as they explain more.
_CHANCE_ROWS = 2.0
# Normal numbers are looked up, as the devices round the functions that give them differently.
_NORMALS = ndtri((np.arange(2**12) + 0.5) / 2**12)


class LeastSquares(NamedTuple):
    """The fits of m tables. The arrays are on the host, and in the units of the terms."""

    slopes: np.ndarray  # (m, q, k) for all the design's columns, without the intercept
    means: np.ndarray  # (m, 1, q): of the design's columns
    targets: np.ndarray  # (k,): the targets' columns
    constant: int  # the constant's column
    explained: np.ndarray  # (m, 1, k): the share of each target's variance
    variances: np.ndarray  # (m, 1, k): of the residuals, in squared deviations of the target

    def coefficients(self, shrinkage: np.ndarray | float = 1.0) -> np.ndarray:
        """Return (m, q, k) whole slopes with the intercept, after scaling them by `shrinkage`."""
        slopes = self.slopes * shrinkage
        intercepts = self.means[:, :, self.targets] - self.means @ slopes
        slopes[:, self.constant] = intercepts[:, 0] / TERM_UNIT
        return whole_slopes(slopes)


def whole_slopes(slopes: np.ndarray) -> np.ndarray:
    """Round slopes to the grid on which `predict` is exact."""
    return np.rint(slopes.clip(-_STEEPEST, _STEEPEST) * _SLOPE_UNIT)


def cross_products(backend: Backend, pieces: Iterable[Array]) -> np.ndarray:
    """Return the host (m, q, q) products X'X of an (m, n, q) design that comes in `pieces`."""
    products = [backend.xp.matmul(piece.transpose(0, 2, 1), piece) for piece in pieces]
    return np.asarray(np.sum([backend.to_host(one) for one in products], axis=0))


def least_squares(
    products: np.ndarray, predictors: np.ndarray, n_targets: int, constant: int
) -> LeastSquares:
    """Regress the first `n_targets` columns of a design, given its `cross_products`."""
    targets = np.arange(n_targets)
    sums = products[:, constant : constant + 1] / TERM_UNIT
    means = sums / (sums[0, 0, constant] / TERM_UNIT)
    scatter = products - sums.transpose(0, 2, 1) * means

    xtx, xty = scatter[:, predictors[:, None], predictors], scatter[:, predictors, :n_targets]
    slopes = np.zeros((*scatter.shape[:2], n_targets))
    slopes[:, predictors] = solve_ridge(xtx, xty, RIDGE_ROWS * TERM_UNIT**2)
    explained = (slopes[:, predictors] * xty).sum(axis=1, keepdims=True)
    total = scatter[:, None, targets, targets]
    variances = (total - explained) / products[0, constant, constant]
    return LeastSquares(
        slopes, means, targets, constant, explained / np.maximum(total, 1), variances
    )


def predict(backend: Backend, design: Array, coefficients: Array) -> Array:
    """Return the whole (m, g, k) estimates of an (m, g, q) `design`."""
    return backend.xp.rint(backend.xp.matmul(design, coefficients) / _SLOPE_UNIT)


@stored("spread")
@dataclass(frozen=True)
class Spread:
    """The expected size of a number's residual, as a linear function of its trend and a few terms.

    The size differs from row to row beside an interaction, and in a skewed column.
    """

    coefficients: Array  # (m, r + 1, 1): for the r terms, and then the trend
    least: Array  # (m, 1)

    @classmethod
    def fit(cls, backend: Backend, terms: Array, trends: Array) -> Spread:
        """`terms` is (m, s, r): the target, some predictors and the constant."""
        xp, (_, n_rows, n_terms) = backend.xp, terms.shape
        design = cls._design(backend, terms, trends)
        design[:, :, 0] = xp.minimum(xp.abs(terms[:, :, 0] - trends[:, :, 0]), TERM_LIMIT)
        predictors = np.array([*range(1, n_terms - 1), n_terms])
        found = least_squares(
            cross_products(backend, [design]), predictors, 1, constant=n_terms - 1
        )
        by_chance = _CHANCE_ROWS * len(predictors) / n_rows
        trust = np.clip(1 - by_chance / np.maximum(found.explained, 1e-12), 0, 1)
        least = _LEAST_SPREAD * found.means[:, :, 0] + 1
        return cls(backend.to_device(found.coefficients(trust)), backend.to_device(least))

    def at(self, backend: Backend, terms: Array, trends: Array) -> Array:
        """Return the (m, g) spreads. The target among the `terms` plays no part."""
        design = self._design(backend, terms, trends)
        spreads = backend.xp.matmul(design, self.coefficients)[:, :, 0] / _SLOPE_UNIT
        return backend.xp.maximum(spreads, self.least)

    @staticmethod
    def _design(backend: Backend, terms: Array, trends: Array) -> Array:
        held = backend.xp.clip(trends, -TERM_LIMIT, TERM_LIMIT)
        return backend.xp.concatenate([terms, held], axis=2)

    def check(self, m: int, n_terms: int) -> None:
        checks.check_finite(self.coefficients, (m, n_terms + 1, 1), "spread")
        checks.check_finite(self.least, (m, 1), "spread")


class GroupResiduals(NamedTuple):
    """The residuals of a column's observed cells, summed over each of G groups."""

    sums: Array  # (m, G, k)
    counts: Array  # (G, 1) int64
    squares: Array  # (m, 1, k) int64: over all the groups

    @classmethod
    def of(cls, design: Design, column: int, coefficients: Array) -> GroupResiduals:
        backend, xp, groups = design.backend, design.xp, design.completions.groups
        assert groups is not None
        places = xp.flatnonzero(~design.completions.gaps[:, column][groups.rows])
        pieces = [xp.zeros((len(coefficients), 0, design.plan.n_targets))]
        for piece in design.in_pieces(groups.rows[places][None]):
            targets = piece[:, :, : design.plan.n_targets]
            pieces.append(targets - predict(backend, piece, coefficients))
        residuals = xp.clip(xp.concatenate(pieces, axis=1), -4 * TERM_LIMIT, 4 * TERM_LIMIT)
        starts = xp.searchsorted(places, groups.group_starts)
        squares = (residuals * residuals).astype(np.int64).sum(axis=1, keepdims=True)
        counts = (starts[1:] - starts[:-1])[:, None]
        return cls(sum_stretches(backend, residuals, starts), counts, squares)


@stored("random intercepts")
@dataclass(frozen=True)
class RandomIntercepts:
    """The variances of a two-level model of the residuals. Each array is (m, 1, k).

    With the variances s within groups and t between them, the intercept of a group whose c observed
    cells have the mean residual r is normal, with mean c r / (c + s/t) and variance s / (c + s/t).
    """

    centre: Array
    within: Array
    prior_rows: Array  # s / t

    @classmethod
    def fit(
        cls, design: Design, residuals: GroupResiduals, stream: tuple[int, ...]
    ) -> RandomIntercepts | None:
        """Draw each table's variances. Returns None if the rows cannot tell the two apart."""
        backend, xp, (sums, counts, squares) = design.backend, design.xp, residuals
        n_rows, n_groups = int(counts.sum()), int((counts > 0).sum())
        if not 1 < n_groups < n_rows:
            return None

        def over_groups(terms: Array) -> np.ndarray:
            return backend.to_host(xp.rint(terms).astype(np.int64).sum(axis=1, keepdims=True))

        centre = over_groups(sums) / n_rows
        of_means = over_groups(sums * sums / xp.maximum(counts, 1))
        # This is the analysis of variance, with chi-squared draws for its degrees of freedom.
        m, _, k = centre.shape
        seeds = design.completions.seeds(Purpose.VARIANCE, *stream, count=2 * k)
        chances = (seeds.reshape(m, 2, k) + 0.5) / 2**32
        within = np.maximum(backend.to_host(squares) - of_means, 1)
        within = within / chdtri(n_rows - n_groups, chances[:, :1])
        between = (of_means - n_rows * centre**2) / chdtri(n_groups - 1, chances[:, 1:])
        usual_size = (n_rows - int((counts * counts).sum()) / n_rows) / (n_groups - 1)
        between = np.maximum((between - within) / usual_size, 1e-12 * within)
        return cls(*map(backend.to_device, (centre, within, within / between)))

    def draw(self, design: Design, residuals: GroupResiduals, stream: tuple[int, ...]) -> Array:
        """Return whole (m, G, k) intercepts."""
        xp, completions, counts = design.xp, design.completions, residuals.counts
        assert completions.groups is not None
        chances = [
            completions.uniforms(completions.groups.hashes, Purpose.GROUP_EFFECT, target, *stream)
            for target in range(design.plan.n_targets)
        ]
        places = (xp.stack(chances, axis=2) * len(_NORMALS)).astype(np.int64)
        means = shrunken_means(residuals.sums - counts * self.centre, counts, self.prior_rows)
        deviations = xp.sqrt(self.within / (counts + self.prior_rows))
        return xp.rint(means + deviations * design.backend.to_device(_NORMALS)[places])

    def check(self, m: int, n_targets: int) -> None:
        for array in (self.centre, self.within, self.prior_rows):
            checks.check_finite(array, (m, 1, n_targets), "group variances")
        checks.require((self.within > 0).all() and (self.prior_rows > 0).all(), "group variances")
