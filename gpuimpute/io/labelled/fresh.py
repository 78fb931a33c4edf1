"""Write a new Stata or SPSS file from any table, with whatever labels its source has."""

from __future__ import annotations

import errno
import io
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.io.base import import_extra
from gpuimpute.io.labelled.reader import (
    LARGEST_EXACT_INTEGER,
    SPSS,
    STATA,
    LabelledReader,
    Program,
    spell_code,
)

_STATA_14 = 14  # It writes format 118, the first in Unicode. Format 119 needs Stata/MP.
_LONGEST_SPSS_TEXT = 32_767
_TIME_FORMATS = {
    "Stata": {"date": "%td", "timestamp": "%tc", "time": "%tcHH:MM:SS"},
    "SPSS": {"date": "DATE11", "timestamp": "DATETIME20", "time": "TIME8", "duration": "DTIME14"},
}


def check_column(program: Program, name: str, column: pa.ChunkedArray) -> None:
    """Refuse a column that the program would round, cut short or has no type for."""
    types = pa.types
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    dtype = column.type
    if types.is_decimal(dtype):
        fits = all(x == type(x)(repr(float(x))) for x in column.drop_null().unique().to_pylist())
    elif types.is_integer(dtype):
        ends = pc.min_max(column).as_py().values()
        fits = all(abs(end or 0) < LARGEST_EXACT_INTEGER for end in ends)
    elif dtype in (pa.string(), pa.large_string(), pa.string_view()):
        longest = pc.max(pc.binary_length(column.cast(pa.large_string()))).as_py() or 0
        fits = program is STATA or longest <= _LONGEST_SPSS_TEXT
    elif types.is_temporal(dtype):
        fits = _time_kind(dtype) in _TIME_FORMATS[program.name]
    else:
        fits = types.is_floating(dtype) or types.is_boolean(dtype) or types.is_null(dtype)
    if not fits:
        raise InputError(f"{program.name} cannot hold column {name!r} exactly. Write Parquet.")


def _time_kind(dtype: pa.DataType) -> str:
    return re.split(r"[\d\[]", str(dtype))[0]


