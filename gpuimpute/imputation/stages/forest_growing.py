"""Grow one forest for each column, all in one batch, as missForest does one after another.

The trees are extremely randomised (Geurts, Ernst and Wehenkel 2006). A pass refills each column
from the current fills of the others. `column_forests.py` predicts with the forests.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import SPLIT_CLASSES, TARGET_UNIT, Array, Batch, Forest, Splitter
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage, few_trees
from gpuimpute.imputation.stages.column_forests import COLUMNWISE, ColumnForests
from gpuimpute.imputation.stages.features import TreeInputs, checked_rows, explained_share
from gpuimpute.imputation.stages.linear import LINEAR
from gpuimpute.imputation.training import Training
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.progress import logger
from gpuimpute.seeds import COLUMN_FORESTS, spawn_seeds

CATEGORY_PASSES = 2  # before a proximity fill. The second sees the other categories' first fills.
# A tree learns from this share of the rows. The others score it, and make the trees differ.
_BAG = 0.7
_ROWS_IN_A_PASS = 2**25  # for all trees together. It bounds the time and the model's size.
# A split tries this share of the predictors. More would be slower, and make the trees more alike.
_TRIED_FOR_NUMBERS, _TRIED_FOR_CATEGORIES = 0.7, 0.6
# A node with fewer rows is not split. The more of a number is noise, the less a small node gains,
# so its limit grows from the first figure to the second.
_SPLIT_ROWS_WITHOUT_NOISE, _SPLIT_ROWS_OF_NOISE, _SPLIT_ROWS_OF_A_CATEGORY = 5, 30, 16
# Trees build on a start that explains this share of the variance. A weaker one has partly memorised
# the rows, and would crowd out better splits.
_GOOD_START = 0.7
_CHECKED_SHARES = 2**17  # Fewer rows are scored where a column has very many levels.
_LEAST_GAIN = 0.03  # in out-of-bag loss, for another pass to be worth its time


class _OutOfBag(NamedTuple):
    """Predictions for some observed cells, by the trees that did not see them. All on the host."""

    forests: np.ndarray  # (m,): the forest that predicted each cell
    rows: np.ndarray
    truth: np.ndarray
    answers: np.ndarray  # (m, classes or 1); NaN if every tree saw the row
    n_forests: int

    def sums(self, terms: np.ndarray) -> np.ndarray:
        """Add up the cells' (m,) `terms` for each forest, leaving out NaN."""
        return np.bincount(self.forests, np.nan_to_num(terms), self.n_forests)

    def means(self, terms: np.ndarray) -> np.ndarray:
        """Average the cells' (m,) `terms` for each forest, over the cells that it answered."""
        n_answered = self.sums(~np.isnan(self.answers[:, 0]))
        return np.asarray(self.sums(terms) / np.maximum(n_answered, 1))


