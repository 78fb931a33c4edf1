"""Write fills into the bytes of a Stata file, and copy all the rest.

A .dta file has a header, several arrays with one entry for each variable, and then one record of
fixed width for each row. Its version, storage types, notes and value labels survive because
they are never rebuilt. Stata's ``help dta`` describes the format.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

OLDEST_VERSION = 110  # This is Stata 7's, which R's foreign package writes.
_FIRST_TAGGED_VERSION = 117
_LONGEST_FIXED_TEXT = 2045
_STRL = "V8"  # A long text is a reference into a section of its own.
_NUMBERS = ("i1", "i2", "i4", "f4", "f8")
# The least and greatest value of each type. Greater values are the missing codes.
_RANGES = {
    "i1": (-127, 100),
    "i2": (-32_767, 32_740),
    "i4": (-2_147_483_647, 2_147_483_620),
    "f4": (-1.70141173319e38, 1.70141173319e38),
}
_ARRAYS = ("varnames", "formats", "value_label_names", "variable_labels")
_SECTIONS = ("variable_types", "varnames", "sortlist", *_ARRAYS[1:], "characteristics", "data")


def version_of(content: bytes) -> int:
    start = len(b"<stata_dta><header><release>")
    return int(content[start : start + 3]) if content.startswith(b"<stata_dta>") else content[0]


@dataclass
class StataFile:
    """A .dta file taken apart just far enough to change its cells and to add variables.

    Attributes
    ----------
    order : str
        NumPy's mark for the byte order.
    sections : dict of bytes
        The parts of the file by Stata's names for them, without their tags. "header" is all that
        comes before the map, and "tail" all that follows the data and the long texts.
    columns : list of arrays, (n_rows,) each
        The cells of each variable, in its storage type.
    new_texts : dict
        The long texts that have been added, by row and variable, each counted from 1.
    """

    version: int
    order: str
    encoding: str
    sections: dict[str, bytes] = field(default_factory=dict)
    columns: list[np.ndarray] = field(default_factory=list)
    new_texts: dict[tuple[int, int], bytes] = field(default_factory=dict)

    @classmethod
    def parse(cls, content: bytes, shape: tuple[int, int], old_encoding: str) -> StataFile:
        """`old_encoding` is for versions before 118, which do not use UTF-8."""
        version, (n_rows, n_variables) = version_of(content), shape
        is_tagged = version >= _FIRST_TAGGED_VERSION
        is_big_endian = b"<byteorder>MSF" in content[:60] if is_tagged else content[1] == 1
        encoding = "utf-8" if version >= 118 else old_encoding
        file = cls(version, ">" if is_big_endian else "<", encoding)
        if is_tagged:
            file._split_tagged(content)
        else:
            file._split_plain(content, n_variables)
        codes = np.frombuffer(file.sections["variable_types"], file._type_code).tolist()
        record = np.dtype([("", file.order + file._type_of(code)) for code in codes])
        data = file.sections.pop("data")
        records = np.frombuffer(data, record, n_rows)
        file.columns = [records[name].copy() for name in record.names or ()]
        file.sections.setdefault("tail", data[records.nbytes :])
        return file

    def _split_tagged(self, content: bytes) -> None:
        start = content.index(b"</header><map>") + len(b"</header>")
        offsets = struct.unpack_from(f"{self.order}14Q", content, start + len(b"<map>"))
        self.sections["header"] = content[:start]
        # Some programs write a wrong map, so each section is found by its closing tag.
        position = content.index(b"<variable_types>", start)
        for name in _SECTIONS:
            position += len(name) + 2
            closing = f"</{name}>".encode()
            if name == "data":
                end = content.rindex(b"</data><strls>", position, offsets[11] or None)
            else:
                end = content.index(closing, position)
            self.sections[name], position = content[position:end], end + len(closing)
        end = content.rindex(b"</strls><value_labels>")
        self.sections["strls"] = content[position + len(b"<strls>") : end]
        self.sections["tail"] = content[end + len(b"</strls>") :]

    def _split_plain(self, content: bytes, n_variables: int) -> None:
        sizes = {"header": 109, "variable_types": n_variables, "sortlist": 2 * (n_variables + 1)}
        sizes |= {name: width * n_variables for name, width in self._widths.items()}
        position = 0
        for name in ("header", *_SECTIONS[:-2]):
            self.sections[name] = content[position : position + sizes[name]]
            position += sizes[name]
        start, kind = position, 1
        while kind:  # Each characteristic has a kind and a length. The kind 0 ends the list.
            kind, length = struct.unpack_from(f"{self.order}Bi", content, position)
            position += 5 + length
        self.sections["characteristics"] = content[start:position]
        self.sections["data"] = content[position:]

    @property
    def _is_tagged(self) -> bool:
        return self.version >= _FIRST_TAGGED_VERSION

    @property
    def _widths(self) -> dict[str, int]:
        """The bytes that each variable has in each of the arrays."""
        if self.version >= 118:
            return dict(zip(_ARRAYS, (129, 57, 129, 321), strict=True))
        return dict(zip(_ARRAYS, (33, 49 if self.version >= 114 else 12, 33, 81), strict=True))

    @property
    def _type_code(self) -> str:
        return f"{self.order}u2" if self._is_tagged else "u1"

    @property
    def _named_types(self) -> dict[int, str]:
        """The code of each storage type, but for fixed texts, whose code gives their width."""
        if self._is_tagged:
            return dict(zip(range(65530, 65525, -1), _NUMBERS, strict=True)) | {32768: _STRL}
        codes = b"bilfd" if self.version == OLDEST_VERSION else range(251, 256)
        return dict(zip(codes, _NUMBERS, strict=True))

    @property
    def _text_code_base(self) -> int:
        return 127 if self.version == OLDEST_VERSION else 0

    def _type_of(self, code: int) -> str:
        return self._named_types.get(code, f"S{code - self._text_code_base}")

    def _code_of(self, column: np.ndarray) -> int:
        codes = {name: code for code, name in self._named_types.items()}
        return codes.get(column.dtype.str[1:], column.itemsize + self._text_code_base)

    def fill(self, position: int, rows: np.ndarray, values: np.ndarray) -> None:
        """Set some cells of one variable. Its type is widened only if it cannot hold them."""
        column = self.columns[position]
        if column.dtype.kind == "V":
            column[rows] = [
                self._add_long_text(row + 1, position + 1, text)
                for row, text in zip(rows.tolist(), values, strict=True)
            ]
        elif column.dtype.kind == "S":
            texts = np.array([text.encode(self.encoding) for text in values])
            if texts.itemsize > column.itemsize:
                column = column.astype(self._checked_width(texts))
            column[rows] = texts
        else:
            if not _can_hold(column, values):
                column = self._as_doubles(column)
            column[rows] = values
        self.columns[position] = column
        self._forget_order(position)

    def _checked_width(self, texts: np.ndarray) -> np.dtype:
        limit = _LONGEST_FIXED_TEXT if self._is_tagged else 80 if self.version < 113 else 244
        if texts.itemsize > limit:
            raise OverflowError(f"a fill has {texts.itemsize:,} bytes, and the limit is {limit:,}")
        return texts.dtype

    def _add_long_text(self, row: int, variable: int, text: str) -> bytes:
        """Return the reference that the cell holds."""
        self.new_texts[row, variable] = text.encode(self.encoding) + b"\0"
        n_bytes = {117: 4, 118: 2}.get(self.version, 3)
        if self.order == "<":
            return variable.to_bytes(n_bytes, "little") + row.to_bytes(8 - n_bytes, "little")
        return variable.to_bytes(n_bytes, "big") + row.to_bytes(8 - n_bytes, "big")

    def _as_doubles(self, column: np.ndarray) -> np.ndarray:
        """Convert a variable, and keep its 27 kinds of missing: ``.`` and ``.a`` to ``.z``."""
        if column.dtype.kind == "f":
            kinds = (column.astype("f4").view("i4").astype(np.int64) - 0x7F000000) >> 11
        elif self.version < 113:  # These have one kind, which is the type's greatest value.
            kinds = column.astype(np.int64) - np.iinfo(column.dtype).max
        else:
            kinds = column.astype(np.int64) - _RANGES[column.dtype.str[1:]][1] - 1
        codes = (0x7FE0000000000000 + (kinds.clip(0, 26) << 40)).view(np.float64)
        return np.where(kinds >= 0, codes, column).astype(f"{self.order}f8")

    def _forget_order(self, position: int) -> None:
        """Stata trusts a file that says it is sorted. A filled variable no longer is."""
        keys = np.frombuffer(self.sections["sortlist"], self._count_type).copy()
        for place in np.flatnonzero(keys == position + 1):
            keys[place:] = 0
        self.sections["sortlist"] = keys.tobytes()

    @property
    def _count_type(self) -> str:
        return f"{self.order}u{4 if self.version >= 119 else 2}"

    def add_flags(self, flags: Mapping[str, np.ndarray]) -> None:
        """Append variables of zeros and ones."""
        for name, values in flags.items():
            entries = {"varnames": name.encode(self.encoding), "formats": b"%8.0g"}
            for array, width in self._widths.items():
                self.sections[array] += entries.get(array, b"").ljust(width, b"\0")
            self.sections["sortlist"] += bytes(np.dtype(self._count_type).itemsize)
            self.columns.append(values.astype(np.int8))

    def to_bytes(self) -> bytes:
        records = np.rec.fromarrays(self.columns, formats=[column.dtype for column in self.columns])
        codes = np.array([self._code_of(column) for column in self.columns], self._type_code)
        sections = self.sections | {"variable_types": codes.tobytes(), "data": records.tobytes()}
        header = bytearray(sections["header"])
        count = np.array(len(self.columns), self._count_type).tobytes()
        start = header.index(b"<K>") + len(b"<K>") if self._is_tagged else 4
        header[start : start + len(count)] = count
        if not self._is_tagged:
            return b"".join([header, *(sections[name] for name in _SECTIONS), sections["tail"]])
        sections["strls"] = self._long_texts()
        tagged = [
            b"<%s>%s</%s>" % (name.encode(), sections[name], name.encode())
            for name in (*_SECTIONS, "strls")
        ]
        # The map gives the offset of each section, of the closing tag, and of the file's end.
        map_size, closing_size = len(b"<map></map>") + 14 * 8, len(b"</stata_dta>")
        labels_size = len(sections["tail"]) - closing_size
        sizes = [0, len(header), map_size, *map(len, tagged), labels_size, closing_size]
        offsets = np.cumsum(sizes).astype(f"{self.order}u8").tobytes()
        return b"".join([header, b"<map>", offsets, b"</map>", *tagged, sections["tail"]])

    def _long_texts(self) -> bytes:
        """The old and new long texts, in the order of their cells, which readers rely on."""
        content = self.sections["strls"]
        if not self.new_texts:
            return content
        head = struct.Struct(f"{self.order}3sI{'I' if self.version == 117 else 'Q'}BI")
        entries, position = {}, 0
        while position < len(content):
            _, variable, row, _, length = head.unpack_from(content, position)
            entries[row, variable] = content[position : position + head.size + length]
            position += head.size + length
        is_text = 130
        for (row, variable), text in self.new_texts.items():
            entries[row, variable] = head.pack(b"GSO", variable, row, is_text, len(text)) + text
        return b"".join(entries[cell] for cell in sorted(entries))


def _can_hold(column: np.ndarray, values: np.ndarray) -> bool:
    """A float rounds a fraction as it does its observed values, but may not round an integer."""
    if column.itemsize == 8:
        return True
    low, high = _RANGES[column.dtype.str[1:]]
    if values.min() < low or values.max() > high:
        return False
    return column.dtype.kind == "f" or bool((values == np.rint(values)).all())
