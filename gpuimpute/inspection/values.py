"""Values that are not what they seem: codes for no answer, wild numbers, and words for a gap."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from gpuimpute.inspection.sample import Finding, Sampled, listed
from gpuimpute.table.inference import is_numeral

_CODE = re.compile(r"-?(9+[6-9](\.9+)?|9\.9{2,}|(8{2,}|7{2,}|6{3,}))|-[1-9]|-32768|65535")
_SCALE_CODES = 7  # and 8 and 9, after a short scale
_NO_DATES = re.compile(r"(9999|0001|2999|2099)-|1899-12-3|1900-01-01|1970-01-01$|1753-01-01")
_GAP_WORDS = {"", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "."}
_DOUBT_WORDS = {"-", "--", "missing", "unknown", "refused", "don't know", "no answer", "n.a."}
_MOST_CODES, _MOST_WORDS, _MOST_LABELS = 4, 3, 1000
_WILD_RANGES = 10  # beyond the other values, in units of their range
_LIGHT_TAILS = 6  # ranges between the quartiles that span a column without heavy tails


def odd_values(column: Sampled) -> Iterator[Finding]:
    if column.kind in ("text", "object", "category"):
        yield from _words(column)
    elif (column.is_number or column.kind == "datetime") and column.n_distinct >= 3:
        found = _codes(column)
        yield from [found] if found else _wild(column)


def _is_code(column: Sampled, value: float) -> bool:
    if column.kind == "datetime":
        return abs(value) < 4e6 and _NO_DATES.match(column.value(value)) is not None
    return _CODE.fullmatch(f"{value:.7g}") is not None


def _codes(column: Sampled) -> Finding | None:
    values, counts = column.tally
    sure = _far_codes(column)
    if not (chosen := sure or _near_codes(column)):
        return None
    codes, rest = [column.value(values[k]) for k in chosen], np.delete(values, chosen)
    return Finding(
        column.name,
        "code" if sure else "possible code",
        f"{listed(codes)} in {counts[chosen].sum():,} row(s) {'looks like' if sure else 'may be'} "
        f"a code for no answer: the other values run from {column.value(rest[0])} to "
        f"{column.value(rest[-1])}.",
        {"missing": codes},
    )


def _far_codes(column: Sampled) -> list[int]:
    """The places in the tally of values at its ends that are spelled as codes and stand apart."""
    values, counts = column.tally
    places, ends = list(range(len(values))), (list[int](), list[int]())
    for end, side in zip(ends, (0, -1), strict=True):
        while len(end) < _MOST_CODES and len(places) > 2:
            value = values[places[side]]
            if (column.is_number and (value > 0) != bool(side)) or not _is_code(column, value):
                break
            end.append(places.pop(side))
    low, high, found = values[places[0]], values[places[-1]], []
    for end in filter(None, ends):
        nearest, repeated = values[end[-1]], counts[end].sum() > 1
        digits = max(sum(map(str.isdigit, f"{values[k]:.7g}")) for k in end)
        # A long run of nines is seldom chance. A short one must be repeated, or stand far off.
        is_far = max(low - nearest, nearest - high) > (high - low) * (
            0.5 if repeated or digits > 2 else 3
        )
        breaks_sign = column.is_number and repeated and nearest < -1 < low
        is_next = column.is_number and 0.85 * nearest < high < nearest  # as the year 99 is to 95
        if digits > 1 and not is_next and (is_far or (breaks_sign and low - nearest > 5)):
            found += end
    return sorted(found)


def _near_codes(column: Sampled) -> list[int]:
    """Those of codes that could be real: -9 below counts, 9 above a short scale, and a lone 0."""
    values, counts = column.tally
    if not column.is_number:
        return []
    first = int(np.searchsorted(values, 0))
    if 0 < first <= _MOST_CODES < len(values) - first and counts[:first].sum() > 2:
        apart = values[first] - values[first - 1] > 1 or (
            len(values) > 20 and counts[first - 1] > counts[first]
        )
        if apart and all(_is_code(column, value) for value in values[:first]):
            return list(range(first))
    scale = values[values < _SCALE_CODES]
    is_scale = len(scale) > 1 and scale[0] in (0, 1) and (np.diff(scale) == 1).all()
    if is_scale and values[-1] == 9 and counts[-1] > 2 and values[len(scale)] - scale[-1] > 2:
        return list(range(len(scale), len(values)))
    is_lone = values[0] == 0 and len(values) > 30 and values[1] > (values[-1] - values[1]) / 4
    return [0] * bool(is_lone and 2 < counts[0] < 0.1 * counts.sum())


def _wild(column: Sampled) -> Iterator[Finding]:
    """A few values far from a column whose tails are too light to explain them."""
    values, counts = column.tally
    if len(values) < 20:
        return
    ranks = np.cumsum(counts) / column.n_observed
    few = max(0.005, 1.5 / column.n_observed)
    low, first, third, high = values[np.searchsorted(ranks, [few, 0.25, 0.75, 1 - few + 1e-12])]
    reach = _WILD_RANGES * (high - low)
    wild = (values < low - reach) | (values > high + reach)
    rest = values[~wild]
    if wild.any() and 0 < rest[-1] - rest[0] < _LIGHT_TAILS * (third - first):
        found = [column.value(value) for value in values[wild]]
        yield Finding(
            column.name,
            "wild value",
            f"{listed(found)} lies far from the other values, which run from "
            f"{column.value(rest[0])} to {column.value(rest[-1])}.",
            {"missing": found},
        )


def _words(column: Sampled) -> Iterator[Finding]:
    codes, counts = column.tally
    common = np.argsort(-counts, kind="stable")[:_MOST_LABELS]
    texts = {str(column.value(codes[k])): int(counts[k]) for k in common}
    words = [text for text in texts if not is_numeral(text)]
    has_digits = any(character.isdigit() for word in words for character in word)
    if 0 < len(words) <= _MOST_WORDS and len(texts) > len(words) + 20 and not has_digits:
        message = f"It holds numbers, and also the words {listed(words)}."
        yield Finding(column.name, "stray word", message, {"missing": words, "type": "number"})
        return
    # Na is sodium, and among two-letter codes NA is Namibia or North America.
    spared = {"Na"} | (
        {"NA"} if all(len(text) <= 3 and text.isupper() for text in texts) else set()
    )
    for kind, known in (("stand-in", _GAP_WORDS), ("possible stand-in", _DOUBT_WORDS)):
        found = [text for text in words if text.strip().lower() in known and text not in spared]
        if found and len(found) < len(texts) - 1:
            n = sum(texts[text] for text in found)
            message = (
                f"{listed(found)} in {n:,} row(s) is read as a value, but may stand for a gap."
            )
            yield Finding(column.name, kind, message, {"missing": found})
