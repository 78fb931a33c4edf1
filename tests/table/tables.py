"""Tables with every supported dtype, in every container, and checks that serve all of them."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

LEVELS = ["low", "mid", "high"]


def _times(z, unit):
    return np.datetime64("2021-03-01", unit) + (z * 4e6).astype("m8[s]")


def _levels(z):
    return np.array(LEVELS, dtype=object)[(z * 2.999).astype(int)]


def _objects(values):
    return pd.Series(list(values), dtype=object)


# Each makes a column from z in [0, 1]. Arrow and Polars have a counterpart of all of these.
PORTABLE = {
    "float64": lambda z: z * 10 - 3,
    "float32": lambda z: z.astype(np.float32),
    "Float64": lambda z: pd.array(z, dtype="Float64"),
    "Int8": lambda z: pd.array((z * 255 - 128).astype(int), dtype="Int8"),
    "Int64 past 2**53": lambda z: pd.array((z * 1000).astype(np.int64) + 2**60 + 1),
    "UInt64": lambda z: pd.array(np.uint64(2**64 - 1) - (z * 1000).astype(np.uint64)),
    "boolean": lambda z: pd.array(z > 0.5),
    "zero or one": lambda z: (z > 0.6).astype(float),
    "text": lambda z: pd.Series(_levels(z).tolist()),
    "string": lambda z: pd.array(_levels(z), dtype="string"),
    "object text": lambda z: _objects(_levels(z)),
    "category": lambda z: pd.Categorical(_levels(z), ["unused", *LEVELS]),
    "ordered": lambda z: pd.Categorical(_levels(z), LEVELS, ordered=True),
    "datetime ns": lambda z: _times(z, "ns") + (z * 999).astype("m8[ns]"),
    "datetime ms": lambda z: _times(z, "ms"),
    "zoned": lambda z: pd.to_datetime(_times(z, "us"), utc=True).tz_convert("Europe/Paris"),
    "duration": lambda z: (z * 1e7).astype("m8[ms]"),
    "date": lambda z: _objects(dt.date(2020, 1, 1) + dt.timedelta(int(v * 400)) for v in z),
    "time": lambda z: _objects(dt.time(int(v * 23), 30) for v in z),
    "decimal": lambda z: _objects(Decimal(f"{v * 100:.2f}") for v in z),
    "offset": lambda z: z + 1e12,
    "tiny": lambda z: z * 1e-30,
    "huge": lambda z: (z - 0.5) * 1e300,
}
PANDAS_ONLY = {
    "float16": lambda z: z.astype(np.float16),
    "object float": lambda z: _objects(z.tolist()),
    "object int": lambda z: _objects((z * 50).astype(int).tolist()),
    "object bool": lambda z: _objects((z > 0.5).tolist()),
    "object datetime": lambda z: _objects(_times(z, "s").tolist()),
    "bytes": lambda z: _objects(level.encode() for level in _levels(z)),
    "intervals": lambda z: pd.cut(z, [-1, 0.3, 0.6, 2]),
    "int category": lambda z: pd.Categorical((z * 3).astype(int) * 10),
    "period": lambda z: pd.DatetimeIndex(_times(z, "s")).to_period("M"),
    "sparse": lambda z: pd.arrays.SparseArray(z),
}
CONTAINERS = {
    "pandas": lambda frame: frame,
    "pandas arrow": lambda frame: to_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow": lambda frame: to_arrow(frame),
    "arrow chunks": lambda frame: pa.Table.from_batches(to_arrow(frame).to_batches(7)),
    "arrow batch": lambda frame: to_arrow(frame).to_batches()[0],
    "polars": lambda frame: pl.from_arrow(to_arrow(frame)),
}


def to_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata({"a": "b"})


def hide(series, where):
    if isinstance(series.dtype, pd.SparseDtype):
        return series.sparse.to_dense().mask(where).astype(series.dtype)
    hidden = series.copy()
    hidden[where] = None
    return hidden


def make_frame(makers, n_rows=80, rate=0.2, seed=0):
    """Columns that all follow one hidden variable, and so can be told from each other."""
    rng = np.random.default_rng(seed)
    hidden = rng.random(n_rows)
    columns = {}
    for name, make in makers.items():
        z = np.clip(hidden + rng.normal(0, 0.03, n_rows), 0, 1)
        columns[name] = hide(pd.Series(make(z)), rng.random(n_rows) < rate)
    return pd.DataFrame(columns)


def cells(table):
    """The columns of any container as lists of Python values, with None for a gap."""
    if isinstance(table, pl.DataFrame):
        table = table.to_arrow()
    if isinstance(table, np.ndarray):
        columns = table.T.tolist()
    elif isinstance(table, pd.DataFrame):
        columns = [series.tolist() for _, series in table.items()]
    else:
        columns = [column.to_pylist() for column in table.columns]
    return [[None if pd.isna(value) is True else value for value in c] for c in columns]


def layout(table):
    """Everything about a container but its values."""
    if isinstance(table, np.ndarray):
        return type(table), table.dtype, table.shape
    if isinstance(table, pd.DataFrame):
        dtypes = [(d, list(getattr(d, "categories", ()))) for d in table.dtypes]
        return type(table), dtypes, table.columns.tolist(), table.index.tolist()
    if isinstance(table, pl.DataFrame):
        return type(table), table.schema, table.shape
    return type(table), table.schema, table.schema.metadata, table.shape


def assert_filled(original, filled, left=()):
    """Only gaps changed, to observed levels or within the range; none is left but in ``left``."""
    assert layout(filled) == layout(original)
    for position, (before, after) in enumerate(zip(cells(original), cells(filled), strict=True)):
        if position in left:
            assert after == before
            continue
        observed = [value for value in before if value is not None]
        fills = [new for old, new in zip(before, after, strict=True) if old is None]
        assert [new for old, new in zip(before, after, strict=True) if old is not None] == observed
        assert None not in fills, position
        assert {type(fill) for fill in fills} <= {type(value) for value in observed}, position
        if len(set(observed)) <= 3 and isinstance(observed[0], str | bytes | bool | pd.Interval):
            assert set(fills) <= set(observed), position
        elif fills:
            assert min(observed) <= min(fills) and max(fills) <= max(observed), position
