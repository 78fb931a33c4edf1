"""A dict, or a list of dicts, as a service receives them. A key that is left out is a gap."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError
from gpuimpute.table.arrays import read_array, write_array
from gpuimpute.table.base import Cells, Change, Table

Record = Mapping[Any, Any]


def is_records(X: Any) -> bool:
    if hasattr(X, "tocsr"):  # one of SciPy's sparse matrices is a dict
        return False
    return isinstance(X, Mapping) or (
        isinstance(X, list | tuple) and bool(X) and isinstance(X[0], Mapping)
    )


def records_table(X: Any, names: Sequence[Any] = ()) -> Table:
    """The columns are the records' keys, and then those of `names` that none has."""
    if isinstance(X, Mapping):
        if X and all(np.ndim(value) for value in X.values()):
            raise InputError(
                "X is a dict of columns; pass pandas.DataFrame(X), or a dict for each row"
            )
        return records_table([X], names).as_vector(lambda rows: rows[0])
    if strangers := [type(row).__name__ for row in X if not isinstance(row, Mapping)]:
        raise InputError(f"X mixes dicts with rows of the type {strangers[0]}; make them all dicts")
    return RecordsTable(list(X), names)


def row_like(row: pd.Series, filled: list[Record]) -> pd.Series:
    """One filled record as a Series with the name of `row`, and with its dtype if that suits."""
    result = pd.Series(filled[0], name=row.name, dtype=object).rename_axis(row.index.name)
    return result if row.dtype == object else result.infer_objects()


class RecordsTable(Table):
    def __init__(self, rows: list[Record], names: Sequence[Any] = ()) -> None:
        self._keys = list(dict.fromkeys([*(key for row in rows for key in row), *names]))
        super().__init__(rows, (len(rows), len(self._keys)), self._keys)

    def _column(self, position: int) -> np.ndarray:
        key = self._keys[position]
        return np.fromiter((row.get(key) for row in self._frame), object, self.n_rows)

    @cached_property
    def _cells(self) -> list[Cells]:
        return [read_array(self._column(position)) for position in range(self.n_columns)]

    def read(self, position: int) -> Cells:
        cells = self._cells[position]
        # JSON drops the point of 2.0, so whole numbers here do not make the fills whole.
        if cells.kind == "integer" and self.n_rows > 1 and np.abs(cells.values).max() < 2**53:
            return Cells("float", cells.values.astype(np.float64), cells.missing)
        return cells

    def _write(self, changes: dict[int, Change]) -> Any:
        rows = [dict(row) for row in self._frame]
        for position, change in changes.items():
            write_array(values := self._column(position), change)
            for row in np.flatnonzero(change.where):
                rows[row][self._keys[position]] = values[row]
        return rows

    def _like(self, frame: Any) -> Any:
        if isinstance(frame, pd.Series):
            return records_table(frame.to_dict(), self._keys).as_vector(partial(row_like, frame))
        if isinstance(frame, Mapping):
            return records_table(frame, self._keys)
        return RecordsTable(frame)

    def _take(self, rows: np.ndarray) -> Any:
        return [dict.fromkeys(self._keys) | dict(self._frame[row]) for row in rows]

    def _select(self, positions: list[int]) -> Any:
        keys = [self._keys[position] for position in positions]
        return [{key: row.get(key) for key in keys} for row in self._frame]

    def _append(self, names: list[Any], flags: list[Any]) -> Any:
        added = (dict(zip(names, map(bool, own), strict=True)) for own in zip(*flags, strict=True))
        rows = [{**row, **more} for row, more in zip(self._frame, added, strict=True)]
        return rows if self._unwrap is None else self._unwrap(rows)
