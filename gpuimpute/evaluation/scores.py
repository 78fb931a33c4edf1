"""The scores that are a weighted mean of one value for each prediction.

That one form gives the score of a resample, the score that is pooled over all resamples, and an
interval that rests on the rows. The values are computed on the device, for a whole chunk of
resamples at once. `set_scores.py` has the scores that do not have this form.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import NUMPY, Array, ArrayModule
from gpuimpute.evaluation.predictions import NO_CHANCE, Predictions
from gpuimpute.models.trees import sum_over_classes

# An AUC adds up weights as whole multiples of 1 / this, so that their order cannot matter. The
# largest weight of a row is at most 1, so the sum over 2**26 rows fits in 63 bits.
_WHOLE_WEIGHT = 2.0**32
_LOG_TERMS = 11  # The next term of the series is below the rounding of a float64.


@dataclass(frozen=True)
class Score:
    """One way to score predictions."""

    name: str
    for_classes: bool | None  # None if it serves classifiers and regressors alike
    # A share lies between 0 and 1, and is better high. A loss is better low, and a slope is best at
    # 1. Of a user's scorer it is known only that higher is better.
    kind: Literal["share", "loss", "slope", "scorer"]
    # What a classifier must give beside its classes. Decision values can serve as a ranking.
    needs: Literal["nothing", "ranking", "probabilities"]

    @property
    def greater_is_better(self) -> bool:
        return self.kind in ("share", "scorer") or self.name == "r2"

    @property
    def has_row_losses(self) -> bool:
        """Whether one row's prediction and label are enough to give its loss."""
        return self.kind == "loss" or self.name == "accuracy"

    def from_mean(self, mean: np.ndarray | float, variance: np.ndarray | float) -> np.ndarray:
        """The score, from the mean of its values and the variance of the target."""
        if self.name == "rmse":
            return np.sqrt(mean)
        if self.name == "r2":
            return 1 - mean / np.where(np.greater(variance, 0), variance, np.nan)
        return np.asarray(mean)

    def to_mean(self, score: float, variance: float) -> float:
        """The reverse of `from_mean`, held within the values that a mean can have."""
        if self.name == "rmse":
            return max(score, 0.0) ** 2
        mean = (1 - score) * variance if self.name == "r2" else score
        if self.kind == "share":
            return float(np.clip(mean, 0, 1))
        return max(mean, 0.0) if self.kind == "loss" else mean


class Scored(NamedTuple):
    """A chunk's m predictions, with the true label and the weight of each, on the device."""

    xp: ArrayModule
    chunk: Predictions
    truth: Array
    weights: Array

    def weigh(self, values: Array) -> tuple[Array, Array]:
        return values * self.weights, self.weights


