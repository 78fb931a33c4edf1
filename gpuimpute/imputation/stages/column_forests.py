"""One forest for each column, predicting it from the others, all grown in one batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import SPLIT_CLASSES, TARGET_UNIT, Array, Batch, Forest, Splitter
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage, few_trees
from gpuimpute.imputation.stages.features import (
    MAX_PREDICTORS,
    TreeInputs,
    bin_features,
    check_features,
    checked_rows,
    explained_share,
)
from gpuimpute.imputation.stages.linear import LINEAR, related_columns
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.binning import Binning
from gpuimpute.models.forest import class_codes, fixed_point, make_batch, queries
from gpuimpute.progress import logger
from gpuimpute.seeds import COLUMN_FORESTS, spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import Fields, stored

COLUMNWISE = Source("columnwise", usual_weight=0.55)
_ROWS_IN_A_PASS = 2**25  # drawn by all trees together: it bounds the time and the model's size
_CHECKED_SHARES = 2**17  # fewer rows are scored where a column has very many levels
_ANSWER_BYTES = {"cpu": 2**23, "cuda": 2**30}  # held at once; enough to keep the device busy
_LEAST_GAIN = 0.03  # in out-of-bag loss, for another pass to be worth its time
CATEGORY_PASSES = 2
_BAG = 0.7
_GOOD_LINEAR = 0.7  # the share of a column's variance that it explains


@stored("column forests", version=2)
@dataclass(frozen=True)
class ColumnForests(Stage):
    """Forests for numeric columns, or for categorical ones."""

    needs, provides = (ROUGH,), (COLUMNWISE,)

    columns: tuple[int, ...]
    binning: Binning
    forest: Forest
    # (F,) float64. For a number, the multiple of its start that the trees add to.
    # For a category, the weight of the trees' class shares against `priors`.
    slopes: Array
    priors: Array  # (F, most levels) float64; no columns for numbers
    scales: Array  # (F,) float64: what a number's leaves were divided by
    unfilled: tuple[int, ...]

    def run(self, state: FillState, bins: Array | None = None) -> None:
        backend, xp = state.backend, state.backend.xp
        bins = bin_features(state, self.binning, self.unfilled) if bins is None else bins
        with backend.stage("predict"):
            columns = backend.to_device(np.array(self.columns))
            fills = xp.full(state.values.shape, np.nan)
            width = max(1, self.priors.shape[1])
            step = max(
                1, min(backend.budget, _ANSWER_BYTES[backend.name]) // (32 * width * len(columns))
            )
            for first in range(0, len(fills), step):
                wanted = state.gaps[first : first + step][:, columns].T
                rows, offsets = queries(backend, wanted)
                rows, forests = rows + np.int32(first), xp.nonzero(wanted)[0]
                answers = backend.predict(self.forest, bins, rows, offsets, width)
                slopes = self.slopes[forests]
                if self.priors.shape[1]:
                    priors = self.priors[forests]
                    shares = (answers - priors) * slopes[:, None] + priors
                    best = xp.where(xp.isnan(shares), 0.0, shares).argmax(axis=1)
                    found = xp.where(xp.isnan(answers[:, 0]), np.nan, best)
                    if state.layout.few_levels[list(self.columns)].any():
                        few = backend.to_device(state.layout.few_levels)[columns[forests]]
                        state.offer_shares(
                            COLUMNWISE, rows[few], columns[forests][few], shares[few]
                        )
                else:
                    found = self.scales[forests] * answers[:, 0]
                    found += slopes * state.start[rows, columns[forests]]
                fills[rows, columns[forests]] = found
            state.offer(COLUMNWISE, fills)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p, n_forests = len(layout.n_levels), len(self.columns)
        checks.check_positions(self.columns, p, "columns of the forests")
        checks.require(n_forests, "number of forests")
        width = int(layout.n_levels[list(self.columns)].max())
        n_features = check_features(self.binning, self.unfilled, layout, sources)
        checks.check_finite(self.scales, (n_forests,), "scales")
        checks.check_finite(self.slopes, (n_forests,), "slopes")
        checks.check_finite(self.priors, (n_forests, width), "priors")
        checks.check_forest(self.forest, n_forests, n_features)
        checks.check_leaves(self.forest, width)

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        return fields | {"scales": np.full(len(fields["columns"]), 2.0), "unfilled": ()}

    def __setstate__(self, fields: Fields) -> None:  # only pickles of release 0.1.0 have a state
        vars(self).update(self.upgrade(1, fields))


class ColumnGrower:
    """Grows passes of forests on one table.

    `predictors` is (p, q): the columns that each column's trees may split on, padded with -1.
    """

    def __init__(
        self, training: Training, predictors: np.ndarray, splitter: Splitter = "random"
    ) -> None:
        state = training.state
        self.state, self.seed, self.splitter = state, training.seed, splitter
        backend, n_levels = state.backend, state.layout.n_levels
        self.lessons = TreeInputs(training, np.zeros(len(n_levels), bool))
        self.n_levels, self.checked = n_levels, checked_rows(state)
        self.truth = backend.to_host(state.values[backend.to_device(self.checked)])
        self.explained, self.linear_explained = np.zeros((2, len(n_levels)))
        if LINEAR in state.starts:
            self.explained = explained_share(state, state.start)
            self.linear_explained = explained_share(state, state.starts[LINEAR])
        # A weak linear model has partly memorised the rows, and would crowd out better splits.
        offered = (self.linear_explained > _GOOD_LINEAR) | (n_levels > 0)
        self.predictors = self.lessons.columns(predictors, offered)
        # The more of a column is noise, the less is gained by splitting a small node.
        by_noise = 5 + 25 * (1 - self.explained) ** 2
        self.min_splits = np.where(n_levels > 0, 16, by_noise).astype(int)

    def grow_pass(
        self, wanted: np.ndarray, n_trees: int, number: int
    ) -> tuple[list[Stage], np.ndarray]:
        """Refill the columns in (p,) bool `wanted`; return the stages and each out-of-bag loss.

        Categories go first, as they are still at their mode. Those with many levels form
        a batch of their own, so that the others' answers stay narrow.
        """
        n_levels = self.state.layout.n_levels
        many = n_levels > SPLIT_CLASSES
        stages: list[Stage] = []
        losses = np.full(len(n_levels), np.nan)
        for kind in ((n_levels > 0) & ~many, many, n_levels == 0):
            columns = np.flatnonzero(wanted & kind)
            if len(columns):
                stage, losses[columns] = self._grow(columns, n_trees, number)
                stages.append(stage)
        return stages, losses

    def _grow(
        self, columns: np.ndarray, n_trees: int, number: int
    ) -> tuple[ColumnForests, np.ndarray]:
        state, backend = self.state, self.state.backend
        n_classes, explained = self.n_levels[columns], self.explained[columns]
        lessons, layout = self.lessons, state.layout
        chosen, bins = backend.to_device(columns), lessons.bins()
        slopes, scales = np.where(explained > _GOOD_LINEAR, explained, 0.0), np.ones(len(columns))
        targets, min_split = lessons.truth[:, chosen], self.min_splits[columns]
        if n_classes.any():
            targets, share = class_codes(backend, targets.T), 0.6
        else:
            # The trees learn what the start misses, over a power of two that keeps it in [-1, 1].
            reach = np.maximum(-layout.lows, layout.highs)[columns]
            scales = 2.0 ** np.ceil(np.log2(2 * reach + 1e-300))
            missed = targets - lessons.start[:, chosen] * backend.to_device(slopes)
            targets, share = fixed_point(backend, (missed / backend.to_device(scales)).T), 0.7
        n_predictors = (self.predictors[columns] >= 0).sum(axis=1)
        max_features = np.ceil(share * n_predictors)
        if self.splitter == "best":  # Breiman's settings
            max_features = np.sqrt(n_predictors) if n_classes.any() else n_predictors / 3
            min_split = 2 if n_classes.any() else 6
        most_rows = max(_ROWS_IN_A_PASS / (n_trees * len(self.predictors)), 100)
        batch = make_batch(
            backend,
            n_levels=lessons.n_levels,
            targets=targets,
            weights=lessons.examples[:, chosen].T,
            n_classes=n_classes,
            columns=self.predictors[columns],
            seeds=spawn_seeds(self.seed, len(self.predictors), COLUMN_FORESTS, number)[columns],
            n_trees=n_trees,
            max_features=max_features,
            bag=np.minimum(_BAG, most_rows / np.maximum(lessons.n_examples[columns], 1)),
            min_split=min_split,
            splitter=self.splitter,
        )
        with backend.stage("grow"):
            forest = backend.grow(bins, batch)
        with backend.stage("predict"):
            slopes, priors, losses = self._check(forest, batch, bins, columns, slopes)
        stage = ColumnForests(
            tuple(columns.tolist()),
            lessons.binning,
            forest,
            backend.to_device(slopes),
            backend.to_device(priors),
            backend.to_device(scales),
            lessons.unfilled,
        )
        stage.run(state, bins)
        return stage, losses

    def _check(
        self, forest: Forest, batch: Batch, bins: Array, columns: np.ndarray, slopes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Score out-of-bag predictions, and learn from them how far class shares can be trusted."""
        backend, truth = self.state.backend, self.truth[:, columns].T
        width = int(batch.n_classes.max())
        stride = 1
        if width > SPLIT_CLASSES:
            stride += len(self.checked) * int(self.n_levels.max()) // _CHECKED_SHARES
        forests, places = np.nonzero(~np.isnan(truth) & (np.arange(truth.shape[1]) % stride == 0))
        offsets = np.searchsorted(forests, np.arange(len(columns) + 1)).astype(np.int64)
        rows = backend.to_device(self.checked[places].astype(np.int32))
        answers = backend.to_host(
            backend.predict(forest, bins, rows, offsets, max(width, 1), batch)
        )
        priors = np.zeros((len(columns), width))

        def by_forest(terms: np.ndarray) -> np.ndarray:
            return np.bincount(forests, np.nan_to_num(terms), len(columns))

        if width:
            hits = np.arange(len(forests)), truth[forests, places].astype(np.int64)
            np.add.at(priors, (forests, hits[1]), 1.0)
            priors /= np.maximum(priors.sum(axis=1, keepdims=True), 1)
            leads = answers - priors[forests]
            gains = leads[hits] - _row_sums(leads * priors[forests])
            # Less a standard error, so that a column of noise falls back to its mode.
            gain = by_forest(gains) - np.sqrt(by_forest(gains**2))
            slopes = np.clip(gain / np.maximum(by_forest(_row_sums(leads**2)), 1e-300), 0, 1)
            answers[hits] -= 1
            losses = by_forest(_row_sums(answers**2))
        else:
            targets = backend.to_host(batch.targets[backend.to_device(forests), rows])
            losses = by_forest((answers[:, 0] - targets / TARGET_UNIT) ** 2)
        return slopes, priors, losses / np.maximum(by_forest(~np.isnan(answers[:, 0])), 1)


