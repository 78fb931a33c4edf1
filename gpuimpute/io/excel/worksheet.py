"""Find the cells in a worksheet's XML, and replace some of them without touching the rest.

A sheet can have millions of cells, so it is not parsed into a tree. NumPy finds where the tags
start, and only the rows that get a fill are taken apart. Cells that have only a format are skipped.
Rows and columns are counted from 0 here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.io.excel.package import PREFIX, attribute, with_attribute

_REFERENCE = re.compile(rb"\$?([A-Z]{1,3})\$?(\d+)")
_END_OF_NAME = np.frombuffer(b" \t\r\n/>", np.uint8)


class Area(NamedTuple):
    """A rectangle of cells. It includes its last row and column."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def parse(cls, reference: bytes) -> Area:
        """Read a reference such as ``A2:C7``."""
        corners = [
            (int(row) - 1, column_number(name)) for name, row in _REFERENCE.findall(reference)
        ]
        return cls(*corners[0], *corners[-1])

    def contains(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        in_rows = (rows >= self.top) & (rows <= self.bottom)
        return in_rows & (columns >= self.left) & (columns <= self.right)


class NewCell(Protocol):
    def __call__(self, reference: bytes, old_style: int) -> bytes:
        """The XML of a cell, given its name and the style of the cell that it replaces."""


@cache
def column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**k for k, letter in enumerate(letters[::-1])) - 1


@cache
def column_letters(number: int) -> bytes:
    higher, last = divmod(number, 26)
    return (column_letters(higher - 1) if higher else b"") + bytes([ord("A") + last])


def cell_name(row: int, column: int) -> str:
    return f"{column_letters(int(column)).decode()}{row + 1}"


