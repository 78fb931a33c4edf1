"""The XML of one cell, and the styles that cells refer to by number.

In the templates here, "~" stands for the part's namespace prefix, such as "x:", or for nothing.
"""

from __future__ import annotations

import datetime as dt
import math
import re
from decimal import Decimal
from typing import Any
from xml.sax.saxutils import escape

from gpuimpute.io.excel.package import PREFIX, attribute, with_attribute

_DIGITS = 15  # Excel shows no more of a number, and drops the rest when the cell is edited.
_HIGHLIGHT = b"FFFFF2CC"
_GENERAL, _TEXT = b"0", b"49"  # These are the numbers of two of Excel's own formats.
_DAY = dt.timedelta(days=1)
_DAY_ZERO = {False: dt.datetime(1899, 12, 30), True: dt.datetime(1904, 1, 1)}
# Excel takes 1900 for a leap year, so its count of days is one lower before March of that year.
_MARCH_1900 = dt.datetime(1900, 3, 1)
# XML has no way to hold these characters, so Excel writes them as _x0001_. Text that already has
# that form needs its underscore escaped.
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def cell_xml(
    reference: bytes, value: Any, style: int, prefix: bytes = b"", is_1904: bool = False
) -> bytes:
    """A cell. Text is stored in the cell itself, where it can never be taken for a formula."""
    start = b'<%bc r="%b"' % (prefix, reference) + (b' s="%d"' % style if style else b"")
    stored = _as_stored(value, is_1904)
    if isinstance(stored, str):
        text = escape(_UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", stored))
        template = b' t="inlineStr"><~is><~t xml:space="preserve">%b</~t></~is></~c>'
        return start + template.replace(b"~", prefix) % text.encode()
    if isinstance(stored, bool):
        start, stored = start + b' t="b"', int(stored)
    return b"%b><%bv>%r</%bv></%bc>" % (start, prefix, stored, prefix, prefix)


def _as_stored(value: Any, is_1904: bool) -> str | float:
    """A number, or text for whatever a spreadsheet would round or has no type for."""
    if isinstance(value, str | bool):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int | Decimal):
        if Decimal(f"{value:.{_DIGITS}g}") != value:
            return str(value)
        return value if isinstance(value, int) else float(value)
    if isinstance(value, dt.timedelta):
        return value / _DAY
    if isinstance(value, dt.time):
        return (dt.datetime.combine(dt.date.min, value) - dt.datetime.min) / _DAY
    if not isinstance(value, dt.date) or getattr(value, "tzinfo", None):
        return str(value)
    if value.year < (1904 if is_1904 else 1900):
        return str(value)
    time = dt.datetime.fromisoformat(value.isoformat())
    return (time - _DAY_ZERO[is_1904]) / _DAY - (time < _MARCH_1900)


class CellStyles:
    """The list of cell styles in styles.xml. A highlighted cell gets a coloured copy of its own."""

    def __init__(self, xml: bytes) -> None:
        self.xml = xml
        _, _, self._styles = self._list(xml, b"cellXfs", b"xf")
        self._formats = [attribute(style, b"numFmtId") or _GENERAL for style in self._styles]
        self._highlighted: dict[int, int] = {}

    @staticmethod
    def _list(xml: bytes, name: bytes, item: bytes) -> tuple[slice, bytes, list[bytes]]:
        """Where a list lies in the XML, its prefix, and its items."""
        found = re.search(rb"<(%b)%b\b[^>]*>(.*?)</\1%b>" % (PREFIX, name, name), xml, re.S)
        if found is None:
            return slice(0), b"", []
        tag = found[1] + item
        items = re.findall(rb"<%b\b[^>]*?(?:/>|>.*?</%b>)" % (tag, tag), found[2], re.S)
        return slice(*found.span()), found[1], items

    @property
    def can_highlight(self) -> bool:
        return bool(self._styles and self._list(self.xml, b"fills", b"fill")[2])

    def for_fill(self, own: int, usual: int) -> int:
        """A gap keeps its style, unless a date or a number would be shown wrongly in it."""
        if not own or max(own, usual) >= len(self._formats):
            return own or usual
        is_unsuited = self._formats[own] in (_GENERAL, _TEXT)
        return usual if is_unsuited and self._formats[own] != self._formats[usual] else own

    def highlighted(self, style: int) -> int:
        return self._highlighted.setdefault(style, len(self._styles) + len(self._highlighted))

    def to_xml(self) -> bytes:
        """The part, with the styles that `highlighted` has promised."""
        if not self._highlighted:
            return self.xml
        _, prefix, fills = self._list(self.xml, b"fills", b"fill")
        fill = (
            b'<~fill><~patternFill patternType="solid"><~fgColor rgb="%b"/></~patternFill></~fill>'
        )
        xml = self._extended(self.xml, b"fills", b"fill", [fill.replace(b"~", prefix) % _HIGHLIGHT])
        # Each copy points to the new fill. A style number that the file lacks copies the default.
        copies = [self._styles[k if k < len(self._styles) else 0] for k in self._highlighted]
        copies = [with_attribute(copy, b"fillId", b"%d" % len(fills)) for copy in copies]
        copies = [with_attribute(copy, b"applyFill", b"1") for copy in copies]
        return self._extended(xml, b"cellXfs", b"xf", copies)

    def _extended(self, xml: bytes, name: bytes, item: bytes, added: list[bytes]) -> bytes:
        span, _, items = self._list(xml, name, item)
        element = with_attribute(xml[span], b"count", b"%d" % (len(items) + len(added)))
        body, closing = element[: element.rindex(b"</")], element[element.rindex(b"</") :]
        return b"".join([xml[: span.start], body, *added, closing, xml[span.stop :]])
