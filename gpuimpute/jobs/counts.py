"""Counts of what was filled, which add up over chunks, files and workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pyarrow as pa

from gpuimpute.rules.view import holds
from gpuimpute.table import Schema, Table, as_table, novelties

MAX_EXAMPLES = 5

# The values that the rules take for gaps, by the name of the column.
Codes = Mapping[str, Collection[Any]]


@dataclass
class FillCounts:
    """Counts of cells, by column name.

    Attributes
    ----------
    n_empty_rows : int
        Rows that had no value at all.
    fallback : Counter
        Fills that are the rough fix, because no donor was found.
    unseen, outside : Counter
        Observed cells with a level that the model has not seen, or outside its range.
    inapplicable : Counter
        Gaps that a rule leaves empty, because the column does not apply to the row.
    notes : Counter
        Cells that are at odds with a rule, by what is to be said of them.
    examples : dict
        The first few unseen levels in sorted order.
    long_gaps, counts_seconds
        As in `Filled`.
    """

    n_rows: int = 0
    n_empty_rows: int = 0
    n_unplaced: int = 0
    n_files: int = 0
    n_files_skipped: int = 0
    gaps: Counter[str] = field(default_factory=Counter)
    filled: Counter[str] = field(default_factory=Counter)
    fallback: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)
    outside: Counter[str] = field(default_factory=Counter)
    inapplicable: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    long_gaps: dict[str, float] = field(default_factory=dict)
    counts_seconds: bool = False

    @property
    def left(self) -> Counter[str]:
        """The gaps that remain, though the column applies."""
        return self.gaps - self.filled - self.inapplicable

    def add(self, other: FillCounts) -> None:
        for item in fields(self):
            if item.name not in ("examples", "long_gaps", "counts_seconds"):
                setattr(self, item.name, getattr(self, item.name) + getattr(other, item.name))
        self.counts_seconds |= other.counts_seconds
        for name, length in other.long_gaps.items():
            self.long_gaps[name] = max(length, self.long_gaps.get(name, 0.0))
        for name, levels in other.examples.items():
            self.examples[name] = sorted({*levels, *self.examples.get(name, ())})[:MAX_EXAMPLES]

    def count_fills(self, before: pa.Table, after: pa.Table, codes: Codes) -> np.ndarray:
        """Count the gaps that `after` fills. Returns them as bool of shape (n_rows, n_columns)."""
        gaps = gaps_in(before, codes)
        filled = gaps & ~gaps_in(after.select(range(before.num_columns)), codes)
        self.n_rows += before.num_rows
        self.n_empty_rows += int(gaps.all(axis=1).sum()) if before.num_columns > 1 else 0
        self.gaps += by_name(before.column_names, gaps.sum(axis=0))
        self.filled += by_name(before.column_names, filled.sum(axis=0))
        return filled

    def count_novelties(self, table: Table, schema: Schema) -> None:
        """Count what `table` holds that the fitted rows did not."""
        for found in novelties(table, schema):
            name = str(found.name)
            self.unseen[name] += sum(found.unseen.values())
            self.outside[name] += found.n_below + found.n_above
            if found.unseen:
                self.examples[name] = sorted(map(str, found.unseen))[:MAX_EXAMPLES]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> FillCounts:
        """Undo ``vars``, after a trip through JSON."""
        counters = [name for name, item in vars(cls()).items() if isinstance(item, Counter)]
        values: dict[str, Any] = stored | {name: Counter(stored.get(name)) for name in counters}
        return cls(**values)


def by_name(names: list[str], counts: Any) -> Counter[str]:
    """The counts that are not zero, by column name."""
    return +Counter(dict(zip(names, map(int, counts), strict=True)))


def gaps_in(rows: pa.Table, codes: Codes) -> np.ndarray:
    table = as_table(rows)
    gaps = table.gaps()
    for position, name in enumerate(rows.column_names):
        if codes.get(name):
            gaps[:, position] |= holds(table.read(position), codes[name], np)
    return gaps
