"""`NaiveBayes`. The device sums over rows; logarithms of the small tables are taken on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, ClassRuns
from gpuimpute.models.base import BatchedModel, Classifier, TrainingSet
from gpuimpute.models.labels import Labels
from gpuimpute.parameters import check_range
from gpuimpute.table import Schema
from gpuimpute.tags import stored

# A run is summed by one GPU thread. Its length fixes the order of additions on both devices.
_RUN_ROWS = 512
# In encoded units. Keeps every log-likelihood finite, however far a new value lies.
_VARIANCE_RANGE = (1e-200, 1e200)


class _Tables(NamedTuple):
    """The parameters of r models, on the host."""

    log_priors: np.ndarray  # (r, n_classes)
    gaussians: np.ndarray  # (r, n_classes, p, 3): mean, 1 / (2 variance), -log(variance) / 2
    log_shares: np.ndarray  # (r, n_classes, levels of all columns)


@stored("naive bayes")
class NaiveBayes(Classifier, BatchedModel):
    """Naive Bayes for mixed columns. A gap or an unseen level is skipped, not filled.

    Numbers and times are Gaussian within each class, as in scikit-learn's `GaussianNB`. Categories
    are counted, as in its `CategoricalNB`.

    Parameters
    ----------
    alpha : float
        Added to the count of each level.
    var_smoothing : float
        The share of the largest numeric column's variance that is added to every variance. A time
        column neither sets that amount nor gets it: it gets this share of its own.
    categorical : list of names or positions, optional
        Exactly which numeric columns hold codes. None: those that hold only 0 and 1.
    device, n_jobs, memory
        As for `RandomForestClassifier`.
    random_state
        Accepted as everywhere else; nothing here is random.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    device_ : str
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        var_smoothing: float = 1e-9,
        categorical: Any = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        self.alpha = alpha
        self.var_smoothing = var_smoothing
        self.categorical = categorical
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.memory = memory

    def _check_settings(self) -> None:
        check_range("alpha", self.alpha, 1e-10, 1e10)
        check_range("var_smoothing", self.var_smoothing, 0, 1e10)

    def _bin(self, backend: Backend, values: Array, schema: Schema) -> None:
        return None

    def _bytes_per_fit(self, data: TrainingSet) -> int:
        (n_rows, n_columns), n_classes = data.inputs.shape, data.labels.n_classes
        n_runs = n_classes + n_rows // _RUN_ROWS
        n_levels = int(data.schema.n_levels.sum())
        return n_rows * (12 + 8 * n_classes) + 128 * n_runs * n_columns + 40 * n_classes * n_levels

    def _fit_predict(
        self,
        data: TrainingSet,
        weights: Array,
        unit: float,
        seeds: np.ndarray,
        fits: Array,
        rows: Array,
    ) -> Array:
        tables = self._learn(data, weights, unit)
        found = _posteriors(data.backend, data.schema, tables, data.inputs, fits, rows)
        return data.backend.to_device(found)

    def _fit_one(self, data: TrainingSet, weights: np.ndarray, unit: float) -> None:
        self.tables_ = tuple(self._learn(data, weights, unit))  # a pickle then names no class

    def _predict_one(self, backend: Backend, values: Array) -> np.ndarray:
        rows = np.arange(len(values))
        tables = _Tables(*self.tables_)
        return _posteriors(backend, self.schema_, tables, values, np.zeros_like(rows), rows)

    def _learn(self, data: TrainingSet, weights: np.ndarray, unit: float) -> _Tables:
        backend, runs = data.backend, _class_runs(data.labels)
        weights = backend.to_device(weights)
        with backend.stage("count"):
            sums = backend.sum_by_class(
                data.inputs,
                _level_starts(data.schema),
                ClassRuns(*map(backend.to_device, runs)),
                weights,
            )
            moments, counts = map(backend.to_host, sums)
        # The rows are sorted by class, so a running sum gives the weight of each class.
        running = backend.xp.cumsum(
            weights[:, backend.to_device(runs.rows)], axis=1, dtype=np.int32
        )
        class_ends = backend.to_device(runs.starts[runs.first_run[1:]] - 1)
        sizes = np.diff(backend.to_host(running[:, class_ends]), axis=1, prepend=0)
        with np.errstate(divide="ignore"):
            log_priors = np.log(sizes / sizes.sum(axis=1, keepdims=True))
        return _Tables(
            log_priors,
            _gaussians(_merge(moments, runs.first_run), data.schema, self.var_smoothing),
            _log_shares(counts / unit + self.alpha, data.schema.n_levels),
        )


