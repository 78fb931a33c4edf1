"""Estimates that correct a model's score on its own training rows, which is the apparent score.

They are the .632 bootstrap (Efron 1983), the .632+ rule (Efron and Tibshirani 1997), and the
optimism bootstrap (Efron 1983; Harrell, Lee and Mark 1996). The first two return a mean value,
from which `Score.from_mean` makes the score.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.evaluation.scores import Score, surprise
from gpuimpute.evaluation.totals import MeanTotals, ScoreTotals, Tally, mean_of_defined
from gpuimpute.progress import warn_caller

# A model memorises when its loss on its own rows is below this share of its loss on others.
_MEMORISING = 0.25
# A bootstrap sample holds this share of the rows, about 1 - 1 / e, and leaves out the rest.
_DRAWN, _LEFT_OUT = 0.632, 0.368


def warn_if_memorising(left_out: Tally, apparent: Tally, key: str, model: str, method: str) -> None:
    """Such a model's apparent score says nothing, yet `method` gives it credit for it.

    `key` names the score in both tallies.
    """
    on_others, on_own = left_out.totals[key], apparent.totals[key]
    score = on_own.score
    if score.kind in ("share", "loss"):
        own_loss = _as_loss(score, float(on_own.means[0]))
        other_loss = _as_loss(score, mean_of_defined(on_others.means))
    else:  # A slope or a user's scorer has no known scale, so the predictions are judged instead.
        own_loss, other_loss = _plain_loss(apparent), _plain_loss(left_out)
    others = "'kfold' or 'bootstrap632+'" if score.has_row_losses else "'kfold'"
    if own_loss < _MEMORISING * other_loss:
        warn_caller(
            f"{model} nearly memorises its training rows ({score.name} {on_own.scores[0]:.3g} "
            f"on them, {mean_of_defined(on_others.scores):.3g} on rows left out), so the {method} "
            f"bootstrap is too optimistic; use the method {others}"
        )


def _plain_loss(tally: Tally) -> float:
    """The share of the scored rows that were predicted wrongly, or their mean squared error."""
    labels, is_scored = tally.problem.labels, tally.predictions.counts > 0
    misses = tally.predictions.predicted[is_scored] - labels.values[is_scored]
    return float(np.mean(misses**2 if labels.classes is None else misses != 0))


def blend_632(left_out: ScoreTotals, apparent: ScoreTotals) -> float:
    """A weighted mean of the score on the rows that were left out, and the apparent score."""
    return _DRAWN * mean_of_defined(left_out.means) + _LEFT_OUT * float(apparent.means[0])


def blend_632_plus(left_out: MeanTotals, apparent: MeanTotals, whole: Tally) -> float:
    """The .632+ mean value. `whole` is the tally of the model that was fitted to all rows."""
    score = apparent.score
    loss = rule_632_plus(
        _as_loss(score, float(apparent.means[0])),
        _as_loss(score, left_out.pooled(whole.weights)[0]),
        _no_information_loss(score.name, whole),
    )
    return _as_loss(score, loss)


def rule_632_plus(apparent: float, left_out: float, no_information: float) -> float:
    """The .632+ loss, from the three losses that the paper calls err, Err1 and gamma.

    The more a model overfits, the less weight its apparent loss gets.
    """
    capped = min(left_out, no_information)
    overfitting = (capped - apparent) / (no_information - apparent) if capped > apparent else 0.0
    extra_weight = _LEFT_OUT * _DRAWN * overfitting / (1 - _LEFT_OUT * overfitting)
    return _LEFT_OUT * apparent + _DRAWN * left_out + extra_weight * (capped - apparent)


def optimisms(on_sample: ScoreTotals, on_table: ScoreTotals) -> np.ndarray:
    """How much higher each resample's model scores on its own sample than on the whole table."""
    return np.asarray(on_sample.scores - on_table.scores)


def _no_information_loss(name: str, whole: Tally) -> float:
    """The mean loss over every pairing of one row's label with any row's prediction."""
    labels = whole.problem.labels
    rows = np.flatnonzero(labels.labelled)
    truth, predicted = labels.values[rows], whole.predictions.predicted[rows]
    shares = whole.weights[rows] / whole.weights[rows].sum()
    if labels.classes is None and name == "mae":
        return _mean_distance(truth, predicted, shares)
    if labels.classes is None:
        variances = (shares @ (values - shares @ values) ** 2 for values in (truth, predicted))
        return float(sum(variances) + (shares @ truth - shares @ predicted) ** 2)

    class_shares = np.bincount(truth, shares, labels.n_classes)
    if name == "accuracy":
        return float(1 - class_shares @ np.bincount(predicted, shares, labels.n_classes))
    assert whole.predictions.confidence is not None
    confidence = whole.predictions.confidence[rows]
    if name == "log_loss":
        return float(shares @ surprise(confidence) @ class_shares)
    brier = shares @ (confidence**2).sum(axis=1) - 2 * shares @ confidence @ class_shares + 1
    return float(brier / (2 if labels.n_classes == 2 else 1))


def _mean_distance(one: np.ndarray, other: np.ndarray, shares: np.ndarray) -> float:
    """The mean distance between any value of `one` and any of `other`, without forming pairs.

    The stretch between two neighbouring values is crossed by the pairs with an end on each side.
    """
    values = np.concatenate([one, other])
    order = np.argsort(values, kind="stable")
    both_shares, is_one = np.tile(shares, 2)[order], order < len(one)
    one_below, other_below = (np.cumsum(both_shares * side)[:-1] for side in (is_one, ~is_one))
    crossing = one_below * (1 - other_below) + other_below * (1 - one_below)
    return float(np.diff(values[order]) @ crossing)


def _as_loss(score: Score, value: float) -> float:
    """Turn a mean value into a loss, or a loss into a mean value."""
    return 1 - value if score.kind == "share" else value
