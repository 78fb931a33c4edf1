"""Fit a vector autoregression to series that have gaps, on the host.

The method is stochastic EM. The gaps start on a line. Then the model is fitted to the completed
series, the gaps are drawn from the model, and so on. Draws are used in place of means because means
are too smooth, and a model that is fitted to them would understate its innovations.

Each fit is a ridge regression that pulls a series towards its own autoregression, much as the
Minnesota prior does. A series thus leans on the others only as far as cross-validation supports it.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.types import NUMPY
from gpuimpute.imputation.series.autoregression import (
    FILTER_UNIT,
    LARGEST_FILTER,
    Autoregression,
    Stopping,
    interpolate,
    smooth,
)
from gpuimpute.imputation.series.seasons import PERIODS
from gpuimpute.models.correlation import correlation_strengths, most_correlated
from gpuimpute.models.ridge import one_thread, solve_ridge

# The first rounds use one lag, because longer ones would learn the straightness of the first lines.
# More rounds help where most cells are missing, and each costs about a third of a fill.
_ROUNDS_WITH_ONE_LAG, _ROUNDS_WITH_ALL_LAGS = 2, 4
_BRIEF_SEARCH = Stopping(24, 1e-4)  # Each round goes on from the last, so none needs to converge.
_FOLDS = 4  # stretches of time
_PENALTIES = np.array([3.0, 30.0, 300.0, 3e3, 1e5])  # in times
_POOLED_TIMES = 30  # A series' own autoregression leans this much on that of its whole block.
# No innovation counts as smaller than this, in variances of its series. A lower floor would follow
# exact relations more closely, and slow the search.
_LEAST_VARIANCE = 2e-4
_LEAST_SEASONALITY = 0.05  # the mean correlation of changes that lie a season apart
_COMPARED_SERIES = 1024  # Blocks are formed within sets of this many, at a quadratic cost.


def fit_autoregression(
    values: np.ndarray, ages: np.ndarray, lags: tuple[int, ...], rng: np.random.Generator
) -> Autoregression:
    """Fit the (B, T, S) standardised `values`, which have NaN for gaps."""
    host, gaps = CpuBackend(1), np.isnan(values)
    completed = interpolate(NUMPY, values, ages)
    rounds = [(1,)] * _ROUNDS_WITH_ONE_LAG + [lags] * _ROUNDS_WITH_ALL_LAGS
    with one_thread():
        for round_lags in rounds if gaps.any() else ():
            model = _fit_complete(completed, ages, round_lags)
            noise = rng.standard_normal(values.shape)
            completed = smooth(host, model, completed, gaps, ages, _BRIEF_SEARCH, noise)
        return _fit_complete(completed, ages, lags)


def _fit_complete(values: np.ndarray, ages: np.ndarray, lags: tuple[int, ...]) -> Autoregression:
    """Fit one filter with no lag, one with the first, one with all recent lags and one with all."""
    n_recent = sum(lag == number for number, lag in enumerate(lags, 1))
    shifts, filters = np.array([0, *lags]), []
    for order in sorted({0, 1, n_recent, len(lags)}):
        times = np.flatnonzero(ages >= shifts[order])
        lagged = values.take((times[:, None] - shifts[: order + 1]).ravel(), axis=1)
        rows = lagged.reshape(len(values), len(times), -1)
        folds = np.array(
            [part.swapaxes(-1, -2) @ part for part in np.array_split(rows, _FOLDS, axis=1)]
        )
        filters.append(_fit_filter(folds, len(times), values.shape[2]))
    return Autoregression(lags, tuple(filters))


def _fit_filter(folds: np.ndarray, n_times: int, width: int) -> np.ndarray:
    """Return a filter, given each fold's products of the series at a time and at its lags."""
    whole, (_, n_blocks, n_terms, _) = folds.sum(axis=0), folds.shape
    if n_terms == width:
        differences, covariance = np.eye(width), whole / n_times
    else:
        # The covariance is measured on held-out folds, so that it includes the slopes' noise.
        covariances = np.zeros((len(_PENALTIES), n_blocks, width, width))
        for fold in folds:
            tried = _regress(whole - fold, n_times, width, _PENALTIES[:, None])
            covariances += tried.swapaxes(-1, -2) @ fold @ tried / n_times
        variances = np.diagonal(covariances, axis1=2, axis2=3) + _LEAST_VARIANCE
        best = np.log(variances).sum(axis=2).argmin(axis=0)
        differences = _regress(whole, n_times, width, _PENALTIES[best])
        covariance = covariances[best, np.arange(n_blocks)]
    # With few times for each series, chance correlations are damped.
    damping = min(width / n_times + 0.002, 0.5)
    covariance = covariance * (1 - damping * (1 - np.eye(width))) + _LEAST_VARIANCE * np.eye(width)
    whitened = differences @ np.linalg.inv(np.linalg.cholesky(covariance)).swapaxes(-1, -2)
    return np.rint(whitened * FILTER_UNIT).clip(-LARGEST_FILTER, LARGEST_FILTER).astype(np.float32)


