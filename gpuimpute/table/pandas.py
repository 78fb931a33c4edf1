"""pandas frames, with NumPy, nullable and Arrow columns."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpuimpute.table.arrays import read_array, write_array
from gpuimpute.table.arrow import missing_in_arrow, read_arrow, write_arrow
from gpuimpute.table.base import Cells, Change, Floats, Table

_NULLABLE_NUMBERS = (pd.arrays.IntegerArray, pd.arrays.FloatingArray)


def _utc(array: Any) -> np.ndarray:
    return array.tz_convert(None).to_numpy()


def _read(array: Any) -> Cells:
    dtype = array.dtype
    if isinstance(dtype, np.dtype | pd.SparseDtype):
        return read_array(np.asarray(array))
    if isinstance(dtype, pd.ArrowDtype):
        return read_arrow(pa.array(array))
    if isinstance(dtype, pd.DatetimeTZDtype):
        cells = read_array(_utc(array))
        cells.zone = pa.timestamp("s", dtype.tz).tz
        return cells
    missing = np.asarray(array.isna())
    if isinstance(dtype, pd.CategoricalDtype):
        return Cells("category", array.codes, missing, array.categories)
    if isinstance(array, _NULLABLE_NUMBERS):
        cells = read_array(array.to_numpy(dtype.numpy_dtype, na_value=0))
        cells.missing = cells.missing | missing
        return cells
    if isinstance(dtype, pd.BooleanDtype):
        return Cells("boolean", array.to_numpy(np.int8, na_value=0), missing, [False, True])
    if isinstance(dtype, pd.StringDtype | pd.PeriodDtype | pd.IntervalDtype):
        codes, labels = array.factorize()
        return Cells("text", codes, missing, labels)
    return Cells("unsupported", None, missing)


def _write(array: Any, change: Change) -> Any:
    dtype = array.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return pd.arrays.ArrowExtensionArray(write_arrow(pa.array(array), change))
    if change.retype:
        return pd.Series(change.labels).array.take(change.values)
    if isinstance(dtype, pd.SparseDtype):
        return pd.arrays.SparseArray(_write(np.asarray(array), change), dtype=dtype)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pd.array(_write(_utc(array), change)).tz_localize("UTC").tz_convert(dtype.tz)
    if isinstance(dtype, pd.CategoricalDtype):
        labels = pd.Index(change.labels, tupleize_cols=False)
        found = array.categories.get_indexer(labels)
        if (found < 0).any():
            array = array.add_categories(labels[found < 0])
            found = array.categories.get_indexer(labels)
        codes = array.codes.copy()
        codes[change.where] = found[change.values]
        return pd.Categorical.from_codes(codes, dtype=array.dtype)
    filled = array.copy()
    if isinstance(dtype, np.dtype):
        write_array(filled, change)
    elif change.labels is None:
        filled[change.where] = change.values
    else:
        filled[change.where] = pd.array(change.labels, dtype=dtype).take(change.values)
    return filled


class PandasTable(Table):
    """A pandas DataFrame."""

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(frame, frame.shape, frame.columns.tolist())

    @cached_property
    def _arrays(self) -> list[Any]:
        return [
            series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
            for _, series in self._frame.items()
        ]

    def read(self, position: int) -> Cells:
        return _read(self._arrays[position])

    def missing(self, position: int) -> np.ndarray:
        array = self._arrays[position]
        if isinstance(array.dtype, pd.ArrowDtype):
            return missing_in_arrow(pa.array(array))
        if isinstance(array, pd.arrays.FloatingArray):
            return _read(array).missing
        return np.asarray(pd.isna(array))

    def _floats(self) -> Floats:
        positions = [at for at, array in enumerate(self._arrays) if array.dtype == np.float64]
        frame = self._frame if len(positions) == self.n_columns else self._select(positions)
        return Floats(positions, frame.to_numpy(np.float64))

    def _write_floats(
        self, matrix: np.ndarray, written: list[int], changes: dict[int, Change]
    ) -> Any:
        assert self.floats is not None
        if matrix.shape[1] == self.n_columns and not changes:
            return self._labelled(self._frame._constructor(matrix, copy=False))
        return self._write(changes, {at: matrix[:, self.floats.places[at]] for at in written})

    def _write(self, changes: dict[int, Change], whole: dict[int, Any] | None = None) -> Any:
        columns = dict(enumerate(self._arrays)) | (whole or {})
        for position, array in columns.items():
            array = _write(array, changes[position]) if position in changes else array
            # A bare object array would be inferred as text or dates.
            columns[position] = pd.Series(array, dtype=object) if array.dtype == object else array
        return self._labelled(
            self._frame._constructor(columns, pd.RangeIndex(self.n_rows), copy=True)
        )

    def _labelled(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame.index, frame.columns = self._frame.index.view(), self._frame.columns.view()
        return frame.__finalize__(self._frame, method="copy")

    def _take(self, rows: np.ndarray) -> Any:
        return self._frame.take(rows)

    def _select(self, positions: list[int]) -> Any:
        return self._frame.iloc[:, positions]

    def _append(self, names: list[Any], flags: list[Any]) -> Any:
        if not names:
            return self._frame.copy()
        added = pd.DataFrame(np.column_stack(flags), index=self._frame.index, columns=names)
        return pd.concat([self._frame, added], axis=1)
