"""The trial: a sample of the rows in which some observed cells are hidden.

Learners fill the trial before they fit the real table. Its hidden cells choose their settings, and
measure the error. The cells are dealt into folds, so that a choice which was made on four folds can
be scored on the fifth.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.hiding import choose_hidden
from gpuimpute.imputation.scoring.runs import choose_runs
from gpuimpute.imputation.state import LINE, ROUGH, FillState, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.order import Order
from gpuimpute.seeds import HIDING

N_FOLDS = 5
# A larger sample would state the error of a long table more closely, and take longer.
_TRIAL_ROWS, _TRIAL_CELLS = 2**15, 2**21


class HeldOut(NamedTuple):
    """The hidden cells of a finished trial, column after column. All on the host."""

    rows: np.ndarray  # of the trial's sample
    columns: np.ndarray
    truth: np.ndarray
    fills: np.ndarray
    weights: np.ndarray  # in its column's error; 0 for a cell that is not like the real gaps


NO_CELLS = HeldOut(np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0), np.empty(0))


@dataclass
class TrialFindings:
    """What the learners report about the method as a whole. None of them reads it back."""

    # The fills of the hidden cells after each pass, and the number of passes that was chosen.
    by_pass: list[np.ndarray] = field(default_factory=list)
    n_iter: int = 1
    methods: dict[int, str] = field(default_factory=dict)  # what fills a column
    blended: dict[Source, np.ndarray] = field(default_factory=dict)  # as in `Training`


@dataclass
class Trial:
    """A sample with hidden cells. The host arrays have one entry a cell, column after column."""

    training: Training
    origins: np.ndarray  # for each row of the sample, which of the fitted rows it is
    rows: np.ndarray
    columns: np.ndarray
    truth: np.ndarray
    weights: np.ndarray  # in its column's error; 0 for a cell that is not like the real gaps
    unlike: np.ndarray  # (p,): the share of the column's gaps that no observed cell is like
    # For a source that estimates only some columns, (p,) bool: those that it does.
    candidates: dict[Source, np.ndarray] = field(default_factory=dict)
    findings: TrialFindings = field(default_factory=TrialFindings)

    @property
    def state(self) -> FillState:
        return self.training.state

    @cached_property
    def folds(self) -> np.ndarray:
        return self.rows % N_FOLDS

    @cached_property
    def _cells(self) -> tuple[Array, Array]:
        to_device = self.state.backend.to_device
        return to_device(self.rows), to_device(self.columns)

    @cached_property
    def hidden(self) -> Array:
        """(n, p) bool: the hidden cells."""
        cells = np.zeros(self.state.values.shape, bool)
        cells[self.rows, self.columns] = True
        return self.state.backend.to_device(cells)

    def at_hidden(self, estimates: Array) -> np.ndarray:
        """The entries of an (n, p) matrix in the hidden cells."""
        return self.state.backend.to_host(estimates[self._cells])

    def set_fills(self, fills: np.ndarray) -> None:
        """Fill the hidden cells, each by a choice that was made without its fold."""
        self.state.filled = self.state.filled.copy()
        self.state.filled[self._cells] = self.state.backend.to_device(fills)
        self.state.answered[self._cells] = True

    @cached_property
    def rough_fills(self) -> np.ndarray:
        return self.at_hidden(self.state.estimates[ROUGH])

    @property
    def baseline(self) -> Source:
        """What a user would otherwise take: a line if the rows have times, or else the median."""
        return LINE if LINE in self.state.estimates else ROUGH

    @cached_property
    def baseline_fills(self) -> np.ndarray:
        return self.at_hidden(self.state.estimates[self.baseline])

    def losses(self, fills: np.ndarray) -> np.ndarray:
        """The squared error of each fill of a hidden cell, or 1 for a wrong level."""
        is_category = self.state.layout.n_levels[self.columns] > 0
        misses = self.state.layout.misses(self.columns, fills, self.truth)
        return np.where(is_category, fills != self.truth, misses**2)

    def by_column(self, terms: np.ndarray) -> np.ndarray:
        """The weighted mean of one term for each hidden cell, or NaN for a column with none."""
        n_columns = self.state.layout.n_columns
        counts = np.bincount(self.columns, self.weights, n_columns)
        sums = np.bincount(self.columns, terms * self.weights, n_columns)
        return sums / np.where(counts, counts, np.nan)

    def errors(self, fills: np.ndarray) -> np.ndarray:
        """Each column's root mean squared error in encoded units, or its share of wrong levels."""
        means = self.by_column(self.losses(fills))
        return np.where(self.state.layout.n_levels > 0, means, np.sqrt(means))

    def relative_losses(self, fills: np.ndarray) -> np.ndarray:
        """Losses in units of the rough fix's mean loss in that column, so that columns add up."""
        rough = self.by_column(self.losses(self.rough_fills))
        return self.weights * self.losses(fills) / np.where(rough > 0, rough, np.inf)[self.columns]

    def held_out(self) -> HeldOut:
        """The hidden cells with the fills that the learners have left in them."""
        fills = self.at_hidden(self.state.finish()[0])
        return HeldOut(self.rows, self.columns, self.truth, fills, self.weights)

    def history(self) -> list[float]:
        """The loss before the first pass and after each, over that of the rough fix."""
        if not self.findings.by_pass:
            return []
        rough = self.relative_losses(self.rough_fills).sum() or np.nan
        return [1.0] + [self.relative_losses(one).sum() / rough for one in self.findings.by_pass]

    def method_names(self) -> list[str]:
        """What fills each column. Unless a learner has named it, that is the last source."""
        last = list(self.state.estimates)[-1].name
        return [self.findings.methods.get(j, last) for j in range(self.state.layout.n_columns)]


def start_trial(whole: Training) -> Trial:
    """Sample the rows, and hide cells of the sample in the way that the table lacks its own."""
    state, backend, rng = whole.state, whole.backend, whole.random(HIDING)
    most = min(_TRIAL_ROWS, max(1000, _TRIAL_CELLS // whole.layout.n_columns))
    if state.order is None:
        chosen, order = whole.some_rows(most, rng), None
        sample = backend.to_host(state.values[backend.to_device(chosen)])
        hiding = choose_hidden(whole, sample, rng)
    else:
        chosen = np.flatnonzero(~whole.extra)
        chosen = chosen[state.order.keys.take(chosen).sample(most, whole.seed)]
        sample = backend.to_host(state.values[backend.to_device(chosen)])
        order = Order(backend, state.order.keys.take(chosen))
        hiding = choose_runs(whole, sample, order.keys, rng)
    hiding = hiding.following(whole.layout.leaders, sample)
    columns, rows = np.nonzero(hiding.hidden.T)
    truth = sample[rows, columns]
    sample[rows, columns] = np.nan
    training = Training(
        FillState(backend, state.layout, backend.to_device(sample), order),
        whole.seed,
        wanted=np.ones(whole.layout.n_columns, bool),
        extra=np.zeros(len(sample), bool),
        with_copies=whole.with_copies,
        whole=whole,
    )
    weights = hiding.weights[rows, columns]
    return Trial(training, chosen, rows, columns, truth, weights, hiding.unlike)
