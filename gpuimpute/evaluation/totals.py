"""Running totals of each score, by resample and by row.

Chunks are added in the order of their resamples, and every sum runs in that order. So neither the
size of a chunk nor the device changes a bit of the result.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Literal

import numpy as np

from gpuimpute.backend import Backend, get_backend
from gpuimpute.evaluation.plans import ResamplingPlan
from gpuimpute.evaluation.predictions import Predictions, RowPredictions, RowTotals
from gpuimpute.evaluation.scores import MeanScore, Score, Scored
from gpuimpute.evaluation.set_scores import PredictionSet, Problem, SetScore
from gpuimpute.models.labels import Labels

# Which of a resample's predictions count: all of them, those of the rows that it did not train on,
# or those of the rows that it did, each as often as it was drawn.
Rows = Literal["all", "left out", "drawn"]


@cache
def _host() -> Backend:
    """The CPU's backend, for sums of arrays that are already on the host. Making one is slow."""
    return get_backend("cpu")


class MeanTotals:
    """The totals of a `MeanScore`, on the device.

    `means` and `scores` are (n_resamples,): each resample's mean value, and its score.
    """

    def __init__(self, score: MeanScore, backend: Backend, labels: Labels, n_resamples: int):
        self.score, self.backend, self.labels = score, backend, labels
        self.means, self.scores = np.full((2, n_resamples), np.nan)
        self._sums, self._weights = (backend.xp.zeros(len(labels.values)) for _ in range(2))

    def add(self, start: int, stop: int, scored: Scored) -> None:
        values, weights = self.score.values(scored)
        means, variances = self.score.summarize(
            self.backend, values, weights, scored.truth, scored.chunk.resample, stop - start
        )
        self.means[start:stop] = means
        self.scores[start:stop] = self.score.from_mean(means, variances)
        self.backend.add_in_order(self._sums, scored.chunk.row, values)
        self.backend.add_in_order(self._weights, scored.chunk.row, weights)

    @cached_property
    def by_row(self) -> tuple[np.ndarray, np.ndarray]:
        """After the last chunk: each row's weighted sum of values, and the sum of its weights."""
        return self.backend.to_host(self._sums), self.backend.to_host(self._weights)

    def pooled(self, row_weights: np.ndarray | None = None) -> tuple[float, float]:
        """The mean value and the target's variance, over all the predictions.

        With (n,) `row_weights`, each row has its weight once, however often it was scored.
        """
        scored = self.by_row[1] > 0
        sums, weights = (totals[scored] for totals in self.by_row)
        if row_weights is not None:
            sums, weights = sums / weights * row_weights[scored], row_weights[scored]
        truth, one_part = self.labels.values[scored], np.zeros(len(weights), np.int64)
        mean, variance = self.score.summarize(_host(), sums, weights, truth, one_part, 1)
        return float(mean[0]), float(variance[0])


class SetTotals:
    """The totals of a `SetScore`, on the host.

    A fold is often too small for such a score. So the predictions of one round are pooled, where a
    round is the folds of one repeat, or else one resample. The estimate is the rounds' mean.
    """

    def __init__(self, score: SetScore, backend: Backend, problem: Problem, plan: ResamplingPlan):
        self.score, self.backend, self.problem = score, backend, problem
        self.means = self.scores = np.full(plan.n_resamples, np.nan)
        self.round_size, self._scores_each = plan.round_size(), plan.holds_out_several()
        self._rounds: list[float] = []
        self._open_round = 0
        self._waiting: list[PredictionSet] = []  # the predictions of that round so far

    def add(self, start: int, stop: int, scored: Scored) -> None:
        chunk = scored.chunk.map(self.backend.to_host)
        weights = self.backend.to_host(scored.weights)
        whole = PredictionSet(self.problem, chunk.row, weights, chunk.predicted, chunk.confidence)
        bounds = np.searchsorted(chunk.resample, np.arange(stop - start + 1))
        for resample, first, last in zip(range(start, stop), bounds[:-1], bounds[1:], strict=True):
            own = whole.take(slice(first, last))
            if self._scores_each:
                self.scores[resample] = self.score.of(own)
            if self.round_size == 1:
                self._rounds.append(self.scores[resample])
                continue
            if resample // self.round_size != self._open_round:
                self._close_round()
            self._open_round = resample // self.round_size
            self._waiting.append(own)

    def _close_round(self) -> None:
        if self._waiting:
            self._rounds.append(self.score.of(PredictionSet.joined(self._waiting)))
        self._waiting = []

    def pooled(self) -> tuple[float, float]:
        """The estimate, and 1 in the place of a variance, which these scores do not need."""
        self._close_round()
        return mean_of_defined(np.array(self._rounds)), 1.0


def mean_of_defined(scores: np.ndarray) -> float:
    """The mean of the scores that are not NaN, or NaN if all are."""
    defined = scores[~np.isnan(scores)]
    return float(defined.mean()) if len(defined) else np.nan


ScoreTotals = MeanTotals | SetTotals


class Tally:
    """All that is counted of one estimator's resamples: each score, and each row's predictions.

    `weights` is (n,) on the host, and at most 1. `sizes` counts the rows that each resample scored.
    """

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        plan: ResamplingPlan,
        scores: Mapping[str, Score],
        weights: np.ndarray,
        rows: Rows = "all",
    ) -> None:
        self.backend, self.problem, self.weights, self.rows = backend, problem, weights, rows
        self.sizes = np.zeros(plan.n_resamples, np.int64)
        self.totals: dict[str, ScoreTotals] = {}
        for key, score in scores.items():
            if isinstance(score, MeanScore):
                self.totals[key] = MeanTotals(score, backend, problem.labels, plan.n_resamples)
            elif isinstance(score, SetScore):
                self.totals[key] = SetTotals(score, backend, problem, plan)
        self._row_totals = RowTotals(backend, problem.labels)
        self._truth, self._weights = map(backend.to_device, (problem.labels.values, weights))

    def add(self, start: int, stop: int, chunk: Predictions) -> None:
        """Count the predictions of the resamples `start:stop`, which are on the device."""
        xp = self.backend.xp
        if self.rows != "all":
            chunk = self._where(chunk, (chunk.copies > 0) == (self.rows == "drawn"))
        if not len(chunk.row):
            return
        self.sizes[start:stop] = self.backend.to_host(
            xp.bincount(chunk.resample, minlength=stop - start)
        )
        self._row_totals.add(chunk, self._truth[chunk.row])

        # A row of weight 0 has its prediction, but no part in a score.
        if self.problem.is_weighted:
            chunk = self._where(chunk, self._weights[chunk.row] > 0)
        weights = self._weights[chunk.row] * (chunk.copies if self.rows == "drawn" else 1)
        if len(chunk.row):
            scored = Scored(xp, chunk, self._truth[chunk.row], weights)
            for totals in self.totals.values():
                totals.add(start, stop, scored)

    def _where(self, chunk: Predictions, is_kept: np.ndarray) -> Predictions:
        kept = self.backend.xp.nonzero(is_kept)[0]
        return chunk.map(lambda part: part[kept])

    @cached_property
    def predictions(self) -> RowPredictions:
        """Each row's predictions. It is asked for after the last chunk."""
        return self._row_totals.finish()
