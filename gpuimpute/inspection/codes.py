"""Find numbers and dates that stand for "no answer", such as -200 among temperatures.

A code lies at one end of a column, apart from the real values. The evidence is how far apart it
lies, whether it repeats more often than the real values beside it, and whether other columns hold
it too. Its digits matter only when that evidence is weak: a single 999 is more likely to be a
code than a single 984.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuimpute.inspection.finding import Finding, listed
from gpuimpute.inspection.sample import SampledColumn

# People pad a code with one repeated digit, as in 99, 9998, -888 and 999.9.
_PADDED = re.compile(r"-?(9+[6-9](\.9+)?|9\.9{2,}|8{2,}|7{2,}|6{3,})")
_ONE_DECIMAL = re.compile(r"-?[1-9]\d*\.\d")
# The first and last days of calendars, which databases and spreadsheets store for an empty date.
_LIMIT_DATES = re.compile(r"(9999|0001|2999|2099)-|1899-12-3|1900-01-01|1970-01-01$|1753-01-01")
_MOST_CODES = 4  # at one end of a column. More would take a second cluster of values for codes.
_FEWEST_REPEATS = 3
_TAIL_VALUES = 5  # the real values beside a code, whose spacing and counts it is compared with
_MANY_VALUES = 10  # With fewer real values, one far from them may be just another dose or size.
_SPIKE = 3  # times the count of the real values beside it
_CLEAR_GAP = 8  # times their spacing, which chance leaves about once in a hundred smooth tails
_FAR, _VERY_FAR = 2, 3  # ranges of the real values. Nearer than these lie real top doses and caps.
_BEYOND_TAILS = 10  # ranges, which even a heavy tail seldom leaps
_LIGHT_TAILS = 6  # interquartile ranges that span a column without heavy tails
_FIRST_SCALE_CODE = 7  # Surveys put 7, 8 and 9 after a short rating scale.
_LEAST_DISTANCE = 0.25  # ranges of the real values. Any nearer, and it is just their tail.
_SHARING_COLUMNS = 3  # that suspect the same value, and so confirm it


@dataclass(frozen=True)
class _Outliers:
    """The `size` most extreme distinct values at one end of a column, as candidates for codes.

    `values` and `counts` run from the other end of the column towards this one.
    """

    column: SampledColumn
    values: np.ndarray
    counts: np.ndarray
    size: int

    @property
    def codes(self) -> np.ndarray:
        return self.values[-self.size :]

    @property
    def rest(self) -> np.ndarray:
        return self.values[: -self.size]

    @property
    def n_rows(self) -> int:
        return int(self.counts[-self.size :].sum())

    @property
    def repeats(self) -> bool:
        return bool(self.counts[-self.size :].min() >= _FEWEST_REPEATS)

    @cached_property
    def gap(self) -> float:
        return float(abs(self.codes[0] - self.rest[-1]))

    @cached_property
    def distance(self) -> float:
        """The gap to the real values, in units of their range."""
        return self.gap / float(abs(self.rest[-1] - self.rest[0]))

    @cached_property
    def has_clear_gap(self) -> bool:
        """Whether the gap is far wider than the spacing of the real values beside it."""
        tail = self.rest[-_TAIL_VALUES - 1 :]
        return bool(self.gap > _CLEAR_GAP * abs(tail[-1] - tail[0]) / (len(tail) - 1))

    @cached_property
    def is_spike(self) -> bool:
        """Whether a code repeats more than the real values do, as they would in a panel."""
        tail_counts = self.counts[: -self.size][-_TAIL_VALUES:]
        return bool(self.counts[-self.size :].max() >= _SPIKE * np.median(tail_counts))

    @property
    def breaks_sign(self) -> bool:
        return bool(self.codes[0] < 0 <= self.rest[-1])

    @property
    def is_padded(self) -> bool:
        return all(_PADDED.fullmatch(f"{code:.7g}") for code in self.codes)

    @property
    def has_light_tails(self) -> bool:
        ranks = np.cumsum(self.counts[: -self.size])
        first, third = self.rest[np.searchsorted(ranks, ranks[-1] * np.array([0.25, 0.75]))]
        return bool(abs(self.rest[-1] - self.rest[0]) < _LIGHT_TAILS * abs(third - first))

    def is_code(self) -> bool:
        """Whether this column alone shows that the values are codes."""
        if self.column.kind == "datetime":
            return self._is_limit_date() and self.distance > 0.5
        return self._repeats_far_off() or self._is_padded_and_apart()

    def is_suspect(self) -> bool:
        """Whether the values would be codes if other columns held them too."""
        if not self.column.is_number or not self.repeats or len(self.rest) < _TAIL_VALUES:
            return False
        if self.breaks_sign:
            return self.gap > 1 or (self.is_spike and len(self.rest) > 2 * _MANY_VALUES)
        return self.distance > 0.5 and self.has_clear_gap and self.is_spike

    def _repeats_far_off(self) -> bool:
        if not (self.repeats and self.has_clear_gap and len(self.rest) >= _TAIL_VALUES):
            return False
        if self.distance > _VERY_FAR and self.has_light_tails:
            return self.is_spike or bool((self.codes % 1 == 0).all())
        least_distance = _FAR if self.has_light_tails else _BEYOND_TAILS
        is_apart = self.breaks_sign or self.distance > least_distance
        return is_apart and self.is_spike and len(self.rest) >= _MANY_VALUES

    def _is_padded_and_apart(self) -> bool:
        # The year 99 follows 95, however few years the column spans.
        if not self.is_padded or 0.85 * self.codes[0] < self.rest[-1] < self.codes[0]:
            return False
        if self.n_rows > 1:
            return self.distance > 0.5 or (self.breaks_sign and self.gap > 5)
        is_long = np.abs(self.codes).max() > 100
        return self.distance > (0.5 if is_long else _VERY_FAR)

    def _is_limit_date(self) -> bool:
        if np.abs(self.codes).max() > 4e6:  # These days lie beyond any calendar.
            return False
        return all(_LIMIT_DATES.match(self.column.value(code)) for code in self.codes)


def missing_codes(columns: list[SampledColumn]) -> Iterator[Finding]:
    """Yield a finding for each column that holds a code, or may hold one."""
    columns = [c for c in columns if (c.is_number or c.kind == "datetime") and c.n_distinct >= 3]
    candidates = [list(_candidates(column)) for column in columns]
    sure = [_codes_of(each for each in own if each.is_code()) for own in candidates]
    suspects = [
        _codes_of(each for each in own if each.is_suspect()) | _after_scale(column)
        for column, own in zip(columns, candidates, strict=True)
    ]

    n_suspecting = Counter(code for codes in suspects for code in codes)
    shared = {code for code, count in n_suspecting.items() if count >= _SHARING_COLUMNS}
    plain = set[float]().union(*sure)
    for column, own, codes, suspected in zip(columns, candidates, sure, suspects, strict=True):
        # A value that is plainly a code in one column needs little evidence in the others.
        codes = codes | _codes_of(each for each in own if plain.issuperset(each.codes))
        if suspected & shared:
            codes |= suspected
        if codes:
            yield _finding(column, codes, "code")
        elif possible := suspected or _lone_zero(column):
            yield _finding(column, possible, "possible code")


def _candidates(column: SampledColumn) -> Iterator[_Outliers]:
    """The sets of extreme values that a gap parts from the rest, at both ends of a column."""
    values, counts = column.tally
    for direction in (1, -1):
        ordered = values[::direction]
        # Most columns have no candidate, and plain floats show that at the least cost.
        start, end = float(ordered[0]), ordered[-_MOST_CODES - 1 :].tolist()
        for size in range(1, min(_MOST_CODES, len(values) - 2) + 1):
            codes, last = end[-size:], end[-size - 1]
            gap, span = abs(codes[0] - last), abs(last - start)
            if column.is_number and not all(_may_be_code(code, direction) for code in codes):
                break
            if gap > _LEAST_DISTANCE * span or codes[0] < 0 <= last:
                yield _Outliers(column, ordered, counts[::direction], size)


def _may_be_code(value: float, direction: int) -> bool:
    """Codes are chosen to be impossible: negative below the values, or large above them.

    They are also typed by hand, so a value with many decimals was measured or computed.
    """
    is_impossible = value < 0 if direction < 0 else value >= 9
    if not is_impossible:
        return False
    digits = f"{value:.7g}"  # which undoes the rounding of a 32-bit float
    return value.is_integer() or bool(_ONE_DECIMAL.fullmatch(digits) or _PADDED.fullmatch(digits))


def _codes_of(candidates: Iterable[_Outliers]) -> set[float]:
    return {code for candidate in candidates for code in candidate.codes.tolist()}


def _after_scale(column: SampledColumn) -> set[float]:
    """The 9, and perhaps the 7 and 8, that stand apart above a rating scale such as 1 to 5."""
    values, counts = column.tally
    if not column.is_number or values[-1] != 9 or counts[-1] < _FEWEST_REPEATS:
        return set()
    scale, codes = values[values < _FIRST_SCALE_CODE], values[values >= _FIRST_SCALE_CODE]
    is_scale = len(scale) > 1 and scale[0] in (0, 1) and (np.diff(scale) == 1).all()
    return set(codes.tolist()) if is_scale and codes[0] - scale[-1] > 2 else set()


def _lone_zero(column: SampledColumn) -> set[float]:
    """A few zeros far below a measurement, such as a blood pressure, that cannot be 0."""
    values, counts = column.tally
    if not column.is_number or values[0] != 0 or len(values) <= 30:
        return set()
    is_apart = values[1] > (values[-1] - values[1]) / 4
    return {0.0} if is_apart and _FEWEST_REPEATS <= counts[0] < 0.1 * counts.sum() else set()


def _finding(column: SampledColumn, codes: set[float], kind: str) -> Finding:
    values, counts = column.tally
    is_code = np.isin(values, list(codes))
    written, rest = [column.value(code) for code in values[is_code]], values[~is_code]
    verb = "looks like" if kind == "code" else "may be"
    message = (
        f"{listed(written)}, in {counts[is_code].sum():,} of {counts.sum():,} cells checked, "
        f"{verb} a code for no answer: the other values run from {column.value(rest[0])} to "
        f"{column.value(rest[-1])}."
    )
    return Finding(column.name, kind, message, {"missing": written})
