"""Choose the rows to fit on when there are too many: at random, but missing nothing rare.

Every row has a key, hashed from the seed and its number. The sample is the rows with the lowest
keys, overall and within each level. Minima can be merged, so the same rows are chosen whether the
table is in memory, read in chunks or spread over a cluster.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpuimpute.table.base import LABELS, NUMBERS, Table, portable

ROWS_PER_LEVEL = 4
ROWS_PER_COLUMN = 32
# Past these, a column is an identifier or a quantity, and its values are not tracked.
MAX_LABELS = 2**15
MAX_NUMBERS = 32

_ROW_BITS = 40
_NO_KEY = np.iinfo(np.int64).max
_BLOCK, _FIRST_LOOK = 2**22, 2**12


@dataclass
class RareRows:
    """The keys of rows that represent one column.

    Attributes
    ----------
    observed, gaps : int64 arrays
        The lowest keys of rows with and without a value.
    levels : dict or None
        For each distinct value, the lowest key in each of ROWS_PER_LEVEL random groups of rows.
        None once there are more than `limit` values.
    """

    observed: np.ndarray
    gaps: np.ndarray
    levels: dict[Any, np.ndarray] | None
    limit: int


class Sample(NamedTuple):
    rows: np.ndarray  # sorted
    extra: np.ndarray  # bool: the row is there only to cover something rare


def mix(numbers: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash of uint64 `numbers`."""
    mixed = numbers * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)  # type: ignore[no-any-return]


def _keys(start: int, stop: int, seed: int) -> np.ndarray:
    """A hash above the row's own number, which makes keys distinct and readable."""
    rows = np.arange(start, stop, dtype=np.uint64)
    mixed = mix(rows + np.uint64((seed << 32 | 1) % 2**64))
    return (mixed >> (_ROW_BITS + 1) << _ROW_BITS | rows).astype(np.int64)


def _lowest(keys: np.ndarray, count: int) -> np.ndarray:
    return np.sort(keys if len(keys) <= count else np.partition(keys, count)[:count])


def find_rare_rows(
    table: Table, first_row: int, seed: int, categorical: Collection[int] = ()
) -> list[RareRows]:
    """Describe each column of a piece of a table, which starts at row `first_row` of the whole."""
    keys = _keys(first_row, first_row + table.n_rows, seed)
    # The rows of the lowest keys settle most columns, so that the others need not be read.
    lowest = _lowest(keys, _FIRST_LOOK)
    some, covers, gap_counts = table.take((lowest & (2**_ROW_BITS - 1)) - first_row), [], None
    for position in range(table.n_columns):
        cover = _cover(some, position, lowest, position in categorical)
        settled = cover.levels is None and len(cover.observed) == ROWS_PER_COLUMN
        if settled and not len(cover.gaps):
            gap_counts = table.gap_counts() if gap_counts is None else gap_counts
            settled = not gap_counts[position]
        covers.append(cover if settled else _cover(table, position, keys, position in categorical))
    return covers


def _cover(table: Table, position: int, keys: np.ndarray, is_category: bool) -> RareRows:
    cells = table.read(position)
    missing = table.to_host(cells.missing)
    observed = keys[~missing]
    limit = MAX_LABELS if cells.kind in LABELS or is_category else MAX_NUMBERS
    levels: dict[Any, np.ndarray] | None = None if len(observed) else {}
    if len(observed) and cells.kind in LABELS + NUMBERS:
        values = table.to_host(cells.values)[~missing]
        # The first rows are usually enough to rule a quantity out.
        if len(pd.unique(values[: 4 * limit])) <= limit:
            codes, distinct = pd.factorize(values)
            lowest = np.full(len(distinct) * ROWS_PER_LEVEL, _NO_KEY)
            groups = (observed >> _ROW_BITS) % ROWS_PER_LEVEL
            np.minimum.at(lowest, codes * ROWS_PER_LEVEL + groups, observed)
            if len(distinct) <= limit:
                labels = cells.label_list()
                names = (portable(labels[v] if labels else v) for v in distinct.tolist())
                levels = dict(zip(names, lowest.reshape(-1, ROWS_PER_LEVEL), strict=True))
    return RareRows(_lowest(observed, ROWS_PER_COLUMN), _lowest(keys[missing], 1), levels, limit)


def merge_rare_rows(pieces: Iterable[list[RareRows]]) -> list[RareRows]:
    """Combine the covers of pieces of a table, in any order."""
    merged: list[RareRows] = []
    for piece in pieces:
        merged = list(map(_merge, merged, piece)) if merged else piece
    return merged


def _merge(left: RareRows, right: RareRows) -> RareRows:
    levels, limit = None, max(left.limit, right.limit)
    if left.levels is not None and right.levels is not None:
        levels = dict(left.levels)
        for level, keys in right.levels.items():
            levels[level] = np.minimum(keys, levels.get(level, keys))
    return RareRows(
        _lowest(np.concatenate([left.observed, right.observed]), ROWS_PER_COLUMN),
        _lowest(np.concatenate([left.gaps, right.gaps]), 1),
        levels if levels is not None and len(levels) <= limit else None,
        limit,
    )


def _covering(covers: list[RareRows], most: int) -> np.ndarray:
    # In order of need: a value and a gap of each column, a row of each level, then spare rows.
    needed = [np.concatenate([cover.observed[:1], cover.gaps]) for cover in covers]
    spare = [cover.observed for cover in covers]
    for levels in sorted((cover.levels for cover in covers if cover.levels), key=len):
        keys = np.sort(np.stack(list(levels.values())), axis=1)
        needed.append(np.sort(keys[:, 0]))
        spare.append(np.sort(keys[keys != _NO_KEY]))
    return pd.unique(np.concatenate(needed + spare))[:most]  # type: ignore[no-any-return]


def choose_rows(covers: list[RareRows], n_rows: int, max_rows: int, seed: int) -> Sample:
    """Choose `max_rows` rows, of which at most half are there to cover something."""
    uniform = np.empty(0, np.int64)
    for start in range(0, n_rows, _BLOCK):
        block = _keys(start, min(start + _BLOCK, n_rows), seed)
        uniform = _lowest(np.concatenate([uniform, block]), max_rows)
    covering = _covering(covers, max_rows // 2)
    chosen = pd.unique(np.concatenate([covering, uniform]))[:max_rows]
    rows, extra = chosen & (2**_ROW_BITS - 1), chosen > chosen[-1]
    return Sample(np.sort(rows), extra[np.argsort(rows)])


def sample_rows(
    table: Table, max_rows: int, seed: int, categorical: Collection[int] | None = ()
) -> Sample:
    """Choose at most `max_rows` rows to fit on.

    `categorical` holds the positions of numeric columns that are declared categorical.
    """
    if table.n_rows <= max_rows:
        return Sample(np.arange(table.n_rows), np.zeros(table.n_rows, bool))
    covers = find_rare_rows(table, 0, seed, () if categorical is None else categorical)
    return choose_rows(covers, table.n_rows, max_rows, seed)


def with_rare_rows(covers: list[RareRows], rows: np.ndarray) -> Sample:
    """Add to `rows` at most a ninth as many others, which cover what is rare in some columns."""
    rare = _covering(covers, len(rows) // 9) & (2**_ROW_BITS - 1) if covers else rows[:0]
    chosen = np.union1d(rows, rare)
    return Sample(chosen, ~np.isin(chosen, rows))
