"""A fitted chain of conditional models, which draws m completions of any table like the fitted one.

This is multiple imputation by chained equations. The gaps start as random observed values, and each
pass redraws them column by column. The chain keeps the models of every pass, and `run` replays
them. The fitted rows therefore get the very draws that they had during the fit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.stages.base import move
from gpuimpute.models.binning import Binning
from gpuimpute.models.order import Order
from gpuimpute.progress import Progress
from gpuimpute.rules.censoring.model import Censoring
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.storage import checks
from gpuimpute.tags import stored
from gpuimpute.uncertainty.column_model import ColumnModel, Sampler
from gpuimpute.uncertainty.completions import Completions, ObservedValues, Purpose
from gpuimpute.uncertainty.constraints import draw_censored, draw_within_bounds
from gpuimpute.uncertainty.network import NetworkModel
from gpuimpute.uncertainty.steps import Step, Task, VisitPlan

_BYTES_A_DRAW = 512  # about the workspace that one gap of one table needs


@stored("chain pass")
@dataclass(frozen=True)
class ChainPass:
    """The models of one pass."""

    models: tuple[ColumnModel, ...]
    censoring: tuple[Censoring, ...]  # one for each table, if some column is censored


@stored("chain")
@dataclass(frozen=True)
class Chain:
    """What a fit learns. The models of censored columns always stay on the host."""

    m: int
    seed: int
    plan: VisitPlan
    observed: tuple[ObservedValues | None, ...]  # for each column
    binning: Binning
    first_censoring: Censoring | None  # gives the censored gaps their start
    passes: tuple[ChainPass, ...] = ()
    # The number of `passes[0]`. If one pass was exact for the fitted rows, it counts as the last of
    # several, and its models also serve the earlier ones, which new rows with more gaps need.
    first_pass: int = 0
    # Models for kinds of gap that the fitted rows did not have. They serve every pass.
    spare: tuple[ColumnModel, ...] = ()
    network: NetworkModel | None = None

    def start(self, rows: EncodedRows, order: Order | None, first_row: int = 0) -> Completions:
        """Return m copies of the rows, whose gaps hold random observed values."""
        backend, values = rows.backend, rows.values()
        if self.plan.group_columns:
            assert order is not None
            share_within_groups(values, self.plan.group_columns, order)
        if self.first_censoring is not None and (censored := rows.censored) is not None:
            columns = backend.to_device(np.array(censored.columns))
            values[:, columns] = censored.stand_ins(self.first_censoring, values)
        completions = Completions(
            backend,
            values,
            self.observed,
            self.binning,
            order,
            m=self.m,
            seed=self.seed,
            first_row=first_row,
        )
        if self.network is not None and order is not None:
            seeds = completions.seeds(Purpose.NETWORK)
            completions.from_network = self.network.estimates(order, values, seeds)
        has_gaps = backend.to_host(completions.gaps.any(axis=0))
        for column in self.plan.columns:
            if has_gaps[column]:
                completions.start(column, backend.xp.flatnonzero(completions.gaps[:, column]))
        return completions

    def run(
        self, rows: EncodedRows, order: Order | None, first_row: int = 0, is_chunk: bool = False
    ) -> Array:
        """Return (n, m, p) completions of the rows, which begin at `first_row` of the input.

        A chunk reports no progress, since its job reports that of the whole input.
        """
        completions = self.start(rows, order, first_row)
        gaps = completions.gaps
        last_tasks = early_tasks = self._tasks(completions, gaps)
        if order is None and rows.censored is None:
            # A row's only gap rests on no other draw, so the last pass alone decides it.
            early_tasks = self._tasks(completions, gaps & (gaps.sum(axis=1) > 1)[:, None])

        n_passes = self.first_pass + len(self.passes)
        schedule = [early_tasks] * (n_passes - 1) + [last_tasks]
        progress = Progress("all rows", sum(len(task.rows) for one in schedule for task in one))
        for number, tasks in enumerate(schedule):
            if not is_chunk:
                progress.begin(f"Drawing {len(gaps):,} rows: pass {number + 1} of {n_passes}")
            fitted = self.passes[max(number - self.first_pass, 0)]
            models = {model.step: model for model in (*self.spare, *fitted.models)}
            for task in tasks:
                model = models[task.step if task.step in models else _stand_in(task.step, models)]
                with rows.backend.stage("draw"):
                    redraw(
                        completions, rows, task, model.prepare(completions, task, number), number
                    )
                if not is_chunk:
                    progress.advance(len(task.rows))
            draw_censored(completions, rows, fitted.censoring, number)
        return completions.tables

    def _tasks(self, completions: Completions, gaps: Array) -> list[Task]:
        """The plan's tasks. Where rows do not inform each other, they are cut to fit the budget."""
        tasks = self.plan.tasks(completions, gaps)
        if completions.groups is not None:
            return tasks
        size = max(1, completions.backend.budget // (_BYTES_A_DRAW * self.m))
        return [
            replace(task, rows=task.rows[first : first + size])
            for task in tasks
            for first in range(0, len(task.rows), size)
        ]

    def moved(self, to: Callable[[Array], Array]) -> Chain:
        """Return a chain with `to` applied to the arrays that belong on a device."""
        return replace(
            self,
            observed=move(self.observed, to),
            binning=move(self.binning, to),
            passes=tuple(replace(one, models=move(one.models, to)) for one in self.passes),
            spare=move(self.spare, to),
            network=move(self.network, to),
        )

    def check(self, description: Description) -> None:
        """Raise ValueError unless `run` is safe on the tables of `description`."""
        n_levels, n_censored = description.layout.n_levels, len(description.rules.censored)
        n_columns, keys = len(n_levels), description.keys
        checks.check_whole(self.m, 1, 2**31, "number of tables")
        checks.check_whole(self.seed, 0, 2**32 - 1, "seed")
        checks.check_whole(self.first_pass, 0, 64, "number of passes")
        checks.check_type(self.plan, VisitPlan)
        self.plan.check(n_columns)
        checks.require(keys is not None or not self.plan.group_columns, "use of groups")
        checks.check_binning(self.binning, n_columns)
        checks.require(len(self.observed) == n_columns and self.passes, "size of a chain")
        for column in self.plan.columns:
            checks.check_type(observed := self.observed[column], ObservedValues)
            assert observed is not None
            observed.check(int(n_levels[column]))

        if self.network is not None:
            checks.check_type(self.network, NetworkModel)
            checks.require(keys is not None and keys.time is not None, "time")
            self.network.check(description.layout)

        censoring = [self.first_censoring] if n_censored else []
        for fitted in self.passes:
            checks.check_type(fitted, ChainPass)
            checks.require(len(fitted.censoring) == self.m * bool(n_censored), "censoring")
            censoring += fitted.censoring
            steps = {model.step for model in (*self.spare, *fitted.models)}
            checks.require(steps >= set(self.plan.steps()), "models: a column has none")
        for one in censoring:
            checks.check_type(one, Censoring)
            assert one is not None
            one.check(n_censored, n_columns)
        for model in (*self.spare, *(model for one in self.passes for model in one.models)):
            self._check_model(model, description)

    def _check_model(self, model: ColumnModel, description: Description) -> None:
        checks.check_type(model, ColumnModel)
        checks.check_type(model.step, Step)
        n_columns, keys = description.layout.n_columns, description.keys
        model.step.check(n_columns)
        checks.require(model.step.column in self.plan.columns, "column of a model")
        observed, design = self.observed[model.step.column], model.trend.design
        assert observed is not None
        model.check(self.m, n_columns, observed)
        has_network = self.network is not None and model.step.column in self.network.columns
        checks.require(has_network or not design.uses_network, "network")
        uses_groups = design.n_averaged or model.trend.intercepts is not None
        checks.require(keys is not None or not uses_groups, "use of groups")
        checks.require((keys is not None and keys.time is not None) or not design.n_lagged, "time")


def _stand_in(step: Step, fitted: Iterable[Step]) -> Step:
    """Choose a model for a round of a series that has none of its own.

    It is that of the next longer runs, or else the one without neighbours. Both err towards draws
    that are too wide.
    """
    longer = [one for one in fitted if replace(one, level=step.level) == step]
    longer = [one for one in longer if one.level > step.level]
    return min(longer, key=lambda one: one.level, default=replace(step, sides=0, level=0))


def redraw(
    completions: Completions, rows: EncodedRows, task: Task, sampler: Sampler, number: int
) -> None:
    """Replace the task's gaps by new draws, in pass `number`."""
    column, targets = task.step.column, task.rows
    values = draw_within_bounds(completions, rows, task, sampler, number)
    if task.step.whole_groups:
        assert completions.groups is not None
        xp, groups = completions.xp, completions.groups.group_of_row
        targets = xp.flatnonzero(completions.gaps[:, column])
        values = values[:, xp.searchsorted(groups[task.rows], groups[targets])]
    completions.write(column, targets, values)


def share_within_groups(values: Array, columns: tuple[int, ...], order: Order) -> None:
    """Copy each group's value of `columns` into the group's gaps, in the (n, p) `values`."""
    xp, groups = order.backend.xp, order.with_untimed_rows()
    chosen = order.backend.to_device(np.array(columns))
    own = values[:, chosen]
    shared = groups.first_observed(own)[0][groups.group_of_row]
    values[:, chosen] = xp.where(xp.isnan(own), shared, own)
