"""Values that are not what they seem: codes for no answer, wild numbers, and words for a gap."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from gpuimpute.inspection.sample import Finding, Sampled, listed
from gpuimpute.table.inference import is_numeral

_CODE = re.compile(r"-?(9+[6-9](\.9+)?|9\.9{2,}|(8{2,}|7{2,}|6{3,}))|-[1-9]|-32768|65535")
_SCALE_CODES = (7, 8, 9)
_NO_DATES = re.compile(r"(9999|0001|2999|2099)-|1899-12-3|1900-01-01|1970-01-01$|1753-01-01")
_GAP_WORDS = {"", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "."}
_DOUBT_WORDS = {"-", "--", "missing", "unknown", "refused", "don't know", "no answer", "n.a."}
_MOST_CODES, _MOST_WORDS, _MOST_LABELS = 4, 3, 1000
_WILD_RANGES = 5  # beyond the other values, in units of their range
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
    """Look at each end for values that are spelled like codes, and stand apart from the rest."""
    values, counts = column.tally
    low, high = 0, len(values)
    while low < _MOST_CODES and high - low > 2 and _is_code(column, values[low]) and (values[low] < 0 or not column.is_number):
        low += 1
    while len(values) - high < _MOST_CODES and high - low > 2 and _is_code(column, values[high - 1]) and values[high - 1] > 0:
        high -= 1
    span, sure, maybe = values[high - 1] - values[low], list[int](), list[int]()
    for end, distance in ((range(low), values[low] - values[max(low - 1, 0)]), (range(high, len(values)), values[min(high, len(values) - 1)] - values[high - 1])):
        if not end:
            continue
        n, digits = counts[end].sum(), min(sum(map(str.isdigit, f"{values[k]:.7g}")) for k in end)
        below_zero = column.is_number and values[end[0]] < 0 <= values[low]
        # A long run of nines is seldom chance. A short one must be repeated, or stand far off.
        if (digits >= 2 or not column.is_number) and (distance > span * (0.5 if n > 1 or digits > 2 else 3) or (below_zero and n > 1)):
            sure += end
        elif n > 2 and below_zero and (distance > 1 or counts[low - 1] > counts[low]):
            maybe += end
    if not (sure or maybe) and column.is_number and counts[-1] > 2:
        inner = int(np.searchsorted(values, _SCALE_CODES[0]))
        is_scale = column.is_whole and inner > 1 and values[-1] == _SCALE_CODES[-1] and values[0] >= 0
        if is_scale and values[inner] - values[inner - 1] > 2 and (np.diff(values[:inner]) == 1).all():
            maybe += range(inner, len(values))
    if not (sure or maybe) and values[0] == 0 and counts[0] > 2 and len(values) > 30:
        maybe += [0] * bool(values[1] > 0.25 * (values[-1] - values[1]))
    if not (chosen := sure or maybe):
        return None
    codes, rest = [column.value(values[k]) for k in chosen], np.delete(values, chosen)
    return Finding(
        column.name,
        "code" if sure else "possible code",
        f"{listed(codes)} in {counts[chosen].sum():,} row(s) {'looks like' if sure else 'may be'} "
        f"a code for no answer: the other values run from {column.value(rest[0])} to {column.value(rest[-1])}.",
        {"missing": codes},
    )


def _wild(column: Sampled) -> Iterator[Finding]:
    """A few values far from a column whose tails are otherwise light, so that no tail explains them."""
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
    if 0 < len(words) <= _MOST_WORDS and len(texts) > len(words) + 20:
        message = f"It holds numbers, and also the words {listed(words)}."
        yield Finding(column.name, "stray word", message, {"missing": words, "type": "number"})
        return
    # Na is sodium, and among two-letter codes NA is Namibia or North America.
    spared = {"Na"} | ({"NA"} if all(len(text) <= 3 and text.isupper() for text in texts) else set())
    for kind, known in (("stand-in", _GAP_WORDS), ("possible stand-in", _DOUBT_WORDS)):
        found = [text for text in words if text.strip().lower() in known and text not in spared]
        if found and len(found) < len(texts) - 1:
            n = sum(texts[text] for text in found)
            message = f"{listed(found)} in {n:,} row(s) is read as a value, but may stand for a gap."
            yield Finding(column.name, kind, message, {"missing": found})
