"""Write fills into the workbook that they came from. Only the filled cells change."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from gpuimpute.io import access
from gpuimpute.io.base import Chunk, Writing, changed_rows
from gpuimpute.io.excel.cells import CellStyles, cell_xml
from gpuimpute.io.excel.grid import XlsxGrid
from gpuimpute.io.excel.package import attribute
from gpuimpute.io.excel.reader import WorkbookReader
from gpuimpute.io.excel.worksheet import NewCell
from gpuimpute.progress import warn_caller

_CELLS_SAMPLED = 200  # So many observed cells tell a column's usual style.


def styles_of(grid: XlsxGrid) -> CellStyles:
    path = grid.package.styles_path
    return CellStyles(grid.package.read(path) if path else b"")


def first_free_column(reader: WorkbookReader, grid: XlsxGrid, n_added: int) -> int:
    """Added columns go beside the table, or beyond everything else if something is in the way."""
    sheet, start = grid.sheet, int(reader.table.columns[-1]) + 1
    used = sheet.columns[sheet.has_value | sheet.has_formula]
    return int(used.max()) + 1 if ((used >= start) & (used < start + n_added)).any() else start


class WorkbookPatch:
    """Gathers the new cells chunk by chunk, and then saves the workbook with them."""

    def __init__(self, reader: WorkbookReader, grid: XlsxGrid, writing: Writing) -> None:
        self.reader, self.table, self.grid, self.writing = reader, reader.table, grid, writing
        self.styles = styles_of(grid)
        self.changes: dict[int, dict[int, NewCell]] = defaultdict(dict)
        self._observed = reader.read()
        self._columns: dict[int, _ColumnHabits] = {}

    def write(self, chunk: Chunk, filled: pa.Table) -> None:
        sheet_rows, n_columns = chunk.block.lines - 1, chunk.table.num_columns
        for position in range(n_columns):
            if len(rows := changed_rows(chunk.table[position], filled[position])):
                self._fill(position, sheet_rows[rows].tolist(), filled[position].take(rows))
        added = filled.column_names[n_columns:]
        start = first_free_column(self.reader, self.grid, len(added)) if added else 0
        for column, name in enumerate(added, start):
            cells = dict(zip(sheet_rows.tolist(), map(int, filled[name].to_pylist()), strict=True))
            header = {} if self.table.header_row is None else {self.table.header_row: name}
            for row, value in (header | cells).items():
                self.changes[row][column] = partial(self._cell, value, 0, False)

    def _fill(self, position: int, rows: list[int], fills: pa.ChunkedArray) -> None:
        if position not in self._columns:
            observed = self._observed[position]
            self._columns[position] = _ColumnHabits(self.reader, self.grid, position, observed)
        habits, column = self._columns[position], int(self.table.columns[position])
        for row, value in zip(rows, habits.as_cells(fills), strict=True):
            self.changes[row][column] = partial(
                self._cell, value, habits.style, self.writing.highlight
            )

    def _cell(
        self, value: Any, usual_style: int, highlight: bool, reference: bytes, old_style: int
    ) -> bytes:
        style = self.styles.for_fill(old_style, usual_style)
        style = self.styles.highlighted(style) if highlight else style
        return cell_xml(reference, value, style, self.grid.sheet.prefix, self.grid.package.is_1904)

    def save(self, file: IO[bytes]) -> None:
        package, suffix = self.grid.package, access.suffix(self.writing.url)
        parts = package.retyped(suffix == ".xlsm") if suffix in (".xlsx", ".xlsm") else {}
        if None in parts.values():
            warn_caller("An .xlsx file cannot hold macros. To keep them, name an .xlsm output.")
        if self.changes:
            parts[self.grid.path] = self.grid.sheet.patched(self.changes)
            if package.styles_path:
                parts[package.styles_path] = self.styles.to_xml()
            if package.has_formulas():
                parts |= package.recalculating()
                warn_caller(
                    "Formulas keep their stored values, so one that uses a filled cell is out of "
                    "date until the workbook is recalculated and saved. Excel recalculates on "
                    "opening it. In LibreOffice, press Ctrl+Shift+F9."
                )
        package.save(file, parts)


class _ColumnHabits:
    """How a column's observed cells are stored, which its fills imitate.

    Attributes
    ----------
    style : int
        The commonest cell style.
    is_text : bool
        Most of the cells are text, even if they spell numbers or dates.
    """

    def __init__(
        self, reader: WorkbookReader, grid: XlsxGrid, position: int, observed: pa.ChunkedArray
    ) -> None:
        self.reader, self.position = reader, position
        table, sheet = reader.table, grid.sheet
        rows = np.flatnonzero(observed.is_valid())
        self._originals: dict[str, Any] = {}
        if reader.styles[position].kind == "text":  # A level may be a number among words.
            originals = table.values[rows, position].tolist()
            pairs = zip(observed.drop_null().to_pylist(), originals, strict=True)
            self._originals = {
                k: v for k, v in dict(pairs).items() if isinstance(v, str | float | int)
            }

        rows = rows[:: len(rows) // _CELLS_SAMPLED + 1]
        words = reader.kept_words.get(position, ())
        are_texts = [isinstance(v, str) for v in table.values[rows, position] if v not in words]
        self.is_text = 2 * sum(are_texts) > len(are_texts)
        cells = np.flatnonzero(sheet.columns == table.columns[position])
        sample = cells[np.isin(sheet.rows[cells], table.rows[rows])].tolist()
        styles = Counter(int(attribute(sheet.source_of(cell), b"s") or 0) for cell in sample)
        self.style = max(styles, key=styles.__getitem__, default=0)

    def as_cells(self, fills: pa.ChunkedArray) -> list[Any]:
        style, texts = self.reader.styles[self.position], self.reader.spell(self.position, fills)
        if style.kind == "text":
            return [self._originals.get(text, text) for text in texts.to_pylist()]
        # Parsing the spelled fills rounds them like their column.
        return list((texts if self.is_text else style.parse(texts)).to_pylist())
