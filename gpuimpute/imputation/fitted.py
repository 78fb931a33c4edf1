"""What an engine does once it is fitted: it fills, explains and checks new rows, and is stored.

`base.py` adds the fitting, which sets the attributes that end in an underscore.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, replace
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.errors import InputError
from gpuimpute.imputation.base_engine import BaseEngine
from gpuimpute.imputation.checking import ModelCheck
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
from gpuimpute.imputation.memory import check_fill
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.saving import check_stages
from gpuimpute.imputation.series.history import History, last_rows
from gpuimpute.imputation.series.shared import TimeTotals
from gpuimpute.imputation.stages.base import Stage, move
from gpuimpute.imputation.stages.smoothing import ACROSS_GROUPS
from gpuimpute.inspection.finding import listed
from gpuimpute.models.order import Order
from gpuimpute.parameters import with_constructor
from gpuimpute.progress import warn_caller
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.rules.written import RulesLike
from gpuimpute.seeds import SeedLike
from gpuimpute.settings import mention
from gpuimpute.storage import checks
from gpuimpute.table import (
    Columns,
    Table,
    TableLike,
    align,
    as_table,
)
from gpuimpute.table.records import is_records
from gpuimpute.tags import Fields

# More rows than this cost time in proportion, and lower the error very little.
DEFAULT_FIT_ROWS = 200_000

# Each engine's stages, the device that it last used, and their copy on that device.
STAGES_ON_DEVICE: WeakKeyDictionary[FittedEngine, tuple[object, str, list[Stage]]] = (
    WeakKeyDictionary()
)


class FilledMatrix(NamedTuple):
    """A table's fills as a matrix on the device, before they are written back."""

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


class FittedEngine(BaseEngine, SharedParameters):
    """Runs the stages that a fit has made."""

    stored_attributes = (
        *BaseEngine.stored_attributes,
        *("indicated_", "stages_", "forest_", "errors_", "history_", "unlike_"),
        *("n_hidden_", "capped_errors_"),
    )
    # `stages_` is set only if a model is kept. Its arrays are on the host.
    stages_: list[Stage]
    indicated_: list[int]  # the positions of the columns that `add_indicator` marks
    seed_: int
    errors_: pd.DataFrame
    capped_errors_: pd.DataFrame
    history_: pd.DataFrame
    unlike_: pd.Series
    n_hidden_: pd.Series
    # It holds fitted rows, so only the methods whose stages hold them too write it to a file.
    calibration_: Calibration | None = None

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
        source, place, stages = STAGES_ON_DEVICE.get(self, (None, "", []))
        if source is not getattr(self, "stages_", None) or place != backend.place:
            stages = move(self.stages_, backend.to_device)
            STAGES_ON_DEVICE[self] = self.stages_, backend.place, stages
        return stages

    def _fill(
        self, table: Table, labels: Table | None, backend: Backend, totals: TimeTotals | None = None
    ) -> FilledMatrix:
        description = self.description_
        check_fill(backend, table.n_rows, len(description.layout.n_levels), self.has_keys)
        rows, stages = description.rows(table, backend), self._stages_on(backend)
        values, order = description.encode(rows, labels), description.order(rows)
        with backend.stage("combine"):
            values, longer = self._with_history(values, order, stages)
            found = run_stages(stages, description, values, longer, backend, rows.censored, totals)
            return FilledMatrix(rows, order, *(matrix[: table.n_rows] for matrix in found))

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

    def _write(self, done: FilledMatrix) -> Filled:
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
