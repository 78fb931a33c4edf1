"""Choose, for each column, the mix of estimates that did best on hidden cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import N_FOLDS, Trial
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.stages.linear import MEAN
from gpuimpute.imputation.state import FEW_LEVELS, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.storage import checks
from gpuimpute.tags import Fields, stored

# A column's few hidden cells are noisy, so its weights lean on all columns' as on this many cells.
_POOLED_CELLS = 150
# On a small table even those are few, so all weights lean on the usual ones as well.
_USUAL_CELLS = 10
_GROSS_MISS = 5.0  # in typical errors: one outlier must not set the weights
_CLEAR_WIN = 1.5  # standard errors by which another source must beat the first, among many levels
_LEAST_WEIGHT = 0.05  # a source with less is not worth fitting


@stored("blend", version=2)
@dataclass(frozen=True)
class Blend(Stage):
    """Numbers and the probabilities of few levels are mixed. Among many, one source is taken."""

    sources: tuple[str, ...]  # by name
    # (2, sources, p) float64, adding up to 1 over the sources: for a gap whose column's partners
    # are all observed in its row, and for the others.
    weights: Array
    partners: Array  # (p, k) int64, padded with -1
    by_shares: bool

    def run(self, state: FillState) -> None:
        xp, together = state.backend.xp, state.lacks_partner(self.partners)
        sources = {source.name: source for source in state.estimates}
        rows, columns = state.category_gaps
        mixed, shares = xp.zeros(state.values.shape), xp.zeros((len(rows), FEW_LEVELS))
        for place, name in enumerate(self.sources):
            weights = xp.where(together, self.weights[1, place], self.weights[0, place])
            mixed += state.estimates[sources[name]] * weights
            if self.by_shares and len(rows):
                shares += _shares(state, sources[name]) * weights[rows, columns][:, None]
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


def _shares(state: FillState, source: Source) -> Array:
    """A source's probabilities in the `category_gaps`; failing those, 1 for its level."""
    xp = state.backend.xp
    votes = state.estimates[source][state.category_gaps][:, None] == xp.arange(FEW_LEVELS)
    if source not in state.shares:
        return votes.astype(np.float64)
    return xp.where(xp.isnan(state.shares[source]), votes, state.shares[source])


