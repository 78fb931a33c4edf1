"""Choose the rows to fit on when there are too many: at random, but missing nothing rare.

Every row has a key, hashed from the seed and its number. The sample is the rows with the lowest
keys, overall and within each level. Minima can be merged, so the same rows are chosen whether the
table is in memory, read in chunks or spread over a cluster.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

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
_BLOCK = 2**22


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


def _keys(start: int, stop: int, seed: int) -> np.ndarray:
    """A SplitMix64 hash above the row's own number, which makes keys distinct and readable."""
    rows = np.arange(start, stop, dtype=np.uint64)
    mixed = (rows + np.uint64((seed << 32 | 1) % 2**64)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return (mixed >> (_ROW_BITS + 1) << _ROW_BITS | rows).astype(np.int64)


def _lowest(keys: np.ndarray, count: int) -> np.ndarray:
    return np.sort(keys if len(keys) <= count else np.partition(keys, count)[:count])


def find_rare_rows(
    table: Table, first_row: int, seed: int, categorical: Collection[int] = ()
) -> list[RareRows]:
    """Describe each column of a piece of a table, which starts at row `first_row` of the whole."""
    keys = _keys(first_row, first_row + table.n_rows, seed)
    covers = []
    for position in range(table.n_columns):
        cells = table.read(position)
        missing = table.to_host(cells.missing)
        observed = keys[~missing]
        limit = MAX_LABELS if cells.kind in LABELS or position in categorical else MAX_NUMBERS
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
        covers.append(
            RareRows(_lowest(observed, ROWS_PER_COLUMN), _lowest(keys[missing], 1), levels, limit)
        )
    return covers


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


def choose_rows(covers: list[RareRows], n_rows: int, max_rows: int, seed: int) -> np.ndarray:
    """The sorted numbers of `max_rows` rows, of which at most half are there to cover something."""
    # In order of need: a value and a gap of each column, a row of each level, then spare rows.
    needed = [np.concatenate([cover.observed[:1], cover.gaps]) for cover in covers]
    spare = [cover.observed for cover in covers]
    for levels in sorted((cover.levels for cover in covers if cover.levels), key=len):
        keys = np.sort(np.stack(list(levels.values())), axis=1)
        needed.append(np.sort(keys[:, 0]))
        spare.append(np.sort(keys[keys != _NO_KEY]))
    covering = pd.unique(np.concatenate(needed + spare))[: max_rows // 2]

    uniform = np.empty(0, np.int64)
    for start in range(0, n_rows, _BLOCK):
        block = _keys(start, min(start + _BLOCK, n_rows), seed)
        uniform = _lowest(np.concatenate([uniform, block]), max_rows)
    chosen = pd.unique(np.concatenate([covering, uniform]))[:max_rows]
    return np.sort(chosen & (2**_ROW_BITS - 1))


def sample_rows(
    table: Table, max_rows: int, seed: int, categorical: Collection[int] | None = ()
) -> np.ndarray:
    """The sorted numbers of at most `max_rows` rows to fit on.

    `categorical` holds the positions of numeric columns that are declared categorical.
    """
    if table.n_rows <= max_rows:
        return np.arange(table.n_rows)
    covers = find_rare_rows(table, 0, seed, () if categorical is None else categorical)
    return choose_rows(covers, table.n_rows, max_rows, seed)
