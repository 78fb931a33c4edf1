"""How a CSV column's values are spelled: text to values, and fills back to such text."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.settings import mention
from gpuimpute.table.parsing import ZONE_SUFFIX, format_time, has_clock, parse_times, utc_offset

KINDS = ("empty", "text", "boolean", "integer", "number", "time", "clock", "duration")
ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d(:?\d\d)?)?)?$"
ZONE = r":\d\d(?:\.\d+)?(Z|[+-]\d\d(?::?\d\d)?)$"
ELAPSED = (
    r"^(?P<sign>-?)(?P<hours>\d{1,6}):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d)(?:\.(?P<fraction>\d{1,6}))?)?$"
)
MAX_DECIMALS = 1100  # No float64 has more.

MAX_PRECISION = 76
_TYPES = {
    "text": pa.string(),
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "clock": pa.time64("us"),
    "duration": pa.duration("us"),
}
_NOTE = b"gpuimpute.styles"
_DATE, _MINUTES, _SECONDS = map(len, ("2000-01-01", "2000-01-01 00:00", "2000-01-01 00:00:00"))


@dataclass(frozen=True)
class Style:
    """The type of a CSV column, and the spelling that its fills imitate.

    Attributes
    ----------
    kind : str
        One of `KINDS`. A "time" is a date or a timestamp, and a "clock" is a time of day.
    decimals : int or None
        Fills are rounded to the most decimals that an observed value uses. None: not rounded.
    padding : int
        The fewest decimals typed: 2 in a column of ``1.50`` and ``2.00``. For a clock or a
        duration it is the fewest digits of the hours.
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
        match = re.search(ZONE_SUFFIX if "%z" in self.pattern else ZONE, self.example)
        return match[1] if match else ""

    @property
    def type(self) -> pa.DataType:
        if self.precision:
            decimal = pa.decimal128 if self.precision <= 38 else pa.decimal256
            return decimal(self.precision, self.decimals or 0)
        if self.kind != "time":
            return _TYPES.get(self.kind, pa.float64())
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
            return parse_pattern(cells, self.pattern).cast(self.type)
        if self.kind in ("clock", "duration"):
            return _parse_elapsed(cells).cast(self.type)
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
        elif self.kind in ("clock", "duration"):
            ticks = coded.dictionary.cast(self.type, safe=False).cast(pa.int64())
            texts = list(map(self._format_elapsed, ticks.to_pylist()))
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

    def _format_elapsed(self, ticks: int) -> str:
        """Round to the last field of the example: minutes, seconds, or their decimals."""
        fields = self.example.partition(":")[2] or "00:00"
        n_decimals = len(fields.partition(".")[2])
        step = 10 ** (6 - n_decimals) if ":" in fields else 60 * 10**6
        hours, _, rest = spell_elapsed(round(ticks / step) * step, self.padding).partition(":")
        return f"{hours}:{rest[: len(fields)]}"

    def _format_pattern(self, times: np.ndarray) -> list[str]:
        times = _rounded(times, "us" if has_clock(self.pattern) else "D").astype("M8[us]")
        return [format_time(time, self.pattern, self.zone or "+0000") for time in times.tolist()]

    def _format_iso(self, times: np.ndarray) -> list[str]:
        """NumPy's times, unlike Python's, reach past the years 1 and 9999 by a zone's offset."""
        zone = self.zone
        length = len(self.example) - len(zone)
        if zone:
            times = times + np.timedelta64(int(utc_offset(zone).total_seconds()), "s")
        digits = length - _SECONDS - 1
        step = {_DATE: "D", _MINUTES: "m", _SECONDS: "s"}.get(length)
        if step or digits < 6:
            times = _rounded(times, step or f"{10 ** (6 - digits)}us")
        texts = np.datetime_as_string(times, "ns" if digits > 6 else "us").tolist()
        return [text[:length].replace("T", self.example[_DATE:][:1]) + zone for text in texts]


def _rounded(times: np.ndarray, step: str) -> np.ndarray:
    half = np.array(1, f"m8[{step}]").astype("m8[us]") // 2
    return np.asarray((times.astype("M8[us]") + half).astype(f"M8[{step}]").astype("M8[us]"))


def _parse_elapsed(cells: pa.Array) -> pa.Array:
    """Read hours, minutes and seconds as microseconds."""
    parts = pc.extract_regex(cells.fill_null("0:00"), ELAPSED)
    if parts.null_count:
        raise pa.ArrowInvalid("a cell is not a time")
    sign, *fields, fraction = parts.flatten()
    hours, minutes, seconds = (
        pc.utf8_lpad(each, 1, "0").cast(pa.int64()).to_numpy() for each in fields
    )
    ticks = ((hours * 60 + minutes) * 60 + seconds) * 10**6
    ticks += pc.utf8_rpad(fraction, 6, "0").cast(pa.int64()).to_numpy()
    is_negative, is_gap = np.asarray(pc.equal(sign, "-")), np.asarray(cells.is_null())
    return pa.array(np.where(is_negative, -ticks, ticks), mask=is_gap)


def spell_elapsed(ticks: int, hour_digits: int = 1) -> str:
    """Spell microseconds as hours, minutes, seconds and six decimals."""
    seconds, fraction = divmod(abs(ticks), 10**6)
    sign, hours = "-" if ticks < 0 else "", str(seconds // 3600).zfill(hour_digits)
    return f"{sign}{hours}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}"


def spell_durations(column: pa.ChunkedArray) -> pa.Array:
    """A column of durations as text such as 27:15:00, with no digit lost."""
    per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[column.type.unit]

    def spell(count: int) -> str:
        seconds, fraction = divmod(abs(count), per_second)
        whole = spell_elapsed(seconds * 10**6).partition(".")[0]
        decimals = f".{fraction * 10**9 // per_second:09}".rstrip("0").rstrip(".")
        return f"{'-' if count < 0 else ''}{whole}{decimals}"

    counts = column.cast(pa.int64()).to_pylist()
    return pa.array([None if count is None else spell(count) for count in counts], pa.string())


def styled_schema(
    names: Sequence[str], styles: Sequence[Style], as_text: Collection[int] = ()
) -> pa.Schema:
    """A schema that carries its columns' styles, so that a model learns them with the rows."""
    note = json.dumps({name: vars(style) for name, style in zip(names, styles, strict=True)})
    types = [pa.string() if k in as_text else style.type for k, style in enumerate(styles)]
    return pa.schema(list(zip(names, types, strict=True)), {_NOTE: note})


def styles_in(table: object) -> dict[str, dict[str, Any]] | None:
    """The fields of each column's style, if `table` was read from text."""
    notes = table.schema.metadata if isinstance(table, pa.Table) else None
    return json.loads(notes[_NOTE]) if notes and _NOTE in notes else None


def parse_pattern(cells: pa.Array, pattern: str) -> pa.Array:
    """Read times by a strftime pattern. A cell that does not fit is null."""
    try:
        times = parse_times(cells.to_pylist(), pattern, restore_zeros=False)
    except InputError as error:
        raise InputError(f"{mention('date_format')}: {error}") from error
    return pa.Array.from_pandas(times)
