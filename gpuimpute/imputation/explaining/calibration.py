"""What a fit keeps of its trial, so that fills can be explained later with no second fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import get_backend
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.scoring.trial import HeldOut, Trial
from gpuimpute.imputation.stages.base import Stage, move
from gpuimpute.imputation.stages.censoring import CensoredFill
from gpuimpute.models.order import Order
from gpuimpute.rules.censoring.model import Censoring
from gpuimpute.seeds import EXPLANATIONS
from gpuimpute.storage import checks
from gpuimpute.table.keys import RowKeys
from gpuimpute.tags import stored

# More rows would give closer donors and more hidden cells, and a larger model file.
_MOST_ROWS, _MOST_CELLS, _LEAST_ROWS = 2**14, 2**19, 1000
FAR = 256.0  # A gap is never more remote than this, which also stands for a group with no reading.


class HiddenCells(NamedTuple):
    """The hidden cells of one column. Each array has one entry for each."""

    rows: np.ndarray  # of `Calibration.values`
    truth: np.ndarray
    fills: np.ndarray
    weights: np.ndarray  # how like the real gaps it is
    remoteness: np.ndarray


@stored("calibration")
@dataclass(frozen=True)
class Calibration:
    """Some rows of the trial, and how the method filled their hidden cells. All on the host."""

    values: np.ndarray  # (s, p) float64, with NaN in the gaps and in the hidden cells
    origins: np.ndarray  # (s,) int64: each row's position in the fitted table
    cells: np.ndarray  # (h, 2) int64: the row and the column of each hidden cell
    outcomes: np.ndarray  # (h, 4) float64: the rest of `HiddenCells`
    censoring: Censoring | None = None  # the model that fills the censored gaps, if there are any

    @classmethod
    def empty(cls, layout: Layout) -> Calibration:
        """For a table in which nothing was to be filled."""
        no_cells = np.empty((0, 2), np.int64), np.empty((0, 4))
        return cls(np.empty((0, layout.n_columns)), np.empty(0, np.int64), *no_cells)

    @classmethod
    def of(cls, trial: Trial, held_out: HeldOut, stages: list[Stage]) -> Calibration:
        values = trial.state.backend.to_host(trial.state.given)
        n_rows, n_columns = values.shape
        size = min(n_rows, _MOST_ROWS, max(_LEAST_ROWS, _MOST_CELLS // n_columns))
        kept = np.sort(trial.training.random(EXPLANATIONS).choice(n_rows, size, replace=False))

        keys = None if trial.state.order is None else trial.state.order.keys
        remote = remoteness(keys, np.isnan(values), held_out.rows, held_out.columns)
        outcomes = np.column_stack([held_out.truth, held_out.fills, held_out.weights, remote])
        cells = np.column_stack([np.searchsorted(kept, held_out.rows), held_out.columns])
        usable = np.isin(held_out.rows, kept) & (held_out.weights > 0) & ~np.isnan(held_out.fills)
        censoring = next((stage.model for stage in stages if isinstance(stage, CensoredFill)), None)
        return cls(
            values[kept],
            trial.origins[kept].astype(np.int64),
            cells[usable],
            outcomes[usable],
            move(censoring, trial.state.backend.to_host),
        )

    def hidden_in(self, column: int) -> HiddenCells:
        own = self.cells[:, 1] == column
        return HiddenCells(self.cells[own, 0], *self.outcomes[own].T)

    def check(self, description: Description) -> None:
        """Raise ValueError unless trees can safely be grown on these rows."""
        layout, n_censored = description.layout, len(description.rules.censored)
        if n_censored:
            checks.check_type(self.censoring, Censoring)
            assert self.censoring is not None
            self.censoring.check(n_censored, layout.n_columns)
        checks.check_array(self.values, np.float64, (None, layout.n_columns), "sample of rows")
        checks.check_codes(self.values, layout.n_levels, "sample of rows")
        checks.require(not np.isinf(self.values).any(), "sample of rows")
        checks.check_array(self.origins, np.int64, (len(self.values),), "sample of rows")
        checks.check_array(self.cells, np.int64, (None, 2), "hidden cells")
        checks.check_indices(self.cells, np.array(self.values.shape), "hidden cells")
        checks.check_finite(self.outcomes, (len(self.cells), 4), "hidden cells")
        checks.require((self.outcomes[:, 2:] > 0).all(), "hidden cells")


def remoteness(
    keys: RowKeys | None, gaps: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Say how far some of the (n, p) `gaps` are from the readings of their column and group.

    With readings a and b rows away on its two sides, a gap has 2 a b / (a + b). That is in
    proportion to the variance of a random walk which is known at both, and is 1 for a single gap.
    Without times, all the readings of a group count as next to the gap.
    """
    found = np.ones(len(rows))
    if keys is None:
        return found
    order = Order(get_backend("cpu"), keys)
    for column in np.unique(columns):
        own = columns == column
        places, groups = order.places[rows[own]], order.group_of_row[rows[own]]
        known = np.concatenate([[-1], np.flatnonzero(~gaps[order.rows, column]), [len(gaps)]])
        following = np.searchsorted(known, places)
        before, after = known[following - 1], known[following]
        has_before = before >= order.group_starts[groups]
        has_after = (after < order.group_starts[groups + 1]) & order.look_ahead
        closeness = has_before / (places - before) + has_after / (after - places)
        if not order.timed:
            closeness = 2.0 * (has_before | has_after)
        found[own] = 2 / np.maximum(closeness, 2 / FAR)
    return found
