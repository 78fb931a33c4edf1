"""What each level of a large category says of the other columns: a shop of its sales.

Trees would need a split for each level. Here each has two shrunken means for every column: of its
values, and of what the linear model misses. The first serves rows that have little else.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages import corrections
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.linear import LINEAR
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.keyed import Totals, spans
from gpuimpute.seeds import LEVELS as LEVELS_STREAM
from gpuimpute.seeds import spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import stored

LEVELS = Source("level means", usual_weight=0.1, for_categories=False, n_hints=2)
_MANY_LEVELS, _MOST_CATEGORIES = 12, 4
# A row's own value is kept out of its hint by folds. Leaving out the row alone would let a tree
# that knows the level work the value out.
_FOLDS = 8
_PRIOR_ROWS = np.array([np.inf, 100, 30, 10, 3, 1, 0.3, 0.03])
_N_TERMS, _OFTEN_MISSING = 3, 0.02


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
    # misses of the linear model. The last row, for a gap, is zero.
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
        for column, effects in zip(self.categories, self.effects, strict=True):
            checks.require(layout.n_levels[column], "large categories")
            checks.check_array(effects, np.float32, (layout.n_levels[column] + 1, 2 * p), "effects")
            checks.require(np.isfinite(effects).all(), "effects")
        checks.check_finite(self.centres, (p,), "centres")
        checks.check_finite(self.weights, (_N_TERMS, 2, p), "weights of level means")
        checks.check_partners(self.partners, p)

    def effects_in(self, state: FillState) -> Array:
        total = state.backend.xp.zeros((len(state.values), 2 * len(self.centres)))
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


def _fit_category(
    state: FillState, column: int, missed: Array, checked: Array
) -> tuple[Array, Array]:
    """Return a category's table of effects on (n, 2p) `missed`, and each row's without its fold.

    An effect is sum / (count + k), with the k that suits the `checked` rows.
    """
    backend, xp, n_levels = state.backend, state.backend.xp, int(state.layout.n_levels[column])
    codes = level_codes(state, column)
    # Counting folds off within each level spreads even a level of two rows over two.
    order, keys = xp.argsort(codes, kind="stable"), xp.empty(len(codes), np.int64)
    keys[order] = codes[order] * _FOLDS + xp.arange(len(codes)) % _FOLDS
    order = xp.argsort(keys, kind="stable")
    informed = backend.to_device(np.tile(state.layout.informed_by(column), 2))
    missed = xp.where(informed & (codes >= 0)[:, None], missed, np.nan)
    totals, ordered = Totals(backend, missed[order]), keys[order]

    def level(of: Array) -> tuple[Array, Array]:
        return spans(xp, ordered, of * _FOLDS, of * _FOLDS + _FOLDS - 1)

    sums, counts = totals.over(level(codes), less=spans(xp, ordered, keys))
    truth, some_sums, some_counts = (backend.to_host(m[checked]) for m in (missed, sums, counts))
    losses = [np.nansum((truth - some_sums / (some_counts + k)) ** 2, axis=0) for k in _PRIOR_ROWS]
    priors = backend.to_device(_PRIOR_ROWS[np.argmin(losses, axis=0)])
    all_sums, all_counts = totals.over(level(xp.arange(n_levels + 1)))
    return (all_sums / (all_counts + priors)).astype(np.float32), sums / (counts + priors)


class LevelsLearner(Learner):
    uses_copies = True

    def fit(self, training: Training, choices: None) -> list[Stage]:
        state = training.state
        backend, xp, categories = state.backend, state.backend.xp, large_categories(state.layout)
        if not categories:
            return []
        # A town that is often missing must not take the effects that its postcodes can always give.
        shares = backend.to_host(state.gaps.sum(axis=0)) / len(state.gaps)
        categories.sort(key=lambda column: shares[column] > _OFTEN_MISSING)
        with backend.stage("levels"):
            seed, numbers = spawn_seeds(training.seed, 1, LEVELS_STREAM)[0], state.numbers
            rows = corrections.rows_to_learn_from(training, state, seed)
            missed = xp.concatenate([numbers - state.centres, numbers - state.start], axis=1)
            tables, held_out = [], []
            for column in categories:
                table, effects = _fit_category(state, column, missed, rows)
                tables.append(table)
                held_out.append(effects)
                missed = missed - effects
            partners = backend.to_device(training.links.partners)
            stage = LevelMeans(tuple(categories), tuple(tables), state.centres, None, partners)

            # Each state with its rows' origins, and the cells that it teaches.
            lessons, parts = [(state, xp.arange(len(numbers)), ~state.gaps)], []
            if (copies := training.copies) is not None:
                lessons.append((copies.state, copies.origins, copies.hidden))
            seen = []
            for one, origins, taught in lessons:
                effects = xp.zeros((len(origins), missed.shape[1]))
                for column, own in zip(categories, held_out, strict=True):
                    effects += xp.where(one.gaps[:, column, None], 0.0, own[origins])
                seen.append(
                    xp.where(
                        xp.concatenate([taught, taught], axis=1), effects, stage.effects_in(one)
                    )
                )
                rows = corrections.rows_to_learn_from(training, one, seed)
                start = one.start[rows]
                parts.append(
                    corrections.examples(
                        backend,
                        xp.where(taught[rows], numbers[origins[rows]] - start, np.nan),
                        stage.terms(start, effects[rows]),
                        one.lacks_partner(partners)[rows],
                        origins[rows],
                    )
                )
            stage = replace(stage, weights=backend.to_device(corrections.fit_weights(parts, 2)[0]))
            for (one, _, _), effects in zip(lessons, seen, strict=True):
                stage.offer(one, effects)
        return [stage]