class ColumnGrower:
    """Grows passes of forests on one table.

    `predictors` is (p, q): the columns that each column's trees may split on, padded with -1.
    """

    def __init__(
        self, training: Training, predictors: np.ndarray, splitter: Splitter = "random"
    ) -> None:
        state = training.state
        self.state, self.seed, self.splitter = state, training.seed, splitter
        self.n_levels = state.layout.n_levels
        self.inputs = TreeInputs(training, unfilled=np.zeros(len(self.n_levels), bool))
        self.checked_rows = checked_rows(state)
        self.checked = state.backend.to_host(
            state.values[state.backend.to_device(self.checked_rows)]
        )

        # The share of each column's variance that its start explains, and that the mixture does.
        self.explained, linear_explained = np.zeros((2, len(self.n_levels)))
        if LINEAR in state.starts:
            self.explained = explained_share(state, state.start)
            linear_explained = explained_share(state, state.starts[LINEAR])
        with_linear = (linear_explained > _GOOD_START) | (self.n_levels > 0)
        # A batch takes a forest's columns in descending order.
        self.predictors = -np.sort(-self.inputs.with_hints(predictors, with_linear), axis=1)

    def grow_pass(
        self, wanted: np.ndarray, n_trees: int, pass_index: int
    ) -> tuple[list[Stage], np.ndarray]:
        """Refill the columns in (p,) bool `wanted`. Return the stages and their out-of-bag losses.

        Categories go first, as they are still at their mode. Those with many levels form a batch of
        their own, so that the others' answers stay narrow.
        """
        is_number, has_many_levels = self.n_levels == 0, self.n_levels > SPLIT_CLASSES
        stages: list[Stage] = []
        losses = np.full(len(wanted), np.nan)
        for kind in (~is_number & ~has_many_levels, has_many_levels, is_number):
            columns = np.flatnonzero(wanted & kind)
            if len(columns):
                grow = self._grow_numbers if kind is is_number else self._grow_categories
                bins = self.inputs.bins()
                stage, losses[columns] = grow(columns, bins, n_trees, pass_index)
                stage.run(self.state, bins)
                stages.append(stage)
        return stages, losses[wanted]

    def _grow_numbers(
        self, columns: np.ndarray, bins: Array, n_trees: int, pass_index: int
    ) -> tuple[ColumnForests, np.ndarray]:
        backend, layout, explained = self.state.backend, self.state.layout, self.explained[columns]
        # The trees learn what the start misses, over a power of two that keeps it in [-1, 1].
        slopes = np.where(explained > _GOOD_START, explained, 0.0)
        largest = np.maximum(-layout.lows, layout.highs)[columns]
        scales = 2.0 ** np.ceil(np.log2(2 * largest + 1e-300))
        chosen = backend.to_device(columns)
        missed = self.inputs.truth[:, chosen] - self.inputs.start[:, chosen] * backend.to_device(
            slopes
        )
        targets = fixed_point(backend, (missed / backend.to_device(scales)).T)

        n_predictors = (self.predictors[columns] >= 0).sum(axis=1)
        if self.splitter == "best":  # These are Breiman's settings.
            max_features, min_split = n_predictors / 3, np.array(6)
        else:
            max_features = np.ceil(_TRIED_FOR_NUMBERS * n_predictors)
            for_noise = (_SPLIT_ROWS_OF_NOISE - _SPLIT_ROWS_WITHOUT_NOISE) * (1 - explained) ** 2
            min_split = (_SPLIT_ROWS_WITHOUT_NOISE + for_noise).astype(int)
        batch = self._batch(columns, targets, n_trees, pass_index, max_features, min_split)
        forest, scored = self._grow(batch, bins, columns)

        cells = backend.to_device(scored.forests), backend.to_device(scored.rows)
        misses = scored.answers[:, 0] - backend.to_host(batch.targets[cells]) / TARGET_UNIT
        stage = self._stage(columns, forest, slopes, np.zeros((len(columns), 0)), scales)
        return stage, scored.means(misses**2)

    def _grow_categories(
        self, columns: np.ndarray, bins: Array, n_trees: int, pass_index: int
    ) -> tuple[ColumnForests, np.ndarray]:
        backend = self.state.backend
        targets = class_codes(backend, self.inputs.truth[:, backend.to_device(columns)].T)
        n_predictors = (self.predictors[columns] >= 0).sum(axis=1)
        if self.splitter == "best":  # These are Breiman's settings.
            max_features, min_split = np.sqrt(n_predictors), 2
        else:
            max_features = np.ceil(_TRIED_FOR_CATEGORIES * n_predictors)
            min_split = _SPLIT_ROWS_OF_A_CATEGORY
        batch = self._batch(columns, targets, n_trees, pass_index, max_features, min_split)
        forest, scored = self._grow(batch, bins, columns)

        true_levels = np.arange(len(scored.forests)), scored.truth.astype(np.int64)
        priors = np.zeros((len(columns), scored.answers.shape[1]))
        np.add.at(priors, (scored.forests, true_levels[1]), 1.0)
        priors /= np.maximum(priors.sum(axis=1, keepdims=True), 1)
        # The trust in the shares is the least-squares slope of the truth on the shares, both taken
        # from the priors. It is lowered by a standard error, so that noise falls back to its mode.
        departures = scored.answers - priors[scored.forests]
        products = departures[true_levels] - _row_sums(departures * priors[scored.forests])
        covariances = scored.sums(products) - np.sqrt(scored.sums(products**2))
        variances = np.maximum(scored.sums(_row_sums(departures**2)), 1e-300)
        slopes = np.clip(covariances / variances, 0, 1)

        misses = scored.answers.copy()
        misses[true_levels] -= 1
        stage = self._stage(columns, forest, slopes, priors, np.ones(len(columns)))
        return stage, scored.means(_row_sums(misses**2))

    def _batch(
        self,
        columns: np.ndarray,
        targets: Array,
        n_trees: int,
        pass_index: int,
        max_features: np.ndarray,
        min_split: int | np.ndarray,
    ) -> Batch:
        backend, inputs, p = self.state.backend, self.inputs, len(self.n_levels)
        most_rows = max(_ROWS_IN_A_PASS / (n_trees * p), 100)
        return make_batch(
            backend,
            n_levels=inputs.n_levels,
            targets=targets,
            weights=inputs.examples[:, backend.to_device(columns)].T,
            n_classes=self.n_levels[columns],
            columns=self.predictors[columns],
            seeds=spawn_seeds(self.seed, p, COLUMN_FORESTS, pass_index)[columns],
            n_trees=n_trees,
            max_features=max_features,
            bag=np.minimum(_BAG, most_rows / np.maximum(inputs.n_examples[columns], 1)),
            min_split=min_split,
            splitter=self.splitter,
        )

    def _grow(self, batch: Batch, bins: Array, columns: np.ndarray) -> tuple[Forest, _OutOfBag]:
        """Grow the batch, and predict the observed cells of the checked rows out of bag."""
        backend, truth = self.state.backend, self.checked[:, columns].T
        with backend.stage("grow"):
            forest = backend.grow(bins, batch)
        width, stride = max(int(batch.n_classes.max()), 1), 1
        if width > SPLIT_CLASSES:
            stride += len(self.checked_rows) * int(self.n_levels.max()) // _CHECKED_SHARES
        is_scored = ~np.isnan(truth) & (np.arange(truth.shape[1]) % stride == 0)
        forests, places = np.nonzero(is_scored)
        offsets = np.searchsorted(forests, np.arange(len(columns) + 1)).astype(np.int64)
        rows = self.checked_rows[places].astype(np.int32)
        with backend.stage("predict"):
            answers = backend.predict(forest, bins, backend.to_device(rows), offsets, width, batch)
        return forest, _OutOfBag(
            forests, rows, truth[is_scored], backend.to_host(answers), len(columns)
        )

    def _stage(
        self,
        columns: np.ndarray,
        forest: Forest,
        slopes: np.ndarray,
        priors: np.ndarray,
        scales: np.ndarray,
    ) -> ColumnForests:
        to_device = self.state.backend.to_device
        return ColumnForests(
            tuple(columns.tolist()),
            self.inputs.binning,
            forest,
            to_device(slopes),
            to_device(priors),
            to_device(scales),
            self.inputs.unfilled,
        )


