"""Which rows of a table an imputer learns from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpuimpute.errors import InputError
from gpuimpute.imputation.roles import ColumnRoles
from gpuimpute.table import Table
from gpuimpute.table.keys import KeyColumns, RowKeys
from gpuimpute.table.sample import RareRows, find_rare_rows, sample_rows, with_rare_rows


class FitSample(NamedTuple):
    """The rows to fit on."""

    rows: np.ndarray  # sorted
    extra: np.ndarray  # bool: the row is there only to cover something rare
    is_drawn: bool = True  # It is false if only the copies of rows were left out.
    has_all_groups: bool = True


def rows_to_fit(
    table: Table, roles: ColumnRoles, most: int | None, row_ids: ArrayLike | None, seed: int
) -> FitSample | None:
    """Choose the rows to learn from, or return None if that is all of them.

    Of rows with equal `row_ids`, only the first is taken. If more than `most` remain, they are
    sampled. A table with groups or times is sampled so that rows keep their neighbours.
    """
    rows = np.arange(table.n_rows)
    if row_ids is not None:
        if len(row_ids := np.asarray(row_ids)) != len(rows):
            raise InputError(f"row_ids has {len(row_ids):,} rows, but X has {len(rows):,}")
        rows = np.sort(np.unique(row_ids, return_index=True)[1])
    if most is None or len(rows) <= most:
        if len(rows) == table.n_rows:
            return None
        return FitSample(rows, np.zeros(len(rows), bool), is_drawn=False)
    distinct = table if row_ids is None else table.take(rows)
    categorical = roles.locate(table, "categorical")
    binding, key_columns = roles.bind(distinct)
    if key_columns is None:
        sample = FitSample(*sample_rows(distinct, most, seed, categorical))
    else:
        covers = find_rare_rows(distinct, first_row=0, seed=seed, categorical=categorical or ())
        sample = sample_series(key_columns, key_columns.read(binding.view), covers, most, seed)
    return sample._replace(rows=rows[sample.rows])


def sample_series(
    columns: KeyColumns, keys: RowKeys, covers: list[RareRows], most: int, seed: int
) -> FitSample:
    """Choose rows that keep their neighbours, and a tenth more for what is rare in `covers`."""
    together = keys.sample(most - most // 10, seed)
    others = [cover for at, cover in enumerate(covers) if at not in columns.positions]
    has_all_groups = bool(np.isin(keys.groups[keys.placed], np.unique(keys.groups[together])).all())
    return FitSample(*with_rare_rows(others, together), has_all_groups=has_all_groups)
