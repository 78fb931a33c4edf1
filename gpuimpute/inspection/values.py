"""Find values that are not what they seem: wild numbers, and words that stand for a gap."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuimpute.inspection.finding import Finding, listed
from gpuimpute.inspection.sample import SampledColumn
from gpuimpute.table.parsing import FEW_WORDS, is_numeral

_GAP_WORDS = {"", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "."}
_DOUBT_WORDS = {"-", "--", "missing", "unknown", "refused", "don't know", "no answer", "n.a."}
_MOST_LABELS = 1000  # the commonest, which bounds the time that a column of free text takes
_FEWEST_NUMBERS = 20  # distinct ones. Fewer may be a scale, on which a word or a far value is real.
_WILD_RANGES = 10  # beyond the other values, in units of their range
_LIGHT_TAILS = 6  # interquartile ranges that span a column without heavy tails


def odd_values(column: SampledColumn) -> Iterator[Finding]:
    if column.kind in ("text", "object", "category"):
        yield from _odd_words(column)
    elif (column.is_number or column.kind == "datetime") and column.n_distinct >= _FEWEST_NUMBERS:
        yield from _wild_values(column)


def _wild_values(column: SampledColumn) -> Iterator[Finding]:
    """A few values far from a column whose tails are too light to explain them."""
    values, counts = column.tally
    ranks = np.cumsum(counts) / column.n_observed
    tail = max(0.005, 1.5 / column.n_observed)
    low, first, third, high = values[np.searchsorted(ranks, [tail, 0.25, 0.75, 1 - tail + 1e-12])]
    margin = _WILD_RANGES * (high - low)
    is_wild = (values < low - margin) | (values > high + margin)
    rest = values[~is_wild]
    if is_wild.any() and 0 < rest[-1] - rest[0] < _LIGHT_TAILS * (third - first):
        wild = [column.value(value) for value in values[is_wild]]
        message = (
            f"{listed(wild)} lies far from the other values, which run from "
            f"{column.value(rest[0])} to {column.value(rest[-1])}."
        )
        yield Finding(column.name, "wild value", message, {"missing": wild})


def _odd_words(column: SampledColumn) -> Iterator[Finding]:
    codes, counts = column.tally
    commonest = np.argsort(-counts, kind="stable")[:_MOST_LABELS]
    count_of = {str(column.value(codes[k])): int(counts[k]) for k in commonest}
    words = [text for text in count_of if not is_numeral(text)]

    has_digits = any(character.isdigit() for word in words for character in word)
    is_mostly_numbers = len(count_of) - len(words) > _FEWEST_NUMBERS
    if 0 < len(words) <= FEW_WORDS and is_mostly_numbers and not has_digits:
        message = f"It holds numbers, and also the words {listed(words)}."
        yield Finding(column.name, "stray word", message, {"missing": words, "type": "number"})
        return

    # Na is sodium, and among short codes in capitals NA is Namibia or North America.
    are_short_codes = all(len(text) <= 3 and text.isupper() for text in count_of)
    real_words = {"Na", "NA"} if are_short_codes else {"Na"}
    for kind, known in (("stand-in", _GAP_WORDS), ("possible stand-in", _DOUBT_WORDS)):
        found = [text for text in words if text.strip().lower() in known and text not in real_words]
        # With only one other value, the word is more likely to mean "no" than "not known".
        if found and len(count_of) - len(found) > 1:
            n_rows = sum(count_of[text] for text in found)
            message = (
                f"{listed(found)} in {n_rows:,} row(s) is read as a value, but may stand for a gap."
            )
            yield Finding(column.name, kind, message, {"missing": found})
