"""Signs that rows belong together in time, or in groups."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.inspection.finding import Finding, listed
from gpuimpute.inspection.sample import SampledColumn, read_column
from gpuimpute.settings import mention
from gpuimpute.table import Table
from gpuimpute.table.base import LABELS, NANOSECONDS
from gpuimpute.table.keys import Key, KeyColumns, index_levels, key_column
from gpuimpute.table.times import CLOCK, unit_in_name

_TIME_WORDS = {"date", "time", "timestamp", "year", "yr", "wave", "visit", "week", "day", "period"}
# The ways in which a time is split over columns. Each is used as far as the table has its parts.
_SPLITS = (
    ("date", "clock"),
    ("date", "hour", "minute", "second"),
    ("year", "month", "day", "clock"),
    ("year", "month", "day", "hour", "minute", "second"),
    ("year", "day", "hour", "minute", "second"),
    ("year", "quarter"),
    ("year", "week"),
)
_MOST_TIMES, _MOST_COLUMNS = 5, 50  # that are tried, which bounds the cost on a wide table
_STRETCH, _FEWEST_CELLS = 5000, 50  # The first rows are tried, and must have so many readings.
_CLEARLY = 0.5  # A line must have this share of the fill's error, or a warning would be noise.


class ProposedKeys(NamedTuple):
    """A time, with the names of its columns, and perhaps a group."""

    time: SampledColumn
    time_names: list[Any]
    group: SampledColumn | None = None

    def findings(self) -> list[Finding]:
        first, *others = self.time_names
        option = mention("time", self.time_names if others else first)
        subject = f"Together with {listed(others)}, it" if others else "It"
        if self.group is None:
            return [Finding(first, "time", f"{subject} may order the rows. If so, pass {option}.")]
        name, each = self.group.name, "time" if others else repr(first)
        advice = f"Pass {mention('group', name)} and {option}."
        return [
            Finding(name, "group", f"Each of its values has one row for each {each}. {advice}"),
            Finding(first, "time", f"{subject} orders the rows within each {name!r}."),
        ]


def propose_keys(sample: Table, columns: list[SampledColumn]) -> ProposedKeys | None:
    """Find a time, and if it repeats, the coarsest group within which it nearly never does."""
    keys: dict[SampledColumn, Key] = {column: column.position for column in columns}
    keys |= {read_column(key_column(sample, name), 0): name for name in index_levels(sample)}
    groups = sorted(filter(_may_be_group, keys), key=lambda c: c.n_distinct)[:_MOST_COLUMNS]
    candidates = [*_split_times(sample, keys), *_whole_times(list(keys))]
    for candidate in candidates:
        time, n_rows = candidate.time, sample.n_rows
        is_rising = np.mean(np.diff(time.values[~time.gaps]) > 0) > 0.99
        if time.n_distinct > 0.99 * time.n_observed and (time.kind == "datetime" or is_rising):
            return candidate
        for group in groups if time.n_distinct < 0.75 * time.n_observed else ():
            n_pairs = len(np.unique(np.nan_to_num(group.values + 1j * time.values)))
            # Where there are many possible pairs, most would differ by chance alone.
            least_share = 0.999 if group.n_distinct * time.n_distinct > 20 * n_rows else 0.98
            if group.name not in candidate.time_names and n_pairs > least_share * n_rows:
                return candidate._replace(group=group)
    return None


def _unit_of(column: SampledColumn) -> str | None:
    """The part of a time that a column would be."""
    if column.kind in ("datetime", "time"):
        return "date" if column.kind == "datetime" else "clock"
    if column.kind in LABELS and column.n_observed:
        examples = [str(column.value(value)) for value in column.tally[0][:3]]
        if all(CLOCK.fullmatch(text) for text in examples):
            return "clock"
    return unit_in_name(column.name)


def _may_be_group(column: SampledColumn) -> bool:
    is_discrete = column.kind in LABELS or column.is_whole
    is_part_of_time = _unit_of(column) not in (None, "year")
    return is_discrete and not is_part_of_time and 1 < column.n_distinct <= column.n_observed / 2


def _is_usable(time: SampledColumn) -> bool:
    return time.n_distinct > 2 and 10 * time.n_gaps < len(time.values)


def _whole_times(columns: list[SampledColumn]) -> list[ProposedKeys]:
    """The columns that may be a time by themselves. Dates come first, and then the finest."""
    named = (c for c in columns if c.is_number and _TIME_WORDS.intersection(c.words[-1:]))
    times = filter(_is_usable, [*(c for c in columns if c.kind == "datetime"), *named])
    ranked = sorted(times, key=lambda c: (c.kind != "datetime", -c.n_distinct))
    return [ProposedKeys(time, [time.name]) for time in ranked[:_MOST_TIMES]]


def _split_times(sample: Table, keys: Mapping[SampledColumn, Key]) -> Iterator[ProposedKeys]:
    """The finest time that is split over columns, unless one column has as much by itself."""
    by_unit = {_unit_of(column): column for column in reversed(list(keys))}
    finest_date = max((c.n_distinct for c in keys if c.kind == "datetime"), default=0)
    found = []
    for split in _SPLITS:
        n_parts = next((k for k, unit in enumerate(split) if unit not in by_unit), len(split))
        parts = [by_unit[unit] for unit in split[:n_parts]]
        if len(parts) < 2:
            continue
        try:
            cells = KeyColumns.of(sample, [], [keys[c] for c in parts], True).time_cells(sample)
        except InputError:  # The names misled: a column of hours worked is no hour of the day.
            continue
        days = np.where(cells.missing, np.nan, cells.values * (cells.tick / NANOSECONDS["D"]))
        time = SampledColumn(parts[0].name, parts[0].position, "datetime", days)
        if _is_usable(time) and time.n_distinct > finest_date:
            found.append(ProposedKeys(time, [part.name for part in parts]))
    yield from sorted(found, key=lambda one: (-one.time.n_distinct, len(one.time_names)))[:1]


def better_from_neighbours(table: Table, errors: Mapping[int, float]) -> list[object]:
    """The columns for which a line between nearby rows clearly beats the RMSE in `errors`."""
    stretch = table.take(np.arange(min(table.n_rows, _STRETCH)))
    columns = (read_column(stretch, position) for position in list(errors)[:_MOST_COLUMNS])
    return [c.name for c in columns if _error_of_line(c) < _CLEARLY * errors[c.position]]


def _error_of_line(column: SampledColumn) -> float:
    """The RMSE of a line whose ends are as far off as those of the column's typical gap.

    It is infinite where it says nothing about time, as in a column that the rows are sorted by.
    """
    if not (column.is_number and column.n_gaps and column.n_observed > _FEWEST_CELLS):
        return np.inf
    scale = np.abs(column.tally[0]).max(initial=1e-300)
    values, known = column.values / scale, np.flatnonzero(~column.gaps)
    steps = np.diff(values[known])
    is_sorted = min((steps > 0).mean(), (steps < 0).mean()) < 0.02
    runs = np.diff(known, prepend=-1, append=len(values)) - 1
    typical_run = runs @ runs / runs.sum()  # that of a random gap
    distance = int(np.ceil((typical_run + 1) / 2))
    if is_sorted or 2 * distance >= len(values):
        return np.inf
    misses = values[distance:-distance] - (values[: -2 * distance] + values[2 * distance :]) / 2
    misses = misses[~np.isnan(misses)]
    return float(np.sqrt(np.mean(misses**2)) * scale) if len(misses) > _FEWEST_CELLS else np.inf
