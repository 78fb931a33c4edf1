"""Excel workbooks. A sheet is typed as a CSV file is, and its fills go back into the workbook."""

from __future__ import annotations

import csv
import datetime as dt
import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import (
    CHUNK_BYTES,
    Chunk,
    Expected,
    Format,
    Planned,
    Write,
    Writing,
    import_extra,
)
from gpuimpute.io.delimited.reader import CsvReader
from gpuimpute.io.options import ReadOptions
from gpuimpute.progress import warn_caller
from gpuimpute.settings import mention

MAX_ROWS, MAX_COLUMNS, MAX_TEXT = 2**20 - 1, 2**14, 2**15 - 1
_DIGITS = 15  # that Excel keeps of a number
_HIGHLIGHT = "FFF2CC"


class WorkbookReader(CsvReader):
    """One sheet. The values of its formulas are those that the workbook has stored."""

    def __init__(self, url: str, label: str, options: ReadOptions, expected: Expected) -> None:
        with access.open_bytes(url) as file:
            self.content, self.label = file.read(), label
        self.has_macros = access.suffix(url) == ".xlsm"
        book = self.load(read_only=True, data_only=True)
        self.sheet = _choose_sheet(book, options.sheet, label)
        self.rows = _values(book[self.sheet])
        written = enumerate(_values(self.load(read_only=True)[self.sheet]))
        self.formulas = [
            (i, j) for i, row in written for j, cell in enumerate(row) if cell != self.rows[i][j]
        ]
        used = [j for row in self.rows for j, cell in enumerate(row) if cell is not None]
        self.first_column, stop = min(used, default=0), max(used, default=-1) + 1
        options = replace(options, sep=",", decimal=options.decimal_mark or ".", encoding="utf-8")
        text = self._as_csv(slice(self.first_column, stop), options.decimal or ".")
        label = f"{label} [{self.sheet}]" if len(book.sheetnames) > 1 else label
        super().__init__(url, label, options, expected, text)
        self._warned = False

    def load(self, **how: bool) -> Any:
        openpyxl = import_extra("openpyxl", "Excel")
        try:
            with warnings.catch_warnings(record=True) as self.lost:
                warnings.simplefilter("always", UserWarning)
                return openpyxl.load_workbook(io.BytesIO(self.content), **how)
        except (KeyError, ValueError, SyntaxError, OSError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{self.label} is not an Excel workbook, or is damaged: {error}"
            ) from error

    def _as_csv(self, columns: slice, decimal: str) -> str:
        """Also note each row's first line, since a cell may hold several."""
        part = [row[columns] for row in self.rows]
        width = max(map(len, part), default=0)
        timed = {
            j
            for row in part
            for j, c in enumerate(row)
            if isinstance(c, dt.datetime) and c.time() != dt.time()
        }
        text = io.StringIO(newline="")
        writer, heights = csv.writer(text, lineterminator="\r\n"), []
        for row in part:
            cells = [_spell(cell, j in timed, decimal) for j, cell in enumerate(row)]
            writer.writerow(cells + [""] * (width - len(cells)) if any(cells) else [])
            heights.append(1 + sum(cell.count("\n") for cell in cells))
        self._lines = np.cumsum([1, *heights])
        return text.getvalue()

    def rows_of(self, chunk: Chunk) -> np.ndarray:
        """Where a chunk's rows are in `rows`."""
        assert chunk.block is not None
        return np.searchsorted(self._lines, chunk.block.lines)

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        rows, columns = np.array(self.formulas, np.int64).reshape(-1, 2).T
        for chunk in super().chunks(n_bytes):
            for j in set(np.unique(columns - self.first_column)) & set(range(len(self.schema))):
                is_formula = np.isin(self.rows_of(chunk), rows[columns == j + self.first_column])
                if (locked := is_formula & np.asarray(chunk.table[int(j)].is_null())).any():
                    chunk.locked[int(j)] = locked
            if chunk.locked and not self._warned:
                self._warned, name = True, self.schema.names[min(chunk.locked)]
                warn_caller(
                    f"Formulas that have no value, as in column {name!r}, are kept and not filled. "
                    "If they should have one, open the workbook in a spreadsheet and save it."
                )
            yield chunk


def _choose_sheet(book: Any, name: str | None, label: str) -> str:
    if name is not None and name not in [sheet.title for sheet in book.worksheets]:
        listed = ", ".join(repr(sheet.title) for sheet in book.worksheets)
        raise InputError(f"{mention('sheet')}: {label} has no sheet {name!r}, only {listed}.")
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    for sheet in visible if name is None else ():
        sheet.reset_dimensions()
        if any(sum(cell is not None for cell in row) > 1 for row in sheet.values):
            return str(sheet.title)
    return name or str(book.worksheets[0].title)


