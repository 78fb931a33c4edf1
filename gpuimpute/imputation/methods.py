"""The methods, as sequences of stages.

Each first makes a trial run on a sample with some cells hidden, to choose its settings and measure
its error, then the real run on every observed cell. `keep_model=False` skips what only new rows
would need, and changes no fill.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from gpuimpute.imputation.scoring.trial import N_FOLDS, Trial, start_trial
from gpuimpute.imputation.stages.base import Stage, Work, logger
from gpuimpute.imputation.stages.blend import describe_blend, fit_blend
from gpuimpute.imputation.stages.column_forests import MAX_PREDICTORS, ColumnGrower
from gpuimpute.imputation.stages.linear import choose_predictors, fit_helper
from gpuimpute.imputation.stages.proximity import ProximityGrower, Recipe
from gpuimpute.imputation.stages.rough import fit_rough

_LEAST_GAIN = 0.03  # in out-of-bag loss, for another column-wise pass to be worth its time
_CATEGORY_PASSES = 2
_LABEL_TREES = 200


@dataclass
class Outcome:
    """A fitted method. Errors are (p,), in encoded units; NaN where nothing could be hidden."""

    stages: list[Stage]
    methods: list[str]
    n_iter: int
    errors: np.ndarray
    baseline_errors: np.ndarray
    history: list[float] = field(default_factory=list)  # relative held-out loss after each pass


def _scored(
    stages: list[Stage], methods: list[str], n_iter: int, trial: Trial, fills: np.ndarray
) -> Outcome:
    rough = trial.at_hidden(trial.work.estimates["rough"])
    fills = np.where(trial.at_hidden(trial.work.finish()[1]), rough, fills)
    return Outcome(stages, methods, n_iter, trial.errors(fills), trial.errors(rough))


def _history(trial: Trial, by_pass: list[np.ndarray]) -> list[float]:
    rough = trial.relative_losses(trial.at_hidden(trial.work.estimates["rough"])).sum()
    return [1.0] + [trial.relative_losses(fills).sum() / (rough or np.nan) for fills in by_pass]


def _with_gaps(work: Work) -> np.ndarray:
    return work.backend.to_host(work.gaps.any(axis=0))


def _early(n_trees: int) -> int:
    """Trees in a trial, or in a pass that only prepares the next."""
    return max(n_trees // 4, min(n_trees, 8))


def rough_method(work: Work, seed: int) -> Outcome:
    trial = start_trial(work, seed)
    fit_rough(trial.work)
    methods = ["rough"] * len(work.layout.n_levels)
    return _scored([fit_rough(work)], methods, 1, trial, trial.at_hidden(trial.work.current))


def blended_method(
    work: Work, seed: int, keep_model: bool, n_trees: int, max_iter: int, recipe: Recipe | None
) -> Outcome:
    """The helper, passes of column forests, a proximity pass given a `recipe`, and their blend."""
    layout, every = work.layout, np.ones(len(work.layout.n_levels), bool)
    logger.info("Trying the methods on hidden cells")
    trial = start_trial(work, seed)
    fit_rough(trial.work)
    helper = fit_helper(trial.work, layout.predictors, seed)
    predictors = choose_predictors(trial.work, helper, layout.predictors, MAX_PREDICTORS)
    grower = ColumnGrower(trial.work, predictors, seed)
    n_iter, previous, by_pass = 0, None, []
    while n_iter < max_iter:
        _, losses = grower.grow_pass(every, _early(n_trees), n_iter)
        by_pass.append(trial.at_hidden(trial.work.current))
        if previous is not None and _gain(previous, losses) < _LEAST_GAIN:
            break
        n_iter, previous = n_iter + 1, losses
    sources: tuple[str, ...] = ("columnwise", "helper", "mean")
    if recipe is not None:
        ProximityGrower(trial.work, recipe, None, seed).grow_pass(n_trees // 2 or 1, 0)
        sources += ("proximity",)
    blend, fills = fit_blend(trial, sources)

    stages: list[Stage] = [fit_rough(work), fit_helper(work, layout.predictors, seed)]
    grower, with_gaps = ColumnGrower(work, predictors, seed), _with_gaps(work)
    work.estimates["columnwise"] = work.current
    for number in range(n_iter):
        logger.info("Column forests: pass %d of %d", number + 1, n_iter)
        last = number == n_iter - 1
        wanted = every if last and keep_model else with_gaps
        stages += grower.grow_pass(wanted, n_trees if last else _early(n_trees), number)[0]
    if recipe is not None:
        logger.info("Proximity forest")
        proximity = ProximityGrower(work, recipe, None, seed)
        stages.append(proximity.stage([proximity.grow_pass(n_trees, 0)]))
    blend.run(work)

    weights = work.backend.to_host(blend.weights).T
    methods = [
        describe_blend(sources, *pair) for pair in zip(weights, layout.n_levels, strict=True)
    ]
    outcome = _scored([*stages, blend], methods, n_iter, trial, fills)
    outcome.history = _history(trial, by_pass)
    return outcome


def _gain(before: np.ndarray, after: np.ndarray) -> float:
    """The share by which the columns' losses fell, on average."""
    return float(np.mean(2 * (before - after) / np.maximum(before + after, 1e-300)))


