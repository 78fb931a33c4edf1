"""Fill a category from the one that best tells it: a town from its postcode."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.levels import large_categories, level_codes
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.keyed import modes
from gpuimpute.storage import checks
from gpuimpute.tags import stored

LOOKUP = Source("lookup", usual_weight=0.0)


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
    def fit(self, training: Training, choices: None) -> list[Stage]:
        state = training.state
        backend, xp, layout = state.backend, state.backend.xp, state.layout
        categories, targets = large_categories(layout), np.flatnonzero(layout.n_levels)
        if not categories or len(targets) < 2:
            return []
        tables = []
        with backend.stage("levels"):
            for column in categories:
                informed = backend.to_device(layout.informed_by(column)[targets])
                codes = xp.where(informed, state.values[:, backend.to_device(targets)], np.nan)
                keys, size = level_codes(state, column), int(layout.n_levels[column]) + 1
                levels, hits = modes(backend, keys, size, codes)
                counts = modes(backend, keys, size, codes * 0)[1]
                # A level's first row always agrees with itself, so only the later ones tell how
                # often rows agree. A rare level leans on that.
                agree = xp.maximum(hits - 1, 0)
                others = xp.maximum(counts - 1, 0)
                usual = (agree.sum(axis=0) + 0.5) / (others.sum(axis=0) + 1)
                chances = xp.where(counts > 0, (agree + 2 * usual) / (others + 2), 0.0)
                tables.append(
                    [xp.where(counts > 0, t, 0.0).astype(np.float32) for t in (levels, chances)]
                )
        stage = Lookup(tuple(categories), *zip(*tables, strict=True))
        stage.run(state)
        return [stage]
