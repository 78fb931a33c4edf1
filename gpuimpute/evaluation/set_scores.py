"""The scores that need a whole set of predictions at once, and are computed on the host.

They are average precision, the calibration slope, and any scikit-learn scorer. A scorer asks an
estimator for its predictions, so it is given one that replays those that the resamples have made.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from gpuimpute.errors import InputError
from gpuimpute.evaluation.scores import Score
from gpuimpute.models.labels import Labels
from gpuimpute.table.containers import take_rows

# A probability of 0 or 1 has no log odds. With a wider range, one such row would decide a slope.
_LEAST_PROBABILITY = 1e-6
# Newton's method as a rule needs fewer than ten steps. Each squares the error that is left, so a
# last step of this size leaves about 1e-10.
_MOST_STEPS, _SETTLED = 100, 1e-5
_ROUNDING = 1e-12  # of a mean log loss


class Problem(NamedTuple):
    """What a user's scorer may need to know beside the predictions."""

    X: Any
    labels: Labels
    is_weighted: bool
    has_probabilities: bool  # If not, any confidence is a decision value.


class PredictionSet(NamedTuple):
    """Predictions for m distinct rows, on the host. The arrays are as in `Predictions`."""

    problem: Problem
    row: np.ndarray
    weights: np.ndarray  # all above 0
    predicted: np.ndarray
    confidence: np.ndarray | None

    @property
    def truth(self) -> np.ndarray:
        return self.problem.labels.values[self.row]

    def take(self, chosen: np.ndarray | slice) -> PredictionSet:
        confidence = None if self.confidence is None else self.confidence[chosen]
        arrays = self.row[chosen], self.weights[chosen], self.predicted[chosen]
        return PredictionSet(self.problem, *arrays, confidence)

    @staticmethod
    def joined(sets: list[PredictionSet]) -> PredictionSet:
        problem, *arrays = zip(*sets, strict=True)
        parts = [None if parts[0] is None else np.concatenate(parts) for parts in arrays]
        return PredictionSet(problem[0], *parts)  # type: ignore[arg-type]


@dataclass(frozen=True)
class SetScore(Score):
    """A function of a set of predictions."""

    function: Callable[[PredictionSet], float]

    def of(self, predictions: PredictionSet) -> float:
        """The score, or NaN if these rows do not define it, as when they hold only one class."""
        if not len(predictions.row):
            return np.nan
        try:
            return self.function(predictions)
        except ValueError:  # A scorer that cannot serve this table at all was refused before.
            return np.nan


def _mean_over_classes(
    function: Callable[[np.ndarray, np.ndarray, np.ndarray], float], predictions: PredictionSet
) -> float:
    """Score the second of two classes. With more, average the scores of each against the rest."""
    assert predictions.confidence is not None
    truth, n_classes, found = predictions.truth, predictions.confidence.shape[1], []
    for code in range(n_classes) if n_classes > 2 else [1]:
        is_positive = truth == code
        if is_positive.any() and not is_positive.all():
            found.append(
                function(is_positive, predictions.confidence[:, code], predictions.weights)
            )
    defined = [score for score in found if not np.isnan(score)]
    return float(np.mean(defined)) if defined else np.nan


def _precision_of_class(
    is_positive: np.ndarray, confidence: np.ndarray, weights: np.ndarray
) -> float:
    """The mean, over the positives, of the precision among the rows that rank at least as high.

    This is scikit-learn's `average_precision_score`, whose checks would take most of the time.
    """
    threshold = np.unique(-confidence, return_inverse=True)[1]
    positives = np.bincount(threshold, weights * is_positive)
    precisions = np.cumsum(positives) / np.cumsum(np.bincount(threshold, weights))
    return float(positives @ precisions / positives.sum())


