"""Offer the blend the estimates of the multivariate smoothers in `series/smoother.py`.

The smoothers do best in long gaps, and where other groups move with a cell's own. Trees do better
on single cells and curved relations, so the blend usually takes some of each.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.series.grid import has_shared_movements
from gpuimpute.imputation.series.smoother import WIDEST_BLOCK, Smoother, fit_smoothers
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.neighbours import IN_TIME
from gpuimpute.imputation.state import FillState, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.order import Order
from gpuimpute.seeds import SMOOTHING
from gpuimpute.storage import checks
from gpuimpute.tags import stored

WITHIN_GROUPS = Source("smoother", usual_weight=0.25, for_categories=False)
ACROSS_GROUPS = Source("network", usual_weight=0.25, for_categories=False)
# Wide blocks find more helpers for a series, and narrow ones have less noise in their slopes. On a
# network of stations, the mean of both had an error 4% below that of either.
_NARROW_BLOCK = WIDEST_BLOCK // 3


@stored("smoothing")
@dataclass(frozen=True)
class Smoothing(Stage):
    """The mean of its smoothers. Where they have no estimate, that of the neighbours stands in."""

    needs = (IN_TIME,)

    across_groups: bool
    smoothers: tuple[Smoother, ...]

    @property
    def source(self) -> Source:
        return ACROSS_GROUPS if self.across_groups else WITHIN_GROUPS

    @property
    def provides(self) -> tuple[Source, ...]:  # type: ignore[override]
        return (self.source,)

    def run(self, state: FillState) -> None:
        assert state.survey is not None and state.origins is not None
        self.offer(state, state.survey.smoothed[self.source][state.origins])

    def smooth(self, order: Order, values: Array) -> Array:
        """Return estimates for the gaps of a whole table's (n, p) `values`, or NaN for none."""
        with order.backend.stage("smoother"):
            xp = order.backend.xp
            sums, counts = xp.zeros(values.shape), xp.zeros(values.shape[1])
            for smoother in self.smoothers:
                sums[:, smoother.columns] += smoother.mean(order, values)
                counts[smoother.columns] += 1
            return sums / xp.where(counts > 0, counts, np.nan)

    def offer(self, state: FillState, estimates: Array) -> None:
        xp, stand_in = state.backend.xp, state.estimates[IN_TIME]
        state.estimates[self.source] = xp.where(
            xp.isnan(estimates), stand_in, state.clip(estimates)
        )

    def check(self, layout: Layout, sources: set[Source]) -> None:
        checks.check_type(self.across_groups, bool)
        checks.check_type(self.smoothers, tuple)
        for smoother in self.smoothers:
            checks.check_type(smoother, Smoother)
            smoother.check(layout)
            checks.require(smoother.across_groups == self.across_groups, "kind of smoother")


def smoothers_of(
    training: Training,
    columns: np.ndarray,
    across_groups: bool,
    rng: np.random.Generator,
    widest_block: int = WIDEST_BLOCK,
) -> tuple[Smoother, ...]:
    """As `fit_smoothers`, for the ordinary rows of `training`."""
    backend, order, values = training.backend, training.state.order, training.state.values
    assert order is not None
    if training.extra.any():  # Such rows stand alone, and would pass for very short series.
        rows = np.flatnonzero(~training.extra)
        order, values = Order(backend, order.keys.take(rows)), values[backend.to_device(rows)]
    with backend.stage("smoother"):
        layout = training.layout
        return fit_smoothers(order, values, layout, columns, rng, across_groups, widest_block)


@dataclass(frozen=True)
class SmoothingLearner(Learner):
    across_groups: bool

    def tune(self, trial: Trial) -> bool:
        """Return whether the rows suit a smoother of this kind."""
        training, whole = trial.training, trial.training.whole
        assert whole is not None and whole.state.order is not None
        if self.across_groups and not (
            whole.has_all_groups
            and has_shared_movements(whole.state.order, whole.state.values, whole.numbers_to_fill)
        ):
            return False
        stage = self._fit(training, whole)
        if stage.smoothers:
            self._run(stage, training.state)
        return bool(stage.smoothers)

    def fit(self, training: Training, choices: bool) -> list[Stage]:
        source = ACROSS_GROUPS if self.across_groups else WITHIN_GROUPS
        if not choices or not np.any(training.blended.get(source, True)):
            return []
        stage = self._fit(training, training)
        self._run(stage, training.state)
        return [stage]

    def _fit(self, training: Training, whole: Training) -> Smoothing:
        columns = whole.wanted | training.layout.predictors
        columns[list(whole.key_columns)] = False
        rng = training.random(SMOOTHING)
        found = smoothers_of(training, columns, self.across_groups, rng)
        if found and found[0].model.shape[1] > _NARROW_BLOCK:
            found += smoothers_of(training, columns, self.across_groups, rng, _NARROW_BLOCK)
        return Smoothing(self.across_groups, found)

    def _run(self, stage: Smoothing, state: FillState) -> None:
        assert state.order is not None
        stage.offer(state, stage.smooth(state.order, state.values))


SMOOTHERS = (SmoothingLearner(across_groups=False), SmoothingLearner(across_groups=True))
