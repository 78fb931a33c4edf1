"""Plots of measured error and accuracy."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gpuimpute.errors import InputError
from gpuimpute.evaluation.results import AccuracyEstimate, ModelSelection, format_score
from gpuimpute.imputation.methods import baseline_name
from gpuimpute.report import canvas
from gpuimpute.report.canvas import AS_TYPED, BLUE, GREY, ORANGE
from gpuimpute.report.tables import MOST_ROWS

# Held-out error as a share of the baseline's: at most this is a good fill, or a useful one.
GOOD, USEFUL = 0.5, 0.9
_SPANS = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def fitted(imputer: Any, attribute: str) -> pd.DataFrame:
    if not hasattr(imputer, attribute):
        raise InputError(
            f"imputer is a {type(imputer).__name__} without {attribute}; pass a fitted imputer, "
            "such as gpuimpute.AutoImputer().fit(X)"
        )
    return getattr(imputer, attribute)


def error_ratios(errors: pd.DataFrame) -> np.ndarray:
    """Each column's error over the baseline's: NaN if unmeasured, and 1 if both are 0."""
    error, baseline = (errors[name].to_numpy(float) for name in ("error", "baseline_error"))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where((error == 0) & (baseline == 0), 1.0, error / baseline)


def format_error(value: float, metric: str, unit: str = "") -> str:
    if np.isnan(value):
        return ""
    if metric == "share wrong":
        return canvas.percent(value)
    if unit:
        name, seconds = next((pair for pair in _SPANS if value >= 2 * pair[1]), _SPANS[-1])
        return f"{format_error(value / seconds, metric)} {name}"
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def plot_errors(imputer: Any) -> Figure:
    """Show each column's held-out error beside the baseline's, from a fitted imputer's `errors_`.

    Columns with gaps are shown, or all if none had any; of many, the 30 with most gaps.
    """
    errors = fitted(imputer, "errors_").dropna(subset="error")
    if errors["n_filled"].any():
        errors = errors[errors["n_filled"] > 0]
    if errors.empty:
        return canvas.note("No error was measured, because no cells could be held out.")
    shown = errors.sort_values("n_filled", ascending=False, kind="stable").head(MOST_ROWS)
    shown = shown.iloc[np.argsort(error_ratios(shown), kind="stable")]
    ratios = error_ratios(shown).clip(max=2)

    figure, (axis,) = canvas.new_figure(1.5 + 0.26 * len(shown))
    places = np.arange(len(shown))
    rough = axis.barh(places, 1, 0.75, color=GREY, alpha=0.3)
    ours = axis.barh(places, ratios, 0.45, color=BLUE)
    right, units = max(ratios.max(), 1), {c.name: c.unit for c in imputer.schema_.modelled}
    for place, row in enumerate(shown.itertuples()):
        unit = units.get(row.Index, "")
        pair = (format_error(value, row.metric, unit) for value in (row.error, row.baseline_error))
        text = "{} against {}".format(*pair) + " wrong" * (row.metric == "share wrong")
        axis.text(right * 1.02, place, text, va="center", fontsize=9)
    canvas.label_rows(axis, shown.index)
    axis.set(xlim=(0, right * 1.02), xlabel="held-out error, as a share of the baseline's")
    axis.xaxis.set_major_formatter(PercentFormatter(1))
    some = f" ({len(shown)} of {len(errors):,} columns)" if len(shown) < len(errors) else ""
    labels = ["this fill", f"baseline: {baseline_name(errors)}"]
    canvas.legend(figure, [ours, rough], labels, title=f"Error by column{some}")
    return figure


def plot_passes(imputer: Any) -> Figure:
    """Show the held-out error after each pass, from a fitted imputer's `history_`."""
    errors = fitted(imputer, "history_")["relative_error"].dropna()
    if len(errors) < 2:
        return canvas.note("No passes were scored on held-out cells.")
    figure, (axis,) = canvas.new_figure(3.0)
    axis.axhline(1, color=GREY, linestyle=":", label="rough fix")
    axis.plot(errors.index, errors, "o-", color=BLUE, label="after the pass")
    used = errors[errors.index == imputer.n_iter_]
    axis.plot(used.index, used, "o", color=ORANGE, markersize=10, label="passes used")
    axis.set(xlabel="pass", ylabel="held-out loss", ylim=(0, 1.08 * errors.max()))
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.yaxis.set_major_formatter(PercentFormatter(1))
    canvas.legend(figure, *axis.get_legend_handles_labels(), title="Error by pass")
    return figure


def split_by_score(result: Any) -> list[Any]:
    """The results of a run with several scores, or a list of the one `result` of any other."""
    parts = list(result.values()) if isinstance(result, dict) else []
    if parts and all(isinstance(part, ModelSelection) for part in parts):
        return parts
    if parts and all(isinstance(part, AccuracyEstimate) for part in parts):
        is_one_run = all(part.predictions is parts[0].predictions for part in parts)
        return parts if is_one_run else [result]
    return [result]


def named_estimates(result: Any) -> dict[Any, AccuracyEstimate]:
    if isinstance(result, AccuracyEstimate):
        return {result.model: result}
    named = result.results if isinstance(result, ModelSelection) else result
    values = list(named.values()) if isinstance(named, dict) else []
    if not values or not all(isinstance(value, AccuracyEstimate) for value in values):
        raise InputError(
            f"result is a {type(result).__name__}; pass what estimate_accuracy or select_model "
            "returns, or a dict of names to estimates"
        )
    if len(scorings := {value.scoring for value in values}) > 1:
        raise InputError(f"result mixes the scores {sorted(scorings)}; plot one at a time")
    return named


def plot_accuracy(result: Any) -> Figure:
    """Show estimates with their 95% intervals and their resamples' scores.

    `result` comes from `estimate_accuracy` or `select_model`, or is a dict of such estimates.
    """
    named = named_estimates(result)
    figure, (axis,) = canvas.new_figure(1.5 + 0.5 * len(named))
    rng = np.random.default_rng(0)
    for place, estimate in enumerate(named.values()):
        # Leave-one-out scores single rows, whose zeros and ones would only stretch the axis.
        scores = estimate.scores[: 0 if estimate.method == "loo" else 300]
        heights = place + rng.uniform(0.15, 0.3, len(scores))
        (dots,) = axis.plot(scores, heights, ".", color=GREY, alpha=0.6, markersize=4)
        (bar,) = axis.plot(estimate.interval, [place, place], "|-", color=BLUE, linewidth=2)
        (point,) = axis.plot(estimate.score, place, "o", color=ORANGE)
        axis.annotate(
            format_score(estimate.score),
            (estimate.score, place),
            xytext=(0, 6),
            textcoords="offset points",
            ha="center",
            fontsize=9,
        )
    canvas.label_rows(axis, named)
    better = "higher" if estimate.greater_is_better else "lower"
    if estimate.scoring == "calibration_slope":
        better = "nearer to 1"
        axis.axvline(1, color=GREY, linestyle=":")
    axis.set_xlabel(f"{estimate.scoring.replace('_', ' ')} ({better} is better)", **AS_TYPED)
    canvas.legend(figure, [point, bar, dots], ["estimate", "95% interval", "one resample"])
    return figure