@dataclass(frozen=True)
class MeanScore(Score):
    """A function of the weighted mean of one value for each prediction."""

    # Returns (m,) values that are already multiplied by their weights, and those weights.
    values: Callable[[Scored], tuple[Array, Array]]

    def summarize(
        self,
        backend: Backend,
        values: Array,
        weights: Array,
        truth: Array,
        part: Array,
        n_parts: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean value and the target's variance in each part, on the host.

        The first two arrays come from `values`, and `part` says which part each entry belongs to.
        """

        def means_by(places: Array, terms: Array, size: int) -> Array:
            sums, sizes = backend.xp.zeros(size), backend.xp.zeros(size)
            backend.add_in_order(sums, places, terms)
            backend.add_in_order(sizes, places, weights)
            return sums / backend.xp.where(sizes > 0, sizes, np.nan)

        variances = np.ones(n_parts)
        if self.name == "balanced_accuracy":
            n_classes = int(truth.max()) + 1
            by_class = means_by(part * n_classes + truth, values, n_parts * n_classes)
            recalls = backend.to_host(by_class).reshape(n_parts, n_classes)
            # A running sum has one order of additions, however many absent classes follow.
            totals, n_present = np.nancumsum(recalls, axis=1)[:, -1], np.isfinite(recalls).sum(1)
            return totals / np.where(n_present, n_present, np.nan), variances
        if self.name == "r2":
            centred = truth - means_by(part, truth * weights, n_parts)[part]
            variances = backend.to_host(means_by(part, centred * centred * weights, n_parts))
        return backend.to_host(means_by(part, values, n_parts)), variances


def _correct(scored: Scored) -> tuple[Array, Array]:
    return scored.weigh(scored.chunk.predicted == scored.truth)


def _squared_error(scored: Scored) -> tuple[Array, Array]:
    misses = scored.chunk.predicted - scored.truth
    return scored.weigh(misses * misses)


def _absolute_error(scored: Scored) -> tuple[Array, Array]:
    return scored.weigh(scored.xp.abs(scored.chunk.predicted - scored.truth))


def _brier(scored: Scored) -> tuple[Array, Array]:
    """The squared errors of all the probabilities. For two classes it is that of one of them."""
    confidence = scored.chunk.confidence
    assert confidence is not None
    n_classes = confidence.shape[1]
    misses = confidence - (scored.truth[:, None] == scored.xp.arange(n_classes))
    return scored.weigh(sum_over_classes(misses * misses) / (2 if n_classes == 2 else 1))


def surprise(probabilities: Array, xp: ArrayModule = NUMPY) -> Array:
    """Minus the logarithm, with the probabilities clipped as scikit-learn's `log_loss` clips them.

    A GPU's own logarithm rounds differently from a CPU's. So this sums the series
    log(x) = 2 (z + z^3 / 3 + ...), where z = (x - 1) / (x + 1) and x has been scaled near to 1.
    """
    fractions, powers_of_two = xp.frexp(xp.clip(probabilities, NO_CHANCE, 1 - NO_CHANCE))
    is_small = fractions < math.sqrt(0.5)
    near_one = xp.where(is_small, 2 * fractions, fractions)
    z = (near_one - 1) / (near_one + 1)
    squares, series = z * z, xp.zeros_like(z)
    for term in reversed(range(_LOG_TERMS)):
        series = series * squares + 1 / (2 * term + 1)
    exponents = powers_of_two.astype(np.float64) - is_small
    result: Array = -(2 * z * series + exponents * math.log(2))
    return result


def _log_loss(scored: Scored) -> tuple[Array, Array]:
    xp, confidence = scored.xp, scored.chunk.confidence
    assert confidence is not None
    return scored.weigh(surprise(confidence[xp.arange(len(confidence)), scored.truth], xp))


def _auc(scored: Scored) -> tuple[Array, Array]:
    """Each row's value is its placement, so that their weighted mean is the AUC (DeLong 1988).

    Rows are ranked within their own resample only, because the probabilities of different fits are
    not on one scale. With more than two classes, each class present is set against the rest.
    """
    xp, confidence = scored.xp, scored.chunk.confidence
    assert confidence is not None
    n_predictions, n_classes = confidence.shape
    values, weights, n_defined = (xp.zeros(n_predictions) for _ in range(3))
    for code in range(n_classes) if n_classes > 2 else [1]:
        placements, own_weights = _placements(scored, confidence[:, code], scored.truth == code)
        values += placements * own_weights
        weights += own_weights
        n_defined += own_weights > 0
    n_defined = xp.maximum(n_defined, 1.0)
    return values / n_defined, weights / n_defined


def _placements(scored: Scored, confidence: Array, is_positive: Array) -> tuple[Array, Array]:
    """For each row, the share of the other side that it is ranked rightly against. A tie is half.

    Also returns weights that give each side half of its resample's weight. They are 0 in a resample
    that holds only one side.
    """
    xp, resample = scored.xp, scored.chunk.resample
    order = xp.argsort(confidence, kind="stable")
    order = order[xp.argsort(resample[order], kind="stable")]
    ranked, is_positive, row_weights = confidence[order], is_positive[order], scored.weights[order]

    # Find where each row's resample, and its stretch of equal values, start and stop in that order.
    starts_a_tie = xp.ones(len(order), bool)
    starts_a_tie[1:] = (ranked[1:] != ranked[:-1]) | (resample[1:] != resample[:-1])
    tie = xp.cumsum(starts_a_tie)
    first, last = (xp.searchsorted(resample, resample, side=end) for end in ("left", "right"))
    first_tied, last_tied = (xp.searchsorted(tie, tie, side=end) for end in ("left", "right"))

    # Row 0 holds the running weight of the negatives, and row 1 that of the positives.
    whole = xp.ceil(row_weights * _WHOLE_WEIGHT).astype(np.int64)
    running = xp.zeros((2, len(order) + 1), np.int64)
    running[0, 1:], running[1, 1:] = xp.cumsum(whole * ~is_positive), xp.cumsum(whole * is_positive)
    own = is_positive.astype(np.int64)

    def weight_up_to(side: Array, stop: Array) -> Array:
        weight: Array = (running[side, stop] - running[side, first]).astype(np.float64)
        return weight

    own_side, other_side = weight_up_to(own, last), weight_up_to(1 - own, last)
    below = (weight_up_to(1 - own, first_tied) + weight_up_to(1 - own, last_tied)) / 2
    share_below = below / xp.maximum(other_side, 1.0)
    balance = xp.where(other_side > 0, (own_side + other_side) / (2 * own_side), 0.0)

    placements, weights = xp.empty(len(order)), xp.empty(len(order))
    placements[order] = xp.where(is_positive, share_below, 1 - share_below)
    weights[order] = row_weights * balance
    return placements, weights


MEAN_SCORES = (
    MeanScore("accuracy", True, "share", "nothing", _correct),
    MeanScore("balanced_accuracy", True, "share", "nothing", _correct),
    MeanScore("log_loss", True, "loss", "probabilities", _log_loss),
    MeanScore("brier", True, "loss", "probabilities", _brier),
    MeanScore("auc", True, "share", "ranking", _auc),
    MeanScore("r2", False, "loss", "nothing", _squared_error),
    MeanScore("rmse", False, "loss", "nothing", _squared_error),
    MeanScore("mae", False, "loss", "nothing", _absolute_error),
)
