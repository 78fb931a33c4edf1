"""Fill each column with a weighted mean of the sources' estimates.

The weights are those that did best on the trial's hidden cells. `blend_weights.py` fits them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.stages.blend_weights import HiddenEstimates, level_shares
from gpuimpute.imputation.state import FEW_LEVELS, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.storage import checks
from gpuimpute.tags import Fields, stored


@stored("blend", version=2)
@dataclass(frozen=True)
class Blend(Stage):
    """Numbers and the probabilities of few levels are mixed. Among many, one source is taken."""

    sources: tuple[str, ...]  # by name
    # (2, sources, p) float64, adding up to 1 over the sources: for a gap whose column's partners
    # are all observed in its row, and for the others.
    weights: Array
    partners: Array  # (p, k) int64, padded with -1
    by_shares: bool  # False only in a model of the first release, which mixed no probabilities

    def run(self, state: FillState) -> None:
        xp, lacks_partner = state.backend.xp, state.lacks_partner(self.partners)
        sources = {source.name: source for source in state.estimates}
        rows, columns = state.category_gaps
        mixed, shares = xp.zeros(state.values.shape), xp.zeros((len(rows), FEW_LEVELS))
        for place, name in enumerate(self.sources):
            weights = xp.where(lacks_partner, self.weights[1, place], self.weights[0, place])
            mixed += state.estimates[sources[name]] * weights
            if self.by_shares and len(rows):
                shares += level_shares(state, sources[name]) * weights[rows, columns][:, None]
        if self.by_shares and len(rows):
            mixed[rows, columns] = shares.argmax(axis=1)
        state.filled = xp.where(state.gaps, state.clip(mixed), state.values)
        state.answered |= self.by_shares

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p = len(layout.n_levels)
        checks.check_type(self.sources, tuple)
        checks.check_type(self.by_shares, bool)
        checks.require({source.name for source in sources} >= set(self.sources), "sources")
        checks.check_finite(self.weights, (2, len(self.sources), p), "blend weights")
        checks.check_partners(self.partners, p)

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        names = ("linear" if name == "helper" else name for name in fields["sources"])
        weights = np.stack([fields["weights"]] * 2)
        partners = np.empty((weights.shape[-1], 0), np.int64)
        return {
            "sources": tuple(names),
            "weights": weights,
            "partners": partners,
            "by_shares": False,
        }

    def __setstate__(self, fields: Fields) -> None:  # only pickles of release 0.1.0 have a state
        vars(self).update(self.upgrade(1, fields))


@dataclass(frozen=True)
class BlendLearner(Learner):
    """Weighs every source that earlier stages offer for blending."""

    least_gain: float = 0.0  # as in `Effort`

    def tune(self, trial: Trial) -> Blend:
        """Fit the weights on the hidden cells, and note the sources that each column uses."""
        sources = [source for source in trial.state.estimates if source.usual_weight is not None]
        # Where the hidden cells do not tell them apart, the usually better source is preferred.
        sources.sort(key=lambda source: -(source.usual_weight or 0.0))
        partners = trial.training.links.partners
        with trial.state.backend.stage("weigh"):
            estimates = HiddenEstimates(trial, sources, partners)
            by_fold = estimates.fit_weights(self.least_gain)
            # A hidden cell is filled by weights fitted without its fold, so its error is honest.
            trial.set_fills(estimates.blend(by_fold))

        from_all_cells = by_fold[-1]  # The last set of weights leaves out no fold.
        weights = from_all_cells.reshape(2, len(partners), len(sources)).swapaxes(1, 2)
        has_weight = weights.any(axis=0)
        trial.findings.blended = dict(zip(sources, has_weight, strict=True))
        is_used = has_weight.any(axis=1)
        names = tuple(source.name for source, used in zip(sources, is_used, strict=True) if used)
        stage = Blend(names, weights[:, is_used], partners, by_shares=True)
        for column, n_levels in enumerate(trial.state.layout.n_levels):
            # Most gaps of a column that has partners are in rows that lack one of them.
            usual_case = int((partners[column] >= 0).any())
            usual = stage.weights[usual_case, :, column]
            trial.findings.methods[column] = _describe(names, usual, n_levels)
        return stage

    def fit(self, training: Training, choices: Blend) -> list[Stage]:
        stage = move(choices, training.backend.to_device)
        stage.run(training.state)
        return [stage]


def _describe(names: tuple[str, ...], weights: np.ndarray, n_levels: int) -> str:
    """Name the sources that carry a tenth or more of one column, largest first."""
    plain = {"mean": "mode", "rough": "mode"} if n_levels else {"rough": "median"}
    order = np.argsort(-weights, kind="stable")
    largest = (plain.get(names[i], names[i]) for i in order if weights[i] >= 0.1)
    return " + ".join(dict.fromkeys(largest))
