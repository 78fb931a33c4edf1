"""Fit the weights of a blend to the trial's hidden cells. This is stacking (Breiman 1996).

Let m hold the sources' misses in one hidden cell, and let G be the sum of m m' over a column's
cells. Weights w then have the squared error w' G w, which is minimised over weights that are
positive and add up to 1. A column has few hidden cells, so its G is shrunk twice: towards the G of
all similar columns, and towards the sources' usual weights.

Each column has two cases with weights of their own. In the first, the row has all of the column's
partners, which are the columns that often go missing with it. In the second it lacks one.
All weights are fitted without each fold of the hidden cells in turn, and last with all the cells.
So most arrays here are (N_FOLDS + 1, cases, ...), on the host.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import N_FOLDS, Trial
from gpuimpute.imputation.stages.linear import MEAN
from gpuimpute.imputation.state import FEW_LEVELS, FillState, Source

# The similar columns count as this many hidden cells. More would steady a column's weights, and
# hide how it differs from the others.
_POOLED_CELLS = 150
_USUAL_CELLS = 10  # The usual weights count as this many, which matters only in a small table.
_GROSS_MISS = 5.0  # Misses are capped at this many typical errors, so no outlier sets the weights.
_CLEAR_WIN = 1.5  # Among many levels, a source must beat the first by this many standard errors.
_LEAST_WEIGHT = 0.05  # A source with less weight is not worth fitting.


def level_shares(state: FillState, source: Source) -> Array:
    """A source's probabilities in the `category_gaps`. If it gives none, its level gets 1."""
    xp = state.backend.xp
    votes = state.estimates[source][state.category_gaps][:, None] == xp.arange(FEW_LEVELS)
    if source not in state.shares:
        return votes.astype(np.float64)
    return xp.where(xp.isnan(state.shares[source]), votes, state.shares[source])


