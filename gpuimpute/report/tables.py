"""Plots of a table: its gaps, its fills and its rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gpuimpute.backend import get_backend
from gpuimpute.errors import InputError
from gpuimpute.proximity.tools import proximity_map
from gpuimpute.report import canvas
from gpuimpute.report.canvas import AS_TYPED, BLUE, ORANGE
from gpuimpute.table import Column, Schema, Table, as_label_table, as_table, encode, infer_schema

MOST_ROWS = 30  # columns of the table that one plot lists
_MOST_PANELS = 12
_MOST_PATTERNS = 10
_MOST_LEVELS = 8
_STRIPES = 300
_BARS = 24
_MOST_WHOLE_VALUES = 100 * _BARS  # With more, one value more or less in a bar cannot be seen.


def plot_gaps(X: Any) -> Figure:
    """Show where the gaps of a table lie, and which columns are missing together.

    Of a wide table, the 30 columns with most gaps are shown.
    """
    table = as_table(X)
    counts = table.gap_counts()
    shown = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MOST_ROWS)]
    if not len(shown):
        return canvas.note("The table has no gaps.")
    gaps, n_rows = table.select(shown).gaps(), table.n_rows
    figure, (where, together) = canvas.new_figure(
        1.5 + 0.24 * len(shown), 1, 2, width_ratios=(2.3, 1)
    )

    starts = np.unique(np.linspace(0, n_rows, _STRIPES, endpoint=False).astype(np.int64))
    shares = np.add.reduceat(gaps, starts, dtype=np.int64).T / np.diff(starts, append=n_rows)
    # A stripe with one gap in a thousand rows must still be seen.
    shades = np.where(shares > 0, 0.2 + 0.8 * shares, 0)
    style: dict[str, Any] = {"cmap": "Blues", "vmin": 0, "vmax": 1, "aspect": "auto"}
    where.imshow(shades, extent=(0, n_rows, len(shown) - 0.5, -0.5), interpolation="none", **style)
    names = [
        f"{canvas.short(table.name_of(j))} ({canvas.percent(counts[j] / n_rows)})" for j in shown
    ]
    canvas.label_rows(where, names, most=48)
    where.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    where.xaxis.set_major_formatter("{x:,.0f}")
    where.set(xlabel="row", title=_of("Gaps by row", len(shown), int((counts > 0).sum())))

    codes, sizes = np.unique(gaps @ 2 ** np.arange(len(shown)), return_counts=True)
    common = np.argsort(-sizes, kind="stable")[:_MOST_PATTERNS]
    patterns = codes[common] >> np.arange(len(shown))[:, None] & 1
    together.imshow(patterns, interpolation="none", **style)
    together.set_xticks(range(len(common)), [f"{n:,}" for n in sizes[common]], rotation=90)
    together.vlines(np.arange(len(common)) + 0.5, -0.5, len(shown) - 0.5, color="white")
    together.set(yticks=[], xlabel="rows with the pattern", title="Top patterns")
    for axis in (where, together):
        axis.hlines(np.arange(len(shown)) + 0.5, *axis.get_xlim(), color="white")
        axis.set_ylim(len(shown) - 0.5, -0.5)
    return figure


def _of(title: str, n_shown: int, n_all: int) -> str:
    return title if n_shown == n_all else f"{title} ({n_shown} of {n_all:,} columns with gaps)"


def plot_distributions(X: Any, filled: Any, columns: Any = None) -> Figure:
    """Compare each column's observed values with those that were filled in.

    Parameters
    ----------
    X : the table with gaps.
    filled : the completed table, or the list from `multiple_impute`.
    columns : names or positions, optional
        By default, the 12 columns with most fills.
    """
    table = as_table(X)
    several = (
        isinstance(filled, list) and bool(filled) and len(getattr(filled[0], "shape", ())) == 2
    )
    completed = [as_table(each) for each in (filled if several else [filled])]
    positions = None if columns is None else table.locate(columns, "columns")
    return draw_distributions(table, completed, infer_schema(table), positions)


def draw_distributions(
    table: Table, completed: list[Table], schema: Schema, positions: list[int] | None = None
) -> Figure:
    for each in completed:
        if each.n_rows != table.n_rows:
            raise InputError(f"filled has {each.n_rows} rows, but X has {table.n_rows}")
    backend = get_backend("cpu")
    before = encode(table, schema, backend)
    gaps = np.isnan(before)
    after = [encode(each, schema, backend).T[gaps.T] for each in completed]
    fills = np.split(np.array(after), gaps.sum(axis=0).cumsum()[:-1], axis=1)
    fills = [own[~np.isnan(own)] for own in fills]
    chosen = [j for j in range(len(schema.modelled)) if len(fills[j])]
    if positions is None:
        shown = sorted(chosen, key=lambda j: -len(fills[j]))[:_MOST_PANELS]
    else:
        shown = chosen = [j for j in chosen if schema.modelled[j].position in positions]
    if not shown:
        return canvas.note("No gaps were filled.")

    n_across = min(len(shown), 3)
    n_down = -(-len(shown) // n_across)
    figure, axes = canvas.new_figure(0.6 + 2.1 * n_down, n_down, n_across)
    for axis, j in zip(axes, shown, strict=False):
        column, observed = schema.modelled[j], before[~gaps[:, j], j]
        (_draw_levels if column.levels else _draw_numbers)(axis, column, observed, fills[j])
        title = f"{canvas.short(column.name, 28)}\n{len(fills[j]) // len(completed):,} filled"
        axis.set_title(title, fontsize=10, **AS_TYPED)
        axis.tick_params(labelsize=9)
    for axis in axes[len(shown) :]:
        axis.remove()
    swatches = [Patch(color=BLUE, alpha=0.45), Patch(color=ORANGE)]
    title = _of("Observed and filled values", len(shown), len(chosen))
    canvas.legend(figure, swatches, ["observed", "filled"], title=title)
    return figure


def _draw_levels(axis: Axes, column: Column, observed: np.ndarray, fills: np.ndarray) -> None:
    n_levels = len(column.levels)
    shares = np.array(
        [np.bincount(v.astype(np.intp), minlength=n_levels) / len(v) for v in (observed, fills)]
    )
    names = list(column.levels)
    if n_levels > _MOST_LEVELS:
        top = np.sort(np.argsort(-shares.sum(axis=0), kind="stable")[: _MOST_LEVELS - 1])
        names = [*(names[code] for code in top), f"{n_levels - len(top):,} others"]
        shares = np.column_stack([shares[:, top], 1 - shares[:, top].sum(axis=1)])
    places = np.arange(len(names))
    axis.barh(places - 0.2, shares[0], 0.4, color=BLUE, alpha=0.45)
    axis.barh(places + 0.2, shares[1], 0.4, color=ORANGE)
    canvas.label_rows(axis, names, most=14)
    axis.xaxis.set_major_locator(MaxNLocator(3))
    axis.xaxis.set_major_formatter(PercentFormatter(1))


def _holds_whole_numbers(column: Column, observed: np.ndarray) -> bool:
    """Whether floats are whole numbers, as those of a pandas column of integers with gaps are."""
    if not column.maximum - column.minimum < _MOST_WHOLE_VALUES:
        return False
    values = observed.astype(np.float64) / column.factor + column.offset
    return bool((values == np.rint(values)).all())


def _draw_numbers(axis: Axes, column: Column, observed: np.ndarray, fills: np.ndarray) -> None:
    # The outer bars take in the far tails, which would squeeze all else into one bar.
    ends = np.array([np.quantile(values, [0.005, 0.995]) for values in (observed, fills)])
    low, high = ends.min(), ends.max()
    if column.kind != "datetime" and low < high:
        # Both sets weigh the same, however few the fills are.
        shares = np.linspace(0, 1, 101)
        sample = np.concatenate([np.quantile(values, shares) for values in (observed, fills)])
        first, third = np.quantile(sample, [0.1, 0.9])
        if first < third:  # a skewed column has a long tail within that range too
            low, high = max(low, 2 * first - third), min(high, 2 * third - first)
    is_whole = column.kind != "float" or _holds_whole_numbers(column, observed)
    if is_whole:
        # Bars of whole widths, or some would hold one more possible value than the others.
        step = column.factor * np.ceil(((high - low) / column.factor + 1) / _BARS)
        fraction = column.offset % 1  # The offset of floats may lie between two whole numbers.
        first = (np.floor(low / column.factor + fraction) - fraction - 0.5) * column.factor
        edges = first + step * np.arange((high - first) // step + 2)
    else:
        edges = np.linspace(low, high if high > low else low + 1, _BARS + 1)
    places = edges / column.factor + float(column.offset)
    if column.kind == "datetime":
        places = places / column.scale * column.own_units(1.0) / 86_400  # Matplotlib counts days
        locator = AutoDateLocator(minticks=2, maxticks=5, tz=column.zone)
        axis.xaxis.set_major_locator(locator)
        axis.xaxis.set_major_formatter(ConciseDateFormatter(locator, tz=column.zone))
    else:
        axis.xaxis.set_major_locator(MaxNLocator(4, integer=is_whole and not column.unit))
        if column.unit:
            places = places / column.scale * column.own_units(1.0)
            axis.set_xlabel("seconds")
    heights = [np.histogram(v.clip(low, high), edges)[0] / len(v) for v in (observed, fills)]
    axis.stairs(heights[0], places, fill=True, color=BLUE, alpha=0.45)
    axis.stairs(heights[1], places, color=ORANGE, linewidth=1.6)
    axis.yaxis.set_major_locator(MaxNLocator(3))
    axis.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def plot_proximity_map(X: Any, y: Any = None, **options: Any) -> Figure:
    """Draw `proximity_map(X, y, **options)`, coloured by `y`."""
    return draw_map(proximity_map(X, y, **options), y)


def draw_map(points: np.ndarray, y: Any) -> Figure:
    figure, (axis,) = canvas.new_figure(5.0)
    axis.set(xticks=[], yticks=[], title="Rows that the forest finds alike lie together")
    size = np.clip(12_000 / len(points), 1, 24)
    style: dict[str, Any] = {"s": size, "alpha": 0.7, "linewidths": 0, "rasterized": True}
    if y is None:
        axis.scatter(*points.T, color=BLUE, **style)
        return figure
    labels = as_label_table(y)
    schema = infer_schema(labels, label=0)
    if labels.n_rows != len(points) or not schema.modelled:
        raise InputError(f"y must hold a class or a number for each of the {len(points)} rows")
    column, codes = schema.columns[0], encode(labels, schema, get_backend("cpu"))[:, 0]
    order = np.argsort(np.nan_to_num(codes, nan=-2), kind="stable")  # rare classes on top
    codes, (across, up) = codes[order], points[order].T
    name = "" if labels.names is None or labels.names[0] is None else canvas.short(column.name)
    if not column.levels:
        numbers = codes / column.factor + float(column.offset)
        palette = colormaps["viridis"].with_extremes(bad=canvas.GREY)
        dots = axis.scatter(across, up, c=numbers, cmap=palette, plotnonfinite=True, **style)
        figure.colorbar(dots).set_label(name, **AS_TYPED)
        return figure
    colours = np.delete(colormaps["tab10"](range(10)), 7, axis=0)[: len(column.levels)]
    names = list(column.levels[: len(colours)])
    if (others := np.isnan(codes) | (codes >= len(colours))).any():
        codes = np.where(others, len(colours), codes)
        colours = np.vstack([colours, colormaps["tab10"](7)])
        names.append("other or missing" if len(column.levels) > len(names) else "missing")
    axis.scatter(across, up, c=colours[codes.astype(np.intp)], **style)
    swatches = [Patch(color=colour) for colour in colours]
    canvas.legend(figure, swatches, names, loc="outside right center", ncols=1)
    figure.legends[0].set_title(name)
    figure.legends[0].get_title().set(**AS_TYPED)
    return figure
