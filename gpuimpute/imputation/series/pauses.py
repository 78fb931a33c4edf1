"""Find the moments at which a regular series has no row.

Each time is first turned into a position on a *scale*, along which the series' steps are equal.
Monthly readings are counted in months. Daily ones are counted in days of the local calendar, or in
working days if none falls on a weekend. Shorter steps are counted in elapsed time, so that a change
of the clocks neither adds an hour nor loses one.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError
from gpuimpute.table.base import TIMES, Cells
from gpuimpute.table.keys import NO_GROUP
from gpuimpute.table.times import MICROSECONDS, in_microseconds

_DAY = MICROSECONDS["day"]
_TOLERANCE = 0.25  # of a step. A logger's clock may be this far off without a row being absent.
_REGULAR_SHARE = 0.9  # of the steps, which must be whole multiples of the usual one
_USUAL_SHARE = 0.5  # of the steps, which must be the usual one
_FEWEST_WORKING_DAYS = 10  # Fewer days might avoid the weekends by chance.
_MONTHS_IN = {"M": 1, "Q": 3, "Y": 12}


def local_times(times: np.ndarray, zone: str | None) -> np.ndarray:
    """Return microseconds in UTC as the clocks of a time zone show them."""
    if zone is None:
        return times
    utc = pd.DatetimeIndex(times.astype("M8[us]"), tz="UTC")
    return utc.tz_convert(zone).tz_localize(None).asi8  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Scale:
    unit: str  # "number", "elapsed", "day", "working day" or "month"
    zone: str | None = None

    def positions(self, times: np.ndarray) -> np.ndarray:
        if self.unit in ("number", "elapsed"):
            return times
        days = local_times(times, self.zone) // _DAY
        if self.unit == "month":
            return _months(days)
        if self.unit == "working day":
            return np.busday_count("1970-01-01", days.astype("M8[D]"))
        return days

    def moved(self, times: np.ndarray, distances: np.ndarray, to_month_end: bool) -> np.ndarray:
        """Return `times` moved along the scale. A calendar's step keeps the time of day."""
        if self.unit in ("number", "elapsed"):
            return times + (
                distances if times.dtype.kind == "f" else np.rint(distances).astype(int)
            )
        days, clock = np.divmod(local_times(times, self.zone), _DAY)
        distances = distances.astype(np.int64)
        if self.unit == "month":
            months = _months(days) + distances
            last_day = _first_day(months + 1) - 1
            same_day = _first_day(months) + days - _first_day(_months(days))
            days = last_day if to_month_end else np.minimum(same_day, last_day)
        elif self.unit == "working day":
            days = np.busday_offset(days.astype("M8[D]"), distances, "backward").astype(np.int64)
        else:
            days = days + distances
        local = pd.DatetimeIndex((days * _DAY + clock).astype("M8[us]"))
        is_summer = np.ones(len(local), bool)
        return local.tz_localize(self.zone, is_summer, "shift_forward").asi8  # type: ignore[no-any-return]


def _months(days: np.ndarray) -> np.ndarray:
    return days.astype("M8[D]").astype("M8[M]").astype(np.int64)


def _first_day(months: np.ndarray) -> np.ndarray:
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


class Pauses(NamedTuple):
    """The k places at which a series lacks rows."""

    rows: np.ndarray  # (k,): the last row before each
    counts: np.ndarray  # (k,): the number of rows that it lacks
    times: np.ndarray  # (k,): the times of `rows`, in microseconds if they are dates
    step: float  # along the scale
    scale: _Scale
    at_month_ends: bool

    @property
    def n_absent(self) -> int:
        return int(self.counts.sum())

    def absent_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the last real row before each absent one, and the absent one's time."""
        counts = self.counts.astype(np.int64)
        pause = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(len(pause)) - (np.cumsum(counts) - counts)[pause] + 1
        times = self.scale.moved(self.times[pause], number * self.step, self.at_month_ends)
        return self.rows[pause], times


