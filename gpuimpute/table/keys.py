"""Each row's group and time, in a form that is the same in every container and every call."""

from __future__ import annotations

import re
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError
from gpuimpute.table.base import LABELS, NUMBERS, TIMES, Cells, Table, portable
from gpuimpute.table.encoding import subtract
from gpuimpute.table.inference import first_row, refuse_infinity
from gpuimpute.table.parsing import ISO_8601, parse_times
from gpuimpute.table.sample import mix
from gpuimpute.tags import stored

NO_GROUP = 0  # the hash of a group is odd
_WINDOWS, _SERIES_ROWS = 16, 2048  # of a sample: stretches of time, and rows kept of one series
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")


@dataclass(frozen=True)
class RowKeys:
    """All on the host. Without group columns, every row has the same group."""

    groups: np.ndarray  # (n,) int64 hashes
    times: np.ndarray | None  # (n,) float64, in seconds if they are dates; NaN for none
    look_ahead: bool = True

    @property
    def placed(self) -> np.ndarray:
        """(n,) bool: the rows that have all their keys."""
        return (self.groups != NO_GROUP) & (self.times is None or ~np.isnan(self.times))  # type: ignore[no-any-return]

    def take(self, rows: np.ndarray) -> RowKeys:
        times = None if self.times is None else self.times[rows]
        return RowKeys(self.groups[rows], times, self.look_ahead)

    def sample(self, most: int, seed: int) -> np.ndarray:
        """At most `most` sorted rows: whole groups, or stretches of time where groups are long."""
        n_rows, rng = len(self.groups), np.random.default_rng(seed)
        if n_rows <= most:
            return np.arange(n_rows)
        sizes = np.unique(self.groups, return_counts=True)[1].astype(float)
        share = max(most / n_rows, min(_SERIES_ROWS, most / 8) * n_rows / (sizes @ sizes))
        times = rng.random(n_rows) if self.times is None else self.times
        ranks = np.searchsorted(np.sort(times), times) / n_rows
        outside = (ranks * _WINDOWS + rng.random()) % 1 >= share
        shuffled = mix(self.groups.view(np.uint64) + np.uint64(seed))
        return np.sort(np.lexsort((times, shuffled, outside, ~self.placed))[:most])


@stored("key columns")
@dataclass(frozen=True)
class KeyColumns:
    """The positions of the group and time columns in the fitted table."""

    groups: tuple[int, ...]
    time: int | None
    look_ahead: bool
    origin: int = 0  # taken from every time, so that nanoseconds stay apart

    @classmethod
    def of(cls, table: Table, groups: list[int], time: int | None, look_ahead: bool) -> KeyColumns:
        origin = 0
        if time is not None:
            cells = _time_cells(table, time)
            if cells.missing.all():
                raise InputError(f"time: column {table.name_of(time)!r} is empty")
            origin = int(cells.values[~cells.missing].min()) * cells.tick
        return cls(tuple(groups), time, look_ahead, origin)

    @property
    def positions(self) -> list[int]:
        return [*self.groups, *([] if self.time is None else [self.time])]

    def counts_seconds(self, table: Table) -> bool:
        """Whether `RowKeys.times` are seconds, as for dates, and not the time column's numbers."""
        return self.time is not None and _time_cells(table, self.time).kind in TIMES

    def read(self, table: Table, places: list[int] | None = None) -> RowKeys:
        """`places` says where each fitted column is in `table`, if not where it was."""
        at = range(table.n_columns) if places is None else places
        hashes, absent = np.zeros(table.n_rows, np.uint64), np.zeros(table.n_rows, bool)
        for position in self.groups:
            hashes = mix(hashes + _hashes(table, at[position]))
            absent |= table.to_host(table.read(at[position]).missing)
        groups, times = np.where(absent, NO_GROUP, hashes.view(np.int64) | 1), None
        if self.time is not None:
            cells = _time_cells(table, at[self.time])
            times = subtract(cells.values, self.origin // cells.tick)
            times = times * (cells.tick / 1e9 if cells.kind in TIMES else 1.0)
            times = np.where(cells.missing, np.nan, times)
        return RowKeys(groups, times, self.look_ahead)


def _on_host(table: Table, position: int, parameter: str) -> Cells:
    cells = table.read(position)
    if cells.kind == "unsupported":
        raise InputError(
            f"{parameter}: the type of column {table.name_of(position)!r} is not supported"
        )
    if cells.kind == "float":
        refuse_infinity(table, position, cells)
    missing = table.to_host(cells.missing)
    values = np.where(missing, 0, table.to_host(cells.values))
    return Cells(cells.kind, values, missing, cells.labels, cells.tick)


def _hashes(table: Table, position: int) -> np.ndarray:
    """(n,) uint64. The number 7 is one group, whether it is held as 7, 7.0 or "7"."""
    cells = _on_host(table, position, "group")
    if cells.kind in LABELS:
        return np.array([*map(_hash, cells.label_list()), 0], np.uint64)[cells.values]
    if cells.kind != "float":
        return cells.values.astype(np.uint64) * np.uint64(cells.tick)
    values = cells.values.astype(np.float64)
    whole = (values == np.rint(values)) & (np.abs(values) < 2**63)
    integers = np.where(whole, values, 0).astype(np.int64)
    return np.where(whole, integers, values.view(np.int64)).view(np.uint64)


def _hash(label: Any) -> int:
    label = portable(label)
    if isinstance(label, str) and not _WHOLE.fullmatch(label):
        return int.from_bytes(blake2b(label.encode(errors="surrogatepass"), digest_size=8).digest())
    if isinstance(label, float) and not label.is_integer():
        return int(np.float64(label).view(np.uint64))
    return int(label or 0) % 2**64


def _time_cells(table: Table, position: int) -> Cells:
    """Numbers or ticks, on the host. Labels may be numbers, periods or ISO 8601 text."""
    cells = _on_host(table, position, "time")
    if cells.kind in NUMBERS + TIMES:
        return cells
    labels = [getattr(label, "start_time", label) for label in cells.label_list()] or [0]
    numbers = pd.to_numeric(pd.Series(list(map(str, labels))), errors="coerce").to_numpy(float)
    if np.isfinite(numbers[cells.values[~cells.missing]]).all():
        return Cells("float", numbers[cells.values], cells.missing)
    times = parse_times(labels, ISO_8601)
    if (bad := np.asarray(times.isna())[cells.values] & ~cells.missing).any():
        row = first_row(table, table.xp.asarray(bad))
        raise InputError(
            f"time: column {table.name_of(position)!r} holds {labels[cells.values[row]]!r} in row "
            f"{row} (counting from 0), which is neither a number nor an ISO 8601 date; convert the "
            "column, or give its format in the rules"
        )
    return Cells("datetime", times.as_unit("us").asi8[cells.values], cells.missing, tick=1000)
