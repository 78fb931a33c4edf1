"""The last rows of each group, which a model may keep so that new rows have neighbours.

They are added to the rows of a call while it is filled, and are then dropped again.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.storage import checks
from gpuimpute.table.keys import RowKeys
from gpuimpute.tags import stored


@stored("history")
@dataclass(frozen=True)
class History:
    """m rows in the order of group and time, on the host."""

    groups: np.ndarray  # (m,) int64 hashes
    times: np.ndarray  # (m,) float64
    values: np.ndarray  # (m, p) float64: encoded readings, with NaN for the gaps

    @classmethod
    def empty(cls, n_columns: int) -> History:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty((0, n_columns)))

    def check(self, n_levels: np.ndarray) -> None:
        checks.check_array(self.groups, np.int64, (None,), "kept rows")
        checks.check_finite(self.times, self.groups.shape, "kept rows")
        checks.check_array(self.values, np.float64, (len(self.groups), len(n_levels)), "kept rows")
        checks.require(not np.isinf(self.values).any() and (self.groups % 2).all(), "kept rows")
        checks.check_codes(self.values, n_levels, "kept rows")

    def updated(self, new: History, n_kept: int) -> History:
        """Keep the last `n_kept` times of each group. A `new` row replaces one of the same time."""
        groups, times = np.append(self.groups, new.groups), np.append(self.times, new.times)
        kept = last_rows(RowKeys(groups, times), n_kept)
        return History(groups[kept], times[kept], np.concatenate([self.values, new.values])[kept])

    def before(self, keys: RowKeys, of_other_groups: bool) -> History:
        """The rows that precede their group's first among `keys`, and perhaps those of others."""
        assert keys.times is not None
        groups, group_of_row = np.unique(keys.groups[keys.placed], return_inverse=True)
        first_times = np.full(len(groups) + 1, np.inf)
        np.minimum.at(first_times, group_of_row, keys.times[keys.placed])
        is_present = np.isin(self.groups, groups)
        is_earlier = self.times < first_times[np.searchsorted(groups, self.groups)]
        chosen = np.where(is_present, is_earlier, of_other_groups)
        return self._take(chosen)

    def appended_to(self, keys: RowKeys) -> RowKeys:
        """Return `keys` with those of the kept rows at their end."""
        assert keys.times is not None
        groups, times = np.append(keys.groups, self.groups), np.append(keys.times, self.times)
        return replace(keys, groups=groups, times=times)

    def last_readings(self, keys: RowKeys, column: int) -> tuple[RowKeys, np.ndarray]:
        """Find each group's last kept reading of a column, before its first row among `keys`.

        Returns `keys` with the keys of those readings at their end, and the readings.
        """
        earlier = self.before(keys, of_other_groups=False)
        observed = earlier._take(~np.isnan(earlier.values[:, column]))
        last = observed._take(last_rows(RowKeys(observed.groups, observed.times), 1))
        return last.appended_to(keys), last.values[:, column]

    def _take(self, rows: np.ndarray) -> History:
        return History(self.groups[rows], self.times[rows], self.values[rows])


def last_rows(keys: RowKeys, n_kept: int) -> np.ndarray:
    """The last row of each of every group's last `n_kept` times, in order of group and time."""
    assert keys.times is not None
    rows = np.flatnonzero(keys.placed)
    rows = rows[np.lexsort((keys.times[rows], keys.groups[rows]))]
    is_last = np.ones(len(rows), bool)
    is_last[:-1] = (np.diff(keys.groups[rows]) != 0) | (np.diff(keys.times[rows]) != 0)
    rows = rows[is_last]
    group_stops = np.searchsorted(keys.groups[rows], keys.groups[rows], side="right")
    return rows[group_stops - np.arange(len(rows)) <= n_kept]
