"""The engine of multiple imputation: it fits a chain to a table, and draws tables with it.

Nothing here imports scikit-learn. `multiple_impute` and the command use the engine directly, and
`estimator.py` makes a transformer of it.
"""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gpuimpute.backend import Backend
from gpuimpute.backend.types import MAX_TREES, Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.base_engine import BaseEngine
from gpuimpute.imputation.filling import UNPLACED
from gpuimpute.imputation.fitted import DEFAULT_FIT_ROWS
from gpuimpute.imputation.memory import check_draws
from gpuimpute.imputation.sampling import rows_to_fit
from gpuimpute.imputation.state import FillState
from gpuimpute.imputation.training import Training
from gpuimpute.io.styles import styles_in
from gpuimpute.models.order import Order
from gpuimpute.parameters import check_count, with_constructor
from gpuimpute.progress import show_progress, warn_caller
from gpuimpute.rules.enforcement import DrawStream
from gpuimpute.rules.rows import EncodedRows, warn_of
from gpuimpute.rules.written import RulesLike
from gpuimpute.seeds import DRAWS, SeedLike, resolve_seed, spawn_seeds
from gpuimpute.settings import mention
from gpuimpute.storage import checks
from gpuimpute.table import MAX_COLUMNS, MAX_FIT_ROWS, Columns, Table, TableLike, align, as_table
from gpuimpute.table.limits import check_limit
from gpuimpute.tags import stored
from gpuimpute.uncertainty.chain import Chain
from gpuimpute.uncertainty.completions import Purpose
from gpuimpute.uncertainty.convergence import ChainHistory
from gpuimpute.uncertainty.draws import Draws, DrawSettings, worst_notes
from gpuimpute.uncertainty.fitting import ChainSettings, fit_chain

# With fewer observed values than this in a sample, a column's model has a bias of its own, which
# the differences between the tables do not show.
_FEW_DONORS = 50
_MOST_NAMED = 8


