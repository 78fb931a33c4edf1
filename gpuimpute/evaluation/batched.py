"""Fit this package's models to a whole chunk of resamples at once, on the device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import MAX_WEIGHT, Array
from gpuimpute.errors import InputError
from gpuimpute.evaluation.plans import ResamplingPlan
from gpuimpute.evaluation.predictions import Predictions
from gpuimpute.models.base import BatchedModel, TrainingSet, whole_weights
from gpuimpute.models.labels import Labels
from gpuimpute.table import as_table

# Memory for making a chunk's resamples and scoring them. Larger chunks would be no faster.
_SCORING_BYTES = 2**28
# What that takes for each row of a resample, and more for each class, if a third are scored.
_BYTES_A_ROW, _BYTES_A_CLASS = 96, 16


@dataclass(frozen=True)
class BatchedFits:
    """Fits `estimator` to rows of weights over one encoded matrix, which stays on the device."""

    estimator: BatchedModel
    X: Any
    labels: Labels
    sample_weight: np.ndarray | None

    def __post_init__(self) -> None:
        self.estimator._check_job(self.labels)

    @cached_property
    def data(self) -> TrainingSet:
        return self.estimator._load(as_table(self.X), self.labels)

    @property
    def backend(self) -> Backend:
        """Where the predictions are."""
        return self.data.backend

    @cached_property
    def _row_weights(self) -> tuple[Array, float]:
        """Whole weights on the device, 0 for a row with no label, and the weight of one row."""
        weights, unit = whole_weights(self.sample_weight, len(self.labels.values))
        return self.backend.to_device(weights * self.labels.labelled), unit

    def __getstate__(self) -> dict[str, Any]:
        # A worker encodes the table on its own device.
        on_device = ("data", "_row_weights")
        return {name: value for name, value in vars(self).items() if name not in on_device}

    def chunk_size(self, plan: ResamplingPlan) -> int:
        """The number of resamples that fit in memory together."""
        budget = self.backend.budget
        to_score = len(self.labels.values) * (_BYTES_A_ROW + _BYTES_A_CLASS * self.labels.n_classes)
        to_score *= 3 if plan.method == "optimism" else 1  # It scores every row.
        to_fit = self.estimator._bytes_per_fit(self.data)
        return max(1, min(budget // to_fit, min(budget, _SCORING_BYTES) // to_score))

    def predict(self, plan: ResamplingPlan, start: int, seeds: np.ndarray) -> Predictions:
        """The predictions of one resample for each of `seeds`, from `start` on."""
        xp = self.backend.xp
        train, test = plan.resamples(start, start + len(seeds), xp)
        resample, row = xp.nonzero(test)
        if not len(row):
            return Predictions.none(row)
        if self.estimator.random_state is not None:
            seeds = np.full_like(seeds, self.estimator.random_state)
        row_weights, unit = self._row_weights
        if self.sample_weight is not None:
            _check_totals(self.backend.to_host((train.astype(np.int64) * row_weights).sum(axis=1)))
        weights = train * row_weights
        values = self.estimator._fit_predict(self.data, weights, unit, seeds, resample, row)
        copies = train[resample, row]
        if self.labels.classes is None:
            return Predictions(resample, row, copies, values[:, 0], None)
        return Predictions(resample, row, copies, values.argmax(axis=1), values)


def _check_totals(totals: np.ndarray) -> None:
    """`totals` holds the weight that each resample trains on."""
    if not totals.all():
        raise InputError("a resample has only rows of weight 0 to train on; drop those rows")
    if totals.max() > MAX_WEIGHT:
        raise InputError(
            "a resample drew rows of more weight than a model can add up; trim the largest "
            "weights, pass fewer rows, or use k-fold"
        )
