"""Counts of what was filled, which add up over chunks, files and workers."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pyarrow as pa

from gpuimpute.table import Schema, as_table, novelties

MAX_EXAMPLES = 5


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
    examples : dict
        The first few unseen levels in sorted order.
    """

    n_rows: int = 0
    n_empty_rows: int = 0
    n_files: int = 0
    n_files_skipped: int = 0
    gaps: Counter[str] = field(default_factory=Counter)
    filled: Counter[str] = field(default_factory=Counter)
    fallback: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)
    outside: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    @property
    def left(self) -> Counter[str]:
        """The gaps that remain."""
        return self.gaps - self.filled

    def add(self, other: FillCounts) -> None:
        for item in fields(self):
            if item.name != "examples":
                setattr(self, item.name, getattr(self, item.name) + getattr(other, item.name))
        for name, levels in other.examples.items():
            self.examples[name] = sorted({*levels, *self.examples.get(name, ())})[:MAX_EXAMPLES]

    def count_fills(self, before: pa.Table, after: pa.Table) -> np.ndarray:
        """Count the gaps that `after` fills. Returns them as bool of shape (n_rows, n_columns)."""
        gaps = as_table(before).gaps()
        filled = gaps & ~as_table(after.select(range(before.num_columns))).gaps()
        self.n_rows += before.num_rows
        self.n_empty_rows += int(gaps.all(axis=1).sum()) if before.num_columns > 1 else 0
        self.gaps += by_name(before.column_names, gaps.sum(axis=0))
        self.filled += by_name(before.column_names, filled.sum(axis=0))
        return filled

    def count_novelties(self, table: pa.Table, schema: Schema) -> None:
        """Count what `table` holds that the fitted rows did not."""
        for found in novelties(as_table(table), schema):
            name = str(found.name)
            self.unseen[name] += sum(found.unseen.values())
            self.outside[name] += found.n_below + found.n_above
            if found.unseen:
                self.examples[name] = sorted(map(str, found.unseen))[:MAX_EXAMPLES]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> FillCounts:
        """Undo ``vars``, after a trip through JSON."""
        counters = ("gaps", "filled", "fallback", "unseen", "outside")
        values: dict[str, Any] = stored | {name: Counter(stored[name]) for name in counters}
        return cls(**values)


def by_name(names: list[str], counts: Any) -> Counter[str]:
    """The counts that are not zero, by column name."""
    return +Counter(dict(zip(names, map(int, counts), strict=True)))
