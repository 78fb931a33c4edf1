"""Gradient boosting for each column, on the table as it is, gaps and all.

Each round adds a few small trees that are fitted to what the earlier rounds missed. In the trial,
an output gets rounds for as long as they lower its error on the hidden cells. The real table then
gets a few more. `models/boosting.py` grows the rounds, and `boosted_trees.py` predicts with them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.boosted_trees import BOOSTED, BoostedTrees, BoostingRound, Scores
from gpuimpute.imputation.stages.features import TreeInputs
from gpuimpute.imputation.state import FEW_LEVELS, Layout
from gpuimpute.imputation.training import Training
from gpuimpute.models.boosting import Booster, BoostingSettings, Examples
from gpuimpute.progress import logger
from gpuimpute.seeds import BOOSTING, derive_seeds, spawn_seeds

# The trees of a round share their columns and thresholds. Fewer would be a little more accurate,
# but each round costs a prediction and a look at the hidden cells.
TREES_A_ROUND = 4
# The next three are measured in summed learning rates, so that they suit any rate. The first bounds
# the time and the model's size, and few outputs reach it.
_LONGEST = 21.0
# An output stops after a stretch this long in which its error has not fallen by the least gain.
_PATIENCE, _LEAST_GAIN = 1.6, 0.0034
# The real table has more examples than the trial, and the trial stops early by chance as well.
_MORE_ROUNDS = 1.2
# Trees have this many leaves for each square root of the rows, within a range. More leaves find
# finer interactions, but they overfit a short table and take longer.
_LEAVES_A_ROOT, _FEWEST_LEAVES, _MOST_LEAVES = 0.35, 6, 64
_LEAF_ROWS, _LEAF_PENALTY = 8, 30.0  # Small leaves are allowed, but their means are shrunk.
_BAG_ROWS = 2**15  # More rows to a tree cost time in proportion, and change its splits little.
_FEWEST_GAPS = 20  # With fewer, trees cannot learn what a gap means, so they are shown its fill.


class BoostingChoices(NamedTuple):
    columns: np.ndarray  # of each output of the trial
    n_rounds: np.ndarray  # for each such output, the rounds up to its least error


@dataclass(frozen=True)
class BoostingLearner(Learner):
    uses_copies = True
    usual_work = 20

    rate: float  # the learning rate

    def tune(self, trial: Trial) -> BoostingChoices:
        """Find how many rounds each output needs, by its error on the trial's hidden cells."""
        state, backend = trial.state, trial.state.backend
        grower = RoundGrower(trial.training, trial.training.to_model, self.rate)
        model, n_outputs = grower.without_rounds, len(grower.columns)
        scores = model.first_scores(backend, state.start, trial.hidden)
        losses = _HiddenLosses(trial, grower, scores)

        best_values, best_losses = scores.values.copy(), losses.of(scores)
        n_rounds = np.zeros(n_outputs, int)
        step = TREES_A_ROUND * self.rate
        for number in range(round(_LONGEST / step)):
            is_gaining = number - n_rounds < round(_PATIENCE / step)
            growing = np.flatnonzero(is_gaining & (best_losses > 0))
            if not len(growing):
                break
            new_round = grower.grow(growing, number)
            with backend.stage("predict"):
                model.add_round(backend, new_round, grower.bins, scores)
            new_losses = losses.of(scores)
            improved = new_losses < best_losses * (1 - _LEAST_GAIN * step)
            best_losses[improved], n_rounds[improved] = new_losses[improved], number + 1
            is_best = backend.to_device(improved)[scores.outputs]
            best_values = backend.xp.where(is_best, scores.values, best_values)
        model.offer(state, scores._replace(values=best_values))
        trial.candidates[BOOSTED] = np.isin(np.arange(state.layout.n_columns), grower.columns)
        return BoostingChoices(grower.columns, n_rounds)

    def fit(self, training: Training, choices: BoostingChoices) -> list[Stage]:
        """Grow a few more rounds than the trial did, for the columns whose fills use boosting."""
        logger.info("Boosting")
        wanted = training.columns_for(BOOSTED)
        if not wanted.any():
            return []
        grower = RoundGrower(training, wanted, self.rate)
        # The trial's outputs in the wanted columns are the grower's outputs, in the same order.
        is_wanted_output = wanted[choices.columns]
        n_rounds = np.ceil(_MORE_ROUNDS * choices.n_rounds[is_wanted_output]).astype(int)
        rounds = tuple(
            grower.grow(np.flatnonzero(n_rounds > number), number)
            for number in range(n_rounds.max(initial=0))
        )
        stage = replace(grower.without_rounds, rounds=rounds)
        stage.run(training.state, grower.bins)
        return [stage]


