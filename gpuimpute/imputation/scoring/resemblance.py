"""Estimate how much each row resembles the rows in which something happens, such as a gap.

This is a propensity score. A small forest predicts the event from the row's other columns.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.correlation import most_correlated
from gpuimpute.models.forest import fixed_point, make_batch

# Every fit pays for these forests, and a rough chance is enough. So they are small.
_TREES, _DEPTH, _LEAF_ROWS = 8, 12, 5
_BAG, _ROWS_A_TREE = 0.4, 2000  # A small bag leaves each row several trees that did not see it.
_PREDICTORS = 32


def chances(
    backend: Backend,
    sample: np.ndarray,
    n_levels: np.ndarray,
    events: np.ndarray,
    usable: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (F, n) out-of-bag chances of the (F, n) bool `events`, from the (n, p) host `sample`.

    `usable` is (F, p) bool: the columns that may tell. A chance departs from the event's overall
    rate only as far as the rows show such departures to be true, so noise gives the rate itself.
    """
    rates = events.mean(axis=1, keepdims=True)
    if not usable.any():
        return np.broadcast_to(rates, events.shape)
    if usable.any(axis=0).sum() > _PREDICTORS:
        predictors = most_correlated(events.T, sample, _PREDICTORS, usable)
    else:
        predictors = np.where(usable, np.arange(usable.shape[1]), -1)[:, usable.any(axis=0)]
    predicted = _predict_out_of_bag(backend, sample, n_levels, events, predictors, rng)

    # Regress the events on the predictions. A slope within three standard errors of 0 becomes 0.
    departures = np.nan_to_num(predicted - rates)
    products = departures * (events - rates)
    slopes = products.sum(axis=1) / np.maximum((departures**2).sum(axis=1), 1e-300)
    slopes *= products.sum(axis=1) > 3 * np.sqrt((products**2).sum(axis=1))
    return np.asarray(rates + np.clip(slopes, 0, 1)[:, None] * departures)


def _predict_out_of_bag(
    backend: Backend,
    sample: np.ndarray,
    n_levels: np.ndarray,
    events: np.ndarray,
    predictors: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Grow a forest for each event on its row of `predictors`, which is padded with -1."""
    n_events, n_rows = events.shape
    # Only the columns in use are binned, so the predictors are renumbered among those.
    used = np.unique(predictors[predictors >= 0])
    renumbered = np.where(predictors >= 0, np.searchsorted(used, predictors), -1)
    values = backend.to_device(sample[:, used])
    bins = fit_binning(backend, values, n_levels[used])(backend, values)
    batch = make_batch(
        backend,
        n_levels=n_levels[used],
        targets=fixed_point(backend, backend.to_device(events.astype(np.float64))),
        n_classes=0,
        columns=-np.sort(-renumbered, axis=1),
        seeds=rng.integers(2**32, size=(n_events,)),
        n_trees=_TREES,
        max_features=_PREDICTORS,
        bag=min(_BAG, _ROWS_A_TREE / n_rows),
        min_leaf=_LEAF_ROWS,
        max_depth=_DEPTH,
        splitter="random",
    )
    with backend.stage("grow"):
        forest = backend.grow(bins, batch)
    with backend.stage("predict"):
        rows = backend.to_device(np.tile(np.arange(n_rows, dtype=np.int32), n_events))
        offsets = np.arange(n_events + 1, dtype=np.int64) * n_rows
        predicted = backend.predict(forest, bins, rows, offsets, 1, batch)
    return backend.to_host(predicted).reshape(events.shape)
