"""Write any table as a new workbook of one sheet.

The libraries for this write numbers with 16 digits, and a float64 needs 17 to stay the same.
"""

from __future__ import annotations

from typing import IO

import pyarrow as pa

from gpuimpute.io import access
from gpuimpute.io.base import Chunk, Writing, changed_rows
from gpuimpute.io.excel.cells import CellStyles, cell_xml
from gpuimpute.io.excel.package import CONTENT_TYPES, MACRO_TYPE, PLAIN_TYPE, save_parts
from gpuimpute.io.excel.worksheet import column_letters

_DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN, _LINKS = (
    f"{_SCHEMAS}/spreadsheetml/2006/main",
    f"{_SCHEMAS}/officeDocument/2006/relationships",
)
_PART_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
# The cell style of each kind of time is its place here, counted from 1.
_TIME_FORMATS = {
    pa.types.is_date: "yyyy\\-mm\\-dd",
    pa.types.is_timestamp: "yyyy\\-mm\\-dd\\ hh:mm:ss",
    pa.types.is_time: "hh:mm:ss",
    pa.types.is_duration: "[h]:mm:ss",
}
_LAST_BUILT_IN_FORMAT = 163
_TIME_WIDTH = 20  # A spreadsheet shows ### for a time that does not fit its column.


class FreshWorkbook:
    """Gathers the rows chunk by chunk, and then saves them."""

    def __init__(self, writing: Writing) -> None:
        self.writing, self.styles = writing, CellStyles(_styles().encode())
        self.rows: list[bytes] = []
        self.widths = ""

    def write(self, chunk: Chunk, table: pa.Table) -> None:
        if not self.rows:
            self._start(table.schema)
        first, cells = len(self.rows) + 1, [list[bytes]() for _ in range(len(table))]
        for position, column in enumerate(table.columns):
            letters, style = column_letters(position), _style_of(column.type)
            filled = self._filled_rows(chunk, table, position) if self.writing.highlight else ()
            for row, value in enumerate(column.to_pylist()):
                if value is not None and value == value:
                    own = self.styles.highlighted(style) if row in filled else style
                    cells[row].append(cell_xml(b"%b%d" % (letters, first + row), value, own))
        self.rows += [_row(first + row, each) for row, each in enumerate(cells)]

    def _start(self, schema: pa.Schema) -> None:
        names = enumerate(schema.names)
        self.rows.append(
            _row(1, [cell_xml(column_letters(k) + b"1", name, 0) for k, name in names])
        )
        times = [number for number, dtype in enumerate(schema.types, 1) if _style_of(dtype)]
        widths = [
            f'<col min="{k}" max="{k}" width="{_TIME_WIDTH}" customWidth="1"/>' for k in times
        ]
        self.widths = f"<cols>{''.join(widths)}</cols>" if widths else ""

    def _filled_rows(self, chunk: Chunk, table: pa.Table, position: int) -> set[int]:
        if position >= chunk.table.num_columns:
            return set()
        before = self.writing.reader.with_labels(chunk.table.select([position]))[0]
        return set(changed_rows(before, table[position]).tolist())

    def save(self, file: IO[bytes]) -> None:
        opening = f'{_DECLARATION}<worksheet xmlns="{_MAIN}">{self.widths}<sheetData>'.encode()
        sheet = b"".join([opening, *self.rows, b"</sheetData></worksheet>"])
        main_type = MACRO_TYPE if access.suffix(self.writing.url) == ".xlsm" else PLAIN_TYPE
        parts = {path: (_DECLARATION + xml).encode() for path, xml in _frame(main_type).items()}
        parts |= {"xl/styles.xml": self.styles.to_xml(), "xl/worksheets/sheet1.xml": sheet}
        save_parts(file, parts.items())


def _row(number: int, cells: list[bytes]) -> bytes:
    return b'<row r="%d">%b</row>' % (number, b"".join(cells))


def _style_of(dtype: pa.DataType) -> int:
    return next((k for k, is_kind in enumerate(_TIME_FORMATS, 1) if is_kind(dtype)), 0)


def _styles() -> str:
    codes = dict(enumerate(_TIME_FORMATS.values(), _LAST_BUILT_IN_FORMAT + 1))
    formats = "".join(f'<numFmt numFmtId="{k}" formatCode="{code}"/>' for k, code in codes.items())
    plain = 'fontId="0" fillId="0" borderId="0"'
    styles = [f'<xf numFmtId="{k}" {plain} xfId="0" applyNumberFormat="1"/>' for k in (0, *codes)]
    return (
        f'{_DECLARATION}<styleSheet xmlns="{_MAIN}">'
        f'<numFmts count="{len(codes)}">{formats}</numFmts>'
        '<fonts count="1"><font><sz val="11"/><name val="Calibri"/></font></fonts>'
        '<fills count="2"><fill><patternFill patternType="none"/></fill>'
        '<fill><patternFill patternType="gray125"/></fill></fills>'
        '<borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>'
        f'<cellStyleXfs count="1"><xf numFmtId="0" {plain}/></cellStyleXfs>'
        f'<cellXfs count="{len(styles)}">{"".join(styles)}</cellXfs>'
        '<cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles>'
        "</styleSheet>"
    )


def _frame(main_type: bytes) -> dict[str, str]:
    """The parts that every workbook needs around its sheet."""

    def links(**targets: str) -> str:
        items = "".join(
            f'<Relationship Id="rId{k}" Type="{_LINKS}/{kind}" Target="{target}"/>'
            for k, (kind, target) in enumerate(targets.items(), 1)
        )
        return (
            f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{items}</Relationships>'
        )

    return {
        CONTENT_TYPES: (
            f'<Types xmlns="{_SCHEMAS}/package/2006/content-types"><Default Extension="rels" '
            'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
            '<Default Extension="xml" ContentType="application/xml"/>'
            f'<Override PartName="/xl/workbook.xml" ContentType="{main_type.decode()}"/>'
            f'<Override PartName="/xl/styles.xml" ContentType="{_PART_TYPE}.styles+xml"/>'
            '<Override PartName="/xl/worksheets/sheet1.xml" '
            f'ContentType="{_PART_TYPE}.worksheet+xml"/></Types>'
        ),
        "_rels/.rels": links(officeDocument="xl/workbook.xml"),
        "xl/workbook.xml": (
            f'<workbook xmlns="{_MAIN}" xmlns:r="{_LINKS}"><sheets>'
            '<sheet name="Sheet" sheetId="1" r:id="rId1"/></sheets></workbook>'
        ),
        "xl/_rels/workbook.xml.rels": links(worksheet="worksheets/sheet1.xml", styles="styles.xml"),
    }
