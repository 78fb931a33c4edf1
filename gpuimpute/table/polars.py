"""Polars frames, whose columns are read and written as Arrow arrays."""

from typing import Any

import numpy as np
import polars as pl

from gpuimpute.table.arrow import read_arrow, write_arrow
from gpuimpute.table.base import Cells, Change, Table


def _write_series(series: pl.Series, change: Change) -> pl.Series:
    dtype = series.dtype
    if change.retype or dtype == pl.Null:
        return pl.Series(series.name, write_arrow(series.to_arrow(), change))
    if isinstance(dtype, pl.Enum):
        dtype = pl.Enum(list(dict.fromkeys([*dtype.categories, *(change.labels or ())])))
    if isinstance(dtype, pl.Enum | pl.Categorical):
        series = series.cast(pl.String)
    return pl.Series(series.name, write_arrow(series.to_arrow(), change)).cast(dtype)


class PolarsTable(Table):
    """A polars DataFrame."""

    def __init__(self, frame: pl.DataFrame) -> None:
        super().__init__(frame, frame.shape, list(frame.columns))

    def read(self, position: int) -> Cells:
        series = self._frame.to_series(position)
        # Arrow has no type for these.
        if series.dtype == pl.Object or str(series.dtype).endswith("Int128"):
            return Cells("unsupported", None, self.missing(position))
        return read_arrow(series.to_arrow())

    def missing(self, position: int) -> np.ndarray:
        series = self._frame.to_series(position)
        if series.dtype.is_float():
            return np.isnan(series.to_numpy())
        return series.is_null().to_numpy()

    def _write(self, changes: dict[int, Change]) -> Any:
        columns = self._frame.get_columns()
        for position, change in changes.items():
            columns[position] = _write_series(columns[position], change)
        return pl.DataFrame(columns)

    def _take(self, rows: np.ndarray) -> Any:
        return self._frame[rows]

    def _select(self, positions: list[int]) -> Any:
        return pl.DataFrame([self._frame.to_series(position) for position in positions])

    def _append(self, names: list[Any], flags: list[Any]) -> Any:
        return self._frame.hstack([pl.Series(*pair) for pair in zip(names, flags, strict=True)])
