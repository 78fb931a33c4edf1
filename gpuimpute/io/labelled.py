"""Stata, SPSS and SAS files, whose numbers may have labels, and codes of their own for gaps."""

from __future__ import annotations

import datetime as dt
import io
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import CHUNK_BYTES, Chunk, Format, Reader, Write, Writing, extra
from gpuimpute.io.options import ReadOptions

# With more values than this, a column with labels for only some of them is a quantity.
MOST_CODES = 30
_EXACT = 2**53
_NAMES = {"dta": "Stata", "sav": "SPSS", "sas7bdat": "SAS", "xport": "SAS"}


class LabelledReader(Reader):
    """The whole file, in memory.

    Attributes
    ----------
    raw : DataFrame
        The values as they are stored, with the codes of gaps, and with times as numbers.
    codes : dict
        For each column with value labels, the stored value of each level.
    """

    def __init__(self, kind: str, url: str, label: str, options: ReadOptions, _: object) -> None:
        self.kind, self.label, self.markers = kind, label, Counter()
        with access.open_bytes(url) as file:
            content = file.read()
        # These files name their own encoding, except for old ones.
        given = {} if options.encoding == "utf-8" else {"encoding": options.encoding}
        library = extra("pyreadstat", _NAMES[kind])
        read = partial(getattr(library, f"read_{kind}"), **given)
        try:
            frame, _ = read(io.BytesIO(content))
            keep = {} if kind == "xport" else {"user_missing": True}
            self.raw, self.meta = read(
                io.BytesIO(content), disable_datetime_conversion=True, **keep
            )
        except (library.ReadstatError, library.PyreadstatError, ValueError, OverflowError) as error:
            raise InputError(f"Cannot read {label} as {_NAMES[kind]}: {error}") from error
        self.codes: dict[str, dict[str, Any]] = {}
        self.table = pa.table({name: self._column(name, frame[name]) for name in frame})
        self.schema, self.n_rows = self.table.schema, len(self.table)

    def _column(self, name: str, values: pd.Series) -> pa.Array:
        values = values.mask(values == "")
        own = self.raw[name][values.isna()].dropna()
        self.markers.update({_shown(code): int(n) for code, n in own.value_counts().items()})
        labels, distinct = self.meta.variable_value_labels.get(name, {}), values.dropna().unique()
        n_labelled = sum(code in labels for code in distinct) if labels else 0
        if n_labelled and (n_labelled == len(distinct) or len(distinct) <= MOST_CODES):
            distinct = sorted(distinct)
            levels = [labels.get(code) or _shown(code) for code in distinct]
            repeats = Counter(levels)
            pairs = zip(levels, distinct, strict=True)
            self.codes[name] = {
                level if repeats[level] == 1 else f"{level} ({_shown(code)})": code
                for level, code in pairs
            }
            indices = pa.array(
                pd.Index(distinct).get_indexer(values), pa.int32(), mask=values.isna().to_numpy()
            )
            return pa.DictionaryArray.from_arrays(indices, list(self.codes[name]))
        column = pa.array(values, from_pandas=True)
        if pa.types.is_floating(column.type) and len(distinct):  # SPSS and SAS have no integers
            whole = (distinct == np.rint(distinct)) & (np.abs(distinct) <= _EXACT)
            return column.cast(pa.int64()) if whole.all() else column
        return column

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        step = max(n_bytes // (8 * len(self.schema)), 1)
        return (Chunk(self.table[start : start + step]) for start in range(0, self.n_rows, step))

    def stored(self, name: str, filled: pd.Series) -> pd.Series:
        """The column as it is stored, with the fills in place of their gaps."""
        raw, before = self.raw[name].astype(object), self.table[name].to_pandas()
        fills = filled[before.isna() & filled.notna()]
        if name in self.codes:
            if strangers := set(fills) - set(self.codes[name]):
                raise InputError(f"Column {name!r} has no code for the fill {min(strangers)!r}.")
            fills = fills.astype(object).map(self.codes[name])
        elif pa.types.is_temporal(kind := self.table[name].type) and len(fills):
            # Count from an observed cell, so that no epoch need be known.
            first, is_date = before.first_valid_index(), pa.types.is_date(kind)
            unit = "1D" if is_date and self.kind == "dta" else "1ms" if self.kind == "dta" else "1s"
            steps = [
                (_moment(fill) - _moment(before[first])) / pd.Timedelta(unit).to_pytimedelta()
                for fill in fills
            ]
            fills = pd.Series(steps, fills.index) + raw[first]
        raw[fills.index] = fills.astype(object)
        return raw.infer_objects()


def _moment(time: Any) -> dt.datetime:
    if isinstance(time, dt.time):
        return dt.datetime.combine(dt.date.min, time)
    return time if isinstance(time, dt.datetime) else dt.datetime.combine(time, dt.time())


def _shown(code: Any) -> str:
    return code if isinstance(code, str) else f"{code:.15g}"


def _frame(table: pa.Table, kind: str) -> pd.DataFrame:
    """In the types that these formats have. What they would round is refused."""
    frame = table.to_pandas(ignore_metadata=True)
    for field in table.schema:
        column, types = frame[field.name], pa.types
        if types.is_decimal(field.type):
            exact = column.dropna().map(lambda x: x == type(x)(repr(float(x)))).all()
        else:
            exact = not types.is_integer(field.type) or not (column.abs() >= _EXACT).any()
        if not exact or types.is_duration(field.type) or types.is_nested(field.type):
            raise InputError(
                f"{_NAMES[kind]} cannot hold column {field.name!r} exactly. Write Parquet."
            )
        if (
            types.is_decimal(field.type)
            or types.is_boolean(field.type)
            or types.is_null(field.type)
        ):
            frame[field.name] = column.astype(float)
        elif types.is_dictionary(field.type):
            frame[field.name] = column.astype(object).infer_objects()
        elif getattr(field.type, "tz", None):
            frame[field.name] = column.dt.tz_convert(None)
    return frame


def _save(kind: str, table: pa.Table, reader: Reader | None) -> bytes:
    """`reader` is given if `table` is its own, filled."""
    library, frame, notes = extra("pyreadstat", _NAMES[kind]), _frame(table, kind), {}
    if isinstance(reader, LabelledReader):
        meta = reader.meta
        notes = {"file_label": meta.file_label or "", "column_labels": meta.column_names_to_labels}
        if reader.kind == kind:
            for name in reader.schema.names:
                frame[name] = reader.stored(name, table[name].to_pandas())
            notes |= _own_notes(kind, meta)
        else:
            # Stata labels only whole numbers.
            codes = {
                n: own
                for n, own in reader.codes.items()
                if all(
                    _shown(c).lstrip("-").isdigit() and not isinstance(c, str) for c in own.values()
                )
            }
            frame = frame.assign(
                **{name: frame[name].map(own).astype(float) for name, own in codes.items()}
            )
            notes["variable_value_labels"] = {
                n: {int(c): level for level, c in own.items()} for n, own in codes.items()
            }
    with tempfile.TemporaryDirectory(prefix="gpuimpute-") as folder:
        try:
            getattr(library, f"write_{kind}")(frame, path := Path(folder, "table"), **notes)
        except (library.ReadstatError, library.PyreadstatError) as error:
            raise InputError(f"{_NAMES[kind]} cannot hold this table: {error}") from error
        return path.read_bytes()


def _own_notes(kind: str, meta: Any) -> dict[str, Any]:
    notes = {
        "variable_value_labels": meta.variable_value_labels,
        "variable_format": {n: shown for n, shown in meta.original_variable_types.items() if shown},
    }
    if kind == "dta":
        return notes | {"missing_user_values": meta.missing_user_values}
    ranges = {
        name: [span["lo"] if span["lo"] == span["hi"] else span for span in spans]
        for name, spans in meta.missing_ranges.items()
    }
    return notes | {
        "note": meta.notes or None,
        "missing_ranges": ranges,
        "variable_display_width": meta.variable_display_width,
        "variable_measure": meta.variable_measure,
        "row_compress": True,
    }


@contextmanager
def _write(kind: str, file: IO[bytes], writing: Writing) -> Iterator[Write]:
    tables: list[pa.Table] = []
    yield lambda _, table: tables.append(table)
    whole = pa.concat_tables(tables, promote_options="permissive")
    file.write(_save(kind, whole, writing.reader if writing.as_typed else None))


def _check(kind: str, reader: Reader) -> None:
    """Try the columns' names and types on a few rows."""
    _save(kind, next(reader.chunks(2**16)).table, None)


def _format(kind: str, suffixes: tuple[str, ...], magic: tuple[bytes, ...]) -> Format:
    writer = partial(_write, kind) if kind in ("dta", "sav") else None
    return Format(
        _NAMES[kind], suffixes, magic, partial(LabelledReader, kind), writer, partial(_check, kind)
    )


STATA = _format("dta", (".dta",), (b"<stata_dta>",))
SPSS = _format("sav", (".sav", ".zsav"), (b"$FL2@", b"$FL3@"))
SAS = _format("sas7bdat", (".sas7bdat",), (bytes(12) + b"\xc2\xea\x81\x60",))
SAS_TRANSPORT = _format("xport", (".xpt",), (b"HEADER RECORD***",))
