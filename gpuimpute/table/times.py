"""Read the time of each row from one column, or from several that each hold a part of it.

A time is dates or plain numbers. Its parts are a date and a clock time, or numbers such as the
year, month, day and hour. A part's *unit* is told from its type or its name.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError
from gpuimpute.settings import mention
from gpuimpute.table.base import LABELS, NANOSECONDS, NUMBERS, TIMES, Cells, Table
from gpuimpute.table.inference import refuse_infinity
from gpuimpute.table.parsing import ISO_8601, as_number, parse_times

MICROSECOND = NANOSECONDS["us"]
MICROSECONDS = {
    "week": 7 * 86_400 * 10**6,
    "day": 86_400 * 10**6,
    "hour": 3600 * 10**6,
    "minute": 60 * 10**6,
    "second": 10**6,
}
# The words of a name that tell a number's unit, from the largest unit to the smallest.
_WORDS = {
    "year": {"year", "yr", "yy", "yyyy"},
    "quarter": {"quarter", "qtr"},
    "month": {"month", "mon", "mo", "mth"},
    "week": {"week", "wk"},
    "day": {"day", "dd", "dy", "doy"},
    "hour": {"hour", "hr", "hh"},
    "minute": {"minute", "min", "mi"},
    "second": {"second", "sec", "ss"},
}
UNITS = ("date", *_WORDS, "clock")
# A column whose name tells nothing has the unit that usually follows the one before it.
_NEXT_UNIT = {"": "year", "year": "month", "month": "day", "day": "hour", "date": "hour"}
_NEXT_UNIT |= {"hour": "minute", "minute": "second"}
# An hour may be 24, for the end of a day, and a second 60, for a leap second.
_RANGES = {"year": (1, 9999), "quarter": (1, 4), "month": (1, 12), "week": (0, 53)}
_RANGES |= {"day": (1, 366), "hour": (0, 24), "minute": (0, 59), "second": (0, 60)}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK = re.compile(r"\s*(\d{1,2})[:.](\d\d)(?:[:.](\d\d(?:\.\d+)?))?\s*([ap]m)?\s*", re.I)


def cells_on_host(column: Table, parameter: str) -> Cells:
    """The cells of a table of one column, with 0 in the gaps. `parameter` is for messages."""
    cells = column.read(0)
    if cells.kind == "unsupported":
        raise InputError(f"{parameter}: the type of column {column.name_of(0)!r} is not supported")
    if cells.kind == "float":
        refuse_infinity(column, 0, cells)
    missing = column.to_host(cells.missing)
    values = np.where(missing, 0, column.to_host(cells.values))
    return Cells(cells.kind, values, missing, cells.labels, cells.tick, cells.zone)


def read_time(columns: Sequence[Table], units: Sequence[str]) -> Cells:
    """Return numbers or ticks, on the host. A time in one column has no `units`."""
    return _from_parts(dict(zip(units, columns, strict=True))) if units else _whole(columns[0])


def unit_in_name(name: Any) -> str | None:
    """The unit that a name such as ``obs_year`` or ``MO`` tells, if any."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))}
    return next((unit for unit, known in _WORDS.items() if known & words), None)


def find_units(columns: Sequence[Table]) -> tuple[str, ...]:
    """Return the unit of each of several columns that hold the parts of a time."""
    units: list[str] = []
    for column in columns:
        unit = _unit_in_type(column) or unit_in_name(column.name_of(0))
        units.append(unit or _NEXT_UNIT.get(units[-1] if units else "", "unknown"))
    if not are_parts_of_a_time(units):
        names = (column.name_of(0) for column in columns)
        taken = ", ".join(f"{name!r} ({unit})" for name, unit in zip(names, units, strict=True))
        raise InputError(
            f"{mention('time')}: the columns {taken} do not make one time. Name a date and a clock "
            "time, or numbers from the year down, such as the year, month, day and hour"
        )
    return tuple(units)


