"""Find the columns that need a kind: angles, one-hot sets, running totals, and their like."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import pandas as pd

from gpuimpute.inspection.finding import Finding
from gpuimpute.inspection.sample import SampledColumn
from gpuimpute.inspection.series import ProposedKeys
from gpuimpute.settings import mention
from gpuimpute.table.keys import RowKeys

_ANGLE_WORDS = {"dir", "direction", "wd", "wdir", "winddir", "bearing", "heading", "azimuth"}
_TOTAL_WORDS = {"cum", "cumul", "cumulative", "total", "odometer", "meter", "counter"}
_FEWEST_ROWS = 30  # In fewer rows, chance alone too often shows a pattern.
_FEWEST_CROSSINGS = 5  # of north, to tell an angle by its values alone
# Something that merely grows, such as a price index, seldom goes this many steps without a fall.
_SURE_STEPS = 200
_LONG_OUTAGE, _SHORT_OUTAGE = 30, 6  # In rows: what is reported, and the limit that is offered.


def angles(columns: list[SampledColumn]) -> Iterator[Finding]:
    """Numbers that span a turn, and that are named as directions or jump from end to end."""
    for column in columns:
        if not column.is_number or column.n_distinct < 8 or not (period := _turn_of(column)):
            continue
        steps = np.abs(np.diff(column.values[~column.gaps])) / period
        n_crossings, n_reversals = (steps > 5 / 6).sum(), (abs(steps - 0.5) < 1 / 6).sum()
        if _ANGLE_WORDS.intersection(column.words):
            evidence = "It is named as a direction"
        elif period == 360 and n_crossings >= max(_FEWEST_CROSSINGS, 3 * n_reversals):
            evidence = f"It jumps from end to end {n_crossings:,} times, but seldom half-way"
        else:
            continue
        message = f"{evidence}, and spans a turn. As a plain number, north would average to south."
        yield Finding(column.name, "angle", message, {"period": period})


def _turn_of(column: SampledColumn) -> float | None:
    """A whole turn in degrees or in radians, if the column's values reach around most of one."""
    least, greatest = column.tally[0][[0, -1]]
    for period in (360, 2 * math.pi):
        slack = period / 1000  # for the rounding of pi
        counts_from_zero = least >= 0 and greatest <= period + slack
        is_centred = max(-least, greatest) <= period / 2 + slack
        if (counts_from_zero or is_centred) and greatest - least >= 0.85 * period:
            return period
    return None


def one_hot_sets(columns: list[SampledColumn]) -> Iterator[Finding]:
    """Neighbouring 0/1 columns of which every complete row has exactly one 1."""
    flags = [c for c in columns if c.n_distinct == 2 and {*map(c.value, c.tally[0])} == {0, 1}]
    start, names = 0, set()
    while start < len(flags) - 1:
        members, n_rows = _set_at_start(flags[start:])
        start += max(len(members), 1)
        if members:
            name = _common_start([str(column.name) for column in members]).strip(" _.-=:")
            name = name if len(name) > 1 and name not in names else f"set of {members[0].name}"
            names.add(name)
            message = (
                f"It is one of {len(members)} columns of which all {n_rows:,} complete rows have "
                "exactly one 1. Filled apart, a row may get none, or several."
            )
            for column in members:
                yield Finding(column.name, "one-hot set", message, {"one_of": name})


def _common_start(names: list[str]) -> str:
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in shared)


def _set_at_start(flags: list[SampledColumn]) -> tuple[list[SampledColumn], int]:
    """Return the set that the first of `flags` begins, if any, and its number of complete rows."""
    n_ones, is_complete = np.zeros(len(flags[0].values), int), np.ones(len(flags[0].values), bool)
    for size, column in enumerate(flags, 1):
        code_of_one = next(code for code in column.tally[0] if column.value(code) == 1)
        n_ones += column.values == code_of_one
        is_complete &= ~column.gaps
        if n_ones.max() > 1 or is_complete.sum() < _FEWEST_ROWS:
            break
        if size > 1 and n_ones[is_complete].all():
            return flags[:size], int(is_complete.sum())
    return [], 0


