"""Calibration and ROC curves, drawn from the predictions for held-out rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from gpuimpute.errors import InputError
from gpuimpute.evaluation.intervals import wilson_interval
from gpuimpute.evaluation.results import AccuracyEstimate
from gpuimpute.report import canvas
from gpuimpute.report.canvas import AS_TYPED, GREY
from gpuimpute.report.scores import named_estimates, split_by_score

_MOST_BINS, _ROWS_A_BIN = 10, 20  # With fewer rows, the share in a bin would be mostly noise.
_MOST_CURVES = 8  # More cannot be told apart.
_MOST_POINTS = 1000  # of an ROC curve, so that the page of a large table stays small


class Curve(NamedTuple):
    """The scored rows of one model, or of one class against the rest."""

    label: str
    predicted: np.ndarray  # probabilities, or numbers
    observed: np.ndarray  # 0 or 1, or numbers
    weights: np.ndarray


def curves_of(result: Any) -> tuple[list[Curve], str]:
    """Return the curves, and the name of what they predict, which is empty for numbers.

    With two classes or with numbers, each model has a curve. With more classes, the largest
    classes of the first model have one each.
    """
    named = named_estimates(split_by_score(result)[0])
    first = next(iter(named.values()))
    if first.truth is None:
        raise InputError("this estimate is from an earlier version and lacks its labels; redo it")
    if first.classes is None:
        curves = [_curve(str(name), estimate, None) for name, estimate in named.items()]
        return curves[:_MOST_CURVES], ""
    named = {name: one for name, one in named.items() if one.probabilities is not None}
    if len(first.classes) == 2 or not named:
        curves = [_curve(str(name), estimate, 1) for name, estimate in named.items()]
        subject = canvas.short(first.classes[1])
    else:
        model, estimate = next(iter(named.items()))
        largest = np.argsort(-np.bincount(first.truth[first.truth >= 0]), kind="stable")
        curves = [_curve(str(first.classes[k]), estimate, k) for k in largest[:_MOST_CURVES]]
        subject = f"each class, by {canvas.short(model)}"
    has_both_sides = [one for one in curves if 0 < one.observed.sum() < len(one.observed)]
    return has_both_sides[:_MOST_CURVES], subject


def _curve(label: str, estimate: AccuracyEstimate, code: int | None) -> Curve:
    assert estimate.truth is not None
    predicted, observed = estimate.predictions, estimate.truth
    if code is not None and estimate.probabilities is not None:
        predicted, observed = estimate.probabilities[:, code], 1.0 * (estimate.truth == code)
    weights = np.ones(len(observed)) if estimate.sample_weight is None else estimate.sample_weight
    scored = ~np.isnan(predicted) & (weights > 0)
    return Curve(label, predicted[scored], observed[scored], weights[scored] / weights.max())


def calibration_bins(curve: Curve) -> np.ndarray:
    """Return (bins, 3): each bin's mean prediction, its mean outcome, and its effective rows.

    The bins hold about equal numbers of rows, and equal predictions are never parted.
    """
    n_bins = min(max(len(curve.predicted) // _ROWS_A_BIN, 2), _MOST_BINS)
    edges = np.quantile(curve.predicted, np.linspace(0, 1, n_bins + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, curve.predicted), return_inverse=True)[1]
    sizes = np.bincount(bins, curve.weights)
    predicted = np.bincount(bins, curve.weights * curve.predicted) / sizes
    observed = np.bincount(bins, curve.weights * curve.observed) / sizes
    return np.column_stack([predicted, observed, sizes**2 / np.bincount(bins, curve.weights**2)])


def plot_calibration(result: Any) -> Figure:
    """Show what happened against what was predicted, for rows in bins of like predictions.

    `result` comes from `estimate_accuracy` or `select_model`. A well calibrated model follows the
    diagonal. For classes, a bar is the 95% interval of a bin's share if its rows are independent.
    """
    curves, subject = curves_of(result)
    if not curves:
        return canvas.note("There are no probabilities of scored classes to draw.")
    figure, axis = _square_figure()
    lines, ends = [], [0.0, 1.0] if subject else []
    for curve, colour in zip(curves, colormaps["Dark2"](range(_MOST_CURVES)), strict=False):
        predicted, observed, n_rows = calibration_bins(curve).T
        lines += axis.plot(predicted, observed, "o-", color=colour, markersize=4)
        ends += [*predicted, *observed]
        if subject:
            bounds = [wilson_interval(*one) for one in zip(observed, n_rows, strict=True)]
            axis.vlines(predicted, *np.transpose(bounds), color=colour, alpha=0.4)
    axis.plot(*[[min(ends), max(ends)]] * 2, ":", color=GREY)
    axis.set_xlabel(f"predicted chance of {subject}" if subject else "mean prediction", **AS_TYPED)
    axis.set_ylabel("observed share" if subject else "mean true value")
    _name_curves(figure, lines, curves)
    return figure


def plot_roc(result: Any) -> Figure:
    """Show how many of a class are found against how many of the rest are taken for it.

    `result` comes from `estimate_accuracy` or `select_model`, for classifiers with probabilities.
    """
    curves, subject = curves_of(result)
    if not (curves and subject):
        return canvas.note("There are no probabilities of scored classes to draw.")
    figure, axis = _square_figure()
    lines = []
    for curve, colour in zip(curves, colormaps["Dark2"](range(_MOST_CURVES)), strict=False):
        false, true, _ = roc_curve(curve.observed, curve.predicted, sample_weight=curve.weights)
        shown = np.linspace(0, len(false) - 1, min(len(false), _MOST_POINTS)).astype(int)
        lines += axis.plot(false[shown], true[shown], color=colour)
    axis.plot([0, 1], [0, 1], ":", color=GREY)
    axis.set_xlabel("false positive rate (1 - specificity)")
    axis.set_ylabel(f"sensitivity for {subject}", **AS_TYPED)
    _name_curves(figure, lines, curves)
    return figure


def _square_figure() -> tuple[Figure, Axes]:
    figure, (axis,) = canvas.new_figure(5.2)
    axis.set_aspect("equal")
    return figure, axis


def _name_curves(figure: Figure, lines: list[Any], curves: list[Curve]) -> None:
    canvas.legend(figure, lines, [curve.label for curve in curves], ncols=min(len(lines), 4))
