"""The stage that predicts with boosted trees. `boosting.py` grows them.

An output is one boosted model: a numeric column, or the indicator of one level of a category. A
number starts from its best hint, and a level from its share. Each round then adds a correction.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, Forest
from gpuimpute.imputation.stages.base import Stage
from gpuimpute.imputation.stages.features import bin_features, check_features
from gpuimpute.imputation.stages.linear import LINEAR
from gpuimpute.imputation.state import FEW_LEVELS, FillState, Layout, Source
from gpuimpute.models.binning import Binning
from gpuimpute.storage import checks
from gpuimpute.tags import stored

BOOSTED = Source("boosted", usual_weight=0.3, cost=1.0)


@stored("boosting round")
@dataclass(frozen=True)
class BoostingRound:
    outputs: tuple[int, ...]  # the outputs that it has a forest for, in ascending order
    forest: Forest


class Scores(NamedTuple):
    """The running prediction of each output in some of the rows, output after output."""

    outputs: Array  # (m,) int64
    rows: Array  # (m,) int32
    values: Array  # (m,) float64
    offsets: np.ndarray  # host (outputs + 1,) int64: where each output's entries begin


@stored("boosted trees")
@dataclass(frozen=True)
class BoostedTrees(Stage):
    """A category has an output for each level but its mode, which gets what the others leave."""

    needs, provides = (LINEAR,), (BOOSTED,)

    columns: tuple[int, ...]  # of each output
    levels: tuple[int, ...]  # 0 for a number
    # (outputs,) float64 each: an output is offset + slope * start + step * the sum of its forests.
    offsets: Array
    slopes: Array
    steps: Array
    binning: Binning
    unfilled: tuple[int, ...]  # the columns whose gaps the trees see as gaps
    rounds: tuple[BoostingRound, ...]

    def run(self, state: FillState, bins: Array | None = None) -> None:
        backend = state.backend
        if bins is None:
            bins = bin_features(state, self.binning, self.unfilled)
        with backend.stage("predict"):
            scores = self.first_scores(backend, state.start, state.gaps)
            for boosting_round in self.rounds:
                self.add_round(backend, boosting_round, bins, scores)
            self.offer(state, scores)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        n_features = check_features(self.binning, self.unfilled, layout, sources)
        n_outputs = len(self.columns)
        for column, level in zip(self.columns, self.levels, strict=True):
            checks.check_whole(column, 0, layout.n_columns - 1, "boosted columns")
            n_levels = int(layout.n_levels[column])
            checks.require(not n_levels or layout.few_levels[column], "boosted columns")
            checks.check_whole(level, min(n_levels, 1), max(n_levels - 1, 0), "boosted levels")
        for numbers in (self.offsets, self.slopes, self.steps):
            checks.check_finite(numbers, (n_outputs,), "scales of boosting")
        checks.check_type(self.rounds, tuple)
        for boosting_round in self.rounds:
            checks.check_type(boosting_round, BoostingRound)
            outputs, forest = boosting_round.outputs, boosting_round.forest
            checks.check_positions(outputs, n_outputs, "outputs of a round")
            checks.require(list(outputs) == sorted(outputs), "outputs of a round")
            checks.check_forest(forest, len(outputs), n_features)
            checks.check_leaves(forest, 0)

    def first_scores(self, backend: Backend, start: Array, cells: Array) -> Scores:
        """The outputs before any round, in the (n, p) bool `cells`."""
        columns = backend.to_device(np.array(self.columns, np.int64))
        wanted = cells[:, columns].T
        outputs, rows = backend.xp.nonzero(wanted)
        values = self.slopes[outputs] * start[rows, columns[outputs]] + self.offsets[outputs]
        counts = backend.to_host(wanted.sum(axis=1))
        return Scores(outputs, rows.astype(np.int32), values, _offsets(counts))

    def add_round(
        self, backend: Backend, boosting_round: BoostingRound, bins: Array, scores: Scores
    ) -> None:
        """Add a round's corrections to `scores.values`, for the outputs that the round has."""
        xp, in_round = backend.xp, np.zeros(len(self.columns), bool)
        in_round[list(boosting_round.outputs)] = True
        # The entries of those outputs are taken out, so that each forest finds its rows together.
        offsets = _offsets(np.diff(scores.offsets)[in_round])
        if not offsets[-1]:
            return
        places = xp.nonzero(backend.to_device(in_round)[scores.outputs])[0]
        rows = scores.rows[places]
        means = backend.predict(boosting_round.forest, bins, rows, offsets, width=1)[:, 0]
        # A forest whose trees were grown on no rows answers NaN, and corrects nothing.
        means = xp.where(xp.isnan(means), 0.0, means)
        scores.values[places] += means * self.steps[scores.outputs[places]]

    def offer(self, state: FillState, scores: Scores) -> None:
        """Record the estimates. `state.filled` stays, as the forests' fills serve later stages."""
        backend, xp = state.backend, state.backend.xp
        columns = backend.to_device(np.array(self.columns, np.int64))[scores.outputs]
        levels = backend.to_device(np.array(self.levels, np.int64))[scores.outputs]
        fills, is_number = state.filled.copy(), levels == 0
        fills[scores.rows[is_number], columns[is_number]] = scores.values[is_number]
        if any(self.levels):
            p, is_level = state.layout.n_columns, ~is_number
            cell_of_score = scores.rows.astype(np.int64) * p + columns
            cells = xp.sort(cell_of_score[levels == 1])  # Every category has an output for level 1.
            places = xp.searchsorted(cells, cell_of_score[is_level])
            shares = xp.zeros((len(cells), FEW_LEVELS))
            shares[places, levels[is_level]] = xp.clip(scores.values[is_level], 0, 1)
            # The levels are subtracted in turn, so that both devices round alike.
            shares[:, 0] = 1.0
            for level in range(1, FEW_LEVELS):
                shares[:, 0] -= shares[:, level]
            state.offer_shares(BOOSTED, cells // p, cells % p, shares)
            fills[cells // p, cells % p] = shares.argmax(axis=1)
        state.estimates[BOOSTED] = xp.where(state.gaps, state.clip(fills), state.values)


def _offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
