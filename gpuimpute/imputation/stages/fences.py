"""Set wild values aside, so that no model learns from them or is asked about them.

A 9999 among heights stays in the table. To the other stages it is a gap.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import StretchRule
from gpuimpute.imputation.scoring.resemblance import chances
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.seeds import FENCES
from gpuimpute.storage import checks
from gpuimpute.tags import stored

# A value is far if an empty stretch of this many ranges parts it from the rest. A heavy tail is
# long, but it has no such stretch.
_FAR = 10.0
_MOST_WILD = 0.05  # At most this share of a column's values is set aside on each side.
_FEW = 3  # So few far values are wild even among equal ones, and no column could explain them.
# If the other columns explain this share of which rows are far, those are a kind of row.
_EXPLAINED = 0.3
_SAMPLE_ROWS = 2**13


@stored("fences")
@dataclass(frozen=True)
class Fences(Stage):
    lows: tuple[float, ...]  # the range of each column's tame values
    highs: tuple[float, ...]
    floors: tuple[float, ...]  # beyond these a value is wild
    ceilings: tuple[float, ...]

    def run(self, state: FillState) -> None:
        to_device, layout = state.backend.to_device, state.layout
        wild = state.values < to_device(np.array(self.floors))
        wild |= state.values > to_device(np.array(self.ceilings))
        state.set_aside(wild, replace(layout, lows=np.array(self.lows), highs=np.array(self.highs)))

    def check(self, layout: Layout, sources: set[Source]) -> None:
        checks.require(not sources, "place of the fences")
        for limits in (self.lows, self.highs, self.floors, self.ceilings):
            checks.check_finite(np.array(limits), layout.lows.shape, "fences")
        within = (layout.lows <= self.lows) & (np.array(self.lows) <= self.highs)
        checks.require((within & (self.highs <= layout.highs)).all(), "fences")


class _Stretches(NamedTuple):
    """The empty stretch on one side of each column. Both are host (p,), and NaN if it has none."""

    last_tame: np.ndarray
    first_far: np.ndarray

    @property
    def middles(self) -> np.ndarray:
        return (self.last_tame + self.first_far) / 2


def _find_stretches(state: FillState) -> tuple[_Stretches, _Stretches]:
    """The first empty stretch in each number's low tail, and that in its high tail."""
    rule = StretchRule(_FAR, _MOST_WILD, _FEW)
    found = state.backend.find_stretches(state.values, state.gaps, rule)
    below, above = np.where(state.layout.n_levels == 0, found, np.nan)
    return _Stretches(*below), _Stretches(*above)


def _explained(training: Training, floors: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
    """(p,) bool: the other columns tell which rows are far, as a plan tells a high price."""
    rng = training.random(FENCES)
    sample, layout = training.sample(_SAMPLE_ROWS, rng), training.layout
    far = ((sample < floors) | (sample > ceilings)).T
    columns, explained = np.flatnonzero(far.sum(axis=1) > _FEW), np.zeros(len(far), bool)
    if len(columns):
        # A code that fills a whole row must not vouch for itself.
        usable = np.tile(layout.predictors & ~far.any(axis=1), (len(columns), 1))
        found = chances(training.backend, sample, layout.n_levels, far[columns], usable, rng)
        missed = ((far[columns] - found) ** 2).mean(axis=1)
        explained[columns] = missed < (1 - _EXPLAINED) * far[columns].var(axis=1)
    return explained


class FenceLearner(Learner):
    def prepare(self, training: Training) -> list[Stage]:
        state, layout = training.state, training.layout
        with state.backend.stage("rough fix"):
            below, above = _find_stretches(state)
        if not np.isnan([below, above]).all():
            is_kind_of_row = _explained(training, below.middles, above.middles)
            for limits in (*below, *above):
                limits[is_kind_of_row] = np.nan
        lows, highs = np.fmax(below.last_tame, layout.lows), np.fmin(above.last_tame, layout.highs)
        # Without a stretch, the fence still stands far out, for the wild values of new rows.
        margins = _FAR * (highs - lows)
        floors = np.fmax(below.middles, lows - margins)
        ceilings = np.fmin(above.middles, highs + margins)
        stage = Fences(*(tuple(limits.tolist()) for limits in (lows, highs, floors, ceilings)))
        stage.run(state)
        return [stage]

    def fit(self, training: Training, choices: None) -> list[Stage]:
        return []
