"""The workbook format. An .xlsx input is patched, and any other table gets a new workbook."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.io.base import Format, Planned, Reader, Write, Writing
from gpuimpute.io.excel.fresh import FreshWorkbook
from gpuimpute.io.excel.grid import XlsxGrid
from gpuimpute.io.excel.patching import WorkbookPatch, first_free_column, styles_of
from gpuimpute.io.excel.reader import WorkbookReader
from gpuimpute.settings import mention

MAX_ROWS, MAX_COLUMNS, MAX_TEXT = 2**20 - 1, 2**14, 2**15 - 1
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"  # An .xlsx file with a password also starts in this way.


def _patchable(reader: Reader) -> tuple[WorkbookReader, XlsxGrid] | None:
    if isinstance(reader, WorkbookReader) and isinstance(reader.table.grid, XlsxGrid):
        return reader, reader.table.grid
    return None


@contextmanager
def _write(file: IO[bytes], writing: Writing) -> Iterator[Write]:
    source = _patchable(writing.reader) if writing.as_typed else None
    book = WorkbookPatch(*source, writing) if source else FreshWorkbook(writing)
    yield book.write
    book.save(file)


def _check(planned: Planned) -> None:
    reader, n_added = planned.reader, 0 if planned.is_mask else len(planned.added())
    source = _patchable(reader) if planned.is_patch else None
    n_rows = reader.n_rows * planned.n_copies
    n_columns = n_added + (first_free_column(*source, n_added) if source else len(reader.schema))
    if n_columns > MAX_COLUMNS or (n_rows > MAX_ROWS and not source):
        raise InputError(
            f"A sheet holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} columns, and the output would "
            f"have {n_rows:,} of {n_columns:,}. Write CSV or Parquet."
        )
    if source and planned.highlight and not styles_of(source[1]).can_highlight:
        raise InputError(
            f"{reader.label} has no styles to add a colour to. Open it in a spreadsheet and save "
            f"it, or leave out {mention('highlight')}."
        )
    for chunk in () if source or planned.is_mask else reader.chunks():
        for name, column in zip(reader.schema.names, chunk.table.columns, strict=True):
            _check_column(name, column)


def _check_column(name: str, column: pa.ChunkedArray) -> None:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    dtype = column.type
    if dtype in (pa.string(), pa.large_string(), pa.string_view()):
        longest = pc.max(pc.utf8_length(column.cast(pa.large_string()))).as_py() or 0
        if longest > MAX_TEXT:
            raise InputError(
                f"A cell of column {name!r} has {longest:,} characters, and Excel holds "
                f"{MAX_TEXT:,}. Write CSV or Parquet."
            )
    elif not (pa.types.is_primitive(dtype) or pa.types.is_decimal(dtype) or dtype == pa.null()):
        raise InputError(f"Column {name!r} is {dtype}, which Excel cannot hold. Write Parquet.")


WORKBOOK = Format(
    "Excel",
    (".xlsx", ".xlsm", ".xls", ".ods"),
    (b"PK\x03\x04", _OLD_WORKBOOK),
    WorkbookReader,
    _write,
    _check,
)
