"""One forest for each column, predicting it from the others, all grown in one batch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import SPLIT_CLASSES, TARGET_UNIT, Array, Batch, Forest, Splitter
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage, few_trees
from gpuimpute.imputation.stages.linear import LINEAR, LinearLearner
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.models.binning import Binning, fit_binning
from gpuimpute.models.forest import class_codes, fixed_point, make_batch, queries
from gpuimpute.progress import logger
from gpuimpute.seeds import COLUMN_FORESTS, spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import stored

COLUMNWISE = Source("columnwise", usual_weight=0.55)
MAX_PREDICTORS = 63  # with the linear model, four vectors of 16
EVEN_BINS = 0.5  # squared error is made in the tails, which bins of equal counts would blur
_CHECKED_ROWS = 1000  # whose out-of-bag predictions are scored
_ROWS_IN_A_PASS = 2**25  # drawn by all trees together: it bounds the time and the model's size
_CHECKED_SHARES = 2**17  # fewer rows are scored where a column has very many levels
_ANSWER_BYTES = {"cpu": 2**23, "cuda": 2**30}  # held at once; enough to keep the device busy
_LEAST_GAIN = 0.03  # in out-of-bag loss, for another pass to be worth its time
CATEGORY_PASSES = 2
_BAG = 0.7
_GOOD_LINEAR = 0.7  # the share of a column's variance that it explains


@stored("column forests")
@dataclass(frozen=True)
class ColumnForests(Stage):
    """Forests for numeric columns, or for categorical ones."""

    needs, provides = (ROUGH,), (COLUMNWISE,)

    columns: tuple[int, ...]
    binning: Binning  # of the current fill and, beside it, the linear estimates if there are any
    forest: Forest
    # (F,) float64. For a number, the multiple of the linear estimate that the trees add to.
    # For a category, the weight of the trees' class shares against `priors`.
    slopes: Array
    priors: Array  # (F, most levels) float64; no columns for numbers

    def run(self, state: FillState, bins: Array | None = None) -> None:
        backend, xp = state.backend, state.backend.xp
        bins = _bin(state, self.binning) if bins is None else bins
        with backend.stage("predict"):
            columns = backend.to_device(np.array(self.columns))
            fills = xp.full(state.values.shape, np.nan)
            width = max(1, self.priors.shape[1])
            step = max(
                1, min(backend.budget, _ANSWER_BYTES[backend.name]) // (32 * width * len(columns))
            )
            for first in range(0, len(bins), step):
                wanted = state.gaps[first : first + step][:, columns].T
                rows, offsets = queries(backend, wanted)
                rows, forests = rows + np.int32(first), xp.nonzero(wanted)[0]
                answers = backend.predict(self.forest, bins, rows, offsets, width)
                slopes = self.slopes[forests]
                if self.priors.shape[1]:
                    shares = (answers - self.priors[forests]) * slopes[:, None] + self.priors[
                        forests
                    ]
                    best = xp.where(xp.isnan(shares), 0.0, shares).argmax(axis=1)
                    found = xp.where(xp.isnan(answers[:, 0]), np.nan, best)
                else:
                    found = 2 * answers[:, 0] + slopes * _linear(state)[rows, columns[forests]]
                fills[rows, columns[forests]] = found
            state.offer(COLUMNWISE, fills)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p, n_forests = len(layout.n_levels), len(self.columns)
        checks.check_positions(self.columns, p, "columns of the forests")
        checks.require(n_forests, "number of forests")
        width, n_features = (
            int(layout.n_levels[list(self.columns)].max()),
            p + p * (LINEAR in sources),
        )
        checks.check_binning(self.binning, n_features)
        checks.check_finite(self.slopes, (n_forests,), "slopes")
        checks.check_finite(self.priors, (n_forests, width), "priors")
        checks.check_forest(self.forest, n_forests, n_features)
        checks.check_leaves(self.forest, width)


def _linear(state: FillState) -> Array:
    return state.estimates.get(LINEAR, state.filled)


def _features(state: FillState) -> Array:
    if LINEAR not in state.estimates:
        return state.filled
    return state.backend.xp.concatenate([state.filled, state.estimates[LINEAR]], axis=1)


def _bin(state: FillState, binning: Binning) -> Array:
    return binning(state.backend, state.backend.xp.ascontiguousarray(_features(state)))


class ColumnGrower:
    """Grows passes of forests on one table.

    `predictors` is (p, q): the columns that each column's trees may split on, padded with -1.
    """

    def __init__(
        self, state: FillState, predictors: np.ndarray, splitter: Splitter = "random"
    ) -> None:
        self.state, self.seed, self.splitter = state, state.seed, splitter
        backend, n_levels = state.backend, state.layout.n_levels
        self.n_observed = backend.to_host((~state.gaps).sum(axis=0))
        self.n_levels, self.predictors = n_levels, predictors
        self.checked = np.unique(np.linspace(0, len(state.values) - 1, _CHECKED_ROWS).astype(int))
        self.truth = backend.to_host(state.values[backend.to_device(self.checked)])
        self.explained = np.zeros(len(n_levels))
        if LINEAR in state.estimates:
            self.n_levels = np.concatenate([n_levels, np.zeros_like(n_levels)])
            self.explained = self._explained_by_linear()
            # A weak linear model has partly memorised the rows, and would crowd out better splits.
            offered = (self.explained > _GOOD_LINEAR) | (n_levels > 0)
            helpers = np.where(offered, len(n_levels) + np.arange(len(n_levels)), -1)
            self.predictors = -np.sort(-np.column_stack([helpers, predictors]), axis=1)
        self.binning = fit_binning(backend, _features(state), self.n_levels, EVEN_BINS)

    def _explained_by_linear(self) -> np.ndarray:
        backend = self.state.backend
        helper = backend.to_host(self.state.estimates[LINEAR][backend.to_device(self.checked)])
        counts = np.maximum((~np.isnan(self.truth)).sum(axis=0), 1)
        spread = np.nansum((self.truth - np.nansum(self.truth, axis=0) / counts) ** 2, axis=0)
        missed = np.nansum((self.truth - helper) ** 2, axis=0)
        return np.clip(1 - missed / np.maximum(spread, 1e-300), 0, 1)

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
        chosen, bins = backend.to_device(columns), _bin(state, self.binning)
        targets, slopes = (
            state.values[:, chosen],
            np.where(explained > _GOOD_LINEAR, explained, 0.0),
        )
        if n_classes.any():
            targets, share, min_split = class_codes(backend, targets.T), 0.6, 8
        else:
            # The trees learn what the linear model misses, halved to stay within [-1, 1].
            missed = targets - _linear(state)[:, chosen] * backend.to_device(slopes)
            targets, share, min_split = fixed_point(backend, missed.T / 2), 0.7, 5
        n_predictors = (self.predictors[columns] >= 0).sum(axis=1)
        max_features = np.ceil(share * n_predictors)
        if self.splitter == "best":  # Breiman's settings
            max_features = np.sqrt(n_predictors) if n_classes.any() else n_predictors / 3
            min_split = 2 if n_classes.any() else 6
        most_rows = max(_ROWS_IN_A_PASS / (n_trees * len(self.predictors)), 100)
        batch = make_batch(
            backend,
            n_levels=self.n_levels,
            targets=targets,
            weights=~state.gaps[:, chosen].T,
            n_classes=n_classes,
            columns=self.predictors[columns],
            seeds=spawn_seeds(self.seed, len(self.predictors), COLUMN_FORESTS, number)[columns],
            n_trees=n_trees,
            max_features=max_features,
            bag=np.minimum(_BAG, most_rows / np.maximum(self.n_observed[columns], 1)),
            min_split=min_split,
            splitter=self.splitter,
        )
        with backend.stage("grow"):
            forest = backend.grow(bins, batch)
        with backend.stage("predict"):
            slopes, priors, losses = self._check(forest, batch, bins, columns, slopes)
        stage = ColumnForests(
            tuple(columns.tolist()),
            self.binning,
            forest,
            backend.to_device(slopes),
            backend.to_device(priors),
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


@dataclass
class ColumnForestLearner(Learner):
    """Passes over all columns, for as long as their out-of-bag losses fall in the trial."""

    linear: LinearLearner
    n_trees: int
    max_iter: int

    def rehearse(self, trial: Trial) -> None:
        self.predictors = self.linear.related_columns(trial.state, MAX_PREDICTORS)
        grower, before = ColumnGrower(trial.state, self.predictors), None
        for number in range(self.max_iter):
            _, after = grower.grow_pass(trial.state.to_model, few_trees(self.n_trees), number)
            trial.by_pass.append(trial.at_hidden(trial.state.filled))
            if before is not None:
                fall = np.mean(2 * (before - after) / np.maximum(before + after, 1e-300))
                if fall < _LEAST_GAIN:
                    break
            self.n_passes = trial.n_iter = number + 1
            before = after

    def fit(self, state: FillState) -> list[Stage]:
        grower, stages = ColumnGrower(state, self.predictors), []
        state.estimates[COLUMNWISE] = state.filled
        for number in range(self.n_passes):
            logger.info("Column forests: pass %d of %d", number + 1, self.n_passes)
            if number < self.n_passes - 1:
                stages += grower.grow_pass(state.has_gaps, few_trees(self.n_trees), number)[0]
            else:
                stages += grower.grow_pass(state.to_model, self.n_trees, number)[0]
        return stages


@dataclass
class CategoryStartLearner(Learner):
    """Start categories from trees that never split on them.

    Proximities would lock the rough fix in: a gap set to the mode lands among rows that hold it.
    """

    linear: LinearLearner
    n_trees: int

    def rehearse(self, trial: Trial) -> None:
        self._grow(trial.state, few_trees(self.n_trees))

    def fit(self, state: FillState) -> list[Stage]:
        return self._grow(state, self.n_trees // 2 or 1)

    def _grow(self, state: FillState, n_trees: int) -> list[Stage]:
        wanted = state.to_model & (state.layout.n_levels > 0) & ~state.layout.is_label
        if not wanted.any():
            return []
        grower = ColumnGrower(state, self.linear.related_columns(state, MAX_PREDICTORS))
        passes = (grower.grow_pass(wanted, n_trees, number) for number in range(CATEGORY_PASSES))
        return [stage for stages, _ in passes for stage in stages]
