"""cuDF frames. Only the distinct labels of text and categorical columns reach the host.

cuDF cannot make a frame without a GPU, so these calls follow its source and are checked
by `gpuimpute doctor` and the GPU tests, not by the CPU suite.
"""

from typing import Any

import cudf
import cupy
import numpy as np
import pandas as pd

from gpuimpute.table.base import NANOSECONDS, Cells, Change, Table


def _naive(series: Any) -> Any:
    return series.dt.tz_convert(None) if isinstance(series.dtype, pd.DatetimeTZDtype) else series


def _numpy_dtype(series: Any) -> Any:
    return getattr(series.dtype, "numpy_dtype", series.dtype)


def _read(series: Any) -> Cells:
    dtype, missing = series.dtype, series.isna().to_cupy()
    if isinstance(dtype, cudf.CategoricalDtype):
        codes = series.cat.codes.astype("int64").fillna(0).to_cupy()
        return Cells("category", codes, missing, series.cat.categories.to_pandas())
    if isinstance(dtype, cudf.ListDtype | cudf.StructDtype | cudf.IntervalDtype):
        return Cells("unsupported", None, missing)
    if isinstance(dtype, cudf.Decimal32Dtype | cudf.Decimal64Dtype | cudf.Decimal128Dtype):
        return Cells("float", series.astype("float64").fillna(0).to_cupy(), missing)
    if dtype.kind in "fiu":
        values = series.fillna(0).astype(_numpy_dtype(series)).to_cupy()
        return Cells("float" if dtype.kind == "f" else "integer", values, missing)
    if dtype.kind == "b":
        return Cells(
            "boolean", series.fillna(False).astype("int8").to_cupy(), missing, [False, True]
        )
    if dtype.kind in "Mm":
        naive = _naive(series)
        return Cells(
            "datetime" if dtype.kind == "M" else "duration",
            naive.astype("int64").fillna(0).to_cupy(),
            missing,
            tick=NANOSECONDS[np.datetime_data(_numpy_dtype(naive))[0]],
            zone=str(dtype.tz) if naive is not series else None,
        )
    codes, labels = series.factorize(sort=True)
    return Cells("text", cupy.asarray(codes), missing, labels.to_pandas())


def _write(series: Any, change: Change) -> Any:
    """``series`` has a fresh RangeIndex, so that nothing is realigned."""
    spread = cupy.zeros(len(series), dtype=change.values.dtype)
    spread[change.where] = change.values
    if change.labels is None:
        naive = _naive(series)
        filled = naive.fillna(cudf.Series(spread, nan_as_null=False).astype(naive.dtype))
        if naive is series:
            return filled
        return filled.dt.tz_localize("UTC").dt.tz_convert(str(series.dtype.tz))
    values = cudf.from_pandas(pd.Series(change.labels)).take(spread).reset_index(drop=True)
    if change.retype:
        return values
    if isinstance(series.dtype, cudf.CategoricalDtype):
        known = set(series.cat.categories.to_pandas())
        if added := [label for label in change.labels if label not in known]:
            series = series.cat.add_categories(added)
    return series.fillna(values.astype(series.dtype))


class CudfTable(Table):
    """A cudf DataFrame."""

    xp = cupy

    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.shape, list(frame.columns))

    def read(self, position: int) -> Cells:
        return _read(self._frame.iloc[:, position])

    def missing(self, position: int) -> Any:
        return self._frame.iloc[:, position].isna().to_cupy()

    def _write(self, changes: dict[int, Change]) -> Any:
        frame = self._frame.copy(deep=True).reset_index(drop=True)
        for position, change in changes.items():
            frame[self.name_of(position)] = _write(frame.iloc[:, position], change)
        frame.index = self._frame.index
        return frame

    def _take(self, rows: np.ndarray) -> Any:
        return self._frame.take(cupy.asarray(rows))

    def _select(self, positions: list[int]) -> Any:
        return self._frame.iloc[:, positions]

    def _append(self, names: list[Any], flags: list[Any]) -> Any:
        frame = self._frame.copy(deep=True)
        for name, flag in zip(names, flags, strict=True):
            frame[name] = flag
        return frame