class Worksheet:
    """An index of the n cells that have any content, in the order of the file.

    Attributes
    ----------
    prefix : bytes
        The namespace prefix of the elements, which is usually empty.
    rows, columns : int arrays, (n,)
    has_value, has_formula : bool arrays, (n,)
        A formula's value is the result that the workbook has stored for it.
    """

    def __init__(self, xml: bytes) -> None:
        self.xml = xml
        opening = re.search(rb"<(%b)sheetData\b" % PREFIX, xml)
        if opening is None:
            raise ValueError("a sheet has no sheetData")
        self.prefix = opening[1]
        self._cell = re.compile(
            rb"<%bc(?:\s[^>]*)?(?:(?<=/)>|/>|>.*?</%bc>)" % (2 * (self.prefix,)), re.S
        )
        self._row_closing = b"</%brow>" % self.prefix
        self._end_of_data = max(xml.rfind(b"</%bsheetData>" % self.prefix), opening.end())
        tags = _Tags(xml, opening.end(), self._end_of_data, self.prefix)
        all_rows, all_cells = tags.opening(b"row"), tags.opening(b"c")
        self._all_rows = all_rows

        # A cell with content has a closing tag, and begins at the last opening tag before that.
        closings = tags.closing(b"c")
        used = np.searchsorted(all_cells, closings) - 1
        self._starts, self._ends = all_cells[used], closings + len(b"</%bc>" % self.prefix)
        row_of_cell = np.searchsorted(all_rows, self._starts) - 1
        used_rows, row_index = np.unique(row_of_cell, return_inverse=True)
        self.rows = self._number_rows(all_rows, used_rows)[row_index]
        self.columns = self._number_columns(all_cells, used, all_rows)
        self.has_formula = self._cells_with(tags.opening(b"f"))
        self.has_value = self._cells_with(tags.with_text(b"v")) | self._cells_with(
            tags.with_text(b"t")
        )

    def _cells_with(self, tags: np.ndarray) -> np.ndarray:
        return np.searchsorted(tags, self._ends) > np.searchsorted(tags, self._starts)

    def _stated(self, starts: np.ndarray, pattern: str) -> pa.Array:
        """Part of the ``r`` attribute of the tags at `starts`. It is null where there is none."""
        offsets = pa.py_buffer(np.append(starts, self._end_of_data).astype(np.int64))
        buffers = [None, offsets, pa.py_buffer(self.xml)]
        elements = pa.Array.from_buffers(pa.large_binary(), len(starts), buffers)
        found = pc.extract_regex(elements, rf"""^[^>]*?\sr\s*=\s*["'](?P<r>{pattern})""")
        return pc.struct_field(found, [0])

    def _number_rows(self, all_rows: np.ndarray, used: np.ndarray) -> np.ndarray:
        stated = self._stated(all_rows[used], r"\d+")
        if not stated.null_count:
            return np.asarray(stated.cast(pa.int64())) - 1
        numbers = np.asarray(self._stated(all_rows, r"\d+").cast(pa.int64()).fill_null(0)) - 1
        numbers[0] = max(numbers[0], 0)
        return _count_on(numbers)[used]

    def _number_columns(
        self, all_cells: np.ndarray, used: np.ndarray, all_rows: np.ndarray
    ) -> np.ndarray:
        def stated(starts: np.ndarray) -> np.ndarray:
            letters = self._stated(starts, "[A-Z]{1,3}").fill_null(b"").dictionary_encode()
            numbers = np.array(
                [column_number(each) for each in letters.dictionary.to_pylist()], int
            )
            return numbers[np.asarray(letters.indices)]

        if ((numbers := stated(all_cells[used])) >= 0).all():
            return numbers
        numbers = stated(all_cells)
        starts_row = np.diff(np.searchsorted(all_rows, all_cells), prepend=0) > 0
        return _count_on(np.where(starts_row, np.maximum(numbers, 0), numbers))[used]

    def source_of(self, cell: int) -> bytes:
        """The XML of one cell of the index."""
        return self.xml[self._starts[cell] : self._ends[cell]]

    def text_of(self, cell: int, element: bytes) -> bytes:
        """The text of a cell's value (``v``) or of its formula (``f``)."""
        found = re.search(rb"<%b%b\b[^>]*>([^<]*)" % (self.prefix, element), self.source_of(cell))
        return found[1].strip() if found else b""

    def errors(self) -> Iterator[tuple[int, str]]:
        """The cells that hold an error such as #N/A, each with its text."""
        places = [found.start() for found in re.finditer(rb"""t=["']e["']""", self.xml)]
        for cell in np.flatnonzero(self._cells_with(np.array(places, int))).tolist():
            if attribute(self.source_of(cell), b"t") == b"e":
                yield cell, self.text_of(cell, b"v").decode()

    def merged_areas(self) -> list[Area]:
        tags = re.compile(rb"<%bmergeCell\s[^>]*>" % self.prefix).findall(
            self.xml, self._end_of_data
        )
        return [Area.parse(attribute(tag, b"ref") or b"") for tag in tags]

    def array_areas(self) -> list[Area]:
        """The cells that an array formula computes. Only the first of them holds the formula."""
        pattern = rb"""<%bf\s[^>]*?\bt=["'](?:array|dataTable)[^>]*>""" % self.prefix
        tags = re.findall(pattern, self.xml) if self.has_formula.any() else []
        return [Area.parse(area) for tag in tags if (area := attribute(tag, b"ref"))]

    def only(self, area: Area) -> bytes:
        """The sheet with the cells outside an area emptied."""
        pieces, position = [], 0
        for cell in np.flatnonzero(~area.contains(self.rows, self.columns)).tolist():
            name = cell_name(self.rows[cell], self.columns[cell]).encode()
            pieces += [
                self.xml[position : self._starts[cell]],
                b'<%bc r="%b"/>' % (self.prefix, name),
            ]
            position = self._ends[cell]
        return b"".join([*pieces, self.xml[position:]])

    def patched(self, changes: Mapping[int, Mapping[int, NewCell]]) -> bytes:
        """The sheet with new cells, which are given by row and then by column."""
        row_starts = self._all_rows
        numbers = self._number_rows(row_starts, np.arange(len(row_starts)))
        changed = sorted(changes)
        pieces, position = [], 0
        for row, index in zip(changed, numbers.searchsorted(changed).tolist(), strict=True):
            start = int(row_starts[index]) if index < len(numbers) else self._end_of_data
            if index < len(numbers) and numbers[index] == row:
                end, new = self._patch_row(row, start, changes[row])
            else:  # Below a merged label, a row that has only gaps may have no element.
                end, opening = start, b'<%brow r="%d">' % (self.prefix, row + 1)
                new = opening + self._patch_cells(row, 0, 0, changes[row]) + self._row_closing
            pieces += [self.xml[position:start], new]
            position = end
        last_column = max(map(max, changes.values()))
        return self._enlarged(b"".join([*pieces, self.xml[position:]]), changed[-1], last_column)

    def _patch_row(self, row: int, start: int, changes: Mapping[int, NewCell]) -> tuple[int, bytes]:
        """Return where the row's element ends, and the element that takes its place."""
        inside = self.xml.index(b">", start) + 1
        opening = self.xml[start:inside]
        if opening.endswith(b"/>"):
            opening, last, end = opening[:-2] + b">", inside, inside
        else:
            last = self.xml.index(self._row_closing, inside)
            end = last + len(self._row_closing)
        return end, opening + self._patch_cells(row, inside, last, changes) + self._row_closing

    def _patch_cells(self, row: int, start: int, end: int, changes: Mapping[int, NewCell]) -> bytes:
        """A new cell replaces an old one, or is put between its neighbours."""
        waiting = sorted(changes, reverse=True)
        pieces, copied, column, last_end = [], start, -1, start

        def new(at: int, old_style: int = 0) -> bytes:
            return changes[at](b"%b%d" % (column_letters(at), row + 1), old_style)

        for old in self._cell.finditer(self.xml, self._near(row, waiting[-1], start, end), end):
            name = attribute(old[0], b"r")
            column = column_number(name.rstrip(b"0123456789")) if name else column + 1
            while waiting and waiting[-1] < column:
                pieces += [self.xml[copied : old.start()], new(waiting.pop())]
                copied = old.start()
            if waiting and waiting[-1] == column:
                old_style = int(attribute(old[0], b"s") or 0)
                pieces += [self.xml[copied : old.start()], new(waiting.pop(), old_style)]
                copied = old.end()
            last_end = old.end()
            if not waiting:
                break
        pieces += [self.xml[copied:last_end], *map(new, reversed(waiting))]
        return b"".join([*pieces, self.xml[last_end:end]])

    def _near(self, row: int, column: int, start: int, end: int) -> int:
        """Where a search for a cell can begin: at its left neighbour, if that is found by name."""
        neighbour = b'<%bc r="%b%d"' % (self.prefix, column_letters(max(column - 1, 0)), row + 1)
        return max(self.xml.find(neighbour, start, end), start)

    def _enlarged(self, xml: bytes, last_row: int, last_column: int) -> bytes:
        """Some readers stop at the size that a sheet states, so added cells must be in it."""
        tag = re.compile(rb"<%bdimension\s[^>]*>" % self.prefix).search(xml, 0, self._all_rows[0])
        if tag is None or not _REFERENCE.match(stated := attribute(tag[0], b"ref") or b""):
            return xml
        area = Area.parse(stated)
        if last_row <= area.bottom and last_column <= area.right:
            return xml
        corner = cell_name(max(area.bottom, last_row), max(area.right, last_column))
        wider = f"{cell_name(area.top, area.left)}:{corner}".encode()
        return xml[: tag.start()] + with_attribute(tag[0], b"ref", wider) + xml[tag.end() :]


