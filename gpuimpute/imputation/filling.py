"""Run fitted stages on a table, and write the fills into a copy of its container."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.series.outages import FAR_LONGER, describe_length, longest_runs
from gpuimpute.imputation.series.readings import Readings
from gpuimpute.imputation.series.shared import TimeTotals
from gpuimpute.imputation.stages.base import Stage
from gpuimpute.imputation.stages.group_values import ONE_VALUE
from gpuimpute.imputation.stages.neighbours import Neighbours
from gpuimpute.imputation.stages.rough import RoughFix
from gpuimpute.imputation.stages.smoothing import Smoothing
from gpuimpute.imputation.state import FillState, Layout, Survey
from gpuimpute.models.order import Order
from gpuimpute.progress import warn_caller
from gpuimpute.rules.censoring.gaps import CensoredGaps
from gpuimpute.rules.rows import EncodedRows, warn_of
from gpuimpute.settings import mention
from gpuimpute.table import TableLike, align
from gpuimpute.tags import stored

INDICATOR = "missingindicator_"
UNPLACED = (
    "Rows that lack their group or time, which is left empty, and were filled from their own cells"
)
LONG_GAPS = "Some fills lie in a gap far longer than any on which the error was measured"
_MOST_NAMED = 8  # A message names this many columns, and counts the others.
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
    # The length of a column's longest run of fills, where the stated error does not describe it.
    long_gaps: Mapping[Any, float] = field(default_factory=dict)
    counts_seconds: bool = False  # the unit of `long_gaps`, which is otherwise the time column's

    def __setstate__(self, state: dict[str, Any]) -> None:  # release 0.1.0 had fewer fields
        vars(self).update({"inapplicable": {}, "notes": {}, "long_gaps": {}} | state)

    def warn(self) -> None:
        warn_of(self.notes)
        if self.n_unplaced:
            warn_caller(f"{UNPLACED}: {self.n_unplaced:,}")
        if self.long_gaps:
            warn_caller(describe_long_gaps(self.long_gaps, self.counts_seconds))


def describe_long_gaps(lengths: Mapping[Any, float], in_seconds: bool) -> str:
    """Name the `Filled.long_gaps`, longest first, for a warning or for the command's summary."""
    longest_first = sorted(lengths, key=lengths.__getitem__, reverse=True)
    named = [f"{name!r} ({describe_length(lengths[name], in_seconds)})" for name in longest_first]
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    return (
        f"{LONG_GAPS}: {', '.join(named[:_MOST_NAMED])}{more}. The error there may be much larger. "
        f"To leave such gaps empty, set max_gap in {mention('rules')}."
    )


def run_stages(
    stages: list[Stage],
    description: Description,
    values: Array,
    order: Order | None,
    backend: Backend,
    censored: CensoredGaps | None = None,
    totals: TimeTotals | None = None,
) -> tuple[Array, Array]:
    """Run fitted stages. Return (n, p) fills, valid in the gaps, and the cells of the rough fix.

    The rows that have gaps are filled a chunk at a time, and overwritten in `values`. The stages
    that take all the rows at once run afterwards. `totals` are those of the whole table, if these
    rows are some of its groups.
    """
    xp, layout = backend.xp, description.layout
    table_stages = [stage for stage in stages if stage.takes_all_rows]
    chunk_stages = stages[: len(stages) - len(table_stages)]
    if not len(values):
        return values, xp.isnan(values)
    # The rough fix needs no workspace, unless rules have put fills of their own into `values`.
    if len(stages) == 1 and isinstance(stages[0], RoughFix) and not description.rules:
        return xp.broadcast_to(stages[0].fills, values.shape), xp.isnan(values)
    rows_a_chunk = _rows_a_chunk(stages, layout, backend)
    survey = None if order is None else _survey(stages, layout, values, order, censored, totals)
    # This state is made now, as it must know the gaps before the chunks overwrite them.
    whole = FillState(backend, layout, values.copy(), order=order) if table_stages else None
    fallback = xp.zeros(values.shape, bool)
    rows_with_gaps = xp.nonzero(xp.isnan(values).any(axis=1))[0]
    for first in range(0, len(rows_with_gaps), rows_a_chunk):
        chunk = rows_with_gaps[first : first + rows_a_chunk]
        beyond_limits = censored and censored.take(chunk)
        state = FillState(backend, layout, values[chunk], order, chunk, survey, beyond_limits)
        for stage in chunk_stages:
            stage.run(state)
        values[chunk], fallback[chunk] = state.finish()
    if whole is not None:
        whole.filled = values
        for stage in table_stages:
            stage.run(whole)
        values[...] = whole.filled
    return values, fallback