def _values(sheet: Any) -> list[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state them wrongly
    return list(sheet.values)


def _spell(cell: Any, with_clock: bool, decimal: str) -> str:
    if isinstance(cell, dt.datetime):
        return cell.isoformat(" ") if with_clock else cell.date().isoformat()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return "" if cell is None else str(cell).replace("\r", "")


def _put(cell: Any, value: Any) -> Any:
    """Set a cell so that text stays text, and nothing is rounded."""
    is_long = isinstance(value, int | Decimal) and Decimal(f"{value:.{_DIGITS}g}") != value
    if (
        is_long
        or getattr(value, "tzinfo", None)
        or (isinstance(value, dt.date) and value.year < 1900)
    ):
        value = str(value)
    if isinstance(value, str) and len(value) > MAX_TEXT:
        raise InputError(f"A cell has {len(value):,} characters, and Excel holds {MAX_TEXT:,}.")
    try:
        cell.value = None if value != value else value
    except (
        import_extra("openpyxl", "Excel").utils.exceptions.IllegalCharacterError,
        ValueError,
    ) as error:
        raise InputError(f"Excel cannot hold {value!r:.60}. Write CSV or Parquet.") from error
    if isinstance(value, str):
        cell.data_type = "s"
    return cell


def _filled_rows(chunk: Chunk, table: pa.Table, j: int) -> np.ndarray:
    gaps = [column.is_null(nan_is_null=True) for column in (chunk.table[j], table[j])]
    return np.flatnonzero(pc.and_not(*gaps))


@contextmanager
def _write(file: IO[bytes], writing: Writing) -> Iterator[Write]:
    openpyxl, reader = import_extra("openpyxl", "Excel"), writing.reader
    paint = openpyxl.styles.PatternFill("solid", fgColor=_HIGHLIGHT) if writing.highlight else None
    if isinstance(reader, WorkbookReader) and writing.as_typed:
        keep_vba = reader.has_macros and access.suffix(writing.url) == ".xlsm"
        book = reader.load(keep_vba=keep_vba, rich_text=True)
        for lost in reader.lost:
            warn_caller(f"{reader.label}: {lost.message}")
        yield _Patcher(reader, book[reader.sheet], paint).write
    else:
        book = openpyxl.Workbook()
        yield _appender(book.active, paint)
    buffer = io.BytesIO()  # a zip archive needs a file that can seek
    book.save(buffer)
    file.write(buffer.getbuffer())


def _appender(sheet: Any, paint: Any) -> Write:
    n_written = 0

    def write(chunk: Chunk, table: pa.Table) -> None:
        nonlocal n_written
        for j, name in enumerate(table.column_names):
            _put(sheet.cell(1, j + 1), name)
            for row, value in enumerate(table[j].to_pylist(), n_written + 2):
                _put(sheet.cell(row, j + 1), value)
            for row in (
                _filled_rows(chunk, table, j) if paint and j < len(chunk.table.schema) else ()
            ):
                sheet.cell(n_written + 2 + int(row), j + 1).fill = paint
        n_written += len(table)

    return write


class _Patcher:
    """Changes only the gaps that were filled, each in the way of a cell beside it."""

    def __init__(self, reader: WorkbookReader, sheet: Any, paint: Any) -> None:
        self.reader, self.sheet, self.paint = reader, sheet, paint
        self.models: dict[int, Any] = {}  # an observed cell of each column
        self.originals: dict[int, dict[str, Any]] = {}  # what the labels of a column stand for
        for chunk in reader.chunks():
            places = reader.rows_of(chunk)
            for j, column in enumerate(chunk.table.columns):
                known = np.flatnonzero(column.is_valid())
                if len(known) and j not in self.models:
                    self.models[j] = int(places[known[0]])
                if reader.styles[j].kind == "text":
                    cells = (reader.rows[row][reader.first_column + j] for row in places[known])
                    labels = column.drop_null().to_pylist()
                    self.originals.setdefault(j, {}).update(zip(labels, cells, strict=True))

    def write(self, chunk: Chunk, table: pa.Table) -> None:
        reader, places = self.reader, self.reader.rows_of(chunk).tolist()
        for j, name in enumerate(table.column_names):
            at = reader.first_column + j + 1
            if j < len(reader.schema):
                rows = _filled_rows(chunk, table, j)
                for row, value in zip(rows, self._values(j, table[j].take(rows)), strict=True):
                    self._fill(self.sheet.cell(places[row] + 1, at), value, j)
                continue
            if reader.file.header:
                _put(
                    self.sheet.cell(
                        int(np.searchsorted(reader._lines, reader.file.header_line)) + 1, at
                    ),
                    name,
                )
            for row, flag in zip(places, table[j].to_pylist(), strict=True):
                self.sheet.cell(row + 1, at, int(flag))

    def _values(self, j: int, fills: pa.ChunkedArray) -> list[Any]:
        reader = self.reader
        if j in self.originals:
            return [self.originals[j].get(label, label) for label in fills.to_pylist()]
        style, texts = reader.styles[j], reader.styles[j].format(fills.combine_chunks())
        if j in self.models and isinstance(
            reader.rows[self.models[j]][reader.first_column + j], str
        ):
            return list(texts.to_pylist())
        return list(style.parse(texts).to_pylist())  # rounded like the column

    def _fill(self, cell: Any, value: Any, j: int) -> None:
        if type(cell).__name__ == "MergedCell":
            merged = next(
                each for each in self.sheet.merged_cells.ranges if cell.coordinate in each
            )
            raise InputError(f"{self.reader.label}: the cells {merged} are merged. Unmerge them.")
        if cell.number_format == "General" and j in self.models:
            cell.number_format = self.sheet.cell(self.models[j] + 1, cell.column).number_format
        _put(cell, value)
        if self.paint:
            cell.fill = self.paint


def _check(planned: Planned) -> None:
    reader = planned.reader
    import_extra("openpyxl", "Excel")
    if reader.n_rows > MAX_ROWS or len(reader.schema) > MAX_COLUMNS:
        raise InputError(
            f"A sheet holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,} columns, and {reader.label} has "
            f"{reader.n_rows:,} of {len(reader.schema):,}. Write CSV or Parquet."
        )


WORKBOOK = Format("Excel", (".xlsx", ".xlsm"), (b"PK\x03\x04",), WorkbookReader, _write, _check)
