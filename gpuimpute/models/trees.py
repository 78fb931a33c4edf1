"""The machinery of the public forests and tree: settings to a `Batch`, and leaves to answers."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, Batch, Forest
from gpuimpute.errors import InputError
from gpuimpute.models.base import BatchedModel, TrainingSet
from gpuimpute.models.binning import Binning, fit_binning
from gpuimpute.models.forest import fixed_point, make_batch
from gpuimpute.models.labels import Labels
from gpuimpute.parameters import check_count
from gpuimpute.seeds import resolve_seed
from gpuimpute.table import Column, Schema

_Arrays = TypeVar("_Arrays", Forest, Binning)

_SLOT_BYTES, _SUBSET_BYTES = 36, 32
_IN_BAG = 1 - math.exp(-1)
_MEDIAN_ROWS = 4096


class TreeModel(BatchedModel):
    """Trees on binned columns. Subclasses say how many, and on which rows."""

    max_depth: int | None
    min_samples_split: int
    min_samples_leaf: int
    max_features: Any

    @abstractmethod
    def _shape(self) -> dict[str, Any]:
        """The `n_trees`, `bag`, `splitter` and `criterion` of `make_batch`."""

    def _grow(self, data: TrainingSet, batch: Batch, unit: float) -> Forest:
        with data.backend.stage("grow"):
            return data.backend.grow(data.inputs, batch)

    def _after_fit(self, data: TrainingSet, batch: Batch, forest: Forest) -> None:
        """A hook for what needs the training rows."""

    def apply(self, X: Any) -> np.ndarray:
        """The leaf that each row reaches in each tree, as int32 of shape (m, n_trees)."""
        backend, values = self._encode(X)
        bins = _moved(self.binning_, backend.to_device)(backend, values)
        return backend.to_host(backend.apply(_moved(self.trees_, backend.to_device), bins)).T

    def _check_settings(self) -> None:
        if self.max_depth is not None:
            check_count("max_depth", self.max_depth, 1)
        check_count("min_samples_split", self.min_samples_split, 2)
        check_count("min_samples_leaf", self.min_samples_leaf, 1)
        _count_features(self.max_features, 1)

    def _bin(self, backend: Backend, values: Array, schema: Schema) -> Binning:
        return fit_binning(backend, values, schema.n_levels)

    def _bytes_per_fit(self, data: TrainingSet) -> int:
        # At worst a leaf for each row in a bag, and held twice while the pieces are joined.
        shape, n_rows = self._shape(), len(data.inputs)
        n_slots = shape["n_trees"] * n_rows * (_IN_BAG if shape["bag"] == "bootstrap" else 1)
        slot = _SLOT_BYTES + _SUBSET_BYTES * bool((data.schema.n_levels > 2).any())
        return math.ceil(2 * slot * n_slots) + 8 * n_rows * data.labels.n_classes

    def _batch(
        self, data: TrainingSet, weights: np.ndarray, seeds: np.ndarray, unit: float
    ) -> Batch:
        backend, labels = data.backend, data.labels
        if labels.classes is None:
            target = target_column(labels)
            scaled = (labels.values - target.offset) * target.factor
            targets = fixed_point(backend, backend.to_device(scaled))
        else:
            targets = backend.to_device(np.maximum(labels.values, 0))

        def weight_of(n_rows: int, no_limit: int) -> int:
            return no_limit if n_rows == no_limit else min(round(n_rows * unit), 2**29)

        return make_batch(
            backend,
            n_levels=data.schema.n_levels,
            targets=targets,
            n_classes=labels.n_classes,
            seeds=seeds,
            weights=backend.to_device(weights),
            max_features=_count_features(self.max_features, data.inputs.shape[1]),
            min_leaf=weight_of(self.min_samples_leaf, 1),
            min_split=weight_of(self.min_samples_split, 2),
            max_depth=self.max_depth,
            **self._shape(),
        )

    def _fit_predict(
        self,
        data: TrainingSet,
        weights: Array,
        unit: float,
        seeds: np.ndarray,
        fits: Array,
        rows: Array,
    ) -> Array:
        backend, xp = data.backend, data.backend.xp
        forest = self._grow(data, self._batch(data, weights, seeds, unit), unit)
        offsets = backend.to_host(xp.searchsorted(fits, xp.arange(len(weights) + 1)))
        target = target_column(data.labels)
        found = _answers_on_device(backend, forest, data.inputs, rows, offsets, target)
        silent = xp.isnan(found)
        if silent.any():
            priors = backend.to_device(_priors(data.labels, backend.to_host(weights)))
            found = xp.where(silent, priors[fits], found)
        return found

    def _fit_one(self, data: TrainingSet, weights: np.ndarray, unit: float) -> None:
        self.seed_ = resolve_seed(self.random_state)
        batch = self._batch(data, weights, np.array([self.seed_]), unit)
        forest = self._grow(data, batch, unit)
        self.trees_ = _moved(forest, data.backend.to_host)
        self.binning_ = _binning_for_new_rows(data)
        self.target_ = target_column(data.labels)
        self.prior_ = _priors(data.labels, weights)[0]
        self._after_fit(data, batch, forest)

    def _predict_one(self, backend: Backend, values: Array) -> np.ndarray:
        bins = _moved(self.binning_, backend.to_device)(backend, values)
        forest, n_rows = _moved(self.trees_, backend.to_device), len(values)
        found = answers(backend, forest, bins, np.arange(n_rows), [0, n_rows], self.target_)
        return np.where(np.isnan(found), self.prior_, found)


def target_column(labels: Labels) -> Column:
    """The classes' count, or the scaling that brings a numeric target within [-1, 1]."""
    if labels.classes is not None:
        return Column("y", 0, "categorical", levels=tuple(range(labels.n_classes)))
    low, high = float(np.nanmin(labels.values)), float(np.nanmax(labels.values))
    return Column("y", 0, "float", minimum=low, maximum=high)