def find_pauses(groups: np.ndarray, cells: Cells, step: Any = None) -> Pauses | None:
    """Return where the series lack rows, or None if no `step` is given and they have no usual one.

    `groups` and `cells` are the rows' group hashes and their times. A series is complete from its
    own first row to its own last.
    """
    times = in_microseconds(cells) if cells.kind in TIMES else cells.values
    rows = np.flatnonzero((groups != NO_GROUP) & ~cells.missing)
    rows = rows[np.lexsort((times[rows], groups[rows]))]
    times = times[rows]
    is_step = (groups[rows[1:]] == groups[rows[:-1]]) & (times[1:] > times[:-1])
    if step is None:
        scale, length = _infer_scale(cells, times, is_step), None
    else:
        scale, length = _read_step(cells, step)
    distances = np.diff(scale.positions(times))[is_step].astype(np.float64)
    if length is None and (length := _usual_step(distances)) is None:
        return None
    counts = np.ceil(distances / length - _TOLERANCE) - 1
    before = np.flatnonzero(is_step)[counts > 0]
    at_month_ends = False
    if scale.unit == "month":
        days = local_times(times, scale.zone) // _DAY
        at_month_ends = bool((_months(days + 1) > _months(days)).all())
    return Pauses(rows[before], counts[counts > 0], times[before], length, scale, at_month_ends)


def _infer_scale(cells: Cells, times: np.ndarray, is_step: np.ndarray) -> _Scale:
    if cells.kind not in TIMES:
        return _Scale("number")
    steps = np.diff(times)[is_step]
    # A day is 23 hours long when the clocks go forward.
    if cells.kind != "datetime" or not len(steps) or steps.min() < 23 * MICROSECONDS["hour"]:
        return _Scale("elapsed")
    days = _Scale("day", cells.zone).positions(times)
    days_apart, usual = np.diff(days)[is_step], np.quantile(steps, 0.25) / _DAY
    if days_apart.min() >= 28 and (days_apart % 7).any():
        return _Scale("month", cells.zone)
    if abs(usual - round(usual)) > 0.05:  # such as every 36 hours
        return _Scale("elapsed")
    is_daily = round(usual) == 1 and len(np.unique(days)) >= _FEWEST_WORKING_DAYS
    only_working_days = is_daily and np.is_busday(days.astype("M8[D]")).all()
    return _Scale("working day" if only_working_days else "day", cells.zone)


def _usual_step(distances: np.ndarray) -> float | None:
    """The step of which most `distances` are one, and nearly all a multiple."""
    if not len(distances) or (short := np.quantile(distances, 0.25, method="lower")) <= 0:
        return None
    is_usual = np.abs(distances / short - 1) < _TOLERANCE
    # The mean is needed where times are rounded, as months are in 2000.083. Otherwise it is noise.
    middle = float(np.quantile(distances[is_usual], 0.5, method="lower"))
    step = middle if np.mean(distances[is_usual] == middle) > 0.9 else distances[is_usual].mean()
    is_multiple = np.abs(distances / step - np.rint(distances / step)) < _TOLERANCE
    is_regular = is_usual.mean() >= _USUAL_SHARE and is_multiple.mean() >= _REGULAR_SHARE
    return float(step) if is_regular else None


def _read_step(cells: Cells, step: Any) -> tuple[_Scale, float]:
    """Return the scale of a step that the caller gives, and its length on that scale."""
    if cells.kind not in TIMES:
        if not isinstance(step, Real) or not 0 < float(step) < np.inf:
            raise InputError(f"step={step!r} must be a positive number, as the times are numbers")
        return _Scale("number"), float(step)
    problem = f"step={step!r} must be a duration, such as '15min', '1h', '1D', 'B' or 'MS'"
    try:
        offset = pd.tseries.frequencies.to_offset(step)
    except (ValueError, TypeError) as error:
        raise InputError(problem) from error
    code, has_calendar = offset.rule_code.split("-")[0], cells.kind == "datetime"
    if offset.n <= 0:
        raise InputError(problem)
    if has_calendar and code.rstrip("SE") in _MONTHS_IN:
        return _Scale("month", cells.zone), offset.n * _MONTHS_IN[code[0]]
    if has_calendar and code == "B":
        return _Scale("working day", cells.zone), offset.n
    if code in ("D", "W"):
        n_days = offset.n * (7 if code == "W" else 1)
        return (
            (_Scale("day", cells.zone), n_days)
            if has_calendar
            else (_Scale("elapsed"), n_days * _DAY)
        )
    if not isinstance(offset, pd.offsets.Tick) or offset.nanos < 1000:
        raise InputError(problem)
    return _Scale("elapsed"), offset.nanos / 1000