def are_parts_of_a_time(units: Sequence[str]) -> bool:
    found = set(units)
    clashes = (
        len(found) < len(units) or not found <= set(UNITS),
        "date" in found and found & {"year", "quarter", "month", "week", "day"},
        "clock" in found and "hour" in found,
        len(found & {"quarter", "month", "week"}) > 1,
        found & {"quarter", "month"} and "year" not in found,
        "year" in found and found & {"hour", "clock"} and "day" not in found,
    )
    return not any(clashes)


def _unit_in_type(column: Table) -> str | None:
    cells = cells_on_host(column, "time")
    if cells.kind in TIMES:
        return "date" if cells.kind == "datetime" else "clock"
    if cells.kind in NUMBERS or cells.missing.all():
        return None
    example = str(cells.label_list()[cells.values[cells.missing.argmin()]])
    if example[:3].lower() in _MONTHS and example.isalpha():
        return "month"
    if np.isfinite(as_number(example)):
        return None
    return "clock" if CLOCK.fullmatch(example) else "date"


def _refuse(column: Table, cells: Cells, is_bad: np.ndarray, why: str) -> None:
    if (is_bad := is_bad & ~cells.missing).any():
        row = int(is_bad.argmax())
        value = cells.values[row].item()
        shown = cells.label_list()[value] if cells.kind in LABELS else value
        raise InputError(
            f"time: column {column.name_of(0)!r} holds {shown!r} in row {row} (counting from 0), "
            f"which is {why}; convert the column, or give its format in the rules"
        )


def _whole(column: Table) -> Cells:
    """A time in one column. Labels may be numbers, periods or ISO 8601 text."""
    cells = cells_on_host(column, "time")
    if cells.kind in NUMBERS + TIMES:
        return cells
    labels = [getattr(label, "start_time", label) for label in cells.label_list()] or [0]
    numbers = pd.to_numeric(pd.Series(list(map(str, labels))), errors="coerce").to_numpy(float)
    if np.isfinite(numbers[cells.values[~cells.missing]]).all():
        return Cells("float", numbers[cells.values], cells.missing)
    times = parse_times(labels, ISO_8601)
    is_bad = np.asarray(times.isna())[cells.values]
    _refuse(column, cells, is_bad, "neither a number nor an ISO 8601 date")
    ticks = np.where(cells.missing, 0, times.as_unit("us").asi8[cells.values])
    return Cells("datetime", ticks, cells.missing, tick=MICROSECOND)


