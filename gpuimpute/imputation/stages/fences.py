"""Set wild values aside, so that no model learns from them or is asked about them.

A 9999 among heights stays in the table. To the other stages it is a gap.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.imputation.scoring.resemblance import chances
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.seeds import FENCES
from gpuimpute.storage import checks
from gpuimpute.tags import stored

_FAR = 10.0  # ranges of the other values. A heavy tail is long, but it has no such empty stretch.
_MOST_WILD = 0.05  # of a column's values, on each side
_FEW = 3  # so few need no spread among the rest, and cannot be told from other columns
_EXPLAINED = 0.3  # of the variance of being far: then it is a kind of row, not a mistake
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


def _tame_ends(state: FillState) -> np.ndarray:
    """(2, 2, p): below and above, the last tame value and the first far one, or NaN if none."""
    backend, xp = state.backend, state.backend.xp
    ordered = xp.sort(xp.ascontiguousarray(xp.where(state.gaps, np.inf, state.values).T), axis=1)
    counts = (~state.gaps).sum(axis=0)
    columns, last = xp.arange(len(ordered))[:, None], xp.maximum(counts - 1, 0)[:, None]
    tail = xp.maximum((last * _MOST_WILD).astype(np.int64), (last >= 10).astype(np.int64))
    # Places in the tail, from its inner end outwards.
    inward = xp.maximum(tail - xp.arange(max(int(len(state.values) * _MOST_WILD), 1) + 1), 0)
    ends = []
    for places, opposite in ((inward, last - tail), (last - inward, tail)):
        values = xp.where(counts[:, None] > 0, ordered[columns, places], 0.0)
        reach = xp.abs(values - xp.where(counts[:, None] > 0, ordered[columns, opposite], 0.0))
        far = (xp.abs(values[:, 1:] - values[:, :-1]) > _FAR * reach[:, :-1]) & (reach[:, :-1] > 0)
        far &= (reach[:, :1] > 0) | (inward[:, :-1] <= _FEW)
        first = far.argmax(axis=1)[:, None] + xp.arange(2)
        ends.append(
            backend.to_host(
                xp.where(xp.any(far, axis=1)[:, None], values[columns, first], np.nan)
            ).T
        )
    return np.where(state.layout.n_levels == 0, ends, np.nan)


def _explained(training: Training, floors: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
    """(p,) bool: the other columns tell which rows lie beyond the limits, as a plan its price."""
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
        state = training.state
        with state.backend.stage("rough fix"):
            ends = _tame_ends(state)
        if not np.isnan(ends).all():
            ends[..., _explained(training, *ends.mean(axis=1))] = np.nan
        layout = state.layout
        lows, highs = np.fmax(ends[0, 0], layout.lows), np.fmin(ends[1, 0], layout.highs)
        margins = _FAR * (highs - lows)
        floors = np.fmax(ends[0].mean(axis=0), lows - margins)
        ceilings = np.fmin(ends[1].mean(axis=0), highs + margins)
        stage = Fences(*(tuple(limits.tolist()) for limits in (lows, highs, floors, ceilings)))
        stage.run(state)
        return [stage]

    def fit(self, training: Training, choices: None) -> list[Stage]:
        return []
