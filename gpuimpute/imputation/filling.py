"""Run fitted stages on a table, and write the fills into a copy of its container."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.stages.base import Stage
from gpuimpute.imputation.state import FillState
from gpuimpute.table import Table, TableLike, align, restore
from gpuimpute.tags import stored

INDICATOR = "missingindicator_"
_BYTES_A_CELL, _BYTES_A_TREE = 96, 8  # that the stages need for each row of a chunk


@stored("filled")
@dataclass(frozen=True)
class Filled:
    """A filled table. The counts are by column, for the columns that the imputer fills."""

    table: TableLike
    n_filled: pd.Series
    n_fallback: pd.Series  # of those, the cells that got the rough fix for want of evidence
    n_left: int  # gaps that remain, in any column


def run_stages(
    stages: list[Stage], description: Description, values: Array, n_trees: int, backend: Backend
) -> Array:
    """Fill (n, p) `values` in place, a chunk at a time; return which cells got the rough fix."""
    fallback = backend.xp.zeros(values.shape, bool)
    rows = backend.xp.nonzero(backend.xp.isnan(values).any(axis=1))[0]
    step = max(1, backend.budget // (_BYTES_A_CELL * values.shape[1] + _BYTES_A_TREE * n_trees))
    for first in range(0, len(rows), step):
        chunk = rows[first : first + step]
        state = FillState(backend, description.layout, values[chunk])
        for stage in stages:
            stage.run(state)
        values[chunk], fallback[chunk] = state.finish()
    return fallback


def write_fills(
    table: Table,
    description: Description,
    filled: Array,
    fallback: Array,
    indicated: list[int],
    backend: Backend,
) -> Filled:
    """`indicated` holds the positions of the fitted columns whose gaps get a column of flags."""
    schema, columns = description.schema, list(description.filled_columns)
    result = restore(table, schema, filled, backend, columns)
    positions, gap_counts = align(table, schema), table.gap_counts()
    n_filled = gap_counts[[positions[schema.modelled[j].position] for j in columns]]
    n_fallback = backend.to_host(fallback.sum(axis=0))[columns]
    if indicated:
        names = [f"{INDICATOR}{schema.columns[at].name}" for at in indicated]
        result = table.with_indicators([positions[at] for at in indicated], names, result)
    return Filled(
        result,
        pd.Series(n_filled, description.filled_names),
        pd.Series(np.minimum(n_fallback, n_filled), description.filled_names),
        int(gap_counts.sum() - n_filled.sum()),
    )