def _slope_of_class(is_positive: np.ndarray, chances: np.ndarray, weights: np.ndarray) -> float:
    """The slope of a logistic regression of the outcome on the predicted log odds (Cox 1958)."""
    log_odds = logit(np.clip(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    positives, negatives = log_odds[is_positive], log_odds[~is_positive]
    if positives.min() >= negatives.max() or positives.max() <= negatives.min():
        return np.nan  # The two sides do not overlap, so no finite slope is best.
    return _logistic_slope(log_odds - log_odds.mean(), is_positive, weights)


def _logistic_slope(x: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """Fit an intercept and a slope by Newton's method. Return the slope, or NaN if it fails."""
    design = np.array([np.ones(len(x)), x])
    weighted = design * weights
    of_positives = weighted @ is_positive

    def loss_at(coefficients: np.ndarray) -> float:
        return float(weights @ np.logaddexp(0, coefficients @ design) - coefficients @ of_positives)

    coefficients = np.array([logit(of_positives[0] / weights.sum()), 0.0])
    loss = loss_at(coefficients)
    for _ in range(_MOST_STEPS):
        fitted = expit(coefficients @ design)
        information = weighted * (fitted * (1 - fitted)) @ design.T
        step = np.linalg.solve(information, of_positives - weighted @ fitted)
        if abs(step[1]) < _SETTLED * (1 + abs(coefficients[1])):
            return float(coefficients[1] + step[1])
        # A full step can overshoot, so it is halved until it does no harm.
        tolerated = loss + _ROUNDING * weights.sum()
        while (loss := loss_at(coefficients + step)) > tolerated:
            step /= 2
        coefficients += step
    return np.nan


def _average_precision(predictions: PredictionSet) -> float:
    return _mean_over_classes(_precision_of_class, predictions)


def _calibration_slope(predictions: PredictionSet) -> float:
    if predictions.problem.labels.classes is not None:
        return _mean_over_classes(_slope_of_class, predictions)
    # For numbers it is the least-squares slope of the truth on the prediction.
    predicted, weights = predictions.predicted, predictions.weights
    if np.ptp(predicted) == 0:
        return np.nan
    centred = predicted - np.average(predicted, weights=weights)
    truth = predictions.truth - np.average(predictions.truth, weights=weights)
    return float((weights * centred) @ truth / ((weights * centred) @ centred))


SET_SCORES = (
    SetScore("average_precision", True, "share", "ranking", _average_precision),
    SetScore("calibration_slope", None, "slope", "probabilities", _calibration_slope),
)


class _Replay(BaseEstimator):
    """Stands in for the fitted models, and answers only for the rows `X`."""

    def __init__(self, predictions: PredictionSet, X: Any) -> None:
        self.predictions, self.X = predictions, X

    def _predictions_for(self, X: Any) -> PredictionSet:
        if X is not self.X:
            raise InputError("a scorer can ask for predictions only of the X that it is given")
        return self.predictions


class _ReplayedRegressor(RegressorMixin, _Replay):
    def predict(self, X: Any) -> np.ndarray:
        return self._predictions_for(X).predicted


class _ReplayedClassifier(ClassifierMixin, _Replay):
    @property
    def classes_(self) -> np.ndarray:
        assert self.predictions.problem.labels.classes is not None
        return self.predictions.problem.labels.classes

    def predict(self, X: Any) -> np.ndarray:
        return self.classes_[self._predictions_for(X).predicted]

    def _has_probabilities(self) -> bool:
        return self.predictions.problem.has_probabilities

    def _has_decisions(self) -> bool:
        return self.predictions.confidence is not None and not self._has_probabilities()

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray | None:
        return self._predictions_for(X).confidence

    @available_if(_has_decisions)
    def decision_function(self, X: Any) -> np.ndarray:
        decisions = self._predictions_for(X).confidence
        assert decisions is not None
        return decisions[:, 1] if len(self.classes_) == 2 else decisions


def from_scorer(name: str, scorer: Callable[..., Any]) -> SetScore:
    """The score of a callable that takes (estimator, X, y), as scikit-learn's scorers do."""
    # Its own scorers only pass X on, so they are spared a copy of the rows.
    reads_rows = not type(scorer).__module__.startswith("sklearn.")

    def function(predictions: PredictionSet) -> float:
        problem = predictions.problem
        if not problem.is_weighted:
            # The weights then count a bootstrap's copies, and the scorer may take no weights.
            copies = predictions.weights.astype(np.int64)
            predictions = predictions.take(np.repeat(np.arange(len(copies)), copies))
        row = predictions.row
        X = take_rows(problem.X, row) if reads_rows else row[:, None]
        replay = _ReplayedRegressor if problem.labels.classes is None else _ReplayedClassifier
        weights = {"sample_weight": predictions.weights} if problem.is_weighted else {}
        # A small resample often lacks a class, of which a scorer would warn every time.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return float(scorer(replay(predictions, X), X, problem.labels.decode(row), **weights))

    return SetScore(name, None, "scorer", "nothing", function)