def _regress(products: np.ndarray, n_times: int, width: int, penalty: np.ndarray) -> np.ndarray:
    """Return the (..., B, terms, S) matrices that turn lagged values into innovations.

    `products` is (B, terms, terms), with the present values first. `penalty` is (..., B).
    """
    n_blocks, n_terms, _ = products.shape
    n_lags, series = n_terms // width - 1, np.arange(width)[:, None]
    own_terms = series + width * np.arange(n_lags + 1)
    own = products[:, own_terms[:, :, None], own_terms[:, None, :]]
    own = own + _POOLED_TIMES / n_times * own.mean(axis=1, keepdims=True)
    own_slopes = solve_ridge(own[..., 1:, 1:], own[..., 1:, :1], 0.01)[..., 0]
    prior = np.zeros((n_blocks, n_lags * width, width))
    prior[:, own_terms[:, 1:] - width, series] = own_slopes

    # Noisy series and long lags are penalised more.
    unexplained = own[..., 0, 0] - (own_slopes * own[..., 1:, 0]).sum(axis=-1)
    noise = np.sqrt(np.maximum(unexplained / n_times, _LEAST_VARIANCE))
    by_lag = np.repeat(np.minimum(np.arange(1, n_lags + 1), 4), width)
    penalties = penalty[..., None] * np.tile(noise, n_lags) * by_lag
    slopes = solve_ridge(
        products[:, width:, width:], products[:, width:, :width], penalties, towards=prior
    )
    identity = np.broadcast_to(np.eye(width), (*slopes.shape[:-2], width, width))
    return np.concatenate([identity, -slopes], axis=-2)


def choose_lags(values: np.ndarray, ages: np.ndarray) -> tuple[int, ...]:
    """Return the recent lags of the (T, N) `values`, and those around a season if they have one.

    A season shows as a correlation between changes, which are free of the trend. The changes are
    taken over a quarter of the period, because single steps are noisy and often missing.
    """
    recent = tuple(lag for lag in (1, 2, 3) if lag == 1 or np.mean(ages >= lag) > 0.7)
    completed = interpolate(NUMPY, values[None], ages)[0]
    best, highest = 0, _LEAST_SEASONALITY
    for period in PERIODS:
        span = max(period // 4, 1)
        times = np.flatnonzero(ages >= period + span)
        if period < 4 or len(times) < max(len(ages) / 3, 2 * period):
            continue
        times = times[:: 1 + times.size * values.shape[1] // 2**16]
        now, then = (completed[at] - completed[at - span] for at in (times, times - period))
        sizes = np.sqrt((now**2).sum(axis=0) * (then**2).sum(axis=0)) + 1e-300
        # Overlapping changes are not independent, so a long period needs more evidence.
        standard_error = np.sqrt(span / np.sum(ages >= period + span) / min(values.shape[1], 4))
        seasonality = ((now * then).sum(axis=0) / sizes).mean() - 2 * standard_error
        # A multiple of the period does about as well as the period itself, and must do better.
        if seasonality > highest * (1.2 if best and period % best == 0 else 1):
            best, highest = period, seasonality
    return tuple(sorted({*recent, best - 1, best, best + 1})) if best else recent


def similar_series(values: np.ndarray, ages: np.ndarray, most: int) -> np.ndarray:
    """Deal the columns of (T, N) `values` into blocks of series whose changes are correlated.

    The result is (B, S) with S at most `most`, and is padded with -1.
    """
    n_series = values.shape[1]
    n_blocks = -(-n_series // most)
    width = -(-n_series // n_blocks)
    changes = np.diff(interpolate(NUMPY, values[None], ages)[0], axis=0)[ages[1:] > 0]
    ordered, left = [], np.arange(n_series)
    while len(left):
        count = _COMPARED_SERIES // width * width
        near = np.sort(most_correlated(changes[:, left[:1]], changes[:, left], count)[0])
        own = changes[:, left[near]]
        ordered.append(left[near][_order_by_blocks(correlation_strengths(own, own) ** 2, width)])
        left = np.delete(left, near)
    padding = np.full(n_blocks * width - n_series, -1)
    return np.concatenate([*ordered, padding]).reshape(n_blocks, width)


def _order_by_blocks(likeness: np.ndarray, width: int) -> np.ndarray:
    """Start each block with the most central series left, and add the most alike, one by one."""
    waiting, ordered = np.ones(len(likeness), bool), []
    to_block = np.zeros(len(likeness))
    for place in range(len(likeness)):
        starts_block = place % width == 0
        scores = likeness[waiting].sum(axis=0) if starts_block else to_block
        chosen = int(np.where(waiting, scores, -1).argmax())
        to_block = likeness[chosen] + (0 if starts_block else to_block)
        waiting[chosen] = False
        ordered.append(chosen)
    return np.array(ordered)
