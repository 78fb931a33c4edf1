"""What the public models share. One fit is a batch of one row of weights."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils.validation import check_is_fitted

from gpuimpute.backend import Backend, get_backend
from gpuimpute.backend.types import MAX_WEIGHT, Array
from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.models.binning import Binning
from gpuimpute.models.labels import Labels, read_column, read_labels
from gpuimpute.table import MAX_CLASSES, MAX_FIT_ROWS, Schema, Table, as_table, encode, infer_schema
from gpuimpute.table.containers import to_host
from gpuimpute.table.limits import check_limit

# Fractional weights are rounded to whole numbers that add up to about this, or to this much a row.
_TOTAL_WEIGHT, _WEIGHT_OF_A_ROW = 2**22, 16


@dataclass(frozen=True)
class TrainingSet:
    """A table on a device. Its schema and bins come from all its rows, and from no label.

    `inputs` is (n, p): uint8 bins, or float64 values when there is no `binning`.
    """

    backend: Backend
    schema: Schema
    binning: Binning | None
    inputs: Array
    labels: Labels


class BatchedModel(BaseEstimator, ABC):
    """A model that can be fitted to many weightings of one table at once."""

    categorical: Any
    device: str
    random_state: Any
    n_jobs: int | None
    memory: int | str | None

    @abstractmethod
    def _check_settings(self) -> None: ...

    @abstractmethod
    def _bin(self, backend: Backend, values: Array, schema: Schema) -> Binning | None: ...

    @abstractmethod
    def _bytes_per_fit(self, data: TrainingSet) -> int: ...

    @abstractmethod
    def _fit_predict(
        self,
        data: TrainingSet,
        weights: Array,
        unit: float,
        seeds: np.ndarray,
        fits: Array,
        rows: Array,
    ) -> Array:
        """Fit a model to each row of (r, n) int32 `weights`, and answer m queries.

        A weight of `unit` stands for one row. Query i is row `rows[i]` for model `fits[i]`, and
        `fits` is ascending. Returns (m, n_classes) probabilities or (m, 1) numbers. Only `seeds`
        is on the host.
        """

    @abstractmethod
    def _fit_one(self, data: TrainingSet, weights: np.ndarray, unit: float) -> None:
        """Keep, on the host, the model for (1, n) `weights` in which `unit` is one row."""

    @abstractmethod
    def _predict_one(self, backend: Backend, values: Array) -> np.ndarray:
        """The fitted model's answers for (m, p) encoded `values`, on the host."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a table of shape (n, p), which may have text and gaps, and labels (n,).

        Whole `sample_weight`s count as copies of a row. Others are relative: a row of average
        weight counts as one.
        """
        table = _as_matrix_table(X)
        labels = read_labels(y, table.n_rows, as_classes=is_classifier(self))
        if not labels.labelled.all():
            raise InputError(
                f"y contains NaN or another gap in row {np.argmin(labels.labelled)}; drop such "
                "rows, or fill their labels with gpuimpute.impute(table, target=...)"
            )
        self._check_job(labels)
        data = self._load(table, labels)
        weights, unit = whole_weights(sample_weight, table.n_rows)
        self.schema_, self.device_ = data.schema, data.backend.name
        self.n_features_in_ = table.n_columns
        self.__dict__.pop("feature_names_in_", None)
        if table.names is not None and all(isinstance(name, str) for name in table.names):
            self.feature_names_in_ = np.asarray(table.names, dtype=object)
        if labels.classes is not None:
            self.classes_ = labels.classes
        self._fit_one(data, weights[None, :], unit)
        return self

    def _check_job(self, labels: Labels) -> None:
        self._check_settings()
        check_limit(len(labels.values), MAX_FIT_ROWS, "X has {} rows", "fit on a sample")
        way_out = "merge the rare ones, or use a regressor if they are quantities"
        check_limit(labels.n_classes, MAX_CLASSES, "y has {} classes", way_out)

    def _load(self, table: Table, labels: Labels) -> TrainingSet:
        backend = self._backend()
        named = None if self.categorical is None else table.locate(self.categorical, "categorical")
        schema = infer_schema(table, categorical=named, keep=named or ())
        _report_skipped(schema)
        values = encode(table, schema, backend)
        binning = self._bin(backend, values, schema)
        inputs = values if binning is None else binning(backend, values)
        return TrainingSet(backend, schema, binning, inputs, labels)

    def _backend(self) -> Backend:
        return get_backend(self.device, self.n_jobs, self.memory)

    def _encode(self, X: Any) -> tuple[Backend, Array]:
        check_is_fitted(self)
        table = _as_matrix_table(X)
        by_position = table.names is None or not self.schema_.named
        if by_position and table.n_columns != self.n_features_in_:
            raise InputError(
                f"X has {table.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        backend = self._backend()
        return backend, encode(table, self.schema_, backend)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class Classifier(ClassifierMixin):
    """Predictions for a `BatchedModel` of classes."""

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (m, n_classes), in the order of `classes_`."""
        return self._predict_one(*self._encode(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row, shape (m,); the first in `classes_` on a tie."""
        most_probable = self.predict_proba(X).argmax(axis=1)
        return self.classes_[most_probable]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows predicted correctly."""
        return super().score(X, to_host(y), to_host(sample_weight))


class Regressor(RegressorMixin):
    """Predictions for a `BatchedModel` of numbers."""

    def predict(self, X: Any) -> np.ndarray:
        """The prediction for each row, shape (m,)."""
        return self._predict_one(*self._encode(X))[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R2 of the predictions."""
        return super().score(X, to_host(y), to_host(sample_weight))


def _as_matrix_table(X: Any) -> Table:
    if len(getattr(X, "shape", ())) == 1:
        raise InputError(
            f"Expected a 2D table, got shape {X.shape}. Reshape your data with X.reshape(-1, 1), "
            "or X.to_frame(), if it is one column"
        )
    return as_table(X)


def _report_skipped(schema: Schema) -> None:
    if not schema.modelled:
        raise InputError(
            "X has no column to learn from: each is empty, an identifier or unreadable"
        )
    ignored = [f"{one.name!r} ({one.reason})" for one in schema.skipped if one.reason != "empty"]
    if ignored:
        warnings.warn(
            f"the model ignores column {', '.join(ignored)}; to use an identifier, name it in "
            "categorical",
            GpuImputeWarning,
            stacklevel=4,
        )


def read_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    """Check a user's weights, and return them as (n,) float64 on the host."""
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, sample_weight)
    given = read_column(sample_weight, n_rows, "sample_weight")
    weights = pd.to_numeric(pd.Series(given), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise InputError(
            f"sample_weight must be finite and not negative, but row {row} holds {given[row]}"
        )
    if not weights.any():
        raise InputError("sample_weight is zero for every row; give some a non-zero weight")
    return weights


def whole_weights(sample_weight: Any, n_rows: int) -> tuple[np.ndarray, float]:
    """(n,) int32 weights, which sum exactly in any order, and the weight that stands for a row."""
    if sample_weight is None:
        return np.ones(n_rows, np.int32), 1.0
    weights = read_weights(sample_weight, n_rows)
    total = min(max(_TOTAL_WEIGHT, _WEIGHT_OF_A_ROW * n_rows), MAX_WEIGHT - n_rows)
    if (weights == np.rint(weights)).all() and weights.sum() <= total:
        return weights.astype(np.int32), 1.0
    weights = weights / weights.max()
    whole = np.maximum(np.rint(weights * (total / weights.sum())), weights > 0)
    return whole.astype(np.int32), total / np.count_nonzero(weights)
