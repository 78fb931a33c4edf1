"""Passes of proximity imputation: grow a forest on the current fill, and refill from its leaves.

Two rows are close when they share a leaf in many trees (Breiman and Cutler). A gap is filled from
the closest rows that have a value there, which are its donors (Ishioka 2014).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuimpute.backend.types import Array, Batch, Forest, LeafIndex, Splitter
from gpuimpute.imputation.scoring.trial import N_FOLDS, Trial
from gpuimpute.imputation.stages.base import Learner, Stage, few_trees
from gpuimpute.imputation.stages.forest_growing import CATEGORY_PASSES, ColumnGrower
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.binning import EVEN_BINS, Binning, fit_binning
from gpuimpute.models.cuml import grow_cuml
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.progress import logger
from gpuimpute.proximity.fill import Rule, fill_from_donors, index_donors
from gpuimpute.seeds import PROXIMITY, spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import stored

DONORS = Source("proximity", usual_weight=0.2, cost=2.0, serves_all_columns=True)
_LABEL_TREES = 200  # One forest is cheap, so a label gets enough trees for a steady vote.


@dataclass(frozen=True)
class ProximitySettings:
    """How a pass grows its forest and fills from it."""

    rule: Rule
    splitter: Splitter = "random"
    min_leaf: int | None = None  # None: 3 for random splits; R's 1, or 5 for a numeric label
    synthetic: str = "marginal"
    out_of_bag: bool = False
    cuml: bool = False
    # Random splits are chosen on about this many rows. All rows are still donors.
    rows_a_tree: int | None = None


@stored("proximity pass")
@dataclass(frozen=True)
class ProximityPass:
    forest: Forest
    index: LeafIndex


@stored("proximity fill")
@dataclass(frozen=True)
class ProximityFill(Stage):
    """Passes that take their donors from the fitted rows."""

    needs, provides = (ROUGH,), (DONORS,)

    donors: Array  # (n, p) float64: the fitted rows, with their gaps
    binning: Binning
    rule: Rule
    passes: tuple[ProximityPass, ...]
    skipped: int | None  # the label's column, which a forest predicts instead

    @property
    def n_trees(self) -> int:
        return max(one.forest.n_trees for one in self.passes)

    def run(self, state: FillState) -> None:
        for one in self.passes:
            bins = self.binning(state.backend, state.filled)
            with state.backend.stage("apply"):
                leaves = state.backend.apply(one.forest, bins)
            self.refill(state, leaves, one.index)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p, rule = len(layout.n_levels), self.rule
        checks.check_array(self.donors, np.float64, (None, p), "donors")
        checks.require(len(self.donors) and not np.isinf(self.donors).any(), "donors")
        checks.check_codes(self.donors, layout.n_levels, "levels of donors")
        checks.check_binning(self.binning, p)
        checks.check_positions([] if self.skipped is None else [self.skipped], p, "label")
        checks.check_type(rule, Rule)
        checks.require(type(rule.by_size) is type(rule.mean_vote) is bool, "rule")
        checks.check_whole(
            1 if rule.n_neighbors is None else rule.n_neighbors, 1, 2**63 - 1, "n_neighbors"
        )
        checks.check_type(self.passes, tuple)
        checks.require(self.passes, "number of passes")
        for one in self.passes:
            checks.check_type(one, ProximityPass)
            checks.check_forest(one.forest, 1, p)
            checks.check_leaf_index(one.index, one.forest, len(self.donors))

    def refill(self, state: FillState, leaves: Array, index: LeafIndex) -> None:
        """Fill the gaps of rows that fell into the (trees, n) `leaves`."""
        n_levels = state.layout.n_levels
        columns = np.arange(len(n_levels)) != self.skipped
        columns[state.layout.restricted] = False  # A proximity would draw on a barred predictor.
        wanted = state.gaps & state.backend.to_device(columns)
        fills = fill_from_donors(
            state.backend, leaves, index, self.donors, n_levels, wanted, self.rule
        )
        state.offer(DONORS, fills)


class ProximityGrower:
    """Grows passes on one table.

    With a `label` column, the forests predict it. Without one, they tell the real rows from
    synthetic ones.
    """

    def __init__(self, training: Training, settings: ProximitySettings, label: int | None) -> None:
        state, layout = training.state, training.layout
        self.state, self.settings, self.label, self.seed = state, settings, label, training.seed
        self.columns = np.flatnonzero(layout.predictors & (np.arange(layout.n_columns) != label))
        self.binning = fit_binning(state.backend, state.values, layout.n_levels, EVEN_BINS)

    def stage(self, passes: list[ProximityPass]) -> ProximityFill:
        donors, rule = self.state.values, self.settings.rule
        return ProximityFill(donors, self.binning, rule, tuple(passes), skipped=self.label)

    def grow_pass(self, n_trees: int, number: int) -> ProximityPass:
        """Grow a forest on the current fill, and refill the table from its leaves."""
        state, backend, settings = self.state, self.state.backend, self.settings
        forest_seed, synthetic_seed = spawn_seeds(self.seed, 2, PROXIMITY, number).tolist()
        bins = self.binning(backend, state.filled)
        if self.label is None:
            grown_on = backend.xp.concatenate([bins, self._synthetic(bins, synthetic_seed)])
            n_classes, target = 2, backend.xp.arange(len(grown_on)) // len(bins)
        else:
            grown_on, n_classes = bins, int(state.layout.n_levels[self.label])
            encode = class_codes if n_classes else fixed_point
            target = encode(backend, state.filled[:, self.label])

        batch = self._batch(target, n_classes, n_trees, forest_seed)
        with backend.stage("grow"):
            if settings.cuml and len(self.columns):
                forest = self._grow_with_cuml(grown_on, target, batch)
            else:
                forest = backend.grow(grown_on, batch)
        with backend.stage("apply"):
            leaves = backend.apply(forest, bins, batch if settings.out_of_bag else None)
        index = index_donors(backend, forest, leaves, settings.rule)
        self.stage([]).refill(state, leaves, index)
        return ProximityPass(forest, index)

    def _batch(self, target: Array, n_classes: int, n_trees: int, seed: int) -> Batch:
        """Describe the forest of one pass. Only which rows share a leaf matters, not its values."""
        settings, n_columns = self.settings, len(self.columns)
        # These are the defaults of R's randomForest.
        max_features, min_leaf = (math.isqrt(n_columns), 1) if n_classes else (n_columns // 3, 5)
        bag: Literal["bootstrap"] | float = "bootstrap"
        if settings.splitter == "random":
            min_leaf = 3
            if self.label is None:
                # Choosing among more columns would find the synthetic rows sooner, and leave the
                # real ones in a few large leaves.
                max_features = 1
            if not settings.out_of_bag:
                # Each tree takes this share of the rows, without replacement.
                n_rows = len(self.state.values)
                bag = min(1.0, (settings.rows_a_tree or n_rows) / n_rows)
        return make_batch(
            self.state.backend,
            n_levels=self.state.layout.n_levels,
            targets=target,
            n_classes=n_classes,
            columns=self.columns if n_columns else np.array([-1]),  # -1 stands for no column.
            seeds=[seed],
            n_trees=n_trees,
            max_features=max_features,
            bag=bag,
            min_leaf=settings.min_leaf or min_leaf,
            splitter=settings.splitter,
            content="nothing",
        )

    def _grow_with_cuml(self, bins: Array, target: Array, batch: Batch) -> Forest:
        """cuML takes no list of columns, so the others are made constant, and more are tried."""
        backend, n_columns = self.state.backend, bins.shape[1]
        is_allowed = np.isin(np.arange(n_columns), self.columns).astype(np.uint8)
        return grow_cuml(
            backend,
            bins * backend.to_device(is_allowed),
            target,
            int(batch.n_classes[0]),
            n_trees=batch.n_trees,
            max_features=math.ceil(batch.max_features[0] * n_columns / len(self.columns)),
            min_leaf=int(batch.min_leaf[0]),
            seed=int(batch.seeds[0]),
        )

    def _synthetic(self, bins: Array, seed: int) -> Array:
        """Rows with the real columns' ranges, or their distributions, but no dependence."""
        backend, xp, layout = self.state.backend, self.state.backend.xp, self.state.layout
        n_rows, n_columns = bins.shape
        with backend.stage("synthetic rows"):
            draws = backend.random_words((n_rows, n_columns), seed)
            if self.settings.synthetic == "marginal":
                return bins[draws * n_rows >> 32, xp.arange(n_columns)]
            # A level owns the unit interval around its code.
            margin = np.where(layout.n_levels > 0, 0.5, 0.0)
            sides = backend.to_device((layout.highs - layout.lows + 2 * margin) / 2**32)
            points = draws * sides + backend.to_device(layout.lows - margin)
        return self.binning(backend, points)


