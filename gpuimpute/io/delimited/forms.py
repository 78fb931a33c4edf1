"""Classify texts by their form: as numbers, as times, or as words that hint at either.

Every function here takes the distinct texts of a block, and gives one flag for each of them. The
work is done by Arrow's string kernels, since a file may have millions of distinct numbers.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from gpuimpute.io.styles import ELAPSED, ISO_TIME, MAX_DECIMALS, ZONE


class Form(Enum):
    """What a cell may look like. One cell can have several forms."""

    NUMBER = auto()  # It is a number with one decimal mark or the other.
    READS_WITH_POINT = auto()  # It is a number if "." is the decimal mark, as 1,200 and 1.5 are.
    READS_WITH_COMMA = auto()
    LAST_MARK_POINT = auto()  # Its last mark is ".", which may or may not be a decimal point.
    LAST_MARK_COMMA = auto()
    DECORATED = auto()  # It has a unit, brackets, grouped digits or a comma: ($1,200).
    WITH_UNIT = auto()
    SCIENTIFIC = auto()
    ZERO_PADDED = auto()  # It is a code such as 007.
    BEYOND_INT64 = auto()
    BEYOND_FLOAT64 = auto()
    BOOLEAN = auto()
    TWO_CAPITALS = auto()  # It may be the code of a country or a state.
    MEASUREMENT = auto()  # It is a number with a unit that is not read, such as 12 mm.
    DATE_LIKE = auto()  # It looks like a date, and is not ISO 8601.
    ISO_LOCAL = auto()
    ISO_ZONED = auto()
    ELAPSED = auto()  # It is hours, minutes and perhaps seconds: 9:30 or -27:15:00.
    CLOCK = auto()  # It is such a time, and lies within one day.
    ONE_DIGIT_HOUR = auto()
    RATIO = auto()  # It may be a ratio such as 1:20, and no time at all.


MARKS = (".", ",")
OTHER_MARK = {".": ",", ",": "."}
READS_WITH = {".": Form.READS_WITH_POINT, ",": Form.READS_WITH_COMMA}
LAST_MARK = {".": Form.LAST_MARK_POINT, ",": Form.LAST_MARK_COMMA}

# A bool array with one flag for each text, by form.
Flags = dict[Form, np.ndarray]

_SPACES, _UNITS = " \u00a0\u202f", "$€£¥₹%"
_UNIT = f"[{_SPACES}]?[{_UNITS}][{_SPACES}]?"
_PLAIN = r"^[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?$"
_DECORATED = (
    rf"^(?P<open>[-+\x{{2212}}(]?)(?P<prefix>(?:{_UNIT})?)(?P<sign>-?)"
    rf"(?P<digits>[\d.,](?:[^\pL{_UNITS}()/:-]*\d)?(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?P<suffix>(?:{_UNIT})?)(?P<close>\)?)$"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*"
_WORDS = {
    Form.BOOLEAN: "(?i)^(true|false)$",
    Form.TWO_CAPITALS: "^[A-Z]{2}$",
    Form.MEASUREMENT: r"^[-+]?\d+([.,]\d+)? ?[\pL°/²³]{1,6}$",
    Form.ELAPSED: ELAPSED,
    # No day or month is 0, so the clock time 18.00.00 is not like a date.
    Form.DATE_LIKE: (
        rf"^(\pL+, )?(\d{{1,4}}[-/.](0?[1-9]|[1-9]\d)[-/.]\d{{1,4}}"
        rf"|\d\d?[-/ ]?{_MONTH}[-/ ]?\d{{2,4}}"
        rf"|{_MONTH} \d\d?,? \d{{4}})($|[ ,T].*:)"
    ),
}
_KINDS_OF_ELAPSED = {
    Form.CLOCK: r"^([01]?\d|2[0-3]):",
    Form.ONE_DIGIT_HOUR: r"^-?\d:",
    Form.RATIO: r"^1:\d\d$",
}
# A float64 holds any number of 15 digits, and is itself printed with at most 17.
_SAFE_DIGITS, _PRINTED_DIGITS = 15, 17
_SAFE_INTEGER_DIGITS = 18


class Numerals:
    """Texts read as numbers, in both of the ways that the marks "." and "," can be meant.

    Parameters
    ----------
    thousands : str or None
        The mark that groups digits, if the user has named it.

    Attributes
    ----------
    flags : dict of bool arrays
    digits : string array
        Each number without its sign and unit. Other texts are empty here.
    prefixes, suffixes : string arrays
        The unit before and after each number.
    n_whole : int array
        The digits in front of the last mark.
    """

    def __init__(self, texts: pa.Array, thousands: str | None) -> None:
        is_plain = matches(texts, _PLAIN, np.ones(len(texts), bool))
        is_decorated = matches(texts, _DECORATED, ~is_plain)
        self._strip_decoration(texts, is_plain, is_decorated)
        self._parts = parts = _Parts.of(self.digits)
        self.n_whole = parts.n_whole

        self.flags: Flags = {LAST_MARK[mark]: parts.ends_with[mark] for mark in MARKS}
        for mark in MARKS:
            is_sure = is_plain & ~parts.ends_with[OTHER_MARK[mark]]
            # The other mark can only group digits, and then three must follow it.
            is_open = is_decorated | (is_plain & ~is_sure & (parts.n_typed == 3))
            is_grouped = matches(self.digits, _grouped_number(mark, thousands), is_open)
            self.flags[READS_WITH[mark]] = is_sure | is_grouped
        is_number = is_plain | self.flags[Form.READS_WITH_POINT] | self.flags[Form.READS_WITH_COMMA]

        is_integer = ~parts.has_mark & ~parts.is_scientific
        is_long = is_plain & ~parts.is_scientific & (parts.n_whole + parts.n_used > _SAFE_DIGITS)
        is_long_integer = is_long & is_integer & (parts.n_whole > _SAFE_INTEGER_DIGITS)
        starts_with_zero = np.asarray(pc.starts_with(self.digits, "0"))
        self.flags |= {
            Form.NUMBER: is_number,
            Form.DECORATED: is_number & is_decorated,
            Form.WITH_UNIT: is_number & (lengths(self.prefixes) + lengths(self.suffixes) > 0),
            Form.SCIENTIFIC: parts.is_scientific,
            Form.ZERO_PADDED: is_integer & starts_with_zero & (parts.n_whole > 1),
            Form.BEYOND_INT64: _test(texts, is_long_integer, _overflows_int64),
            Form.BEYOND_FLOAT64: self._would_be_rounded(is_long),
        }

    def _strip_decoration(
        self, texts: pa.Array, is_plain: np.ndarray, is_decorated: np.ndarray
    ) -> None:
        found = pc.extract_regex(texts.filter(is_decorated), _DECORATED)
        part = dict(zip(found.type.names, found.flatten(), strict=True))
        signs = pc.binary_join_element_wise(part["open"], part["sign"], part["close"], "")
        has_one_sign = pc.match_substring_regex(signs, r"^([^()]?|\(\))$")  # Brackets are a minus.
        unsigned = pc.if_else(is_plain, pc.ascii_ltrim(texts, "+-"), "")
        inner = pc.if_else(has_one_sign, part["digits"], "")
        self.digits = pc.replace_with_mask(unsigned, is_decorated, inner)
        self.prefixes = self.suffixes = pa.repeat("", len(texts))
        if is_decorated.any():
            self.prefixes = pc.replace_with_mask(self.prefixes, is_decorated, part["prefix"])
            self.suffixes = pc.replace_with_mask(self.suffixes, is_decorated, part["suffix"])

    def decimals_used(self, mark: str) -> np.ndarray:
        """The decimals that each number needs if `mark` is the decimal mark: 1 for 1.50."""
        parts = self._parts
        return np.where(parts.ends_with[OTHER_MARK[mark]], 0, parts.n_used).astype(np.int32)

    def decimals_typed(self, mark: str) -> np.ndarray:
        """The decimals that are typed: 2 for 1.50. Texts that do not tell get `MAX_DECIMALS`."""
        parts = self._parts
        tells = self.flags[READS_WITH[mark]] & ~parts.is_scientific
        return np.where(tells, parts.n_typed * parts.ends_with[mark], MAX_DECIMALS).astype(np.int32)

    def _would_be_rounded(self, is_long: np.ndarray) -> np.ndarray:
        n_significant = np.zeros(len(is_long), np.int64)
        bare = pc.replace_substring(self.digits.filter(is_long), ".", "")
        n_significant[is_long] = lengths(pc.ascii_trim(bare, "0"))
        is_large = is_long & (self.n_whole > _SAFE_DIGITS)
        loses_units = _test(self.digits, is_large, lambda t: int(float(t)) != int(t.split(".")[0]))
        return loses_units | (n_significant > _PRINTED_DIGITS)


@dataclass(frozen=True)
class _Parts:
    """Unsigned numbers, split at their last mark. The counts allow for an exponent."""

    is_scientific: np.ndarray
    ends_with: dict[str, np.ndarray]  # By mark, whether it is the last one.
    has_mark: np.ndarray
    n_whole: np.ndarray
    n_typed: np.ndarray  # The digits after the mark.
    n_used: np.ndarray  # The same, without the zeros at the end.

    @classmethod
    def of(cls, digits: pa.Array) -> _Parts:
        is_scientific = _contain(digits, "e") | _contain(digits, "E")
        mantissas, exponents = digits, np.zeros(len(digits), np.int64)
        if is_scientific.any():
            halves = pc.split_pattern(pc.ascii_lower(digits), "e")
            powers = pc.ascii_ltrim(pc.list_element(halves.filter(is_scientific), 1), "+")
            mantissas = pc.list_element(halves, 0)
            exponents[is_scientific] = powers.cast(pa.int64())
        up_to_mark = pc.ascii_rtrim(mantissas, "0123456789")
        ends_with = {mark: np.asarray(pc.ends_with(up_to_mark, mark)) for mark in MARKS}
        has_mark = ends_with["."] | ends_with[","]
        n_typed = has_mark * (lengths(mantissas) - lengths(up_to_mark))
        n_used = has_mark * (lengths(pc.ascii_rtrim(mantissas, "0")) - lengths(up_to_mark))
        n_whole = lengths(mantissas) - n_typed - has_mark
        return cls(
            is_scientific, ends_with, has_mark, n_whole + exponents, n_typed, n_used - exponents
        )


def _grouped_number(mark: str, thousands: str | None) -> str:
    """A pattern for numbers with this decimal mark, whose digits may be grouped."""
    group = re.escape(thousands or f"{OTHER_MARK[mark]}'\u2019{_SPACES}")
    in_threes, as_in_india = rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+", r"[1-9]\d?(,\d\d)+,\d{3}"
    return rf"^(({in_threes}|{as_in_india}|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def _overflows_int64(text: str) -> bool:
    return not -(2**63) <= int(text) < 2**63


def word_forms(texts: pa.Array, is_word: np.ndarray) -> Flags:
    """Flag the forms of the words, which are the texts that are not numbers."""
    flags = {form: matches(texts, pattern, is_word) for form, pattern in _WORDS.items()}
    for form, pattern in _KINDS_OF_ELAPSED.items():
        flags[form] = matches(texts, pattern, flags[Form.ELAPSED])
    is_iso = matches(texts, ISO_TIME, is_word)
    flags[Form.DATE_LIKE] &= ~is_iso
    is_zoned = matches(texts, ZONE, is_iso)
    has_nanoseconds = matches(texts, r"\.\d{7}", is_iso)
    # A text such as 2024-02-30 has the form of a date, and only a cast can reject it.
    # A cast takes one zone and one unit, so the texts are tried in four sets.
    for zone in (None, "UTC"):
        for unit in ("us", "ns"):
            in_set = is_iso & (is_zoned == bool(zone)) & (has_nanoseconds == (unit == "ns"))
            is_iso[in_set] = _castable(texts.filter(in_set), pa.timestamp(unit, zone))
    return flags | {Form.ISO_LOCAL: is_iso & ~is_zoned, Form.ISO_ZONED: is_iso & is_zoned}


def guess_patterns(date: str) -> list[str]:
    """The strftime patterns by which a date may be read, from pandas' guesser."""
    # The guesser takes no year of two digits, so such a year is lent a century.
    day_and_month = r"^(\d\d?(?:[/.]\d\d?[/.]|[-/ ]?[A-Za-z]+[-/ ]?))"
    date, has_short_year = re.subn(rf"{day_and_month}(\d\d)\b", r"\g<1>20\2", date)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = [guess_datetime_format(date, dayfirst=first) for first in (True, False)]
    # Nobody writes the day between the year and the month, or the month first with dots.
    guesses = [each for each in guesses if each and not re.match(r"%Y.%d|%m\.", each)]
    guesses = [each.replace("%Y", "%y") if has_short_year else each for each in guesses]
    # "May" does not tell whether the names of the months are shortened.
    return [re.sub("%[bB]", month, each) for each in guesses for month in ("%b", "%B")]


