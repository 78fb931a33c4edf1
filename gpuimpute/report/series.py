"""A few series in time, with their fills marked."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpuimpute.inspection.sample import read_column
from gpuimpute.report import canvas
from gpuimpute.report.canvas import AS_TYPED, BLUE, ORANGE
from gpuimpute.rules.view import RuledTable
from gpuimpute.table import Schema, Table, align
from gpuimpute.table.base import NANOSECONDS, NUMBERS, TIMES
from gpuimpute.table.keys import KeyColumns, RowKeys, key_column

_MOST_PANELS = 6
_WINDOW = 200  # rows of a panel; with more, single fills could not be told apart


class _Panel(NamedTuple):
    """One column, in a stretch of one series."""

    position: int
    rows: np.ndarray
    readings: np.ndarray  # NaN in the gaps
    fills: np.ndarray  # NaN elsewhere


def draw_series(table: Table, completed: Table, schema: Schema, keys: KeyColumns) -> Figure:
    """For the numeric columns with most gaps, the stretches with fills beside most readings."""
    places = align(table, schema)
    n_filled = table.gap_counts() - completed.gap_counts()
    numeric = [places[c.position] for c in schema.modelled if c.kind in NUMBERS]
    positions = sorted((at for at in numeric if n_filled[at]), key=lambda at: -n_filled[at])
    panels = _choose_panels(table, completed, keys.read(table, places), positions[:_MOST_PANELS])
    if not panels:
        return canvas.note("No numbers were filled in rows that have a time.")

    cells = keys.time_cells(table, places)
    times = cells.values * (cells.tick / NANOSECONDS["D"] if cells.kind in TIMES else 1.0)
    groups = [read_column(key_column(table, key, places), 0) for key in keys.groups]
    figure, axes = canvas.new_figure(0.5 + 1.7 * len(panels), len(panels), 1)
    for axis, panel in zip(axes, panels, strict=True):
        x = times[panel.rows]
        readings = _broken_at_turns(x, panel.readings, _period(table, panel.position))
        (line,) = axis.plot(*readings, ".-", color=BLUE, linewidth=1, markersize=3)
        (dots,) = axis.plot(x, panel.fills, "o", color=ORANGE, markersize=3)
        title = [canvas.short(table.name_of(panel.position))]
        for group in groups:
            value = group.value(group.values[panel.rows[0]])
            title.append(f"{canvas.short(group.name, 16)} {canvas.short(value, 24)}")
        axis.set_title(", ".join(title), fontsize=10, loc="left", **AS_TYPED)
        if cells.kind == "datetime":
            axis.xaxis.set_major_locator(locator := AutoDateLocator(tz=cells.zone))
            axis.xaxis.set_major_formatter(ConciseDateFormatter(locator, tz=cells.zone))
        else:
            axis.xaxis.set_major_locator(MaxNLocator(integer=bool((x == np.rint(x)).all())))
        axis.tick_params(labelsize=9)
    names = [canvas.short(key_column(table, key, places).name_of(0)) for key in keys.times]
    unit = " (days)" if cells.kind in ("duration", "time") else ""
    axes[-1].set_xlabel(", ".join(names) + unit, **AS_TYPED)
    canvas.legend(figure, [line, dots], ["observed", "filled"])
    return figure


def _choose_panels(
    table: Table, completed: Table, keys: RowKeys, positions: list[int]
) -> list[_Panel]:
    """Cut each series into windows, and take for each column those with fills and readings."""
    assert keys.times is not None
    rows = np.lexsort((keys.times, keys.groups))
    rows = rows[keys.placed[rows]]
    if not len(rows):
        return []
    starts_series = np.diff(keys.groups[rows], prepend=0) != 0
    places = np.arange(len(rows))
    ages = places - np.maximum.accumulate(np.where(starts_series, places, 0))
    firsts = np.flatnonzero(ages % _WINDOW == 0)
    stops, panels = [*firsts[1:], len(rows)], []
    for position in positions:
        readings, after = (read_column(each, position).values[rows] for each in (table, completed))
        fills = np.where(np.isnan(readings), after, np.nan)
        n_fills, n_readings = (
            np.add.reduceat(~np.isnan(cells), firsts, dtype=int) for cells in (fills, readings)
        )
        interest = np.minimum(n_fills, n_readings / 2) + (n_fills > 0)
        for window in np.argsort(-interest, kind="stable")[: _MOST_PANELS // len(positions)]:
            if n_fills[window]:
                part = slice(firsts[window], stops[window])
                panels.append(_Panel(position, rows[part], readings[part], fills[part]))
    return panels


def _period(table: Table, position: int) -> float:
    """The `period` that a rule gives the column, or infinity."""
    rule = table.rules.get(position) if isinstance(table, RuledTable) else None
    return np.inf if rule is None or rule.period is None else rule.period


def _broken_at_turns(x: np.ndarray, y: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """Break a line where an angle passes north, so that it does not seem to sweep through south."""
    turns = np.flatnonzero(abs(np.diff(y)) > period / 2) + 1
    return np.insert(x, turns, x[turns]), np.insert(y, turns, np.nan)
