"""Correct each estimate by the levels of a large category, as a shop corrects its sales.

Trees would need a split for each level. Here each level is a random intercept, with two shrunken
means for every column: that of its values, and that of the linear model's residuals. The first
serves rows that have little else.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages import corrections
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.corrections import LearningRows, WeightExamples
from gpuimpute.imputation.stages.linear import LINEAR
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.keyed import Totals, choose_prior_rows, shrunken_means
from gpuimpute.seeds import LEVELS as LEVELS_STREAM
from gpuimpute.seeds import spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import stored

LEVELS = Source("level means", usual_weight=0.1, for_categories=False, n_hints=2)
_MANY_LEVELS = 12  # Trees tell fewer levels apart well enough.
_MOST_CATEGORIES = 4  # Each costs a sort of all the rows, and a table in the model.
# A row's own value is kept out of its hint by folds. Leaving out the row alone would let a tree
# that knows the level work the value out.
_FOLDS = 8
_N_TERMS = 3
# A category that alone explains this share of a column's variance needs no help from coarser ones.
_DETERMINED = 0.8
_OFTEN_MISSING = 0.02  # A category with a larger share of gaps is fitted after the others.


def large_categories(layout: Layout) -> list[int]:
    """The predictors with most levels, coarsest first, so that a town precedes its postcodes."""
    order = np.argsort(np.where(layout.predictors, layout.n_levels, 0), kind="stable")
    large = layout.predictors & (layout.n_levels > _MANY_LEVELS)
    return [int(column) for column in order[-_MOST_CATEGORIES:] if large[column]]


def level_codes(state: FillState, column: int) -> Array:
    """(n,) int64 codes of a category, with -1 for a gap."""
    codes = state.backend.xp.where(state.gaps[:, column], -1.0, state.values[:, column])
    return codes.astype(np.int64)


@stored("level means")
@dataclass(frozen=True)
class LevelMeans(Stage):
    needs, provides = (LINEAR,), (LEVELS,)

    categories: tuple[int, ...]
    # For each category, (levels + 1, 2p) float32: the effects on the p values, then on the p
    # residuals of the linear model. The last row, for a gap, is zero.
    effects: tuple[Array, ...]
    centres: Array  # (p,) float64: 0 for a category, whose levels stand for their scores
    weights: Array  # (_N_TERMS, 2, p) float64: for a gap alone, and with partners
    partners: Array

    def run(self, state: FillState) -> None:
        with state.backend.stage("levels"):
            self.offer(state, self.effects_in(state))

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p = len(layout.n_levels)
        checks.check_positions(self.categories, p, "large categories")
        checks.require(self.categories, "large categories")
        for column, effects in zip(self.categories, self.effects, strict=True):
            checks.require(layout.n_levels[column], "large categories")
            checks.check_array(effects, np.float32, (layout.n_levels[column] + 1, 2 * p), "effects")
            checks.require(np.isfinite(effects).all(), "effects")
        checks.check_finite(self.centres, (p,), "centres")
        checks.check_finite(self.weights, (_N_TERMS, 2, p), "weights of level means")
        checks.check_partners(self.partners, p)

    def effects_in(self, state: FillState) -> Array:
        total = state.backend.xp.zeros((len(state.values), self.effects[0].shape[1]))
        for column, effects in zip(self.categories, self.effects, strict=True):
            total += effects[level_codes(state, column)]
        return total

    def terms(self, start: Array, effects: Array) -> list[Array]:
        p = len(self.centres)
        return [effects[:, :p], effects[:, p:], self.centres - start]

    def offer(self, state: FillState, effects: Array) -> None:
        xp, terms = state.backend.xp, self.terms(state.start, effects)
        kinds = state.lacks_partner(self.partners).astype(np.int64)
        state.improve_start(
            LEVELS, corrections.corrected(xp, state.start, terms, kinds, self.weights)
        )
        state.hints += [state.start, terms[0].copy()]  # a view would keep all of `effects`


def _columns_to_explain(state: FillState, categories: list[int], sample: Array) -> np.ndarray:
    """(categories, p) bool: the columns on which each category is to have effects.

    A category may all but determine a column, as an aircraft's type does its weight. The categories
    before it then get no effects on that column, because those would only add noise.
    """
    to_host = state.backend.to_host
    numbers = to_host(state.numbers[sample])
    explains = np.array([state.layout.informed_by(column) for column in categories])
    for place, column in enumerate(categories[1:], 1):
        codes = to_host(level_codes(state, column)[sample])
        determines = explains[place] & (_share_explained(codes, numbers) > _DETERMINED)
        explains[:place, determines] = False
    return explains


def _share_explained(codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(p,): the R² of predicting each of the (m, p) host `numbers` by its level's other rows."""
    n_columns, is_known = numbers.shape[1], ~np.isnan(numbers)
    means = np.nansum(numbers, axis=0) / np.maximum(is_known.sum(axis=0), 1)
    deviations = np.where(is_known, numbers - means, 0.0)
    keys = (codes[:, None] + 1) * n_columns + np.arange(n_columns)
    other_sums = np.bincount(keys.ravel(), deviations.ravel())[keys] - deviations
    other_counts = np.bincount(keys.ravel(), is_known.ravel())[keys] - is_known
    predicted = other_sums / np.maximum(other_counts, 1) * (is_known & (codes >= 0)[:, None])
    misses, spread = ((deviations - predicted) ** 2).sum(axis=0), (deviations**2).sum(axis=0)
    return np.asarray(1 - misses / np.maximum(spread, 1e-300))


