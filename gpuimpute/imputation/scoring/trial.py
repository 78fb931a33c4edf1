"""Hide some observed cells, so that a trial run can be scored on them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.patterns import make_practice
from gpuimpute.imputation.scoring.hiding import choose_hidden
from gpuimpute.imputation.scoring.runs import choose_runs
from gpuimpute.imputation.series.order import Order
from gpuimpute.imputation.state import ROUGH, FillState, Source
from gpuimpute.seeds import HIDING, spawn_seeds

N_FOLDS = 5
_TRIAL_ROWS, _TRIAL_CELLS = 2**15, 2**21


@dataclass
class Trial:
    """A sample of the rows with some cells hidden. The host arrays have one entry for each."""

    state: FillState
    rows: np.ndarray
    columns: np.ndarray
    truth: np.ndarray
    folds: np.ndarray  # a choice made on the other folds can be scored on this one
    weights: np.ndarray  # its say in its column's error; 0 if the real gaps are not like it
    unlike: np.ndarray  # (p,): the share of the column's gaps that no observed cell is like
    # What the learners leave for the report: the hidden cells' fills after each pass, their final
    # fills if those were chosen fold by fold, what fills each column, and the passes to be made.
    by_pass: list[np.ndarray] = field(default_factory=list)
    fills: np.ndarray | None = None
    methods: list[str] | None = None
    n_iter: int = 1
    unused: dict[Source, np.ndarray] = field(default_factory=dict)  # (p,) bool: it earns no weight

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
        """The weighted mean of one term for each hidden cell; NaN for a column with none."""
        n_columns = len(self.state.layout.n_levels)
        counts = np.bincount(self.columns, self.weights, n_columns)
        sums = np.bincount(self.columns, terms * self.weights, n_columns)
        return sums / np.where(counts, counts, np.nan)  # type: ignore[no-any-return]

    def errors(self, fills: np.ndarray) -> np.ndarray:
        """Each column's root mean squared error in encoded units, or its share of wrong levels."""
        means = self.by_column(self.losses(fills))
        return np.where(self.state.layout.n_levels > 0, means, np.sqrt(means))

    def relative_losses(self, fills: np.ndarray) -> np.ndarray:
        """Losses in units of the rough fix's mean loss in that column, so that columns add up."""
        rough = self.by_column(self.losses(self.rough_fills))
        return self.weights * self.losses(fills) / np.where(rough > 0, rough, np.inf)[self.columns]


def start_trial(state: FillState, practises: bool) -> Trial:
    backend = state.backend
    rng = np.random.default_rng(spawn_seeds(state.seed, 1, HIDING))
    most, order = min(_TRIAL_ROWS, max(1000, _TRIAL_CELLS // state.values.shape[1])), None
    if state.order is None:
        sample = state.sample(most, rng)
        hiding = choose_hidden(state, sample, rng)
    else:
        chosen = np.arange(len(state.values))
        chosen = chosen if state.extra is None else chosen[~state.extra]
        chosen = chosen[state.order.keys.take(chosen).sample(most, state.seed)]
        sample = backend.to_host(state.values[backend.to_device(chosen)])
        order = Order(backend, state.order.keys.take(chosen))
        hiding = choose_runs(state, sample, order.keys, rng)
    columns, rows = np.nonzero(hiding.hidden.T)
    truth = sample[rows, columns]
    sample[rows, columns] = np.nan
    tried = FillState(backend, state.layout, backend.to_device(sample), state.seed, order=order)
    tried.links = state.links
    tried.practice = make_practice(tried) if practises else None
    weights = hiding.weights[rows, columns]
    return Trial(tried, rows, columns, truth, rows % N_FOLDS, weights, hiding.unlike)
