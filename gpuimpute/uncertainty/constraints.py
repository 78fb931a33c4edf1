"""The rules that act inside a chain: bounds on a draw, and gaps that are censored.

All rules are enforced once more on the finished tables. These two cannot wait until then, because
the other columns are drawn from the values that they give.
"""

from __future__ import annotations

from math import ceil

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.rules.censoring.model import Censoring
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.uncertainty.column_model import Sampler
from gpuimpute.uncertainty.completions import Completions, Purpose
from gpuimpute.uncertainty.convergence import LEAST_PASSES
from gpuimpute.uncertainty.steps import Task

_TRIES = 20  # Each costs a draw of all the task's gaps, and after so many few are left.
_NEAREST_SHARE = 0.2  # A gap that is left takes one of this share of the values within its bounds.


def draw_within_bounds(
    completions: Completions, rows: EncodedRows, task: Task, sampler: Sampler, number: int
) -> Array:
    """Return the task's (m, g) draws in pass `number`. A draw that breaks a bound is made again."""
    xp, column = completions.xp, task.step.column

    def chances(attempt: int) -> Array:
        return completions.row_uniforms(task.rows, Purpose.DONOR, number, column, attempt)

    values = sampler(chances(0))
    if column not in rows.rules.by_column:
        return values
    bounds = [rows.limits(completions.tables[:, k], column) for k in range(completions.m)]
    low, high = (xp.stack([pair[side][task.rows] for pair in bounds]) for side in range(2))
    for attempt in range(1, _TRIES + 1):
        if not (outside := (values < low) | (values > high)).any():
            return values
        values = xp.where(outside, sampler(chances(attempt)), values)

    # No donor suits the gaps that are left. They take an observed value within their bounds, from
    # the end that is nearer to their donors.
    known, depth = completions.observed_in(column).distinct, _NEAREST_SHARE * chances(_TRIES + 1)
    first, stop = xp.searchsorted(known, low), xp.searchsorted(known, high, side="right")
    places = first + xp.where(values < low, depth, 1 - depth) * (stop - first)
    allowed = known[xp.clip(places.astype(np.int64), 0, len(known) - 1)]
    return xp.where(((values < low) | (values > high)) & (stop > first), allowed, values)


def update_censored(
    completions: Completions, rows: EncodedRows, models: tuple[Censoring, ...]
) -> tuple[Censoring, ...]:
    """Move each table's model of the censored columns towards that table as it is now.

    A table keeps its bootstrap weights in every pass, so that the steps of all passes add up.
    """
    if (censored := rows.censored) is None:
        return ()
    seeds = completions.seeds(Purpose.CENSORED).tolist()
    return tuple(
        censored.update(model, completions.tables[:, k], np.random.default_rng(seed))
        for k, (model, seed) in enumerate(zip(models, seeds, strict=True))
    )


def draw_censored(
    completions: Completions, rows: EncodedRows, models: tuple[Censoring, ...], number: int
) -> None:
    """Redraw the censored gaps of each table, given the rest of their rows."""
    if (censored := rows.censored) is None:
        return
    backend, xp = completions.backend, completions.xp
    incomplete = xp.flatnonzero(~xp.isnan(censored.limits).all(axis=1))
    if not len(incomplete):
        return
    censored, positions = censored.take(incomplete), incomplete + completions.first_row
    columns, drawn = backend.to_device(np.array(censored.columns)), []
    for k, model in enumerate(models):
        matrix = completions.tables[:, k][incomplete]
        # The steps that a row's gaps need to agree with each other are spread over the passes.
        for step in range(ceil(model.n_steps / LEAST_PASSES)):
            keys = completions.keys(model.n_uniforms, Purpose.CENSORED, number, k, step)
            matrix[:, columns] = censored.draws(model, matrix, backend.uniforms(keys, positions).T)
        drawn.append(matrix[:, columns])
    by_table = xp.stack(drawn)
    for place, column in enumerate(censored.columns):
        completions.write(column, incomplete, by_table[:, :, place])
