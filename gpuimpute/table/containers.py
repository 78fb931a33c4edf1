"""Recognise a container. Polars, CuPy and cuDF are imported only if the caller already has."""

import sys
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.table.arrays import ArrayTable
from gpuimpute.table.arrow import ArrowTable
from gpuimpute.table.base import Table
from gpuimpute.table.pandas import PandasTable
from gpuimpute.table.records import RecordsTable, is_records, records_table


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _frame_table(X: Any) -> Table | None:
    if isinstance(X, Table):
        return X
    if isinstance(X, pd.DataFrame):
        return PandasTable(X)
    if is_records(X):
        return records_table(X)
    if isinstance(X, pa.Table | pa.RecordBatch):
        return ArrowTable(X)
    if _is(X, "polars", "DataFrame"):
        from gpuimpute.table.polars import PolarsTable

        return PolarsTable(X)
    if _is(X, "cudf", "DataFrame"):
        from gpuimpute.table.cudf import CudfTable

        return CudfTable(X)
    return None


def _series_table(y: Any) -> Table | None:
    if isinstance(y, pd.Series) or _is(y, "cudf", "Series"):
        return as_table(y.to_frame()).as_vector(lambda frame: frame.iloc[:, 0].rename(y.name))
    if isinstance(y, pd.Index | pd.api.extensions.ExtensionArray):
        return PandasTable(pd.Series(y).to_frame()).as_vector(lambda f: f.iloc[:, 0].array)
    if _is(y, "polars", "Series"):
        return as_table(y.to_frame()).as_vector(lambda frame: frame.to_series())
    if isinstance(y, pa.Array | pa.ChunkedArray):
        holder = pa.RecordBatch if isinstance(y, pa.Array) else pa.Table
        return ArrowTable(holder.from_arrays([y], ["y"])).as_vector(lambda f: f.column(0))
    return None


def _from_lists(X: Any) -> np.ndarray:
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise InputError("the rows differ in length; mark a gap with None or NaN") from error
    if array.dtype.kind in "US":
        return np.array(X, dtype=object)
    numbers = ("floating", "integer", "mixed-integer-float")
    if array.dtype == object and pd.api.types.infer_dtype(array.ravel()) in numbers:
        # Numbers with None for the gaps: floats, unless that would round an integer.
        observed = array[~pd.isna(array)]
        if (np.abs(observed) <= 2**53).all():
            return np.where(pd.isna(array), np.nan, array).astype(np.float64)
    return array


def _as_array(X: Any, name: str) -> Any:
    if hasattr(X, "tocsr"):
        raise InputError(f"{name} is sparse, which is not supported; pass {name}.toarray()")
    if _is(X, "polars", "LazyFrame"):
        raise InputError(f"{name} is a LazyFrame; pass {name}.collect()")
    if _is(X, "dask.dataframe", "DataFrame"):
        # NumPy would gather it whole, and lose its labels and dtypes.
        raise InputError(
            f"{name} is a Dask DataFrame, which only gpuimpute.impute takes; pass {name}.compute()"
        )
    if isinstance(X, list | tuple | range):
        X = _from_lists(X)
    elif not isinstance(X, np.ndarray) and not _is(X, "cupy", "ndarray"):
        if not hasattr(X, "__array__"):
            raise InputError(
                f"{name} is a {type(X).__name__}; pass a pandas, Polars, Arrow or cuDF table, "
                "a NumPy or CuPy array, or a list of rows"
            )
        X = np.asarray(X)
    if X.dtype.kind == "c":
        raise InputError(f"Complex data not supported in {name}; pass real and imaginary parts")
    if X.dtype.kind == "V":
        raise InputError(f"{name} is a structured array; pass pandas.DataFrame({name})")
    return X


def as_table(X: Any) -> Table:
    """Wrap a table of any supported container, without copying it."""
    table = _frame_table(X) or _series_table(X)
    if table is not None:
        return table
    X = _as_array(X, "X")
    if X.ndim != 2:
        raise InputError(
            f"Expected a 2D array, got shape {X.shape}. Reshape your data with X.reshape(-1, 1) "
            "if it is one column, or X.reshape(1, -1) if it is one row"
        )
    return ArrayTable(X)


def as_label_table(y: Any) -> Table:
    """Wrap labels as a one-column table, which is restored to the container of ``y``."""
    table = _frame_table(y) or _series_table(y)
    if table is None:
        y = _as_array(y, "y")
        if y.ndim == 1:
            return ArrayTable(y[:, None]).as_vector(lambda frame: frame[:, 0])
        if y.ndim != 2:
            raise InputError(f"y should be a 1d array, got shape {y.shape}")
        table = ArrayTable(y)
    if table.n_columns != 1:
        raise InputError(f"y should be a 1d array, got {table.n_columns} columns; pass one")
    return table


def is_dask(X: Any) -> bool:
    return type(X).__module__.startswith("dask")


def on_gpu(data: Any) -> bool:
    """Whether `data` is a CuPy array or a cuDF table, without importing either."""
    return hasattr(data, "to_cupy") or hasattr(data, "__cuda_array_interface__")


def to_host(data: Any) -> Any:
    """A NumPy or pandas copy of data that is on a GPU; anything else as it is."""
    if not on_gpu(data):
        return data
    return data.to_pandas() if hasattr(data, "to_pandas") else data.get()


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """Some rows of any container, in that container and on its device."""
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    return X.take(rows) if type(X).__module__.startswith("pyarrow") else X[rows]


def as_host_column(data: Any) -> np.ndarray:
    """The values of a vector in any container, with its gaps as None or NaN."""
    data = to_host(data)
    if type(data).__module__.startswith("pyarrow"):
        data = data.to_pandas()  # Straight to NumPy, a dictionary array's nulls become levels.
    values = np.asarray(data)
    if isinstance(data, np.ma.MaskedArray):
        values = np.where(data.mask, np.array(None), values.astype(object))
    if values.dtype.kind == "U" and isinstance(data, list | tuple):
        # NumPy would turn a NaN among text into the word "nan".
        objects = np.asarray(data, dtype=object)
        values = objects if pd.isna(objects).any() else values
    return values


def as_frame(table: Table, library_name: str, names: list[str]) -> Any:
    """The table as a DataFrame of "pandas" or "polars", with these column names."""
    result, library = table.native, import_module(library_name)
    if isinstance(table, RecordsTable):
        frame = pd.DataFrame([result] if isinstance(result, dict) else result, columns=table.names)
    elif table.names is None:
        frame = pd.DataFrame(table.to_host(result)).infer_objects()
    elif isinstance(result, library.DataFrame):
        frame = result
    else:
        frame = result.to_pandas() if hasattr(result, "to_pandas") else result
    if not isinstance(frame, library.DataFrame):
        frame = library.from_pandas(frame.set_axis(names, axis=1))
    frame.columns = names
    return frame
