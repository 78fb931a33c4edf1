"""Decide whether an error on new rows is higher than that of the fit by more than chance.

Both errors come from a few hundred hidden cells, and one rare, large miss can move either. So the
test asks how often a sample like the fit's, if it were drawn from the new losses, would have as
low a mean as the fit had. A saddlepoint approximation gives that chance without assuming any shape
for the losses. Let a be the fit's mean loss, and M the least, over all tilts t > 0, of the mean of
exp(-t (loss - a)). For n cells the chance is that of a normal score below -sqrt(-2 n log M).

A few huge misses can hide that all the ordinary ones have grown. So a column of numbers is tested a
second time, with each miss capped at a size that the fit recorded.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

FALSE_ALARMS = 0.05  # the share of unchanged tables in which some column may be called stale
# An error may rise by this factor and still hold. With enough cells a test would find any rise,
# even the small one that comes from hiding more cells than the fit did.
TOLERATED_RISE = 1.1
# In units of 1 / a. The largest serves a fit that made no mistake at all.
_TILTS = np.geomspace(1e-2, 1e2, 33)
# In encoded units, where values reach about 1. Trees hold their fills as float32.
_ROUNDING = 1e-6


class Losses(NamedTuple):
    """The hidden cells of one column of the new rows. Each array has one entry for each."""

    values: np.ndarray  # squared errors, or 1 for a wrong level and 0 for the right one
    weights: np.ndarray
    clusters: np.ndarray  # Cells with the same number may have related errors.
    is_squared: bool
    is_series: bool = False  # The clusters are then runs, which the fit hid too.


class FittedError(NamedTuple):
    """What the fit measured for one column, in encoded units."""

    error: float
    n_cells: float
    # The size at which misses were capped, and their error then. Old models have NaN for both.
    cap: float
    capped_error: float


def chance_for_column(new: Losses, fitted: FittedError) -> float:
    """The lower chance of the two tests, or NaN if the fit stated no error.

    The capped misses count only if the plain error has risen too, since that is the one stated.
    """
    chance = chance_of_such_a_rise(new, fitted.error, fitted.n_cells)
    if chance < 1 and new.is_squared and fitted.cap > 0:
        capped = new._replace(values=np.minimum(new.values, fitted.cap**2))
        return min(chance, chance_of_such_a_rise(capped, fitted.capped_error, fitted.n_cells))
    return chance


def chance_of_such_a_rise(new: Losses, fitted_error: float, n_fitted: float) -> float:
    """The chance of so large a rise, if the true error rose by `TOLERATED_RISE` at most.

    `fitted_error` is in encoded units, and rests on `n_fitted` cells. If it is NaN, so is this.
    It is 1 if the error on the new cells is itself within the tolerance.
    """
    if np.isnan(fitted_error):
        return np.nan
    tolerated = (TOLERATED_RISE * fitted_error + _ROUNDING) ** (2 if new.is_squared else 1)
    shares = new.weights / new.weights.sum()
    if shares @ new.values <= tolerated:
        return 1.0
    # The variances of the two means add up, as that of one mean of fewer cells.
    design_effect = _design_effect(new, shares)
    n_new = 1 / (shares @ shares) / design_effect
    n_old = max(n_fitted, 1) / (design_effect if new.is_series else 1)
    n_cells = 1 / (1 / n_new + 1 / n_old)
    tilted_means = np.exp(_TILTS[:, None] * (1 - new.values / tolerated)) @ shares
    least = min(max(float(tilted_means.min()), 1e-300), 1.0)
    approximate = math.erfc(math.sqrt(-n_cells * math.log(least))) / 2
    # The approximation is too low when misses are rare. The fit may simply have met none of them.
    all_small = float(shares @ (new.values <= tolerated)) ** max(n_fitted, 1)
    return max(approximate, float(all_small))


def _design_effect(new: Losses, shares: np.ndarray) -> float:
    """Kish's factor by which the clusters raise the variance of the mean loss."""
    deviations = shares * (new.values - shares @ new.values)
    if (independent := deviations @ deviations) == 0:
        return 1.0
    by_cluster = np.bincount(new.clusters, deviations)
    return max(float(by_cluster @ by_cluster / independent), 1.0)
