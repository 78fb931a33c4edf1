"""A vector autoregression, and the conditional mean of the gaps in the series that it describes.

The model says that the S series of a block follow z[t] = sum over lags l of z[t - l] A[l] + e[t],
where the innovations e[t] are normal with the covariance C. A *filter* turns the values at t and
its lags into e[t] C^(-1/2), which are independent and standard normal. The likeliest values of the
gaps minimise the sum of the squares of those. They equal what a Kalman smoother gives, but
conjugate gradients find them with matrix products over all times at once, which suits a GPU.

Adding standard normal noise to the filters' outputs before minimising turns the mean into a draw
from the gaps' joint distribution (Papandreou and Yuille 2010, "Gaussian sampling by local
perturbations").

Both devices give the same bits. Every factor of a matrix product is a whole number, small enough
for the sums to be exact in any order, and the other sums are taken as integers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.storage import checks
from gpuimpute.tags import stored

MOST_SERIES, MOST_LAGS = 64, 7  # in a block, so that a product sums at most 2**9 terms
# Values and innovations are counted in this many parts of a standard deviation, and are held within
# 2**23 parts. The filters have 2**21 parts at most, so no sum of products exceeds 2**53.
VALUE_UNIT, FILTER_UNIT = 2.0**15, 2.0**13
_LARGEST_VALUE, LARGEST_FILTER = 2.0**23, 2.0**21
_SUM_UNIT = 2.0**-8  # scales the terms of a dot product, so that millions of them fit in int64
_ROUNDING = 4.0  # Such a sum of squares is a thousandth of a deviation, where rounding takes over.
_STEPS_BETWEEN_CHECKS = 4  # Each check makes the host wait for the device.
_FADING_TIMES = 32  # Beyond the last reading, the search starts halfway to the mean this far out.


class Stopping(NamedTuple):
    """When the search ends. A step carries a reading's influence about one time into a gap."""

    most_steps: int
    tolerance: float  # the share of its first squared gradient at which a segment has converged


