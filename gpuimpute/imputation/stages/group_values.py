"""Give a column that is constant within each group one value for each: a person's blood group."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.series.order import Order
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.keyed import Totals, modes, pick
from gpuimpute.storage import checks
from gpuimpute.table.keys import NO_GROUP, RowKeys
from gpuimpute.tags import stored

# A column is constant within groups if chance alone would have shown this many exceptions.
_LEAST_EXCEPTIONS = 3
_SAMPLE_ROWS = 2**12


def _by_group(state: FillState) -> Order:
    """The rows' order, in which one without a time still belongs to its group, as its last."""
    assert state.order is not None
    keys = state.order.keys
    if keys.times is None or not np.isnan(keys.times[keys.groups != NO_GROUP]).any():
        return state.order
    times = np.nan_to_num(keys.times, nan=np.finfo(float).max)
    return Order(state.backend, RowKeys(keys.groups, times, keys.look_ahead))


def _first_values(order: Order, values: Array) -> tuple[Array, Array]:
    """(G, c) each: the first value of each group in the (n, c) `values` or NaN, and its place."""
    xp, (n_rows, width), ordered = order.backend.xp, values.shape, values[order.rows]
    columns, places = xp.nonzero(~xp.isnan(ordered.T))
    cells = xp.concatenate([columns * n_rows + places, xp.full(1, n_rows * width)])
    bounds = order.starts[order.firsts][:, None] + xp.arange(width) * n_rows
    found = cells[xp.searchsorted(cells, xp.ascontiguousarray(bounds[:-1]))]
    first = found % n_rows
    return xp.where(found < bounds[1:], pick(xp, ordered, first), np.nan), first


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
            columns, group = backend.to_device(np.array(self.columns)), order.group[order.moment]
            given, fills = state.given[:, columns], state.filled[:, columns]
            (own, places), found = _first_values(order, given), order.find(self.hashes)[group]
            own, known = own[group], self.values[found]
            if order.look_ahead:
                sums, counts = Totals(backend, fills[order.rows]).over(
                    (order.starts[order.firsts[:-1]], order.starts[order.firsts[1:]])
                )
                is_category = backend.to_device(state.layout.n_levels > 0)[columns]
                codes = xp.where(is_category, fills, np.nan)
                shared = modes(backend, group, len(order.hashes), codes)[0]
                shared = xp.where(is_category, shared, sums / counts)
            else:
                shared = fills[order.rows[order.starts[order.firsts[:-1]]]]
                own = xp.where(places[group] < order.places[:, None], own, np.nan)
                past = order.times[order.moment] > self.latest[found]
                known = xp.where(past[:, None], known, np.nan)
            chosen = xp.where(xp.isnan(own), known, own)
            chosen = xp.where(xp.isnan(chosen), shared[group], chosen)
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


def constant_columns(state: FillState) -> np.ndarray:
    """The columns in which no group has two values, though by chance some would."""
    backend, xp, order, values = state.backend, state.backend.xp, _by_group(state), state.given
    first, seen = _first_values(order, values)[0], ~xp.isnan(values)
    differs = (seen & (values != first[order.group[order.moment]])).any(axis=0)
    repeats = backend.to_host(
        xp.where(differs, 0, seen.sum(axis=0) - (~xp.isnan(first)).sum(axis=0))
    )
    columns = []
    for column in np.flatnonzero(repeats):
        some = backend.to_host(first[:_SAMPLE_ROWS, int(column)])
        counts = np.unique(some[~np.isnan(some)], return_counts=True)[1]
        shares = counts / max(counts.sum(), 1)
        if repeats[column] * (1 - shares @ shares) >= _LEAST_EXCEPTIONS:
            columns.append(column)
    return np.array(columns, np.int64)


class GroupValuesLearner(Learner):
    def tune(self, trial: Trial) -> np.ndarray:
        """Return the columns that are constant within each group of the whole table."""
        assert trial.training.whole is not None
        columns = constant_columns(trial.training.whole.state)
        self.fit(trial.training, columns)
        trial.findings.methods.update(dict.fromkeys(columns.tolist(), "one value a group"))
        return columns

    def fit(self, training: Training, choices: np.ndarray) -> list[Stage]:
        state, columns = training.state, choices
        if not len(columns):
            return []
        xp, order = state.backend.xp, _by_group(state)
        values = _first_values(order, state.given[:, state.backend.to_device(columns)])[0]
        groups = xp.nonzero(order.hashes % 2 == 1)[0]
        stage = GroupValues(
            tuple(columns.tolist()),
            order.hashes[groups],
            xp.pad(order.times[order.firsts[groups + 1] - 1], (0, 1)),
            xp.concatenate([values[groups], xp.full((1, len(columns)), np.nan)]),
        )
        stage.run(state)
        return [stage]