def _survey(
    stages: list[Stage],
    layout: Layout,
    values: Array,
    order: Order,
    censored: CensoredGaps | None,
    totals: TimeTotals | None,
) -> Survey | None:
    """Gather what the stages of a series need of all the rows, before any chunk is filled."""
    if (neighbours := neighbours_among(stages)) is None:
        return None
    readings, screened = index_readings(stages, layout, values, order, censored)
    smoothings = [stage for stage in stages if isinstance(stage, Smoothing)]
    smoothed = {stage.source: stage.smooth(order, screened) for stage in smoothings}
    has_other_groups = totals is not None or order.n_groups > 1
    if neighbours.compares_groups and order.timed and order.look_ahead and has_other_groups:
        with order.backend.stage("neighbours"):
            readings.compare_groups(totals)
    return Survey(readings, smoothed)


def neighbours_among(stages: list[Stage]) -> Neighbours | None:
    return next((stage for stage in stages if isinstance(stage, Neighbours)), None)


def index_readings(
    stages: list[Stage], layout: Layout, values: Array, order: Order, censored: CensoredGaps | None
) -> tuple[Readings, Array]:
    """Run all the rows through the stages that precede `Neighbours`, and index their readings.

    The values are returned too, as those stages leave them: without the wild ones.
    """
    backend, neighbours = order.backend, neighbours_among(stages)
    assert neighbours is not None
    earlier = list(takewhile(lambda stage: stage is not neighbours, stages))
    screened, numbers, residuals = (backend.xp.empty(values.shape) for _ in range(3))
    step = _rows_a_chunk(earlier, layout, backend)
    for first in range(0, len(values), step):
        chunk = slice(first, first + step)
        beyond_limits = censored and censored.take(chunk)
        state = FillState(backend, layout, values[chunk], censored=beyond_limits)
        for stage in earlier:
            stage.run(state)
        screened[chunk] = state.values
        numbers[chunk] = state.numbers - state.centres
        residuals[chunk] = state.numbers - state.start
    with backend.stage("neighbours"):
        readings = Readings(order, layout.n_levels, values, numbers, residuals, neighbours.known)
        del numbers, residuals
        if order.timed:
            readings.standardise(neighbours.spreads)
    return readings, screened


def _rows_a_chunk(stages: list[Stage], layout: Layout, backend: Backend) -> int:
    """How many rows the stages can fill at once within the backend's memory budget."""
    n_trees = max((stage.n_trees for stage in stages), default=0)
    return max(
        1, backend.budget // (_BYTES_A_CELL * layout.n_columns + _BYTES_A_TREE * n_trees + 1)
    )


def find_long_gaps(
    rows: EncodedRows,
    description: Description,
    errors: pd.DataFrame,
    order: Order | None,
    n_filled: pd.Series,
) -> dict[Any, float]:
    """The length of each column's longest run of fills, if it is far beyond any that was tested.

    A column is passed over if a rule decides which of its gaps are filled, or if it does not change
    within a group.
    """
    if order is None or "longest_tested" not in errors:
        return {}
    limits, rules = np.full(len(description.schema.modelled), np.inf), description.rules
    for j, row, n_fills in zip(
        description.filled_columns, errors.itertuples(), n_filled, strict=True
    ):
        rule = rules.by_column.get(j)
        is_ruled = j in rules.filled_by_rule or (rule and (rule.max_gap or rule.only_if))
        if n_fills and not is_ruled and row.method != ONE_VALUE:
            limits[j] = FAR_LONGER * row.longest_tested
    longest = longest_runs(order, rows.gaps, rows.gaps, limits)
    return {description.schema.modelled[j].name: float(longest[j]) for j in np.flatnonzero(longest)}


def write_fills(
    rows: EncodedRows,
    description: Description,
    filled: Array,
    fallback: Array,
    order: Order | None,
    indicated: list[int],
) -> Filled:
    """Write the fills into a copy of the rows' container, and count them.

    `indicated` holds the positions of the fitted columns whose gaps get a column of flags.
    """
    schema, columns, table = description.schema, list(description.filled_columns), rows.view
    # A group's own value may lie outside the fitted range.
    result = rows.write(filled, widen=order is not None)
    positions, gap_counts = align(table, schema), table.gap_counts()
    n_filled = gap_counts[[positions[schema.modelled[j].position] for j in columns]]
    n_filled = n_filled - rows.n_left[columns]
    counts = rows.backend.to_host(rows.backend.count_cells(fallback))
    n_fallback = counts[description.modelled_as(columns)]
    if indicated:
        names = [f"{INDICATOR}{schema.columns[at].name}" for at in indicated]
        result = table.with_indicators([positions[at] for at in indicated], names, result)
    return Filled(
        result,
        pd.Series(n_filled, description.filled_names),
        pd.Series(np.minimum(n_fallback, n_filled), description.filled_names),
        int(gap_counts.sum() - n_filled.sum()),
        0 if order is None else int((~order.keys.placed).sum()),
        {schema.modelled[j].name: left for j, left in rows.inapplicable.items() if len(left)},
        rows.notes,
    )
