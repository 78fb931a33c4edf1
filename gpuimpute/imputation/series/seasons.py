"""Find the period after which the readings repeat themselves, such as a day of hours."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.models.keyed import pick
from gpuimpute.tags import stored

FOLDS = 4  # a cycle's profile comes from the other folds, so it holds no reading of its own
PERIODS = (*range(2, 32), 48, 52, 96, 144, 168, 288, 336)  # in steps
_LEAST_GAIN = 0.02  # of the variance of the changes from step to step, in some column
_PRIOR_ROWS = 2.0


@stored("season")
@dataclass(frozen=True)
class Season:
    step: float
    profiles: Array  # (FOLDS, period, p) float64, in spreads of the group

    def at(self, xp: Array, times: Array) -> Array:
        """(m, p), for (m,) or (m, p) `times`."""
        period, p = self.profiles.shape[1:]
        slots = _slots(xp, times, self.step, FOLDS * period)
        return pick(xp, self.profiles.reshape(-1, p), slots)


def _slots(xp: Array, times: Array, step: float, count: int) -> Array:
    return xp.rint(xp.clip(times / step, -(2.0**62), 2.0**62)).astype(np.int64) % count


def find_season(times: np.ndarray, changes: np.ndarray, step: float) -> Season:
    """`changes` is (m, p) on the host: each reading less the one a step earlier, or NaN.

    Changes are free of the trend, which would pass for a long season.
    """
    p, seen = changes.shape[1], ~np.isnan(changes)
    changes = np.nan_to_num(changes)
    totals, best, highest = (changes**2).sum(axis=0) + 1e-300, np.zeros((FOLDS, 1, p)), 0.0
    for period in PERIODS if len(times) else ():
        if np.ptp(times) < (FOLDS - 1) * period * step:
            break
        cells = (_slots(np, times, step, FOLDS * period)[:, None] * p + np.arange(p)).ravel()
        sums, counts = (
            np.bincount(cells, terms.ravel(), FOLDS * period * p).reshape(FOLDS, period, p)
            for terms in (changes, seen)
        )
        means = (sums.sum(axis=0) - sums) / (counts.sum(axis=0) - counts + _PRIOR_ROWS)
        means -= means.mean(axis=1, keepdims=True)
        gains = (2 * means * sums - means**2 * counts).sum(axis=(0, 1)) / totals
        # A calendar column, such as the hour, repeats exactly and must not decide alone.
        gain = np.where(gains > _LEAST_GAIN, np.minimum(gains, 0.5), 0).sum()
        if gain > highest * (1 + _LEAST_GAIN):
            levels = np.cumsum(means, axis=1)
            best, highest = levels - levels.mean(axis=1, keepdims=True), gain
    return Season(step, best)