def _best_on_simplex(products: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Minimise w' G w over weights that add up to 1, for (m, s, s) `products` G.

    Without bounds w is proportional to G^-1 1. The source with the lowest weight is dropped, for
    as long as that is under _LEAST_WEIGHT. `usable` is (m, s) bool.
    """
    usable, eye = usable.copy(), np.eye(products.shape[1])
    sizes = np.sqrt(np.diagonal(products, axis1=1, axis2=2) + 1e-12)
    # With a unit diagonal, one ridge suits sources of every size, and equal ones stay solvable.
    scaled = products / sizes[:, :, None] / sizes[:, None, :] + 1e-9 * eye
    while True:
        block = np.where(usable[:, :, None] & usable[:, None, :], scaled, eye)
        raw = np.linalg.solve(block, (usable / sizes)[..., None])[..., 0] / sizes
        weights = raw / raw.sum(axis=1, keepdims=True)
        lowest = np.where(usable, weights, np.inf)
        failing = np.flatnonzero(lowest.min(axis=1) < _LEAST_WEIGHT)
        if not len(failing):
            return weights  # type: ignore[no-any-return]
        usable[failing, lowest[failing].argmin(axis=1)] = False


def _departures(sources: list[Source], pooled: np.ndarray) -> np.ndarray:
    """Return matrices D such that w' D w is the squared distance of w from the usual weights.

    Where those hardly beat the mean over the whole table, the mean takes their place.
    """
    usual = np.array([source.usual_weight for source in sources])
    usual, mean = usual / usual.sum(), np.eye(len(sources))[sources.index(MEAN)]
    plain = np.maximum(mean @ pooled @ mean, 1e-300)
    skill = 1 - np.minimum(usual @ pooled @ usual, plain) / plain
    trust = np.clip(10 * skill, 0, 1)[..., None]
    departure = np.eye(len(sources)) - (trust * usual + (1 - trust) * mean)[..., None]
    return departure.swapaxes(-1, -2) @ departure  # type: ignore[no-any-return]


class _Evidence:
    """Each source's estimate of each hidden cell. A slot is a column, alone or with partners."""

    def __init__(self, trial: Trial, sources: list[Source], partners: np.ndarray) -> None:
        self.trial, self.sources, state = trial, sources, trial.state
        backend, layout = state.backend, state.layout
        self.n_levels, self.few = np.tile(layout.n_levels, 2), np.tile(layout.few_levels, 2)
        p, together = len(partners), state.lacks_partner(backend.to_device(partners))
        self.slots = trial.columns + p * trial.at_hidden(together)
        self.fills = np.column_stack([trial.at_hidden(state.estimates[s]) for s in sources])
        self.voted = self.few[self.slots]
        rows, columns = state.category_gaps
        cells = backend.to_device((trial.rows * p + trial.columns)[self.voted])
        places = backend.xp.searchsorted(rows * p + columns, cells)
        self.shares = np.stack([backend.to_host(_shares(state, s)[places]) for s in sources], 1)

    def sums(self, terms: np.ndarray) -> np.ndarray:
        """(N_FOLDS + 1, slots, ...) sums of `terms`: without each fold in turn, then of all."""
        keys, size = self.trial.folds * len(self.few) + self.slots, (N_FOLDS + 1) * len(self.few)
        flat = terms.reshape(len(terms), int(np.prod(terms.shape[1:])))
        by_fold = np.array([np.bincount(keys, term, size) for term in flat.T], np.float64).T
        by_fold = by_fold.reshape(N_FOLDS + 1, len(self.few), *terms.shape[1:])
        return by_fold.sum(axis=0) - by_fold  # type: ignore[no-any-return]

    def products(self) -> np.ndarray:
        """G = the sum over cells of m m', where m holds the sources' misses in typical errors."""
        misses = (self.fills - self.trial.truth[:, None]) * (self.n_levels[self.slots] == 0)[
            :, None
        ]
        terms = misses[:, :, None] * misses[:, None, :]
        off = self.shares - (self.trial.truth[self.voted, None, None] == np.arange(FEW_LEVELS))
        terms[self.voted] = np.einsum("csl,ctl->cst", off, off)
        squares = np.diagonal(terms, axis1=1, axis2=2)
        means = self.sums(squares)[-1] / np.maximum(self.sums(np.ones(len(terms)))[-1], 1)[:, None]
        typical = np.maximum(means.min(axis=1), 1e-12 * means.max(axis=1) + 1e-300)[self.slots]
        units = np.maximum(typical, squares.min(axis=1) / _GROSS_MISS**2)
        return self.sums(terms / units[:, None, None])

    def fit(self) -> np.ndarray:
        """Return (N_FOLDS + 1, slots, sources) weights."""
        sources, products = self.sources, self.products()
        # Each slot has one say in the pool of its kind, however badly some source does on it.
        says = products / np.maximum(np.trace(products, axis1=2, axis2=3), 1e-300)[..., None, None]
        pooled = np.zeros_like(products)
        for kind in (self.few, self.n_levels == 0):
            pooled[:, kind] = says[:, kind].sum(axis=1, keepdims=True)
        best = np.diagonal(pooled, axis1=2, axis2=3).min(axis=2)
        pooled /= np.maximum(best, 1e-12)[..., None, None]
        evidence = products + _POOLED_CELLS * pooled + _USUAL_CELLS * _departures(sources, pooled)
        for_levels = np.array([source.for_categories for source in sources])
        usable = np.broadcast_to(for_levels | (self.n_levels == 0)[:, None], evidence.shape[:3])
        weights = _best_on_simplex(
            evidence.reshape(-1, *evidence.shape[2:]), usable.reshape(-1, len(sources))
        ).reshape(usable.shape)

        wrong = self.fills != self.trial.truth[:, None]
        wins = wrong[:, :1].astype(float) - wrong
        leads = np.where(
            usable, self.sums(wins) - _CLEAR_WIN * np.sqrt(self.sums(wins**2)), -np.inf
        )
        unscored = self.sums(np.ones(len(wins))) == 0
        chooses = (self.n_levels > 0) & ~self.few | unscored
        weights = np.where(chooses[..., None], np.eye(len(sources))[leads.argmax(axis=2)], weights)
        # A column that was hidden in only one of the two ways has the same weights for both.
        other = np.roll(np.arange(len(self.few)), len(self.few) // 2)
        return np.where((unscored & ~unscored[:, other])[..., None], weights[:, other], weights)

    def blended(self, weights: np.ndarray) -> np.ndarray:
        """Each hidden cell's fill, by the weights that were fitted without its fold."""
        own = weights[self.trial.folds, self.slots]
        fills = (own * self.fills).sum(axis=1)
        fills[self.voted] = (own[self.voted, :, None] * self.shares).sum(axis=1).argmax(axis=1)
        return fills  # type: ignore[no-any-return]


class BlendLearner(Learner):
    """Weighs every source that earlier stages offer for blending."""

    def tune(self, trial: Trial) -> Blend:
        sources = [source for source in trial.state.estimates if source.usual_weight is not None]
        # The first is preferred where the hidden cells do not tell them apart.
        first = max(sources, key=lambda source: source.usual_weight or 0.0)
        sources.sort(key=lambda source: source != first)
        partners = trial.training.links.partners
        with trial.state.backend.stage("weigh"):
            evidence = _Evidence(trial, sources, partners)
            weights = evidence.fit()
            trial.set_fills(evidence.blended(weights))

        both = weights[-1].reshape(2, len(partners), len(sources)).swapaxes(1, 2)
        weighted = both.any(axis=0)
        trial.findings.blended = dict(zip(sources, weighted, strict=True))
        used = weighted.any(axis=1)
        names = tuple(source.name for source, kept in zip(sources, used, strict=True) if kept)
        stage = Blend(names, both[:, used], partners, True)
        for column, n_levels in enumerate(trial.state.layout.n_levels):
            usual = stage.weights[int((partners[column] >= 0).any()), :, column]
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
