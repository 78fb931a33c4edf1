"""A multivariate smoother: each gap's mean, or a draw of it, given all the related readings.

A *series* is one column of one group. There are two kinds of smoother:

- Within groups, the columns of a group inform each other, by one model that all groups share. It
  serves a wide table, and any group of a long one, seen before or not.
- Across groups, each series has coefficients of its own on a block of series that resemble it,
  whatever their group. It learns which station of a network can stand in for which.

A block has a bounded size, so the cost grows with the cells and not with the number of groups.
`autoregression.py` has the model, and `estimation.py` fits it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import NUMPY, Array, ArrayModule
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.series.autoregression import (
    Autoregression,
    Stopping,
    interpolate,
    smooth,
    weighted_sums,
    weights_of_the_rest,
)
from gpuimpute.imputation.series.estimation import choose_lags, fit_autoregression, similar_series
from gpuimpute.imputation.series.grid import is_evenly_spaced, moment_means, place_on_grid
from gpuimpute.imputation.series.scaling import SeriesScaling, fit_scaling
from gpuimpute.models.order import Order
from gpuimpute.models.ridge import one_thread
from gpuimpute.storage import checks
from gpuimpute.table.sample import mix
from gpuimpute.tags import stored

# More steps would gain little for a mean. A draw needs more, or long gaps would vary too little.
_FOR_MEANS, _FOR_DRAWS = Stopping(56, 1e-4), Stopping(256, 1e-6)
# A wider block finds more helpers for a series, and needs more times to tell them from chance.
WIDEST_BLOCK, _TIMES_A_SERIES = 48, 12
_FEWEST_TIMES = 48  # that follow another, for any model to be fitted
_FIT_CELLS, _FIT_STRETCHES = 2**18, 8  # The host fits this many cells, in stretches of time.
# A long series is cut into segments of about this many cells, which bounds the workspace. A cell
# beside a cut has readings on one side only.
_SEGMENT_CELLS, _SHORTEST_SEGMENT = 2**20, 2**10
_CPU_CELLS = 2**16  # The CPU solves this many at a time, which then stay in its cache.
_BYTES_A_CELL = 256  # of the search's workspace
_LEAST_DENSITY = 0.5  # the share of its groups that a network must have at a typical time
_NETWORK_LAGS = (1, 2)  # The other groups show the season, so a network needs no long lags.
_NOISE_BITS = 12


class _OnGrid(NamedTuple):
    """The standardised series of a table, at the T slots of a grid."""

    values: Array  # (T, N + 1): the N series, and a last one of zeros that pads the blocks
    ages: Array  # (T,)
    moments: Array  # (m,): the moments that are on the grid
    cells: Array  # (m, q): where each of their columns is in the flattened `values`


@stored("smoother")
@dataclass(frozen=True)
class Smoother:
    """A fitted smoother of q numeric columns."""

    columns: Array  # (q,) int64: their positions in the encoded matrix
    across_groups: bool
    step: float  # the time between two slots of the grid
    scaling: SeriesScaling
    # (B, S) int64: the series of each block, padded with -1. Across groups, column j of the known
    # group g is the series g q + j.
    blocks: Array
    model: Autoregression

    def mean(self, order: Order, values: Array) -> Array:
        """Return (n, q) conditional means of `columns`, which are valid in their gaps.

        `values` is the (n, p) encoded matrix. The result is NaN where the smoother has nothing to
        go by: in a row that lacks a key, in a group that never shows the column, and across groups
        in a group that it does not know.
        """
        return self._solve(order, values, None, None)

    def draw(self, order: Order, values: Array, seed: int, weights: Array | None = None) -> Array:
        """As `mean`, but return one draw from the joint distribution of all the gaps.

        With `weights_of_other_groups`, every cell is then estimated from the other groups' cells.
        """
        return self._solve(order, values, seed, weights)

    def weights_of_other_groups(self, backend: Backend) -> Array:
        """Return the weights that estimate each series from those of other groups at its time."""
        groups = backend.to_host(self.blocks) // len(self.columns)
        same_group = groups[:, :, None] == groups[:, None, :]
        without_lags = backend.to_host(self.model.filters[0])
        return backend.to_device(weights_of_the_rest(without_lags, same_group))

    def check(self, layout: Layout) -> None:
        checks.check_array(self.columns, np.int64, (None,), "columns of a smoother")
        checks.check_positions(self.columns.tolist(), layout.n_columns, "columns of a smoother")
        checks.require(not layout.n_levels[self.columns].any(), "columns of a smoother")
        checks.check_type(self.across_groups, bool)
        checks.require(type(self.step) is float and 0 < self.step < np.inf, "step of a smoother")
        checks.check_type(self.scaling, SeriesScaling)
        self.scaling.check(len(self.columns))
        checks.check_type(self.model, Autoregression)
        self.model.check()
        checks.check_array(self.blocks, np.int64, self.model.shape, "blocks of series")
        n_series = len(self.columns) * (len(self.scaling.hashes) if self.across_groups else 1)
        members = np.sort(self.blocks[self.blocks != -1])
        checks.require(n_series and np.array_equal(members, range(n_series)), "blocks of series")

    def _solve(self, order: Order, values: Array, seed: int | None, weights: Array | None) -> Array:
        backend, xp = order.backend, order.backend.xp
        readings = moment_means(order, values[:, self.columns])
        scores, centres, scales = self.scaling.standardise(order, readings)
        estimates = xp.full(readings.shape, np.nan)
        grid = _put_on_grid(order, scores, self.scaling, self.step, self.across_groups)
        if grid is None:
            return estimates[order.moment]
        slot_keys = None if seed is None else self._slot_keys(order, grid, seed)
        most_cells = (
            min(_CPU_CELLS, backend.budget)
            if backend.name == "cpu"
            else backend.budget // _BYTES_A_CELL
        )
        for part in _whole_segments(order, grid.ages, most_cells // self.blocks.size + 1):
            given, ages = _in_blocks(xp, grid.values[part], self.blocks), grid.ages[part]
            start, gaps = interpolate(xp, given, ages), xp.isnan(given)
            noise = None if slot_keys is None else self._noise(order, slot_keys[part])
            stopping = _FOR_MEANS if noise is None else _FOR_DRAWS
            with one_thread():
                solved = smooth(backend, self.model, start, gaps, ages, stopping, noise)
                if weights is not None:
                    solved = weighted_sums(xp, solved, weights)
            grid.values[part, self.blocks.reshape(-1)] = solved.transpose(1, 0, 2).reshape(
                len(ages), -1
            )
        estimates[grid.moments] = grid.values.take(grid.cells)
        estimates = estimates * scales[order.group] + centres[order.group]
        return self.scaling.restore(xp, estimates)[order.moment]

    def _slot_keys(self, order: Order, grid: _OnGrid, seed: int) -> Array:
        """(T,) uint64 hashes of the seed, the group and the slot's place in that group."""
        xp = order.backend.xp
        keys = xp.arange(len(grid.ages))
        if not self.across_groups:
            first_slots = grid.cells[order.firsts[:-1], 0] // grid.values.shape[1]
            group = xp.searchsorted(first_slots, keys, side="right") - 1
            keys = keys - first_slots[group] + order.hashes[group]
        return mix(mix(keys.astype(np.uint64)) + np.uint64(seed))

    def _noise(self, order: Order, slot_keys: Array) -> Array:
        """(B, T, S) standard normal numbers, which hashes pick from a table of quantiles."""
        backend, (n_blocks, width) = order.backend, self.blocks.shape
        # The first column keeps the noise of two smoothers of one table apart.
        series = backend.xp.arange(n_blocks * width) + (self.columns[0] << 32)
        hashes = mix(slot_keys[:, None] + series.astype(np.uint64).reshape(n_blocks, 1, width))
        picks = (hashes >> np.uint64(64 - _NOISE_BITS)).astype(np.int64)
        return backend.to_device(_normal_quantiles()).take(picks)


