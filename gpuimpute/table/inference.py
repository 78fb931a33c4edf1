"""Decide what each column is."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.table.base import LABELS, NANOSECONDS, TIMES, Cells, Table, portable
from gpuimpute.table.limits import MAX_CLASSES, MAX_COLUMNS, MAX_LEVELS, check_limit
from gpuimpute.table.parsing import FEW_WORDS, are_stray_words, is_numeral
from gpuimpute.table.schema import Column, Schema

# Text is an identifier when more than this share of its values are distinct. In a handful of
# rows, distinct values say nothing.
IDENTIFIER_SHARE = 0.9
IDENTIFIER_MIN_VALUES = 10
# A whole-valued label with more distinct values than this is a quantity.
MAX_INFERRED_CLASSES = 30


def infer_schema(
    table: Table,
    *,
    categorical: Collection[int] | None = None,
    keep: Collection[int] = (),
    label: int | None = None,
    ignore: Collection[int] = (),
    types: Mapping[int, bool] | None = None,
) -> Schema:
    """Describe every column of a table.

    Parameters
    ----------
    table : Table
    categorical : positions or None
        Exactly which numeric columns are categorical. None: those that hold just 0 and 1.
        Text, booleans and categoricals always are.
    keep : positions
        Columns to model even if they look like identifiers.
    label : position or None
        A label column. Unless ``categorical`` is given, a few whole numbers are classes.
    ignore : positions
        Columns to pass through unread.
    types : dict of position to bool
        Whether these columns are categorical, whatever the rest says.
    """
    if table.n_columns == 0 or table.n_rows == 0:
        absent = "feature" if table.n_rows else "sample"
        raise InputError(
            f"Found a table with 0 {absent}(s) (shape=({table.n_rows}, {table.n_columns})) "
            "while a minimum of 1 is required."
        )
    check_limit(table.n_columns, MAX_COLUMNS, "the table has {} columns", "pass fewer at a time")
    declared, keep, ignore = set(() if categorical is None else categorical), set(keep), set(ignore)
    columns, types = [], types or {}
    for position in range(table.n_columns):
        if position in ignore:
            found: dict[str, Any] = {"kind": "skipped", "reason": "excluded"}
        else:
            listed = None if categorical is None else position in declared
            found = _describe(
                table,
                position,
                categorical=types.get(position, listed),
                keep=position in keep or position in types,
                is_label=position == label,
            )
        columns.append(Column(table.name_of(position), position, **found))
    if label is not None:
        check_limit(
            len(columns[label].levels),
            MAX_CLASSES,
            f"the label {columns[label].name!r} has {{}} classes",
            "merge the rare ones, or choose another label",
        )
    return Schema(tuple(columns), named=table.names is not None)


def _describe(
    table: Table, position: int, *, categorical: bool | None, keep: bool, is_label: bool
) -> dict[str, Any]:
    if (floats := table.floats) and position in floats.places and not (categorical or is_label):
        low, high = floats.ranges[floats.places[position]]
        if math.isfinite(low) and math.isfinite(high) and (low, high) != (0, 1):
            return {"kind": "float", "minimum": low, "maximum": high}
    cells, name, xp = table.read(position), table.name_of(position), table.xp
    if cells.kind == "unsupported":
        return {"kind": "skipped", "reason": "unsupported"}
    observed = cells.values[~cells.missing]
    if observed.size == 0:
        return {"kind": "skipped", "reason": "empty"}
    if cells.kind in LABELS:
        if cells.kind in ("text", "object") and not categorical and not is_label:
            distinct = len(cells.labels) > IDENTIFIER_SHARE * observed.size
            _refuse_stray_word(table, position, cells, observed)
            if distinct and observed.size >= IDENTIFIER_MIN_VALUES and not keep:
                return {"kind": "skipped", "reason": "identifier"}
        counts = table.to_host(xp.bincount(observed.astype(np.int64), minlength=len(cells.labels)))
        return _categorical(name, cells.label_list(), counts)
    if cells.kind in TIMES:
        if categorical:
            raise InputError(f"categorical: column {name!r} holds times; convert it to text first")
        return _times(cells, observed)
    low, high = observed.min().item(), observed.max().item()
    if cells.kind == "float":
        low, high = float(low), float(high)
        if math.isinf(low) or math.isinf(high):
            refuse_infinity(table, position, cells)
    if categorical or (categorical is None and (is_label or (low, high) == (0, 1))):
        whole = cells.kind == "integer" or bool((observed == xp.rint(observed)).all())
        if categorical or whole:
            values, counts = xp.unique(observed, return_counts=True)
            if categorical or values.size <= MAX_INFERRED_CLASSES:
                return _categorical(name, table.to_host(values).tolist(), table.to_host(counts))
    return {"kind": cells.kind, "minimum": low, "maximum": high}


def _categorical(name: Any, labels: list[Any], counts: np.ndarray) -> dict[str, Any]:
    n_levels = int(np.count_nonzero(counts))
    check_limit(n_levels, MAX_LEVELS, f"column {name!r} has {{}} levels", "leave it out")
    tally: Counter[Any] = Counter()
    for label, count in zip(labels, counts.tolist(), strict=True):
        if count:
            tally[portable(label)] += count
    levels = sorted(tally, key=lambda level: (-tally[level], isinstance(level, str), level))
    return {"kind": "categorical", "levels": tuple(levels)}


def _times(cells: Cells, observed: Any) -> dict[str, Any]:
    low, high = int(observed.min()) * cells.tick, int(observed.max()) * cells.tick
    step = next(
        step
        for step, size in NANOSECONDS.items()
        if cells.tick % size == 0
        or (size % cells.tick == low % size == 0 and not (observed % (size // cells.tick)).any())
    )
    low, high = low // NANOSECONDS[step], high // NANOSECONDS[step]
    return {"kind": cells.kind, "minimum": low, "maximum": high, "step": step, "zone": cells.zone}


def first_row(table: Table, mask: Any) -> int:
    return int(np.argmax(table.to_host(mask)))


def refuse_infinity(table: Table, position: int, cells: Cells) -> None:
    infinite = table.xp.isinf(cells.values) & ~cells.missing
    if infinite.any():
        raise InputError(
            f"column {table.name_of(position)!r} holds infinity in row "
            f"{first_row(table, infinite)} (counting from 0); replace it with a finite number, "
            "or with NaN to have it filled"
        )


def _refuse_stray_word(table: Table, position: int, cells: Cells, observed: Any) -> None:
    """Refuse numbers that a few words have turned into text, such as "12.5", "n.d.", "13.1"."""
    words = {}
    for code, label in enumerate(cells.labels):
        label = label.as_py() if hasattr(label, "as_py") else portable(label)
        if not is_numeral(str(label)):
            words[code] = label
            if len(words) > FEW_WORDS:
                return
    words = {code: word for code, word in words.items() if (observed == code).any()}
    if are_stray_words(
        n_cells=observed.size,
        n_word_cells=sum(int((observed == code).sum()) for code in words),
        n_words=len(words),
        n_numbers=len(cells.labels) - len(words),
        in_file=False,
    ):
        code, word = next(iter(words.items()))
        row = first_row(table, (cells.values == code) & ~cells.missing)
        raise InputError(
            f"column {table.name_of(position)!r} holds numbers, but {word!r} in row {row} "
            "(counting from 0); make that a gap and convert the column to numbers, "
            "or name the column in categorical"
        )
