"""Fit a chain: make passes over a table, with new models in each, until the draws have settled."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.training import Training
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.ridge import solve_ridge
from gpuimpute.progress import Progress
from gpuimpute.rules.censoring.model import Censoring
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.seeds import DRAWS
from gpuimpute.table import MAX_FIT_ROWS
from gpuimpute.uncertainty.chain import Chain, ChainPass, redraw
from gpuimpute.uncertainty.column_model import (
    ColumnModel,
    DonorPool,
    FittedStep,
    fit_column_model,
)
from gpuimpute.uncertainty.completions import ObservedValues, Purpose
from gpuimpute.uncertainty.constraints import draw_censored, update_censored
from gpuimpute.uncertainty.convergence import LEAST_PASSES, ChainHistory, summarise
from gpuimpute.uncertainty.design import Choice, Design, TermCatalogue
from gpuimpute.uncertainty.network import fit_network
from gpuimpute.uncertainty.steps import Step, Task, VisitPlan, choose_blocks
from gpuimpute.uncertainty.timeline import usual_distances

# After these numbers of passes, the chain stops if it has settled. Looking after every pass would
# let a chain that has not settled pass by luck.
_CHECKPOINTS = (LEAST_PASSES, 8, 12, 18, 27, 40)
# The last pass learns from a bootstrap sample, which has more distinct rows than a half sample and
# takes twice as long. With more donors than this, they are not worth the time.
_MOST_BOOTSTRAPPED = 2**14
# Each pass before the last takes half as many donors as the next, down to this number. All the
# earlier passes of a long table together cost about as much as the last.
_LEAST_DONORS = 2**12
# The gaps that the fitted rows lack are rare, so their models can be smaller.
_SPARE_DONORS = 2**14
_SPARE_ROUNDS = ((1, 1), (1, 3), (1, 5), (2, 1), (2, 2), (2, 3), (2, 5), (2, 7))  # sides, level
# Trying the trend of `precision.py` makes a model a third slower, so only the last passes do.
_PASSES_WITH_RATIO = 2
_MOST_SPLIT_COLUMNS = 32  # In a wider table, trees split on the most correlated columns.
_SAMPLE_ROWS, _SAMPLE_CELLS = 2**13, 2**20  # on the host, for correlations and blocks
_KEPT_DISTANCES = 256
# A column is determined by others if its trend explains this share of its variance. A pass then
# moves its draws so little that 40 passes would not settle them.
_DETERMINED = 0.995
_SUSPECT = 0.8  # Past this share in the drawn tables, the observed cells are asked too.
_ROWS_A_CAUSE = 4  # With fewer complete rows, a close fit could be chance.
_NOTABLE_SLOPE = 0.05  # in standard deviations; a term with less is not named as a cause


class ChainSettings(NamedTuple):
    m: int
    n_trees: int
    n_passes: int | None  # None: until the draws have settled


class ChainFit(NamedTuple):
    chain: Chain  # its passes hold no models unless `Training.for_new_rows`
    tables: Array  # (n, m, p): the completions of the fitted rows
    history: ChainHistory


def fit_chain(training: Training, rows: EncodedRows, settings: ChainSettings) -> ChainFit:
    """Fit a chain to the `rows`, whose encoded values `training` holds."""
    fitter = _Fitter(training, rows, settings)
    if fitter.is_exact:
        # One pass is enough. It counts as the last of several, which new rows with more gaps need.
        fitter.advance_to(LEAST_PASSES, first=LEAST_PASSES - 1)
    elif settings.n_passes is not None:
        fitter.advance_to(settings.n_passes)
    else:
        for n_passes in _CHECKPOINTS:
            fitter.advance_to(n_passes, first=len(fitter.passes))
            history = fitter.history()
            if set(history.unsettled()) <= history.stuck():
                break
    return fitter.finish()


def _sample_size(n_donors: int, passes_left: int, most: int) -> int:
    """How many donors each table learns from, when the chain may stop after `passes_left` more."""
    if passes_left == 0 and n_donors <= min(_MOST_BOOTSTRAPPED, most):
        return n_donors
    half = (n_donors + 1) // 2
    return min(half, most, max(half >> passes_left, _LEAST_DONORS))


def _explained_where_observed(sample: np.ndarray, column: int, causes: list[int]) -> float:
    """The share of a column's variance that a line in `causes` explains, in the complete rows."""
    rows = sample[:, [column, *causes]]
    rows = rows[~np.isnan(rows).any(axis=1)]
    if len(rows) < _ROWS_A_CAUSE * (len(causes) + 1):
        return 0.0
    rows = rows - rows.mean(axis=0)
    scatter = rows.T @ rows
    slopes = solve_ridge(scatter[1:, 1:], scatter[1:, :1], 1e-9 * np.diag(scatter)[1:] + 1e-300)
    return round(float(slopes[:, 0] @ scatter[1:, 0] / max(scatter[0, 0], 1e-300)), 9)