@dataclass(frozen=True)
class OnePassLearner(Learner):
    """One pass without a label, as a source for a blend."""

    usual_work = 10

    settings: ProximitySettings
    n_trees: int
    always: bool = False  # The pass is made even if the blend gives it no weight.

    def tune(self, trial: Trial) -> None:
        ProximityGrower(trial.training, self.settings, None).grow_pass(max(self.n_trees // 2, 1), 0)

    def fit(self, training: Training, choices: None) -> list[Stage]:
        if not (self.always or training.columns_for(DONORS).any()):
            return []
        logger.info("Proximity forest")
        grower = ProximityGrower(training, self.settings, None)
        return [grower.stage([grower.grow_pass(self.n_trees, 0)])]


@dataclass(frozen=True)
class PassesLearner(Learner):
    """Passes one after another. A label's own gaps are filled by a forest, not by proximity."""

    usual_work = 150

    settings: ProximitySettings
    n_trees: int
    n_passes: int
    early_stopping: bool = False  # the trial chooses the passes, and early ones have few trees
    label_trees: int = _LABEL_TREES

    def tune(self, trial: Trial) -> int:
        """Return the number of passes to make."""
        state, training, findings = trial.state, trial.training, trial.findings
        grower, by_pass = ProximityGrower(training, self.settings, state.layout.label), []
        for number in range(self.n_passes):
            if state.layout.label is not None:
                _predict_labels(training, few_trees(self.label_trees), number)
            grower.grow_pass(few_trees(self.n_trees), number)
            by_pass.append(trial.at_hidden(state.filled))
        # Find the best pass without each fold of hidden cells in turn, and last with all of them.
        losses = map(trial.relative_losses, by_pass)
        within_fold = np.array([np.bincount(trial.folds, loss, N_FOLDS + 1) for loss in losses])
        without_fold = within_fold.sum(axis=1, keepdims=True) - within_fold
        best = without_fold.argmin(axis=0)
        if not self.early_stopping:
            best[:] = self.n_passes - 1
        trial.set_fills(np.array(by_pass)[best[trial.folds], np.arange(len(trial.folds))])
        for column, is_label in enumerate(state.layout.is_label):
            findings.methods[column] = "forest" if is_label else "proximity"
        findings.by_pass, findings.n_iter = by_pass, int(best[-1]) + 1
        return findings.n_iter

    def fit(self, training: Training, choices: int) -> list[Stage]:
        state, n_passes = training.state, choices
        grower, passes = ProximityGrower(training, self.settings, state.layout.label), []
        for number in range(n_passes):
            if (state.has_gaps & state.layout.is_label).any():
                _predict_labels(training, self.label_trees, number)
            logger.info("Proximity forest: pass %d of %d", number + 1, n_passes)
            early = self.early_stopping and number < n_passes - 1
            passes.append(
                grower.grow_pass(few_trees(self.n_trees) if early else self.n_trees, number)
            )
            if not training.for_new_rows:
                passes.clear()
        stages: list[Stage] = [grower.stage(passes)]
        if (training.to_model & state.layout.is_label).any():
            stages += _predict_labels(training, self.label_trees, n_passes)
        return stages


def _predict_labels(training: Training, n_trees: int, number: int) -> list[Stage]:
    """Fill the label's gaps from a forest that is grown on the labelled rows."""
    layout = training.layout
    columns = np.append(np.flatnonzero(layout.predictors & ~layout.is_label), -1)
    predictors = np.broadcast_to(columns, (len(layout.is_label), len(columns)))
    grower = ColumnGrower(training, predictors, splitter="best")
    return grower.grow_pass(layout.is_label, n_trees, CATEGORY_PASSES + number)[0]
