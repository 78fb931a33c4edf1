"""How a CSV column's values are spelled: text to values, and fills back to such text."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.settings import mention
from gpuimpute.table.parsing import has_clock

KINDS = ("empty", "text", "boolean", "integer", "number", "time")
ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d(:?\d\d)?)?)?$"
ZONE = r":\d\d(?:\.\d+)?(Z|[+-]\d\d(?::?\d\d)?)$"
MAX_DECIMALS = 1100  # more than any float64 has

MAX_PRECISION = 76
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
        A time, or the word for true, as the file spells it.
    pattern : str
        The strftime codes of times that are not ISO 8601. In ``%-d`` no zero is put in front.
    decimal, thousands, prefix, suffix : str
        The marks of a number, and what surrounds it: ``$1,200.00`` or ``12,5 %``.
    precision : int
        The digits of a decimal type, for numbers that float64 would round. Otherwise 0.
    """

    kind: str
    decimals: int | None = None
    padding: int = 0
    example: str = ""
    pattern: str = ""
    decimal: str = "."
    thousands: str = ""
    prefix: str = ""
    suffix: str = ""
    precision: int = 0

    @classmethod
    def from_dict(cls, stored: Any) -> Style:
        """Rebuild a style from a model file, which may be damaged."""
        try:
            style = cls(**stored)
            digits = (style.decimals or 0, style.padding)
            valid = (
                style.kind in KINDS
                and all(isinstance(n, int) and 0 <= n <= MAX_DECIMALS for n in digits)
                and style.precision in range(MAX_PRECISION + 1)
                and style.decimal in (".", ",")
                and isinstance(
                    style.example + style.pattern + style.thousands + style.prefix + style.suffix,
                    str,
                )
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
        if self.precision:
            decimal = pa.decimal128 if self.precision <= 38 else pa.decimal256
            return decimal(self.precision, self.decimals or 0)
        if self.kind != "time":
            types = {"text": pa.string(), "boolean": pa.bool_(), "integer": pa.int64()}
            return types.get(self.kind, pa.float64())
        if self.pattern and not has_clock(self.pattern):
            return pa.date32()
        if self.pattern:
            return pa.timestamp("us", "UTC" if "%z" in self.pattern else None)
        length = len(self.example) - len(self.zone)
        if length == _DATE:
            return pa.date32()
        return pa.timestamp("ns" if length > _SECONDS + 7 else "us", "UTC" if self.zone else None)

    def parse(self, cells: pa.Array) -> pa.Array:
        """Convert trimmed cells, null at the gaps, to values."""
        if self.kind == "boolean":
            return pc.equal(pc.ascii_lower(cells), "true")
        if self.kind in ("integer", "number"):
            try:
                plain = self.decimal == "." and not self.thousands
                return (cells if plain else self._plain(cells)).cast(self.type)
            except pa.ArrowInvalid:
                return self._plain(cells).cast(self.type)
        if self.pattern:
            return parse_times(cells, self.pattern).cast(self.type)
        return cells.cast(self.type)

    def _plain(self, cells: pa.Array) -> pa.Array:
        cells = pc.replace_substring_regex(cells, r"[(\x{2212}]", "-")
        cells = pc.replace_substring_regex(cells, f"[^0-9eE{self.decimal}-]", "")
        return pc.replace_substring(cells, ",", ".")

    def format(self, values: pa.Array) -> pa.Array:
        """Spell values, none of them null, as the column's observed cells are spelled."""
        if self.kind == "text":
            return values.cast(pa.string())
        coded = values.dictionary_encode()
        if self.kind == "boolean":
            case = {"TRUE": str.upper, "true": str.lower}.get(self.example, str.title)
            texts = [case(str(value)) for value in coded.dictionary.to_pylist()]
        elif self.kind == "time":
            times = coded.dictionary.to_numpy(zero_copy_only=False)
            texts = self._format_pattern(times) if self.pattern else self._format_iso(times)
        else:
            texts = list(map(self._format_number, coded.dictionary.to_pylist()))
        return pa.array(texts, pa.string()).take(coded.indices)

    def _format_number(self, value: float) -> str:
        if isinstance(value, Decimal):
            text = format(abs(value), "f")
        else:
            value = value if self.decimals is None else round(value, self.decimals)
            text = repr(abs(value))
        if "e" in text and 1e-9 < abs(value) < 1:
            text = format(Decimal(text), "f")
        if "e" not in text:
            whole, _, fraction = text.partition(".")
            fraction = fraction.rstrip("0").ljust(self.padding, "0")
            text = f"{int(whole):,}.{fraction}".rstrip(".")
        text = text.translate({ord("."): self.decimal, ord(","): self.thousands})
        return f"{'-' * (value < 0)}{self.prefix}{text}{self.suffix}"

    def _format_pattern(self, times: np.ndarray) -> list[str]:
        times = _rounded(times, "us" if has_clock(self.pattern) else "D").astype("M8[us]")
        return [spell_time(time, self.pattern) for time in times.tolist()]

    def _format_iso(self, times: np.ndarray) -> list[str]:
        """NumPy's times, unlike Python's, reach past the years 1 and 9999 by a zone's offset."""
        zone = self.zone
        length = len(self.example) - len(zone)
        if zone:
            offset = pd.Timestamp(f"2000-01-01T00:00{zone}").utcoffset()
            times = times + np.timedelta64(int(offset.total_seconds()), "s")
        digits = length - _SECONDS - 1
        step = {_DATE: "D", _MINUTES: "m", _SECONDS: "s"}.get(length)
        if step or digits < 6:
            times = _rounded(times, step or f"{10 ** (6 - digits)}us")
        texts = np.datetime_as_string(times, "ns" if digits > 6 else "us").tolist()
        return [text[:length].replace("T", self.example[_DATE:][:1]) + zone for text in texts]


def _rounded(times: np.ndarray, step: str) -> np.ndarray:
    half = np.array(1, f"m8[{step}]").astype("m8[us]") // 2
    return np.asarray((times.astype("M8[us]") + half).astype(f"M8[{step}]").astype("M8[us]"))


def spell_time(time: datetime, pattern: str) -> str:
    """`strftime`, but alike on every system for early years and for codes such as ``%-d``."""
    time = time.replace(tzinfo=UTC)
    pattern = re.sub("%-.", lambda code: str(int(time.strftime(code[0][::2]))), pattern)
    return time.strftime(pattern.replace("%Y", f"{time.year:04}"))


def styled_schema(names: Sequence[str], styles: Sequence[Style]) -> pa.Schema:
    """A schema that carries its columns' styles, so that a model learns them with the rows."""
    pairs = list(zip(names, styles, strict=True))
    note = json.dumps({name: vars(style) for name, style in pairs})
    return pa.schema([(name, style.type) for name, style in pairs], {_NOTE: note})


def styles_in(table: object) -> dict[str, dict[str, Any]] | None:
    """The fields of each column's style, if `table` was read from text."""
    notes = table.schema.metadata if isinstance(table, pa.Table) else None
    return json.loads(notes[_NOTE]) if notes and _NOTE in notes else None


def parse_times(cells: pa.Array, pattern: str) -> pa.Array:
    """Read times by strftime codes; null where they do not fit."""
    try:
        times = pd.to_datetime(
            cells.to_pandas(),
            format=pattern.replace("%-", "%"),
            errors="coerce",
            utc="%z" in pattern,
        )
    except (ValueError, re.error) as error:
        raise InputError(f"{mention('date_format')} {pattern!r} cannot be used: {error}") from error
    return pa.Array.from_pandas(times)
