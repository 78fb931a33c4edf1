"""Decide a CSV column's type from all of its cells, and refuse to guess where they disagree."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.records import Block
from gpuimpute.io.styles import (
    ISO_TIME,
    MAX_DECIMALS,
    ZONE,
    Style,
    parse_times,
    plain_numbers,
    trim_cells,
)
from gpuimpute.settings import mention

# Among numbers, words are mistakes when they are this rare or this few. Otherwise the column
# holds codes, some of which happen to be all digits.
STRAY_SHARE = 0.1
STRAY_WORDS = 2
MANY_VALUES = 20

_SPACES = " \u00a0\u202f"
_UNITS = "$€£¥₹%"
_DRESSED_NUMBER = (
    rf"^[-+\x{{2212}}(]?[{_UNITS}]?[{_SPACES}]?-?(\d+|\d{{1,3}}([.,'\x{{2019}}{_SPACES}]\d{{3}})+)"
    rf"([.,]\d+)?([eE][-+]?\d+)?[{_SPACES}]?[{_UNITS}]?[-)]?$"
)
_LOCAL_DATE = r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}/\d\d?/\d\d?|\d\d?[- ]\pL{3,9}[- ]\d{2,4})\b"
_QUANTITY = r"^[-+]?\d+([.,]\d+)? ?[\pL°/²³]{1,6}$"


@dataclass(frozen=True)
class _Cell:
    row: int
    line: int
    text: str


class ColumnSurvey:
    """What the cells of one column look like, gathered block by block.

    Attributes
    ----------
    markers : Counter
        The gaps, by how they are spelled.
    quoted : bool
        Whether the column's values are typed in quotes.
    """

    def __init__(self, name: str, position: int, options: ReadOptions) -> None:
        self.name, self.position, self.options = name, position, options
        self.markers: Counter[str] = Counter()
        self.quoted = False
        self.n_observed = 0
        self._n_rows = 0
        self._counts: Counter[str] = Counter()
        self._first_not: dict[str, _Cell] = {}
        self._distinct: dict[bool, set[str]] = {True: set(), False: set()}
        self._decimals, self._padding = 0, MAX_DECIMALS
        self._integers, self._zero_padded, self._too_long = True, False, False
        self._time, self._true = "", "True"

        point = re.escape(options.decimal)
        groups = (
            rf"\d{{1,3}}(\x{{{ord(options.thousands):x}}}\d{{3}})+|" if options.thousands else ""
        )
        self._number = rf"^[-+]?(({groups}\d+)({point}\d*)?|{point}\d+)([eE][-+]?\d{{1,3}})?$"

    def add(self, block: Block) -> None:
        """Take in the next block. Each distinct text is examined once."""
        coded = block.cells[self.position].dictionary_encode()
        codes = coded.indices.to_numpy()
        texts, is_gap = trim_cells(coded.dictionary, self.options)
        counts = np.bincount(codes, minlength=len(texts))
        observed = ~_flags(is_gap)
        for code in np.flatnonzero(~observed):
            self.markers[texts[code].as_py()] += int(counts[code])
        if observed.any() and not self.n_observed:
            self.quoted = block.is_quoted(int(observed[codes].argmax()), self.position)
        self.n_observed += int(counts[observed].sum())

        for kind, fits in self._classify(texts, observed).items():
            self._counts[kind] += int(counts[fits & observed].sum())
            misfits = observed & ~fits
            if kind not in self._first_not and misfits.any():
                row = int(misfits[codes].argmax())
                text = texts[codes[row]].as_py()
                self._first_not[kind] = _Cell(self._n_rows + row + 1, block.lines[row], text)
        self._n_rows += len(codes)

    def _classify(self, texts: pa.Array, observed: np.ndarray) -> dict[str, np.ndarray]:
        number = _matches(texts, self._number, observed)
        word = observed & ~number
        for is_number, chosen in ((True, number), (False, word)):
            if len(self._distinct[is_number]) <= MANY_VALUES:
                self._distinct[is_number].update(texts.filter(chosen)[:99].to_pylist())
        if number.any():
            self._note_numbers(plain_numbers(texts.filter(number), self.options))
        boolean = _matches(texts, "(?i)^(true|false)$", word)
        if boolean.any() and not self._counts["boolean"]:
            first = texts[int(boolean.argmax())].as_py()
            self._true = "TRUE" if first.isupper() else "true" if first.islower() else "True"
        pattern = self.options.date_format
        return {
            "number": number,
            "dressed": number | _matches(texts, _DRESSED_NUMBER, word),
            "boolean": boolean,
            "time": self._note_times(texts, _matches(texts, ISO_TIME, word)),
            "pattern": _flags(parse_times(texts, pattern).is_valid()) if pattern else word & False,
            "quantity": _matches(texts, _QUANTITY, word),
            "local date": _matches(texts, _LOCAL_DATE, word),
        }

    def _note_numbers(self, texts: pa.Array) -> None:
        texts = pc.ascii_lower(texts)
        scientific = _flags(pc.match_substring(texts, "e"))
        exponents = np.zeros(len(texts), np.int64)
        if scientific.any():
            parts = pc.split_pattern(texts, "e")
            powers = pc.list_element(parts.filter(scientific), 1)
            exponents[scientific] = pc.ascii_ltrim(powers, "+").cast(pa.int64()).to_numpy()
            texts = pc.list_element(parts, 0)
        point = pc.find_substring(texts, ".").to_numpy()
        typed = np.where(point < 0, 0, pc.binary_length(texts).to_numpy() - point - 1)
        used = pc.binary_length(pc.ascii_rtrim(texts, "0")).to_numpy() - point - 1
        used = np.where(point < 0, 0, used) - exponents
        self._decimals = min(max(self._decimals, int(used.max())), MAX_DECIMALS)
        self._padding = int(typed[~scientific].min(initial=self._padding))
        self._integers &= bool((point < 0).all() and not scientific.any())
        if self._integers:
            self._zero_padded |= pc.any(pc.match_substring_regex(texts, r"^0\d")).as_py()
            try:
                texts.cast(pa.int64())
            except pa.ArrowInvalid:
                self._too_long = True

    def _note_times(self, texts: pa.Array, fits: np.ndarray) -> np.ndarray:
        """Narrow `fits` to real times that have a UTC offset if and only if the first has."""
        if not fits.any():
            return fits
        first = Style("time", example=self._time or texts[int(fits.argmax())].as_py())
        fits = fits & (_matches(texts, ZONE, fits) == bool(first.zone))
        if not fits.any():
            return fits
        lengths = np.where(fits, pc.binary_length(texts).to_numpy(), 0)
        self._time = max(self._time, texts[int(lengths.argmax())].as_py(), key=len)
        wanted = Style("time", example=self._time).type
        return _castable(texts, fits, wanted)

    def style(self, expected: Style | None = None, used: bool = True) -> Style:
        """Choose the column's style.

        `expected` is what a fitted model saw in this column. One that is not `used` only passes
        through, so nothing in it is a mistake.
        """
        if expected is not None and expected.kind != "empty":
            return self._conform(expected)
        n = self.n_observed
        if not n:
            return Style("empty")
        if self._counts["pattern"] == n:
            return Style("time", pattern=self.options.date_format or "")
        if self._counts["number"] == n:
            if self._integers and (self._zero_padded or self._too_long):
                return Style("text")
            return self._numeric()
        if self._counts["boolean"] == n:
            return Style("boolean", example=self._true)
        if self._counts["time"] == n:
            return Style("time", example=self._time)
        if used and self.name not in self.options.categorical:
            self._object_to_text()
        return Style("text")

    def _numeric(self) -> Style:
        kind = "integer" if self._integers and not self._too_long else "number"
        return Style(kind, self._decimals, self._padding % MAX_DECIMALS)

    def _conform(self, expected: Style) -> Style:
        if expected.kind == "text":
            return expected
        kind = {"integer": "number"}.get(expected.kind, expected.kind)
        if kind == "time" and self.options.date_format and self._counts["pattern"]:
            kind, expected = "pattern", Style("time", pattern=self.options.date_format)
        if self._counts[kind] < self.n_observed:
            raise self._stray(kind, fitted=True)
        if kind == "number":
            whole = expected.kind == self._numeric().kind == "integer"
            return replace(expected, kind="integer" if whole else "number")
        if kind == "time" and self._time:
            found = Style("time", example=self._time)
            same = not expected.pattern and found.type in (expected.type, pa.date32())
            return expected if same and bool(found.zone) == bool(expected.zone) else found
        if kind == "boolean" and not expected.example:
            return replace(expected, example=self._true)
        return expected

    def _object_to_text(self) -> None:
        """Stop, or warn, if a column that is not all numbers or times seems meant to be."""
        n, counts = self.n_observed, self._counts
        few_words = len(self._distinct[False]) <= STRAY_WORDS
        many_numbers = len(self._distinct[True]) > MANY_VALUES
        mostly = (1 - STRAY_SHARE) * n
        if (few_words and (2 * counts["number"] > n or many_numbers)) or (
            counts["dressed"] >= mostly and not (self._zero_padded and self._integers)
        ):
            raise self._stray("number")
        for kind in ("time", "pattern"):
            if counts[kind] >= mostly:
                raise self._stray(kind)
        if 2 * counts["number"] >= n:
            word = self._first_not["number"]
            advice = f"mixes numbers with words, such as {word.text!r} in row {word.row}"
        elif counts["quantity"] >= mostly and len(self._distinct[False]) > MANY_VALUES:
            advice = f"seems to hold numbers with units, such as {self._first_not['number'].text!r}"
        elif 2 * counts["local date"] >= n:
            advice = (
                f"seems to hold dates, but not all in one known form (see {mention('date_format')})"
            )
        else:
            return
        message = f"Column {self.name!r} {advice}, so it is read as text."
        warnings.warn(message, GpuImputeWarning, stacklevel=2)

    def _stray(self, kind: str, fitted: bool = False) -> InputError:
        cell = self._first_not[kind]
        holds = {"number": "numbers", "boolean": "true or false"}.get(kind, "dates")
        if kind == "number" and self._counts["dressed"] > self._counts["number"]:
            cure = _cure_for_number(cell.text, self.options)
        else:
            cure = None
        if cure is None:
            markers = [*filter(None, self.markers), cell.text[:40]]
            cure = f"Correct it, or make it a gap with {mention('na', markers)}"
            if cell.row == 1 and not fitted:
                cure += f", or pass {mention('skip_rows')} if it is part of the header"
            elif holds == "dates":
                cure += f", or pass {mention('date_format')}"
        if not fitted:
            cure += f". If the values are categories, pass {mention('categorical', self.name)}"
        return InputError(
            f"Column {self.name!r} {'was fitted on' if fitted else 'seems to hold'} {holds}, but "
            f"row {cell.row} (line {cell.line}) has {cell.text[:60]!r}. {cure}."
        )


def _cure_for_number(text: str, options: ReadOptions) -> str | None:
    if not pc.match_substring_regex(text, _DRESSED_NUMBER).as_py():
        return None
    marks = re.findall(r"\D", text.lstrip("+-").lower().partition("e")[0])
    if not marks or any(mark not in f".,'\u2019{_SPACES}" for mark in marks):
        return "Save the column as plain numbers, without symbols or units"
    cures = []
    if len(set(marks)) == 2 and marks[-1] in ".,":
        cures.append(f"{mention('thousands', marks[0])} {mention('decimal', marks[-1])}")
    else:
        if len(marks) == 1 and marks[0] in ".,":
            cures.append(f"{mention('decimal', marks[0])} for a decimal mark")
        if re.search(r"\D\d{3}$", text):
            cures.append(f"{mention('thousands', marks[0])} for grouped digits")
    return "Pass " + ", or ".join(cures) if cures else None


def _flags(values: pa.Array) -> np.ndarray:
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _matches(texts: pa.Array, pattern: str, among: np.ndarray) -> np.ndarray:
    fits = np.zeros(len(texts), bool)
    if among.any():
        fits[among] = _flags(pc.match_substring_regex(texts.filter(among), pattern))
    return fits


def _castable(texts: pa.Array, among: np.ndarray, wanted: pa.DataType) -> np.ndarray:
    """Which of the texts marked in `among` convert. Arrow fails whole arrays, so bisect."""
    try:
        texts.filter(among).cast(wanted)
    except pa.ArrowInvalid:
        if len(texts) == 1:
            return among & False
        half = len(texts) // 2
        halves = slice(half), slice(half, None)
        return np.concatenate([_castable(texts[s], among[s], wanted) for s in halves])
    return among
