"""Put the readings of every group on one scale, on which a linear model in time can serve them all.

A skewed column, such as a concentration, is replaced by its square root, because its changes grow
with its level. A logarithm would do too, but only the root is the same on both devices. Each series
is then measured from its group's mean, in its group's mean absolute deviation. Short groups that
look alike, such as windows of one series, share one mean and deviation, since their own are noisy.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.models.keyed import Totals, shrunken_means
from gpuimpute.models.order import Order
from gpuimpute.storage import checks
from gpuimpute.tags import stored

_SKEWED = 1.0  # the skewness past which a column's root is taken
_LONG_GROUP = 128  # readings, which measure a group's own mean and deviation well enough
_UNLIKE_GROUPS = 2.0  # Groups differ if the overall deviation is this many times their own.
_PRIOR_ROWS = 0.05  # at the usual deviation, so that a constant series has a scale
_FEWEST_FOR_SCALE = 3
_SAMPLE = 2**13


@stored("series scaling")
@dataclass(frozen=True)
class SeriesScaling:
    """The scales of q columns. Arrays are float64 unless noted."""

    floors: Array  # (q,): the value whose root is 0, or NaN for a column that keeps its values
    by_group: bool
    hashes: Array  # (G,) int64, ascending: the fitted groups, if `by_group`
    # (G + 1, q), and NaN where a group had no reading. The last row holds the overall mean and the
    # usual deviation.
    centres: Array
    scales: Array

    def check(self, q: int) -> None:
        checks.check_array(self.floors, np.float64, (q,), "floors of series")
        checks.check_type(self.by_group, bool)
        checks.check_array(self.hashes, np.int64, (None,), "known groups")
        shape = (len(self.hashes) + 1, q)
        checks.check_array(self.centres, np.float64, shape, "centres of series")
        checks.check_finite(self.scales, shape, "scales of series")
        has_infinity = np.isinf(self.centres).any() or np.isinf(self.floors).any()
        checks.require(not has_infinity and (self.scales > 0).all(), "scales of series")

    def take_roots(self, xp: ArrayModule, readings: Array) -> Array:
        """A new reading below the floor gets a negative root."""
        above = readings - self.floors
        return xp.where(xp.isnan(self.floors), readings, xp.sign(above) * xp.sqrt(xp.abs(above)))

    def restore(self, xp: ArrayModule, roots: Array) -> Array:
        """The inverse of `take_roots`."""
        return xp.where(xp.isnan(self.floors), roots, roots * xp.abs(roots) + self.floors)

    def standardise(self, order: Order, readings: Array) -> tuple[Array, Array, Array]:
        """Return the scores of (M, q) `readings`, and the (G, q) centres and scales of the groups.

        A group that was not fitted is measured by its own readings. A centre is NaN for a series of
        which nothing is known.
        """
        xp, roots = order.backend.xp, self.take_roots(order.backend.xp, readings)
        own_centres, own_scales = _measure_groups(order, roots, self.scales[-1])
        known = order.find(self.hashes)
        centres, scales = self.centres[known], self.scales[known]
        if self.by_group:
            is_new = (known == len(self.hashes))[:, None] | xp.isnan(centres)
            centres = xp.where(is_new, own_centres, centres)
            scales = xp.where(is_new, own_scales, scales)
        centres = xp.where(order.has_keys[:, None], centres, np.nan)
        return (roots - centres[order.group]) / scales[order.group], centres, scales


def _group_sums(order: Order, by_moment: Array) -> tuple[Array, Array]:
    return Totals(order.backend, by_moment).over((order.firsts[:-1], order.firsts[1:]))


def _measure_groups(order: Order, roots: Array, usual_scales: Array) -> tuple[Array, Array]:
    """Return each group's mean, or NaN, and its mean absolute deviation."""
    xp = order.backend.xp
    sums, counts = _group_sums(order, roots)
    centres = xp.where(counts > 0, sums / xp.maximum(counts, 1), np.nan)
    deviations = _group_sums(order, xp.abs(roots - centres[order.group]))[0]
    scales = shrunken_means(deviations, counts, _PRIOR_ROWS, usual_scales)
    return centres, xp.where(counts >= _FEWEST_FOR_SCALE, scales, usual_scales)


def fit_scaling(order: Order, readings: Array, always_by_group: bool) -> SeriesScaling:
    """Measure the (M, q) `readings` of the moments in `order`."""
    backend, xp, q = order.backend, order.backend.xp, readings.shape[1]
    some = slice(None, None, 1 + len(readings) // _SAMPLE)
    sample = backend.to_host(readings[some])
    centred = sample - _column_means(sample)
    is_skewed = _column_means(centred**3) > _SKEWED * _column_means(centred**2) ** 1.5
    lowest = xp.where(xp.isnan(readings), np.inf, readings).min(axis=0)
    floors = xp.where(backend.to_device(is_skewed), lowest, np.nan)
    scaling = SeriesScaling(floors, False, order.hashes[:0], xp.zeros((1, q)), xp.ones((1, q)))

    roots = scaling.take_roots(xp, readings)
    group_centres = _measure_groups(order, roots, xp.ones(q))[0]
    sample = backend.to_host(roots[some])
    centre = _column_means(sample)
    overall = np.maximum(_column_means(np.abs(sample - centre)), 1e-9)
    within = np.abs(sample - backend.to_host(group_centres[order.group[some]]))
    within = np.maximum(_column_means(within), 1e-3 * overall)
    groups_are_long = len(readings) >= _LONG_GROUP * int(order.has_keys.sum())
    groups_differ = np.log(overall / within).mean() > np.log(_UNLIKE_GROUPS)
    if not (always_by_group or groups_are_long or groups_differ):
        to_device = backend.to_device
        return replace(scaling, centres=to_device(centre[None]), scales=to_device(overall[None]))

    last_centre, usual = backend.to_device(centre[None]), backend.to_device(within[None])
    centres, scales = _measure_groups(order, roots, usual)
    groups = xp.nonzero(order.has_keys)[0]
    return SeriesScaling(
        floors,
        True,
        order.hashes[groups],
        xp.concatenate([centres[groups], last_centre]),
        xp.concatenate([scales[groups], usual]),
    )


def _column_means(sample: np.ndarray) -> np.ndarray:
    """The mean of each column's observed cells, or 0 if it has none."""
    return np.nansum(sample, axis=0) / np.maximum((~np.isnan(sample)).sum(axis=0), 1)
