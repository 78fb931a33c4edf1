"""What every imputer shares: fit a method on a table, and keep it for other tables."""

from __future__ import annotations

import os
from dataclasses import fields
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from gpuimpute.backend import Backend, get_backend
from gpuimpute.backend.types import MAX_TREES, Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.filling import Filled, run_stages, write_fills
from gpuimpute.imputation.memory import check_fill, check_fit
from gpuimpute.imputation.methods import FittedMethod, error_table, fit_method
from gpuimpute.imputation.roles import Description, Roles
from gpuimpute.imputation.saving import save_imputer
from gpuimpute.imputation.stages.base import Learner, move
from gpuimpute.imputation.state import ROUGH, FillState
from gpuimpute.imputation.transformer import Transformer
from gpuimpute.io.styles import styles_in
from gpuimpute.parameters import check_count
from gpuimpute.progress import show_progress
from gpuimpute.seeds import SeedLike, resolve_seed
from gpuimpute.table import (
    MAX_COLUMNS,
    MAX_FIT_ROWS,
    Table,
    TableLike,
    align,
    as_label_table,
    as_table,
    restore,
)
from gpuimpute.table.limits import check_limit
from gpuimpute.table.sample import sample_rows
from gpuimpute.tags import Fields

__all__ = ["Filled", "Imputer"]


class Imputer(Transformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The shell of an imputer. A subclass supplies its parameters and `learners`."""

    max_fit_rows: int | None
    memory: int | str | None
    device: str
    random_state: SeedLike
    n_jobs: int | None
    verbose: bool
    # How the fitted file spelled each column, so that new files are read and filled alike.
    csv_styles_: dict[str, Fields] | None = None

    def learners(self, state: FillState) -> list[Learner]:
        """The method: the steps that are to fill `state`, in order."""
        raise NotImplementedError

    def fit(self, X: TableLike, y: TableLike = None, row_ids: ArrayLike | None = None) -> Self:
        """Learn to fill tables like `X`. `y` is ignored unless ``supervised=True``.

        Rows with equal `row_ids` are copies of one row, of which only the first is learned from.
        """
        table = as_table(X)
        self._fit(table, self._labels(table, y), row_ids, keep_model=True, will_fill=False)
        return self

    def fit_transform(
        self, X: TableLike, y: TableLike = None, row_ids: ArrayLike | None = None
    ) -> TableLike:
        """Learn from `X` as `fit` does, and return a filled copy of it."""
        table = as_table(X)
        return self._as_output(table, self.fit_fill(table, y, row_ids).table)

    def transform(self, X: TableLike) -> TableLike:
        """Return a copy of `X` that is filled from the fitted state alone."""
        check_is_fitted(self)
        table = as_table(X)
        filled = self.fill(table)
        if filled.n_left:
            gap_counts = table.gap_counts()[align(table, self.schema_)]
            self._roles.warn_of_skipped(self.schema_, gap_counts)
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
        return self._write(table, *self._fit(table, self._labels(table, y), row_ids, keep_model))

    def fill(self, X: TableLike) -> Filled:
        """`transform` with counts."""
        check_is_fitted(self)
        table = as_table(X)
        if table.n_columns != self.n_features_in_ and not (table.names and self.schema_.named):
            raise InputError(
                f"X has {table.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input, which are matched by position"
            )
        backend = self._backend()
        return self._write(table, backend, *self._fill(table, None, backend))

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
        return stored

    def __setstate__(self, state: Fields) -> None:  # from release 0.1.0, or of a subclass
        self.__dict__.update(self.upgrade(1, state))

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn asks."""
        self.__dict__.update({name: value for name, value in given.items() if name != "self"})

    @property
    def _roles(self) -> Roles:
        return Roles(**{role.name: getattr(self, role.name) for role in fields(Roles)})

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
    ) -> tuple[Backend, Array, Array]:
        """Fit. If `will_fill`, return the filled matrix and the cells that got the rough fix."""
        # A fit that fails must not leave old stages beside a new schema.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        roles, backend, will_fill = self._roles, self._backend(), will_fill or labels is not None
        self._check_size(table, backend, will_fill)
        self.seed_, self.device_ = resolve_seed(self.random_state), backend.description
        self.forest_, self.csv_styles_ = "native", styles_in(table.native)

        rows = self._rows_to_fit(table, row_ids)
        sample = table if rows is None else table.take(rows)
        sample_labels = labels if rows is None or labels is None else labels.take(rows)
        self.description_ = description = roles.describe(sample, sample_labels)
        gap_counts = table.gap_counts()
        self.indicated_ = np.flatnonzero(gap_counts).tolist()
        roles.warn_of_skipped(description.schema, gap_counts)

        keep_model = keep_model or rows is not None
        values = description.encode(sample, sample_labels, backend)
        state = FillState(backend, description.layout, values, self.seed_, keep_model)
        with show_progress(self.verbose):
            if values.shape[1]:
                fitted = self._fit_method(state)
            else:
                fitted, state.estimates[ROUGH] = (
                    FittedMethod([], [], 0, np.empty(0), np.empty(0)),
                    values,
                )
        if keep_model:
            self.stages_ = move(fitted.stages, backend.to_host)
        self.n_iter_, self.errors_ = fitted.n_iter, error_table(description, fitted, gap_counts)
        self.history_ = pd.DataFrame({"relative_error": fitted.history}, dtype=float).rename_axis(
            "pass"
        )

        if not will_fill:
            return backend, None, None
        filled, fallback = state.finish() if rows is None else self._fill(table, labels, backend)
        if labels is not None and description.label_schema is not None:
            self.transduction_ = restore(
                labels, description.label_schema, filled[:, -1:], backend, [0]
            )
        return backend, filled, fallback

    def _fit_method(self, state: FillState) -> FittedMethod:
        return fit_method(self.learners(state), state)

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
            check_fill(backend, table.n_rows, n_columns)

    def _rows_to_fit(self, table: Table, row_ids: ArrayLike | None) -> np.ndarray | None:
        rows = np.arange(table.n_rows)
        if row_ids is not None:
            if len(row_ids := np.asarray(row_ids)) != len(rows):
                raise InputError(f"row_ids has {len(row_ids):,} rows, but X has {len(rows):,}")
            rows = np.sort(np.unique(row_ids, return_index=True)[1])
        if self.max_fit_rows is not None and len(rows) > self.max_fit_rows:
            distinct = table if row_ids is None else table.take(rows)
            declared = self._roles.locate(table, "categorical")
            rows = rows[sample_rows(distinct, self.max_fit_rows, self.seed_, declared)]
        return None if len(rows) == table.n_rows else rows

    def _fill(self, table: Table, labels: Table | None, backend: Backend) -> tuple[Array, Array]:
        check_fill(backend, table.n_rows, len(self.description_.layout.n_levels))
        values = self.description_.encode(table, labels, backend)
        stages, n_trees = move(self.stages_, backend.to_device), getattr(self, "n_estimators", 1)
        return values, run_stages(stages, self.description_, values, n_trees, backend)

    def _write(self, table: Table, backend: Backend, filled: Array, fallback: Array) -> Filled:
        indicated = self.indicated_ if self.add_indicator else []
        return write_fills(table, self.description_, filled, fallback, indicated, backend)
