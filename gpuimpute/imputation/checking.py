"""Measure a fitted imputer on new rows, and say whether the errors that it states still hold.

Some observed cells of the new rows are hidden, by the code that hid cells during the fit, and the
stored stages fill them. `holds.py` then compares each column's error with that of the fit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.filling import run_stages
from gpuimpute.imputation.holds import FALSE_ALARMS, FittedError, Losses, chance_for_column
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.scoring.hiding import Hiding, choose_hidden, log_odds_of_gaps
from gpuimpute.imputation.scoring.runs import choose_runs
from gpuimpute.imputation.stages.base import Stage
from gpuimpute.imputation.stages.fences import Fences
from gpuimpute.imputation.stages.kinds import KindsLearner
from gpuimpute.imputation.stages.rough import RoughFix
from gpuimpute.imputation.state import FillState
from gpuimpute.imputation.training import Training
from gpuimpute.models.order import Order
from gpuimpute.rules.kinds.runs import Runs
from gpuimpute.rules.rows import EncodedRows
from gpuimpute.seeds import HIDING
from gpuimpute.table import Table, align

# A tenth of a column is hidden, and the fit measured its own error on at most 1,000 cells. More
# rows than these would take longer and hardly sharpen the comparison.
_MOST_ROWS, _MOST_CELLS, _LEAST_ROWS = 2**13, 2**20, 1000
_SERIES_FACTOR = 4  # A series needs more rows, since one run of hidden cells tells little.
# A short table is filled several times over, with other cells hidden, up to about this many rows.
_ROWS_OF_ALL_ROUNDS, _MOST_ROUNDS = 1000, 10
_FEWEST_CELLS = 5  # With fewer hidden cells a column is not checked.
# The fit's errors leave out wild values. More of them than this are a change of units, say.
_MOST_WILD = 0.1
_UNSEEN = -1.0  # the code of a level that the fitted rows lacked, which no fill can equal
# Models of the first two releases do not record their hidden cells. A fit on 1,000 rows has these.
_CELLS_IF_UNKNOWN = 100.0


def rows_to_check(description: Description, n_rows: int, seed: int) -> np.ndarray:
    """The sorted numbers of a bounded random sample, for a table without groups or times."""
    size = min(n_rows, _most_rows(description))
    return np.sort(np.random.default_rng(seed).choice(n_rows, size, replace=False))


def _most_rows(description: Description) -> int:
    return min(_MOST_ROWS, max(_LEAST_ROWS, _MOST_CELLS // max(description.layout.n_columns, 1)))


@dataclass(frozen=True)
class _FilledSample:
    """The rows of all rounds, one round after another. The matrices are (m, p), on the host."""

    truth: np.ndarray
    weights: np.ndarray  # a hidden cell's weight in its column's error, and 0 for any other cell
    fills: np.ndarray
    rough_fills: np.ndarray
    # The errors of cells with one number here are not independent: they are of one row that was
    # hidden in several rounds, or of one run in a series.
    clusters: np.ndarray


@dataclass(frozen=True)
class ModelCheck:
    """What checking needs of a fitted imputer. `stages` are on the backend's device."""

    description: Description
    stages: Sequence[Stage]
    backend: Backend
    seed: int
    # Appends the rows that `keep_last` kept to the encoded values, and returns their new order.
    with_history: Callable[[Array, Order | None, list[Stage]], tuple[Array, Order | None]]

    def run(
        self, table: Table, fitted: pd.DataFrame, n_fitted: pd.Series, capped: pd.DataFrame
    ) -> pd.DataFrame:
        """Return what `Engine.check` does. It takes `errors_`, `n_hidden_` and `capped_errors_`."""
        found, shares_missing = np.full((len(fitted), 4), np.nan), np.full(len(fitted), np.nan)
        if table.n_rows and len(fitted):
            sample, n_cells = self._hide_and_fill(table), n_fitted.fillna(_CELLS_IF_UNKNOWN)
            stated = np.column_stack([fitted["error"], n_cells, capped["cap"], capped["error"]])
            for place, j in enumerate(self.description.filled_columns):
                shares_missing[place] = np.isnan(sample.truth[:, j]).mean()
                stated[place, 0] /= self.description.schema.modelled[j].own_units(1.0)
                found[place] = self._compare(sample, j, FittedError(*stated[place]))
        errors, baseline_errors, n_hidden, chances = found.T

        # Bonferroni's correction keeps false alarms rare for the table as a whole.
        level = FALSE_ALARMS / max(int(np.isfinite(chances).sum()), 1)
        columns = {
            "error": errors,
            "fitted_error": fitted["error"],
            "baseline_error": baseline_errors,
            "holds": ~(chances < level),
            "metric": fitted["metric"],
            "n_hidden": np.nan_to_num(n_hidden).astype(np.int64),
            "share_missing": shares_missing,
        }
        return pd.DataFrame(columns, fitted.index)

    def _compare(
        self, sample: _FilledSample, j: int, fitted: FittedError
    ) -> tuple[float, float, float, float]:
        """Column `j`'s error, its baseline, its hidden cells, and the chance of such an error."""
        column, cells = self.description.schema.modelled[j], sample.weights[:, j] > 0
        if j in self.description.rules.filled_by_rule or cells.sum() < _FEWEST_CELLS:
            return np.nan, np.nan, 0, np.nan
        truth, weights = sample.truth[cells, j], sample.weights[cells, j]

        def losses_of(fills: np.ndarray) -> np.ndarray:
            if column.levels:
                return (fills[cells, j] != truth).astype(np.float64)
            return self.description.layout.misses(j, fills[cells, j], truth) ** 2

        def error_of(losses: np.ndarray) -> float:
            mean = float(np.average(losses, weights=weights))
            return mean if column.levels else float(column.own_units(np.sqrt(mean)))

        losses = losses_of(sample.fills)
        is_squared, is_series = not column.levels, self.description.keys is not None
        new = Losses(losses, weights, sample.clusters[cells, j], is_squared, is_series)
        chance = chance_for_column(new, fitted)
        return error_of(losses), error_of(losses_of(sample.rough_fills)), len(losses), chance

    def _hide_and_fill(self, table: Table) -> _FilledSample:
        description, backend = self.description, self.backend
        rows = description.rows(self._sample(table), backend)
        order, given = description.order(rows), backend.to_host(description.encode(rows, None))
        unseen = self._has_unseen_level(rows, given)
        truth = np.where(unseen, _UNSEEN, given)
        with backend.stage("hide"):
            # To be chosen like any other, a cell with an unseen level needs a valid code.
            rounds = self._choose_cells(rows, np.where(unseen, 0.0, given), order)
        hidden = np.concatenate([one.hidden for one in rounds])
        weights = np.concatenate([one.weights for one in rounds]) * hidden

        origins = np.tile(np.arange(len(given)), len(rounds))
        weights[self._is_stray(given)[origins]] = 0.0
        # New rows have new dates. That is no fault of the model, unless it has dates to fill.
        for j, column in enumerate(description.schema.modelled):
            if column.kind == "datetime" and not np.isnan(given[:, j]).any():
                weights[:, j] = 0.0
        values = backend.to_device(np.where(hidden, np.nan, given[origins]))
        state = FillState(backend, description.layout, values, order)
        censored = rows.censored and rows.censored.take(backend.to_device(origins))
        with backend.stage("combine"):
            stages = list(self.stages)
            longer, longer_order = self.with_history(values.copy(), order, stages)
            fills, _ = run_stages(stages, description, longer, longer_order, backend, censored)
            fills = fills[: len(values)]
        rough_fix = next(stage for stage in self.stages if isinstance(stage, RoughFix))
        rough_fills = backend.xp.where(state.gaps, rough_fix.fills, values)

        clusters = np.broadcast_to(origins[:, None], hidden.shape)
        if order is not None:
            clusters = _runs_of(backend.to_host(state.gaps), order)
            self._leave_out_long_runs(weights, state)
        kinds = KindsLearner(description.rules, description.schema)
        written = []
        for matrix in (fills, rough_fills):
            decoded = backend.to_host(kinds.as_written(state, matrix))
            written.append(np.where(np.isnan(decoded), backend.to_host(matrix), decoded))
        return _FilledSample(truth[origins], weights, written[0], written[1], clusters)

    def _sample(self, table: Table) -> Table:
        description = self.description
        if description.keys is None:
            chosen = rows_to_check(description, table.n_rows, self.seed)
        else:
            view = description.rules.view(table, description.schema)
            keys = description.keys.read(view, align(view, description.schema))
            chosen = keys.sample(_SERIES_FACTOR * _most_rows(description), self.seed)
        return table if len(chosen) == table.n_rows else table.take(chosen)

    def _has_unseen_level(self, rows: EncodedRows, given: np.ndarray) -> np.ndarray:
        """(n, p) bool. Such a cell is encoded as a gap, but a model would fill it wrongly."""
        schema, rules = self.description.schema, self.description.rules.by_column
        found, positions = np.zeros(given.shape, bool), align(rows.view, schema)
        for j, column in enumerate(schema.modelled):
            # These two rules also encode an observed cell as a gap.
            is_plain = j not in rules or not (rules[j].keep or rules[j].only_if)
            if column.levels and is_plain and np.isnan(given[:, j]).any():
                missing = rows.view.to_host(rows.view.missing(positions[column.position]))
                found[:, j] = np.isnan(given[:, j]) & ~missing
        return found

    def _choose_cells(
        self, rows: EncodedRows, sample: np.ndarray, order: Order | None
    ) -> list[Hiding]:
        """The cells to hide in each round. Those of a series are hidden once, in runs."""
        description, layout = self.description, self.description.layout
        state = FillState(self.backend, layout, self.backend.to_device(sample), order)
        # The fit's code for hiding takes a `Training`. No row here was added for a rare level.
        no_extra_rows = np.zeros(len(sample), bool)
        training = Training(
            state, self.seed, description.wanted, no_extra_rows, conditions=rows.conditions()
        )
        rng = training.random(HIDING)
        if order is not None:
            rounds = [choose_runs(training, sample, order.keys, rng)]
        else:
            odds = log_odds_of_gaps(training, sample, rng)
            n_rounds = min(max(_ROWS_OF_ALL_ROUNDS // len(sample), 1), _MOST_ROUNDS)
            rounds = [choose_hidden(training, sample, rng, odds) for _ in range(n_rounds)]
        # Columns that encode one value, such as an angle's cosine and sine, are hidden together.
        return [one.following(layout.leaders, sample) for one in rounds]

    def _is_stray(self, given: np.ndarray) -> np.ndarray:
        """(n, p) bool: the wild values of the columns that have only a few."""
        wild = np.zeros(given.shape, bool)
        for stage in self.stages:
            if isinstance(stage, Fences):
                wild = (given < np.array(stage.floors)) | (given > np.array(stage.ceilings))
        return wild & (wild.sum(axis=0) <= _MOST_WILD * (~np.isnan(given)).sum(axis=0))

    def _leave_out_long_runs(self, weights: np.ndarray, state: FillState) -> None:
        """The rule `max_gap` leaves long runs empty, so their errors are not those of any fill."""
        assert state.order is not None
        rules = self.description.rules
        for j in rules.having("max_gap"):
            runs = Runs(state.order, state.values[:, j])
            too_long = runs.rows[runs.longer_than(rules.by_column[j].longest_gap)]
            weights[self.backend.to_host(too_long), j] = 0.0


def _runs_of(gaps: np.ndarray, order: Order) -> np.ndarray:
    """Give the gaps of each run one number: that of the readings before it in its column."""
    in_order, places = (order.backend.to_host(one) for one in (order.rows, order.places))
    return np.cumsum(~gaps[in_order], axis=0)[places]
