"""Decide each column's type and spelling from a file's profile, and never guess in silence.

A column has the first of these types that all its observed cells fit: the user's date format,
boolean, ISO 8601 time, clock time or duration, number, date in another form. Otherwise it is text.
Where a column reads in two ways, as 1,020 and 01/02/2024 do, the file's other columns may settle
it. If they do not, a message names the flag that will.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.io.base import Expected, listed
from gpuimpute.io.delimited.forms import LAST_MARK, MARKS, OTHER_MARK, READS_WITH, Form, are_markers
from gpuimpute.io.delimited.profile import FormOrPattern, Profile
from gpuimpute.io.styles import MAX_DECIMALS, MAX_PRECISION, Style, parse_pattern
from gpuimpute.progress import warn_caller
from gpuimpute.settings import mention
from gpuimpute.table.parsing import are_stray_words, format_time

_TEXT = Style("text")
# If this share of a column has one form, the rest are likely to be mistakes.
_NEARLY_ALL = 0.9
_MANY_MEASUREMENTS = 20  # With fewer distinct ones, such as "5 mg" and "10 mg", they are levels.
_POINT_CURRENCIES = ("$", "£", "¥", "₹")  # Prices in these are written with a decimal point.
_DECIMAL128_DIGITS = 38
_HOLDS: dict[FormOrPattern, str] = {
    Form.BOOLEAN: "true or false",
    Form.ELAPSED: "durations",
    Form.CLOCK: "times of day",
    **dict.fromkeys((Form.NUMBER, *READS_WITH.values()), "numbers"),
}


@dataclass(frozen=True)
class Conventions:
    """What the columns that read in only one way say of the whole file.

    Attributes
    ----------
    sep : str
    decimal_mark : str or None
    date_start : str or None
        "%d" if the day comes first, and "%m" if the month does.
    """

    sep: str
    decimal_mark: str | None
    date_start: str | None

    @classmethod
    def of(cls, profile: Profile, sep: str) -> Conventions:
        def fits(form: FormOrPattern) -> np.ndarray:
            return (profile.counts[form] == profile.n_observed) & (profile.n_observed > 0)

        marks = [
            mark
            for mark in MARKS
            if (fits(READS_WITH[mark]) & ~fits(READS_WITH[OTHER_MARK[mark]])).any()
        ]
        guessed = [each for each in profile.patterns if each not in profile.given_patterns]
        fits_one = np.sum([fits(pattern) for pattern in guessed], axis=0) == 1
        starts = {each[:2] for each in guessed if (fits(each) & fits_one).any()} & {"%d", "%m"}
        return cls(
            sep, marks[0] if len(marks) == 1 else None, starts.pop() if len(starts) == 1 else None
        )


def infer_styles(profile: Profile, sep: str, expected: Expected) -> list[Style]:
    """The style of each column. With a model, it is one that suits what the model was fitted on."""
    options, conventions, styles = profile.options, Conventions.of(profile, sep), []
    unused, texts, categorical = map(set, (options.unused, options.texts, options.categorical))
    for position, name in enumerate(profile.names):
        fitted = expected.get(name, expected.get(position)) if expected else None
        is_read = expected is None or fitted is not None
        matters = is_read and name not in unused and not options.lenient
        column = ColumnTyper(profile, position, conventions, matters, name in categorical)
        if fitted is not None and fitted.kind != "empty":
            style = column.conform(fitted)
        else:
            style = _TEXT if name in texts else column.choose()
        # Only numbers and dates have a plain spelling that the rules can read among kept words.
        if profile.has_kept_words[position] and style.kind not in ("integer", "number", "time"):
            style = _TEXT
        styles.append(style)
    return styles


@dataclass
class ColumnTyper:
    """Chooses the style of one column.

    Attributes
    ----------
    matters : bool
        The run uses the column, so a doubt about it is worth a message.
    is_categorical : bool
        The user has said that it is.
    """

    profile: Profile
    position: int
    conventions: Conventions
    matters: bool
    is_categorical: bool

    def __post_init__(self) -> None:
        self.name, self.options = self.profile.names[self.position], self.profile.options
        self.n_observed = int(self.profile.n_observed[self.position])

    def count(self, form: FormOrPattern) -> int:
        return int(self.profile.counts[form][self.position])

    def all_fit(self, form: FormOrPattern) -> bool:
        return self.count(form) == self.n_observed

    def choose(self) -> Style:
        """The style of a column that no model has been fitted on."""
        if not self.n_observed:
            return Style("empty")
        if (given := self.options.date_format) and self.all_fit(given):
            return self._dated(given)
        if self.all_fit(Form.BOOLEAN):
            return self._boolean()
        if style := self._iso():
            return style
        if self.all_fit(Form.NUMBER):
            return self._numbers_or_codes()
        if self.is_categorical:
            return _TEXT
        if self.all_fit(Form.ELAPSED) and not self.all_fit(Form.RATIO):
            return self._elapsed("clock" if self.all_fit(Form.CLOCK) else "duration")
        if pattern := self._only_pattern():
            return self._dated(pattern)
        if self.matters:
            self._refuse_stray_words()
            self._warn_if_text_is_doubtful()
        return _TEXT

    def conform(self, fitted: Style) -> Style:
        """Read the column as a model needs it. Its fills are rounded as they were when fitted."""
        if fitted.kind == "text":
            return fitted
        if not self.n_observed:
            usual = self.conventions.decimal_mark if fitted.kind in ("integer", "number") else None
            mark = self.options.decimal_mark or usual or fitted.decimal
            return fitted if mark == fitted.decimal else replace(fitted, decimal=mark, thousands="")
        if fitted.kind == "time":
            return self._conform_time(fitted)
        forms = {"boolean": Form.BOOLEAN, "clock": Form.CLOCK, "duration": Form.ELAPSED}
        if not self.all_fit(needed := forms.get(fitted.kind, Form.NUMBER)):
            raise self._misfit(needed, was_fitted=True)
        if needed is Form.NUMBER:
            return self._conform_number(fitted)
        if fitted.example:
            return fitted
        return self._boolean() if needed is Form.BOOLEAN else self._elapsed(fitted.kind)

    def _conform_number(self, fitted: Style) -> Style:
        found = self._numeric(fitted)
        was, now = ((style.prefix + style.suffix).strip() for style in (fitted, found))
        if was and now and was != now:
            raise InputError(f"Column {self.name!r} was fitted in {was}, but is in {now}.")
        if found.precision:
            return replace(found, kind="number")
        return replace(
            found,
            kind="integer" if fitted.kind == found.kind == "integer" else "number",
            decimals=fitted.decimals,
            padding=fitted.padding,
            thousands=found.thousands or fitted.thousands.replace(found.decimal, ""),
        )

    def _conform_time(self, fitted: Style) -> Style:
        for known in filter(None, (self.options.date_format, fitted.pattern)):
            if self.all_fit(known):
                return self._patterned(known)
        if found := self._iso():
            is_held = not fitted.pattern and found.type in (fitted.type, pa.date32())
            return fitted if is_held and bool(found.zone) == bool(fitted.zone) else found
        if not fitted.pattern and (pattern := self._only_pattern()):
            return self._dated(pattern)
        raise self._misfit(self._commonest_time(), was_fitted=True)

    def _boolean(self) -> Style:
        first = self.profile.examples[Form.BOOLEAN][self.position]
        word = "TRUE" if first.isupper() else "true" if first.islower() else "True"
        return Style("boolean", example=word)

    def _iso(self) -> Style | None:
        for form in (Form.ISO_LOCAL, Form.ISO_ZONED):
            if self.all_fit(form):
                return Style("time", example=self.profile.examples[form][self.position])
        return None

    def _elapsed(self, kind: str) -> Style:
        example = self.profile.examples[Form.ELAPSED][self.position]
        return Style(kind, example=example, padding=1 if self.count(Form.ONE_DIGIT_HOUR) else 2)

    def _numbers_or_codes(self) -> Style:
        """Whole numbers with zeros in front, or too long to be quantities, are codes."""
        if self.is_categorical and self.count(Form.DECORATED) and not self.options.decimal:
            return _TEXT
        try:
            style = self._numeric()
        except InputError:
            if self.matters and not self.is_categorical:
                raise
            return _TEXT
        has_codes = self.count(Form.ZERO_PADDED) or self.count(Form.BEYOND_INT64)
        return _TEXT if has_codes and not self._has_fractions(style.decimal) else style

    def _has_fractions(self, mark: str) -> bool:
        return bool(self.count(LAST_MARK[mark]) or self.count(Form.SCIENTIFIC))

    def _numeric(self, fitted: Style | None = None) -> Style:
        profile, position = self.profile, self.position
        prefix, suffix = self._unit()
        mark = self._decimal_mark(fitted, (prefix + suffix).strip())
        is_whole = not (self._has_fractions(mark) or self.count(Form.BEYOND_INT64))
        decimals, precision = int(profile.decimals[mark][position]), 0
        if self.count(Form.BEYOND_FLOAT64) and not is_whole:
            needed = int(profile.n_whole_digits[position]) + decimals
            precision = next((n for n in (_DECIMAL128_DIGITS, MAX_PRECISION) if needed <= n), 0)
        padding = int(profile.padding[mark][position])
        return Style(
            "integer" if is_whole else "number",
            decimals,
            0 if padding == MAX_DECIMALS else padding,
            decimal=mark,
            thousands=self._grouping_mark(mark),
            prefix=prefix,
            suffix=suffix,
            precision=precision,
        )

    def _unit(self) -> tuple[str, str]:
        """What stands before and after every number. A mix of units is refused."""
        units = sorted(unit for unit in self.profile.units.get(self.position, ()) if any(unit))
        symbols = ["".join(unit).strip() for unit in units]
        if len(set(symbols)) > 1 or 0 < self.count(Form.WITH_UNIT) < self.n_observed:
            raise InputError(
                f"The numbers in column {self.name!r} are not all in one unit, such as "
                f"{symbols[0]}. Correct them, or pass {mention('categorical', self.name)}."
            )
        return units[0] if units else ("", "")

    def _grouping_mark(self, decimal_mark: str) -> str:
        digits = "".join(self.profile.units.get(self.position, {}).values())
        if found := re.search(rf"[^\d{decimal_mark}eE+-]", digits):
            return found[0]
        other = OTHER_MARK[decimal_mark]
        return other if self.count(LAST_MARK[other]) else ""

    def _decimal_mark(self, fitted: Style | None, unit: str) -> str:
        given, sep = self.options.decimal_mark, self.conventions.sep
        marks = [mark for mark in given or MARKS if self.all_fit(READS_WITH[mark])]
        if not marks:
            likeliest = given or max(MARKS, key=lambda mark: self.count(READS_WITH[mark]))
            raise self._misfit(READS_WITH[likeliest], was_fitted=fitted is not None)
        if len(marks) == 1:
            return marks[0]

        # Every cell reads both ways: it has no mark, or three digits after its only one.
        seen = "," if self.count(Form.LAST_MARK_COMMA) else "."
        if sep == "," and seen == ".":
            return "."
        if self.conventions.decimal_mark:
            return self.conventions.decimal_mark
        if not self.count(LAST_MARK[seen]) or (fitted and fitted.decimals is not None):
            return fitted.decimal if fitted else "."
        if unit in _POINT_CURRENCIES or (sep == "," and not self.all_fit(Form.LAST_MARK_COMMA)):
            return "."
        doubt = (
            f"In column {self.name!r}, a number such as 1{seen}020 may be about one or about a "
            f"thousand. Pass {mention('decimal', seen)} for the first, or "
            f"{mention('thousands', seen)} for the second."
        )
        if seen == ",":
            raise InputError(doubt)
        if sep == ";" and self.matters:
            warn_caller(f"{doubt} It is read as the first.")
        return "."

    def _only_pattern(self) -> str | None:
        """The one way in which all the column's dates read, if there is one."""
        fitting = [pattern for pattern in self.profile.patterns if self.all_fit(pattern)]
        if len({pattern[:2] for pattern in fitting}) > 1:
            fitting = [each for each in fitting if each[:2] == self.conventions.date_start]
        return fitting[0] if fitting else None

    def _dated(self, pattern: str) -> Style:
        """Find which fields are typed without a zero in front, by trying each way on examples."""
        examples = self.profile.dates.get(self.position, [])
        times = parse_pattern(pa.array(examples, pa.string()), pattern).to_pylist()
        pairs = [(time, text) for time, text in zip(times, examples, strict=True) if time]
        choices = [
            (part, f"%-{part[1]}") if re.fullmatch("%[dmHI]", part) else (part,)
            for part in re.split("(%[dmHI])", pattern)
        ]
        ways = map("".join, product(*choices))
        best = max(ways, key=lambda way: sum(format_time(t, way) == text for t, text in pairs))
        return self._patterned(best)

    def _patterned(self, pattern: str) -> Style:
        """With ``%z`` the style needs an example, from which its fills take their offset."""
        if "%z" not in pattern:
            return Style("time", pattern=pattern)
        # A given pattern may describe ISO 8601 times, whose example is kept apart from `dates`.
        iso_example = self.profile.examples[Form.ISO_ZONED].get(self.position, "")
        examples = self.profile.dates.get(self.position, [iso_example])
        return Style("time", pattern=pattern, example=examples[0])

    def _commonest_time(self) -> FormOrPattern:
        candidates: list[FormOrPattern] = [Form.ISO_LOCAL, Form.ISO_ZONED, *self.profile.patterns]
        return max(candidates, key=self.count)

    def _refuse_stray_words(self) -> None:
        """Stop if a few cells keep a column from being numbers or dates."""
        if self.count(Form.NUMBER) and are_stray_words(
            n_cells=self.n_observed,
            n_word_cells=self.n_observed - self.count(Form.NUMBER),
            n_words=int(self.profile.n_words[self.position]),
            n_numbers=int(self.profile.n_numbers[self.position]),
            in_file=True,
            has_codes=self.count(Form.ZERO_PADDED) > 0,
        ):
            raise self._misfit(Form.NUMBER)
        time = self._commonest_time()
        if _NEARLY_ALL * self.n_observed <= self.count(time) < self.n_observed:
            raise self._misfit(time)

    def _warn_if_text_is_doubtful(self) -> None:
        half, nearly_all = self.n_observed / 2, _NEARLY_ALL * self.n_observed
        has_many_words = self.profile.n_words[self.position] > _MANY_MEASUREMENTS
        word = self.profile.misfits[Form.NUMBER][self.position]
        if self.count(Form.NUMBER) - self.count(Form.DECORATED) >= half:
            doubt = f"mixes numbers with words, such as {word.text[:60]!r} in row {word.row}"
        elif self.count(Form.MEASUREMENT) >= nearly_all and has_many_words:
            doubt = f"seems to hold numbers with units, such as {word.text[:60]!r}"
        elif half <= self.count(Form.ELAPSED) < self.n_observed:
            word = self.profile.misfits[Form.ELAPSED][self.position]
            doubt = f"mixes times with other cells, such as {word.text[:60]!r} in row {word.row}"
        elif ways := [way for way in self.profile.patterns if self.all_fit(way)]:
            flags = " or ".join(mention("date_format", way) for way in ways)
            doubt = f"holds dates that may have the day or the month first (pass {flags})"
        elif self.count(Form.DATE_LIKE) >= half:
            flag = mention("date_format")
            doubt = f"seems to hold dates, but not all in one known form (see {flag})"
        else:
            return
        warn_caller(f"Column {self.name!r} {doubt}, so it is read as text.")

    def _misfit(self, form: FormOrPattern, was_fitted: bool = False) -> InputError:
        """The error for the first cell that does not have the form of its column."""
        misfits, holds = self.profile.misfits, _HOLDS.get(form, "dates")
        cell = misfits[form].get(self.position) or misfits[Form.ISO_LOCAL][self.position]
        if form in READS_WITH.values():
            mark = "." if form is Form.READS_WITH_POINT else ","
            cure = f"Correct it: it does not read with {mark!r} as the decimal mark"
            if 2 * self.count(READS_WITH[OTHER_MARK[mark]]) > self.n_observed + self.count(form):
                cure += f". If the mark is the other, pass {mention('decimal', OTHER_MARK[mark])}"
        elif self.options.listed(self.name) is not self.options.na:
            cure = "Correct it, or list it under missing in the column's rule"
        else:
            # The flag replaces the usual markers, so the advice repeats those that are in use.
            in_use = {marker: None for own in self.profile.markers.values() for marker in own}
            markers = [*filter(None, in_use), cell.text[:40]]
            cure = f"Correct it, or make it a gap with {mention('na', markers)}"
        if cell.row == 1 and self.options.header and form not in READS_WITH.values():
            more_rows = mention("header_rows", self.options.header_rows + 1)
            skipping = mention("skip_rows", cell.line - 1)
            cure += f". If the row holds units, pass {more_rows}"
            cure += f". If it holds the names, pass {skipping}"
        elif holds == "dates":
            cure += f", or pass {mention('date_format')}"
        if not was_fitted:
            cure += f". If the values are categories, pass {mention('categorical', self.name)}"
        return InputError(
            f"Column {self.name!r} {'was fitted on' if was_fitted else 'seems to hold'} {holds}, "
            f"but row {cell.row} (line {cell.line}) has {cell.text[:60]!r}. {cure}."
        )


