"""The page and the plot that show whether the draws of `multiple_impute` have settled."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpuimpute.errors import InputError
from gpuimpute.report import canvas, tables
from gpuimpute.report.canvas import AS_TYPED, BLUE, ORANGE
from gpuimpute.report.page import Section, count, findings_section, write_page
from gpuimpute.table import as_table
from gpuimpute.uncertainty.draws import Draws

_MOST_COLUMNS = 8


def plot_traces(draws: Draws) -> Figure:
    """Show the mean and the spread of each table's drawn values, pass by pass.

    Settled lines cross each other and do not drift. The 8 columns with the highest R-hat are shown.
    """
    if not isinstance(draws, Draws):
        raise InputError(f"draws is a {type(draws).__name__}; pass what multiple_impute returns")
    found, traces = draws.convergence, draws.traces
    if found.empty or found["n_passes"].max() < 2:
        return canvas.note("No draw rests on another, so one pass was exact.")
    shown = np.argsort(-found["rhat"].to_numpy(), kind="stable")[:_MOST_COLUMNS]
    figure, axes = canvas.new_figure(0.6 + 1.35 * len(shown), len(shown), 2, sharex=True)
    lines = traces[["mean", "spread"]].to_numpy().reshape(len(found), len(draws), -1, 2)
    levels = {c.name: c.levels for c in draws.description.schema.modelled}
    for axis, (k, side) in zip(axes, ((k, side) for k in shown for side in (0, 1)), strict=True):
        name, row = found.index[k], found.iloc[k]
        colour = ORANGE if row["rhat"] > row["limit"] else BLUE
        axis.plot(
            np.arange(lines.shape[2]) + 1,
            lines[k, :, :, side].T,
            color=colour,
            alpha=0.5,
            linewidth=1,
        )
        words = (
            (f"share {canvas.short(levels[name][0], 14)}", "variety")
            if levels[name]
            else ("mean", "spread")
        )
        rhat = f", R-hat {row['rhat']:.2f}" * (side == 0)
        axis.set_title(f"{canvas.short(name, 24)}: {words[side]}{rhat}", fontsize=10, **AS_TYPED)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        axis.tick_params(labelsize=9)
    for axis in axes[-2:]:
        axis.set_xlabel("pass")
    return figure


def draws_report(path: Any, draws: Draws, sampled_from: int | None = None) -> None:
    """Write a page on what `multiple_impute` returned.

    `sampled_from` is the number of rows in the whole input, if `draws` holds only a sample of them.
    """
    traces, found, description = plot_traces(draws), draws.convergence, draws.description
    given = as_table(draws.original)
    table, *completed = (
        description.rules.view(as_table(one), description.schema) for one in (given, *draws)
    )
    unsettled = [canvas.visible(name) for name in found.index[found["rhat"] > found["limit"]]]
    if found.empty:
        lead = "There were no gaps to draw."
    elif unsettled:
        lead = f"The draws of {', '.join(unsettled)} have not settled, so pooling may be biased."
    else:
        lead = (
            "The draws have settled."
            if found["settled"].all()
            else "There were too few passes to tell whether the draws have settled."
        )
    verdict = [
        lead,
        f"Drew {count(len(draws), 'table')} of {count(sampled_from or table.n_rows, 'row')}.",
        "The draws assume that whether a cell is missing depends only on what was observed.",
    ]
    is_sample = table.n_rows < (sampled_from or 0)
    if is_sample:
        verdict.append(f"This page shows the {count(table.n_rows, 'row')} that were fitted.")
    rows = [
        {
            "column": canvas.visible(name),
            "R-hat": f"{row.rhat:.2f}",
            "limit": f"{row.limit:.2f}",
            "passes": str(row.n_passes),
        }
        for name, row in found.iterrows()
    ]
    sections = [
        *findings_section(description.findings(given), verdict),
        Section(
            "Have the draws settled?",
            "Each line is one table. Settled lines cross and do not drift. R-hat compares the "
            "differences between them with those within them, and should stay under its limit.",
            traces,
            rows,
            ("R-hat", "limit", "passes"),
        ),
        Section(
            "Observed and drawn values",
            "Drawn values should vary about as much as observed ones. A shift is expected when the "
            "rows with gaps differ from the others; ask whether it is plausible.",
            tables.draw_distributions(table, completed, description.schema),
        ),
    ]
    write_page(path, "Multiple imputation report", verdict, sections, f"Seed {draws.seed}.")
