"""What the cells of a CSV file look like, counted for all its columns at once."""

from __future__ import annotations

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from gpuimpute.io.base import Expected
from gpuimpute.io.delimited.records import Block
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.styles import ISO_TIME, MAX_DECIMALS, ZONE, parse_times

_SPACES, _UNITS = " \u00a0\u202f", "$€£¥₹%"
_UNIT = f"[{_SPACES}]?[{_UNITS}][{_SPACES}]?"
_PLAIN = r"^[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?$"
_DRESSED = (
    rf"^(?P<open>[-+\x{{2212}}(]?)(?P<prefix>(?:{_UNIT})?)(?P<sign>-?)"
    rf"(?P<digits>[\d.,](?:[^\pL{_UNITS}()/:-]*\d)?(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?P<suffix>(?:{_UNIT})?)(?P<close>\)?)$"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*"
_DATE = (
    rf"^(\pL+, )?(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[-/ ]?{_MONTH}[-/ ]?\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})($|[ ,T].*:)"
)
_WORDS = {
    "boolean": "(?i)^(true|false)$",
    "code": "^[A-Z]{2}$",
    "quantity": r"^[-+]?\d+([.,]\d+)? ?[\pL°/²³]{1,6}$",
    "date": _DATE,
}
_MOST_PATTERNS, _EXAMPLES = 24, 50
_FLOAT_DIGITS = 17


@dataclass(frozen=True)
class Cell:
    row: int
    line: int
    text: str


class Survey:
    """Gathered block by block. Each distinct text of a block is examined once.

    Attributes
    ----------
    counts : dict of (p,) arrays
        The observed cells of each kind. The kinds "." and "," are the numbers that can be read
        with that decimal mark, and a kind with "%" in it is the dates that fit that pattern.
    misfits : dict
        By kind and column, the first observed cell that is not of the kind.
    decimals, padding : dict of (p,) arrays
        By decimal mark, the most decimals that are used, and the fewest that are typed.
    n_distinct : (2, p) array
        The most distinct words, and numbers, in one block.
    quoted, na_quoted : (p,) bool arrays
        Whether the first value, and the first NA, is typed in quotes that it does not need.
    """

    def __init__(self, names: list[str], options: ReadOptions, expected: Expected) -> None:
        self.names, self.options, self.n_rows, p = names, options, 0, len(names)
        self.counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(p, np.int64))
        self.misfits: dict[str, dict[int, Cell]] = defaultdict(dict)
        self.markers: dict[int, Counter[str]] = defaultdict(Counter)
        self.decimals = {mark: np.zeros(p, np.int64) for mark in ".,"}
        self.padding = {mark: np.full(p, MAX_DECIMALS) for mark in ".,"}
        self.whole_digits, self.n_distinct = np.zeros(p, np.int64), np.zeros((2, p), np.int64)
        self.quoted, self.na_quoted = np.zeros((2, p), bool)
        self.dress: dict[int, dict[tuple[str, str], str]] = defaultdict(dict)  # with an example
        self.examples: dict[int, list[str]] = {}  # of dates, and of true or false
        self.longest_time: dict[int, str] = {}
        known = [options.date_format, *(style.pattern for style in (expected or {}).values())]
        self.given_patterns = list(dict.fromkeys(filter(None, known)))
        self.patterns = dict.fromkeys(self.given_patterns)
        self._by_markers: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._by_markers[options.markers(name)].append(position)

    def add(self, block: Block) -> None:
        if not len(block.lines):
            return
        coded = pa.concat_arrays(block.cells).dictionary_encode()
        texts = pc.utf8_trim_whitespace(coded.dictionary)
        codes = coded.indices.to_numpy().reshape(len(self.names), -1)
        self._note_gaps(block, texts, codes := codes.copy())
        # From here on, a gap has the code of an added text that is of no kind.
        texts, observed = pa.concat_arrays([texts, pa.array([""])]), codes < len(texts)
        fresh = np.flatnonzero(observed.any(axis=1) & (self.counts["observed"] == 0))
        self.quoted[fresh] = block.are_quoted(observed[fresh].argmax(axis=1), fresh)
        self.counts["observed"] += observed.sum(axis=1)

        kinds = self._note_numbers(texts, codes)
        word = ~kinds["number"]
        kinds |= {kind: _matches(texts, pattern, word) for kind, pattern in _WORDS.items()}
        kinds |= self._note_times(texts, codes, word, kinds["date"])
        for j in _columns_with(kinds["boolean"], codes):
            self.examples.setdefault(
                j, [texts[codes[j, kinds["boolean"][codes[j]].argmax()]].as_py()]
            )
        for kind, fits in kinds.items():
            found = fits[codes] if fits.any() else np.zeros(codes.shape, bool)
            self.counts[kind] += np.count_nonzero(found, axis=1)
            if kind in (".", ",", "number", "boolean", "time", "zoned") or "%" in kind:
                self._note_misfits(kind, observed & ~found, block, texts, codes)
        ranked = np.sort(codes, axis=1)
        first = np.diff(ranked, axis=1, prepend=-1).astype(bool) & (ranked < len(texts) - 1)
        n_numbers = np.count_nonzero(first & kinds["number"][ranked], axis=1)
        np.maximum(self.n_distinct, [first.sum(axis=1) - n_numbers, n_numbers], out=self.n_distinct)
        self.n_rows += len(block.lines)

    def _note_gaps(self, block: Block, texts: pa.Array, codes: np.ndarray) -> None:
        """Count the gaps by their spelling, and give them the code `len(texts)`."""
        gaps = np.zeros(codes.shape, bool)
        for markers, positions in self._by_markers.items():
            gaps[positions] = np.asarray(are_markers(texts, markers, self.options))[
                codes[positions]
            ]
        columns, rows = np.nonzero(gaps)
        pairs = columns * len(texts) + codes[gaps]
        pairs, firsts, counts = np.unique(pairs, return_index=True, return_counts=True)
        spellings, fresh = texts.take(pairs % len(texts)).to_pylist(), []
        for first, text, count in zip(firsts.tolist(), spellings, counts.tolist(), strict=True):
            own = self.markers[int(columns[first])]
            fresh += [first] * (text == "NA" and text not in own)
            own[text] += count
        self.na_quoted[columns[fresh]] = block.are_quoted(rows[fresh], columns[fresh])
        codes[gaps] = len(texts)

    def _note_misfits(
        self, kind: str, misfits: np.ndarray, block: Block, texts: pa.Array, codes: np.ndarray
    ) -> None:
        known = self.misfits[kind]
        columns = np.setdiff1d(np.flatnonzero(misfits.any(axis=1)), list(known))
        rows = misfits.argmax(axis=1)[columns]
        found = texts.take(codes[columns, rows]).to_pylist()
        places = zip(
            (self.n_rows + rows + 1).tolist(), block.lines[rows].tolist(), found, strict=True
        )
        known.update(zip(columns.tolist(), (Cell(*place) for place in places), strict=True))

    def _note_numbers(self, texts: pa.Array, codes: np.ndarray) -> dict[str, np.ndarray]:
        plain = _matches(texts, _PLAIN, np.ones(len(texts), bool))
        dressed = _matches(texts, _DRESSED, ~plain)
        parts = pc.extract_regex(texts.filter(dressed), _DRESSED)
        field = dict(zip(parts.type.names, parts.flatten(), strict=True))
        signs = pc.binary_join_element_wise(field["open"], field["sign"], field["close"], "")
        digits = pc.if_else(
            pc.match_substring_regex(signs, r"^([^()]?|\(\))$"), field["digits"], ""
        )
        digits = pc.replace_with_mask(pc.ascii_ltrim(texts, "+-"), dressed, digits)
        digits = pc.if_else(plain | dressed, digits, "")

        scientific = _contain(digits, "e") | _contain(digits, "E")
        mantissas, exponents = digits, np.zeros(len(texts), np.int64)
        if scientific.any():
            halves = pc.split_pattern(pc.ascii_lower(digits), "e")
            powers = pc.ascii_ltrim(pc.list_element(halves.filter(scientific), 1), "+")
            mantissas = pc.list_element(halves, 0)
            exponents[scientific] = powers.cast(pa.int64())
        heads = pc.ascii_rtrim(mantissas, "0123456789")
        last = {mark: np.asarray(pc.ends_with(heads, mark)) for mark in ".,"}
        marked, length = last["."] | last[","], _lengths(mantissas)
        typed = marked * (length - _lengths(heads))
        used = marked * (_lengths(pc.ascii_rtrim(mantissas, "0")) - _lengths(heads)) - exponents
        whole = length - typed - marked + exponents

        kinds = {"number": plain.copy(), "fraction .": last["."], "fraction ,": last[","]}
        for mark, other in (".,", ",."):
            group = re.escape(self.options.thousands or f"{other}'\u2019{_SPACES}")
            pattern = (
                rf"^(([1-9]\d{{0,2}}([{group}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}|\d+)([{mark}]\d*)?"
                rf"|[{mark}]\d+)([eE][-+]?\d+)?$"
            )
            surely = plain & ~last[other]
            kinds[mark] = surely | _matches(
                digits, pattern, dressed | (plain & ~surely & (typed == 3))
            )
            kinds["number"] |= kinds[mark]
            most = np.where(last[other], 0, used).astype(np.int32)[codes].max(axis=1)
            fewest = np.where(kinds[mark] & ~scientific, typed * last[mark], MAX_DECIMALS)
            self.decimals[mark] = np.maximum(self.decimals[mark], most).clip(max=MAX_DECIMALS)
            self.padding[mark] = np.minimum(
                self.padding[mark], fewest.astype(np.int32)[codes].min(axis=1)
            )
        self.whole_digits = np.maximum(self.whole_digits, whole.astype(np.int32)[codes].max(axis=1))
        self._note_dress(field, dressed, dressed & kinds["number"], codes)

        long = plain & ~scientific & (whole + used > 15)
        lead = np.asarray(pc.starts_with(digits, "0")) & (length > 1)
        return kinds | {
            "dressed": dressed & kinds["number"],
            "scientific": scientific,
            "zero padded": lead & ~marked & ~scientific,
            "too long": _those(
                texts, long & ~marked & (whole > 18), lambda t: not -(2**63) <= int(t) < 2**63
            ),
            "inexact": _inexact(digits, long, whole),
        }

    def _note_dress(
        self,
        field: dict[str, pa.Array],
        dressed: np.ndarray,
        numbers: np.ndarray,
        codes: np.ndarray,
    ) -> None:
        """Note what surrounds each column's numbers, with the longest digits that it does."""
        places = np.cumsum(dressed) - 1
        for j in _columns_with(numbers, codes):
            own = places[np.unique(codes[j][numbers[codes[j]]])]
            parts = (field[name].take(own).to_pylist() for name in ("prefix", "suffix", "digits"))
            for prefix, suffix, digits in zip(*parts, strict=True):
                known = self.dress[j].get((prefix, suffix), "")
                self.dress[j][prefix, suffix] = max(known, digits, key=len)
            bare = (field["prefix"].take(own), field["suffix"].take(own))
            with_unit = np.zeros(len(dressed), bool)
            with_unit[np.flatnonzero(dressed)[own]] = (_lengths(bare[0]) + _lengths(bare[1])) > 0
            self.counts["unit"][j] += np.count_nonzero(with_unit[codes[j]])

    def _note_times(
        self, texts: pa.Array, codes: np.ndarray, word: np.ndarray, dates: np.ndarray
    ) -> dict[str, np.ndarray]:
        iso = _matches(texts, ISO_TIME, word)
        dates &= ~iso
        zoned, fine = _matches(texts, ZONE, iso), _matches(texts, r"\.\d{7}", iso)
        for zone, unit in [(zone, unit) for zone in (None, "UTC") for unit in ("us", "ns")]:
            these = iso & (zoned == bool(zone)) & (fine == (unit == "ns"))
            iso[these] = _castable(texts.filter(these), pa.timestamp(unit, zone))
        lengths = _lengths(texts) * iso
        for j in _columns_with(iso, codes):
            longest = texts[codes[j, lengths[codes[j]].argmax()]].as_py()
            self.longest_time[j] = max(self.longest_time.get(j, ""), longest, key=len)
        for j in _columns_with(dates, codes):
            if j not in self.examples:
                own = np.unique(codes[j][dates[codes[j]]])
                self.examples[j] = texts.take(own[:: -(-len(own) // _EXAMPLES)]).to_pylist()
                if len(self.patterns) < _MOST_PATTERNS:
                    self.patterns |= dict.fromkeys(_guess_patterns(self.examples[j][0]))
        kinds = {"time": iso & ~zoned, "zoned": iso & zoned}
        for pattern in self.patterns:
            among = _lengths(texts) > 0 if pattern in self.given_patterns else dates
            kinds[pattern] = among.copy()
            kinds[pattern][among] = parse_times(texts.filter(among), pattern).is_valid()
        return kinds


def are_markers(texts: pa.Array, markers: Sequence[str], options: ReadOptions) -> pa.Array:
    """Which trimmed cells are gaps. A marker that is a number matches it however it is spelled."""
    found = pc.is_in(texts, pa.array(markers))
    if values := [float(m) for each in markers if re.match(_PLAIN, m := each.replace(",", "."))]:
        grouping = r"\." if options.decimal_mark == "," else ","
        codes_or_grouped = pc.match_substring_regex(texts, rf"^0\d+$|{grouping}\d{{3}}$")
        texts = pc.ascii_ltrim(pc.replace_substring(texts, ",", "."), "+")
        numeric = pc.and_not(pc.match_substring_regex(texts, _PLAIN), codes_or_grouped)
        numbers = pc.if_else(numeric, texts, None).cast(pa.float64())
        found = pc.or_(found, pc.is_in(numbers, pa.array(values)))
    return found


def _guess_patterns(text: str) -> list[str]:
    """The ways to read a date, by pandas' guesser. It takes no year of two digits."""
    text, n_short = re.subn(
        r"^(\d\d?(?:[/.]\d\d?[/.]|[-/ ]?[A-Za-z]+[-/ ]?))(\d\d)\b", r"\g<1>20\2", text
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = [guess_datetime_format(text, dayfirst=first) for first in (True, False)]
    # Nobody writes the day between the year and the month, or the month first with dots.
    guesses = [each for each in guesses if each and not re.match(r"%Y.%d|%m\.", each)]
    guesses = [each.replace("%Y", "%y") if n_short else each for each in guesses]
    return [re.sub("%[bB]", month, each) for each in guesses for month in ("%b", "%B")]


def _columns_with(flags: np.ndarray, codes: np.ndarray) -> list[int]:
    return np.flatnonzero(flags[codes].any(axis=1)).tolist() if flags.any() else []


def _lengths(texts: pa.Array) -> np.ndarray:
    return np.asarray(pc.binary_length(texts))


def _contain(texts: pa.Array, part: str) -> np.ndarray:
    return np.asarray(pc.match_substring(texts, part))


def _matches(texts: pa.Array, pattern: str, among: np.ndarray) -> np.ndarray:
    fits = np.zeros(len(texts), bool)
    fits[among] = pc.match_substring_regex(texts.filter(among), pattern)
    return fits


def _those(texts: pa.Array, among: np.ndarray, test: Callable[[str], bool]) -> np.ndarray:
    fits = among.copy()
    fits[among] = [len(text) > 99 or test(text) for text in texts.filter(among).to_pylist()]
    return fits


def _inexact(digits: pa.Array, long: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """The `long` numbers that float64 would round."""
    significant = np.zeros(len(digits), np.int64)
    bare = pc.replace_substring(digits.filter(long), ".", "")
    significant[long] = _lengths(pc.ascii_trim(bare, "0"))
    large = _those(digits, long & (whole > 15), lambda t: int(float(t)) != int(t.split(".")[0]))
    return large | (significant > _FLOAT_DIGITS)


def _castable(texts: pa.Array, wanted: pa.DataType) -> np.ndarray:
    """Which of the texts convert. Arrow fails whole arrays, so bisect."""
    with suppress(pa.ArrowInvalid):
        texts.cast(wanted)
        return np.ones(len(texts), bool)
    if (half := len(texts) // 2) == 0:
        return np.zeros(1, bool)
    return np.concatenate([_castable(texts[:half], wanted), _castable(texts[half:], wanted)])
