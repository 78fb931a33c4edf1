"""Gradient boosting for each column, on the table as it is, gaps and all.

Each round adds a few shallow trees that are fitted to what the earlier rounds missed. A number
starts from its best hint. A category of few levels is boosted as the indicators of its levels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.types import Array, Forest, Splitter
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.features import (
    MAX_PREDICTORS,
    TreeInputs,
    bin_features,
    check_features,
)
from gpuimpute.imputation.stages.linear import LINEAR, related_columns
from gpuimpute.imputation.state import FEW_LEVELS, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.binning import Binning
from gpuimpute.models.forest import fixed_point, make_batch, queries
from gpuimpute.progress import logger
from gpuimpute.seeds import BOOSTING, spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import stored

BOOSTED = Source("boosted", usual_weight=0.3)
_ROUNDS, _TREES, _RATE = 16, 4, 0.4
_DEPTH, _LEAF_ROWS, _BAG = 7, 10, 0.6
_PATIENCE, _LEAST_GAIN = 2, 0.003
_FEWEST_GAPS = 20
_ROWS_A_TREE = 2**15
_SCORES = 2**24  # outputs times rows


@stored("boosting round")
@dataclass(frozen=True)
class Round:
    outputs: tuple[int, ...]  # that it has a forest for
    forest: Forest


@stored("boosted trees")
@dataclass(frozen=True)
class BoostedTrees(Stage):
    """An output is a numeric column, or one level of a category other than its mode."""

    needs, provides = (LINEAR,), (BOOSTED,)

    columns: tuple[int, ...]  # of each output
    levels: tuple[int, ...]  # 0 for a number
    # (outputs,) float64 each: an output is offset + slope * start + step * the sum of its forests.
    offsets: Array
    slopes: Array
    steps: Array
    binning: Binning
    unfilled: tuple[int, ...]
    rounds: tuple[Round, ...]

    def run(self, state: FillState) -> None:
        backend = state.backend
        bins = bin_features(state, self.binning, self.unfilled)
        with backend.stage("predict"):
            scores = self.first_scores(state, state.start, state.gaps)
            for one in self.rounds:
                scores.add(one, bins, self.steps)
            self.offer(state, scores)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        n_features, n_outputs = (
            check_features(self.binning, self.unfilled, layout, sources),
            len(self.columns),
        )
        for column, level in zip(self.columns, self.levels, strict=True):
            checks.check_whole(column, 0, len(layout.n_levels) - 1, "boosted columns")
            n_levels = int(layout.n_levels[column])
            checks.require(not n_levels or layout.few_levels[column], "boosted columns")
            checks.check_whole(level, min(n_levels, 1), max(n_levels - 1, 0), "boosted levels")
        for numbers in (self.offsets, self.slopes, self.steps):
            checks.check_finite(numbers, (n_outputs,), "scales of boosting")
        checks.check_type(self.rounds, tuple)
        for one in self.rounds:
            checks.check_type(one, Round)
            checks.check_positions(one.outputs, n_outputs, "outputs of a round")
            checks.require(list(one.outputs) == sorted(one.outputs), "outputs of a round")
            checks.check_forest(one.forest, len(one.outputs), n_features)
            checks.check_leaves(one.forest, 0)

    def first_scores(self, state: FillState, start: Array, cells: Array) -> _Scores:
        """The outputs before any round, in the (n, p) bool `cells`."""
        columns = state.backend.to_device(np.array(self.columns, np.int64))
        scores = _Scores(state, cells[:, columns].T)
        outputs = scores.outputs
        scores.values = self.slopes[outputs] * start[scores.rows, columns[outputs]]
        scores.values += self.offsets[outputs]
        return scores

    def offer(self, state: FillState, scores: _Scores) -> None:
        """Leave `state.filled` as it is: later stages are better served by the forests' fills."""
        backend, xp = state.backend, state.backend.xp
        columns, levels = (
            backend.to_device(np.array(part, np.int64))[scores.outputs]
            for part in (self.columns, self.levels)
        )
        fills, number = state.filled.copy(), levels == 0
        fills[scores.rows[number], columns[number]] = scores.values[number]
        if any(self.levels):
            p, first = fills.shape[1], levels == 1
            cells = scores.rows.astype(np.int64) * p + columns
            known = xp.sort(cells[first])
            shares = xp.zeros((len(known), FEW_LEVELS))
            places = xp.searchsorted(known, cells[~number])
            shares[places, levels[~number]] = xp.clip(scores.values[~number], 0, 1)
            shares[:, 0] = 1.0
            for level in range(1, FEW_LEVELS):
                shares[:, 0] -= shares[:, level]
            state.offer_shares(BOOSTED, known // p, known % p, shares)
            fills[known // p, known % p] = shares.argmax(axis=1)
        state.estimates[BOOSTED] = xp.where(state.gaps, state.clip(fills), state.values)


class _Scores:
    """The running value of each output in some of the rows, output after output."""

    def __init__(self, state: FillState, wanted: Array) -> None:
        self.backend = state.backend
        self.rows, self.starts = queries(self.backend, wanted)
        self.outputs = self.backend.xp.nonzero(wanted)[0]
        self.values: Array = None

    def of(self, outputs: tuple[int, ...]) -> tuple[Array, np.ndarray]:
        """The places of some outputs' values, and where each output's begin among them."""
        sizes, chosen = np.diff(self.starts), np.zeros(len(self.starts) - 1, bool)
        chosen[list(outputs)] = True
        places = self.backend.xp.nonzero(self.backend.to_device(chosen)[self.outputs])[0]
        return places, np.concatenate([[0], np.cumsum(sizes[chosen])])

    def add(self, one: Round, bins: Array, steps: Array) -> None:
        places, starts = self.of(one.outputs)
        if starts[-1]:
            found = self.backend.predict(one.forest, bins, self.rows[places], starts, 1)[:, 0]
            found = self.backend.xp.where(self.backend.xp.isnan(found), 0.0, found)
            self.values[places] += found * steps[self.outputs[places]]


class _Booster:
    """Grows rounds on one table, for the columns in (p,) bool `wanted`."""

    def __init__(self, training: Training, predictors: np.ndarray, wanted: np.ndarray) -> None:
        state, self.seed = training.state, training.seed
        self.state, backend, layout = state, state.backend, state.layout
        xp = backend.xp
        n_gaps = backend.to_host(state.gaps.sum(axis=0))
        lessons = TreeInputs(training, n_gaps >= _FEWEST_GAPS)
        counts = np.where(layout.few_levels, layout.n_levels - 1, layout.n_levels == 0) * wanted
        self.columns = columns = np.repeat(np.arange(len(counts)), counts)
        self.is_level = layout.n_levels[columns] > 0
        ranks = np.arange(len(columns)) - (np.cumsum(counts) - counts)[columns]
        self.levels = (ranks + 1) * self.is_level
        self.lessons, self.predictors = lessons, lessons.columns(predictors)[columns]
        self.bins = lessons.bins()
        # Best splits take twice as long. They pay for levels, and for gaps that come together.
        pays = layout.few_levels.any() or training.links.n_blocks
        self.splitter: Splitter = "best" if pays else "random"

        on_device, levels = backend.to_device(columns), backend.to_device(self.levels)
        truth = lessons.truth[:, on_device]
        self.truth = xp.where(levels > 0, truth == levels, truth).T
        examples = lessons.examples[:, on_device]
        hits = backend.to_host((examples & (truth == levels)).sum(axis=0))
        priors = hits / np.maximum(lessons.n_examples[columns], 1)
        # A power of two that brings every residual within [-1, 1].
        self.scales = 2.0 ** np.ceil(np.log2(2 * (layout.highs - layout.lows)[columns] + 1e-300))
        self.empty = BoostedTrees(
            tuple(columns.tolist()),
            tuple(self.levels.tolist()),
            backend.to_device(np.where(self.is_level, priors, 0.0)),
            backend.to_device(np.where(self.is_level, 0.0, 1.0)),
            backend.to_device(self.scales * _RATE),
            lessons.binning,
            lessons.unfilled,
            (),
        )
        self.weights = xp.ascontiguousarray(examples.T).astype(np.int32)
        self.learned = self.empty.first_scores(state, lessons.start, lessons.examples)
        self.asked = self.empty.first_scores(state, state.start, state.gaps)

    def grow(self, outputs: np.ndarray, number: int, last: bool) -> Round:
        """Add a round for some outputs. After the `last`, no residual is needed."""
        backend, xp, learned = self.state.backend, self.state.backend.xp, self.learned
        with backend.stage("grow"):
            places, _ = learned.of(tuple(outputs.tolist()))
            own, rows, scores = (
                learned.outputs[places],
                learned.rows[places],
                learned.values[places],
            )
            # A probability that is past 0 or 1 on the right side needs no correction.
            scores = xp.where(backend.to_device(self.is_level)[own], xp.clip(scores, 0, 1), scores)
            missed = (self.truth[own, rows] - scores) / backend.to_device(self.scales)[own]
            targets = xp.zeros(self.weights.shape, np.int64)
            targets[own, rows] = fixed_point(backend, xp.clip(missed, -1, 1))
            n_examples = np.maximum(self.lessons.n_examples[self.columns[outputs]], 1)
            keys = self.columns[outputs] * FEW_LEVELS + self.levels[outputs]
            n_keys = FEW_LEVELS * self.state.values.shape[1]
            batch = make_batch(
                backend,
                n_levels=self.lessons.n_levels,
                targets=targets,
                target_of=outputs,
                weights=self.weights,
                weights_of=outputs,
                n_classes=0,
                columns=self.predictors[outputs],
                seeds=spawn_seeds(self.seed, n_keys, BOOSTING, number)[keys],
                n_trees=_TREES,
                max_features=self.predictors.shape[1],
                bag=np.minimum(_BAG, _ROWS_A_TREE / n_examples),
                min_leaf=_LEAF_ROWS,
                max_depth=_DEPTH,
                splitter=self.splitter,
            )
            one = Round(tuple(outputs.tolist()), backend.grow(self.bins, batch))
        with backend.stage("predict"):
            for scores in [self.asked] + [learned] * (not last):
                scores.add(one, self.bins, self.empty.steps)
        return one


@dataclass
class BoostingLearner(Learner):
    """Each output gets rounds for as long as they lower its error on the trial's hidden cells."""

    uses_copies = True

    def tune(self, trial: Trial) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        state, backend = trial.state, trial.state.backend
        predictors = related_columns(trial.training, state.layout.predictors, MAX_PREDICTORS)
        booster = _Booster(trial.training, predictors, trial.training.to_model)
        asked, n_outputs = booster.asked, len(booster.columns)
        # Find each output's hidden cells among its gaps.
        n_rows, sizes = (
            len(state.values),
            np.bincount(trial.columns, minlength=len(predictors)),
        )
        outputs = np.repeat(np.arange(n_outputs), sizes[booster.columns])
        cells = np.concatenate(
            [np.arange(0), *(np.flatnonzero(trial.columns == j) for j in booster.columns)]
        )
        places = backend.xp.searchsorted(
            asked.outputs * n_rows + asked.rows,
            backend.to_device(outputs * n_rows + trial.rows[cells]),
        )
        is_level = booster.is_level[outputs]
        truth = np.where(
            is_level, trial.truth[cells] == booster.levels[outputs], trial.truth[cells]
        )

        def losses() -> np.ndarray:
            scores = backend.to_host(asked.values[places])
            scores = np.where(is_level, scores.clip(0, 1), scores)
            return np.bincount(outputs, (scores - truth) ** 2, n_outputs)

        lowest, n_rounds = losses(), np.zeros(n_outputs, int)
        kept = asked.values.copy()
        for number in range(_ROUNDS):
            active = np.flatnonzero((number - n_rounds < _PATIENCE) & (lowest > 0))
            if not len(active):
                break
            booster.grow(active, number, number == _ROUNDS - 1)
            found = losses()
            better = found < lowest * (1 - _LEAST_GAIN)
            lowest[better], n_rounds[better] = found[better], number + 1
            kept = backend.xp.where(backend.to_device(better)[asked.outputs], asked.values, kept)
        asked.values = kept
        booster.empty.offer(state, asked)
        return predictors, booster.columns, n_rounds

    def fit(self, training: Training, choices: tuple[np.ndarray, ...]) -> list[Stage]:
        state, (predictors, columns, n_rounds) = training.state, choices
        logger.info("Boosting")
        wanted = training.columns_for(BOOSTED)
        booster, n_rounds = (
            _Booster(training, predictors, wanted),
            n_rounds[wanted[columns]],
        )
        most = n_rounds.max(initial=0)
        rounds = [booster.grow(np.flatnonzero(n_rounds > k), k, k == most - 1) for k in range(most)]
        booster.empty.offer(state, booster.asked)
        return [replace(booster.empty, rounds=tuple(rounds))]
