"""Take a bounded sample of a table on the host, in the form that the checks read."""

from __future__ import annotations

import keyword
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuimpute.table import Table
from gpuimpute.table.base import LABELS, NANOSECONDS, NUMBERS, portable

_LEAST_ROWS = 200  # however wide the table is, since fewer rows show nothing


@dataclass(frozen=True, eq=False)
class SampledColumn:
    """One column of the sample.

    Attributes
    ----------
    kind : str
        As in `Cells`.
    values : (n,) float64
        Numbers, days since 1970, or indices into `labels`. NaN at the gaps.
    """

    name: Any
    position: int
    kind: str
    values: np.ndarray
    labels: Any = ()

    @property
    def is_number(self) -> bool:
        return self.kind in NUMBERS

    @cached_property
    def gaps(self) -> np.ndarray:
        return np.isnan(self.values)

    @cached_property
    def n_gaps(self) -> int:
        return np.count_nonzero(self.gaps)  # type: ignore[return-value]

    @cached_property
    def tally(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values in ascending order, and how often each occurs."""
        return np.unique(self.values[~self.gaps], return_counts=True)

    @property
    def n_distinct(self) -> int:
        return len(self.tally[0])

    @property
    def n_observed(self) -> int:
        return len(self.values) - self.n_gaps

    @cached_property
    def is_whole(self) -> bool:
        return self.is_number and bool((self.tally[0] == np.rint(self.tally[0])).all())

    @cached_property
    def words(self) -> list[str]:
        """The name's words in lower case: ``patientID`` and ``patient_id`` both end in "id"."""
        return [w.lower() for w in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(self.name))]

    @property
    def can_be_named(self) -> bool:
        """Whether a formula can name the column. It has no escape for a backtick."""
        return "`" not in str(self.name)

    @property
    def in_formula(self) -> str:
        """The name as a formula spells it."""
        name = str(self.name)
        return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"

    def value(self, stored: float) -> Any:
        """One of `values` as a rule would spell it."""
        if self.kind in LABELS:
            label = self.labels[int(stored)]
            return portable(label.as_py() if hasattr(label, "as_py") else label)
        if self.kind == "datetime":
            return str(np.datetime64(round(stored * 86_400), "s")).removesuffix("T00:00:00")
        return int(stored) if stored.is_integer() and abs(stored) < 2**53 else float(stored)

    def without(self, written: list[Any]) -> SampledColumn:
        """The column with gaps in place of some values, which are spelled as in a rule."""
        distinct = self.tally[0]
        if self.kind not in LABELS:  # Odd numbers lie at the ends, and spelling all is slow.
            n_values = len(written)
            distinct = np.concatenate([distinct[:n_values], distinct[-n_values:]])
        odd = [value for value in distinct if self.value(value) in written]
        return replace(self, values=np.where(np.isin(self.values, odd), np.nan, self.values))


def sample_rows(table: Table, most_rows: int, most_cells: int) -> Table:
    """Random rows of the table, which keep their order."""
    size = min(most_rows, max(_LEAST_ROWS, most_cells // table.n_columns))
    if size >= table.n_rows:
        return table
    return table.take(np.sort(np.random.default_rng(0).choice(table.n_rows, size, False)))


def take_sample(table: Table, most_rows: int, most_cells: int) -> list[SampledColumn]:
    """The columns that have values, on the rows of `sample_rows`."""
    table = sample_rows(table, most_rows, most_cells)
    columns = (read_column(table, position) for position in range(table.n_columns))
    return [column for column in columns if column.n_observed]


def read_column(table: Table, position: int) -> SampledColumn:
    cells, values = table.read(position), np.full(table.n_rows, np.nan)
    if cells.kind != "unsupported":
        values = table.to_host(cells.values).astype(np.float64)
        if cells.kind not in LABELS + NUMBERS:
            values *= cells.tick / NANOSECONDS["D"]
        values[table.to_host(cells.missing) | np.isinf(values)] = np.nan
    return SampledColumn(table.name_of(position), position, cells.kind, values, cells.labels)
