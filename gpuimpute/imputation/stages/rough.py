"""The rough fix: a column's median, or its most frequent level."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages.base import Work


@dataclass(frozen=True)
class RoughFix:
    fills: Array  # (p,) float64

    def run(self, work: Work) -> None:
        work.current = work.backend.xp.where(work.gaps, self.fills, work.values)
        work.estimates["rough"] = work.current


def fit_rough(work: Work) -> RoughFix:
    backend, xp = work.backend, work.backend.xp
    with backend.stage("rough fix"):
        ordered = xp.sort(xp.ascontiguousarray(xp.where(work.gaps, np.inf, work.values).T), axis=1)
        counts, columns = (~work.gaps).sum(axis=0), xp.arange(len(ordered))
        medians = ordered[columns, (counts - 1) // 2] / 2 + ordered[columns, counts // 2] / 2
        # Levels are coded by falling frequency, so the mode is 0.
        has_median = backend.to_device(work.layout.n_levels == 0) & (counts > 0)
        stage = RoughFix(work.clip(xp.where(has_median, medians, 0.0)))
        stage.run(work)
    return stage
