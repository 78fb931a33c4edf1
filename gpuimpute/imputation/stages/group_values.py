"""Give a column that is constant within each group one value for each: a person's blood group.

`Order.constant_within_groups` decides which columns those are.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.state import FillState, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.keyed import modes
from gpuimpute.models.order import Order
from gpuimpute.storage import checks
from gpuimpute.tags import stored

ONE_VALUE = "one value a group"  # the method that `errors_` names


def _by_group(state: FillState) -> Order:
    assert state.order is not None
    return state.order.with_untimed_rows()


@stored("group values")
@dataclass(frozen=True)
class GroupValues(Stage):
    """A group has its own value, or its fitted one, or else the mean or mode of its fills."""

    takes_all_rows = True

    columns: tuple[int, ...]
    hashes: Array  # (G,) int64, ascending
    latest: Array  # (G + 1,) float64: the time of the last fitted row
    values: Array  # (G + 1, columns) float64; NaN for none, as in the last row

    def run(self, state: FillState) -> None:
        backend, xp, order = state.backend, state.backend.xp, _by_group(state)
        with backend.stage("neighbours"):
            columns, group = backend.to_device(np.array(self.columns)), order.group_of_row
            given, fills = state.given[:, columns], state.filled[:, columns]
            first_values, first_places = order.first_observed(given)
            known_group = order.find(self.hashes)[group]
            own, known = first_values[group], self.values[known_group]
            if order.look_ahead:
                is_category = backend.to_device(state.layout.n_levels > 0)[columns]
                guessed = _means_and_modes(order, fills, is_category)
            else:  # Only what came before a row may decide its value.
                guessed = fills[order.rows[order.group_starts[:-1]]]
                own = xp.where(first_places[group] < order.places[:, None], own, np.nan)
                is_past = order.times[order.moment] > self.latest[known_group]
                known = xp.where(is_past[:, None], known, np.nan)
            chosen = xp.where(xp.isnan(own), known, own)
            chosen = xp.where(xp.isnan(chosen), guessed[group], chosen)
            state.filled = state.filled.copy()
            state.filled[:, columns] = xp.where(xp.isnan(given), chosen, fills)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        checks.check_positions(self.columns, len(layout.n_levels), "columns of groups")
        checks.require(self.columns, "columns of groups")
        checks.check_array(self.hashes, np.int64, (None,), "known groups")
        size = len(self.hashes) + 1
        checks.check_finite(self.latest, (size,), "known groups")
        checks.check_array(self.values, np.float64, (size, len(self.columns)), "values of groups")
        checks.require(not np.isinf(self.values).any(), "values of groups")
        checks.check_codes(self.values, layout.n_levels[list(self.columns)], "values of groups")


def _means_and_modes(order: Order, fills: Array, is_category: Array) -> Array:
    """Return each group's mean of each number in `fills`, and its mode of each category."""
    xp, (sums, counts) = order.backend.xp, order.group_sums(fills)
    codes = xp.where(is_category, fills, np.nan)
    commonest = modes(order.backend, order.group_of_row, order.n_groups, codes)[0]
    return xp.where(is_category, commonest, sums / counts)


class GroupValuesLearner(Learner):
    def tune(self, trial: Trial) -> np.ndarray:
        """Return the columns that are constant within each group of the whole table."""
        assert trial.training.whole is not None
        whole = trial.training.whole.state
        columns = np.flatnonzero(_by_group(whole).constant_within_groups(whole.given))
        self.fit(trial.training, columns)  # This fills the trial's sample. Its stage is not kept.
        trial.findings.methods.update(dict.fromkeys(columns.tolist(), ONE_VALUE))
        return columns

    def fit(self, training: Training, choices: np.ndarray) -> list[Stage]:
        state, columns = training.state, choices
        if not len(columns):
            return []
        xp, order = state.backend.xp, _by_group(state)
        values = order.first_observed(state.given[:, state.backend.to_device(columns)])[0]
        groups = xp.nonzero(order.has_keys)[0]
        stage = GroupValues(
            tuple(columns.tolist()),
            order.hashes[groups],
            xp.pad(order.times[order.firsts[groups + 1] - 1], (0, 1)),
            xp.concatenate([values[groups], xp.full((1, len(columns)), np.nan)]),
        )
        stage.run(state)
        return [stage]
