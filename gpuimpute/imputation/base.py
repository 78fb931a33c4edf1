"""The engine that every method runs on: it fits a list of learners to a table, and fills tables.

Nothing here imports scikit-learn, whose import takes longer than a small fill. `gpuimpute.impute`
and the command use an engine directly, and `transformer.py` makes a transformer of one.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, replace
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpuimpute.backend import Backend
from gpuimpute.backend.types import MAX_TREES, Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.base_engine import BaseEngine
from gpuimpute.imputation.checking import ModelCheck
from gpuimpute.imputation.effort import effort_named
from gpuimpute.imputation.explaining.calibration import Calibration
from gpuimpute.imputation.explaining.explanation import Explanation, FittedFacts
from gpuimpute.imputation.filling import (
    Filled,
    find_long_gaps,
    index_readings,
    neighbours_among,
    run_stages,
    write_fills,
)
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
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.sampling import FitSample, rows_to_fit
from gpuimpute.imputation.saving import check_stages
from gpuimpute.imputation.series.absent import warn_of_absent_rows
from gpuimpute.imputation.series.history import History, last_rows
from gpuimpute.imputation.series.shared import TimeTotals
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.stages.censoring import CensoringLearner
from gpuimpute.imputation.stages.kinds import learners_of_kinds
from gpuimpute.imputation.stages.rough import RoughLearner
from gpuimpute.imputation.stages.smoothing import ACROSS_GROUPS
from gpuimpute.imputation.state import ROUGH, FillState
from gpuimpute.imputation.training import Training
from gpuimpute.inspection.finding import listed
from gpuimpute.inspection.series import better_from_neighbours
from gpuimpute.io.styles import styles_in
from gpuimpute.models.order import Order
from gpuimpute.parameters import check_count, with_constructor
from gpuimpute.precompile import compile_ahead
from gpuimpute.progress import show_progress, warn_caller
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.rules.written import RulesLike
from gpuimpute.seeds import SeedLike, resolve_seed
from gpuimpute.settings import mention
from gpuimpute.storage import checks
from gpuimpute.table import (
    MAX_COLUMNS,
    MAX_FIT_ROWS,
    Columns,
    Table,
    TableLike,
    align,
    as_label_table,
    as_table,
    restore,
)
from gpuimpute.table.limits import check_limit
from gpuimpute.table.records import is_records
from gpuimpute.tags import Fields

__all__ = ["Engine", "Filled"]

# More rows than this cost time in proportion, and lower the error very little.
DEFAULT_FIT_ROWS = 200_000
STORED_VERSION = 3  # of an engine's attributes, which `Engine.upgrade` brings up to date

_ON_DEVICE: WeakKeyDictionary[Engine, tuple[object, str, list[Stage]]] = WeakKeyDictionary()


class _Done(NamedTuple):
    rows: EncodedRows
    order: Order | None
    filled: Array
    fallback: Array  # bool: the cells that got the rough fix


@with_constructor
class SharedParameters:
    """The parameters of every method, which `docstrings.py` describes.

    An imputer that was pickled before a parameter existed reads its default from here.
    """

    _: KW_ONLY
    categorical: Columns = None
    columns: Columns = None
    predictors: Columns = None
    target: Columns = None
    group: Columns = None
    time: Columns = None
    look_ahead: bool = True
    keep_last: int = 0
    ignore: Columns = None
    rules: RulesLike = None
    supervised: bool = False
    add_indicator: bool = False
    effort: str = "balanced"
    max_fit_rows: int | None = DEFAULT_FIT_ROWS
    memory: int | str | None = None
    device: str = "auto"
    random_state: SeedLike = None
    n_jobs: int | None = None
    verbose: bool = False


class Engine(BaseEngine, SharedParameters):
    """Fits a method and fills tables with it. A subclass adds its parameters and `learners`."""

    stored_attributes = (
        *BaseEngine.stored_attributes,
        *("indicated_", "stages_", "forest_", "errors_", "history_", "unlike_"),
        *("n_hidden_", "capped_errors_"),
    )
    _states_errors = True  # if nobody can read `errors_`, the rough fix needs no trial
    _explains = False  # `calibration_` is needed, even if no model is kept
    # It holds fitted rows, so only the methods whose stages hold them too write it to a file.
    calibration_: Calibration | None = None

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

    def fill(self, X: TableLike, totals: TimeTotals | None = None) -> Filled:
        """Fill a copy of `X` from the fitted state alone, and count the fills.

        If `X` is some groups of a table, `totals` is the sum of the `time_totals` of all its parts.
        """
        self._require_fitted()
        table = self._new_rows(X)
        return self._write(self._fill(table, None, self._backend(), totals))

    def remember(self, X: TableLike) -> Self:
        """Add the readings of `X` to those that `keep_last` keeps. Nothing is fitted again."""
        self._require_fitted()
        if self.description_.history is None:
            raise InputError(f"this model keeps no rows; fit it with {mention('keep_last')}")
        self._remember(self._new_rows(X), self.description_.history)
        return self

    @property
    def fills_groups_apart(self) -> bool:
        """Whether a table may be filled a few groups at a time. A network needs them all."""
        return self.group is not None and not self._has_network(self.stages_)

    @property
    def compares_groups(self) -> bool:
        """Whether `fill` needs `totals` to fill a few groups as it would among all the others."""
        stage = neighbours_among(self.stages_)
        return bool(stage and stage.compares_groups and stage.season and self.look_ahead)

    def time_totals(self, X: TableLike) -> TimeTotals:
        """Add up the groups of `X` at each time. The result is on the host."""
        backend = self._backend()
        rows, stages = self.description_.rows(self._new_rows(X), backend), self._stages_on(backend)
        values = self.description_.encode(rows, None)
        values, order = self._with_history(values, self.description_.order(rows), stages)
        assert order is not None
        readings = index_readings(stages, self.description_.layout, values, order, rows.censored)[0]
        return move(readings.time_totals(), backend.to_host)

    def explain(self, X: TableLike) -> Explanation:
        """Fill `X` from the fitted state alone, and answer questions about each fill.

        The result is that of `gpuimpute.explain_fills`, with the same `table` as `transform` gives.
        """
        self._require_fitted()
        table = self._new_rows(X)
        if self.calibration_ is None and self.description_.filled_columns:
            raise InputError(
                f"this {self.public_name} holds no fitted rows to explain its fills with. Only the "
                "files of an AutoImputer or a ProximityImputer do, from version 0.3. Fit it again"
            )
        filled = self.fill(table)
        filled.warn()
        return self._explanation(table, filled)

    def fit_explain(self, X: TableLike) -> Explanation:
        """`fit_fill` with no model kept, and explain the fills."""
        table, self._explains = as_table(X), True
        filled = self.fit_fill(table, keep_model=False)
        return self._explanation(table, filled)

    def _explanation(self, table: Table, filled: Filled) -> Explanation:
        description = self.description_
        calibration = self.calibration_ or Calibration.empty(description.layout)
        facts = FittedFacts(description, calibration, self.seed_, self._backend())
        result = (self._new_rows if is_records(filled.table) else as_table)(filled.table)
        return Explanation(facts, table, filled.table, result.select(range(table.n_columns)))

    def check(self, X: TableLike) -> pd.DataFrame:
        """Measure the stored model on new rows, by hiding some of their observed cells.

        Returns a row for each column that the imputer fills. `error` is measured on `X`, and
        `fitted_error` was measured in the fit. `baseline_error` is that of the fitted median or
        mode on `X`. `holds` is False if the error has risen by more than chance can explain.
        `metric` names the error, and `n_hidden` counts the cells behind it. `share_missing` is the
        share of the checked rows that lack the column. A warning names the columns that could not
        be checked, for which one of the two errors is NaN.
        """
        found = self.measure(X)
        dates = [column.name for column in self.schema_.modelled if column.kind == "datetime"]
        unchecked = found["error"].isna() & found["fitted_error"].notna() & ~found.index.isin(dates)
        if unchecked.any():
            names = listed(list(found.index[unchecked]))
            warn_caller(f"Not checked, because the new rows have too few values to hide: {names}")
        return found

    def measure(self, X: TableLike) -> pd.DataFrame:
        """`check`, without its warning."""
        self._require_fitted()
        table, backend = self._new_rows(X), self._backend()
        align(table, self.schema_)  # An absent column is an error even if there are no rows.
        stages = self._stages_on(backend)
        check = ModelCheck(self.description_, stages, backend, self.seed_, self._with_history)
        return check.run(table, self.errors_, self.n_hidden_, self.capped_errors_)

    @staticmethod
    def upgrade(version: int, stored: Fields) -> Fields:
        """Version 1 kept the parts of `description_` apart, and 2 had no `calibration_`."""
        stored = dict(stored)
        if "layout_" in stored:
            parts = [stored.pop(name) for name in ("schema_", "label_schema_", "layout_")]
            stored["description_"] = Description(*parts, tuple(stored.pop("filled_columns_")))  # type: ignore[call-arg,arg-type]
        if "errors_" in stored:
            stored.setdefault("calibration_", None)
            stored.setdefault("unlike_", stored["errors_"]["error"].rename("unlike") * np.nan)
            stored.setdefault("n_hidden_", stored["errors_"]["error"].rename("n_hidden") * np.nan)
            unknown = np.full(len(stored["errors_"]), np.nan)
            stored.setdefault("capped_errors_", pd.DataFrame({"cap": unknown, "error": unknown}))
        return stored

    def after_loading(self) -> None:
        check_stages(self)
        if self.calibration_ is not None:
            checks.check_type(self.calibration_, Calibration)
            self.calibration_.check(self.description_)
        self.errors_.index = self.unlike_.index = self.description_.filled_names
        self.n_hidden_.index = self.errors_.index
        self.history_.index.name = "pass"

    def _require_fitted(self) -> None:
        if not hasattr(self, "stages_"):
            raise InputError(f"this {self.public_name} has not been fitted to keep a model")

    def _stages_on(self, backend: Backend) -> list[Stage]:
        """`stages_` stays on the host, for storing. A copy stays on the last device used."""
        source, place, stages = _ON_DEVICE.get(self, (None, "", []))
        if source is not getattr(self, "stages_", None) or place != backend.place:
            stages = move(self.stages_, backend.to_device)
            _ON_DEVICE[self] = self.stages_, backend.place, stages
        return stages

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
        _ON_DEVICE.pop(self, None)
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
            _ON_DEVICE.pop(self, None)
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
    ) -> _Done:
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
            done = _Done(rows, state.order, *state.finish())
        if keep_model:
            with backend.stage("copy"):
                self.stages_ = move(fitted.stages, backend.to_host)
        if training.for_new_rows:
            _ON_DEVICE[self] = getattr(self, "stages_", None), backend.place, fitted.stages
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

    def _fill(
        self, table: Table, labels: Table | None, backend: Backend, totals: TimeTotals | None = None
    ) -> _Done:
        description = self.description_
        check_fill(backend, table.n_rows, len(description.layout.n_levels), self.has_keys)
        rows, stages = description.rows(table, backend), self._stages_on(backend)
        values, order = description.encode(rows, labels), description.order(rows)
        with backend.stage("combine"):
            values, longer = self._with_history(values, order, stages)
            found = run_stages(stages, description, values, longer, backend, rows.censored, totals)
            return _Done(rows, order, *(matrix[: table.n_rows] for matrix in found))

    @staticmethod
    def _has_network(stages: list[Stage]) -> bool:
        return any(ACROSS_GROUPS in stage.provides for stage in stages)

    def _with_history(
        self, values: Array, order: Order | None, stages: list[Stage]
    ) -> tuple[Array, Order | None]:
        """Append the kept rows that precede those of a call."""
        if order is None or self.description_.history is None:
            return values, order
        kept = self.description_.history.before(order.keys, self._has_network(stages))
        backend = order.backend
        values = backend.xp.concatenate([values, backend.to_device(kept.values)])
        return values, Order(backend, kept.appended_to(order.keys))

    def _remember(self, table: Table, so_far: History) -> None:
        description, backend = self.description_, self._backend()
        assert description.keys is not None
        view = description.rules.view(table, description.schema)
        keys = description.keys.read(view, align(view, description.schema))
        if len(last := last_rows(keys, self.keep_last)):
            assert keys.times is not None
            values = description.encode(description.rows(table.take(last), backend), None)
            new = History(keys.groups[last], keys.times[last], backend.to_host(values))
            so_far = so_far.updated(new, self.keep_last)
        self.description_ = replace(description, history=so_far)

    def _write(self, done: _Done) -> Filled:
        indicated = self.indicated_ if self.add_indicator else []
        rows, order, filled, fallback = done
        with rows.backend.stage("restore"):
            written = write_fills(rows, self.description_, filled, fallback, order, indicated)
            if long_gaps := find_long_gaps(
                rows, self.description_, self.errors_, order, written.n_filled
            ):
                in_seconds = self._counts_seconds(rows.view)
                return replace(written, long_gaps=long_gaps, counts_seconds=in_seconds)
            return written

    def _counts_seconds(self, view: Table) -> bool:
        keys = self.description_.keys
        return keys is not None and keys.counts_seconds(view.select(align(view, self.schema_)))
