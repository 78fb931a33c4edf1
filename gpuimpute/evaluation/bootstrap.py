"""The .632 bootstrap (Efron 1983) and the .632+ rule (Efron and Tibshirani 1997)."""

import warnings

import numpy as np

from gpuimpute.errors import GpuImputeWarning
from gpuimpute.evaluation.scores import surprise
from gpuimpute.evaluation.totals import RunningTotals

# A model memorises when its loss on its own rows is below this share of its loss on others.
_MEMORISING = 0.25


def blend_632(left_out: RunningTotals, fitted: RunningTotals, model: str) -> float:
    """The .632 mean value, from the resamples and from the fit to all rows."""
    outside, inside = float(np.nanmean(left_out.means)), float(fitted.means[0])
    if _loss(fitted, inside) < _MEMORISING * _loss(left_out, outside):
        warnings.warn(
            f"{model} nearly memorises its training rows ({fitted.score.name} "
            f"{fitted.scores[0]:.3g} on them, {np.nanmean(left_out.scores):.3g} on rows left out), "
            "so the .632 bootstrap is too optimistic; use the method 'kfold' or 'bootstrap632+'",
            GpuImputeWarning,
            stacklevel=5,
        )
    return 0.632 * outside + 0.368 * inside


def blend_632_plus(left_out: RunningTotals, fitted: RunningTotals) -> float:
    """The .632+ mean value."""
    loss = rule_632_plus(
        _loss(fitted, float(fitted.means[0])),
        _loss(left_out, left_out.pooled(by_row=True)[0]),
        no_information_loss(fitted),
    )
    return _loss(fitted, loss)


def rule_632_plus(resubstitution: float, left_out: float, no_information: float) -> float:
    """The .632+ loss from the paper's err, Err1 and gamma."""
    capped = min(left_out, no_information)
    overfitting = 0.0
    if capped > resubstitution:
        overfitting = (capped - resubstitution) / (no_information - resubstitution)
    extra = (capped - resubstitution) * 0.368 * 0.632 * overfitting / (1 - 0.368 * overfitting)
    return 0.368 * resubstitution + 0.632 * left_out + extra


def no_information_loss(fitted: RunningTotals) -> float:
    """Gamma: the mean loss over every pairing of one row's label with another's prediction."""
    labelled, name = fitted.labels.labelled, fitted.score.name
    truth, predicted = fitted.labels.values[labelled], fitted.predictions()[labelled]
    if fitted.labels.classes is not None:
        shares = np.bincount(truth, minlength=fitted.labels.n_classes) / len(truth)
        if name == "log_loss":
            confidence = fitted.confidence()
            assert confidence is not None
            return float(shares @ surprise(confidence[labelled]).mean(axis=0))
        predicted_shares = np.array([np.mean(predicted == one) for one in fitted.labels.classes])
        return float(shares @ (1 - predicted_shares))
    if name == "mae":
        # The pairs across two sets are all pairs of their union, less the pairs within each.
        union = _sum_of_distances(np.concatenate([truth, predicted]))
        return (union - _sum_of_distances(truth) - _sum_of_distances(predicted)) / len(truth) ** 2
    return float(truth.var() + predicted.var() + (truth.mean() - predicted.mean()) ** 2)


def _sum_of_distances(values: np.ndarray) -> float:
    before = np.arange(1, len(values), dtype=np.float64)
    return float(np.diff(np.sort(values)) @ (before * (len(values) - before)))


def _loss(totals: RunningTotals, value: float) -> float:
    """A mean value as a loss, and the reverse."""
    return 1 - value if totals.score.is_share else value
