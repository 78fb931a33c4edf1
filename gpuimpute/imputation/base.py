"""What every imputer shares: fit a method on a table, and keep it for other tables."""

from __future__ import annotations

import os
from dataclasses import fields
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from gpuimpute.backend import Backend, get_backend
from gpuimpute.backend.types import MAX_TREES, Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.filling import Filled, run_stages, write_fills
from gpuimpute.imputation.memory import check_fill, check_fit
from gpuimpute.imputation.methods import (
    NOTHING,
    FittedMethod,
    error_tables,
    fit_method,
    without_trial,
)
from gpuimpute.imputation.roles import ColumnRoles, Description
from gpuimpute.imputation.sampling import rows_to_fit
from gpuimpute.imputation.saving import save_imputer
from gpuimpute.imputation.series.order import Order
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.stages.rough import RoughLearner
from gpuimpute.imputation.state import ROUGH, FillState
from gpuimpute.imputation.training import Training
from gpuimpute.imputation.transformer import Transformer
from gpuimpute.inspection.sample import listed
from gpuimpute.inspection.series import better_from_neighbours
from gpuimpute.io.styles import styles_in
from gpuimpute.parameters import check_count
from gpuimpute.progress import show_progress, warn_caller
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.rules.written import RulesLike, suggest
from gpuimpute.seeds import SeedLike, resolve_seed
from gpuimpute.settings import mention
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
from gpuimpute.table.records import is_records, records_table
from gpuimpute.tags import Fields

__all__ = ["Filled", "Imputer"]


_ON_DEVICE: WeakKeyDictionary[Imputer, tuple[object, str, list[Stage]]] = WeakKeyDictionary()


class _Done(NamedTuple):
    rows: EncodedRows
    order: Order | None
    filled: Array
    fallback: Array  # bool: the cells that got the rough fix


