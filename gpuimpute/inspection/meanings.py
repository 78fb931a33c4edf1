"""Find columns that are not what their type says: dates, identifiers, counts and notes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuimpute.inspection.finding import Finding
from gpuimpute.inspection.sample import SampledColumn
from gpuimpute.settings import mention
from gpuimpute.table.parsing import parse_times

_NAMING = {"id", "code", "zip", "zipcode", "postcode", "postal", "phone", "telephone", "fax"}
_NAMING |= {"icd", "fips", "ssn", "isbn", "naics", "sku", "plz"}
_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks"}
_LONG_CODE = 10**7  # quantities of one length that are larger than this are nearly always rounded


def odd_meanings(column: SampledColumn) -> Iterator[Finding]:
    found = None
    if column.is_number and column.n_distinct > 2:
        found = _as_time(column) or _as_identifier(column) or _as_whole_numbers(column)
    elif column.is_number and column.n_distinct == 2:
        found = _as_two_values(column)
    elif column.kind in ("text", "object", "category") and 2 * column.n_gaps > len(column.values):
        found = _as_notes(column)
    if found:
        yield found


def _as_whole_numbers(column: SampledColumn) -> Finding | None:
    if not (column.kind == "float" and column.is_whole and column.n_gaps):
        return None
    message = "It holds only whole numbers, but as floats, so its fills would be fractions."
    return Finding(column.name, "whole numbers", message, {"type": "integer"})


def _as_two_values(column: SampledColumn) -> Finding | None:
    first, second = map(column.value, column.tally[0])
    # 0 and 1 are levels already, and no integer lies between neighbouring integers.
    is_safe = (first, second) == (0, 1) or (column.kind == "integer" and second - first == 1)
    if is_safe or not column.n_gaps or column.tally[1].max() < 2:
        return None
    message = f"It holds only {first} and {second}, but its fills would lie between them."
    return Finding(column.name, "two values", message, {"type": "category"})


def _as_time(column: SampledColumn) -> Finding | None:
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


def _as_identifier(column: SampledColumn) -> Finding | None:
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


def _fixed_length(values: np.ndarray) -> int | None:
    """The digits of long numbers that all have as many, and are neither rounded nor Unix times."""
    digits = len(f"{values[0]:.0f}")
    if values[0] < _LONG_CODE or values[-1] >= 10**digits:
        return None
    # These are the years 1998 to 2039, in seconds or in finer units.
    is_time = any(
        9e8 * unit < values[0] and values[-1] < 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9)
    )
    is_rounded = (values % 10 == 0).mean() >= 0.3
    return None if is_time or is_rounded else digits


def _as_notes(column: SampledColumn) -> Finding | None:
    n_words = [len(str(column.value(code)).split()) for code in column.tally[0][:100]]
    is_free_text = np.mean(n_words) >= 4 and 4 * column.n_distinct > column.n_observed
    if not (is_free_text or _NOTES.intersection(column.words)):
        return None
    share = column.n_gaps / len(column.values)
    message = f"It looks like notes, and is {share:.0%} empty. A fill would copy another row's."
    return Finding(column.name, "notes", message, {"fill": False})