@stored("multiple engine")
@with_constructor
class MultipleEngine(BaseEngine):
    """`MultipleImputer` describes the parameters."""

    m: int = 5
    _: KW_ONLY
    n_estimators: int = 1
    max_iter: int | None = None
    target: Columns = None
    categorical: Columns = None
    columns: Columns = None
    predictors: Columns = None
    group: Columns = None
    time: Columns = None
    look_ahead: bool = True
    ignore: Columns = None
    rules: RulesLike = None
    max_fit_rows: int | None = DEFAULT_FIT_ROWS
    memory: int | str | None = None
    device: str = "auto"
    random_state: SeedLike = None
    n_jobs: int | None = None
    verbose: bool = False

    method = "multiple"
    stored_attributes = (*BaseEngine.stored_attributes, "chain_", "history_", "n_rows_fitted_")

    def fit(self, X: TableLike, y: TableLike = None, row_ids: ArrayLike | None = None) -> Self:
        """Learn to draw tables like `X`. `y` is ignored.

        Rows with equal `row_ids` are copies of one row, of which only the first is learned from.
        """
        self._fit(as_table(X), row_ids, keep_model=True)
        return self

    def fit_sample(self, X: TableLike, extra: np.ndarray) -> Self:
        """`fit` on a `table.sample.Sample` that was drawn elsewhere, as from a file."""
        self._fit(as_table(X), None, keep_model=True, extra=extra)
        return self

    def fit_draw(
        self, X: TableLike, row_ids: ArrayLike | None = None, keep_model: bool = True
    ) -> Draws:
        """`fit`, and draw `X`. ``keep_model=False`` is faster, but rules out a later `draw`."""
        table = as_table(X)
        self._check_room(table.n_rows, table, self._backend())
        if (done := self._fit(table, row_ids, keep_model)) is not None:
            return self._write(X, *done, first_row=0, fitted_on="these rows")
        return self._draw(X, table, 0, fitted_on="a sample")

    def draw(self, X: TableLike, first_row: int = 0, is_chunk: bool = False) -> Draws:
        """Draw m copies of `X` from the fitted state alone, and give no warnings.

        `first_row` is the position of the first row of `X`, if it is a piece of a longer input.
        With `is_chunk`, the caller reports the progress.
        """
        self._require_fitted()
        first_row = check_count("first_row", first_row, least=0, most=2**62)
        return self._draw(X, self._new_rows(X), first_row, "other rows", is_chunk)

    @property
    def convergence_(self) -> pd.DataFrame:
        return self.history_.convergence(self.description_)

    @property
    def traces_(self) -> pd.DataFrame:
        return self.history_.trace_table(self.description_)

    def after_loading(self) -> None:
        checks.check_type(self.chain_, Chain)
        self.chain_.check(self.description_)
        checks.check_type(self.history_, ChainHistory)
        self.history_.check(self.chain_.m, self.description_.layout.n_columns)

    def _require_fitted(self) -> None:
        if not hasattr(self, "chain_"):
            raise InputError("this MultipleImputer has not been fitted to keep a model")

    def _settings(self) -> ChainSettings:
        if not self.look_ahead and self.time is not None:
            raise InputError(
                f"{mention('look_ahead', False)} is for single fills: draws that ignore later rows "
                "would bias an analysis"
            )
        return ChainSettings(
            m=check_count("m", self.m),
            n_trees=check_count("n_estimators", self.n_estimators, most=MAX_TREES),
            n_passes=None if self.max_iter is None else check_count("max_iter", self.max_iter),
        )

    def _check_room(self, n_rows: int, table: Table, backend: Backend) -> None:
        check_limit(table.n_columns, MAX_COLUMNS, "the table has {} columns", "pass fewer")
        n_columns = table.n_columns - len(self._roles.unused(table))
        check_draws(backend, n_rows, n_columns, self._settings().m)

    def _fit(
        self,
        table: Table,
        row_ids: ArrayLike | None,
        keep_model: bool,
        extra: np.ndarray | None = None,
    ) -> tuple[EncodedRows, Order | None, Array] | None:
        """Fit the chain. Returns the rows and their (n, m, p) draws, if all rows were fitted."""
        # A fit that fails must not leave an old chain beside a new schema.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        settings, backend, roles = self._settings(), self._backend(), self._roles
        most = None if self.max_fit_rows is None else check_count("max_fit_rows", self.max_fit_rows)
        n_rows = min(table.n_rows, most or table.n_rows)
        check_limit(n_rows, MAX_FIT_ROWS, "there are {} rows to fit on", "set max_fit_rows")
        self._check_room(n_rows, table, backend)
        self.seed_, self.device_ = resolve_seed(self.random_state), backend.description
        self.csv_styles_ = styles_in(table.native)

        sample = rows_to_fit(table, roles, most, row_ids, self.seed_)
        fitted_rows = table if sample is None else table.take(sample.rows)
        is_sample = extra is not None or n_rows < table.n_rows
        extra = extra if sample is None else sample.extra
        self.description_ = description = roles.describe(fitted_rows)
        gap_counts = description.rules.view(table, description.schema).gap_counts()
        roles.warn_of_skipped(description.schema, gap_counts)
        description.warn_of_findings(fitted_rows, backend)

        rows = description.rows(fitted_rows, backend)
        training = Training(
            FillState(backend, description.layout, rows.values(), description.order(rows)),
            self.seed_,
            description.wanted,
            extra=np.zeros(fitted_rows.n_rows, bool) if extra is None else extra,
            for_new_rows=keep_model or sample is not None,
            key_columns=description.key_columns,
        )
        with show_progress(self.verbose):
            chain, tables, self.history_ = fit_chain(training, rows, settings)
        if training.for_new_rows:
            self.chain_ = chain.moved(backend.to_host)
        self.n_iter_, self.n_rows_fitted_ = len(self.history_.traces), fitted_rows.n_rows
        self._warn_of_unsettled()
        if is_sample:
            self._warn_of_few_donors()
        return (rows, training.state.order, tables) if sample is None else None

    def _warn_of_unsettled(self) -> None:
        """Name the columns whose draws have not settled, with the cause where it is known."""
        history, description = self.history_, self.description_
        names = dict(enumerate(repr(column.name) for column in description.schema.modelled))
        waiting = [j for j in history.unsettled() if j in description.filled_columns]
        lines: list[str] = []
        for column, causes in history.determined:
            tied = [j for j in (column, *causes) if j in names]
            if column in names and set(tied) & set(waiting) and len(lines) < _MOST_NAMED:
                waiting = [j for j in waiting if j not in tied]
                lines.append(
                    f"The draws cannot settle, because {names[column]} follows almost exactly from "
                    f"{', '.join(names[j] for j in tied[1:])}. Pooled results may be biased. Leave "
                    f"one of these columns out with {mention('ignore')}, and compute it afterwards"
                )
        if others := [names[j] for j in waiting]:
            lines.append(
                f"The draws of {_first_few(others)} have not settled after "
                f"{self.n_iter_} passes, so pooled results may be biased. Look at their traces, "
                "and leave out columns that nearly repeat them"
            )
        if lines:
            warn_caller("\n".join(lines))

    def _warn_of_few_donors(self) -> None:
        """Name the drawn columns of which the fitted sample holds too few observed values."""
        history, modelled = self.history_, self.schema_.modelled
        pairs = zip(history.columns, history.n_donors, strict=True)
        if few := [repr(modelled[j].name) for j, n_donors in pairs if n_donors < _FEW_DONORS]:
            warn_caller(
                f"The sample that was fitted holds fewer than {_FEW_DONORS} values of "
                f"{_first_few(few)}, so pooled intervals for the whole table may not "
                f"be valid. Raise {mention('max_fit_rows')}"
            )

    def _draw(
        self, X: TableLike, table: Table, first_row: int, fitted_on: str, is_chunk: bool = False
    ) -> Draws:
        backend, description = self._backend(), self.description_
        check_draws(backend, table.n_rows, description.layout.n_columns, self.chain_.m)
        rows = description.rows(table, backend)
        order, chain = description.order(rows), self.chain_
        if backend.name != "cpu":
            chain = chain.moved(backend.to_device)
        with show_progress(self.verbose):
            tables = chain.run(rows, order, first_row, is_chunk)
        return self._write(X, rows, order, tables, first_row, fitted_on)

    def _write(
        self,
        X: TableLike,
        rows: EncodedRows,
        order: Order | None,
        tables: Array,
        first_row: int,
        fitted_on: str,
    ) -> Draws:
        """Enforce the rules on each of the (n, m, p) `tables`, and put it in the container of X."""
        draws, description, backend = Draws(), self.description_, rows.backend
        modelled, draws.inapplicable, n_left = description.schema.modelled, [], []
        seeds = spawn_seeds(self.seed_, tables.shape[1], DRAWS, Purpose.RULES).tolist()
        for k, seed in enumerate(seeds):
            with backend.stage("restore"):
                # A group's own value may lie outside the fitted range.
                drawn, stream = backend.to_device(tables[:, k]), DrawStream(seed, first_row)
                draws.append(rows.write(drawn, stream, widen=order is not None))
            draws.inapplicable.append({modelled[j].name: at for j, at in rows.inapplicable.items()})
            draws.notes += (rows.notes,)
            n_left.append(rows.n_left)

        positions, gap_counts = align(rows.view, description.schema), rows.view.gap_counts()
        fewest_left = np.min(n_left, axis=0)
        n_filled = {
            modelled[j].name: int(gap_counts[positions[modelled[j].position]] - fewest_left[j])
            for j in description.filled_columns
        }
        draws.n_filled = {name: count for name, count in n_filled.items() if count}
        draws.n_unplaced = 0 if order is None else int((~order.keys.placed).sum())
        draws.original, draws.description, draws.seed = X, description, self.seed_
        draws.convergence, draws.traces = self.convergence_, self.traces_
        draws.settings = DrawSettings(
            self.n_iter_, self.n_estimators, self.n_rows_fitted_, fitted_on
        )
        return draws


def warn_of_draws(draws: Draws) -> None:
    """Warn of the cells that are at odds with a rule, by their highest count in any table."""
    warn_of(worst_notes(draws.notes))
    if draws.n_unplaced:
        warn_caller(f"{UNPLACED}: {draws.n_unplaced:,}")


def _first_few(names: list[str]) -> str:
    n_more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {n_more} more" if n_more > 0 else "")
