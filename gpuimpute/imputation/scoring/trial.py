"""Hide some observed cells, so that a trial run can be scored on them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.state import ROUGH, FillState, sample_to_host
from gpuimpute.seeds import HIDING, spawn_seeds

N_FOLDS = 5
_TRIAL_ROWS, _TRIAL_CELLS = 2**15, 2**21
# Hidden cells are gaps to the rest of their row, so hiding many overstates the error.
_MOST_HIDDEN, _CELLS_A_COLUMN = 0.1, 1000


@dataclass
class Trial:
    """A sample of the rows with some cells hidden. The host arrays have one entry for each."""

    state: FillState
    rows: np.ndarray
    columns: np.ndarray
    truth: np.ndarray
    folds: np.ndarray  # a choice made on the other folds can be scored on this one
    # What the learners leave for the report: the hidden cells' fills after each pass, their final
    # fills if those were chosen fold by fold, what fills each column, and the passes to be made.
    by_pass: list[np.ndarray] = field(default_factory=list)
    fills: np.ndarray | None = None
    methods: list[str] | None = None
    n_iter: int = 1

    def at_hidden(self, estimates: Array) -> np.ndarray:
        backend = self.state.backend
        cells = backend.to_device(self.rows), backend.to_device(self.columns)
        return backend.to_host(estimates[cells])

    @cached_property
    def rough_fills(self) -> np.ndarray:
        return self.at_hidden(self.state.estimates[ROUGH])

    def losses(self, fills: np.ndarray) -> np.ndarray:
        """The squared error of each fill of a hidden cell, or 1 for a wrong level."""
        is_category = self.state.layout.n_levels[self.columns] > 0
        return np.where(is_category, fills != self.truth, (fills - self.truth) ** 2)

    def by_column(self, terms: np.ndarray) -> np.ndarray:
        """The mean of one term for each hidden cell; NaN for a column with none."""
        n_columns = len(self.state.layout.n_levels)
        counts = np.bincount(self.columns, minlength=n_columns)
        return np.bincount(self.columns, terms, n_columns) / np.where(counts, counts, np.nan)

    def errors(self, fills: np.ndarray) -> np.ndarray:
        """Each column's root mean squared error in encoded units, or its share of wrong levels."""
        means = self.by_column(self.losses(fills))
        return np.where(self.state.layout.n_levels > 0, means, np.sqrt(means))

    def relative_losses(self, fills: np.ndarray) -> np.ndarray:
        """Losses in units of the rough fix's mean loss in that column, so that columns add up."""
        rough = self.by_column(self.losses(self.rough_fills))
        return self.losses(fills) / np.where(rough > 0, rough, np.inf)[self.columns]


def start_trial(state: FillState) -> Trial:
    backend = state.backend
    rng = np.random.default_rng(spawn_seeds(state.seed, 1, HIDING))
    most = min(_TRIAL_ROWS, max(1000, _TRIAL_CELLS // state.values.shape[1]))
    sample = sample_to_host(backend, state.values, most, rng)
    hidden = []
    for observed in ~np.isnan(sample).T:
        count = min(int(_MOST_HIDDEN * observed.sum()), _CELLS_A_COLUMN)
        hidden.append(rng.choice(np.flatnonzero(observed), count, replace=False))
    rows = np.concatenate(hidden)
    columns = np.repeat(np.arange(len(hidden)), [len(part) for part in hidden])
    truth = sample[rows, columns]
    sample[rows, columns] = np.nan
    trial_state = FillState(backend, state.layout, backend.to_device(sample), state.seed)
    return Trial(trial_state, rows, columns, truth, np.arange(len(rows)) % N_FOLDS)
