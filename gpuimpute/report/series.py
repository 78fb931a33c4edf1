"""A few series in time, with their fills marked."""

from __future__ import annotations

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpuimpute.inspection.sample import read_column
from gpuimpute.report import canvas
from gpuimpute.report.canvas import AS_TYPED, BLUE, ORANGE
from gpuimpute.rules.view import RuledTable
from gpuimpute.table import Schema, Table, align
from gpuimpute.table.keys import KeyColumns

_MOST_PANELS, _WINDOW = 6, 200


def draw_series(table: Table, completed: Table, schema: Schema, keys: KeyColumns) -> Figure:
    """For the numeric columns with most gaps, the stretches with fills beside most readings."""
    assert keys.time is not None
    places = align(table, schema)
    found, n_gaps = keys.read(table, places), table.gap_counts() - completed.gap_counts()
    assert found.times is not None
    order = np.lexsort((found.times, found.groups))
    order = order[found.placed[order]]
    starts = np.flatnonzero(np.diff(found.groups[order], prepend=0) != 0)
    series = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(order)))
    windows = np.flatnonzero((np.arange(len(order)) - starts[series]) % _WINDOW == 0)
    numeric = [places[c.position] for c in schema.modelled if c.kind in ("float", "integer")]
    columns = sorted((at for at in numeric if n_gaps[at]), key=lambda at: -n_gaps[at])[
        :_MOST_PANELS
    ]
    panels = []
    for at in columns if len(order) else ():
        before, after = (read_column(each, at).values[order] for each in (table, completed))
        is_fill = np.isnan(before) & ~np.isnan(after)
        n_fills, n_known = (
            np.add.reduceat(cells, windows, dtype=int) for cells in (is_fill, ~np.isnan(before))
        )
        for k in np.argsort(-np.minimum(n_fills, n_known / 2) - (n_fills > 0), kind="stable")[
            : _MOST_PANELS // len(columns)
        ]:
            part = slice(windows[k], windows[k + 1] if k + 1 < len(windows) else None)
            panels += [
                (at, order[part], before[part], np.where(is_fill, after, np.nan)[part])
            ] * bool(n_fills[k])
    if not panels:
        return canvas.note("No numbers were filled in rows that have a time.")
    figure, axes = canvas.new_figure(0.5 + 1.7 * len(panels), len(panels), 1)
    time, groups = (
        read_column(table, places[keys.time]),
        [read_column(table, places[g]) for g in keys.groups],
    )
    for axis, (at, rows, known, fills) in zip(axes, panels, strict=True):
        x = time.values[rows] if time.is_number or time.kind == "datetime" else np.arange(len(rows))
        readings = _broken_at_turns(x, known, _period(table, at))
        (line,) = axis.plot(*readings, ".-", color=BLUE, linewidth=1, markersize=3)
        (dots,) = axis.plot(x, fills, "o", color=ORANGE, markersize=3)
        whose = "".join(
            f", {canvas.short(g.name, 16)} {canvas.short(g.value(g.values[rows[0]]), 24)}"
            for g in groups
        )
        axis.set_title(canvas.short(table.name_of(at)) + whose, fontsize=10, loc="left", **AS_TYPED)
        axis.xaxis.set_major_locator(
            locator := AutoDateLocator()
            if time.kind == "datetime"
            else MaxNLocator(integer=time.is_whole)
        )
        if time.kind == "datetime":
            axis.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        axis.tick_params(labelsize=9)
    label = canvas.short(time.name)
    axes[-1].set_xlabel(
        label if time.is_number or time.kind == "datetime" else f"rows in the order of {label}",
        **AS_TYPED,
    )
    canvas.legend(figure, [line, dots], ["observed", "filled"])
    return figure


def _period(table: Table, position: int) -> float:
    """The `period` that a rule gives the column, or infinity."""
    rule = table.rules.get(position) if isinstance(table, RuledTable) else None
    return np.inf if rule is None or rule.period is None else rule.period


def _broken_at_turns(x: np.ndarray, y: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """Break a line where an angle passes north, so that it does not seem to sweep through south."""
    turns = np.flatnonzero(abs(np.diff(y)) > period / 2) + 1
    return np.insert(x, turns, x[turns]), np.insert(y, turns, np.nan)
