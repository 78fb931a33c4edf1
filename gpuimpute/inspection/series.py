"""Signs that rows belong together in time, or in groups."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from gpuimpute.inspection.finding import Finding
from gpuimpute.inspection.sample import SampledColumn, read_column
from gpuimpute.settings import mention
from gpuimpute.table import Table
from gpuimpute.table.base import LABELS

_TIME_WORDS = {"date", "time", "timestamp", "year", "yr", "wave", "visit", "week", "day", "period"}
_SEASONS = {"month", "quarter", "day", "week", "hour"}
_STRETCH, _MOST_COLUMNS, _FEWEST_CELLS = 5000, 50, 50
_CLEARLY = 0.5  # of the fill's error


def keys(columns: list[SampledColumn]) -> Iterator[Finding]:
    """A time, and the coarsest group within which it is nearly never repeated."""
    times = [
        c
        for c in columns
        if c.kind == "datetime" or (c.is_number and _TIME_WORDS.intersection(c.words[-1:]))
    ]
    times = [c for c in times if c.n_distinct > 2 and 10 * c.n_gaps < len(c.values)]
    groups = [
        c
        for c in columns
        if (c.kind in LABELS or c.is_whole) and 1 < c.n_distinct <= c.n_observed / 2
    ]
    groups = [c for c in groups if not _SEASONS.intersection(c.words)]
    groups = sorted(groups, key=lambda c: c.n_distinct)[:_MOST_COLUMNS]
    for time in sorted(times, key=lambda c: (c.kind != "datetime", -c.n_distinct))[:5]:
        steps = np.diff(time.values[~time.gaps])
        if time.n_distinct > 0.99 * time.n_observed and (
            time.kind == "datetime" or (steps > 0).mean() > 0.99
        ):
            yield Finding(
                time.name,
                "time",
                f"If it orders the rows, pass {mention('time', time.name)}.",
            )
            return
        for group in groups if time.n_distinct < 0.75 * time.n_observed else ():
            n_pairs = len(np.unique(np.nan_to_num(group.values + 1j * time.values)))
            by_chance = group.n_distinct * time.n_distinct > 20 * len(time.values)
            if group is not time and n_pairs > (0.999 if by_chance else 0.98) * len(time.values):
                options = f"{mention('group', group.name)} and {mention('time', time.name)}"
                yield Finding(
                    group.name,
                    "group",
                    f"Each of its values has one row for each {time.name!r}. Pass {options}.",
                )
                yield Finding(time.name, "time", f"It orders the rows within each {group.name!r}.")
                return


def better_from_neighbours(table: Table, errors: Mapping[int, float]) -> list[object]:
    """The columns for which a line between nearby rows clearly beats the fill's RMSE in `errors`.

    The line's ends are as far off as the known cells around the column's typical gap.
    """
    stretch, names = table.take(np.arange(min(table.n_rows, _STRETCH))), []
    for position in list(errors)[:_MOST_COLUMNS]:
        column = read_column(stretch, position)
        if not (column.is_number and column.n_gaps and column.n_observed > _FEWEST_CELLS):
            continue
        x, known = (
            column.values / np.abs(column.tally[0]).max(initial=1e-300),
            np.flatnonzero(~column.gaps),
        )
        runs, steps = np.diff(known, prepend=-1, append=len(x)) - 1, np.diff(x[known])
        reach = int(np.ceil((runs @ runs / runs.sum() + 1) / 2))
        misses = (
            x[reach:-reach] - (x[: -2 * reach] + x[2 * reach :]) / 2
            if 2 * reach < len(x)
            else x[:0]
        )
        misses = misses[~np.isnan(misses)]
        is_sorted = min((steps > 0).mean(), (steps < 0).mean()) < 0.02  # by this very column
        if len(misses) > _FEWEST_CELLS and not is_sorted:
            rmse = np.sqrt(np.mean(misses**2)) * np.abs(column.tally[0]).max()
            names += [column.name] * bool(rmse < _CLEARLY * errors[position])
    return names
