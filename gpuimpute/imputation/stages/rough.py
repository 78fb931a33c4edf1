"""The rough fix: a column's median, or its most frequent level."""

from __future__ import annotations

from dataclasses import dataclass

from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages.base import Learner, Stage, run_with_copies
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.imputation.training import Training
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


class RoughLearner(Learner):
    def fit(self, training: Training, choices: None = None) -> list[Stage]:
        state, backend, xp = training.state, training.backend, training.backend.xp
        with backend.stage("rough fix"):
            medians = backend.medians(state.values, training.examples)
            # Levels are coded by falling frequency, so the mode is 0.
            has_median = backend.to_device(state.layout.n_levels == 0) & ~xp.isnan(medians)
            stage = RoughFix(state.clip(xp.where(has_median, medians, 0.0)))
            return run_with_copies(stage, training)