@stored("autoregression")
@dataclass(frozen=True)
class Autoregression:
    """The models of B blocks of S series each.

    The first times of a series lack the longer lags, so there are several filters. One that uses
    the first k lags is (B, (1 + k) S, S) float32 whole numbers, in parts of FILTER_UNIT.
    """

    lags: tuple[int, ...]  # ascending
    filters: tuple[Array, ...]  # from the one with no lag to the one with all

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of blocks, and of series in each."""
        return self.filters[0].shape[0], self.filters[0].shape[2]

    @property
    def orders(self) -> list[int]:
        """The number of lags that each filter uses."""
        return [matrix.shape[1] // matrix.shape[2] - 1 for matrix in self.filters]

    def check(self) -> None:
        checks.check_type(self.lags, tuple)
        checks.check_type(self.filters, tuple)
        for lag in self.lags:
            checks.check_whole(lag, 1, 2**16, "lags")
        checks.require(list(self.lags) == sorted(set(self.lags)) and self.filters, "lags")
        checks.check_array(self.filters[0], np.float32, (None, None, None), "filters")
        n_blocks, width = self.shape
        checks.require(n_blocks and 0 < width <= MOST_SERIES, "filters")
        for matrix in self.filters:
            checks.check_array(matrix, np.float32, (n_blocks, None, width), "filters")
            checks.require(matrix.shape[1] % width == 0, "filters")
            checks.require((np.abs(matrix) <= LARGEST_FILTER).all(), "filters")
        orders = self.orders
        checks.require(orders == sorted(set(orders)) and orders[0] == 0, "filters")
        checks.require(0 < orders[-1] == len(self.lags) <= MOST_LAGS, "filters")


class _Equations:
    """The filters at every time that a gap can affect, as a linear map of the gaps.

    Times are sorted by the filter that they use, so that each filter is one matrix product.
    """

    def __init__(self, backend: Backend, model: Autoregression, gaps: Array, ages: Array) -> None:
        self.xp = xp = backend.xp
        n_blocks, n_times, width = gaps.shape
        shifts = backend.to_device(np.array([0, *model.lags]))
        least_ages = np.array([0, *model.lags])[model.orders]
        filter_of_time = xp.searchsorted(backend.to_device(least_ages), ages, side="right") - 1

        # The equation of time t reads the times t - shift, as far as its filter has lags.
        n_read = backend.to_device(np.array(model.orders) + 1)[filter_of_time]
        is_read = xp.arange(len(shifts)) < n_read[:, None]
        reads = xp.where(is_read, xp.arange(n_times)[:, None] - shifts, 0)
        has_gap = xp.asarray(gaps.any(axis=(0, 2)))
        needed = xp.nonzero((has_gap[reads] & is_read).any(axis=1))[0]
        self.times = needed[xp.argsort(filter_of_time[needed], kind="stable")]
        bounds = xp.searchsorted(filter_of_time[self.times], xp.arange(len(model.filters) + 1))
        bounds = backend.to_host(bounds).tolist()
        self.reads = reads[self.times].reshape(-1)
        self.parts = [
            (slice(first, stop), matrix.astype(np.float64))
            for first, stop, matrix in zip(bounds, bounds[1:], model.filters, strict=False)
            if stop > first
        ]

        # A gap at time t is read by the equations of t + shift. Where there is no such equation,
        # it points to a last one that stays zero.
        self.blocks, self.gap_times, series = xp.nonzero(gaps)
        self.cells = (self.blocks * n_times + self.gap_times) * width + series
        n_equations = len(self.times)
        equation_of_time = xp.full(n_times + model.lags[-1], n_equations)
        equation_of_time[self.times] = xp.arange(n_equations)
        readers = equation_of_time[self.gap_times + shifts[:, None]]
        readers = (self.blocks * (n_equations + 1) + readers) * len(shifts)
        self.readers = (readers + xp.arange(len(shifts))[:, None]) * width + series
        self.innovations = xp.empty((n_blocks, n_equations, width))
        self.pulls = xp.zeros((n_blocks, n_equations + 1, len(shifts) * width))

    def gradient(self, values: Array, noise: Array | None = None) -> Array:
        """Return half the gradient of the sum of squared innovations, at each gap.

        `values` is (B, T, S) whole numbers, in parts of VALUE_UNIT, and the result has that unit.
        """
        xp, innovations = self.xp, self.innovations
        # The filters turn each time's values and their lags into its innovations.
        lagged = values.take(self.reads, axis=1).reshape(*innovations.shape[:2], -1)
        for part, matrix in self.parts:
            xp.matmul(lagged[:, part, : matrix.shape[1]], matrix, out=innovations[:, part])
        innovations *= 1 / FILTER_UNIT
        if noise is not None:
            innovations -= noise.take(self.times, axis=1) * VALUE_UNIT
        innovations = _whole(xp, innovations)
        # The transposed filters give each equation's pull on every value that it read. A gap's
        # gradient is the sum of the pulls on it, which `readers` locates.
        for part, matrix in self.parts:
            pulls = self.pulls[:, part, : matrix.shape[1]]
            xp.matmul(innovations[:, part], matrix.transpose(0, 2, 1), out=pulls)
        return self.pulls.take(self.readers).sum(axis=0) / FILTER_UNIT


def interpolate(xp: ArrayModule, values: Array, ages: Array) -> Array:
    """Return (B, T, S) `values` with a line in each gap, within the segments that `ages` marks."""
    n_times = values.shape[1]
    flat = xp.ascontiguousarray(values.transpose(0, 2, 1)).reshape(-1).copy()
    is_gap = xp.isnan(flat)
    gaps, readings = xp.nonzero(is_gap)[0], xp.nonzero(~is_gap)[0]
    if not len(readings):
        return xp.zeros(values.shape)
    ranks = xp.searchsorted(readings, gaps)
    before = readings[xp.maximum(ranks - 1, 0)]
    after = readings[xp.minimum(ranks, len(readings) - 1)]
    # Two cells share a segment if the later one is at least as old as they are apart.
    back, ahead = gaps - before, after - gaps
    has_before = (back > 0) & (back <= ages[gaps % n_times])
    has_after = (ahead > 0) & (ahead <= ages[after % n_times])
    earlier, later = flat[before], flat[after]
    line = earlier + (later - earlier) * back / xp.maximum(back + ahead, 1)
    nearest = xp.where(has_before, earlier, xp.where(has_after, later, 0.0))
    faded = nearest / (1 + xp.abs(xp.where(has_before, back, ahead)) / _FADING_TIMES)
    flat[gaps] = xp.where(has_before & has_after, line, faded)
    return xp.ascontiguousarray(flat.reshape(len(values), -1, n_times).transpose(0, 2, 1))


def smooth(
    backend: Backend,
    model: Autoregression,
    start: Array,
    gaps: Array,
    ages: Array,
    stopping: Stopping,
    noise: Array | None = None,
) -> Array:
    """Return `start` with the conditional mean in each gap, or a draw if there is `noise`.

    Parameters
    ----------
    start, gaps : (B, T, S) float64 and bool
        Standardised series. Their values in the gaps are where the search starts.
    ages : (T,) int64
        The number of earlier times in each time's segment. Segments are independent: each takes
        its own steps and stops by itself, so its result does not depend on the others.
    noise : (B, T, S) float64, optional
        Standard normal numbers.
    """
    xp, (_, n_times, width) = backend.xp, start.shape
    if not gaps.any():
        return start
    equations = _Equations(backend, model, gaps, ages)
    segment_starts = (xp.arange(n_times) - ages)[equations.gap_times]
    segments = _Segments(xp, equations.blocks * n_times + segment_starts)
    curvatures = _curvatures(xp, model)[equations.blocks, equations.cells % width]

    # Conjugate gradients, with the curvatures as Jacobi's preconditioner.
    whole_start = _whole(xp, start * VALUE_UNIT)
    solution = whole_start.take(equations.cells)
    residual = -equations.gradient(whole_start, noise)
    direction = residual / curvatures
    size = segments.sums(residual * direction)
    small_enough = xp.maximum(size * stopping.tolerance, _ROUNDING)
    direction_in_place = xp.zeros(start.size)
    for step in range(stopping.most_steps):
        unconverged = size > small_enough
        if step % _STEPS_BETWEEN_CHECKS == 0 and not unconverged.any():
            break
        direction = _whole(xp, direction)
        direction_in_place[equations.cells] = direction
        change = equations.gradient(direction_in_place.reshape(start.shape))
        # The direction was rounded, so the step to its lowest point is measured afresh. A tiny
        # direction can look flat, which must not cause a huge step.
        slope = segments.sums(direction * residual)
        bend = xp.maximum(segments.sums(direction * change), 1e-4 * size + 1)
        length = segments.to_gaps(unconverged * slope / bend)
        solution += length * direction
        residual -= length * change
        steepest = residual / curvatures
        size, previous_size = segments.sums(residual * steepest), size
        direction = steepest + segments.to_gaps(size / xp.maximum(previous_size, 1)) * direction

    result = start.copy()
    result.reshape(-1)[equations.cells] = solution / VALUE_UNIT
    return result


def weights_of_the_rest(without_lags: np.ndarray, same_set: np.ndarray) -> np.ndarray:
    """Return (B, S, S) whole weights, which give each set of series its mean given the rest.

    `without_lags` is a model's first filter, and `same_set` says which pairs of series share a set.
    With the precision P, the mean of the set a given the rest b is -inv(P[a, a]) P[a, b] z[b].
    """
    matrix = without_lags.astype(np.float64)
    precision = matrix @ matrix.swapaxes(1, 2)
    own = precision * same_set + np.eye(matrix.shape[1])  # Rounding might have left it singular.
    weights = -np.linalg.solve(own, precision * ~same_set).swapaxes(1, 2)
    return np.ascontiguousarray(
        np.rint(weights * FILTER_UNIT).clip(-LARGEST_FILTER, LARGEST_FILTER)
    )


def weighted_sums(xp: ArrayModule, values: Array, weights: Array) -> Array:
    """Apply `weights_of_the_rest` to (B, T, S) standardised `values`."""
    return xp.matmul(_whole(xp, values * VALUE_UNIT), weights) / (VALUE_UNIT * FILTER_UNIT)


def _curvatures(xp: ArrayModule, model: Autoregression) -> Array:
    """(B, S): the second derivative of half the squared innovations by one value of a series."""
    n_blocks, width = model.shape
    squares = (model.filters[-1].astype(np.int64) ** 2).reshape(n_blocks, -1, width, width)
    return xp.maximum(squares.sum(axis=(1, 3)) / FILTER_UNIT**2, 1e-3)


class _Segments:
    """Sums over the gaps of each segment. The gaps of a segment lie together, and share a key."""

    def __init__(self, xp: ArrayModule, keys: Array) -> None:
        self.xp = xp
        is_last = xp.concatenate([keys[1:] != keys[:-1], xp.ones(1, bool)])
        self.lasts = xp.nonzero(is_last)[0]
        self.of_gap = xp.cumsum(is_last) - is_last

    def sums(self, terms: Array) -> Array:
        running = self.xp.cumsum((terms * _SUM_UNIT).astype(np.int64)).take(self.lasts)
        running[1:] = running[1:] - running[:-1]
        return running.astype(np.float64)

    def to_gaps(self, by_segment: Array) -> Array:
        return by_segment.take(self.of_gap)


def _whole(xp: ArrayModule, values: Array) -> Array:
    return xp.rint(xp.clip(values, -_LARGEST_VALUE, _LARGEST_VALUE))