class _ProximityRun:
    """The stages of the proximity method on one table, with or without a label."""

    def __init__(self, work: Work, recipe: Recipe, seed: int) -> None:
        self.work, self.seed, self.label = work, seed, work.layout.label
        self.is_label = np.arange(len(work.layout.n_levels)) == self.label
        self.informing = work.layout.predictors & ~self.is_label
        self.stages: list[Stage] = [fit_rough(work)]
        self.grower = ProximityGrower(work, recipe, self.label, seed)

    def start(self, n_trees: int, wanted: np.ndarray) -> None:
        """Improve on the rough fix, which proximities tend to lock in: a gap set to the mode is
        routed as the mode. Categories start from trees that never split on them."""
        helper = fit_helper(self.work, self.informing, self.seed)
        self.stages.append(helper)
        wanted = wanted & (self.work.layout.n_levels > 0) & ~self.is_label
        if wanted.any():
            predictors = choose_predictors(self.work, helper, self.informing, MAX_PREDICTORS)
            forests = ColumnGrower(self.work, predictors, self.seed)
            for number in range(_CATEGORY_PASSES):
                self.stages += forests.grow_pass(wanted, n_trees, number)[0]

    def predict_labels(self, n_trees: int, number: int) -> list[Stage]:
        """Fill the label's gaps from a forest grown on the labelled rows."""
        columns = np.append(np.flatnonzero(self.informing), -1)
        predictors = np.broadcast_to(columns, (len(self.is_label), len(columns)))
        forests = ColumnGrower(self.work, predictors, self.seed, splitter="best")
        return list(forests.grow_pass(self.is_label, n_trees, _CATEGORY_PASSES + number)[0])


def proximity_method(
    work: Work,
    seed: int,
    keep_model: bool,
    recipe: Recipe,
    n_trees: int,
    max_iter: int,
    early_stopping: bool,
) -> Outcome:
    """The helper's start, then as many proximity passes as hidden cells favour."""
    logger.info("Trying passes on hidden cells")
    trial, n_columns = start_trial(work, seed), len(work.layout.n_levels)
    run = _ProximityRun(trial.work, recipe, seed)
    run.start(_early(n_trees), np.ones(n_columns, bool))
    by_pass = []
    for number in range(max_iter):
        if run.label is not None:
            run.predict_labels(_early(_LABEL_TREES), number)
        run.grower.grow_pass(_early(n_trees), number)
        by_pass.append(trial.at_hidden(trial.work.current))
    choices = _best_passes(trial, by_pass) if early_stopping else np.full(N_FOLDS + 1, max_iter - 1)
    fills = np.array(by_pass)[choices[trial.folds], np.arange(len(trial.folds))]

    n_iter, run = int(choices[-1]) + 1, _ProximityRun(work, recipe, seed)
    run.start(n_trees // 2 or 1, _with_gaps(work) | keep_model)
    sizes = [_early(n_trees) if early_stopping else n_trees] * (n_iter - 1) + [n_trees]
    _run_passes(run, sizes, _LABEL_TREES, keep_model)
    methods = ["forest" if is_label else "proximity" for is_label in run.is_label]
    outcome = _scored(run.stages, methods, n_iter, trial, fills)
    outcome.history = _history(trial, by_pass)
    return outcome


def _best_passes(trial: Trial, by_pass: list[np.ndarray]) -> np.ndarray:
    """The best pass without each fold of hidden cells in turn, then with all of them."""
    losses = [trial.relative_losses(fills) for fills in by_pass]
    by_fold = np.array([np.bincount(trial.folds, loss, N_FOLDS + 1) for loss in losses])
    return (by_fold.sum(axis=1, keepdims=True) - by_fold).argmin(axis=0)


def _run_passes(run: _ProximityRun, sizes: list[int], label_trees: int, keep_model: bool) -> None:
    lacks_labels = bool((_with_gaps(run.work) & run.is_label).any())
    passes = []
    for number, n_trees in enumerate(sizes):
        if lacks_labels:
            run.predict_labels(label_trees, number)
        logger.info("Proximity forest: pass %d of %d", number + 1, len(sizes))
        passes.append(run.grower.grow_pass(n_trees, number))
        if not keep_model:
            passes.clear()
    run.stages.append(run.grower.stage(passes))
    if lacks_labels or (keep_model and run.label is not None):
        run.stages += run.predict_labels(label_trees, len(sizes))


def published_method(
    work: Work, seed: int, keep_model: bool, recipe: Recipe, n_trees: int, n_iter: int
) -> Outcome:
    """Proximity passes from the rough fix, as published: nothing is hidden."""
    run = _ProximityRun(work, recipe, seed)
    _run_passes(run, [n_trees] * n_iter, n_trees, keep_model)
    unknown = np.full(len(run.is_label), np.nan)
    return Outcome(run.stages, ["proximity"] * len(unknown), n_iter, unknown, unknown)