def answers(
    backend: Backend,
    forest: Forest,
    bins: Array,
    rows: np.ndarray,
    offsets: Any,
    target: Column,
    out_of_bag: Batch | None = None,
) -> np.ndarray:
    """`Backend.predict` on the host, as probabilities or in the target's units; NaN if none."""
    on_device = backend.to_device(rows.astype(np.int32))
    found = _answers_on_device(backend, forest, bins, on_device, offsets, target, out_of_bag)
    return backend.to_host(found)


def _answers_on_device(
    backend: Backend,
    forest: Forest,
    bins: Array,
    rows: Array,
    offsets: Any,
    target: Column,
    out_of_bag: Batch | None = None,
) -> Array:
    with backend.stage("predict"):
        rows = rows.astype(np.int32, copy=False)
        offsets, width = np.asarray(offsets, np.int64), max(len(target.levels), 1)
        found = backend.predict(forest, bins, rows, offsets, width, out_of_bag)
    if target.levels:
        # Leaves hold float32 shares, whose sum is 1 only to that precision.
        return found / sum_over_classes(found)[:, None]
    return found / target.factor + target.offset


def sum_over_classes(values: Array) -> Array:
    """Add up each row of (m, n_classes) `values` from left to right, as a GPU's `sum` would not."""
    totals: Array = values[:, 0].copy()
    for code in range(1, values.shape[1]):
        totals += values[:, code]
    return totals


def _priors(labels: Labels, weights: np.ndarray) -> np.ndarray:
    """(r, width) the answer of a tree with no split, for a tiny table whose every bag was empty."""
    known, weights = labels.values[labels.labelled], weights[:, labels.labelled]
    shares = weights / weights.sum(axis=1, keepdims=True)
    if labels.classes is None:
        return (shares * known).sum(axis=1, keepdims=True)
    cells = np.arange(len(weights))[:, None] * labels.n_classes + known
    size = len(weights) * labels.n_classes
    return np.bincount(cells.ravel(), shares.ravel(), size).reshape(len(weights), -1)


def _binning_for_new_rows(data: TrainingSet) -> Binning:
    """The bins on the host. Where the trees never saw a gap, a later one goes with the median."""
    assert data.binning is not None
    backend = data.backend
    binning = _moved(data.binning, backend.to_host)
    had_gaps = backend.to_host(data.inputs.max(axis=0)) == binning.gap_bins
    sample = backend.to_host(data.inputs[:: -(-len(data.inputs) // _MEDIAN_ROWS)])
    n_levels = data.schema.n_levels
    # Level 0 is the most frequent. Unordered splits already send unseen bins the heavier way.
    typical = np.where(n_levels > 0, 0, np.median(sample, axis=0)).astype(np.uint8)
    return Binning(binning.edges, np.where(had_gaps | (n_levels > 2), binning.gap_bins, typical))


def _moved(arrays: _Arrays, move: Callable[[Array], Array]) -> _Arrays:
    values = {field.name: getattr(arrays, field.name) for field in fields(arrays)}
    moved: dict[str, Any] = {name: move(one) for name, one in values.items() if np.ndim(one)}
    return replace(arrays, **moved)


def _count_features(max_features: Any, n_columns: int) -> int:
    if max_features is None:
        return n_columns
    if max_features in ("sqrt", "log2"):
        return max(1, int(getattr(math, max_features)(n_columns)))
    if isinstance(max_features, Integral) and int(max_features) >= 1:
        return min(int(max_features), n_columns)
    if isinstance(max_features, Real) and 0 < float(max_features) <= 1:
        return max(1, int(float(max_features) * n_columns))
    raise InputError(
        f"max_features={max_features!r} must be 'sqrt', 'log2', None, a count or a share of 1"
    )