class RoundGrower:
    """Grows rounds on one table, for the outputs of the columns in (p,) bool `wanted`."""

    def __init__(self, training: Training, wanted: np.ndarray, rate: float) -> None:
        backend, layout = training.backend, training.layout
        inputs = TreeInputs(training, unfilled=training.state.gap_counts >= _FEWEST_GAPS)
        self.columns, self.levels = _list_outputs(layout, wanted)
        self.bins = inputs.bins()
        settings = _settings(len(self.bins), rate)

        # The booster takes each output from its lowest value, over a power of two above its range.
        is_level = self.levels > 0
        lows = np.where(is_level, 0.0, layout.lows[self.columns])
        ranges = np.where(is_level, 1.0, layout.highs[self.columns]) - lows
        scales = 2.0 ** np.ceil(np.log2(ranges + 1e-300))
        self.without_rounds = BoostedTrees(
            tuple(self.columns.tolist()),
            tuple(self.levels.tolist()),
            offsets=backend.to_device(np.where(is_level, self._level_shares(inputs), 0.0)),
            slopes=backend.to_device(np.where(is_level, 0.0, 1.0)),
            # A forest predicts the mean of its trees, and a round is their sum.
            steps=backend.to_device(scales * settings.n_trees),
            binning=inputs.binning,
            unfilled=inputs.unfilled,
            rounds=(),
        )

        first = self.without_rounds.first_scores(backend, inputs.start, inputs.examples)
        low, scale = (backend.to_device(numbers)[first.outputs] for numbers in (lows, scales))
        examples = Examples(
            first.rows,
            targets=(self.targets(inputs, first) - low) / scale,
            scores=(first.values - low) / scale,
            offsets=first.offsets,
            lows=np.zeros(len(lows)),
            highs=ranges / scales,
        )
        # An output's seed depends on its column and level, and not on which others are grown.
        keys = self.columns * FEW_LEVELS + self.levels
        seeds = derive_seeds(spawn_seeds(training.seed, 1, BOOSTING), keys)
        candidates = inputs.with_hints(training.related_columns)[self.columns]
        table = inputs.describe(self.bins)
        self.booster = Booster(backend, table, examples, candidates, seeds, settings)

    def grow(self, outputs: np.ndarray, number: int) -> BoostingRound:
        return BoostingRound(tuple(outputs.tolist()), self.booster.grow(outputs, number))

    def targets(self, inputs: TreeInputs, scores: Scores) -> Array:
        """What each of the `scores` should be: the cell's number, or 1 if it has the level."""
        backend = inputs.state.backend
        columns = backend.to_device(self.columns)[scores.outputs]
        levels = backend.to_device(self.levels)[scores.outputs]
        truth = inputs.truth[scores.rows, columns]
        return backend.xp.where(levels > 0, truth == levels, truth)

    def _level_shares(self, inputs: TreeInputs) -> np.ndarray:
        """The share of each output's examples that have its level."""
        backend = inputs.state.backend
        columns, levels = backend.to_device(self.columns), backend.to_device(self.levels)
        has_level = inputs.examples[:, columns] & (inputs.truth[:, columns] == levels)
        n_examples = np.maximum(inputs.n_examples[self.columns], 1)
        return np.asarray(backend.to_host(backend.count_cells(has_level)) / n_examples)


class _HiddenLosses:
    """Sums each output's squared errors over the trial's hidden cells, on the host."""

    def __init__(self, trial: Trial, grower: RoundGrower, scores: Scores) -> None:
        self.backend, self.n_outputs = trial.state.backend, len(grower.columns)
        self.outputs = np.repeat(np.arange(self.n_outputs), np.diff(scores.offsets))
        levels = grower.levels[self.outputs]
        self.is_level = levels > 0
        # Both the scores and the trial list a column's hidden cells in the order of their rows.
        first_cells = np.searchsorted(trial.columns, grower.columns)
        ranks = np.arange(len(self.outputs)) - scores.offsets[self.outputs]
        truth = trial.truth[first_cells[self.outputs] + ranks]
        self.targets = np.where(self.is_level, truth == levels, truth)

    def of(self, scores: Scores) -> np.ndarray:
        values = self.backend.to_host(scores.values)
        values = np.where(self.is_level, values.clip(0, 1), values)
        return np.bincount(self.outputs, (values - self.targets) ** 2, self.n_outputs)


def _list_outputs(layout: Layout, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The column and the level of each output. A category of many levels gets none."""
    levels = np.arange(FEW_LEVELS)
    for_number = (layout.n_levels[:, None] == 0) & (levels == 0)
    for_level = layout.few_levels[:, None] & (levels > 0) & (levels < layout.n_levels[:, None])
    columns, levels = np.nonzero(wanted[:, None] & (for_number | for_level))
    return np.ascontiguousarray(columns), np.ascontiguousarray(levels)


def _settings(n_rows: int, rate: float) -> BoostingSettings:
    return BoostingSettings(
        n_trees=TREES_A_ROUND,
        max_leaves=int(np.clip(_LEAVES_A_ROOT * n_rows**0.5, _FEWEST_LEAVES, _MOST_LEAVES)),
        min_leaf=_LEAF_ROWS,
        rate=rate,
        penalty=_LEAF_PENALTY,
        bag_rows=_BAG_ROWS,
    )
