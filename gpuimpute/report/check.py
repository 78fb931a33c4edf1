"""The page that compares a stored model's errors on new rows with those of its fit."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gpuimpute.errors import InputError
from gpuimpute.report import canvas
from gpuimpute.report.canvas import BLUE, GREY, ORANGE, visible
from gpuimpute.report.page import Section, count, write_page
from gpuimpute.report.scores import format_error
from gpuimpute.report.tables import MOST_ROWS

_MOST_NAMED = 6
_LONGEST_BAR = 5.0  # times the fit's error. A longer one would hide the differences of the others.


def check_report(path: Any, found: pd.DataFrame, imputer: Any) -> None:
    """Write a page on `found`, which is what ``imputer.check(new)`` returned."""
    if not (isinstance(found, pd.DataFrame) and {"holds", "fitted_error"} <= set(found.columns)):
        raise InputError("found must be the table that imputer.check returns")
    units = {column.name: column.unit for column in imputer.schema_.modelled}
    found = found.assign(
        unit=[units.get(name, "") for name in found.index],
        checked=found["error"].notna() & found["fitted_error"].notna(),
    ).sort_values(["holds", "checked"], ascending=[True, False], kind="stable")

    rows = [
        {
            "column": visible(row.Index),
            "holds": ("yes" if row.holds else "no") if row.checked else "not checked",
            "error here": format_error(row.error, row.metric, row.unit),
            "error in the fit": format_error(row.fitted_error, row.metric, row.unit),
            "rough fix here": format_error(row.baseline_error, row.metric, row.unit),
            "hidden cells": f"{row.n_hidden:,}",
        }
        for row in found.itertuples()
    ]
    text = (
        "Some observed cells of the new rows were hidden, in the way that they lack their own, and "
        "the stored model filled them. The error is their root mean squared error in the column's "
        "units, or the share filled wrongly. The rough fix is the fitted median or mode. A column "
        "holds unless its error has risen by more than chance can explain."
    )
    figure = _draw_rises(found[found["checked"]]) if found["checked"].any() else None
    numbers = ("error here", "error in the fit", "rough fix here", "hidden cells")
    section = Section("Errors on the new rows", text, figure, rows, numbers)
    footer = f"{imputer.public_name}, seed {imputer.seed_}."
    write_page(path, "Check of a stored model", _verdict(found), [section], footer)


def _verdict(found: pd.DataFrame) -> list[str]:
    def named(rows: pd.DataFrame) -> str:
        more = f" and {len(rows) - _MOST_NAMED:,} more" if len(rows) > _MOST_NAMED else ""
        return ", ".join(map(visible, rows.index[:_MOST_NAMED])) + more

    checked, stale = count(int(found["checked"].sum()), "column"), found[~found["holds"]]
    if not found["checked"].any():
        return ["The model could not be checked, because too few cells could be hidden."]
    sentences = [f"The model holds in the {checked} that could be checked."]
    if len(stale):
        sentences = [
            f"The model no longer holds in {len(stale):,} of {checked}. Fit it on recent rows.",
            f"The error has risen for: {named(stale)}.",
        ]
    if not found["checked"].all():
        sentences.append(f"Not checked: {named(found[~found['checked']])}.")
    return sentences


def _draw_rises(found: pd.DataFrame) -> Figure:
    """A bar for each column's error as a multiple of the fit's, with the largest first."""
    rises = (found["error"] / found["fitted_error"]).fillna(1.0)  # Both errors may be 0.
    shown = found.assign(rise=rises).sort_values(["holds", "rise"], ascending=[True, False])
    shown = shown.head(MOST_ROWS)
    lengths, places = shown["rise"].clip(upper=_LONGEST_BAR), np.arange(len(shown))

    figure, (axis,) = canvas.new_figure(1.5 + 0.26 * len(shown))
    holding = axis.barh(places, lengths * shown["holds"], 0.6, color=BLUE)
    stale = axis.barh(places, lengths * ~shown["holds"], 0.6, color=ORANGE)
    fit = axis.axvline(1, color=GREY, linestyle=":")
    right = 1.02 * max(lengths.max(), 1.5)
    for place, row in enumerate(shown.itertuples()):
        pair = (format_error(one, row.metric, row.unit) for one in (row.error, row.fitted_error))
        axis.text(right, place, " {} against {}".format(*pair), va="center", fontsize=9)
    canvas.label_rows(axis, shown.index)
    cut = f" (cut off at {_LONGEST_BAR:g})" if (shown["rise"] > _LONGEST_BAR).any() else ""
    axis.set(xlim=(0, right), xlabel=f"error on the new rows, as a multiple of the fit's{cut}")
    canvas.legend(figure, [holding, stale, fit], ["holds", "no longer holds", "the fit's error"])
    return figure
