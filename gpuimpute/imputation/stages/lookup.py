"""Fill a category from a large one that determines it, as a postcode determines a town.

Each level of a large category is paired with the commonest level of every other category in its
rows. Where several large categories have an answer, the one whose rows agree most often wins.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.levels import large_categories, level_codes
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.keyed import modes, shrunken_means
from gpuimpute.storage import checks
from gpuimpute.tags import stored

LOOKUP = Source("lookup", usual_weight=0.0)
_PRIOR_ROWS = 2.0  # A level with fewer rows than this is mostly judged by how the others agree.


@stored("lookup")
@dataclass(frozen=True)
class Lookup(Stage):
    """Where no large category knows a cell's level, the fill so far stands."""

    needs, provides = (ROUGH,), (LOOKUP,)

    categories: tuple[int, ...]
    # For each, (levels + 1, all categories) float32: the commonest level beside each of its own,
    # and how likely that is to be right. The last row is for a gap.
    levels: tuple[Array, ...]
    chances: tuple[Array, ...]

    def run(self, state: FillState) -> None:
        backend, xp = state.backend, state.backend.xp
        with backend.stage("levels"):
            targets = backend.to_device(np.flatnonzero(state.layout.n_levels))
            best, fills = state.filled[:, targets], state.filled.copy()
            highest = xp.zeros(best.shape, np.float32)
            for column, levels, chances in zip(
                self.categories, self.levels, self.chances, strict=True
            ):
                codes = level_codes(state, column)
                best = xp.where(chances[codes] > highest, levels[codes], best)
                highest = xp.maximum(highest, chances[codes])
            fills[:, targets] = best
            state.estimates[LOOKUP] = xp.where(state.gaps, fills, state.values)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        n_levels = layout.n_levels[layout.n_levels > 0]
        checks.check_positions(self.categories, len(layout.n_levels), "large categories")
        for column, levels, chances in zip(self.categories, self.levels, self.chances, strict=True):
            checks.require(layout.n_levels[column], "large categories")
            for table in (levels, chances):
                shape = (layout.n_levels[column] + 1, len(n_levels))
                checks.check_array(table, np.float32, shape, "a lookup")
                checks.require(np.isfinite(table).all(), "a lookup")
            checks.check_codes(levels, n_levels, "a lookup")


class LookupLearner(Learner):
    def tune(self, trial: Trial) -> None:
        trial.candidates[LOOKUP] = trial.state.layout.n_levels > 0
        self.fit(trial.training, None)

    def fit(self, training: Training, choices: None) -> list[Stage]:
        categories = large_categories(training.layout)
        if not categories or np.count_nonzero(training.layout.n_levels) < 2:
            return []
        with training.backend.stage("levels"):
            tables = [_fit_lookup(training.state, column) for column in categories]
        stage = Lookup(tuple(categories), *zip(*tables, strict=True))
        stage.run(training.state)
        return [stage]


def _fit_lookup(state: FillState, column: int) -> tuple[Array, Array]:
    """Return the `levels` and `chances` of one large category."""
    backend, xp, layout = state.backend, state.backend.xp, state.layout
    targets = np.flatnonzero(layout.n_levels)
    is_informed = backend.to_device(layout.informed_by(column)[targets])
    codes = xp.where(is_informed, state.values[:, backend.to_device(targets)], np.nan)
    keys, n_keys = level_codes(state, column), int(layout.n_levels[column]) + 1
    commonest, n_commonest = modes(backend, keys, n_keys, codes)
    n_rows = modes(backend, keys, n_keys, codes * 0)[1]  # All codes are alike, so all are counted.
    # A level's first row always agrees with itself, so only the later ones tell how often rows do.
    n_agreeing, n_later = xp.maximum(n_commonest - 1, 0), xp.maximum(n_rows - 1, 0)
    usual = (n_agreeing.sum(axis=0) + 0.5) / (n_later.sum(axis=0) + 1)
    chances = shrunken_means(n_agreeing, n_later, _PRIOR_ROWS, usual)
    levels, chances = (xp.where(n_rows > 0, table, 0.0) for table in (commonest, chances))
    return levels.astype(np.float32), chances.astype(np.float32)
