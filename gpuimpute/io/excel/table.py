"""Find the table in a sheet, and spell its cells as text so that they are typed as in a CSV file.

Around a table people put titles, notes, totals and stray cells. They are no part of it, so they are
neither learned from nor filled. A warning names them.
"""

from __future__ import annotations

import csv
import datetime as dt
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.io.delimited.block import TextBlock
from gpuimpute.io.delimited.dialect import (
    HEAD_LINES,
    MOST_NOTES,
    count_footer_lines,
    find_dialect,
    unique_names,
)
from gpuimpute.io.excel.grid import EMPTY, Grid
from gpuimpute.io.excel.worksheet import Area, cell_name, column_letters
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.styles import spell_elapsed

# One or two blank rows often lie between groups of rows. More than that may end the table.
_BLANK_ROWS_BELOW = 3
_FAR_ROWS, _FAR_COLUMNS = 1000, 3
# The table's rectangle is held in memory, so it may not be both large and nearly empty.
_SMALL_AREA, _MOST_AREA_PER_VALUE = 5_000_000, 100
_CHARACTERS_PER_CELL = 4
_MOST_NAMED = 5
_ROWS_SAMPLED = 200
# A mark with exactly three digits after it may only group digits, so it is no evidence.
_FRACTIONS = {
    mark: re.compile(rf"^[^\w{mark}]*\d[^a-zA-Z{mark}]*[{mark}](\d\d?|\d{{4,}})[^\w.,]*$")
    for mark in ".,"
}
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|mean|average)\s*:?")
_AGGREGATE = re.compile(rb"(SUM|SUBTOTAL|AVERAGE|MEDIAN|COUNTA?|MIN|MAX)\((?:\d+,)?([^()]*)\)")
_RANGE = re.compile(rb"\$?([A-Z]+)\$?(\d+):\$?\1\$?(\d+)")


