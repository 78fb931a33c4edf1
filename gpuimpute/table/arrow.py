"""Arrow tables, and the Arrow columns inside Polars and pandas."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.table.base import NANOSECONDS, Cells, Change, Floats, Table


def _is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def _is_bytes(dtype: pa.DataType) -> bool:
    return dtype in (pa.binary(), pa.large_binary(), pa.binary_view())


def _computable(column: Any) -> pa.Array:
    """One chunk, in a type that Arrow's kernels accept and whose offsets cannot overflow."""
    dtype = column.type
    if _is_text(dtype):
        column = column.cast(pa.large_string())
    elif _is_bytes(dtype):
        column = column.cast(pa.large_binary())
    elif pa.types.is_float16(dtype):
        column = column.cast(pa.float32())
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _ticks(dtype: pa.DataType) -> pa.DataType:
    return pa.int32() if dtype.bit_width == 32 else pa.int64()


def _numpy(array: pa.Array) -> np.ndarray:
    return (array.fill_null(0) if array.null_count else array).to_numpy(zero_copy_only=False)


def missing_in_arrow(column: Any) -> np.ndarray:
    if pa.types.is_dictionary(column.type):
        return read_arrow(column).missing
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    return pc.is_null(column, nan_is_null=True).to_numpy(zero_copy_only=False)


def read_arrow(column: Any) -> Cells:
    """Read an Array or ChunkedArray. Both null and NaN are gaps."""
    dtype, types = column.type, pa.types
    array = _computable(column)
    if types.is_dictionary(dtype):
        codes, missing = _numpy(array.indices), missing_in_arrow(array.indices)
        if len(array.dictionary):
            missing = missing | missing_in_arrow(array.dictionary)[codes]
        return Cells("category", codes, missing, array.dictionary)
    missing = missing_in_arrow(array)
    if types.is_floating(dtype):
        return Cells("float", array.to_numpy(zero_copy_only=False), missing)
    if types.is_decimal(dtype):
        # Through text, which rounds correctly; Arrow's direct cast can be off in the last place.
        return Cells("float", _numpy(array.cast(pa.string()).cast(pa.float64())), missing)
    if types.is_integer(dtype):
        return Cells("integer", _numpy(array), missing)
    if types.is_boolean(dtype):
        return Cells("boolean", _numpy(array.cast(pa.int8())), missing, [False, True])
    if _is_text(dtype) or _is_bytes(dtype):
        encoded = array.dictionary_encode()
        return Cells("text", _numpy(encoded.indices), missing, encoded.dictionary)
    if types.is_null(dtype):
        return Cells("text", np.zeros(len(array), np.int8), missing)
    if types.is_date(dtype):
        kind, unit = "datetime", "D" if types.is_date32(dtype) else "ms"
    elif types.is_timestamp(dtype):
        kind, unit = "datetime", dtype.unit
    elif types.is_duration(dtype):
        kind, unit = "duration", dtype.unit
    elif types.is_time(dtype):
        kind, unit = "time", dtype.unit
    else:
        return Cells("unsupported", None, missing)
    ticks = _numpy(array.view(_ticks(dtype))).astype(np.int64, copy=False)
    return Cells(kind, ticks, missing, tick=NANOSECONDS[unit], zone=getattr(dtype, "tz", None))


def arrow_values(change: Change, dtype: pa.DataType) -> pa.Array:
    """The values of a change in a type that is not a dictionary."""
    if change.labels is not None:
        return pa.array(change.labels).cast(dtype).take(change.values)
    values = pa.array(change.values)
    if pa.types.is_temporal(dtype):
        return values.cast(_ticks(dtype)).view(dtype)
    return values.cast(dtype)


def write_arrow(column: Any, change: Change) -> pa.Array:
    """A new array, of the type of ``column`` if that can hold the change."""
    dtype = column.type
    if change.retype or pa.types.is_null(dtype):
        # Through pandas, which keeps the nanoseconds of a Timestamp.
        return _computable(pa.array(pd.Series(change.labels))).take(change.values)
    array = _computable(column)
    if pa.types.is_dictionary(dtype):
        return _write_dictionary(array, change)
    values = arrow_values(change, array.type)
    # replace_with_mask lacks some types, such as durations; take has them all.
    source = np.arange(len(array))
    source[change.where] = np.arange(len(array), len(array) + len(values))
    return pa.concat_arrays([array, values]).take(source).cast(dtype)


def _write_dictionary(array: pa.DictionaryArray, change: Change) -> pa.DictionaryArray:
    assert change.labels is not None
    known = array.dictionary.to_pylist()
    code_of = {label: code for code, label in enumerate(known)}
    added = [label for label in change.labels if label not in code_of]
    code_of.update((label, len(known) + i) for i, label in enumerate(added))
    dictionary = array.dictionary
    if added and known:
        dictionary = pa.concat_arrays([dictionary, pa.array(added).cast(dictionary.type)])
    elif added:
        dictionary = pa.array(added)
    codes = _numpy(array.indices).astype(np.int64)
    codes[change.where] = np.array([code_of[label] for label in change.labels])[change.values]
    index_type = array.type.index_type
    if len(dictionary) - 1 > np.iinfo(index_type.to_pandas_dtype()).max:
        index_type = pa.int32()
    indices = pa.array(codes, index_type)
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=array.type.ordered)


class ArrowTable(Table):
    """A pyarrow Table or RecordBatch."""

    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.shape, list(frame.schema.names))

    def read(self, position: int) -> Cells:
        return read_arrow(self._frame.column(position))

    def missing(self, position: int) -> np.ndarray:
        return missing_in_arrow(self._frame.column(position))

    def _build(self, columns: list[Any], fields: list[pa.Field]) -> Any:
        schema = pa.schema(fields, self._frame.schema.metadata)
        return type(self._frame).from_arrays(columns, schema=schema)

    def _floats(self) -> Floats:
        positions = [at for at, kind in enumerate(self._frame.schema.types) if kind == pa.float64()]
        matrix = np.empty((self.n_rows, len(positions)), order="F")
        for place, position in enumerate(positions):
            matrix[:, place] = self._frame.column(position).to_numpy(zero_copy_only=False)
        return Floats(positions, matrix)

    def _write_floats(
        self, matrix: np.ndarray, written: list[int], changes: dict[int, Change]
    ) -> Any:
        assert self.floats is not None
        columns = list(self._frame.columns)
        for position in written:
            columns[position] = pa.array(matrix[:, self.floats.places[position]])
        return self._like(self._build(columns, list(self._frame.schema)))._write(changes)

    def _write(self, changes: dict[int, Change]) -> Any:
        columns, fields = list(self._frame.columns), list(self._frame.schema)
        for position, change in changes.items():
            columns[position] = write_arrow(columns[position], change)
            fields[position] = fields[position].with_type(columns[position].type)
        return self._build(columns, fields)

    def _take(self, rows: np.ndarray) -> Any:
        views = (pa.string_view(), pa.binary_view())
        columns = [
            _computable(c).take(rows).cast(c.type) if c.type in views else c.take(rows)
            for c in self._frame.columns
        ]
        return self._build(columns, list(self._frame.schema))

    def _select(self, positions: list[int]) -> Any:
        return self._frame.select(positions)

    def _append(self, names: list[Any], flags: list[Any]) -> Any:
        columns = [*self._frame.columns, *map(pa.array, flags)]
        fields = [*self._frame.schema, *(pa.field(name, pa.bool_()) for name in names)]
        return self._build(columns, fields)
