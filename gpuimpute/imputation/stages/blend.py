"""Choose, for each column, the mix of estimates that did best on hidden cells."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import N_FOLDS, Trial
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.linear import MEAN
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.storage import checks
from gpuimpute.tags import Fields, stored

# A column's few hidden cells are noisy, so its weights lean on all columns' as on this many cells.
_POOLED_CELLS = 150
# On a small table even those are few, so all weights lean on the usual ones as well.
_USUAL_CELLS = 10
_GROSS_MISS = 5.0  # in typical errors: one outlier must not set the weights
_CLEAR_WIN = 1.5  # standard errors by which another source must beat the first, for a category


@stored("blend", version=2)
@dataclass(frozen=True)
class Blend(Stage):
    sources: tuple[str, ...]  # by name
    weights: Array  # (sources, p) float64. A column adds up to 1; a category takes one source.

    def run(self, state: FillState) -> None:
        mixed = state.backend.xp.zeros(state.values.shape)
        estimates = {source.name: found for source, found in state.estimates.items()}
        for place, name in enumerate(self.sources):
            mixed += estimates[name] * self.weights[place]
        state.filled = state.backend.xp.where(state.gaps, state.clip(mixed), state.values)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        checks.check_type(self.sources, tuple)
        checks.require({source.name for source in sources} >= set(self.sources), "sources")
        checks.check_finite(
            self.weights, (len(self.sources), len(layout.n_levels)), "blend weights"
        )

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        names = ("linear" if name == "helper" else name for name in fields["sources"])
        return fields | {"sources": tuple(names)}

    def __setstate__(self, fields: Fields) -> None:  # only pickles of release 0.1.0 have a state
        vars(self).update(self.upgrade(1, fields))


def _best_on_simplex(products: np.ndarray) -> np.ndarray:
    """Minimise w' G w over weights >= 0 that add up to 1, for a stack (m, s, s) of matrices G."""
    n_sources = products.shape[1]
    best, lowest = np.zeros(products.shape[:2]), np.full(len(products), np.inf)
    for size in range(1, n_sources + 1):
        for subset in map(list, itertools.combinations(range(n_sources), size)):
            block = products[:, subset][:, :, subset] + 1e-6 * np.eye(size)
            raw = np.linalg.solve(block, np.ones((len(products), size, 1)))[..., 0]
            loss = 1 / raw.sum(axis=1)
            better = (raw >= 0).all(axis=1) & (loss < lowest)
            lowest[better], best[better] = loss[better], 0.0
            best[np.ix_(better, subset)] = raw[better] * loss[better, None]
    return best


def _departures(sources: list[Source], pooled: np.ndarray) -> np.ndarray:
    """Return matrices D such that w' D w is the squared distance of w from the usual weights.

    Where those hardly beat the mean over the whole table, the mean takes their place.
    """
    usual = np.array([source.usual_weight for source in sources])
    usual, mean = usual / usual.sum(), np.eye(len(sources))[sources.index(MEAN)]
    skill = 1 - usual @ pooled @ usual / np.maximum(mean @ pooled @ mean, 1e-300)
    trust = np.clip(10 * skill, 0, 1)[..., None]
    departure = np.eye(len(sources)) - (trust * usual + (1 - trust) * mean)[..., None]
    return departure.swapaxes(-1, -2) @ departure


def _fit_weights(trial: Trial, sources: list[Source], fills: np.ndarray) -> np.ndarray:
    """Return (N_FOLDS + 1, p, sources) weights: without each fold in turn, then from all cells."""
    n_levels = trial.state.layout.n_levels
    misses = fills - trial.truth[:, None]
    is_category = n_levels[trial.columns] > 0
    typical = np.sqrt(trial.by_column(misses[:, 0] ** 2))[trial.columns]
    scaled = misses / np.maximum(typical, 1e-6 * np.abs(misses).max(axis=1) + 1e-300)[:, None]
    scaled /= np.maximum(np.abs(scaled).min(axis=1) / _GROSS_MISS, 1)[:, None]
    wins = (misses[:, :1] != 0).astype(float) - (misses != 0)

    def sums(terms: np.ndarray) -> np.ndarray:
        by_fold = np.zeros((N_FOLDS + 1, len(n_levels), *terms.shape[1:]))
        np.add.at(by_fold, (trial.folds, trial.columns), terms)
        return by_fold.sum(axis=0) - by_fold

    products = sums(scaled[:, :, None] * scaled[:, None, :] * ~is_category[:, None, None])
    # Each column has one say in the pool, however badly some source does on it.
    traces = np.trace(products, axis1=2, axis2=3)[..., None, None]
    pooled = (products / np.maximum(traces, 1e-300)).sum(axis=1, keepdims=True)
    pooled /= np.maximum(pooled[..., :1, :1], 1e-300)
    evidence = products + _POOLED_CELLS * pooled + _USUAL_CELLS * _departures(sources, pooled)
    evidence = evidence.reshape(-1, len(sources), len(sources))
    weights = _best_on_simplex(evidence).reshape(products.shape[:3])

    leads = sums(wins) - _CLEAR_WIN * np.sqrt(sums(wins**2))
    leads[..., [not source.for_categories for source in sources]] = -np.inf
    choices = np.eye(len(sources))[leads.argmax(axis=2)]
    unscored = sums(np.ones(len(misses))) == 0
    return np.where(((n_levels > 0) | unscored)[..., None], choices, weights)


class BlendLearner(Learner):
    """Weighs every source that earlier stages offer for blending."""

    def rehearse(self, trial: Trial) -> None:
        estimates = trial.state.estimates
        sources = [source for source in estimates if source.usual_weight is not None]
        # The first is preferred where the hidden cells do not tell them apart.
        first = max(sources, key=lambda source: source.usual_weight or 0.0)
        sources.sort(key=lambda source: source != first)
        fills = np.column_stack([trial.at_hidden(estimates[source]) for source in sources])
        weights = _fit_weights(trial, sources, fills)
        trial.fills = (weights[trial.folds, trial.columns] * fills).sum(axis=1)
        self.names, self.weights = tuple(source.name for source in sources), weights[-1]
        n_levels = trial.state.layout.n_levels
        trial.methods = [self._describe(*pair) for pair in zip(self.weights, n_levels, strict=True)]

    def fit(self, state: FillState) -> list[Stage]:
        stage = Blend(self.names, state.backend.to_device(self.weights.T))
        stage.run(state)
        return [stage]

    def _describe(self, weights: np.ndarray, n_levels: int) -> str:
        """Name the sources that carry a tenth or more of one column, largest first."""
        names = ["mode" if n_levels and name == MEAN.name else name for name in self.names]
        return " + ".join(
            names[i] for i in np.argsort(-weights, kind="stable") if weights[i] >= 0.1
        )