def _fit_category(
    state: FillState, column: int, targets: Array, wanted: np.ndarray, checked: Array
) -> tuple[Array, Array]:
    """Return a category's table of effects on the `targets`, and each row's without its fold.

    An effect is a level's shrunken mean, with the shrinkage that suits the `checked` rows. It is
    zero for a target that is not `wanted`.
    """
    backend, xp, n_levels = state.backend, state.backend.xp, int(state.layout.n_levels[column])
    codes = level_codes(state, column)
    # Counting folds off within each level spreads even a level of two rows over two.
    by_level, keys = xp.argsort(codes, kind="stable"), xp.empty(len(codes), np.int64)
    keys[by_level] = codes[by_level] * _FOLDS + xp.arange(len(codes)) % _FOLDS
    by_key = xp.argsort(keys, kind="stable")
    targets = xp.where(backend.to_device(wanted) & (codes >= 0)[:, None], targets, np.nan)
    totals, ordered = Totals(backend, targets[by_key]), keys[by_key]

    # Totals are taken once for each key, and rows then look theirs up. A gap has the level -1.
    bounds = xp.searchsorted(ordered, xp.arange(-_FOLDS, n_levels * _FOLDS + 1))
    first_of_level = xp.arange(len(bounds) - 1) // _FOLDS * _FOLDS
    whole_level = bounds[first_of_level], bounds[first_of_level + _FOLDS]
    sums, counts = totals.over(whole_level, less=(bounds[:-1], bounds[1:]))
    places = keys + _FOLDS
    sample = targets[checked], sums[places[checked]], counts[places[checked]]
    prior_rows = backend.to_device(choose_prior_rows(*map(backend.to_host, sample)))

    # The table has one more row, which is empty, for a gap.
    level_bounds = xp.concatenate([bounds[_FOLDS::_FOLDS], bounds[-1:]])
    table = shrunken_means(*totals.over((level_bounds[:-1], level_bounds[1:])), prior_rows)
    return table.astype(np.float32), shrunken_means(sums, counts, prior_rows)[places]


class LevelsLearner(Learner):
    uses_copies = True
    usual_work = 8

    def fit(self, training: Training, choices: None) -> list[Stage]:
        state, backend, xp = training.state, training.backend, training.backend.xp
        if not (categories := large_categories(state.layout)):
            return []
        # A town that is often missing must not take the effects that its postcodes can always give.
        categories.sort(key=lambda j: state.gap_counts[j] / len(state.gaps) > _OFTEN_MISSING)
        with backend.stage("levels"):
            seed = spawn_seeds(training.seed, 1, LEVELS_STREAM)[0]
            sets = corrections.training_sets(training, ~state.gaps, seed)

            # Of the 2p effects, only those on a column that may have gaps are worth computing.
            numbers, p = state.numbers, state.layout.n_columns
            needed = np.flatnonzero(np.tile(state.has_gaps | training.models_complete_columns, 2))
            places = backend.to_device(needed)
            targets = xp.concatenate([numbers - state.centres, numbers - state.start], axis=1)
            targets = xp.ascontiguousarray(targets[:, places])

            # Each category explains what the earlier ones have left.
            tables, held_out = [], {}
            explains = _columns_to_explain(state, categories, sets[0].sample)[:, needed % p]
            for column, wanted in zip(categories, explains, strict=True):
                table, held_out[column] = _fit_category(
                    state, column, targets, wanted, sets[0].sample
                )
                tables.append(xp.zeros((len(table), 2 * p), np.float32))
                tables[-1][:, places] = table
                targets = targets - held_out[column]
            partners, not_yet = backend.to_device(training.links.partners), xp.zeros(0)
            stage = LevelMeans(tuple(categories), tuple(tables), state.centres, not_yet, partners)

            effects = [_honest_effects(stage, one, held_out, places) for one in sets]
            pairs = list(zip(sets, effects, strict=True))
            parts = [_examples(stage, one, own, numbers) for one, own in pairs]
            stage = replace(stage, weights=backend.to_device(corrections.fit_weights(parts, 2)[0]))
            for one, own in pairs:
                stage.offer(one.state, own)
        return [stage]


def _honest_effects(
    stage: LevelMeans, rows: LearningRows, held_out: dict[int, Array], places: Array
) -> Array:
    """Return the (m, 2p) effects of `rows`. Those of an example come from the other folds.

    `held_out` has each category's effects at the `places`. All other effects are zero.
    """
    state, xp = rows.state, rows.state.backend.xp
    without_fold = sum(
        xp.where(state.gaps[:, column, None], 0.0, effects[rows.origins])
        for column, effects in held_out.items()
    )
    is_example = xp.concatenate([rows.is_example, rows.is_example], axis=1)[:, places]
    some_effects = replace(stage, effects=tuple(table[:, places] for table in stage.effects))
    effects = xp.zeros((len(state.values), 2 * state.layout.n_columns))
    effects[:, places] = xp.where(is_example, without_fold, some_effects.effects_in(state))
    return effects


def _examples(
    stage: LevelMeans, rows: LearningRows, effects: Array, numbers: Array
) -> WeightExamples:
    state, some = rows.state, rows.sample
    terms = stage.terms(state.start[some], effects[some])
    kinds, folds = state.lacks_partner(stage.partners)[some], rows.origins[some]
    return corrections.examples(state.backend, rows.residuals(numbers), terms, kinds, folds)