class _Fitter:
    """The state of one fit."""

    def __init__(self, training: Training, rows: EncodedRows, settings: ChainSettings) -> None:
        self.training, self.rows, self.settings = training, rows, settings
        self.backend, self.layout = backend, layout = training.backend, training.layout
        state = training.state
        n_rows = min(_SAMPLE_ROWS, max(1000, _SAMPLE_CELLS // max(layout.n_columns, 1)))
        self.sample = sample = training.sample(n_rows, training.random(DRAWS))

        self.n_donors = backend.to_host(training.examples.sum(axis=0))
        observed = {
            column: ObservedValues.of(
                backend, state.values[:, column][training.examples[:, column]]
            )
            for column in np.flatnonzero(self.n_donors).tolist()
        }
        quantiles = {column: backend.to_host(one.quantiles) for column, one in observed.items()}
        self.catalogue = TermCatalogue(backend, layout, sample, quantiles)

        plan = self._plan_visits(sample)
        self.chain = Chain(
            settings.m,
            training.seed,
            plan,
            tuple(observed[j] if j in plan.columns else None for j in range(layout.n_columns)),
            fit_binning(backend, state.values, layout.n_levels),
            None if rows.censored is None else rows.censored.fit(state.values),
            network=fit_network(training, plan.row_columns),
        )
        self.completions = self.chain.start(rows, state.order)
        self.tasks = plan.tasks(self.completions, self.completions.gaps)
        groups = self.completions.groups
        self.n_groups = 0 if groups is None else int(groups.has_keys.sum())

        self.gap_rows = {
            column: backend.xp.flatnonzero(state.gaps[:, column])
            for column in sorted(plan.columns)
            if state.has_gaps[column]
        }
        self.passes: list[ChainPass] = []
        self.traces: list[np.ndarray] = []
        self.determined: dict[int, tuple[int, ...]] = {}
        self._pools: dict[int, DonorPool] = {}

    def _plan_visits(self, sample: np.ndarray) -> VisitPlan:
        training, state = self.training, self.training.state
        is_drawn = (self.layout.predictors | training.wanted) & (self.n_donors > 0)
        is_drawn[self.rows.rules.censored] = False
        describes_groups = np.zeros_like(is_drawn)
        if state.order is not None:
            describes_groups = state.order.constant_within_groups(state.values)
        row_columns = np.flatnonzero(is_drawn & ~describes_groups).tolist()
        return VisitPlan(
            group_columns=tuple(np.flatnonzero(is_drawn & describes_groups).tolist()),
            blocks=choose_blocks(sample, row_columns, training.links),
            row_columns=tuple(row_columns),
        )

    @property
    def is_exact(self) -> bool:
        """Whether no draw rests on the pass before."""
        uses_neighbours = any(task.step.sides for task in self.tasks)
        return len(self.gap_rows) <= 1 and not uses_neighbours and self.rows.censored is None

    def advance_to(self, n_passes: int, first: int = 0) -> None:
        """Make the passes from number `first` up to `n_passes`."""
        numbers = range(first, n_passes)
        work = sum(self._work(task, n_passes - 1 - k) for k in numbers for task in self.tasks)
        progress = Progress(f"passes up to {n_passes}", work)
        for number in numbers:
            doing = f"Drawing {self.settings.m} tables: pass {len(self.passes) + 1}"
            progress.begin(doing)
            models, passes_left = [], n_passes - 1 - number
            for task in self.tasks:
                fitted, design = self._fit(task, number, passes_left)
                with self.backend.stage("draw"):
                    sampler = fitted.model.sampler(design, fitted.effects, task.rows)
                    redraw(self.completions, self.rows, task, sampler, number)
                if self.training.for_new_rows:
                    models.append(fitted.model)
                progress.advance(self._work(task, passes_left))
            censoring = update_censored(self.completions, self.rows, self._latest_censoring())
            draw_censored(self.completions, self.rows, censoring, number)
            self.passes.append(ChainPass(tuple(models), censoring))
            self.traces.append(self._summarise())

    def _work(self, task: Task, passes_left: int) -> int:
        """The donors of a task's model, to which its time is roughly proportional."""
        return _sample_size(int(self.n_donors[task.step.column]), passes_left, MAX_FIT_ROWS)

    def history(self) -> ChainHistory:
        return ChainHistory(
            columns=tuple(self.gap_rows),
            n_donors=tuple(int(self.n_donors[column]) for column in self.gap_rows),
            traces=np.array(self.traces),
            is_exact=self.is_exact,
            determined=tuple(self.determined.items()),
        )

    def finish(self) -> ChainFit:
        """Gather the passes into a chain, with spare models if it is to draw new rows.

        The one pass of an exact chain keeps the number that `fit_chain` gave it.
        """
        chain = replace(
            self.chain,
            passes=tuple(self.passes),
            first_pass=LEAST_PASSES - 1 if self.is_exact else 0,
            spare=self._fit_spare() if self.training.for_new_rows else (),
        )
        return ChainFit(chain, self.completions.tables, self.history())

    def _latest_censoring(self) -> tuple[Censoring, ...]:
        if self.passes:
            return self.passes[-1].censoring
        first = self.chain.first_censoring
        return () if first is None else (first,) * self.settings.m

    def _fit(
        self, task: Task, number: int, passes_left: int = 0, most: int = MAX_FIT_ROWS
    ) -> tuple[FittedStep, Design]:
        """Fit a task's model, on `most` donors in each table or fewer."""
        step, pool = task.step, self._pool(task.step)
        choice, design = self._design(task, len(pool.rows))
        if design.neighbours is not None:
            accompanied = pool.rows[design.neighbours.before[pool.rows] != pool.rows]
            if 4 * len(accompanied) >= len(pool.rows):
                pool = pool._replace(rows=accompanied)
            else:  # Too few observed rows have a neighbour to learn how neighbours matter.
                choice, design = self._design(replace(task, distances=None), len(pool.rows))

        fitted = fit_column_model(
            design,
            step,
            choice,
            self.catalogue.related_columns(step)[:_MOST_SPLIT_COLUMNS].astype(np.int64),
            pool,
            n_donors=_sample_size(len(pool.rows), passes_left, most),
            n_trees=self.settings.n_trees,
            number=number,
            with_groups=self.n_groups > 1 and not step.whole_groups,
            with_ratio=passes_left < _PASSES_WITH_RATIO,
        )
        if len(task.rows) and not step.unknown and not passes_left:
            self._note_causes(step.column, choice, fitted)
        return fitted, design

    def _design(self, task: Task, n_donors: int) -> tuple[Choice, Design]:
        distances = None
        if task.distances is not None:
            stride = -(-len(task.distances) // _KEPT_DISTANCES)
            distances = np.array(self.backend.to_host(task.distances[::stride]))
        elif task.step.sides and not len(task.rows):
            distances = usual_distances(task.step.sides, task.step.level)
        has_network = task.step.column in self.completions.from_network
        choice = self.catalogue.choose(task.step, n_donors, self.n_groups, distances, has_network)
        return choice, Design(self.completions, task, choice.plan)

    def _pool(self, step: Step) -> DonorPool:
        """The rows that a column's models learn from. For whole groups, it is one row of each."""
        if (column := step.column) not in self._pools:
            xp, completions = self.backend.xp, self.completions
            rows = xp.flatnonzero(self.training.examples[:, column])
            if step.whole_groups:
                assert completions.groups is not None
                rows = rows[xp.unique(completions.groups.group_of_row[rows], return_index=True)[1]]
            chances = completions.shared_uniforms(len(rows), Purpose.SHUFFLE, column)
            values = xp.nan_to_num(completions.values[:, column])
            ranks = xp.searchsorted(completions.observed_in(column).midpoints, values)
            shuffled = rows[xp.argsort(chances, kind="stable")]
            self._pools[column] = DonorPool(shuffled, ranks.astype(np.int32), self.layout.n_levels)
        return self._pools[column]

    def _note_causes(self, column: int, choice: Choice, fitted: FittedStep) -> None:
        """If other columns with gaps all but determine `column`, remember which they are."""
        regression = fitted.regression
        if (explained := np.median(regression.explained.min(axis=2))) < _SUSPECT:
            return
        sizes = np.median(np.abs(regression.slopes).max(axis=2), axis=0)[: len(choice.owners)]
        causes = np.unique(choice.owners[sizes > _NOTABLE_SLOPE]).tolist()
        if any(cause in self.gap_rows for cause in causes):
            # Draws that are stuck near their start blur the relation. Observed cells do not.
            explained = max(explained, _explained_where_observed(self.sample, column, causes))
            if explained >= _DETERMINED:
                self.determined[column] = tuple(causes)

    def _summarise(self) -> np.ndarray:
        layout, found = self.layout, np.empty((self.settings.m, len(self.gap_rows), 2))
        for place, (column, rows) in enumerate(self.gap_rows.items()):
            extent = float(layout.lows[column]), float(layout.highs[column])
            drawn = self.completions.read(column, rows)
            found[:, place] = summarise(self.backend, drawn, int(layout.n_levels[column]), *extent)
        return found

    def _fit_spare(self) -> tuple[ColumnModel, ...]:
        """Fit models for the kinds of gap that only new rows could have, to the final tables."""
        timeline, steps = self.completions.timeline, list(self.chain.plan.steps())
        if timeline is not None:
            longest = timeline.longest
            rounds = [(sides, level) for sides, level in _SPARE_ROUNDS if 2**level <= 2 * longest]
            plain = [Step(column) for column in self.chain.plan.row_columns]
            steps += [
                replace(s, sides=sides, level=level) for s in plain for sides, level in rounds
            ]
        fitted, no_rows = {task.step for task in self.tasks}, self.backend.xp.arange(0)
        steps = [step for step in steps if step not in fitted]
        models, progress = [], Progress("other columns", len(steps))
        progress.begin("Fitting the other columns, for new rows")
        for step in steps:
            most = _LEAST_DONORS if step.sides else _SPARE_DONORS
            found, _ = self._fit(Task(step, no_rows), number=0, most=most)
            models.append(found.model)
            progress.advance(1)
        return tuple(models)