class HiddenEstimates:
    """Each source's estimate of each hidden cell. An earlier source wins a tie."""

    def __init__(self, trial: Trial, sources: list[Source], partners: np.ndarray) -> None:
        self.trial, self.sources = trial, sources
        state, training = trial.state, trial.training
        backend, layout, p = state.backend, state.layout, state.layout.n_columns

        # These describe the 2 p cases.
        self.is_number = np.tile(layout.n_levels == 0, 2)
        self.has_few_levels = np.tile(layout.few_levels, 2)
        self.is_modelled = np.tile(training.to_model, 2)
        self.has_own_gaps = np.tile(training.to_model & ~training.complete, 2)

        lacks_partner = trial.at_hidden(state.lacks_partner(backend.to_device(partners)))
        self.cases = trial.columns + p * lacks_partner  # of each hidden cell
        self.fills = np.column_stack([trial.at_hidden(state.estimates[one]) for one in sources])

        # The cells of few levels also get (sources, FEW_LEVELS) probabilities.
        self.has_shares = self.has_few_levels[self.cases]
        rows, columns = state.category_gaps
        cells = backend.to_device((trial.rows * p + trial.columns)[self.has_shares])
        places = backend.xp.searchsorted(rows * p + columns, cells)
        shares = [backend.to_host(level_shares(state, one)[places]) for one in sources]
        self.shares = np.stack(shares, axis=1)

    def fit_weights(self, least_gain: float) -> np.ndarray:
        """Return (N_FOLDS + 1, cases, sources) weights.

        A source is dropped where it lowers the error by less than `least_gain` times its cost.
        """
        own = self._products_of_misses()
        pooled = self._pool(own)
        products = own + _POOLED_CELLS * pooled + _USUAL_CELLS * self._departures(pooled)
        usable = np.broadcast_to(self._usable(), own.shape[:3])
        weights = self._without_poor_bargains(products, usable, least_gain)

        # Levels cannot be averaged when there are many, so those columns take one source.
        is_unscored = self._sums(np.ones(len(self.cases))) == 0
        takes_one = ~(self.is_number | self.has_few_levels) | is_unscored
        only_winner = np.eye(len(self.sources))[self._clear_winners(usable)]
        weights = np.where(takes_one[..., None], only_winner, weights)

        # A column that was hidden in only one of its two cases has the same weights for both.
        other_case = np.roll(np.arange(len(self.is_number)), len(self.is_number) // 2)
        borrows = is_unscored & ~is_unscored[:, other_case]
        return np.where(borrows[..., None], weights[:, other_case], weights)

    def blend(self, weights: np.ndarray) -> np.ndarray:
        """Each hidden cell's fill, by the weights that were fitted without its fold."""
        own = weights[self.trial.folds, self.cases]
        fills: np.ndarray = (own * self.fills).sum(axis=1)
        shares = (own[self.has_shares, :, None] * self.shares).sum(axis=1)
        fills[self.has_shares] = shares.argmax(axis=1)
        return fills

    def _usable(self) -> np.ndarray:
        """(cases, sources) bool: the source has estimates for the case's column."""
        usable = np.ones((len(self.is_number), len(self.sources)), bool)
        for place, source in enumerate(self.sources):
            if source in self.trial.candidates:
                usable[:, place] = np.tile(self.trial.candidates[source], 2)
            usable[:, place] &= self.is_number | source.for_categories
            # A column that needs no model must not make a source be fitted.
            usable[:, place] &= self.is_modelled | (source == MEAN)
        return usable

    def _sums(self, terms: np.ndarray) -> np.ndarray:
        """Sum one term for each hidden cell by case: without each fold in turn, then over all."""
        shape = (N_FOLDS + 1, len(self.is_number))
        keys = np.ravel_multi_index((self.trial.folds, self.cases), shape)
        entries = terms.reshape(len(terms), int(np.prod(terms.shape[1:]))).T
        by_fold = np.array([np.bincount(keys, entry, np.prod(shape)) for entry in entries], float)
        by_fold = by_fold.T.reshape(*shape, *terms.shape[1:])
        return np.asarray(by_fold.sum(axis=0) - by_fold)  # The last fold has no cells.

    def _products_of_misses(self) -> np.ndarray:
        """Return each case's G, in units of the best source's mean squared error."""
        truth = self.trial.truth
        misses = (self.fills - truth[:, None]) * self.is_number[self.cases, None]
        products = misses[:, :, None] * misses[:, None, :]
        # For probabilities the squared error is the Brier score.
        share_misses = self.shares - (truth[self.has_shares, None, None] == np.arange(FEW_LEVELS))
        products[self.has_shares] = np.einsum("csl,ctl->cst", share_misses, share_misses)

        squares = np.diagonal(products, axis1=1, axis2=2)
        n_cells = np.maximum(self._sums(np.ones(len(squares)))[-1], 1)
        means = self._sums(squares)[-1] / n_cells[:, None]
        typical = np.maximum(means.min(axis=1), 1e-12 * means.max(axis=1) + 1e-300)
        # A cell that even the best source misses grossly gets a larger unit.
        units = np.maximum(typical[self.cases], squares.min(axis=1) / _GROSS_MISS**2)
        return self._sums(products / units[:, None, None])

    def _pool(self, products: np.ndarray) -> np.ndarray:
        """For each case, the G of one typical cell among all numbers, or among all categories."""
        # Dividing by the trace makes every case count the same, however badly a source does in it.
        traces = np.maximum(np.trace(products, axis1=2, axis2=3), 1e-300)
        equalised = products / traces[..., None, None]
        pooled = np.zeros_like(products)
        for kind in (self.is_number, self.has_few_levels):
            # Columns with gaps of their own then get a pool without the complete columns. Their
            # weights are thus the same whether or not those were modelled.
            for members in (kind & self.is_modelled, kind & self.has_own_gaps):
                pooled[:, members] = equalised[:, members].sum(axis=1, keepdims=True)
        least_error = np.diagonal(pooled, axis1=2, axis2=3).min(axis=2)
        return np.asarray(pooled / np.maximum(least_error, 1e-12)[..., None, None])

    def _departures(self, pooled: np.ndarray) -> np.ndarray:
        """Return matrices D such that w' D w is the squared distance of w from the usual weights.

        Where the usual weights hardly beat the column's mean, the mean takes their place.
        """
        identity = np.eye(len(self.sources))
        usual = np.array([source.usual_weight for source in self.sources])
        usual, only_mean = usual / usual.sum(), identity[self.sources.index(MEAN)]
        error_of_mean = np.maximum(only_mean @ pooled @ only_mean, 1e-300)
        skill = 1 - np.minimum(usual @ pooled @ usual, error_of_mean) / error_of_mean
        trust = np.clip(10 * skill, 0, 1)[..., None]  # A tenth less error earns full trust.
        expected = trust * usual + (1 - trust) * only_mean
        departure = identity - expected[..., None]
        return np.asarray(departure.swapaxes(-1, -2) @ departure)

    def _without_poor_bargains(
        self, products: np.ndarray, usable: np.ndarray, least_gain: float
    ) -> np.ndarray:
        """Return the best weights, after dropping each costly source where it gains too little."""
        weights, errors = _best_weights(products, usable)
        costly = [place for place, source in enumerate(self.sources) if source.cost * least_gain]
        for place in sorted(costly, key=lambda place: -self.sources[place].cost):
            source, others = self.sources[place], usable & (np.arange(len(self.sources)) != place)
            other_weights, other_errors = _best_weights(products, others)
            gains = other_errors / np.maximum(errors, 1e-300) - 1
            if source.serves_all_columns:
                gains = self._over_table(gains)
            dropped = gains < least_gain * source.cost
            usable = np.where(dropped[..., None], others, usable)
            weights = np.where(dropped[..., None], other_weights, weights)
            errors = np.where(dropped, other_errors, errors)
        return weights

    def _over_table(self, gains: np.ndarray) -> np.ndarray:
        """Give every case the mean gain of the cases that the table's own gaps are in."""
        counted = self.has_own_gaps if self.has_own_gaps.any() else self.is_modelled
        n_cells = self._sums(self.trial.weights)[-1] * counted
        means = (gains * n_cells).sum(axis=1, keepdims=True) / max(n_cells.sum(), 1)
        return np.broadcast_to(means, gains.shape)

    def _clear_winners(self, usable: np.ndarray) -> np.ndarray:
        """The source that is right most often, if it clearly beats the first, or else the first."""
        wrong = self.fills != self.trial.truth[:, None]
        wins = wrong[:, :1].astype(float) - wrong
        sure_leads = self._sums(wins) - _CLEAR_WIN * np.sqrt(self._sums(wins**2))
        return np.asarray(np.where(usable, sure_leads, -np.inf).argmax(axis=2))


def _best_weights(products: np.ndarray, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minimise w' G w for each (s, s) matrix G of `products`. Return the weights and the minima.

    Without bounds, w is proportional to G^-1 1. The source with the lowest weight is dropped, for
    as long as that weight is under _LEAST_WEIGHT. Only the (s,) bool `usable` sources take part.
    """
    usable, identity = usable.copy(), np.eye(products.shape[-1])
    sizes = np.sqrt(np.diagonal(products, axis1=-2, axis2=-1) + 1e-12)
    # With a unit diagonal, one ridge suits sources of every size, and equal ones stay solvable.
    scaled = products / sizes[..., :, None] / sizes[..., None, :] + 1e-9 * identity
    weights, unsettled = np.zeros(usable.shape), np.ones(usable.shape[:-1], bool)
    while unsettled.any():
        kept, size = usable[unsettled], sizes[unsettled]
        matrices = np.where(kept[:, :, None] & kept[:, None, :], scaled[unsettled], identity)
        raw = np.linalg.solve(matrices, (kept / size)[..., None])[..., 0] / size
        weights[unsettled] = raw / raw.sum(axis=1, keepdims=True)
        candidates = np.where(usable, weights, np.inf)
        unsettled = candidates.min(axis=-1) < _LEAST_WEIGHT
        usable[(*np.nonzero(unsettled), candidates[unsettled].argmin(axis=1))] = False
    return weights, np.einsum("...s,...st,...t->...", weights, products, weights)
