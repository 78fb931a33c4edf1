"""Run fitted stages on a table, and write the fills into a copy of its container."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.series.readings import Readings
from gpuimpute.imputation.stages.base import Stage
from gpuimpute.imputation.stages.neighbours import Neighbours
from gpuimpute.imputation.stages.rough import RoughFix
from gpuimpute.imputation.stages.smoothing import Smoothing
from gpuimpute.imputation.state import FillState, Layout, Survey
from gpuimpute.models.order import Order
from gpuimpute.progress import warn_caller
from gpuimpute.rules.censoring.gaps import CensoredGaps
from gpuimpute.rules.rows import EncodedRows, warn_of
from gpuimpute.table import TableLike, align
from gpuimpute.tags import stored

INDICATOR = "missingindicator_"
UNPLACED = (
    "Rows that lack their group or time, which is left empty, and were filled from their own cells"
)
_BYTES_A_CELL, _BYTES_A_TREE = 96, 8  # that the stages need for each row of a chunk


@stored("filled")
@dataclass(frozen=True)
class Filled:
    """A filled table. The counts are by column, for the columns that the imputer fills."""

    table: TableLike
    n_filled: pd.Series
    n_fallback: pd.Series  # of those, the cells that got the rough fix for want of evidence
    n_left: int  # gaps that remain, in any column
    n_unplaced: int = 0  # rows without a group or a time, which only their own cells informed
    inapplicable: Mapping[Any, np.ndarray] = field(default_factory=dict)  # rows, by column
    notes: Mapping[str, int] = field(default_factory=dict)  # cells that are at odds with a rule

    def __setstate__(self, state: dict[str, Any]) -> None:  # release 0.1.0 had fewer fields
        vars(self).update({"inapplicable": {}, "notes": {}} | state)

    def warn(self) -> None:
        warn_of(self.notes)
        if self.n_unplaced:
            warn_caller(f"{UNPLACED}: {self.n_unplaced:,}")


def run_stages(
    stages: list[Stage],
    described: Description,
    values: Array,
    order: Order | None,
    backend: Backend,
    censored: CensoredGaps | None = None,
) -> tuple[Array, Array]:
    """Return (n, p) fills, valid in the gaps, and the cells that got the rough fix.

    `values` is overwritten, a chunk at a time.
    """
    xp, last = backend.xp, [stage for stage in stages if stage.takes_all_rows]
    layout = described.layout
    if not len(values):
        return values, xp.isnan(values)
    # The rough fix needs no workspace, unless rules have put fills of their own into `values`.
    if len(stages) == 1 and isinstance(stages[0], RoughFix) and not described.rules:
        return xp.broadcast_to(stages[0].fills, values.shape), xp.isnan(values)
    n_trees = max((stage.n_trees for stage in stages), default=0)
    step = max(1, backend.budget // (_BYTES_A_CELL * values.shape[1] + _BYTES_A_TREE * n_trees + 1))
    survey = None if order is None else _survey(stages, layout, values, order, step, censored)
    whole = FillState(backend, layout, values.copy(), order=order) if last else None
    fallback, rows = xp.zeros(values.shape, bool), xp.nonzero(xp.isnan(values).any(axis=1))[0]
    for first in range(0, len(rows), step):
        chunk = rows[first : first + step]
        beyond_limits = censored and censored.take(chunk)
        state = FillState(backend, layout, values[chunk], order, chunk, survey, beyond_limits)
        for stage in stages[: len(stages) - len(last)]:
            stage.run(state)
        values[chunk], fallback[chunk] = state.finish()
    if whole is not None:
        whole.filled = values
        for stage in last:
            stage.run(whole)
        values[...] = whole.filled
    return values, fallback


def _survey(
    stages: list[Stage],
    layout: Layout,
    values: Array,
    order: Order,
    step: int,
    censored: CensoredGaps | None,
) -> Survey | None:
    """Run all the rows through the stages that precede `Neighbours`, and index their readings."""
    place = next((k for k, stage in enumerate(stages) if isinstance(stage, Neighbours)), None)
    if place is None:
        return None
    backend, neighbours = order.backend, stages[place]
    assert isinstance(neighbours, Neighbours)
    screened, numbers, residuals = (backend.xp.empty(values.shape) for _ in range(3))
    for first in range(0, len(values), step):
        chunk = slice(first, first + step)
        beyond_limits = censored and censored.take(chunk)
        state = FillState(backend, layout, values[chunk], censored=beyond_limits)
        for stage in stages[:place]:
            stage.run(state)
        screened[chunk] = state.values  # without the wild values that a fence sets aside
        numbers[chunk] = state.numbers - state.centres
        residuals[chunk] = state.numbers - state.start
    smoothings = [stage for stage in stages if isinstance(stage, Smoothing)]
    smoothed = {stage.source: stage.smooth(order, screened) for stage in smoothings}
    del screened
    with backend.stage("neighbours"):
        readings = Readings(order, layout.n_levels, values, numbers, residuals, neighbours.known)
        del numbers, residuals
        if neighbours.season is not None:
            readings.standardise(neighbours.spreads)
            if neighbours.compares_groups and order.look_ahead and order.n_groups > 1:
                readings.compare_groups()
    return Survey(readings, smoothed)


def write_fills(
    rows: EncodedRows,
    description: Description,
    filled: Array,
    fallback: Array,
    order: Order | None,
    indicated: list[int],
) -> Filled:
    """`indicated` holds the positions of the fitted columns whose gaps get a column of flags."""
    schema, columns, table = description.schema, list(description.filled_columns), rows.view
    # A group's own value may lie outside the fitted range.
    result = rows.write(filled, widen=order is not None)
    positions, gap_counts = align(table, schema), table.gap_counts()
    n_filled = gap_counts[[positions[schema.modelled[j].position] for j in columns]]
    n_filled = n_filled - rows.n_left[columns]
    n_fallback = rows.backend.to_host(fallback.sum(axis=0))[description.modelled_as(columns)]
    if indicated:
        names = [f"{INDICATOR}{schema.columns[at].name}" for at in indicated]
        result = table.with_indicators([positions[at] for at in indicated], names, result)
    return Filled(
        result,
        pd.Series(n_filled, description.filled_names),
        pd.Series(np.minimum(n_fallback, n_filled), description.filled_names),
        int(gap_counts.sum() - n_filled.sum()),
        0 if order is None else int((~order.keys.placed).sum()),
        {schema.modelled[j].name: found for j, found in rows.inapplicable.items() if len(found)},
        rows.notes,
    )
