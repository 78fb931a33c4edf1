"""The predictions that resamples make, and their totals for each row of the table."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.models.labels import Labels

NO_CHANCE = float(np.finfo(np.float64).eps)  # A probability this small counts as 0.


class Predictions(NamedTuple):
    """The m predictions of a chunk of resamples, ordered by resample and then by row.

    Attributes
    ----------
    resample, row : int64 array of shape (m,)
        `resample` counts from the first of the chunk.
    copies : int array of shape (m,)
        How often the resample trained on that row. It is 0 for a row that was held out.
    predicted : array of shape (m,)
        Class codes, or numbers.
    confidence : array of shape (m, n_classes), or None
        Probabilities, or the decision values of a classifier that has no probabilities.
    """

    resample: Array
    row: Array
    copies: Array
    predicted: Array
    confidence: Array | None

    @classmethod
    def none(cls, no_rows: Array) -> Predictions:
        """The predictions of resamples that score no row."""
        return cls(no_rows, no_rows, no_rows, no_rows, None)

    def map(self, function: Callable[[Array], Array]) -> Predictions:
        """Apply `function` to each array, to select some entries or to move them to a device."""
        return Predictions(*(part if part is None else function(part) for part in self))  # type: ignore[arg-type]


class RowPredictions(NamedTuple):
    """What the resamples that held out each of the n rows said about it. All on the host."""

    counts: np.ndarray  # (n,): the number of those resamples
    predicted: np.ndarray  # (n,): the class code with most votes, or the mean
    confidence: np.ndarray | None  # (n, n_classes): the mean, or NaN for a row never held out
    n_ruled_out: int  # the predictions that gave the true class no chance
    # The share of its mistakes that a classifier's own probabilities did not foresee.
    overconfidence: float

    def as_labels(self, labels: Labels) -> np.ndarray:
        """`predicted`, as the user writes labels. A row that was never held out has None or NaN."""
        if labels.classes is None:
            return self.predicted
        voted = labels.classes[self.predicted]
        if self.counts.all():
            return voted
        return np.where(self.counts > 0, voted.astype(object), np.array(None))


class RowTotals:
    """Adds up each row's predictions on the device, in the order of the resamples."""

    def __init__(self, backend: Backend, labels: Labels) -> None:
        self.backend, self.labels = backend, labels
        n_rows, zeros = len(labels.values), backend.xp.zeros
        self._counts = zeros(n_rows, np.int64)
        # A row's votes for each class, or the sum of its predicted numbers.
        self._predicted = zeros(n_rows * max(labels.n_classes, 1))
        self._confidence: Array | None = None
        self._claimed = zeros(n_rows)  # the probabilities of the classes that were predicted
        self._n_ruled_out = 0

    def add(self, chunk: Predictions, truth: Array) -> None:
        """Count a chunk's predictions. `truth` holds the label of each."""
        xp, add_in_order = self.backend.xp, self.backend.add_in_order
        row, n_classes = chunk.row, self.labels.n_classes
        self._counts += xp.bincount(row, minlength=len(self._counts))
        if not n_classes:
            add_in_order(self._predicted, row, chunk.predicted)
            return
        add_in_order(self._predicted, row * n_classes + chunk.predicted, xp.ones(len(row)))
        if chunk.confidence is None:
            return
        if self._confidence is None:
            self._confidence = xp.zeros_like(self._predicted)
        cells = row[:, None] * n_classes + xp.arange(n_classes)
        add_in_order(self._confidence, cells.ravel(), chunk.confidence.ravel())
        add_in_order(self._claimed, row, chunk.confidence.max(axis=1))
        of_truth = chunk.confidence[xp.arange(len(row)), truth]
        self._n_ruled_out += int((of_truth <= NO_CHANCE).sum())

    def finish(self) -> RowPredictions:
        """Bring the totals to the host, and turn them into means."""
        counts = self.backend.to_host(self._counts)
        sums = self.backend.to_host(self._predicted).reshape(len(counts), -1)
        divisors = np.where(counts > 0, counts, np.nan)[:, None]
        if self.labels.classes is None:
            return RowPredictions(counts, (sums / divisors)[:, 0], None, 0, 0.0)
        if self._confidence is None:
            return RowPredictions(counts, sums.argmax(axis=1), None, 0, 0.0)

        confidence = self.backend.to_host(self._confidence).reshape(sums.shape) / divisors
        scored, overconfidence = np.flatnonzero(counts), 0.0
        n_wrong = counts.sum() - sums[scored, self.labels.values[scored]].sum()
        # Decision values do not add up to 1, and foresee nothing.
        if n_wrong and np.allclose(confidence[scored].sum(axis=1), 1):
            n_foreseen = counts.sum() - self.backend.to_host(self._claimed)[scored].sum()
            overconfidence = max(0.0, float(1 - n_foreseen / n_wrong))
        voted = sums.argmax(axis=1)
        return RowPredictions(counts, voted, confidence, self._n_ruled_out, overconfidence)
