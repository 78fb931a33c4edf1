"""Count what the cells of a text file look like, for all its columns at once.

The cells of a block are dictionary-encoded, so each distinct text is classified only once (see
`forms`). `inference` then decides each column's type from the counts.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.io.base import Expected
from gpuimpute.io.delimited import forms
from gpuimpute.io.delimited.block import TextBlock
from gpuimpute.io.delimited.forms import MARKS, READS_WITH, Flags, Form, Numerals, are_markers
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.styles import MAX_DECIMALS, parse_pattern

# A form, or the strftime pattern that a date fits.
FormOrPattern = Form | str

# Each pattern is tried on every date in the file, so their number is capped.
_MOST_PATTERNS = 24
_N_DATE_EXAMPLES = 50
# A column can have each of these as its type. The first cell that does not fit is remembered.
_TYPES = (Form.NUMBER, *READS_WITH.values(), Form.BOOLEAN, Form.ISO_LOCAL, Form.ISO_ZONED)
_TYPES += (Form.ELAPSED, Form.CLOCK)


@dataclass(frozen=True)
class Cell:
    """A cell to show in a message. Rows and lines are counted from 1."""

    row: int
    line: int
    text: str


class Profile:
    """What has been seen in the p columns of a file. Each dict of columns is keyed by position.

    Attributes
    ----------
    n_observed : (p,) array
    counts : dict of (p,) arrays
        The observed cells that have each form, or that fit each pattern.
    misfits : dict of dicts
        By form or pattern, and by column, the first observed cell that does not fit.
    markers : dict of Counter
        The gaps, by how they are spelled.
    decimals, padding : dict of (p,) arrays
        By decimal mark, the most decimals that are used, and the fewest that are typed.
    n_whole_digits, n_words, n_numbers : (p,) arrays
        The most digits in front of a mark, and the most distinct words and numbers in one block.
    quoted, na_quoted : (p,) bool arrays
        Whether the first value, and the first NA, is typed in quotes that it does not need.
    has_kept_words : (p,) bool array
    units : dict of dicts
        For each prefix and suffix of a column's decorated numbers, the longest digits it has.
    dates : dict of lists
        Some of a column's dates that are not ISO 8601.
    examples : dict of dicts
        By form and column, the first boolean, and the longest time.
    patterns : dict
        Its keys are the date patterns that are tried: `given_patterns`, and then the guesses.
    """

    def __init__(self, names: list[str], options: ReadOptions, expected: Expected) -> None:
        self.names, self.options, self.n_rows = names, options, 0
        p = len(names)
        self.n_observed, self.n_whole_digits, self.n_words, self.n_numbers = np.zeros((4, p), int)
        self.counts: dict[FormOrPattern, np.ndarray] = defaultdict(lambda: np.zeros(p, int))
        self.misfits: dict[FormOrPattern, dict[int, Cell]] = defaultdict(dict)
        self.markers: dict[int, Counter[str]] = defaultdict(Counter)
        self.decimals = {mark: np.zeros(p, int) for mark in MARKS}
        self.padding = {mark: np.full(p, MAX_DECIMALS) for mark in MARKS}
        self.quoted, self.na_quoted = np.zeros((2, p), bool)
        # A fit must allow for a column's own kept words even if only later rows will hold them.
        # A word that is kept under "*" counts only where it is met.
        own = options.own_kept if expected is None else {}
        self.has_kept_words = np.array([n in own and bool(options.kept_words(n)) for n in names])
        self.units: dict[int, dict[tuple[str, str], str]] = defaultdict(dict)
        self.dates: dict[int, list[str]] = {}
        self.examples: dict[Form, dict[int, str]] = defaultdict(dict)
        known = [options.date_format, *(style.pattern for style in (expected or {}).values())]
        self.given_patterns = list(dict.fromkeys(filter(None, known)))
        self.patterns = dict.fromkeys(self.given_patterns)
        self._columns_by_markers: dict[tuple[str, ...], list[int]] = defaultdict(list)
        self._columns_by_kept_words: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._columns_by_markers[options.markers(name)].append(position)
            if words := options.kept_words(name):
                self._columns_by_kept_words[words].append(position)

    def add(self, block: TextBlock) -> None:
        """Count one more block of rows."""
        if not len(block.lines):
            return
        texts, codes = self._encode(block)
        is_observed = codes < len(texts) - 1
        first_seen = np.flatnonzero(is_observed.any(axis=1) & (self.n_observed == 0))
        first_rows = is_observed[first_seen].argmax(axis=1)
        self.quoted[first_seen] = block.are_quoted(first_rows, first_seen)
        self.n_observed += is_observed.sum(axis=1)

        numerals = Numerals(texts, self.options.thousands)
        flags = numerals.flags | forms.word_forms(texts, ~numerals.flags[Form.NUMBER])
        self._note_digits(numerals, codes)
        self._note_units(numerals, codes)
        self._note_distinct(flags[Form.NUMBER], codes)
        self._note_examples(texts, flags, codes)
        tried: list[tuple[FormOrPattern, np.ndarray]] = [*flags.items()]
        tried += self._try_patterns(texts, flags).items()
        for form, fits in tried:
            found = fits[codes] if fits.any() else np.zeros(codes.shape, bool)
            self.counts[form] += np.count_nonzero(found, axis=1)
            if form in _TYPES or form in self.patterns:
                self._note_misfits(form, is_observed & ~found, block, texts, codes)
        self.n_rows += len(block.lines)

    def _encode(self, block: TextBlock) -> tuple[pa.Array, np.ndarray]:
        """The block's distinct texts, and each cell's index among them, as (p, n_rows).

        The last text is empty. It stands for the gaps and the kept words, which have no type.
        """
        encoded = pa.concat_arrays(block.cells).dictionary_encode()
        texts = pc.utf8_trim_whitespace(encoded.dictionary)
        codes = encoded.indices.to_numpy().reshape(len(self.names), -1).copy()
        is_gap = np.zeros(codes.shape, bool)
        for markers, positions in self._columns_by_markers.items():
            is_marker = np.asarray(are_markers(texts, markers, self.options.decimal_mark))
            is_gap[positions] = is_marker[codes[positions]]
        self._note_gaps(block, texts, codes, is_gap)
        for words, positions in self._columns_by_kept_words.items():
            is_kept = np.asarray(pc.is_in(texts, pa.array(words)))[codes[positions]]
            self.has_kept_words[positions] |= is_kept.any(axis=1)
            is_gap[positions] |= is_kept
        codes[is_gap] = len(texts)
        return pa.concat_arrays([texts, pa.array([""])]), codes

    def _note_gaps(
        self, block: TextBlock, texts: pa.Array, codes: np.ndarray, is_gap: np.ndarray
    ) -> None:
        columns, rows = np.nonzero(is_gap)
        column_and_text = columns * len(texts) + codes[is_gap]
        pairs, firsts, counts = np.unique(column_and_text, return_index=True, return_counts=True)
        spellings, first_nas = texts.take(pairs % len(texts)).to_pylist(), []
        for first, text, count in zip(firsts.tolist(), spellings, counts.tolist(), strict=True):
            own = self.markers[int(columns[first])]
            if text == "NA" and text not in own:
                first_nas.append(first)
            own[text] += count
        self.na_quoted[columns[first_nas]] = block.are_quoted(rows[first_nas], columns[first_nas])

    def _note_digits(self, numerals: Numerals, codes: np.ndarray) -> None:
        for mark in MARKS:
            most = numerals.decimals_used(mark)[codes].max(axis=1).clip(max=MAX_DECIMALS)
            fewest = numerals.decimals_typed(mark)[codes].min(axis=1)
            self.decimals[mark] = np.maximum(self.decimals[mark], most)
            self.padding[mark] = np.minimum(self.padding[mark], fewest)
        longest = numerals.n_whole.astype(np.int32)[codes].max(axis=1)
        self.n_whole_digits = np.maximum(self.n_whole_digits, longest)

    def _note_units(self, numerals: Numerals, codes: np.ndarray) -> None:
        for position, own in _by_column(numerals.flags[Form.DECORATED], codes):
            parts = (numerals.prefixes, numerals.suffixes, numerals.digits)
            units = self.units[position]
            for prefix, suffix, digits in zip(
                *(p.take(own).to_pylist() for p in parts), strict=True
            ):
                units[prefix, suffix] = max(units.get((prefix, suffix), ""), digits, key=len)

    def _note_distinct(self, is_number: np.ndarray, codes: np.ndarray) -> None:
        ranked, gap_code = np.sort(codes, axis=1), len(is_number) - 1
        is_new = np.diff(ranked, axis=1, prepend=-1).astype(bool) & (ranked != gap_code)
        n_numbers = np.count_nonzero(is_new & is_number[ranked], axis=1)
        self.n_numbers = np.maximum(self.n_numbers, n_numbers)
        self.n_words = np.maximum(self.n_words, is_new.sum(axis=1) - n_numbers)

    def _note_examples(self, texts: pa.Array, flags: Flags, codes: np.ndarray) -> None:
        for position, own in _by_column(flags[Form.BOOLEAN], codes, distinct=False):
            self.examples[Form.BOOLEAN].setdefault(position, texts[own[0]].as_py())
        lengths = forms.lengths(texts)
        for form in (Form.ISO_LOCAL, Form.ISO_ZONED, Form.ELAPSED):
            known = self.examples[form]
            for position, own in _by_column(flags[form], codes, distinct=False):
                longest = texts[own[lengths[own].argmax()]].as_py()
                known[position] = max(known.get(position, ""), longest, key=len)
        for position, own in _by_column(flags[Form.DATE_LIKE], codes):
            if position not in self.dates:
                step = -(-len(own) // _N_DATE_EXAMPLES)
                self.dates[position] = texts.take(own[::step]).to_pylist()
                if len(self.patterns) < _MOST_PATTERNS:
                    self.patterns |= dict.fromkeys(forms.guess_patterns(self.dates[position][0]))

    def _try_patterns(self, texts: pa.Array, flags: Flags) -> dict[str, np.ndarray]:
        """Which texts fit each pattern. A guess is only tried on what looks like a date."""
        found = {}
        for pattern in self.patterns:
            is_given = pattern in self.given_patterns
            among = forms.lengths(texts) > 0 if is_given else flags[Form.DATE_LIKE]
            found[pattern] = among.copy()
            found[pattern][among] = parse_pattern(texts.filter(among), pattern).is_valid()
        return found

    def _note_misfits(
        self,
        form: FormOrPattern,
        is_misfit: np.ndarray,
        block: TextBlock,
        texts: pa.Array,
        codes: np.ndarray,
    ) -> None:
        known = self.misfits[form]
        columns = np.setdiff1d(np.flatnonzero(is_misfit.any(axis=1)), list(known))
        rows = is_misfit.argmax(axis=1)[columns]
        numbers, lines = (self.n_rows + rows + 1).tolist(), block.lines[rows].tolist()
        cells = map(Cell, numbers, lines, texts.take(codes[columns, rows]).to_pylist())
        known.update(zip(columns.tolist(), cells, strict=True))


def _by_column(
    flags: np.ndarray, codes: np.ndarray, distinct: bool = True
) -> list[tuple[int, np.ndarray]]:
    """Each column that has a flagged text, with the codes of those: distinct, or row by row."""
    if not flags.any():
        return []
    is_flagged = flags[codes]
    positions = np.flatnonzero(is_flagged.any(axis=1)).tolist()
    found = [(position, codes[position, is_flagged[position]]) for position in positions]
    return [(position, np.unique(own) if distinct else own) for position, own in found]