def columns_where_na_is_a_value(profile: Profile, styles: list[Style]) -> set[int]:
    """NA may be Namibia's code. It is kept, with a warning, in quotes or among such codes."""
    found = set()
    for position, name in enumerate(profile.names):
        is_open = styles[position].kind == "text" and profile.options.listed(name) is None
        if not (is_open and profile.markers[position]["NA"]):
            continue
        n_codes = profile.counts[Form.TWO_CAPITALS][position]
        is_among_codes = 0 < n_codes == profile.n_observed[position]
        # R quotes every text but NA, so an NA without quotes among quoted codes is a gap.
        if profile.na_quoted[position] or (is_among_codes and not profile.quoted[position]):
            found.add(position)
    if found:
        warn_caller(
            f"NA is kept as a value in {listed([profile.names[at] for at in sorted(found)])}, "
            f"where it is in quotes or among two-letter codes. If it is a gap, pass "
            f"{mention('na', 'NA')}."
        )
    return found


def warn_of_unmet_markers(met: Counter[str], profile: Profile) -> None:
    """A marker that the user gave and that no cell holds may be mistyped."""
    options, spellings = profile.options, pa.array(list(met), pa.string())
    for marker in filter(None, map(str.strip, options.na or ())):
        if not are_markers(spellings, [marker], options.decimal_mark).true_count:
            warn_caller(f"{mention('na', marker)} matches no cell.")