def in_microseconds(cells: Cells) -> np.ndarray:
    if cells.tick < MICROSECOND:
        return cells.values.astype(np.int64) // (MICROSECOND // cells.tick)
    return cells.values.astype(np.int64) * (cells.tick // MICROSECOND)


def _clock_seconds(text: Any) -> float:
    """The seconds since midnight of text such as 18:00, 18.00.00 or 6:00 PM, or NaN."""
    if not (found := CLOCK.fullmatch(str(text))):
        return np.nan
    hours, minutes, seconds = (float(part or 0) for part in found.groups()[:3])
    if hours > 24 or minutes > 59 or seconds > 60:
        return np.nan
    if found[4]:
        hours = hours % 12 + 12 * (found[4].lower() == "pm")
    return 3600 * hours + 60 * minutes + seconds


def _label_number(label: Any) -> float:
    start = str(label)[:3].lower()
    return _MONTHS.index(start) + 1.0 if start in _MONTHS else as_number(label)


def _part(column: Table, unit: str, has_calendar: bool) -> np.ndarray:
    """Return a date or a clock time in microseconds, and any other part as its number."""
    cells = _whole(column) if unit == "date" else cells_on_host(column, "time")
    if unit in ("date", "clock") and cells.kind in TIMES:
        return in_microseconds(cells)
    if unit == "date" or cells.kind in TIMES or (unit == "clock" and cells.kind in NUMBERS):
        _refuse(column, cells, ~cells.missing, f"no {unit}")
        return np.zeros(len(cells.values), np.int64)
    numbers = cells.values.astype(np.float64)
    if cells.kind in LABELS:
        read = _clock_seconds if unit == "clock" else _label_number
        numbers = np.array([*map(read, cells.label_list()), 0.0])[cells.values]
    if unit == "clock":
        _refuse(column, cells, np.isnan(numbers), "no clock time")
        return np.rint(np.nan_to_num(numbers) * 1e6).astype(np.int64)
    low, high = _RANGES[unit] if has_calendar else (-(10**6), 10**6)
    is_valid = (low <= numbers) & (numbers <= high)
    if unit != "second":
        is_valid &= numbers == np.rint(numbers)
    _refuse(column, cells, ~is_valid, f"no {unit}")
    return np.where(cells.missing, 1.0, numbers)


def _from_parts(columns: dict[str, Table]) -> Cells:
    """Without a year or a date, the parts add up to a time since some start, as in a study."""
    has_calendar = "year" in columns or "date" in columns
    parts = {unit: _part(column, unit, has_calendar) for unit, column in columns.items()}
    missing = np.any([cells_on_host(one, "time").missing for one in columns.values()], axis=0)
    total = parts.pop("date", 0) + parts.pop("clock", 0) + np.zeros(len(missing), np.int64)
    if "year" in parts:
        days, exists = _calendar_days(parts)
        if "day" in columns:
            cells = cells_on_host(columns["day"], "time")
            _refuse(columns["day"], cells, ~exists & ~missing, "no day of that month or year")
        total += days * MICROSECONDS["day"]
    for unit in set(parts) & set(MICROSECONDS) - ({"week", "day"} if has_calendar else set()):
        total += np.rint(parts[unit] * MICROSECONDS[unit]).astype(np.int64)
    kind = "datetime" if has_calendar else "duration"
    zone = columns["date"].read(0).zone if "date" in columns else None
    return Cells(kind, np.where(missing, 0, total), missing, tick=MICROSECOND, zone=zone)


def _calendar_days(parts: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return days since 1970, and whether each exists. Weeks are those of ISO 8601."""
    whole = {unit: part.astype(np.int64) for unit, part in parts.items()}
    month = whole.get("month", 3 * whole.get("quarter", 1) - 2)
    months = (whole["year"] - 1970) * 12 + month - 1
    length = 1 if "month" in parts else 3 if "quarter" in parts else 12
    first, stop = (
        m.astype("M8[M]").astype("M8[D]").astype(np.int64) for m in (months, months + length)
    )
    if "week" in parts:
        # Week 1 holds the 4th of January, and day 0 was a Thursday.
        first = first + 3 - (first + 6) % 7 + 7 * (whole["week"] - 1)
        stop = first + 7
    days = first + whole.get("day", 1) - 1
    return days, days < stop


def split_time(microseconds: np.ndarray, units: Sequence[str]) -> dict[str, np.ndarray]:
    """The inverse of reading parts: return each unit's part of these local times."""
    parts, rest = {}, microseconds
    if "year" in units or "date" in units:
        rest = microseconds % MICROSECONDS["day"]
        dates = pd.DatetimeIndex((microseconds - rest).astype("M8[us]"))
        parts = {"date": microseconds - rest, "year": dates.year, "day": dates.day_of_year}
        if "month" in units:
            parts |= {"month": dates.month, "day": dates.day}
        elif "quarter" in units:
            days = (dates - dates.to_period("Q").start_time).days + 1
            parts |= {"quarter": dates.quarter, "day": days}
        elif "week" in units:
            parts |= dict(dates.isocalendar().items())
    for unit, length in MICROSECONDS.items():
        if unit in units and unit not in parts:
            parts[unit], rest = np.divmod(rest, length)
    return {unit: np.asarray((parts | {"clock": rest})[unit], np.int64) for unit in units}
