"""One forest for each column, predicting it from the others, all grown in one batch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import SPLIT_CLASSES, TARGET_UNIT, Array, Batch, Forest, Splitter
from gpuimpute.imputation.stages.base import COLUMN_FORESTS, Work
from gpuimpute.models.binning import Binning, fit_binning
from gpuimpute.models.forest import class_codes, fixed_point, make_batch, queries
from gpuimpute.seeds import spawn_seeds

MAX_PREDICTORS = 63  # with the helper, four vectors of 16
EVEN_BINS = 0.5  # squared error is made in the tails, which bins of equal counts would blur
_CHECKED_ROWS = 1000  # whose out-of-bag predictions are scored
_ROWS_IN_A_PASS = 2**25  # drawn by all trees together: it bounds the time and the model's size
_CHECKED_SHARES = 2**17  # fewer rows are scored where a column has very many levels
_ANSWER_BYTES = {"cpu": 2**23, "cuda": 2**30}  # held at once; enough to keep the device busy
_BAG = 0.7
_GOOD_HELPER = 0.7  # the share of a column's variance that it explains


@dataclass(frozen=True)
class ColumnForests:
    """Forests for numeric columns, or for categorical ones."""

    columns: tuple[int, ...]
    binning: Binning  # of the current fill and, beside it, the helper's estimates if there are any
    forest: Forest
    # (F,) float64. For a number, the multiple of the helper's estimate that the trees add to.
    # For a category, the weight of the trees' class shares against `priors`.
    slopes: Array
    priors: Array  # (F, most levels) float64; no columns for numbers

    def run(self, work: Work, bins: Array | None = None) -> None:
        backend, xp = work.backend, work.backend.xp
        bins = _bin(work, self.binning) if bins is None else bins
        with backend.stage("predict"):
            columns = backend.to_device(np.array(self.columns))
            fills = xp.full(work.values.shape, np.nan)
            width = max(1, self.priors.shape[1])
            step = max(
                1, min(backend.budget, _ANSWER_BYTES[backend.name]) // (32 * width * len(columns))
            )
            for first in range(0, len(bins), step):
                wanted = work.gaps[first : first + step][:, columns].T
                rows, offsets = queries(backend, wanted)
                rows, forests = rows + np.int32(first), xp.nonzero(wanted)[0]
                answers = backend.predict(self.forest, bins, rows, offsets, width)
                slopes = self.slopes[forests]
                if self.priors.shape[1]:
                    shares = (answers - self.priors[forests]) * slopes[:, None] + self.priors[
                        forests
                    ]
                    best = xp.where(xp.isnan(shares), 0.0, shares).argmax(axis=1)
                    found = xp.where(xp.isnan(answers[:, 0]), np.nan, best)
                else:
                    found = 2 * answers[:, 0] + slopes * _helper(work)[rows, columns[forests]]
                fills[rows, columns[forests]] = found
            work.offer("columnwise", fills)


def _helper(work: Work) -> Array:
    return work.estimates.get("helper", work.current)


def _features(work: Work) -> Array:
    if "helper" not in work.estimates:
        return work.current
    return work.backend.xp.concatenate([work.current, work.estimates["helper"]], axis=1)


def _bin(work: Work, binning: Binning) -> Array:
    return binning(work.backend, work.backend.xp.ascontiguousarray(_features(work)))


class ColumnGrower:
    """Grows passes of forests on one table.

    `predictors` is (p, q): the columns that each column's trees may split on, padded with -1.
    """

    def __init__(
        self, work: Work, predictors: np.ndarray, seed: int, splitter: Splitter = "random"
    ) -> None:
        self.work, self.seed, self.splitter = work, seed, splitter
        backend, n_levels = work.backend, work.layout.n_levels
        self.n_observed = backend.to_host((~work.gaps).sum(axis=0))
        self.n_levels, self.predictors = n_levels, predictors
        self.checked = np.unique(np.linspace(0, len(work.values) - 1, _CHECKED_ROWS).astype(int))
        self.truth = backend.to_host(work.values[backend.to_device(self.checked)])
        self.explained = np.zeros(len(n_levels))
        if "helper" in work.estimates:
            self.n_levels = np.concatenate([n_levels, np.zeros_like(n_levels)])
            self.explained = self._explained_by_helper()
            # A weak helper has partly memorised the fitted rows, and would crowd out better splits.
            offered = (self.explained > _GOOD_HELPER) | (n_levels > 0)
            helpers = np.where(offered, len(n_levels) + np.arange(len(n_levels)), -1)
            self.predictors = -np.sort(-np.column_stack([helpers, predictors]), axis=1)
        self.binning = fit_binning(backend, _features(work), self.n_levels, EVEN_BINS)

    def _explained_by_helper(self) -> np.ndarray:
        backend = self.work.backend
        helper = backend.to_host(self.work.estimates["helper"][backend.to_device(self.checked)])
        counts = np.maximum((~np.isnan(self.truth)).sum(axis=0), 1)
        spread = np.nansum((self.truth - np.nansum(self.truth, axis=0) / counts) ** 2, axis=0)
        missed = np.nansum((self.truth - helper) ** 2, axis=0)
        return np.clip(1 - missed / np.maximum(spread, 1e-300), 0, 1)

    def grow_pass(
        self, wanted: np.ndarray, n_trees: int, number: int
    ) -> tuple[list[ColumnForests], np.ndarray]:
        """Refill the columns in (p,) bool `wanted`; return the stages and each out-of-bag loss.

        Categories go first, as the helper leaves them at their mode. Those with many levels form
        a batch of their own, so that the others' answers stay narrow.
        """
        n_levels = self.work.layout.n_levels
        many = n_levels > SPLIT_CLASSES
        stages, losses = [], np.full(len(n_levels), np.nan)
        for kind in ((n_levels > 0) & ~many, many, n_levels == 0):
            columns = np.flatnonzero(wanted & kind)
            if len(columns):
                stage, losses[columns] = self._grow(columns, n_trees, number)
                stages.append(stage)
        return stages, losses

    def _grow(
        self, columns: np.ndarray, n_trees: int, number: int
    ) -> tuple[ColumnForests, np.ndarray]:
        work, backend = self.work, self.work.backend
        n_classes, explained = self.n_levels[columns], self.explained[columns]
        chosen, bins = backend.to_device(columns), _bin(work, self.binning)
        targets, slopes = work.values[:, chosen], np.where(explained > _GOOD_HELPER, explained, 0.0)
        if n_classes.any():
            targets, share, min_split = class_codes(backend, targets.T), 0.6, 8
        else:
            # The trees learn what the helper misses, halved to stay within [-1, 1].
            missed = targets - _helper(work)[:, chosen] * backend.to_device(slopes)
            targets, share, min_split = fixed_point(backend, missed.T / 2), 0.7, 5
        n_predictors = (self.predictors[columns] >= 0).sum(axis=1)
        max_features = np.ceil(share * n_predictors)
        if self.splitter == "best":  # Breiman's settings
            max_features = np.sqrt(n_predictors) if n_classes.any() else n_predictors / 3
            min_split = 2 if n_classes.any() else 6
        most_rows = max(_ROWS_IN_A_PASS / (n_trees * len(self.predictors)), 100)
        batch = make_batch(
            backend,
            n_levels=self.n_levels,
            targets=targets,
            weights=~work.gaps[:, chosen].T,
            n_classes=n_classes,
            columns=self.predictors[columns],
            seeds=spawn_seeds(self.seed, len(self.predictors), COLUMN_FORESTS, number)[columns],
            n_trees=n_trees,
            max_features=max_features,
            bag=np.minimum(_BAG, most_rows / np.maximum(self.n_observed[columns], 1)),
            min_split=min_split,
            splitter=self.splitter,
        )
        with backend.stage("grow"):
            forest = backend.grow(bins, batch)
        with backend.stage("predict"):
            slopes, priors, losses = self._check(forest, batch, bins, columns, slopes)
        stage = ColumnForests(
            tuple(columns.tolist()),
            self.binning,
            forest,
            backend.to_device(slopes),
            backend.to_device(priors),
        )
        stage.run(work, bins)
        return stage, losses

    def _check(
        self, forest: Forest, batch: Batch, bins: Array, columns: np.ndarray, slopes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Score out-of-bag predictions, and learn from them how far class shares can be trusted."""
        backend, truth = self.work.backend, self.truth[:, columns].T
        width = int(batch.n_classes.max())
        stride = 1
        if width > SPLIT_CLASSES:
            stride += len(self.checked) * int(self.n_levels.max()) // _CHECKED_SHARES
        forests, places = np.nonzero(~np.isnan(truth) & (np.arange(truth.shape[1]) % stride == 0))
        offsets = np.searchsorted(forests, np.arange(len(columns) + 1)).astype(np.int64)
        rows = backend.to_device(self.checked[places].astype(np.int32))
        answers = backend.to_host(
            backend.predict(forest, bins, rows, offsets, max(width, 1), batch)
        )
        priors = np.zeros((len(columns), width))

        def by_forest(terms: np.ndarray) -> np.ndarray:
            return np.bincount(forests, np.nan_to_num(terms), len(columns))

        if width:
            hits = np.arange(len(forests)), truth[forests, places].astype(np.int64)
            np.add.at(priors, (forests, hits[1]), 1.0)
            priors /= np.maximum(priors.sum(axis=1, keepdims=True), 1)
            leads = answers - priors[forests]
            gains = leads[hits] - _row_sums(leads * priors[forests])
            # Less a standard error, so that a column of noise falls back to its mode.
            gain = by_forest(gains) - np.sqrt(by_forest(gains**2))
            slopes = np.clip(gain / np.maximum(by_forest(_row_sums(leads**2)), 1e-300), 0, 1)
            answers[hits] -= 1
            losses = by_forest(_row_sums(answers**2))
        else:
            targets = backend.to_host(batch.targets[backend.to_device(forests), rows])
            losses = by_forest((answers[:, 0] - targets / TARGET_UNIT) ** 2)
        return slopes, priors, losses / np.maximum(by_forest(~np.isnan(answers[:, 0])), 1)


def _row_sums(terms: np.ndarray) -> np.ndarray:
    """Sum left to right, so that padding a row with zeros cannot change its last bit."""
    return np.cumsum(terms, axis=1)[:, -1]
