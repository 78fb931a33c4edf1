"""What every imputer shares: from a container to the encoded matrix, through stages, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from gpuimpute.backend import Backend, get_backend
from gpuimpute.backend.types import MAX_TREES, Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.memory import check_fill, check_fit
from gpuimpute.imputation.methods import Outcome
from gpuimpute.imputation.stages.base import Layout, Work, move, show_progress
from gpuimpute.imputation.transformer import INDICATOR, Transformer, warn_caller
from gpuimpute.parameters import check_count
from gpuimpute.seeds import resolve_seed
from gpuimpute.table import (
    MAX_COLUMNS,
    MAX_FIT_ROWS,
    Column,
    Schema,
    Table,
    align,
    as_label_table,
    as_table,
    encode,
    infer_schema,
    restore,
)
from gpuimpute.table.limits import check_limit
from gpuimpute.table.sample import sample_rows

_BYTES_A_CELL, _BYTES_A_TREE = 96, 8  # that `transform` needs for each row of a chunk
_LEFT_BECAUSE = {
    "empty": "Left empty, as they have no value to learn from: {}",
    "identifier": "Left unfilled: {}, taken for an identifier or free text because nearly every "
    "value differs; name it in columns or categorical to have it filled",
    "unsupported": "Left unfilled, as their type is not supported: {}",
}


@dataclass(frozen=True)
class Filled:
    """A filled table. The counts are by column, for the columns that the imputer fills."""

    table: Any
    n_filled: pd.Series
    n_fallback: pd.Series  # of those, the cells that got the rough fix for want of evidence
    n_left: int  # gaps that remain, in any column


class Imputer(Transformer, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The shell of an imputer. A subclass supplies its parameters and `_learn`."""

    categorical: Any
    columns: Any
    predictors: Any
    max_fit_rows: int | None
    memory: int | str | None
    device: str
    random_state: Any
    n_jobs: int | None
    verbose: bool
    label_schema_: Schema | None

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn asks."""
        self.__dict__.update({name: value for name, value in given.items() if name != "self"})

    def _learn(self, work: Work, keep_model: bool) -> Outcome:
        """Fill `work`, and return the stages that did it."""
        raise NotImplementedError

    def _backend(self) -> Backend:
        return get_backend(self.device, self.n_jobs, self.memory)

    def fit(self, X: Any, y: Any = None, row_ids: Any = None) -> Self:
        """Learn to fill tables like `X`. `y` is ignored unless ``supervised=True``.

        Rows with equal `row_ids` are copies of one row, of which only the first is learned from.
        """
        self._fit(as_table(X), y, row_ids, keep_model=True)
        return self

    def fit_transform(self, X: Any, y: Any = None, row_ids: Any = None) -> Any:
        table = as_table(X)
        return self._as_output(table, self.fit_fill(table, y, row_ids).table)

    def transform(self, X: Any) -> Any:
        """Fill `X` from the fitted state alone."""
        check_is_fitted(self)
        table = as_table(X)
        filled = self.fill(table)
        if filled.n_left:
            self._warn_of_skipped(table.gap_counts()[align(table, self.schema_)])
        return self._as_output(table, filled.table)

    def fit_fill(
        self, X: Any, y: Any = None, row_ids: Any = None, keep_model: bool = True
    ) -> Filled:
        """`fit_transform` with counts. ``keep_model=False`` is faster but rules out `transform`."""
        table = as_table(X)
        work = self._fit(table, y, row_ids, keep_model, will_fill=True)
        if work is None:
            return self._fill(table, self._labels(table, y))
        return self._result(table, work.backend, *work.finish())

    def fill(self, X: Any) -> Filled:
        """`transform` with counts."""
        check_is_fitted(self)
        table = as_table(X)
        if table.n_columns != self.n_features_in_ and not (table.names and self.schema_.named):
            raise InputError(
                f"X has {table.n_columns} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input, which are matched by position"
            )
        return self._fill(table, None)

    def save(self, path: Any) -> None:
        """Write the fitted imputer to a file that `gpuimpute.load` reads."""
        from gpuimpute.imputation.saving import save

        save(self, path)

    def _labels(self, table: Table, y: Any) -> Table | None:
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
        self, table: Table, y: Any, row_ids: Any, keep_model: bool, will_fill: bool = False
    ) -> Work | None:
        """Fit; return the filled rows, unless only some of the rows were learned from."""
        # A fit that fails must not leave old stages beside a new schema.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        if getattr(self.target, "ndim", 0) and len(self.target) > 1:
            raise InputError(
                f"target holds {len(self.target):,} values, but must name one column of X; for "
                "labels outside X, use an imputer with supervised=True and pass them as y"
            )
        backend, labels = self._backend(), self._labels(table, y)
        self._check_size(table, row_ids, backend, will_fill or labels is not None)
        self.seed_, self.device_ = resolve_seed(self.random_state), backend.description
        self.forest_ = "native"
        rows = self._rows_to_fit(table, row_ids)
        sample = table if rows is None else table.take(rows)
        sample_labels = labels if rows is None or labels is None else labels.take(rows)
        self._describe(sample, sample_labels)
        gap_counts = table.gap_counts()
        self.indicated_ = np.flatnonzero(gap_counts).tolist()
        self._warn_of_skipped(gap_counts)

        work = Work(backend, self.layout_, self._encode(sample, sample_labels, backend))
        keep_model = keep_model or rows is not None
        with show_progress(self.verbose):
            if len(self.layout_.n_levels):
                outcome = self._learn(work, keep_model)
            else:
                outcome = Outcome([], [], 0, np.empty(0), np.empty(0))
                work.estimates["rough"] = work.values
        if keep_model:
            self.stages_ = move(outcome.stages, backend.to_host)
        self._report(outcome, gap_counts)
        if labels is not None and rows is None:
            self._keep_labels(labels, work.finish()[0], backend)
        elif labels is not None:
            self._fill(table, labels)
        return work if rows is None else None

    def _check_size(self, table: Table, row_ids: Any, backend: Backend, will_fill: bool) -> None:
        """Refuse, from the table's shape alone, what is past a limit or cannot fit in memory."""
        n_rows, n_columns = table.n_rows, table.n_columns
        check_limit(n_columns, MAX_COLUMNS, "the table has {} columns", "pass fewer at a time")
        if row_ids is not None and len(row_ids) != n_rows:
            raise InputError(f"row_ids has {len(row_ids):,} rows, but X has {n_rows:,}")
        if self.max_fit_rows is not None:
            n_rows = min(n_rows, check_count("max_fit_rows", self.max_fit_rows))
        check_limit(n_rows, MAX_FIT_ROWS, "there are {} rows to fit on", "set max_fit_rows")
        n_columns -= len(self._ignored(table))
        n_trees = check_count("n_estimators", getattr(self, "n_estimators", 1))
        check_limit(n_trees, MAX_TREES, "n_estimators is {}", "use fewer trees")
        check_fit(backend, n_rows, n_columns, n_trees * hasattr(self, "n_estimators"))
        if will_fill:
            check_fill(backend, table.n_rows, n_columns)

    def _rows_to_fit(self, table: Table, row_ids: Any) -> np.ndarray | None:
        rows = np.arange(table.n_rows)
        if row_ids is not None:
            rows = np.sort(np.unique(np.asarray(row_ids), return_index=True)[1])
        if self.max_fit_rows is not None and len(rows) > self.max_fit_rows:
            distinct = table if row_ids is None else table.take(rows)
            declared = self._locate(table, "categorical")
            rows = rows[sample_rows(distinct, self.max_fit_rows, self.seed_, declared)]
        return None if len(rows) == table.n_rows else rows

    def _locate(self, table: Table, parameter: str) -> list[int] | None:
        wanted = getattr(self, parameter)
        return None if wanted is None else table.locate(wanted, parameter)

    def _ignored(self, table: Table) -> set[int]:
        """The columns that are neither filled nor inform a fill."""
        if self.columns is None or self.predictors is None:
            return set()
        named = (self._locate(table, name) or () for name in ("columns", "predictors", "target"))
        return set(range(table.n_columns)).difference(*named)

    def _describe(self, table: Table, labels: Table | None) -> None:
        """Decide what each column is, and which are filled and which inform."""
        categorical, to_fill, predictors, target = (
            self._locate(table, name) for name in ("categorical", "columns", "predictors", "target")
        )
        if target is not None and len(target) != 1:
            raise InputError(f"target={self.target!r} must name one column, not {len(target)}")
        named = {*(to_fill or ()), *(predictors or ()), *(target or ())}
        self.schema_ = infer_schema(
            table,
            categorical=categorical,
            keep=named | {*(categorical or ())},
            label=target[0] if target else None,
            ignore=self._ignored(table),
        )
        self.label_schema_ = None if labels is None else infer_schema(labels, keep=[0], label=0)
        columns = list(self.schema_.modelled)
        positions = [column.position for column in columns]
        self.filled_columns_ = [
            j for j, at in enumerate(positions) if to_fill is None or at in to_fill + (target or [])
        ]
        informs = [predictors is None or at in predictors + (target or []) for at in positions]
        label = positions.index(target[0]) if target and target[0] in positions else None
        if self.label_schema_ is not None and self.label_schema_.modelled:
            label = len(columns)
            columns.append(self.label_schema_.modelled[0])
            informs.append(True)
        if label is None and (target or labels is not None):
            raise InputError("the target has no value to learn from: it needs classes or numbers")
        self.layout_ = make_layout(columns, informs, label)

    def _warn_of_skipped(self, gap_counts: np.ndarray) -> None:
        """Name the columns whose gaps remain. Those outside `columns` were not asked for."""
        asked = self.schema_.skipped
        if self.columns is not None:
            asked = [column for column in asked if column.reason != "identifier"]
        for reason, why in _LEFT_BECAUSE.items():
            names = [repr(c.name) for c in asked if c.reason == reason and gap_counts[c.position]]
            if names:
                warn_caller(why.format(", ".join(names)))

    def _encode(self, table: Table, labels: Table | None, backend: Backend) -> Array:
        """The matrix; a label that is not in the table is its last column, empty if unknown."""
        values = encode(table, self.schema_, backend)
        if self.label_schema_ is None:
            return values
        if labels is None:
            last = backend.xp.full((table.n_rows, 1), np.nan)
        else:
            last = encode(labels, self.label_schema_, backend)
        return backend.xp.ascontiguousarray(backend.xp.concatenate([values, last], axis=1))

    def _keep_labels(self, labels: Table, filled: Array, backend: Backend) -> None:
        assert self.label_schema_ is not None
        self.transduction_ = restore(labels, self.label_schema_, filled[:, -1:], backend, [0])

    def _report(self, outcome: Outcome, gap_counts: np.ndarray) -> None:
        self.n_iter_ = outcome.n_iter
        self.history_ = pd.DataFrame({"relative_error": outcome.history}, dtype=float)
        self.history_.index.name = "pass"
        columns = [(j, self.schema_.modelled[j]) for j in self.filled_columns_]
        self.errors_ = pd.DataFrame(
            [
                (
                    gap_counts[column.position],
                    outcome.methods[j],
                    "share wrong" if column.levels else "rmse",
                    column.own_units(outcome.errors[j]),
                    column.own_units(outcome.baseline_errors[j]),
                )
                for j, column in columns
            ],
            columns=["n_filled", "method", "metric", "error", "baseline_error"],
            index=self._filled_names(),
        )

    def _filled_names(self) -> pd.Index:
        names = [self.schema_.modelled[j].name for j in self.filled_columns_]
        return pd.Index(names, tupleize_cols=False, name="column")

    def _fill(self, table: Table, labels: Table | None) -> Filled:
        backend = self._backend()
        check_fill(backend, table.n_rows, len(self.layout_.n_levels))
        values, stages = self._encode(table, labels, backend), move(self.stages_, backend.to_device)
        fallback = backend.xp.zeros(values.shape, bool)
        rows = backend.xp.nonzero(backend.xp.isnan(values).any(axis=1))[0]
        n_trees = getattr(self, "n_estimators", 1)
        step = max(1, backend.budget // (_BYTES_A_CELL * values.shape[1] + _BYTES_A_TREE * n_trees))
        for first in range(0, len(rows), step):
            chunk = rows[first : first + step]
            work = Work(backend, self.layout_, values[chunk])
            for stage in stages:
                stage.run(work)
            values[chunk], fallback[chunk] = work.finish()
        if labels is not None:
            self._keep_labels(labels, values, backend)
        return self._result(table, backend, values, fallback)

    def _result(self, table: Table, backend: Backend, filled: Array, fallback: Array) -> Filled:
        result = restore(table, self.schema_, filled, backend, self.filled_columns_)
        positions, gap_counts = align(table, self.schema_), table.gap_counts()
        written = [positions[self.schema_.modelled[j].position] for j in self.filled_columns_]
        n_filled = gap_counts[written]
        n_fallback = backend.to_host(fallback.sum(axis=0))[self.filled_columns_]
        if self.add_indicator:
            names = [f"{INDICATOR}{self.schema_.columns[at].name}" for at in self.indicated_]
            result = table.with_indicators([positions[at] for at in self.indicated_], names, result)
        return Filled(
            result,
            pd.Series(n_filled, self._filled_names()),
            pd.Series(np.minimum(n_fallback, n_filled), self._filled_names()),
            int(gap_counts.sum() - n_filled.sum()),
        )


def make_layout(columns: list[Column], informs: list[bool], label: int | None) -> Layout:
    return Layout(
        n_levels=np.array([len(column.levels) for column in columns], np.int32),
        lows=np.array([column.low for column in columns], np.float64),
        highs=np.array([column.high for column in columns], np.float64),
        predictors=np.array(informs, bool),
        label=label,
    )