class Imputer(Transformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The shell of an imputer. A subclass supplies its parameters and `learners`."""

    max_fit_rows: int | None
    memory: int | str | None
    device: str
    random_state: SeedLike
    n_jobs: int | None
    verbose: bool
    # An imputer that release 0.1.0 pickled has none of these.
    group: Columns = None
    time: Columns = None
    look_ahead: bool = True
    ignore: Columns = None
    rules: RulesLike = None
    # How the fitted file spelled each column, so that new files are read and filled alike.
    csv_styles_: dict[str, Fields] | None = None
    _states_errors = True  # if nobody can read `errors_`, the rough fix needs no trial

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

    def fit_sample(self, X: TableLike, extra: np.ndarray) -> Self:
        """`fit` on a `table.sample.Sample` that was drawn elsewhere, as from a file."""
        table = as_table(X)
        self._fit(table, self._labels(table, None), None, True, will_fill=False, extra=extra)
        return self

    def fit_transform(
        self, X: TableLike, y: TableLike = None, row_ids: ArrayLike | None = None
    ) -> TableLike:
        """Learn from `X` as `fit` does, and return a filled copy of it."""
        table = as_table(X)
        return self._as_output(table, self.fit_fill(table, y, row_ids).table)

    def transform(self, X: TableLike) -> TableLike:
        """Return a copy of `X` that is filled from the fitted state alone.

        A dict, or a list of dicts, comes back as the same. A key that is left out is a gap.
        """
        check_is_fitted(self)
        table = self._new_rows(X)
        filled = self.fill(table)
        if filled.n_left:
            gap_counts = table.gap_counts()[align(table, self.schema_)]
            self._roles.warn_of_skipped(self.schema_, gap_counts)
        filled.warn()
        return self._as_output(table, filled.table)

    def fit_fill(
        self,
        X: TableLike,
        y: TableLike = None,
        row_ids: ArrayLike | None = None,
        keep_model: bool = True,
    ) -> Filled:
        """`fit_transform` with counts. ``keep_model=False`` is faster but rules out `transform`."""
        table = as_table(X)
        filled = self._fit(table, self._labels(table, y), row_ids, keep_model)
        assert filled is not None
        filled.warn()
        return filled

    def fill(self, X: TableLike) -> Filled:
        """`transform` with counts."""
        check_is_fitted(self)
        table = self._new_rows(X)
        if table.n_columns != self.n_features_in_ and not (table.names and self.schema_.named):
            raise InputError(
                f"X has {table.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input, which are matched by position"
            )
        return self._write(self._fill(table, None, self._backend()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted imputer to a path or URL, atomically. `gpuimpute.load` reads it."""
        check_is_fitted(self)
        save_imputer(self, path)

    @staticmethod
    def upgrade(version: int, stored: Fields) -> Fields:
        """Version 1 kept the parts of `description_` apart."""
        stored = dict(stored)
        if "layout_" in stored:
            parts = [stored.pop(name) for name in ("schema_", "label_schema_", "layout_")]
            stored["description_"] = Description(*parts, tuple(stored.pop("filled_columns_")))  # type: ignore[call-arg,arg-type]
        if "errors_" in stored:
            stored.setdefault("unlike_", stored["errors_"]["error"].rename("unlike") * np.nan)
        return stored

    def __setstate__(self, state: Fields) -> None:  # from release 0.1.0, or of a subclass
        self.__dict__.update(self.upgrade(1, state))

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn asks."""
        self.__dict__.update({name: value for name, value in given.items() if name != "self"})

    @property
    def has_keys(self) -> bool:
        """Whether it has groups or times, so that a row's fill depends on other rows."""
        return self.group is not None or self.time is not None

    @property
    def _roles(self) -> ColumnRoles:
        return ColumnRoles(**{role.name: getattr(self, role.name) for role in fields(ColumnRoles)})

    def _new_rows(self, X: TableLike) -> Table:
        if not is_records(X):
            return as_table(X)
        names = [column.name for column in self.schema_.columns]
        table = records_table(X, names)
        if table.n_columns > len(names):  # a misspelt key must not pass for a gap
            given = records_table(X).names or []
            absent = [name for name in names if name not in given]
            for key in (key for key in given if key not in names):
                if hint := suggest(str(key).lower(), absent) or suggest(key, absent):
                    raise InputError(f"the key {key!r} is not a fitted column{hint}")
        return table

    def _stages_on(self, backend: Backend) -> list[Stage]:
        """`stages_` stays on the host, for storing. A copy stays on the last device used."""
        source, place, stages = _ON_DEVICE.get(self, (None, "", []))
        if source is not getattr(self, "stages_", None) or place != backend.place:
            stages = move(self.stages_, backend.to_device)
            _ON_DEVICE[self] = self.stages_, backend.place, stages
        return stages

    def _backend(self) -> Backend:
        return get_backend(self.device, self.n_jobs, self.memory)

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
        extra: np.ndarray | None = None,
    ) -> Filled | None:
        # A fit that fails must not leave old stages beside a new schema.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        _ON_DEVICE.pop(self, None)
        backend, fills_labels = self._backend(), labels is not None
        self._check_size(table, backend, will_fill or fills_labels)
        self.seed_, self.device_ = resolve_seed(self.random_state), backend.description
        self.forest_, self.csv_styles_ = "native", styles_in(table.native)
        with backend.stage("sample"):
            sample = rows_to_fit(table, self._roles, self.max_fit_rows, row_ids, self.seed_)
        if sample is None:
            done = self._learn(table, table, labels, backend, keep_model, extra)
        else:
            some_labels = None if labels is None else labels.take(sample.rows)
            self._learn(
                table, table.take(sample.rows), some_labels, backend, keep_model, sample.extra
            )
            if will_fill or fills_labels:
                done = self._fill(table, labels, backend)
        if labels is not None and (schema := self.description_.label_schema) is not None:
            self.transduction_ = restore(labels, schema, done.filled[:, -1:], backend, [0])
        if not keep_model:
            _ON_DEVICE.pop(self, None)
        return self._write(done) if will_fill else None

    def _learn(
        self,
        table: Table,
        sample: Table,
        labels: Table | None,
        backend: Backend,
        keep_model: bool,
        extra: np.ndarray | None,
    ) -> _Done:
        """Fit on the `sample` of `table`, which fills it."""
        with backend.stage("schema"):
            description = self._roles.describe(sample, labels).with_censoring(sample, backend)
            self.description_, schema = description, description.schema
            gap_counts = description.rules.view(table, schema).gap_counts()
        self.indicated_ = np.flatnonzero(gap_counts).tolist()
        self._roles.warn_of_skipped(schema, gap_counts)
        description.warn_of_findings(sample, backend)
        rows = description.rows(sample, backend)
        values = description.encode(rows, labels)
        state = FillState(backend, description.layout, values, description.order(rows))
        training = Training(
            state,
            self.seed_,
            description.wanted,
            extra=np.zeros(len(values), bool) if extra is None else extra,
            for_new_rows=keep_model or sample is not table,
            conditions=rows.conditions(),
        )
        with show_progress(self.verbose), backend.stage("combine"):
            if training.wanted.any():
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
        self.n_iter_ = fitted.n_iter
        self.errors_, self.unlike_ = error_tables(description, fitted, gap_counts)
        if self.time is None and len(fitted.stages) > 1:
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
        learners = self.learners(training)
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

    def _fill(self, table: Table, labels: Table | None, backend: Backend) -> _Done:
        description = self.description_
        check_fill(backend, table.n_rows, len(description.layout.n_levels), self.has_keys)
        rows, stages = description.rows(table, backend), self._stages_on(backend)
        values, order = description.encode(rows, labels), description.order(rows)
        with backend.stage("combine"):
            return _Done(rows, order, *run_stages(stages, description, values, order, backend))

    def _write(self, done: _Done) -> Filled:
        indicated = self.indicated_ if self.add_indicator else []
        rows, order, filled, fallback = done
        with rows.backend.stage("restore"):
            return write_fills(rows, self.description_, filled, fallback, order, indicated)