def _class_runs(labels: Labels) -> ClassRuns:
    rows = np.argsort(labels.values, kind="stable")[np.count_nonzero(~labels.labelled) :]
    sizes = np.bincount(labels.values[rows], minlength=labels.n_classes)
    rank_in_class = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    starts = np.append(np.flatnonzero(rank_in_class % _RUN_ROWS == 0), len(rows))
    return ClassRuns(rows.astype(np.int32), starts, np.append(0, np.cumsum(-(-sizes // _RUN_ROWS))))


def _level_starts(schema: Schema) -> np.ndarray:
    return np.append(0, np.cumsum(schema.n_levels, dtype=np.int64))


def _merge(moments: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Join (r, parts, p, 3) weights, means and squared deviations between `starts`."""
    weights, means, squares = np.moveaxis(moments, -1, 0)
    total = np.add.reduceat(weights, starts[:-1], axis=1)
    mean = np.add.reduceat(weights * means, starts[:-1], axis=1) / np.maximum(total, 1)
    between = weights * (means - np.repeat(mean, np.diff(starts), axis=1)) ** 2
    return np.stack([total, mean, np.add.reduceat(squares + between, starts[:-1], axis=1)], axis=-1)


def _gaussians(by_class: np.ndarray, schema: Schema, smoothing: float) -> np.ndarray:
    overall = _merge(by_class, np.array([0, by_class.shape[1]]))
    # A class that never shows a column gets the column's overall distribution.
    weight, mean, squares = np.moveaxis(np.where(by_class[..., :1] > 0, by_class, overall), -1, 0)
    spread = overall[..., 2] / np.maximum(overall[..., 0], 1)

    # Columns were scaled by powers of two, so their variances are compared as logarithms.
    shared = np.array([not column.step and not column.levels for column in schema.modelled])
    log_scale = -2 * np.log2([column.factor for column in schema.modelled])
    with np.errstate(divide="ignore"):
        widest = np.where(shared, np.log2(spread) + log_scale, -np.inf).max(axis=2, keepdims=True)
    floor = np.where(shared, np.exp2(np.minimum(widest - log_scale, 900)), spread)
    variance = np.clip(squares / np.maximum(weight, 1) + smoothing * floor, *_VARIANCE_RANGE)

    # A column that is constant, up to the rounding of its mean, says nothing of the class.
    varies = spread > (1e-13 * overall[..., 1]) ** 2
    return np.stack([mean, varies * 0.5 / variance, varies * -0.5 * np.log(variance)], axis=-1)


def _log_shares(counts: np.ndarray, n_levels: np.ndarray) -> np.ndarray:
    n_levels = n_levels[n_levels > 0]
    if not len(n_levels):
        return counts
    totals = np.add.reduceat(counts, np.cumsum(n_levels) - n_levels, axis=2)
    return np.log(counts / np.repeat(totals, n_levels, axis=2))


def _posteriors(
    backend: Backend,
    schema: Schema,
    tables: _Tables,
    values: Array,
    fits: Array,
    rows: Array,
) -> np.ndarray:
    """Return probabilities on the host, whose exponentials are the same for either device."""
    with backend.stage("predict"):
        arrays = (tables.gaussians, tables.log_shares, fits.astype(np.int32), rows.astype(np.int32))
        found = backend.log_likelihood(
            values, _level_starts(schema), *map(backend.to_device, arrays)
        )
        joint = backend.to_host(found) + tables.log_priors[backend.to_host(backend.to_device(fits))]
    return softmax(joint, axis=1) if len(joint) else joint
