"""The scores, computed for all resamples of a chunk at once.

Each is a function of the weighted mean of one value for each held-out prediction. That one form
gives the score of a resample, the score pooled over resamples, and an interval that rests on
rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError


class HeldOut(NamedTuple):
    """The m predictions of some resamples, ordered by resample and then by row.

    Attributes
    ----------
    resample, row : ndarray of shape (m,)
        `resample` counts from the first of the chunk.
    predicted : ndarray of shape (m,)
        Class codes, or numbers.
    confidence : ndarray of shape (m, n_classes), or None
        Probabilities; decision values for a classifier that has none.
    """

    resample: np.ndarray
    row: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray | None


@dataclass(frozen=True)
class Score:
    """One way to score predictions. Its mean value is a share that is better high, or a loss."""

    name: str
    for_classes: bool
    is_share: bool
    # (m,) values, already multiplied by their (m,) weights, and those weights.
    values: Callable[[np.ndarray, HeldOut], tuple[np.ndarray, np.ndarray]]

    @property
    def greater_is_better(self) -> bool:
        return self.is_share or self.name == "r2"

    def summarize(
        self, values: np.ndarray, truth: np.ndarray, weights: np.ndarray, part: np.ndarray, n: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean value, and the target's variance, in each of `n` parts of the predictions.

        `values` are already multiplied by `weights`, so that counts stay exact.
        """
        if self.name == "balanced_accuracy":
            n_classes = int(truth.max(initial=0)) + 1
            cell = part * n_classes + truth
            recalls = _ratio(cell, values, weights, n * n_classes).reshape(n, n_classes)
            with np.errstate(invalid="ignore"):
                # A running sum: trailing absent classes must not change the order of additions.
                total = np.nancumsum(recalls, axis=1)[:, -1]
                return total / np.isfinite(recalls).sum(axis=1), np.ones(n)
        variance = np.ones(n)
        if self.name == "r2":
            centred = truth - _ratio(part, truth * weights, weights, n)[part]
            variance = _ratio(part, centred**2 * weights, weights, n)
        return _ratio(part, values, weights, n), variance

    def finish(self, mean: np.ndarray | float, variance: np.ndarray | float) -> np.ndarray:
        """The score from the mean value and the variance of the target."""
        if self.name == "rmse":
            return np.sqrt(mean)
        if self.name == "r2":
            return 1 - mean / np.where(np.greater(variance, 0), variance, np.nan)
        return np.asarray(mean)


def _ratio(part: np.ndarray, top: np.ndarray, bottom: np.ndarray, n: int) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.bincount(part, top, n) / np.bincount(part, bottom, n)


def _unweighted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return values.astype(np.float64, copy=False), np.ones(len(values))


def _correct(truth: np.ndarray, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    return _unweighted(held_out.predicted == truth)


def surprise(probabilities: np.ndarray) -> np.ndarray:
    """Minus the logarithm, clipped where scikit-learn's `log_loss` clips it."""
    epsilon = np.finfo(np.float64).eps
    return -np.log(np.clip(probabilities, epsilon, 1 - epsilon))


def _log_loss(truth: np.ndarray, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    assert held_out.confidence is not None
    return _unweighted(surprise(held_out.confidence[np.arange(len(truth)), truth]))


def _auc(truth: np.ndarray, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    """DeLong's placements: the share of the other side that a row is ranked rightly against.

    Each side has half of a resample's weight, which makes their mean its AUC. Rows are ranked
    within their own resample only, because the probabilities of different fits are not on one
    scale. With more than two classes, each class present is set against the rest.
    """
    assert held_out.confidence is not None
    resample, n_classes = held_out.resample, held_out.confidence.shape[1]
    size = np.bincount(resample)[resample]
    total, weights, n_defined = np.zeros((3, len(truth)))
    with np.errstate(invalid="ignore", divide="ignore"):
        for code in range(n_classes) if n_classes > 2 else [1]:
            positive = truth == code
            side = 2 * resample + positive
            n_same = np.bincount(side)[side]
            confidence = pd.Series(held_out.confidence[:, code])
            n_below = confidence.groupby(resample).rank() - confidence.groupby(side).rank()
            share_below = n_below.to_numpy() / (size - n_same)
            placement = np.where(positive, share_below, 1 - share_below)
            defined = n_same < size
            weight = defined * size / (2 * n_same)
            total += np.where(defined, weight * placement, 0)
            weights += weight
            n_defined += defined
        return total / n_defined, weights / n_defined


def _squared_error(truth: np.ndarray, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    return _unweighted((held_out.predicted - truth) ** 2)


def _absolute_error(truth: np.ndarray, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    return _unweighted(np.abs(held_out.predicted - truth))


SCORES = {
    score.name: score
    for score in (
        Score("accuracy", True, True, _correct),
        Score("balanced_accuracy", True, True, _correct),
        Score("log_loss", True, False, _log_loss),
        Score("auc", True, True, _auc),
        Score("r2", False, False, _squared_error),
        Score("rmse", False, False, _squared_error),
        Score("mae", False, False, _absolute_error),
    )
}


def choose_score(scoring: str | None, for_classes: bool) -> Score:
    """The named score, if it is defined for this kind of label."""
    choices = [name for name, score in SCORES.items() if score.for_classes == for_classes]
    name = choices[0] if scoring is None else "auc" if scoring == "roc_auc" else scoring
    if name not in choices:
        kind = "a classifier" if for_classes else "a regressor"
        why = f"not defined for {kind}" if name in list(SCORES) else "not known"
        raise InputError(f"scoring={scoring!r} is {why}; choose from {', '.join(choices)}")
    return SCORES[name]
