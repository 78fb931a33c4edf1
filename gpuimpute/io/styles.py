"""How a CSV column's values are spelled: text to values, and fills back to such text."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import mention

KINDS = ("empty", "text", "boolean", "integer", "number", "time")
ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d(:?\d\d)?)?)?$"
ZONE = r":\d\d(?:\.\d+)?(Z|[+-]\d\d(?::?\d\d)?)$"
MAX_DECIMALS = 1100  # more than any float64 has

_NOTE = b"gpuimpute.styles"
_DATE, _MINUTES, _SECONDS = map(len, ("2000-01-01", "2000-01-01 00:00", "2000-01-01 00:00:00"))


@dataclass(frozen=True)
class Style:
    """The type of a CSV column, and the spelling that its fills imitate.

    Attributes
    ----------
    kind : str
        One of `KINDS`.
    decimals : int or None
        Fills are rounded to the most decimals that an observed value uses. None: not rounded.
    padding : int
        The fewest decimals typed: 2 in a column of ``1.50`` and ``2.00``.
    example : str
        An ISO 8601 time, or the word for true, as the file spells it.
    pattern : str
        The strftime codes of times that are not ISO 8601.
    """

    kind: str
    decimals: int | None = None
    padding: int = 0
    example: str = ""
    pattern: str = ""

    @classmethod
    def from_dict(cls, stored: Any) -> Style:
        """Rebuild a style from a model file, which may be damaged."""
        try:
            style = cls(**stored)
            digits = (style.decimals or 0, style.padding)
            valid = (
                style.kind in KINDS
                and all(isinstance(n, int) and 0 <= n <= MAX_DECIMALS for n in digits)
                and isinstance(style.example + style.pattern, str)
                and (style.kind != "time" or style.pattern or re.match(ISO_TIME, style.example))
            )
        except TypeError:
            valid = False
        if not valid:
            raise InputError(f"The model is damaged: {stored!r} is not a column's style.")
        return style

    @property
    def zone(self) -> str:
        """The example's UTC offset as typed, or an empty string."""
        match = re.search(ZONE, self.example)
        return match[1] if match else ""

    @property
    def type(self) -> pa.DataType:
        if self.kind != "time":
            types = {"text": pa.string(), "boolean": pa.bool_(), "integer": pa.int64()}
            return types.get(self.kind, pa.float64())
        if self.pattern:
            return pa.timestamp("us", "UTC" if "%z" in self.pattern else None)
        length = len(self.example) - len(self.zone)
        if length == _DATE:
            return pa.date32()
        return pa.timestamp("ns" if length > _SECONDS + 7 else "us", "UTC" if self.zone else None)

    def parse(self, cells: pa.Array, options: ReadOptions) -> pa.Array:
        """Convert trimmed cells, null at the gaps, to values."""
        if self.kind == "boolean":
            return pc.equal(pc.ascii_lower(cells), "true")
        if self.kind in ("integer", "number"):
            return plain_numbers(cells, options).cast(self.type)
        if self.pattern:
            return parse_times(cells, self.pattern).cast(self.type)
        return cells.cast(self.type)

    def format(self, values: pa.Array, options: ReadOptions) -> pa.Array:
        """Spell values, none of them null, as the column's observed cells are spelled."""
        if self.kind == "text":
            return values.cast(pa.string())
        coded = values.dictionary_encode()
        distinct = coded.dictionary.to_pylist()
        if self.kind == "boolean":
            cases = {"TRUE": str.upper, "true": str.lower}
            texts = [cases.get(self.example, str.title)(str(value)) for value in distinct]
        elif self.kind == "time":
            texts = [self._format_time(pd.Timestamp(value)) for value in distinct]
        else:
            texts = [self._format_number(value, options) for value in distinct]
        return pa.array(texts, pa.string()).take(coded.indices)

    def _format_number(self, value: float, options: ReadOptions) -> str:
        if self.decimals is not None:
            value = round(value, self.decimals)
        text = repr(value + 0)  # adding zero turns -0.0 into 0.0
        if "e" in text and 1e-9 < abs(value) < 1:
            text = format(Decimal(text), "f")
        if "e" not in text:
            whole, _, fraction = text.partition(".")
            fraction = fraction.rstrip("0").ljust(self.padding, "0")
            text = f"{whole}.{fraction}" if fraction else whole
        return text.replace(".", options.decimal)

    def _format_time(self, value: pd.Timestamp) -> str:
        if self.pattern:
            has_clock = re.search("%[HIMSTRXc]", self.pattern)
            return str((value if has_clock else value.round("D")).strftime(self.pattern))
        zone = self.zone
        length = len(self.example) - len(zone)
        if zone:
            value = value.tz_convert(pd.Timestamp(self.example).tzinfo).tz_localize(None)
        steps = {_DATE: "D", _MINUTES: "min", _SECONDS: "s"}
        digits = length - _SECONDS - 1
        if length in steps or digits < 6:
            value = value.round(steps.get(length) or f"{10 ** (6 - digits)}us")
        text = value.isoformat(self.example[_DATE : _DATE + 1] or "T", "nanoseconds")
        return str(text[:length] + zone)


def styled_schema(names: Sequence[str], styles: Sequence[Style]) -> pa.Schema:
    """A schema that carries its columns' styles, so that a model learns them with the rows."""
    pairs = list(zip(names, styles, strict=True))
    note = json.dumps({name: vars(style) for name, style in pairs})
    return pa.schema([(name, style.type) for name, style in pairs], {_NOTE: note})


def styles_in(table: object) -> dict[str, dict[str, Any]] | None:
    """The fields of each column's style, if `table` was read from text."""
    notes = table.schema.metadata if isinstance(table, pa.Table) else None
    return json.loads(notes[_NOTE]) if notes and _NOTE in notes else None


def trim_cells(cells: pa.Array, options: ReadOptions) -> tuple[pa.Array, pa.Array]:
    """Return the cells without spaces around them, and which of them are gaps."""
    trimmed = pc.utf8_trim_whitespace(cells)
    return trimmed, pc.is_in(trimmed, pa.array(options.markers))


def plain_numbers(cells: pa.Array, options: ReadOptions) -> pa.Array:
    """Respell numbers with a decimal point, no grouping and no plus sign."""
    if options.thousands:
        cells = pc.replace_substring(cells, options.thousands, "")
    if options.decimal != ".":
        cells = pc.replace_substring(cells, options.decimal, ".")
    return pc.ascii_ltrim(cells, "+")


def parse_times(cells: pa.Array, pattern: str) -> pa.Array:
    """Read times by strftime codes; null where they do not fit."""
    try:
        times = pd.to_datetime(
            cells.to_pandas(), format=pattern, errors="coerce", utc="%z" in pattern
        )
    except (ValueError, re.error) as error:
        raise InputError(f"{mention('date_format')} {pattern!r} cannot be used: {error}") from error
    return pa.Array.from_pandas(times)
