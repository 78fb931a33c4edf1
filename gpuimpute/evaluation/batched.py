"""This package's models, fitted and applied for a whole chunk of resamples at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuimpute.evaluation.plans import ResamplingPlan
from gpuimpute.evaluation.scores import HeldOut
from gpuimpute.models.base import BatchedModel, TrainingSet
from gpuimpute.models.labels import Labels
from gpuimpute.table import as_table

# Host memory for drawing a chunk and scoring it. Larger chunks would be no faster.
_HOST_BYTES = 2**28


@dataclass(frozen=True)
class BatchedFits:
    """Fits `estimator` to rows of weights over one encoded matrix, which stays on the device."""

    estimator: BatchedModel
    X: Any
    labels: Labels

    def __post_init__(self) -> None:
        self.estimator._check_job(self.labels)

    @cached_property
    def data(self) -> TrainingSet:
        return self.estimator._load(as_table(self.X), self.labels)

    def __getstate__(self) -> dict[str, Any]:
        # A worker encodes the table on its own device.
        return {name: value for name, value in vars(self).items() if name != "data"}

    def chunk_size(self) -> int:
        budget = self.data.backend.budget
        on_host = len(self.labels.values) * (48 + 16 * self.labels.n_classes)
        on_device = self.estimator._bytes_per_fit(self.data)
        return max(1, min(budget // on_device, min(budget, _HOST_BYTES) // on_host))

    def predict(self, plan: ResamplingPlan, start: int, seeds: np.ndarray) -> HeldOut:
        """The predictions of one resample for each of `seeds`, from `start` on."""
        train, test = plan.resamples(start, start + len(seeds))
        resample, row = np.nonzero(test)
        if not len(row):
            return HeldOut(resample, row, row, None)
        if self.estimator.random_state is not None:
            seeds = np.full_like(seeds, self.estimator.random_state)
        weights = train * self.labels.labelled
        values = self.estimator._fit_predict(self.data, weights, seeds, resample, row)
        if self.labels.classes is None:
            return HeldOut(resample, row, values[:, 0], None)
        return HeldOut(resample, row, values.argmax(axis=1), values)