class FreshFile:
    """A table on its way to a new file.

    Parameters
    ----------
    source : LabelledReader or None
        The file that the table's rows came from, once or several times over.

    Attributes
    ----------
    notes : dict
        The arguments of pyreadstat's writer. Most of them map a variable's name to something.
    """

    def __init__(self, program: Program, table: pa.Table, source: LabelledReader | None) -> None:
        self.program, self.source = program, source
        self.notes: dict[str, Any] = defaultdict(dict)
        if program is STATA:
            self.notes["version"] = _STATA_14
        if source is not None:
            self._copy_notes(source)
        columns = {name: self._column(name, table[name]) for name in table.column_names}
        self.frame = pd.DataFrame(columns)

    def _copy_notes(self, source: LabelledReader) -> None:
        meta = source.meta
        self.notes["file_label"] = meta.file_label or ""
        self.notes["column_labels"] = meta.column_names_to_labels
        if source.program is self.program:
            formats = meta.original_variable_types.items()
            # The width of a text follows from its values, which may have grown.
            self.notes["variable_format"] = {
                name: shown for name, shown in formats if shown and not source.is_text(name)
            }
        if source.program is self.program is SPSS:
            self.notes["note"] = meta.notes or None
            self.notes["variable_display_width"] = meta.variable_display_width
            self.notes["variable_measure"] = meta.variable_measure

    def _column(self, name: str, column: pa.ChunkedArray) -> pd.Series:
        source = self.source if self.source and name in self.source.raw else None
        if pa.types.is_temporal(column.type):
            display_format = _TIME_FORMATS[self.program.name][_time_kind(column.type)]
            self.notes["variable_format"].setdefault(name, display_format)
            values = pd.Series(self.program.to_counts(column))
        elif source is not None and self._can_keep_codes(source, name):
            values = source.to_stored(name, column)
            labels = source.value_labels.get(name, {}).items()
            self.notes["variable_value_labels"][name] = {
                code if self.program is SPSS else int(code): label
                for code, label in labels
                if isinstance(code, str) == source.is_text(name)
            }
        else:
            labelled = source.with_labels(pa.table({name: column}))[0] if source else column
            values = _plain(labelled)
        if source is not None:
            values = self._with_missing_codes(source, name, values)
        is_text = pd.api.types.infer_dtype(values) == "string"
        # Both programs take an empty text for a gap, and pyreadstat has no other for a long text.
        has_letters = name in self.notes.get("missing_user_values", ())
        return values.fillna("") if is_text and not has_letters else values

    def _can_keep_codes(self, source: LabelledReader, name: str) -> bool:
        """Stata labels only whole numbers. Other labelled columns are written as their labels."""
        if name not in source.value_labels:
            return False
        if self.program is SPSS:
            return True
        numbers = [code for code in source.value_labels[name] if not isinstance(code, str)]
        return not source.is_text(name) and all(float(code).is_integer() for code in numbers)

    def _with_missing_codes(
        self, source: LabelledReader, name: str, values: pd.Series
    ) -> pd.Series:
        """Give each gap that remains the kind of missing that it had, such as "refused"."""
        stored = source.raw[name]
        stored = stored.where(source.are_missing_codes(name, stored))
        kinds = pd.Series(np.resize(stored.to_numpy(object), len(values))).where(values.isna())
        old_codes = sorted(set(kinds.dropna()))
        if source.program is self.program is SPSS:
            new_codes = old_codes
            self.notes["missing_ranges"][name] = [
                span["lo"] if span["lo"] == span["hi"] else span
                for span in source.meta.missing_ranges.get(name, ())
            ]
        elif not old_codes or values.dtype.kind not in "fi":
            return values
        elif self.program is STATA:
            new_codes = _letters_for(old_codes)
            self.notes["missing_user_values"][name] = sorted(set(new_codes))
        else:
            # SPSS needs numbers that no cell holds: 101, 102 and so on, above single digits.
            first = 10 ** (len(f"{np.nan_to_num(values.abs().max()):.0f}") + 1) + 1
            new_codes = [float(first + k) for k in range(len(old_codes))]
            self.notes["missing_ranges"][name] = [{"lo": new_codes[0], "hi": new_codes[-1]}]
        old_labels = source.value_labels.get(name, {})
        for old, new in zip(old_codes, new_codes, strict=True):
            if old in old_labels or old != new:
                labels = self.notes["variable_value_labels"].setdefault(name, {})
                labels[new] = old_labels.get(old) or spell_code(old)
        renamed = kinds.map(dict(zip(old_codes, new_codes, strict=True)))
        return values.astype(object).where(kinds.isna(), renamed).infer_objects()

    def to_bytes(self) -> bytes:
        """pyreadstat writes only to a path, so the file passes through the temporary folder."""
        library, suffix = import_extra("pyreadstat", self.program.name), self.program.suffix
        failures = (library.ReadstatError, library.PyreadstatError)
        full = OSError(errno.ENOSPC, f"no space is left in {tempfile.gettempdir()} (see TMPDIR)")
        with tempfile.TemporaryDirectory(prefix="gpuimpute-") as folder:
            path = Path(folder, "table")
            try:
                getattr(library, f"write_{suffix}")(self.frame, path, **self.notes)
            except failures as error:
                if "Unable to write" in str(error):
                    raise full from error
                raise InputError(
                    f"{self.program.name} cannot hold this table: {str(error).rstrip('.')}. "
                    "Rename the column, or write CSV or Parquet."
                ) from error
            content = path.read_bytes()
        # pyreadstat does not notice every failed write, so the file must read to its last row.
        try:
            read = getattr(library, f"read_{suffix}")
            last, _ = read(io.BytesIO(content), row_offset=len(self.frame) - 1)
        except failures as error:
            raise full from error
        if len(last) != 1:
            raise full
        return content


def _letters_for(codes: list[Any]) -> list[str]:
    """Stata has 26 kinds of missing. Any further codes share the last."""
    if all(isinstance(code, str) and code.lower() in ascii_lowercase for code in codes):
        return [code.lower() for code in codes]
    return [ascii_lowercase[min(k, 25)] for k in range(len(codes))]


def _plain(column: pa.ChunkedArray) -> pd.Series:
    """A column as numbers or as text, which are all that these programs have."""
    types = pa.types
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    values = column.to_pandas()
    is_number = types.is_decimal(column.type) or types.is_boolean(column.type)
    return values.astype(float) if is_number or types.is_null(column.type) else values
