"""Columns that are not quantities, or not fractions, though their type says so."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuimpute.inspection.sample import Finding, Sampled
from gpuimpute.rules.view import parse_times
from gpuimpute.settings import mention

_NAMING = {"id", "code", "zip", "zipcode", "postcode", "postal", "phone", "telephone", "fax"}
_NAMING |= {"icd", "fips", "ssn", "isbn", "naics", "sku", "plz"}
_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks"}
_LONG_CODE = 10**7  # quantities of one length that are larger than this are nearly always rounded


def odd_meanings(column: Sampled) -> Iterator[Finding]:
    if column.is_number and column.n_distinct > 2:
        found = _as_time(column) or _as_name(column)
        if found:
            yield found
        elif column.kind == "float" and column.is_whole and column.n_gaps:
            message = "It holds only whole numbers, but as floats, so its fills would be fractions."
            yield Finding(column.name, "whole numbers", message, {"type": "integer"})
    elif column.is_number and column.n_distinct == 2 and column.is_whole and column.n_gaps:
        first, second = map(column.value, column.tally[0])
        # 0 and 1 are levels already, and nothing whole lies between neighbouring integers.
        if (first, second) != (0, 1) and (column.kind == "float" or second - first > 1):
            message = f"It holds only {first} and {second}, but its fills would lie between them."
            yield Finding(column.name, "whole numbers", message, {"type": "category"})
    elif column.kind in ("text", "object", "category") and 2 * column.n_gaps > len(column.values):
        yield from _as_notes(column)


def _as_time(column: Sampled) -> Finding | None:
    values = column.tally[0]
    if not column.is_whole or len(values) < 8:
        return None
    start = f"Numbers such as {values[len(values) // 2]:.0f} look like"
    for pattern, scale in (("%Y%m%d", 10**4), ("%Y%m", 10**2)):
        in_range = 1900 * scale < values[0] and values[-1] < 2100 * scale
        if in_range and parse_times(values.tolist(), pattern).notna().all():
            message = f"{start} dates, which a fill need not be."
            return Finding(column.name, "time as number", message, {"format": pattern})
    # By chance, two in five of the numbers would end in 60 to 99.
    is_clock = values[0] >= 0 and 1000 <= values[-1] <= 2400 and (values % 100 < 60).all()
    if is_clock and len(np.unique(values // 100)) > 5 and len(np.unique(values % 100)) > 10:
        rule = {"format": "%H%M", **({"keep": [2400]} if values[-1] == 2400 else {})}
        message = f"{start} times of day, which a fill need not be."
        return Finding(column.name, "time as number", message, rule)
    return None


def _as_name(column: Sampled) -> Finding | None:
    values, n, words = column.tally[0], column.n_observed, column.words
    # A code such as a diagnosis may have a point, but then the name says little else.
    if _NAMING.intersection(words[-1:]) and (
        column.is_whole or (len(words) < 3 and words[-1] != "id")
    ):
        why = "its name"
    elif not column.is_whole or len(values) <= 20:
        return None
    elif digits := _fixed_length(values):
        why = f"numbers that all have {digits} digits"
    elif not column.n_gaps and len(values) == n and (np.diff(column.values) == 1).mean() > 0.9:
        message = f"It counts the rows. Name it in {mention('ignore')}, or in {mention('time')}."
        return Finding(column.name, "row number", message)
    else:
        return None
    message = f"To judge by {why}, it holds names and not quantities. A fill would invent one."
    rule = {"fill": False} if 2 * len(values) > n else {"type": "category"}
    return Finding(column.name, "identifier", message, rule)


def _fixed_length(values: np.ndarray) -> int:
    """The digits of long numbers that all have as many, and are neither rounded nor Unix times."""
    digits = len(f"{values[0]:.0f}")
    is_time = any(
        9e8 * unit < values[0] and values[-1] < 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9)
    )
    is_even = values[0] >= _LONG_CODE and values[-1] < 10**digits
    return digits * bool(is_even and (values % 10 > 0).mean() > 0.7 and not is_time)


def _as_notes(column: Sampled) -> Iterator[Finding]:
    lengths = [len(str(column.value(code)).split()) for code in column.tally[0][:100]]
    is_free = np.mean(lengths) >= 4 and 4 * column.n_distinct > column.n_observed
    if is_free or _NOTES.intersection(column.words):
        share = column.n_gaps / len(column.values)
        message = f"It looks like notes, and is {share:.0%} empty. A fill would copy another row's."
        yield Finding(column.name, "notes", message, {"fill": False})
