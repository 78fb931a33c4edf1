"""Which rows of a table in memory an imputer learns from."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from gpuimpute.errors import InputError
from gpuimpute.imputation.roles import ColumnRoles
from gpuimpute.table import Table
from gpuimpute.table.sample import Sample, sample_rows, with_rare_rows


def rows_to_fit(
    table: Table, roles: ColumnRoles, most: int | None, row_ids: ArrayLike | None, seed: int
) -> Sample | None:
    """None stands for all of them. Of rows with equal `row_ids`, only the first is taken."""
    rows = np.arange(table.n_rows)
    if row_ids is not None:
        if len(row_ids := np.asarray(row_ids)) != len(rows):
            raise InputError(f"row_ids has {len(row_ids):,} rows, but X has {len(rows):,}")
        rows = np.sort(np.unique(row_ids, return_index=True)[1])
    if most is None or len(rows) <= most:
        return None if len(rows) == table.n_rows else Sample(rows, np.zeros(len(rows), bool))
    distinct = table if row_ids is None else table.take(rows)
    declared, (binding, keys) = roles.locate(table, "categorical"), roles.bind(distinct)
    if keys is None:
        sample = sample_rows(distinct, most, seed, declared)
    else:
        together = keys.read(binding.view).sample(most - most // 10, seed)
        others = [at for at in range(table.n_columns) if at != keys.time]
        declared = [others.index(at) for at in declared or () if at in others]
        sample = with_rare_rows(distinct.select(others), together, seed, declared)
    return Sample(rows[sample.rows], sample.extra)