@cache
def _normal_quantiles() -> np.ndarray:
    shares = (np.arange(2**_NOISE_BITS) + 0.5) / 2**_NOISE_BITS
    return np.array([NormalDist().inv_cdf(share) for share in shares])


def _put_on_grid(
    order: Order, scores: Array, scaling: SeriesScaling, step: float, across_groups: bool
) -> _OnGrid | None:
    """Spread the (M, q) `scores` over a grid. Across groups, return None if none is known."""
    xp, q = order.backend.xp, scores.shape[1]
    if across_groups:
        n_known, known = len(scaling.hashes), order.find(scaling.hashes)[order.group]
        moments = xp.nonzero(known < n_known)[0]
        if not len(moments):
            return None
        times, time_of_moment = xp.unique(order.times[moments], return_inverse=True)
        n_series, series, first_series = n_known * q, xp.zeros(len(times)), known[moments] * q
    else:
        moments = time_of_moment = xp.arange(len(scores))
        n_series, series, first_series = q, order.group, xp.zeros(len(scores), np.int64)
        times = order.times
    longest_segment = max(_SEGMENT_CELLS // n_series, _SHORTEST_SEGMENT)
    slots, ages = place_on_grid(xp, times, series, step, longest_segment)
    cells = (slots[time_of_moment] * (n_series + 1) + first_series)[:, None] + xp.arange(q)
    values = xp.full((len(ages), n_series + 1), np.nan)
    values[:, -1] = 0.0
    values.reshape(-1)[cells] = scores[moments]
    return _OnGrid(values, ages, moments, cells)


def _in_blocks(xp: ArrayModule, values: Array, blocks: Array) -> Array:
    """Rearrange (T, N + 1) `values` as (B, T, S)."""
    return xp.ascontiguousarray(values[:, blocks].transpose(1, 0, 2))


def _whole_segments(order: Order, ages: Array, n_slots: int) -> list[slice]:
    """Cut the grid between segments, into parts of about `n_slots`."""
    marks = order.backend.xp.arange(0, len(ages), n_slots)
    starts = np.unique(order.backend.to_host(marks - ages[marks])).tolist()
    return [
        slice(first, stop) for first, stop in zip(starts, [*starts[1:], len(ages)], strict=True)
    ]


def fit_smoothers(
    order: Order,
    values: Array,
    layout: Layout,
    columns: np.ndarray,
    rng: np.random.Generator,
    across_groups: bool = False,
    widest_block: int = WIDEST_BLOCK,
) -> tuple[Smoother, ...]:
    """Fit smoothers of the numbers among the (p,) bool `columns` of the (n, p) encoded `values`.

    Columns that may all inform each other share the first smoother. The rest share a second, in
    which each series has only its own readings. Arrays are on the order's device. There is no
    smoother for times that are uneven or too few, or when later rows may not be used.
    """
    if not (order.look_ahead and is_evenly_spaced(order)):
        return ()
    numeric = columns & (layout.n_levels == 0) & ~order.constant_within_groups(values)
    is_free = layout.predictors.copy()
    is_free[layout.restricted] = False
    found = [_fit(order, values, numeric & is_free, widest_block, across_groups, rng)]
    if not across_groups:
        found.append(_fit(order, values, numeric & ~is_free, 1, False, rng))
    return tuple(smoother for smoother in found if smoother is not None)


def _fit(
    order: Order,
    values: Array,
    chosen: np.ndarray,
    widest_block: int,
    across_groups: bool,
    rng: np.random.Generator,
) -> Smoother | None:
    backend = order.backend
    if not chosen.any() or (across_groups and not _is_network(order)):
        return None
    columns = backend.to_device(np.flatnonzero(chosen))
    readings = moment_means(order, values[:, columns])
    scaling = fit_scaling(order, readings, always_by_group=across_groups)
    scores = scaling.standardise(order, readings)[0]
    grid = _put_on_grid(order, scores, scaling, order.step, across_groups)
    assert grid is not None
    slots, ages = _stretches_to_fit(len(grid.ages), grid.values.shape[1])
    sample = backend.to_host(grid.values[backend.to_device(slots)])
    ages = np.minimum(ages, backend.to_host(grid.ages[backend.to_device(slots)]))
    if np.count_nonzero(ages) < _FEWEST_TIMES:
        return None

    width = int(np.clip(len(ages) // _TIMES_A_SERIES, 1, widest_block))
    blocks = similar_series(sample[:, :-1], ages, width)
    lags = _NETWORK_LAGS if across_groups else choose_lags(sample[:, :-1], ages)
    lags = tuple(lag for lag in lags if lag == 1 or np.sum(ages >= lag) >= _FEWEST_TIMES / 2)
    model = fit_autoregression(_in_blocks(NUMPY, sample, blocks), ages, lags, rng)
    model = replace(model, filters=tuple(map(backend.to_device, model.filters)))
    return Smoother(columns, across_groups, order.step, scaling, backend.to_device(blocks), model)


def _is_network(order: Order) -> bool:
    """Whether there are several groups, which mostly have rows at the same times."""
    times, n_groups = order.times[order.has_keys[order.group]], int(order.has_keys.sum())
    n_times = len(order.backend.xp.unique(times))
    return n_groups > 1 and len(times) >= _LEAST_DENSITY * n_groups * n_times


def _stretches_to_fit(n_slots: int, n_series: int) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spread stretches of slots, and each slot's place in its stretch."""
    length = max(_FIT_CELLS // n_series // _FIT_STRETCHES, 64)
    if n_slots <= length * _FIT_STRETCHES:
        return np.arange(n_slots), np.arange(n_slots)
    firsts = np.linspace(0, n_slots - length, _FIT_STRETCHES).astype(np.int64)
    places = np.tile(np.arange(length), _FIT_STRETCHES)
    return np.repeat(firsts, length) + places, places
