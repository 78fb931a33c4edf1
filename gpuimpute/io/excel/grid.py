"""The cells of one sheet as Python values, read by calamine.

calamine holds a sheet as a full rectangle, so one cell in the far corner would take 500 GB. A grid
therefore first says where its cells are, and is then asked only for the area of the table.
"""

from __future__ import annotations

import datetime as dt
import io
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.io.access import READ_FAILURES
from gpuimpute.io.base import import_extra, listed
from gpuimpute.io.excel.package import Package, open_archive
from gpuimpute.io.excel.worksheet import Area, Worksheet
from gpuimpute.settings import mention

EMPTY = ""  # This is calamine's value for an empty cell.
_ODS_DURATION = re.compile(r"(-?)PT(\d+)H(\d+)M([\d.]+)S")
_ODS_MERGED_ROWS = re.compile(rb'number-rows-spanned="(?!1")')


class Grid(ABC):
    """One sheet. Rows and columns are counted from 0.

    Attributes
    ----------
    rows, columns : int arrays
        The place of each cell that has a value.
    merged : list of Area
    """

    name: str
    rows: np.ndarray
    columns: np.ndarray
    merged: list[Area]

    @abstractmethod
    def values(self, area: Area) -> np.ndarray:
        """The cells of an area, as a 2-D object array."""

    def formulas(self) -> Iterator[tuple[int, int, bytes]]:
        """The row, column and text of each formula, if the format tells."""
        return iter(())

    def computed(self) -> list[Area]:
        """The areas that array formulas fill."""
        return []


class XlsxGrid(Grid):
    """A sheet of an .xlsx file, which can also be patched."""

    def __init__(self, package: Package, name: str) -> None:
        self.package, self.name, self.path = package, name, package.sheets[name]
        self.sheet = sheet = Worksheet(package.read(self.path))
        self.rows, self.columns = sheet.rows[sheet.has_value], sheet.columns[sheet.has_value]
        self.merged = sheet.merged_areas()

    def values(self, area: Area) -> np.ndarray:
        calamine, sheet = import_extra("python_calamine", "Excel"), self.sheet
        book = calamine.load_workbook(self.package.with_only(self.path, sheet.only(area)))
        values = _values_in(book.get_sheet_by_name(self.name, load_merged_cells=False), area)
        inside = area.contains(sheet.rows, sheet.columns)
        rows, columns = sheet.rows - area.top, sheet.columns - area.left
        for cell, text in sheet.errors():  # calamine gives these as empty cells.
            if inside[cell]:
                values[rows[cell], columns[cell]] = text
        # It also gives midnight for a negative number among dates, which is a code such as -99.
        cells = np.flatnonzero(inside)
        for cell in cells[values[rows[cells], columns[cells]] == dt.time()].tolist():
            if (stored := sheet.text_of(cell, b"v")).startswith(b"-"):
                values[rows[cell], columns[cell]] = float(stored)
        return values

    def formulas(self) -> Iterator[tuple[int, int, bytes]]:
        sheet = self.sheet
        for cell in np.flatnonzero(sheet.has_formula).tolist():
            yield int(sheet.rows[cell]), int(sheet.columns[cell]), sheet.text_of(cell, b"f")

    def computed(self) -> list[Area]:
        return self.sheet.array_areas()


class ForeignGrid(Grid):
    """A sheet of an .xls or .ods file, which is only read."""

    def __init__(self, book: Any, name: str, is_ods: bool) -> None:
        self.name, self._sheet = name, book.get_sheet_by_name(name, load_merged_cells=not is_ods)
        top, left = self._sheet.start or (0, 0)
        found = [
            (row, column)
            for row, cells in enumerate(self._sheet.to_python(), top)
            for column, value in enumerate(cells, left)
            if value != EMPTY
        ]
        self.rows, self.columns = np.array(found, int).reshape(-1, 2).T
        # calamine cannot tell the merged cells of an .ods file.
        corners = () if is_ods else self._sheet.merged_cell_ranges or ()
        self.merged = [Area(*first, *last) for first, last in corners]

    def values(self, area: Area) -> np.ndarray:
        return np.asarray(np.frompyfunc(_ods_duration, 1, 1)(_values_in(self._sheet, area)))


def _ods_duration(value: Any) -> Any:
    """calamine leaves a duration of a day or more as the text that an .ods file stores."""
    if not (isinstance(value, str) and (found := _ODS_DURATION.fullmatch(value))):
        return value
    length = dt.timedelta(hours=int(found[2]), minutes=int(found[3]), seconds=float(found[4]))
    return -length if found[1] else length


def _values_in(sheet: Any, area: Area) -> np.ndarray:
    values = np.full((area.bottom - area.top + 1, area.right - area.left + 1), EMPTY, object)
    top, left = sheet.start or (0, 0)
    first = max(area.left, left)
    for row, cells in enumerate(sheet.to_python(), top):
        if area.top <= row <= area.bottom:
            part = cells[first - left : area.right - left + 1]
            values[row - area.top, first - area.left :][: len(part)] = part
    return values


@contextmanager
def refusing_damage(label: str) -> Iterator[None]:
    """Turn whatever a damaged workbook raises into one message."""
    failures = (LookupError, ValueError, SyntaxError, StopIteration, NotImplementedError)
    calamine = import_extra("python_calamine", "Excel")
    try:
        yield
    except InputError:
        raise
    except (*failures, *READ_FAILURES, calamine.CalamineError) as error:
        if isinstance(error, calamine.PasswordError):
            raise InputError(f"{label} has a password. Save a copy without one.") from error
        raise InputError(
            f"{label} is not an Excel workbook, or is damaged ({error}). "
            "Open it in a spreadsheet, and save the table as .xlsx or CSV."
        ) from error


def open_grid(content: bytes, label: str, wanted: str | None) -> tuple[Grid, bool]:
    """Return the sheet to read, and whether the workbook has others."""
    if is_archive := zipfile.is_zipfile(io.BytesIO(content)):
        archive = open_archive(content, label)
        if "content.xml" not in archive.namelist():
            package = Package(archive)
            names = list(package.sheets)
            grid = _choose(
                lambda name: XlsxGrid(package, name), names, package.visible, wanted, label
            )
            return grid, len(names) > 1
        if _ODS_MERGED_ROWS.search(archive.read("content.xml")):
            raise InputError(
                f"{label} has cells that are merged down a column, which cannot be read from an "
                ".ods file. Save it as .xlsx."
            )
    calamine = import_extra("python_calamine", "Excel")
    book = calamine.load_workbook(io.BytesIO(content))
    sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    names = [each.name for each in sheets]
    visible = [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
    grid = _choose(lambda name: ForeignGrid(book, name, is_archive), names, visible, wanted, label)
    return grid, len(names) > 1


def _choose(
    read: Callable[[str], Grid],
    names: Sequence[str],
    visible: Sequence[str],
    wanted: str | None,
    label: str,
) -> Grid:
    """By default, the first visible sheet that has a row of several cells."""
    if wanted is not None:
        if wanted not in names:
            raise InputError(
                f"{mention('sheet')}: {label} has no sheet {wanted!r}, only {listed(names)}."
            )
        return read(wanted)
    for grid in map(read, visible):
        if len(np.unique(grid.rows)) < len(grid.rows):
            return grid
    return next((grid for grid in map(read, visible) if len(grid.rows)), None) or read(names[0])
