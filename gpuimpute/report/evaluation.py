"""The page on an estimate of accuracy, or on a choice among models."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuimpute.evaluation.results import AccuracyEstimate, ModelSelection, format_score
from gpuimpute.report.canvas import visible
from gpuimpute.report.curves import curves_of, plot_calibration, plot_roc
from gpuimpute.report.page import Section, count, write_page
from gpuimpute.report.scores import named_estimates, plot_accuracy, split_by_score


def evaluate_report(path: Any, result: Any) -> None:
    """Write a page on what `estimate_accuracy` or `select_model` returned."""
    verdict, sections, by_score = [], [], split_by_score(result)
    for one in by_score:
        name, best = next(iter(named_estimates(one).items()))
        low, high = map(format_score, best.interval)
        verdict.append(
            f"On new rows, expect {visible(name)} to score {format_score(best.score)} in "
            f"{_in_words(best)} (95% interval {low} to {high})."
        )
        if np.isnan(best.score):
            verdict[-1] = f"The {_in_words(best)} of {visible(name)} is not defined."
        elif isinstance(one, ModelSelection) and len(one.results) > 1:
            verdict.append(visible(one.verdict))
        title = "Estimates" if len(by_score) == 1 else f"Estimates of {_in_words(best)}"
        sections.append(_estimates(title, one))

    rows = count(best.n_rows, "row" if best.sample_weight is None else "weighted row")
    verdict.append(f"Measured by {best.plan} on {rows}.")
    if best.n_unlabelled:
        verdict.append(f"Not scored, for want of a label: {count(best.n_unlabelled, 'row')}.")
    if best.truth is not None:
        sections += _curves(result, best)
    footer = f"Seed {best.seed}" + (f", on {best.device}." if best.device else ".")
    write_page(path, "Evaluation report", verdict, sections, footer)


def _in_words(estimate: AccuracyEstimate) -> str:
    return visible(estimate.scoring).replace("_", " ")


def _estimates(title: str, result: Any) -> Section:
    named, rows = named_estimates(result), []
    for name, estimate in named.items():
        row = {"model": visible(name), _in_words(estimate): format_score(estimate.score)}
        row["95% interval"] = " to ".join(map(format_score, estimate.interval))
        if estimate.optimism is not None and estimate.resubstitution is not None:
            row["on its training rows"] = format_score(estimate.resubstitution)
            row["optimism"] = format_score(estimate.optimism)
        rows.append(row)
    if isinstance(result, ModelSelection) and len(named) > 1:
        for row, rank in zip(rows, result.ranking.itertuples(), strict=True):
            row["against the best"] = "" if row is rows[0] else format_score(rank.difference)
            row["p"] = "" if np.isnan(rank.p_value) else f"{rank.p_value:.2g}"
    text = (
        f"Intervals: {next(iter(named.values())).interval_method}. They rest on the rows, so "
        "repeating the splits does not shrink them. They hold for new rows from the same source."
    )
    return Section(title, text, plot_accuracy(result), rows, list(rows[0])[1:])


def _curves(result: Any, estimate: AccuracyEstimate) -> list[Section]:
    curves, subject = curves_of(result)
    if not curves:
        return []
    text = (
        "The rows are sorted by their prediction, and put into bins. Each prediction comes from "
        "models that did not train on its row. A well calibrated model follows the diagonal."
    )
    if subject:
        text += " A bar is the 95% interval of a bin's share, if its rows are independent."
    if estimate.method not in ("kfold", "loo", "holdout") or " x " in estimate.plan:
        text += (
            " Where several models predicted a row, their mean is shown. That can flatter a model "
            "which changes much with its training rows."
        )
    sections = [Section("Calibration", text, plot_calibration(result))]
    if subject:
        text = (
            "Each point is one threshold on the predicted chance. A curve nearer to the top left "
            "corner is better, and the diagonal is guessing."
        )
        sections.append(Section("ROC curve", text, plot_roc(result)))
    return sections
