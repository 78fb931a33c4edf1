"""How much each row resembles the rows in which something happens, such as a gap."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.forest import fixed_point, make_batch

_TREES, _DEPTH, _LEAF_ROWS = 8, 12, 5
_ROWS_A_TREE = 2000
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
    n_events, n_rows = events.shape
    candidates = np.flatnonzero(usable.any(axis=0))
    rates = events.mean(axis=1, keepdims=True)
    if not len(candidates):
        return np.broadcast_to(rates, events.shape)
    if len(candidates) > _PREDICTORS:
        points = sample[:, candidates] - np.nan_to_num(sample[:, candidates]).mean(axis=0)
        points = np.nan_to_num(points)
        points /= np.maximum(np.sqrt((points**2).sum(axis=0)), 1e-300)
        strength = np.abs((events - rates) @ points).round(9) * usable[:, candidates]
        order = np.argsort(-strength, axis=1, kind="stable")[:, :_PREDICTORS]
    else:
        order = np.tile(np.arange(len(candidates)), (n_events, 1))
    order = np.where(np.take_along_axis(usable[:, candidates], order, axis=1), order, -1)
    used = np.unique(order[order >= 0])
    columns = -np.sort(-np.where(order >= 0, np.searchsorted(used, order), -1), axis=1)
    values, n_levels = backend.to_device(sample[:, candidates[used]]), n_levels[candidates[used]]
    bins = fit_binning(backend, values, n_levels)(backend, values)
    batch = make_batch(
        backend,
        n_levels=n_levels,
        targets=fixed_point(backend, backend.to_device(events.astype(np.float64))),
        n_classes=0,
        columns=columns,
        seeds=rng.integers(2**32, size=(n_events,)),
        n_trees=_TREES,
        max_features=_PREDICTORS,
        bag=min(0.4, _ROWS_A_TREE / n_rows),
        min_leaf=_LEAF_ROWS,
        max_depth=_DEPTH,
        splitter="random",
    )
    with backend.stage("grow"):
        forest = backend.grow(bins, batch)
    with backend.stage("predict"):
        rows = backend.to_device(np.tile(np.arange(n_rows, dtype=np.int32), n_events))
        offsets = np.arange(n_events + 1, dtype=np.int64) * n_rows
        found = backend.to_host(backend.predict(forest, bins, rows, offsets, 1, batch))
    leads = np.nan_to_num(found.reshape(events.shape) - rates)
    # The least-squares slope of the events on the leads, or 0 within three standard errors of it.
    gains = leads * (events - rates)
    slopes = gains.sum(axis=1) / np.maximum((leads**2).sum(axis=1), 1e-300)
    slopes *= gains.sum(axis=1) > 3 * np.sqrt((gains**2).sum(axis=1))
    return rates + np.clip(slopes, 0, 1)[:, None] * leads  # type: ignore[no-any-return]
