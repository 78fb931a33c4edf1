"""The rough fix: a column's median, or its most frequent level."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages.base import Learner, Stage, run_with_practice
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.storage import checks
from gpuimpute.tags import stored


@stored("rough fix")
@dataclass(frozen=True)
class RoughFix(Stage):
    provides = (ROUGH,)

    fills: Array  # (p,) float64

    def run(self, state: FillState) -> None:
        state.filled = state.backend.xp.where(state.gaps, self.fills, state.values)
        state.estimates[ROUGH] = state.filled

    def check(self, layout: Layout, sources: set[Source]) -> None:
        checks.check_finite(self.fills, layout.n_levels.shape, "rough fills")
        checks.check_codes(self.fills[None], layout.n_levels, "rough fills")


def sorted_columns(state: FillState, cells: Array) -> tuple[Array, Array]:
    """Each column's `cells` in order, padded with infinity to (p, n), and how many there are."""
    xp = state.backend.xp
    columns = xp.ascontiguousarray(xp.where(cells, state.values, np.inf).T)
    return xp.sort(columns, axis=1), cells.sum(axis=0)


class RoughLearner(Learner):
    def fit(self, state: FillState) -> list[Stage]:
        backend, xp = state.backend, state.backend.xp
        with backend.stage("rough fix"):
            ordered, counts = sorted_columns(state, state.examples)
            columns = xp.arange(len(ordered))
            medians = ordered[columns, (counts - 1) // 2] / 2 + ordered[columns, counts // 2] / 2
            # Levels are coded by falling frequency, so the mode is 0.
            has_median = backend.to_device(state.layout.n_levels == 0) & (counts > 0)
            stage = RoughFix(state.clip(xp.where(has_median, medians, 0.0)))
            return run_with_practice(stage, state)
