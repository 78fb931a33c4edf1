"""Running totals of the held-out predictions, by resample and by row."""

import numpy as np

from gpuimpute.evaluation.scores import HeldOut, Score
from gpuimpute.models.labels import Labels


class RunningTotals:
    """Takes chunks in order. Every sum runs in resample order, so chunk sizes change no bit.

    Attributes
    ----------
    means, scores, sizes : ndarray of shape (n_resamples,)
        Each resample's mean value, its score, and the number of rows that it held out.
    sums, weights : ndarray of shape (n,)
        Each row's weighted sum of values, and the sum of their weights.
    n_ruled_out : int
        The predictions that gave the true class no probability.
    """

    def __init__(self, score: Score, labels: Labels, n_resamples: int) -> None:
        self.score, self.labels = score, labels
        n = len(labels.values)
        self.means = np.full(n_resamples, np.nan)
        self.scores = np.full(n_resamples, np.nan)
        self.sizes = np.zeros(n_resamples, dtype=np.int64)
        self.sums, self.weights = np.zeros(n), np.zeros(n)
        self.n_ruled_out = 0
        self._claimed = np.zeros(n)  # the probabilities of each row's predicted classes
        self._n_predictions = np.zeros(n, dtype=np.int64)
        # Votes for each class, or the sum of the predicted numbers.
        self._predicted = np.zeros((n, max(labels.n_classes, 1)))
        self._confidence: np.ndarray | None = None

    def add(self, start: int, stop: int, held_out: HeldOut) -> None:
        """Count the predictions of resamples `start:stop`."""
        if not len(held_out.row):
            return
        truth = self.labels.values[held_out.row]
        values, weights = self.score.values(truth, held_out)
        defined = ~np.isnan(values)
        values, weights, row = values[defined], weights[defined], held_out.row[defined]
        means, variances = self.score.summarize(
            values, truth[defined], weights, held_out.resample[defined], stop - start
        )
        self.means[start:stop] = means
        self.scores[start:stop] = self.score.finish(means, variances)
        self.sizes[start:stop] = np.bincount(held_out.resample, minlength=stop - start)
        np.add.at(self.sums, row, values)
        np.add.at(self.weights, row, weights)
        self._add_predictions(held_out)

    def _add_predictions(self, held_out: HeldOut) -> None:
        row, n_classes = held_out.row, self.labels.n_classes
        self._n_predictions += np.bincount(row, minlength=len(self.sums))
        if not n_classes:
            np.add.at(self._predicted.ravel(), row, held_out.predicted)
            return
        np.add.at(self._predicted.ravel(), row * n_classes + held_out.predicted, 1.0)
        if held_out.confidence is not None:
            if self._confidence is None:
                self._confidence = np.zeros(self._predicted.shape)
            cells = row[:, None] * n_classes + np.arange(n_classes)
            np.add.at(self._confidence.ravel(), cells.ravel(), held_out.confidence.ravel())
            np.add.at(self._claimed, row, held_out.confidence.max(axis=1))
            of_truth = held_out.confidence[np.arange(len(row)), self.labels.values[row]]
            self.n_ruled_out += int(np.sum(of_truth <= np.finfo(np.float64).eps))

    def overconfidence(self) -> float:
        """The share of its errors that a classifier's own probabilities did not foresee."""
        rows = np.flatnonzero(self._n_predictions)
        # Decision values are no probabilities, and do not add up to 1.
        if self._confidence is None or not np.allclose(
            self._confidence.sum(axis=1), self._n_predictions
        ):
            return 0.0
        n = self._n_predictions.sum()
        n_wrong = n - self._predicted[rows, self.labels.values[rows]].sum()
        return max(0.0, float(1 - (n - self._claimed[rows].sum()) / n_wrong)) if n_wrong else 0.0

    def pooled(self, *, by_row: bool = False) -> tuple[float, float]:
        """The mean value and the target's variance over all predictions, or over row means."""
        scored = self.weights > 0
        sums, weights = self.sums[scored], self.weights[scored]
        if by_row:
            sums, weights = sums / weights, np.ones(len(weights))
        one_part = np.zeros(len(weights), dtype=np.int64)
        mean, variance = self.score.summarize(
            sums, self.labels.values[scored], weights, one_part, 1
        )
        return float(mean[0]), float(variance[0])

    def predictions(self) -> np.ndarray:
        """(n,) the vote or the mean for each row; None or NaN if it was never held out."""
        if self.labels.classes is None:
            return self._row_means(self._predicted)[:, 0]
        voted = self.labels.classes[self._predicted.argmax(axis=1)]
        if self._n_predictions.all():
            return voted
        return np.where(self._n_predictions > 0, voted.astype(object), np.array(None))

    def confidence(self) -> np.ndarray | None:
        """(n, n_classes) each row's mean confidence; NaN if it was never held out."""
        return None if self._confidence is None else self._row_means(self._confidence)

    def _row_means(self, sums: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return sums / self._n_predictions[:, None]