def _row_sums(terms: np.ndarray) -> np.ndarray:
    """Sum left to right, so that padding a row with zeros cannot change its last bit."""
    return np.cumsum(terms, axis=1)[:, -1]


class ColumnForestChoices(NamedTuple):
    predictors: np.ndarray  # (p, q), as `ColumnGrower` takes them
    n_passes: int


@dataclass(frozen=True)
class ColumnForestLearner(Learner):
    """Passes over all columns, for as long as their out-of-bag losses fall in the trial."""

    uses_copies = True

    n_trees: int
    max_iter: int

    def tune(self, trial: Trial) -> ColumnForestChoices:
        training = trial.training
        predictors = related_columns(training, training.layout.predictors, MAX_PREDICTORS)
        grower, before = ColumnGrower(training, predictors), None
        for number in range(self.max_iter):
            _, after = grower.grow_pass(training.to_model, few_trees(self.n_trees), number)
            trial.findings.by_pass.append(trial.at_hidden(trial.state.filled))
            if before is not None:
                fall = np.mean(2 * (before - after) / np.maximum(before + after, 1e-300))
                if fall < _LEAST_GAIN:
                    break
            n_passes = trial.findings.n_iter = number + 1
            before = after
        return ColumnForestChoices(predictors, n_passes)

    def fit(self, training: Training, choices: ColumnForestChoices) -> list[Stage]:
        state, grower, stages = training.state, ColumnGrower(training, choices.predictors), []
        state.estimates[COLUMNWISE] = state.filled
        for number in range(choices.n_passes):
            logger.info("Column forests: pass %d of %d", number + 1, choices.n_passes)
            if number < choices.n_passes - 1:
                stages += grower.grow_pass(state.has_gaps, few_trees(self.n_trees), number)[0]
            else:
                stages += grower.grow_pass(training.to_model, self.n_trees, number)[0]
        return stages


@dataclass(frozen=True)
class CategoryStartLearner(Learner):
    """Start categories from trees that never split on them.

    Proximities would lock the rough fix in: a gap set to the mode lands among rows that hold it.
    """

    uses_copies = True

    n_trees: int

    def tune(self, trial: Trial) -> None:
        self._grow(trial.training, few_trees(self.n_trees))

    def fit(self, training: Training, choices: None) -> list[Stage]:
        return self._grow(training, self.n_trees // 2 or 1)

    def _grow(self, training: Training, n_trees: int) -> list[Stage]:
        layout = training.layout
        categories = (layout.n_levels > 0) & ~layout.is_label
        wanted = training.to_model & categories
        if training.state.order is not None and not wanted.any():
            # A blend follows, and may have weighed this source in the trial.
            wanted = categories & (np.cumsum(categories) == 1)
        if not wanted.any():
            return []
        informing = layout.predictors & ~layout.is_label
        grower = ColumnGrower(training, related_columns(training, informing, MAX_PREDICTORS))
        passes = (grower.grow_pass(wanted, n_trees, number) for number in range(CATEGORY_PASSES))
        return [stage for stages, _ in passes for stage in stages]
