"""Write fills into the cases of an SPSS file, and copy its dictionary.

A .sav file has a header, a dictionary of typed records, and then the cases. A case is a row of
slots of 8 bytes: one for a number, and several for a text. The cases may be compressed, with a
code of one byte for each slot. Widths, labels, missing values, documents and multiple-response
sets survive because the dictionary is never rebuilt. GNU PSPP's manual describes the format.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Mapping

import numpy as np

_HEADER_SIZE, _SLOT = 176, 8
# The places of some fields in the header.
_N_SLOTS_AT, _COMPRESSION_AT, _BIAS_AT = 68, 72, 84
_VARIABLE, _VALUE_LABELS, _LABELLED, _DOCUMENT, _EXTENSION, _END = 2, 3, 4, 6, 7, 999
_DISPLAY, _LONG_NAMES, _LONG_TEXTS = 11, 13, 14  # These are kinds of extension record.
_BYTECODE, _ZLIB = 1, 2
# The codes of compressed slots. Any other code, less the bias, is a whole number.
_PADDING, _END_OF_DATA, _UNCOMPRESSED, _SPACES, _SYSTEM_MISSING = 0, 252, 253, 254, 255
# A text of over 255 bytes is split over variables that hold 255 each, but are counted as 252.
_SEGMENT, _SEGMENT_COUNTED = 255, 252
_FORMAT_F1 = 0x050100


class SpssFile:
    """A .sav or .zsav file taken apart just far enough to change its cells and to add variables.

    Attributes
    ----------
    records : list of bytes
        The dictionary.
    places : list of int arrays
        For each variable, the places of its bytes in a case.
    cases : uint8 array, (n_rows, 8 * n_slots)
    """

    def __init__(self, content: bytes, n_rows: int, encoding: str) -> None:
        self.header, self.encoding = bytearray(content[:_HEADER_SIZE]), encoding
        self.order = "<" if content[64] in (2, 3) else ">"
        self.records, position = list[bytes](), _HEADER_SIZE
        while not self.records or self._kind(self.records[-1]) != _END:
            size = self._record_size(content, position)
            self.records.append(content[position : position + size])
            position += size
        slots = [record for record in self.records if self._kind(record) == _VARIABLE]
        self.places = self._places(slots)
        (self.compression,) = self._integers(content, _COMPRESSION_AT, 1)
        (self.bias,) = struct.unpack_from(f"{self.order}d", content, _BIAS_AT)
        data = self._inflate(content, position) if self.compression == _ZLIB else content[position:]
        if self.compression:
            data = self._expand(data)
        size = n_rows * len(slots) * _SLOT
        self.cases = np.frombuffer(data, np.uint8, size).reshape(n_rows, -1).copy()

    def _integers(self, content: bytes, position: int, n: int) -> tuple[int, ...]:
        return struct.unpack_from(f"{self.order}{n}i", content, position)

    def _pack(self, *integers: int) -> bytes:
        return struct.pack(f"{self.order}{len(integers)}i", *integers)

    def _kind(self, record: bytes) -> int:
        return self._integers(record, 0, 1)[0]

    def _record_size(self, content: bytes, start: int) -> int:
        kind, count = self._integers(content, start, 2)
        if kind == _VARIABLE:
            has_label, n_missing = self._integers(content, start + 8, 2)
            label = 4 + _round_up(self._integers(content, start + 32, 1)[0], 4) if has_label else 0
            return 32 + label + _SLOT * abs(n_missing)
        if kind == _VALUE_LABELS:
            size = 8
            for _ in range(count):
                size += _SLOT + _round_up(1 + content[start + size + _SLOT], _SLOT)
            return size
        if kind == _EXTENSION:
            item_size, n_items = self._integers(content, start + 8, 2)
            return 16 + item_size * n_items
        return 8 + count * {_LABELLED: 4, _DOCUMENT: 80, _END: 0}[kind]

    def _extension(self, subtype: int) -> int | None:
        """The index among the records of one kind of extension."""
        start = self._pack(_EXTENSION, subtype)
        return next((k for k, record in enumerate(self.records) if record.startswith(start)), None)

    def _places(self, slots: list[bytes]) -> list[np.ndarray]:
        widths = {}  # These are the texts that are split, by the name of their first part.
        if (index := self._extension(_LONG_TEXTS)) is not None:
            pairs = (pair.strip(b"\0") for pair in self.records[index][16:].split(b"\t"))
            widths = dict(pair.split(b"=") for pair in pairs if pair)
        parts = []
        for slot, record in enumerate(slots):
            (width,) = self._integers(record, 4, 1)
            if width >= 0:  # 0 marks a number, and -1 a slot that continues a text.
                parts.append((record[24:32].rstrip(), slot * _SLOT + np.arange(width or _SLOT)))
        places, k = [], 0
        while k < len(parts):
            width = int(widths.get(parts[k][0], len(parts[k][1])))
            n_parts = -(-width // _SEGMENT_COUNTED) if width > _SEGMENT else 1
            places.append(np.concatenate([part for _, part in parts[k : k + n_parts]])[:width])
            k += n_parts
        return places

    def _inflate(self, content: bytes, start: int) -> bytes:
        """Join the zlib blocks of a .zsav file, which its trailer lists."""
        _, trailer, trailer_size = struct.unpack_from(f"{self.order}3q", content, start)
        entries = struct.iter_unpack(f"{self.order}2q2i", content[trailer:][24:trailer_size])
        return b"".join(zlib.decompress(content[at : at + size]) for _, at, _, size in entries)

    def _coded_slots(self) -> np.ndarray:
        """The slot that each code stands for, as (256,) uint64."""
        numbers = (np.arange(256) - self.bias).astype(f"{self.order}f8")
        numbers[_SYSTEM_MISSING] = -np.finfo(np.float64).max
        slots = numbers.view(np.uint64)
        slots[_SPACES] = np.frombuffer(b" " * _SLOT, np.uint64)[0]
        return slots

    def _expand(self, data: bytes) -> bytes:
        """Each group of 8 codes is followed by the slots that those codes leave uncompressed."""
        words = np.frombuffer(data, np.uint64, len(data) // _SLOT)
        as_codes = words.view(np.uint8).reshape(-1, _SLOT)
        n_following = (as_codes == _UNCOMPRESSED).sum(axis=1, dtype=np.uint8).tobytes()
        is_group, position = bytearray(len(words)), 0
        while position < len(words):
            is_group[position] = 1
            position += 1 + n_following[position]
        groups = np.frombuffer(is_group, bool)
        codes = as_codes[groups].ravel()
        codes = codes[(codes != _PADDING) & (codes != _END_OF_DATA)]
        slots = self._coded_slots()[codes]
        slots[codes == _UNCOMPRESSED] = words[~groups]
        return slots.tobytes()

    def _compress(self) -> bytes:
        slots, coded = self.cases.reshape(-1).view(np.uint64), self._coded_slots()
        usable = np.setdiff1d(np.arange(256), [_PADDING, _END_OF_DATA, _UNCOMPRESSED])
        usable = usable[np.argsort(coded[usable])]
        nearest = usable[np.searchsorted(coded[usable], slots).clip(max=len(usable) - 1)]
        codes = np.full(_round_up(len(slots), _SLOT), _PADDING, np.uint8)
        codes[: len(slots)] = np.where(coded[nearest] == slots, nearest, _UNCOMPRESSED)
        is_kept = codes == _UNCOMPRESSED
        n_kept_before = np.cumsum(is_kept)[::_SLOT] - is_kept[::_SLOT]
        kept = slots[is_kept[: len(slots)]]
        return np.insert(kept, n_kept_before, codes.view(np.uint64)).tobytes()

    def fill(self, position: int, rows: np.ndarray, values: np.ndarray) -> None:
        """Set some cells of one variable. A text that is too wide for it is an OverflowError."""
        places = self.places[position]
        if values.dtype == object:
            texts = [text.encode(self.encoding).ljust(len(places)) for text in values]
            if (longest := max(map(len, texts))) > len(places):
                raise OverflowError(f"a fill has {longest} bytes, and its width is {len(places)}")
            cells = b"".join(texts)
        else:
            cells = values.astype(f"{self.order}f8").tobytes()
        self.cases[np.ix_(rows, places)] = np.frombuffer(cells, np.uint8).reshape(len(rows), -1)

    def add_flags(self, flags: Mapping[str, np.ndarray]) -> None:
        """Append variables of zeros and ones."""
        slots = [record for record in self.records if self._kind(record) == _VARIABLE]
        taken = {record[24:32].rstrip() for record in slots}
        candidates = (b"F%d" % k for k in range(len(taken) + len(flags)))
        short_names = [name for name in candidates if name not in taken][: len(flags)]
        start = self._pack(_VARIABLE, 0, 0, 0, _FORMAT_F1, _FORMAT_F1)
        self.records[len(slots) : len(slots)] = [start + name.ljust(8) for name in short_names]
        pairs = zip(short_names, flags, strict=True)
        self._add_long_names([short + b"=" + name.encode(self.encoding) for short, name in pairs])
        n_parts = sum(self._integers(record, 4, 1)[0] >= 0 for record in slots)
        self._add_display_settings(n_parts, len(flags))
        numbers = np.column_stack(list(flags.values())).astype(f"{self.order}f8", order="C")
        self.cases = np.hstack([self.cases, numbers.view(np.uint8)])
        self.header[_N_SLOTS_AT : _N_SLOTS_AT + 4] = self._pack(self.cases.shape[1] // _SLOT)

    def _add_long_names(self, pairs: list[bytes]) -> None:
        if (index := self._extension(_LONG_NAMES)) is None:
            index = len(self.records) - 1
        else:
            pairs = [self.records.pop(index)[16:], *pairs]
        text = b"\t".join(pairs)
        self.records.insert(index, self._pack(_EXTENSION, _LONG_NAMES, 1, len(text)) + text)

    def _add_display_settings(self, n_old: int, n_new: int) -> None:
        """Each variable has a level of measurement, perhaps a width, and an alignment."""
        if (index := self._extension(_DISPLAY)) is not None:
            old = self.records[index][16:]
            nominal, width, right = 1, 8, 1
            entry = (nominal, width, right) if len(old) == 12 * n_old else (nominal, right)
            body = old + self._pack(*entry) * n_new
            self.records[index] = self._pack(_EXTENSION, _DISPLAY, 4, len(body) // 4) + body

    def to_bytes(self) -> bytes:
        """The file as a .sav file, compressed if it was."""
        header = bytearray(self.header)
        header[:4] = b"$FL2"
        header[_COMPRESSION_AT : _COMPRESSION_AT + 4] = self._pack(min(self.compression, _BYTECODE))
        data = self._compress() if self.compression else self.cases.tobytes()
        return b"".join([header, *self.records, data])


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
