"""The engine that every method runs on: it fits a list of learners to a table.

`fitted.py` has what the engine does afterwards. Neither imports scikit-learn, whose import takes
longer than a small fill. `gpuimpute.impute` and the command use an engine directly, and
`transformer.py` makes a transformer of one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpuimpute.backend import Backend
from gpuimpute.backend.types import MAX_TREES
from gpuimpute.errors import InputError
from gpuimpute.imputation.effort import effort_named
from gpuimpute.imputation.explaining.calibration import Calibration
from gpuimpute.imputation.explaining.explanation import Explanation
from gpuimpute.imputation.filling import (
    Filled,
)
from gpuimpute.imputation.fitted import STAGES_ON_DEVICE, FilledMatrix, FittedEngine
from gpuimpute.imputation.memory import check_fill, check_fit
from gpuimpute.imputation.methods import (
    NOTHING,
    FittedMethod,
    capped_errors,
    error_tables,
    fit_method,
    hidden_counts,
    without_trial,
)
from gpuimpute.imputation.sampling import FitSample, rows_to_fit
from gpuimpute.imputation.series.absent import warn_of_absent_rows
from gpuimpute.imputation.series.history import History
from gpuimpute.imputation.stages.base import Learner, move
from gpuimpute.imputation.stages.censoring import CensoringLearner
from gpuimpute.imputation.stages.kinds import learners_of_kinds
from gpuimpute.imputation.stages.rough import RoughLearner
from gpuimpute.imputation.state import ROUGH, FillState
from gpuimpute.imputation.training import Training
from gpuimpute.inspection.finding import listed
from gpuimpute.inspection.series import better_from_neighbours
from gpuimpute.io.styles import styles_in
from gpuimpute.parameters import check_count
from gpuimpute.precompile import compile_ahead
from gpuimpute.progress import show_progress, warn_caller
from gpuimpute.seeds import resolve_seed
from gpuimpute.settings import mention
from gpuimpute.table import (
    MAX_COLUMNS,
    MAX_FIT_ROWS,
    Table,
    TableLike,
    as_label_table,
    as_table,
    restore,
)
from gpuimpute.table.limits import check_limit

STORED_VERSION = 3  # of an engine's attributes, which `Engine.upgrade` brings up to date


class Engine(FittedEngine):
    """Fits a method and fills tables with it. A subclass adds its parameters and `learners`."""

    _states_errors = True  # if nobody can read `errors_`, the rough fix needs no trial
    _explains = False  # `calibration_` is needed, even if no model is kept

    def learners(self, training: Training) -> list[Learner]:
        """The method: the steps that are to fill the training rows, in order."""
        raise NotImplementedError

    def fit(self, X: TableLike, y: TableLike = None, row_ids: ArrayLike | None = None) -> Self:
        """Learn to fill tables like `X`. `y` is ignored unless ``supervised=True``.

        Rows with equal `row_ids` are copies of one row, of which only the first is learned from.
        """
        table = as_table(X)
        self._fit(table, self._labels(table, y), row_ids, keep_model=True, will_fill=False)
        return self

    def fit_sample(self, X: TableLike, extra: np.ndarray, has_all_groups: bool = True) -> Self:
        """`fit` on a `table.sample.Sample` that was drawn elsewhere, as from a file."""
        table = as_table(X)
        drawn = FitSample(np.arange(table.n_rows), extra, has_all_groups=has_all_groups)
        self._fit(table, self._labels(table, None), None, True, will_fill=False, drawn=drawn)
        return self

    def fit_fill(
        self,
        X: TableLike,
        y: TableLike = None,
        row_ids: ArrayLike | None = None,
        keep_model: bool = True,
    ) -> Filled:
        """`fit`, and fill `X`. ``keep_model=False`` is faster, but rules out a later `fill`."""
        table = as_table(X)
        filled = self._fit(table, self._labels(table, y), row_ids, keep_model)
        assert filled is not None
        filled.warn()
        return filled

    def fit_explain(self, X: TableLike) -> Explanation:
        """`fit_fill` with no model kept, and explain the fills."""
        table, self._explains = as_table(X), True
        filled = self.fit_fill(table, keep_model=False)
        return self._explanation(table, filled)

    def _labels(self, table: Table, y: TableLike) -> Table | None:
        if not self.supervised or (y is None and self.target is not None):
            return None
        if self.target is not None:
            raise InputError("there are two labels, target and y; leave out target or supervised")
        if y is None:
            raise InputError("supervised=True requires y to be passed, but the target y is None")
        labels = as_label_table(y)
        if labels.n_rows != table.n_rows:
            raise InputError(f"y has {labels.n_rows:,} rows, but X has {table.n_rows:,}")
        return labels

    def _fit(
        self,
        table: Table,
        labels: Table | None,
        row_ids: ArrayLike | None,
        keep_model: bool,
        will_fill: bool = True,
        drawn: FitSample | None = None,
    ) -> Filled | None:
        """`drawn` describes `table` if it is a sample of a larger one."""
        # A fit that fails must not leave old stages beside a new schema.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        STAGES_ON_DEVICE.pop(self, None)
        backend, fills_labels = self._backend(), labels is not None
        effort_named(self.effort)  # A wrong name is refused by every method, before any work.
        if check_count("keep_last", self.keep_last, least=0) and self.time is None:
            raise InputError(f"{mention('keep_last')} needs {mention('time')}, to order the rows")
        self._check_size(table, backend, will_fill or fills_labels)
        self.seed_, self.device_ = resolve_seed(self.random_state), backend.description
        self.forest_, self.csv_styles_ = "native", styles_in(table.native)
        with backend.stage("sample"):
            sample = rows_to_fit(table, self._roles, self.max_fit_rows, row_ids, self.seed_)
        if sample is None:
            done = self._learn(table, table, labels, backend, keep_model, drawn)
        else:
            some_labels = None if labels is None else labels.take(sample.rows)
            self._learn(table, table.take(sample.rows), some_labels, backend, keep_model, sample)
            if (kept := self.calibration_) is not None:
                self.calibration_ = replace(kept, origins=sample.rows[kept.origins])
            if will_fill or fills_labels:
                done = self._fill(table, labels, backend)
        if labels is not None and (schema := self.description_.label_schema) is not None:
            self.transduction_ = restore(labels, schema, done.filled[:, -1:], backend, [0])
        if not keep_model:
            STAGES_ON_DEVICE.pop(self, None)
        elif self.keep_last:
            self._remember(table, History.empty(self.description_.layout.n_columns))
        return self._write(done) if will_fill else None

    def _learn(
        self,
        table: Table,
        sample: Table,
        labels: Table | None,
        backend: Backend,
        keep_model: bool,
        drawn: FitSample | None,
    ) -> FilledMatrix:
        """Fit on the `sample` of `table`, which fills it."""
        has_all_groups = drawn is None or drawn.has_all_groups
        with backend.stage("schema"):
            description = self._roles.describe(sample, labels, has_all_groups)
            self.description_, schema = description, description.schema
            gap_counts = description.rules.view(table, schema).gap_counts()
        self.indicated_ = np.flatnonzero(gap_counts).tolist()
        self._roles.warn_of_skipped(schema, gap_counts)
        description.warn_of_findings(sample, backend)
        if self.keep_last and description.rules.censored:
            raise InputError(
                f"{mention('keep_last')} cannot be used with the rules below and above"
            )
        keys, sees_all_rows = description.keys, drawn is None or sample is not table
        if keys is not None and keys.time is not None and sees_all_rows:
            view = description.rules.view(table, schema)
            warn_of_absent_rows(keys.group_hashes(view), keys.time_cells(view))
        rows = description.rows(sample, backend)
        values = description.encode(rows, labels)
        state = FillState(
            backend, description.layout, values, description.order(rows), censored=rows.censored
        )
        gaps_beyond_sample = False
        if sample is not table:
            sampled_gaps = description.rules.view(sample, schema).gap_counts()
            gaps_beyond_sample = bool(((gap_counts > 0) & (sampled_gaps == 0)).any())
        training = Training(
            state,
            self.seed_,
            description.wanted,
            extra=np.zeros(len(values), bool) if drawn is None else drawn.extra,
            for_new_rows=keep_model or sample is not table,
            models_complete_columns=keep_model or gaps_beyond_sample,
            conditions=rows.conditions(),
            key_columns=description.key_columns,
            is_sample=drawn is not None and drawn.is_drawn,
            has_all_groups=has_all_groups,
        )
        with show_progress(self.verbose), backend.stage("combine"):
            if training.wanted.any() or rows.censored is not None:
                fitted = self._fit_method(training)
            else:
                fitted = fit_method([RoughLearner()], training) if state.values.size else NOTHING
                state.estimates.setdefault(ROUGH, state.values)
            done = FilledMatrix(rows, state.order, *state.finish())
        if keep_model:
            with backend.stage("copy"):
                self.stages_ = move(fitted.stages, backend.to_host)
        if training.for_new_rows:
            STAGES_ON_DEVICE[self] = getattr(self, "stages_", None), backend.place, fitted.stages
        if (keep_model or self._explains) and fitted.trial is not None:
            self.calibration_ = Calibration.of(fitted.trial, fitted.held_out, fitted.stages)
        self.n_iter_ = fitted.n_iter
        self.errors_, self.unlike_ = error_tables(description, fitted, gap_counts)
        self.n_hidden_ = hidden_counts(description, fitted)
        self.capped_errors_ = capped_errors(description, fitted)
        if self.time is None and len(fitted.stages) > 1 + (rows.censored is not None):
            with backend.stage("inspect"):
                self._suggest_time(description.rules.view(table, schema))
        history = pd.DataFrame({"relative_error": fitted.history}, dtype=float)
        self.history_ = history.rename_axis("pass")
        return done

    def _suggest_time(self, view: Table) -> None:
        modelled, errors = self.schema_.modelled, self.errors_.itertuples()
        pairs = zip(self.description_.filled_columns, errors, strict=True)
        measured = {modelled[j].position: row.error for j, row in pairs if row.n_filled}
        if names := better_from_neighbours(view, measured):
            warn_caller(
                f"Neighbouring rows predict {listed(names)} far better than the fill does. If the "
                f"rows follow each other in time, pass {mention('time')}, and {mention('group')} "
                "for several series"
            )

    def _fit_method(self, training: Training) -> FittedMethod:
        learners: list[Learner] = [RoughLearner()]
        if training.wanted.any():
            kinds = learners_of_kinds(self.description_.rules, self.schema_)
            learners = [*self.learners(training), *kinds]
        if len(learners) > 1:
            compile_ahead(training.backend, len(training.state.values))
        if training.state.censored is not None:
            learners = [CensoringLearner(), *learners]
        if not self._states_errors and len(learners) == 1:
            return without_trial(learners[0].fit(training, None), training, ROUGH.name, 1)
        return fit_method(learners, training)

    def _check_size(self, table: Table, backend: Backend, will_fill: bool) -> None:
        """Refuse, from the table's shape alone, what is past a limit or cannot fit in memory."""
        n_rows, n_columns = table.n_rows, table.n_columns
        check_limit(n_columns, MAX_COLUMNS, "the table has {} columns", "pass fewer at a time")
        if self.max_fit_rows is not None:
            n_rows = min(n_rows, check_count("max_fit_rows", self.max_fit_rows))
        check_limit(n_rows, MAX_FIT_ROWS, "there are {} rows to fit on", "set max_fit_rows")
        n_columns -= len(self._roles.unused(table))
        n_trees = check_count("n_estimators", getattr(self, "n_estimators", 1))
        check_limit(n_trees, MAX_TREES, "n_estimators is {}", "use fewer trees")
        check_fit(backend, n_rows, n_columns, n_trees * hasattr(self, "n_estimators"))
        if will_fill:
            check_fill(backend, table.n_rows, n_columns, self.has_keys)