class SheetTable:
    """The table in one sheet, as a `TextSource`.

    Attributes
    ----------
    names : list of str
    header_row : int or None
        The row of the sheet that holds the names, counted from 0.
    rows, columns : int arrays, (n,) and (p,)
        Where the table's rows and columns are in the sheet.
    values : object array, (n, p)
    decimal_mark : str
        The mark with which the numbers are spelled.
    is_formula, is_merged : bool arrays, (n, p)
        No fill can be written to either kind of cell.
    """

    sep = ","

    def __init__(self, grid: Grid, label: str, options: ReadOptions) -> None:
        self.grid, self.label, self.options = grid, label, options
        self._notes: list[str] = []
        area = _table_area(grid, options.skip_rows, label)
        self.values = grid.values(area)
        self.rows = np.arange(area.top, area.bottom + 1)
        self.columns = np.arange(area.left, area.right + 1)
        self._spread_merged_labels()
        self._keep_rows((self.values != EMPTY).any(axis=1))
        if not len(self.rows):
            raise InputError(f"{label} is empty.")
        header = self._take_header()
        self._drop_unnamed_margins(header)
        if header is None:
            self.names = [f"V{position + 1}" for position in range(len(self.columns))]
        else:
            self.names = unique_names([header[column - area.left] for column in self.columns])
        formulas = list(grid.formulas())
        self._note_strays()
        self._drop_notes_and_totals(formulas)
        cells = [Area(row, column, row, column) for row, column, _ in formulas]
        self.is_formula = self._mark([*cells, *grid.computed()])
        self.is_merged = self._mark(grid.merged)
        self.decimal_mark = options.decimal_mark or self._typed_decimal_mark()
        self._texts = [_spell_column(column, self.decimal_mark) for column in self.values.T]

    def _keep_rows(self, kept: np.ndarray | slice) -> None:
        self.rows, self.values = self.rows[kept], self.values[kept]

    def _within(self, area: Area) -> tuple[slice, slice]:
        rows = self.rows.searchsorted([area.top, area.bottom + 1])
        return slice(*rows), slice(*self.columns.searchsorted([area.left, area.right + 1]))

    def _mark(self, areas: Sequence[Area]) -> np.ndarray:
        marked = np.zeros(self.values.shape, bool)
        for area in areas:
            marked[self._within(area)] = True
        return marked

    def _spread_merged_labels(self) -> None:
        """A cell that is merged down a column holds for each of its rows."""
        for area in self.grid.merged:
            rows, columns = self._within(area)
            # A title or a note is often merged both ways, and is no label.
            is_label = area.bottom > area.top and area.left == area.right
            if is_label and (cells := self.values[rows, columns]).size:
                cells[:, 0] = cells[0, 0]

    def _as_lines(self, rows: slice) -> list[tuple[int, str]]:
        """Some rows as lines of CSV, each with its index. A blank line stands for blank rows."""
        lines = []
        for index in range(len(self.rows))[rows]:
            if index and self.rows[index] > self.rows[index - 1] + 1:
                lines.append((index, ""))
            line = io.StringIO()
            cells = (" ".join(text.split()) for text in _spell(self.values[index], "."))
            csv.writer(line, lineterminator="").writerow(cells)
            lines.append((index, line.getvalue()))
        return lines

    def _take_header(self) -> list[str] | None:
        """Remove the title and the header from the rows, and return the header's cells."""
        self.header_row: int | None = None
        self._first_row = int(self.rows[0])
        if not self.options.header:
            return None
        head, titled = self._as_lines(slice(HEAD_LINES)), not self.options.skip_rows
        dialect = find_dialect(
            [f"{line}\n" for _, line in head], ",", titled=titled, label=self.label
        )
        index = head[min(dialect.n_above, len(head) - 1)][0]
        header = _spell(self.values[index], ".")
        self.header_row = self._first_row = int(self.rows[index])
        self._keep_rows(self.rows >= self.header_row + self.options.header_rows)
        return header

    def _drop_unnamed_margins(self, header: list[str] | None) -> None:
        """A column at either side that has no name and few cells holds remarks."""
        if header is None:
            return
        is_full = 2 * (self.values != EMPTY).sum(axis=0) >= max(len(self.rows), 1)
        is_named = np.array([bool(name.strip()) for name in header])
        for area in self.grid.merged:  # A heading may be merged across several columns.
            if area.top <= self._first_row <= area.bottom:
                is_named[self._within(area)[1]] = True
        if len(real := np.flatnonzero(is_named | is_full)):
            kept = slice(real[0], real[-1] + 1)
            self.columns, self.values = self.columns[kept], self.values[:, kept]
            self._keep_rows((self.values != EMPTY).any(axis=1))

    def _note_strays(self) -> None:
        rows, columns = self.grid.rows, self.grid.columns
        last_row = self.rows[-1] if len(self.rows) else self._first_row
        table = Area(self._first_row, self.columns[0], last_row, self.columns[-1])
        strays = np.flatnonzero((rows >= self._first_row) & ~table.contains(rows, columns))
        if len(strays):
            named = [cell_name(rows[cell], columns[cell]) for cell in strays[:_MOST_NAMED]]
            self._notes.append(
                f"{len(strays):,} cell(s) of {self.label} lie apart from the table, and are not "
                f"read: {_and_so_on(named, len(strays))}."
            )

    def _drop_notes_and_totals(self, formulas: list[tuple[int, int, bytes]]) -> None:
        if len(self.columns) > 1:
            last = self._as_lines(slice(-MOST_NOTES - 1, None))
            if n_notes := count_footer_lines([line.rstrip(",") for _, line in last], ","):
                index, line = last[-n_notes]
                note = line.rstrip(",")[:60]
                self._notes.append(
                    f"The notes below the table, from {note!r}, are not read as rows."
                )
                self._keep_rows(slice(index))
        is_total = np.isin(self.rows, self._rows_of_aggregates(formulas))
        for index in reversed(range(1, len(self.rows))):
            if not (is_total[index] or self._is_named_total(index)):
                break
            is_total[index] = True
        if len(totals := self.rows[is_total]):
            named = _and_so_on([str(row + 1) for row in totals[:_MOST_NAMED]], len(totals))
            self._notes.append(f"Totals are not read as data: row(s) {named} of {self.label}.")
            self._keep_rows(~is_total)

    def _rows_of_aggregates(self, formulas: list[tuple[int, int, bytes]]) -> list[int]:
        """The rows in which a formula sums up the cells above it."""
        found = set()
        for row, column, text in formulas:
            if not (call := _AGGREGATE.fullmatch(text)):
                continue
            function, cells = call[1], _RANGE.fullmatch(call[2])
            if cells and cells[1] == column_letters(column) and int(cells[3]) <= row:
                # The mean of a few cells may be someone's own fill, and not a summary.
                spans_table = 2 * (int(cells[3]) - int(cells[2]) + 1) > len(self.rows)
                is_aggregate = function.startswith(b"SU") or spans_table
            else:  # The totals row of an Excel table names its column, as in SUBTOTAL(109,[mass]).
                is_aggregate = function == b"SUBTOTAL" and call[2].endswith(b"]")
            if is_aggregate:
                found.add(row)
        return list(found) if 2 * len(found) <= len(self.rows) else []

    def _is_named_total(self, index: int) -> bool:
        """A label that also occurs higher up is a level, as in Male, Female and Total."""
        position = int(np.argmax(self.values[index] != EMPTY))
        label = self.values[index, position]
        if not (isinstance(label, str) and _TOTAL.fullmatch(label.strip())):
            return False
        return not (self.values[:index, position] == label).any()

    def _typed_decimal_mark(self) -> str:
        """A number has no mark of its own in a sheet. One that was pasted in as text has."""
        sample = self.values[:: len(self.rows) // _ROWS_SAMPLED + 1]
        texts = [cell.strip() for cell in sample.ravel() if isinstance(cell, str)]
        n_commas, n_points = (sum(map(bool, map(_FRACTIONS[mark].search, texts))) for mark in ",.")
        return "," if n_commas > n_points else "."

    def blocks(self, n_characters: int) -> Iterator[TextBlock]:
        step = max(n_characters // (_CHARACTERS_PER_CELL * len(self.names)), 1)
        for start in range(0, len(self.rows), step):
            cells = [column.slice(start, step) for column in self._texts]
            yield TextBlock(self.rows[start : start + step] + 1, cells)

    def doubts(self) -> Iterator[str]:
        return iter(self._notes)


def _and_so_on(named: list[str], n_all: int) -> str:
    return ", ".join(named) + (f" and {n_all - len(named):,} more" if n_all > len(named) else "")


def _occupied(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The places of the values, and of the cells that a merged label covers."""
    rows, columns = [grid.rows], [grid.columns]
    for area in grid.merged:
        if area.left == area.right and area.bottom - area.top < _FAR_ROWS:
            rows.append(np.arange(area.top + 1, area.bottom + 1))
            columns.append(np.full(area.bottom - area.top, area.left))
    return np.concatenate(rows), np.concatenate(columns)


def _table_area(grid: Grid, skip_rows: int, label: str) -> Area:
    """The rectangle around a sheet's values, without those that lie apart from the rest."""
    rows, columns = _occupied(grid)
    rows, columns = rows[rows >= skip_rows], columns[rows >= skip_rows]
    if not len(rows):
        raise InputError(f"{label} is empty.")
    is_above = rows <= _last_row(rows)
    rows, columns = rows[is_above], columns[is_above]
    left, right = _first_and_last_column(rows, columns)
    rows = rows[(columns >= left) & (columns <= right)]
    area = Area(int(rows.min()), left, int(rows.max()), right)
    size = (area.bottom - area.top + 1) * (right - left + 1)
    if size > max(_SMALL_AREA, _MOST_AREA_PER_VALUE * len(rows)):
        raise InputError(
            f"The {len(rows):,} values of {label} are scattered from {cell_name(area.top, left)} "
            f"to {cell_name(area.bottom, right)}. Move the table to a sheet of its own."
        )
    return area


def _runs(used: np.ndarray, n_blank: int) -> list[slice]:
    """Split sorted numbers wherever `n_blank` or more of them are left out."""
    starts = [0, *(np.flatnonzero(np.diff(used) > n_blank) + 1).tolist()]
    return list(map(slice, starts, [*starts[1:], len(used)]))


def _last_row(rows: np.ndarray) -> int:
    """Rows below a blank stretch belong to the table unless they are narrow, or few and far off."""
    used, widths = np.unique(rows, return_counts=True)
    runs = _runs(used, _BLANK_ROWS_BELOW)
    main = max(runs, key=lambda run: widths[run].sum())
    while (run := runs.pop()) != main:
        is_far = used[run.start] - used[run.start - 1] > _FAR_ROWS and len(used[run]) <= MOST_NOTES
        if 2 * widths[run].max() > widths[main].max() and not is_far:
            break
    return int(used[run][-1])


def _first_and_last_column(rows: np.ndarray, columns: np.ndarray) -> tuple[int, int]:
    """Columns beyond a blank one belong to the table if they run down it as its own do."""
    used, heights = np.unique(columns, return_counts=True)
    runs = _runs(used, 1)
    main = max(runs, key=lambda run: heights[run].sum())
    lowest = np.zeros(used[-1] + 1, int)
    np.maximum.at(lowest, columns, rows)
    middle = (rows.min() + lowest[used[main]].max()) / 2

    def belongs(run: slice, n_blank: int) -> bool:
        is_full = 2 * heights[run].max() > heights[main].max()
        is_sparse_data = heights[run].max() > 1 and lowest[used[run]].max() > middle
        return bool(is_full or (is_sparse_data and n_blank <= _FAR_COLUMNS))

    while runs[-1] != main and not belongs(runs[-1], used[runs[-1]][0] - used[runs[-2]][-1] - 1):
        runs.pop()
    while runs[0] != main and not belongs(runs[0], used[runs[1]][0] - used[runs[0]][-1] - 1):
        runs.pop(0)
    return int(used[runs[0]][0]), int(used[runs[-1]][-1])


def _spell_column(values: np.ndarray, decimal: str) -> pa.Array:
    """`_spell` for a long column. Arrow is quicker for the numbers that need no exponent."""
    is_float = np.frompyfunc(type, 1, 1)(values) == np.array(float, object)
    numbers = np.where(is_float, values, 0.0).astype(np.float64)
    is_plain = is_float & (np.abs(numbers) >= 1e-4) & (np.abs(numbers) < 1e9)
    texts = pc.replace_substring(pa.array(numbers).cast(pa.string()), ".", decimal)
    others = pa.array(_spell(values[~is_plain], decimal), pa.string())
    return pc.replace_with_mask(texts, ~is_plain, others)


def _spell(values: np.ndarray, decimal: str) -> list[str]:
    """The cells of a column as text, with every digit that they have."""
    cells: list[Any] = values.tolist()
    has_clock_times = dt.time in set(map(type, cells))

    def spell(value: Any) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", decimal)
        if has_clock_times and isinstance(value, dt.date) and value.year in (1900, 1904):
            # 25:00 in the format of a clock comes as 01:00 on the first day of the calendar.
            day_zero = dt.datetime(1899, 12, 31) if value.year == 1900 else dt.datetime(1904, 1, 1)
            value = dt.datetime.fromisoformat(value.isoformat()) - day_zero
        if isinstance(value, dt.timedelta):
            return spell_elapsed(value // dt.timedelta(microseconds=1)).removesuffix(".000000")
        return str(value).replace("\r", "")

    return [cell if type(cell) is str and "\r" not in cell else spell(cell) for cell in cells]