def mostly_zero(columns: list[SampledColumn]) -> Iterator[Finding]:
    """Amounts such as rainfall, whose mean is nearly never 0 although most values are."""
    for column in columns:
        if column.is_number and column.n_gaps and column.n_distinct > 8:
            (least, *_), counts = column.tally
            if least == 0 and (share := counts[0] / column.n_observed) > 0.5:
                message = (
                    f"It is 0 in {share:.0%} of the rows. A mean would turn those into small "
                    "amounts, and a median keeps them, though it makes totals too low."
                )
                yield Finding(column.name, "mostly zero", message, {"estimate": "median"})


class SortedRows:
    """The sampled rows that have a group and a time, in that order."""

    def __init__(self, keys: RowKeys) -> None:
        assert keys.times is not None
        rows = np.flatnonzero(keys.placed)
        self.rows = rows[np.lexsort((keys.times[rows], keys.groups[rows]))]
        self.groups, self.times = keys.groups[self.rows], keys.times[self.rows]

    def steps(self, column: SampledColumn) -> tuple[np.ndarray, np.ndarray]:
        """The change in value, and in time, from each reading to its group's next."""
        places = np.flatnonzero(~column.gaps[self.rows])
        is_step = np.diff(self.groups[places]) == 0
        changes, durations = np.diff(column.values[self.rows[places]]), np.diff(self.times[places])
        return changes[is_step], durations[is_step]


def series_kinds(columns: list[SampledColumn], proposed: ProposedKeys) -> Iterator[Finding]:
    """The findings that need an order of rows, in the one that the `proposed` keys give."""
    time, key_names = proposed.time, list(proposed.time_names)
    groups = np.ones(len(time.values), np.int64)
    if proposed.group is not None:
        groups += np.unique(np.nan_to_num(proposed.group.values), return_inverse=True)[1]
        key_names.append(proposed.group.name)
    rows = SortedRows(RowKeys(groups, time.values))
    others = [column for column in columns if column.name not in key_names]
    yield from running_totals(others, rows)
    yield from _long_outages(others, rows, dated=time.kind == "datetime")


def running_totals(columns: list[SampledColumn], rows: SortedRows) -> Iterator[Finding]:
    """Numbers with gaps that move one way only, by uneven steps. An age or a date moves evenly."""
    for column in (c for c in columns if c.is_number and c.n_gaps):
        changes, durations = rows.steps(column)
        rates = changes[durations > 0] / durations[durations > 0]
        n_rises, n_falls = int((rates > 0).sum()), int((rates < 0).sum())
        if min(n_rises, n_falls) or n_rises + n_falls < _FEWEST_ROWS:
            continue
        if rates.std() < 0.3 * abs(rates.mean()):
            continue
        never, direction = ("falls", "increasing") if n_rises else ("rises", "decreasing")
        is_sure = n_rises + n_falls >= _SURE_STEPS or _TOTAL_WORDS.intersection(column.words)
        message = (
            f"It never {never} in {len(rates):,} steps of time, but a fill could. "
            f"The rule needs {mention('time')}."
        )
        kind = "running total" if is_sure else "possible running total"
        yield Finding(column.name, kind, message, {"monotone": direction})


def _long_outages(columns: list[SampledColumn], rows: SortedRows, dated: bool) -> Iterator[Finding]:
    """Long runs of gaps. `dated` says that the times are days, and not plain numbers."""
    steps = np.diff(rows.times)[np.diff(rows.groups) == 0]
    if not (steps > 0).any():
        return
    limit = _SHORT_OUTAGE * float(np.median(steps[steps > 0]))
    offered = _duration(limit) if dated else float(f"{limit:.6g}")
    first_rows = np.flatnonzero(np.diff(rows.groups, prepend=0))
    for column in (c for c in columns if c.n_gaps >= _LONG_OUTAGE):
        gaps = column.gaps[rows.rows]
        # A run ends at a reading, or where a new group starts.
        breaks = np.union1d(np.flatnonzero(~gaps), first_rows)
        if (longest := int(np.add.reduceat(gaps, breaks, dtype=int).max())) >= _LONG_OUTAGE:
            message = f"It lacks {longest:,} rows in a row, and its own readings say little there."
            yield Finding(column.name, "long outage", message, {"max_gap": offered})


def _duration(days: float) -> str:
    """A length of time in the largest unit that divides it, such as "6h"."""
    seconds = round(pd.Timedelta(days, "D").total_seconds()) or 1
    units = {"D": 86_400, "h": 3600, "min": 60, "s": 1}
    return next(f"{seconds // size}{unit}" for unit, size in units.items() if seconds % size == 0)
