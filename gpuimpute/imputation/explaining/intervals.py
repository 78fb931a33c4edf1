"""Intervals about numeric fills, by split conformal prediction.

A cell's *spread* on each side is the root mean squared distance of its donors from its fill. An
interval is the spread times a factor for the column. The factor is the least that covers the asked
share of the cells which the imputer hid from itself and filled while it was fitted.
"""

from __future__ import annotations

from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gpuimpute.imputation.explaining.calibration import HiddenCells
from gpuimpute.imputation.explaining.donors import DonorFinder
from gpuimpute.rules.censoring.gaps import CensoredGaps
from gpuimpute.rules.censoring.model import Censoring

_LEAST_SPREAD = 0.02  # in standard deviations of the column, for a cell whose donors all agree
# Each side takes this share of the whole variance too, as a fill at the edge of its donors can
# still err outwards.
_BORROWED = 0.25
# In a series, the hidden cells choose how far a width follows the spread and the remoteness. These
# are the powers that they choose from. With fewer cells the choice would follow their noise.
_POWERS, _CELLS_TO_CHOOSE = tuple(product((1.0, 0.5, 0.0), (0.0, 0.25, 0.5))), 100
_USUAL_SHARE = 0.8  # of the hidden cells. The rest are too few for the factor to hold for them.
_CENSORED_DRAWS = 200  # Their quantiles are then right to about a quarter of a percentage point.


class Surroundings(NamedTuple):
    """What shapes the intervals of g cells."""

    spreads: np.ndarray  # (g, 2): below the fill and above it
    to_median: np.ndarray  # (g,): the donors' median, less the fill
    lost: np.ndarray  # (g,): as `DonorFinder.lost_share`
    remoteness: np.ndarray  # (g,)

    def scales(self, powers: tuple[float, float]) -> np.ndarray:
        return np.asarray(self.spreads ** powers[0] * self.remoteness[:, None] ** powers[1])


def survey_cells(
    finder: DonorFinder, column: int, rows: np.ndarray, fills: np.ndarray, remoteness: np.ndarray
) -> Surroundings:
    """Measure the donors of `column` about its (g,) `fills` in the (g, p) `rows`."""
    values, squares, to_median = finder.sample[:, column], np.empty((len(rows), 2)), fills.copy()
    for part, donors in finder.find(column, rows):
        distances = finder.layout.misses(column, values[donors.rows], fills[part, None])
        weighted = donors.weights * distances**2
        squares[part, 0] = (weighted * (distances < 0)).sum(axis=1)
        squares[part, 1] = weighted.sum(axis=1) - squares[part, 0]
        to_median[part] = _weighted_medians(distances, donors.weights)
    spreads = np.sqrt(np.maximum(squares, 0) + _BORROWED * squares.sum(axis=1, keepdims=True))
    least = _LEAST_SPREAD * np.nanstd(values) or 1.0
    return Surroundings(spreads + least, to_median, finder.lost_share(column, rows), remoteness)


def _weighted_medians(distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(distances, axis=1, kind="stable")
    reached = np.take_along_axis(weights, order, axis=1).cumsum(axis=1) >= 0.5
    cells = np.arange(len(distances))
    return np.asarray(distances[cells, order[cells, reached.argmax(axis=1)]])


def can_vouch(hidden: HiddenCells, confidence: float) -> bool:
    """Whether there are enough hidden cells for such an interval: nine for 90%."""
    return bool(len(hidden.rows) >= confidence * (len(hidden.rows) + 1) - 1e-9)


def half_widths(
    gaps: Surroundings,
    hidden: Surroundings,
    misses: np.ndarray,
    weights: np.ndarray,
    confidence: float,
    in_series: bool,
) -> np.ndarray:
    """Return how far the interval of each of g `gaps` reaches below and above its fill, (g, 2).

    `misses` holds the truth less the fill of the `hidden` cells, and `weights` their weights.
    """
    candidates = _POWERS if in_series and len(misses) >= _CELLS_TO_CHOOSE else _POWERS[:1]
    # A method can be far closer than its donors, so that the factor is small. That says little of a
    # row which lacks more than most hidden cells did. Its factor moves towards a normal spread's.
    normal = 0.0 if in_series else NormalDist().inv_cdf((1 + confidence) / 2)
    usual_loss = min(float(np.quantile(hidden.lost, _USUAL_SHARE)), 1 - 1e-9)

    # The cells of a run err together, and about as many of them as their remoteness.
    n_together = max(1.0, min(hidden.remoteness.mean(), len(misses) * (1 - confidence) / 2))

    def unusual(cells: Surroundings) -> np.ndarray:
        return np.asarray((np.maximum(cells.lost - usual_loss, 0) / (1 - usual_loss)) ** 2)

    def widths(cells: Surroundings, powers: tuple[float, float], factor: float) -> np.ndarray:
        factors = factor + max(normal - factor, 0) * unusual(cells)
        return np.asarray(cells.scales(powers) * factors[:, None])

    def least_factor(powers: tuple[float, float]) -> float:
        below, above = hidden.scales(powers).T
        needed = np.maximum(-misses / below, misses / above)
        granted = unusual(hidden)
        reduced = (needed - normal * granted) / np.maximum(1 - granted, 1e-12)
        needed = np.where(needed < normal, np.maximum(reduced, 0), needed)
        return _conformal_quantile(needed, weights, confidence, n_together)

    def interval_score(fit: tuple[tuple[float, float], float]) -> float:
        """Winkler's score: the width, and a penalty for how far the truth lies outside."""
        below, above = widths(hidden, *fit).T
        outside = np.maximum(np.maximum(-misses - below, misses - above), 0)
        return float(weights @ (below + above + 2 / (1 - confidence) * outside))

    best = min(((powers, least_factor(powers)) for powers in candidates), key=interval_score)
    if in_series:
        return widths(gaps, *best)
    # Where one value fills most of a column, the trial can hit it exactly and leave a factor of 0,
    # while the real fills are just beside it. So the donors' median is taken in.
    return np.maximum(widths(gaps, *best), gaps.to_median[:, None] * [-1, 1])


def _conformal_quantile(
    scores: np.ndarray, weights: np.ndarray, confidence: float, n_more: float
) -> float:
    """The least score that reaches `confidence`, if `n_more` cells lay above all the scores."""
    order = np.argsort(scores, kind="stable")
    reached = np.cumsum(weights[order]) / (weights.sum() + n_more * weights.mean())
    rank = min(int(np.searchsorted(reached, confidence - 1e-9)), len(order) - 1)
    return float(scores[order[rank]])


def censored_draws(
    gaps: CensoredGaps, model: Censoring, values: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Return (draws, n, q) values for the censored columns of the (n, p) `values`.

    All rows share their random numbers, so that a row's interval does not depend on the others.
    The numbers are a Latin hypercube, which spreads so few draws evenly.
    """
    evenly = (np.arange(_CENSORED_DRAWS) + 0.5) / _CENSORED_DRAWS
    uniforms = random.permuted(np.tile(evenly, (model.n_steps, model.n_uniforms, 1)), axis=2)
    found = []
    for steps in uniforms.transpose(2, 0, 1):
        matrix = values.copy()
        for step in steps:
            matrix[:, gaps.columns] = gaps.draws(model, matrix, np.tile(step, (len(matrix), 1)))
        found.append(matrix[:, gaps.columns])
    return np.array(found)