def are_markers(texts: pa.Array, markers: Sequence[str], decimal_mark: str | None) -> pa.Array:
    """Which trimmed cells are gaps. A marker that is a number matches it however it is spelled."""
    found = pc.is_in(texts, pa.array(markers, pa.string()))
    with_points = (marker.replace(",", ".") for marker in markers)
    if values := [float(marker) for marker in with_points if re.match(_PLAIN, marker)]:
        grouping = r"\." if decimal_mark == "," else ","
        codes_or_grouped = pc.match_substring_regex(texts, rf"^0\d+$|{grouping}\d{{3}}$")
        texts = pc.ascii_ltrim(pc.replace_substring(texts, ",", "."), "+")
        numeric = pc.and_not(pc.match_substring_regex(texts, _PLAIN), codes_or_grouped)
        numbers = pc.if_else(numeric, texts, None).cast(pa.float64())
        found = pc.or_(found, pc.is_in(numbers, pa.array(values)))
    return found


def lengths(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.binary_length(texts))


def matches(texts: pa.Array, pattern: str, among: np.ndarray) -> np.ndarray:
    """Which texts match a pattern. Only those `among` are tried, because matching is slow."""
    found = np.zeros(len(texts), bool)
    found[among] = pc.match_substring_regex(texts.filter(among), pattern)
    return found


def _contain(texts: pa.Array, part: str) -> np.ndarray:
    return np.asarray(pc.match_substring(texts, part))


def _test(numbers: pa.Array, among: np.ndarray, is_too_long: Callable[[str], bool]) -> np.ndarray:
    """Try a test on the numbers `among`. Any of 100 digits is too long without being converted."""
    found = among.copy()
    found[among] = [
        len(text) > 99 or is_too_long(text) for text in numbers.filter(among).to_pylist()
    ]
    return found


def _castable(texts: pa.Array, wanted: pa.DataType) -> np.ndarray:
    """Which of the texts convert. Arrow fails a whole array at once, so this bisects."""
    with suppress(pa.ArrowInvalid):
        texts.cast(wanted)
        return np.ones(len(texts), bool)
    if (half := len(texts) // 2) == 0:
        return np.zeros(1, bool)
    return np.concatenate([_castable(texts[:half], wanted), _castable(texts[half:], wanted)])
