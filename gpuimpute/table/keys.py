"""Each row's group and time, in a form that is the same in every container and every call.

A group becomes a 64-bit hash of its values, so that a stored model knows it again without holding
its name. A time becomes a number of seconds, or of its own units, since the first fitted time.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.settings import mention
from gpuimpute.table.base import LABELS, TIMES, Cells, Table, portable
from gpuimpute.table.containers import as_table
from gpuimpute.table.encoding import subtract
from gpuimpute.table.sample import mix
from gpuimpute.table.schema import Schema
from gpuimpute.table.times import cells_on_host, find_units, read_time
from gpuimpute.tags import Fields, stored

NO_GROUP = 0  # The hash of a group is odd.
# A sample of long series takes this many stretches of time, so that it meets every season.
_STRETCHES = 16
_SERIES_ROWS = 2048  # It keeps this many rows of a series, before it takes fewer series instead.
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")

Key = int | str  # the position of a column, or the name of a level of the index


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
        times = rng.random(n_rows) if self.times is None else self.times
        sizes = np.unique(self.groups, return_counts=True)[1].astype(float)
        typical_size = sizes @ sizes / n_rows  # of the group of a random row
        share = max(most / n_rows, min(_SERIES_ROWS, most / 8) / typical_size)
        is_outside = np.zeros(n_rows, bool)
        if share < 1:
            ranks = np.searchsorted(np.sort(times), times) / n_rows
            is_outside = (ranks * _STRETCHES + rng.random()) % 1 >= share

        # The groups are taken in a random order, and only those that can be reached are sorted.
        turns = mix(self.groups.view(np.uint64) + np.uint64(seed))
        rows, is_preferred = np.arange(n_rows), self.placed & ~is_outside
        if np.count_nonzero(is_preferred) > most:
            last_turn = np.partition(turns[is_preferred], most)[most]
            rows = np.flatnonzero(is_preferred & (turns <= last_turn))
        by_priority = np.lexsort((times[rows], turns[rows], is_outside[rows], ~self.placed[rows]))
        return np.sort(rows[by_priority[:most]])


def locate_keys(table: Table, wanted: Any, parameter: str) -> list[Key]:
    """As `Table.locate`, but a name that no column has may be that of a level of the index."""
    if wanted is None:
        return []
    levels = [name for name in index_levels(table) if name not in (table.names or ())]
    items = [wanted] if isinstance(wanted, str) else wanted
    if not (isinstance(items, list | tuple) and any(item in levels for item in items)):
        return list(table.locate(wanted, parameter))
    found = ([item] if item in levels else table.locate([item], parameter) for item in items)
    return list(dict.fromkeys(key for keys in found for key in keys))


def key_names(schema: Schema, keys: Sequence[Key]) -> list[Any]:
    return [key if isinstance(key, str) else schema.columns[key].name for key in keys]


def index_levels(table: Table) -> list[str]:
    """The names of the levels of a pandas or cuDF index."""
    names = getattr(getattr(table.native, "index", None), "names", ())
    return [name for name in names if isinstance(name, str)]


def key_column(table: Table, key: Key, places: Sequence[int] | None = None) -> Table:
    """Return a table of the key's column alone. `places` is as in `KeyColumns.read`."""
    if not isinstance(key, str):
        return table.select([key if places is None else places[key]])
    if key in index_levels(table):
        return as_table(table.native.index.get_level_values(key).to_frame(index=False))
    if key in (table.names or ()):  # A file holds as a column what a frame holds as its index.
        return table.select(table.locate(key, "the index"))
    raise InputError(f"the table needs {key!r} as a level of its index, as the fitted one had")


@stored("key columns", version=2)
@dataclass(frozen=True)
class KeyColumns:
    """Where the fitted table holds its groups and its time."""

    groups: tuple[Key, ...]
    time: Key | None  # the first column of the time
    look_ahead: bool
    origin: int = 0  # taken from every time, so that nanoseconds stay apart
    # For a time in several columns: those after the first, and the units of all.
    more_times: tuple[Key, ...] = ()
    units: tuple[str, ...] = ()

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        """Version 1 had its time in one column, which the defaults say."""
        return fields

    @classmethod
    def of(cls, table: Table, groups: list[Key], times: list[Key], look_ahead: bool) -> KeyColumns:
        """Return keys whose times start at 0. `starting_at` gives them their true origin."""
        units = find_units([key_column(table, key) for key in times]) if len(times) > 1 else ()
        return cls(
            tuple(groups), times[0] if times else None, look_ahead, 0, tuple(times[1:]), units
        )

    def starting_at(self, cells: Cells) -> KeyColumns:
        """Return the keys with the earliest of these times as their origin."""
        if cells.missing.all():
            raise InputError(f"{mention('time')}: the column is empty, so no row has a time")
        return replace(self, origin=int(cells.values[~cells.missing].min()) * cells.tick)

    @property
    def times(self) -> tuple[Key, ...]:
        return () if self.time is None else (self.time, *self.more_times)

    @property
    def positions(self) -> list[int]:
        """The keys that are columns of the table."""
        return [key for key in (*self.groups, *self.times) if not isinstance(key, str)]

    def counts_seconds(self, table: Table) -> bool:
        """Whether `RowKeys.times` are seconds, as for dates, and not the time column's numbers."""
        return self.time is not None and self.time_cells(table).kind in TIMES

    def time_cells(self, table: Table, places: list[int] | None = None) -> Cells:
        """Each row's time as a number or as ticks, on the host."""
        return read_time([key_column(table, key, places) for key in self.times], self.units)

    def group_hashes(self, table: Table, places: list[int] | None = None) -> np.ndarray:
        """(n,) int64, which is NO_GROUP for a row that lacks a part of its group."""
        hashes, is_absent = np.zeros(table.n_rows, np.uint64), np.zeros(table.n_rows, bool)
        for key in self.groups:
            cells = cells_on_host(key_column(table, key, places), "group")
            hashes, is_absent = mix(hashes + _hashes(cells)), is_absent | cells.missing
        return np.where(is_absent, NO_GROUP, hashes.view(np.int64) | 1)

    def read(self, table: Table, places: list[int] | None = None) -> RowKeys:
        """`places` says where each fitted column is in `table`, if not where it was."""
        cells = None if self.time is None else self.time_cells(table, places)
        return self.row_keys(self.group_hashes(table, places), cells)

    def row_keys(self, groups: np.ndarray, cells: Cells | None) -> RowKeys:
        """Make keys of what `group_hashes` and `time_cells` return."""
        if cells is None:
            return RowKeys(groups, None, self.look_ahead)
        times = subtract(cells.values, self.origin // cells.tick)
        times = times * (cells.tick / 1e9 if cells.kind in TIMES else 1.0)
        return RowKeys(groups, np.where(cells.missing, np.nan, times), self.look_ahead)


def _hashes(cells: Cells) -> np.ndarray:
    """(n,) uint64. The number 7 is one group, whether it is held as 7, 7.0 or "7"."""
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
