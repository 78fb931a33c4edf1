"""NumPy and CuPy arrays, and the NumPy columns inside pandas."""

import sys
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpuimpute.backend.types import NUMPY, ArrayModule
from gpuimpute.errors import InputError
from gpuimpute.table.arrow import arrow_values, read_arrow
from gpuimpute.table.base import NANOSECONDS, Cells, Change, Floats, Table

# Python objects that Arrow knows how to turn into numbers.
_BOXED = ("date", "datetime", "datetime64", "timedelta", "timedelta64", "time", "decimal")
_NONE = np.array(None)


def missing_in_array(values: Any, xp: ArrayModule = NUMPY) -> Any:
    kind = values.dtype.kind
    if kind == "f":
        return xp.isnan(values)
    if kind in "iub":
        return xp.zeros(values.shape, dtype=bool)
    if kind in "US":
        # Fixed-width text has no null, and NumPy turns a NaN put into it into "nan".
        return np.isin(values, np.array(["", "nan"], dtype=kind))
    return pd.isna(values.astype(object) if kind == "T" else values)


def read_array(values: Any, xp: ArrayModule = NUMPY) -> Cells:
    """Read a NumPy or CuPy array of shape (n,)."""
    kind, missing = values.dtype.kind, missing_in_array(values, xp)
    if kind in "fiu":
        return Cells("float" if kind == "f" else "integer", values, missing)
    if kind == "b":
        return Cells("boolean", values.astype(np.int8), missing, [False, True])
    if kind in "Mm":
        unit, count = np.datetime_data(values.dtype)
        if unit in NANOSECONDS:
            name = "datetime" if kind == "M" else "duration"
            return Cells(name, values.view(np.int64), missing, tick=NANOSECONDS[unit] * count)
    if kind in "UST":
        codes, labels = pd.factorize(values.astype(object))
        return Cells("text", codes, missing, labels)
    if kind == "O":
        return _read_objects(values, missing)
    return Cells("unsupported", None, missing)


def _as_arrow(values: np.ndarray, missing: np.ndarray) -> pa.Array:
    return pa.array(np.where(missing, _NONE, values).tolist())


def _read_objects(values: np.ndarray, missing: np.ndarray) -> Cells:
    observed = values[~missing]
    content = pd.api.types.infer_dtype(observed)
    try:
        if content in ("floating", "mixed-integer-float"):
            return Cells("float", np.where(missing, np.nan, values).astype(np.float64), missing)
        if content == "integer":
            dtype = np.uint64 if observed.max() >= 2**63 else np.int64
            return Cells("integer", np.where(missing, 0, values).astype(dtype), missing)
        if content in _BOXED:
            return read_arrow(_as_arrow(values, missing))
        codes, labels = pd.factorize(values)
    except (TypeError, OverflowError, pa.ArrowInvalid):
        # Lists, dictionaries, integers past 64 bits and the like. The schema reports the column.
        return Cells("unsupported", None, missing)
    return Cells("object", codes, missing, labels)


def write_array(values: Any, change: Change, xp: ArrayModule = NUMPY) -> None:
    """Apply a change in place to an array of shape (n,) whose dtype can hold it."""
    kind = values.dtype.kind
    if change.labels is not None and kind == "b":
        values[change.where] = xp.asarray(np.array(change.labels, dtype=bool))[change.values]
    elif change.labels is not None:
        values[change.where] = change.objects()
    elif kind in "Mm":
        values[change.where] = change.values.view(values.dtype)
    elif kind == "O":
        values[change.where] = _box(values, change)
    else:
        values[change.where] = change.values


def _box(values: np.ndarray, change: Change) -> np.ndarray:
    """Numbers or ticks as objects of the type that the column holds."""
    observed = values[~change.where]
    if pd.api.types.infer_dtype(observed) not in _BOXED:
        return change.values.astype(object)
    dtype = _as_arrow(values, change.where).type
    if isinstance(observed[0], Decimal):
        boxed = [Decimal(f"{value:.{max(dtype.scale, 0)}f}") for value in change.values]
    else:
        boxed = arrow_values(change, dtype).to_pylist()
    return np.fromiter(boxed, dtype=object, count=len(boxed))


class ArrayTable(Table):
    """A NumPy (also masked) or CuPy array of shape (n, p). CuPy data stays on the device."""

    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.shape, None)
        self.xp = np if isinstance(frame, np.ndarray) else sys.modules["cupy"]
        self._masked = isinstance(frame, np.ma.MaskedArray)
        self._data = np.asarray(frame) if self.xp is np else frame

    def read(self, position: int) -> Cells:
        values = self._data[:, position]
        if self._masked:
            hidden = np.ma.getmaskarray(self._frame[:, position])
            cells = read_array(
                np.where(hidden, _NONE, values) if values.dtype == object else values
            )
            cells.missing = cells.missing | hidden
            return cells
        # Each later pass over a strided column would pull the whole table through the cache.
        return read_array(self.xp.ascontiguousarray(values), self.xp)

    def _missing(self) -> Any:
        missing = missing_in_array(self._data, self.xp)
        return missing | np.ma.getmaskarray(self._frame) if self._masked else missing

    def gaps(self) -> np.ndarray:
        return self.to_host(self._missing())

    def _floats(self) -> Floats | None:
        if self.xp is not np or self._masked or self._data.dtype != np.float64:
            return None
        return Floats(list(range(self.n_columns)), self._data)

    def _write_floats(
        self, matrix: np.ndarray, written: list[int], changes: dict[int, Change]
    ) -> Any:
        return self._change(matrix.astype(self._dtype_for(changes), copy=False), changes)

    def gap_counts(self) -> np.ndarray:
        if self.floats:
            return self.floats.gap_counts.copy()
        return self.to_host(self._missing().sum(axis=0)).astype(np.int64)

    def _dtype_for(self, changes: dict[int, Change]) -> Any:
        dtype = self._data.dtype
        retyped = [position for position, change in changes.items() if change.retype]
        if retyped and self.xp is not np:
            raise InputError(
                f"column {retyped[0]} was fitted on text or times, which a CuPy array cannot "
                "hold; pass a data frame"
            )
        if retyped:
            return np.dtype(object)
        if dtype.kind in "US":
            return np.result_type(dtype, *(np.array(c.labels).dtype for c in changes.values()))
        return dtype

    def _write(self, changes: dict[int, Change]) -> Any:
        return self._change(self._data.astype(self._dtype_for(changes)), changes)

    def _change(self, filled: Any, changes: dict[int, Change]) -> Any:
        for position, change in changes.items():
            write_array(filled[:, position], change, self.xp)
        if not self._masked:
            return filled
        mask = np.ma.getmaskarray(self._frame).copy()
        mask[:, list(changes)] = False
        return np.ma.MaskedArray(filled, mask, fill_value=self._frame.fill_value)

    def _take(self, rows: np.ndarray) -> Any:
        return self._frame[self.xp.asarray(rows)]

    def _select(self, positions: list[int]) -> Any:
        return self._frame[:, self.xp.asarray(np.array(positions, dtype=np.int64))]

    def _append(self, names: list[Any], flags: list[Any]) -> Any:
        dtype = self._data.dtype if self._data.dtype.kind in "fiub" else np.dtype(object)
        parts = [self._frame.astype(dtype), *(flag.astype(dtype)[:, None] for flag in flags)]
        return (np.ma if self._masked else self.xp).concatenate(parts, axis=1)