def _row_sums(terms: np.ndarray) -> np.ndarray:
    """Sum left to right, so that padding a row with zeros cannot change its last bit."""
    return np.cumsum(terms, axis=1)[:, -1]


class ForestChoices(NamedTuple):
    tried: np.ndarray  # (p,) bool: the columns that had a forest in the trial
    n_passes: int


@dataclass(frozen=True)
class ColumnForestLearner(Learner):
    """Makes passes for as long as their out-of-bag losses fall in the trial."""

    uses_copies = True
    usual_work = 25

    n_trees: int
    max_iter: int
    only_many_levels: bool = False  # Grow forests only for the categories that cannot be boosted.

    def tune(self, trial: Trial) -> ForestChoices:
        """Fill the trial's sample with half the trees, and count the passes that are worth making.

        The first pass that gains too little ends the search, and is not counted.
        """
        state, training, findings = trial.state, trial.training, trial.findings
        wanted = training.to_model
        if self.only_many_levels:
            wanted = wanted & (state.layout.n_levels > 0) & ~state.layout.few_levels
        trial.candidates[COLUMNWISE] = wanted
        if not wanted.any():
            return ForestChoices(wanted, 0)
        grower = ColumnGrower(training, training.related_columns)
        n_trees = max(self.n_trees // 2, 1)

        with_gaps, last_losses = wanted & ~training.complete, None
        for pass_index in range(self.max_iter if with_gaps.any() else 0):
            _, losses = grower.grow_pass(with_gaps, n_trees, pass_index)
            findings.by_pass.append(trial.at_hidden(state.filled))
            if last_losses is not None:
                gains = 2 * (last_losses - losses) / np.maximum(last_losses + losses, 1e-300)
                if gains.mean() < _LEAST_GAIN:
                    break
            findings.n_iter, last_losses = pass_index + 1, losses

        # Complete columns are modelled only sometimes, so later stages must not see their fills.
        # Their pass leaves only its estimates, for the trial to score.
        filled = state.filled
        grower.grow_pass(wanted & training.complete, n_trees, pass_index=0)
        state.filled = filled
        return ForestChoices(wanted, findings.n_iter)

    def fit(self, training: Training, choices: ForestChoices) -> list[Stage]:
        """Make the chosen passes. The earlier ones only prepare the last, and have few trees."""
        # Later stages build on a category's fill, which would otherwise stay at the mode.
        is_needed = training.columns_for(COLUMNWISE) | (training.layout.n_levels > 0)
        wanted, n_passes = choices.tried & is_needed, choices.n_passes
        if not wanted.any():
            return []
        grower, stages = ColumnGrower(training, training.related_columns), []
        for pass_index in range(n_passes):
            which = f": pass {pass_index + 1} of {n_passes}" if n_passes > 1 else ""
            logger.info("Column forests%s", which)
            if pass_index < n_passes - 1:
                columns, n_trees = ~training.complete, few_trees(self.n_trees)
            else:
                columns, n_trees = wanted, self.n_trees
            stages += grower.grow_pass(columns, n_trees, pass_index)[0]
        return stages


@dataclass(frozen=True)
class CategoryStartLearner(Learner):
    """Starts the categories of a proximity fill from trees that never split on them.

    Proximities would lock the rough fix in: a gap set to the mode lands among rows that hold it.
    """

    uses_copies = True

    n_trees: int

    def tune(self, trial: Trial) -> None:
        layout = trial.state.layout
        trial.candidates[COLUMNWISE] = (layout.n_levels > 0) & ~layout.is_label
        # The trial has gaps even in the categories that need no model.
        self._grow(trial.training, trial.training.wanted, few_trees(self.n_trees))

    def fit(self, training: Training, choices: None) -> list[Stage]:
        return self._grow(training, training.to_model, max(self.n_trees // 2, 1))

    def _grow(self, training: Training, wanted: np.ndarray, n_trees: int) -> list[Stage]:
        layout = training.layout
        wanted = wanted & (layout.n_levels > 0) & ~layout.is_label
        if not wanted.any():
            return []
        grower = ColumnGrower(training, training.rank_columns(layout.predictors & ~layout.is_label))
        passes = (
            grower.grow_pass(wanted, n_trees, pass_index) for pass_index in range(CATEGORY_PASSES)
        )
        return [stage for stages, _ in passes for stage in stages]
