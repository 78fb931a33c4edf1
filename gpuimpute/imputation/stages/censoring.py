"""Fill the gaps that lie beyond a limit, and give the later stages stand-ins for them.

It is the first stage of a method whose rules have `below` or `above`. The model is a Tobit
regression, which `gpuimpute.rules.censoring` describes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.state import FillState, Source
from gpuimpute.imputation.training import Training
from gpuimpute.rules.censoring.model import Censoring
from gpuimpute.storage import checks
from gpuimpute.tags import stored


@stored("censored fill")
@dataclass(frozen=True)
class CensoredFill(Stage):
    model: Censoring

    def run(self, state: FillState) -> None:
        gaps, backend = state.censored, state.backend
        assert gaps is not None
        model = move(self.model, backend.to_host)  # It solves its small systems on the host.
        fills = backend.xp.full(state.values.shape, np.nan)
        fills[:, gaps.columns] = gaps.fills(model, state.values)
        state.overrides.append(fills)
        state.replace_columns(gaps.columns, gaps.stand_ins(model, state.values))

    def check(self, layout: Layout, sources: set[Source]) -> None:
        checks.require(not sources, "place of the censoring")
        checks.check_type(self.model, Censoring)
        self.model.check(len(self.model.signs), layout.n_columns)


class CensoringLearner(Learner):
    """It acts before the trial, whose sample must hold the stand-ins as the real table does."""

    def prepare(self, training: Training) -> list[Stage]:
        state = training.state
        assert state.censored is not None
        with state.backend.stage("censoring"):
            stage = CensoredFill(state.censored.fit(state.values))
            stage = move(stage, state.backend.to_device)
            stage.run(state)
        return [stage]

    def fit(self, training: Training, choices: Any) -> list[Stage]:
        return []
