"""The one place where text becomes a number or a time, and where a time becomes text again.

The file readers, the rules, the `time` column and `inspect` all come here, so that a cell means
the same to each of them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

import pandas as pd

from gpuimpute.errors import InputError

ISO_8601 = "ISO8601"  # pandas takes this in place of a pattern.
ZONE_SUFFIX = r"(Z|[+-]\d\d(?::?\d\d)?)$"

# More distinct words than this are categories, and not mistakes or stand-ins for a gap.
FEW_WORDS = 3

# Leading zeros mark a code, not a quantity.
_NUMERAL = re.compile(r"\s*[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_WHOLE_NUMBER = re.compile(r"\d+(\.0*)?")
_ISO_PATTERNS = (
    "%Y-%m-%d",
    *(f"%Y-%m-%d %H:%M:%S{fraction}{zone}" for fraction in ("", ".%f") for zone in ("", "%z")),
)
_DATE_CODES = re.compile("%-?[aAbBcdDFGjmuUVwWxyY]")
_CLOCK_CODES = re.compile("%-?[HIMSTRXcfz]")


def is_numeral(text: str) -> bool:
    """Whether text spells a quantity plainly, as ``-1.5e3`` does and ``007`` does not."""
    return _NUMERAL.fullmatch(text) is not None


def as_number(value: Any) -> float:
    """The number that a value is or spells, or NaN."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def comparable(value: Any) -> float | int | str:
    """A form in which all spellings of one value are equal: 1, 1.0, "1" and " 1.00"."""
    if isinstance(value, int):
        return int(value)
    text = str(value).strip()
    if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        return int(text)  # A float would confuse long identifiers.
    number = as_number(text)
    return number if math.isfinite(number) and "_" not in text else text


def are_stray_words(
    *,
    n_cells: int,
    n_word_cells: int,
    n_words: int,
    n_numbers: int,
    in_file: bool,
    has_codes: bool = False,
) -> bool:
    """Whether the words in a column are mistakes among numbers, rather than categories.

    `n_words` and `n_numbers` count distinct values. A scale such as 1, 2, 3 and "4+" has few
    numbers, and its word is common. A column of ticket codes has many words.

    A file has no types, so less evidence is enough `in_file`. In a table, the caller has already
    made the column text, and a refusal needs more. `has_codes` says that some of the numbers
    have zeros in front. Rare words of many kinds are then codes too.
    """
    if not n_word_cells:
        return False
    share = n_word_cells / n_cells
    if in_file:
        is_few = n_words < FEW_WORDS and (share < 0.5 or n_numbers > 20)
        return is_few or (share <= 0.1 and not has_codes)
    is_rare = n_numbers > FEW_WORDS and (n_word_cells == 1 or share <= 0.01)
    return n_words <= FEW_WORDS and (is_rare or n_numbers > 30)


def has_date(pattern: str) -> bool:
    """Whether a strftime pattern holds any part of a date."""
    return pattern == ISO_8601 or _DATE_CODES.search(pattern) is not None


def has_clock(pattern: str) -> bool:
    """Whether a strftime pattern holds any part of a time of day."""
    return _CLOCK_CODES.search(pattern) is not None


def parse_times(
    values: Iterable[Any], pattern: str, restore_zeros: bool = True
) -> pd.DatetimeIndex:
    """Read text or numbers by a strftime pattern, or by `ISO_8601`.

    A value that does not fit is NaT. A time with an offset is moved to UTC, and loses its zone.
    `restore_zeros` reads the number 930 as 09:30. It suits a column that is known to hold times.
    """
    try:
        texts = _as_texts(values, pattern) if restore_zeros else list(values)
        times = pd.to_datetime(texts, format=pattern.replace("%-", "%"), errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f"the format {pattern!r} cannot be used: {error}") from error
    return times.tz_localize(None)


def _as_texts(values: Iterable[Any], pattern: str) -> list[str]:
    """Restore the zeros that a time has lost by being a number: 930 and "930.0" are 09:30."""
    texts = ["" if value is None else str(value).strip() for value in values]
    example = format_time(datetime(2000, 11, 11, 11, 11, 11), pattern.replace("%-", "%"))
    if not example.isdigit():
        return texts
    return [
        text.partition(".")[0].zfill(len(example)) if _WHOLE_NUMBER.fullmatch(text) else text
        for text in texts
    ]


def format_like(times: Iterable[datetime], pattern: str, observed: Iterable[Any]) -> list[str]:
    """Spell times by a pattern, with the offset and the zeros that the `observed` cells have."""
    examples = [str(value).strip() for value in observed if value is not None]
    zone = usual_zone(examples) if "%z" in pattern else ""
    texts = [format_time(time, pattern, zone) for time in times]
    numbers = [text for text in examples if _WHOLE_NUMBER.fullmatch(text)]
    if not (numbers and all(map(str.isdigit, texts))):
        return texts
    if all("." in number for number in numbers):
        return [f"{int(text)}.0" for text in texts]
    shortest = min(map(len, numbers))
    return [str(int(text)).zfill(shortest) for text in texts]


def format_time(time: datetime, pattern: str, zone: str = "") -> str:
    """Spell a time that is in UTC by a strftime pattern.

    Unlike `strftime`, this gives the same on every system for early years and for codes such as
    ``%-d``. `zone` is an offset as the column types it, such as ``+02:00``. It stands for ``%z``.
    """
    time = time.replace(tzinfo=UTC)
    if zone:
        time = time.astimezone(timezone(utc_offset(zone)))
        pattern = pattern.replace("%z", zone)
    pattern = re.sub("%-(.)", lambda code: str(int(time.strftime(f"%{code[1]}"))), pattern)
    return time.strftime(pattern.replace("%Y", f"{time.year:04}"))


def utc_offset(zone: str) -> timedelta:
    """The length of an offset that is typed as ``Z``, ``+02``, ``+0200`` or ``+02:00``."""
    digits = zone[1:].replace(":", "").ljust(4, "0")
    length = timedelta(hours=int(digits[:2]), minutes=int(digits[2:]))
    return -length if zone.startswith("-") else length


def usual_zone(texts: Iterable[Any]) -> str:
    """The offset that most of these times end in, or an empty string."""
    zones = [found[1] for text in texts if (found := re.search(ZONE_SUFFIX, str(text).strip()))]
    return max(sorted(set(zones)), key=zones.count, default="")


def iso_pattern(texts: Sequence[str]) -> str | None:
    """The pattern of a column in which all texts are ISO 8601 times of one form, if they are."""
    for pattern in _ISO_PATTERNS if texts and re.match(r"\d{4}-\d\d-\d\d", texts[0]) else ():
        if parse_times(texts, pattern).notna().all():
            return pattern
    return None