class _Tags:
    """The places of the tags in a stretch of XML."""

    def __init__(self, xml: bytes, start: int, end: int, prefix: bytes) -> None:
        self.bytes, self.prefix = np.frombuffer(xml, np.uint8), prefix
        self.places = start + np.flatnonzero(self.bytes[start:end] == ord("<"))
        self._first_letters = self.bytes[self.places + 1]

    def _starting_with(self, text: bytes) -> np.ndarray:
        places = self.places[self._first_letters == text[0]]
        for offset, letter in enumerate(text[1:], 2):
            places = places[self.bytes[places + offset] == letter]
        return places

    def opening(self, name: bytes) -> np.ndarray:
        places = self._starting_with(self.prefix + name)
        return places[np.isin(self.bytes[places + 1 + len(self.prefix + name)], _END_OF_NAME)]

    def closing(self, name: bytes) -> np.ndarray:
        return self._starting_with(b"/%b%b>" % (self.prefix, name))

    def with_text(self, name: bytes) -> np.ndarray:
        """The closing tags of the elements that are not empty."""
        places = self.closing(name)
        empty = b"<%b%b>" % (self.prefix, name)
        is_empty = np.ones(len(places), bool)
        for offset, letter in enumerate(empty, -len(empty)):
            is_empty &= self.bytes[places + offset] == letter
        return places[~is_empty]


def _count_on(numbers: np.ndarray) -> np.ndarray:
    """A row or cell may omit its number, which is -1 here. It then follows the one before it."""
    places = np.arange(len(numbers))
    last_stated = np.maximum.accumulate(np.where(numbers >= 0, places, 0))
    return np.asarray(numbers[last_stated] + places - last_stated)
