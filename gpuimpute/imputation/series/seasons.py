"""Find the period after which the readings repeat themselves, such as a day of hours.

For each candidate period, the mean change at each phase is measured on three cycles in four, and
tested on the fourth. The period that predicts the changes best is the season. Changes are used in
place of readings because they are free of the trend, which would pass for a long season.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import NUMPY, Array, ArrayModule
from gpuimpute.models.keyed import pick, shrunken_means
from gpuimpute.storage import checks
from gpuimpute.tags import stored

_FOLDS = 4  # A cycle's profile comes from the other folds, so it holds no reading of its own.
PERIODS = (*range(2, 32), 48, 52, 96, 144, 168, 288, 336)  # in steps
# A season must explain this share of the variance of some column's changes, and a longer period
# must beat a shorter one by as much. With less, noise would pass for a season.
_LEAST_GAIN = 0.02
_MOST_GAIN = 0.5  # A calendar column, such as the hour, repeats exactly and must not decide alone.
_PRIOR_ROWS = 2.0  # They pull the mean change of a rarely seen phase towards zero.


@stored("season")
@dataclass(frozen=True)
class Season:
    """The usual level at each phase. Without a season, the period is 1 and the level is 0."""

    step: float
    profiles: Array  # (folds, period, p) float64, in spreads of the group

    def at(self, xp: ArrayModule, times: Array) -> Array:
        """Return (m, p) levels, for (m,) or (m, p) `times`."""
        period, p = self.profiles.shape[1:]
        slots = _slots(xp, times, self.step, period)
        return pick(xp, self.profiles.reshape(-1, p), slots)

    def check(self, n_columns: int) -> None:
        checks.check_finite(self.profiles, (_FOLDS, None, n_columns), "season")
        checks.require(self.profiles.size and 0 < self.step < np.inf, "season")


def _slots(xp: ArrayModule, times: Array, step: float, period: int) -> Array:
    """Number each time's fold and phase, as fold x period + phase."""
    steps = xp.rint(xp.clip(times / step, -(2.0**62), 2.0**62)).astype(np.int64)
    return steps % (_FOLDS * period)


def find_season(times: np.ndarray, changes: np.ndarray, step: float) -> Season:
    """`changes` is (m, p) on the host: each reading less the one a step earlier, or NaN."""
    p, is_observed = changes.shape[1], ~np.isnan(changes)
    changes = np.nan_to_num(changes)
    total_squares = (changes**2).sum(axis=0) + 1e-300
    best, highest_gain = np.zeros((_FOLDS, 1, p)), 0.0
    for period in PERIODS:
        if not len(times) or np.ptp(times) < (_FOLDS - 1) * period * step:
            break
        slots = _slots(NUMPY, times, step, period)
        sums, counts = (_sum_by_slot(slots, terms, period) for terms in (changes, is_observed))
        means = shrunken_means(sums.sum(axis=0) - sums, counts.sum(axis=0) - counts, _PRIOR_ROWS)
        means -= means.mean(axis=1, keepdims=True)
        explained = (2 * means * sums - means**2 * counts).sum(axis=(0, 1)) / total_squares
        gain = np.where(explained > _LEAST_GAIN, np.minimum(explained, _MOST_GAIN), 0).sum()
        if gain > highest_gain * (1 + _LEAST_GAIN):
            levels = np.cumsum(means, axis=1)
            best, highest_gain = levels - levels.mean(axis=1, keepdims=True), gain
    return Season(step, best)


def _sum_by_slot(slots: np.ndarray, terms: np.ndarray, period: int) -> np.ndarray:
    """Return the (folds, period, p) sums of the (m, p) `terms`."""
    p = terms.shape[1]
    cells = (slots[:, None] * p + np.arange(p)).ravel()
    return np.bincount(cells, terms.ravel(), _FOLDS * period * p).reshape(_FOLDS, period, p)
