"""Passes of proximity imputation: grow a forest on the current fill, and refill from its leaves."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array, Forest, LeafIndex, Splitter
from gpuimpute.imputation.stages.base import PROXIMITY, Work
from gpuimpute.imputation.stages.column_forests import EVEN_BINS
from gpuimpute.models.binning import Binning, fit_binning
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.proximity.fill import Rule, fill_from_donors, index_donors
from gpuimpute.seeds import spawn_seeds


@dataclass(frozen=True)
class Recipe:
    """How a pass grows its forest and fills from it."""

    rule: Rule
    splitter: Splitter = "random"
    min_leaf: int | None = None  # None: 3 for random splits; R's 1, or 5 for a numeric label
    synthetic: str = "marginal"
    out_of_bag: bool = False
    cuml: bool = False


@dataclass(frozen=True)
class ProximityPass:
    forest: Forest
    index: LeafIndex


@dataclass(frozen=True)
class ProximityFill:
    """Passes that take their donors from the fitted rows."""

    donors: Array  # (n, p) float64: the fitted rows, with their gaps
    binning: Binning
    rule: Rule
    passes: tuple[ProximityPass, ...]
    skipped: int | None  # the label's column, which a forest predicts instead

    def run(self, work: Work) -> None:
        for one in self.passes:
            bins = self.binning(work.backend, work.current)
            with work.backend.stage("apply"):
                leaves = work.backend.apply(one.forest, bins)
            self.refill(work, leaves, one.index)

    def refill(self, work: Work, leaves: Array, index: LeafIndex) -> None:
        n_levels = work.layout.n_levels
        wanted = work.gaps & work.backend.to_device(np.arange(len(n_levels)) != self.skipped)
        fills = fill_from_donors(
            work.backend, leaves, index, self.donors, n_levels, wanted, self.rule
        )
        work.offer("proximity", fills)


class ProximityGrower:
    """Grows passes on one table. With a `label` column the forests predict it; without one they
    tell the real rows from synthetic ones."""

    def __init__(self, work: Work, recipe: Recipe, label: int | None, seed: int) -> None:
        self.work, self.recipe, self.label, self.seed = work, recipe, label, seed
        layout = work.layout
        self.columns = np.flatnonzero(layout.predictors & (np.arange(len(layout.lows)) != label))
        binning = fit_binning(work.backend, work.values, layout.n_levels, EVEN_BINS)
        self.empty = ProximityFill(work.values, binning, recipe.rule, (), label)

    def stage(self, passes: list[ProximityPass]) -> ProximityFill:
        empty = self.empty
        return ProximityFill(empty.donors, empty.binning, empty.rule, tuple(passes), empty.skipped)

    def grow_pass(self, n_trees: int, number: int) -> ProximityPass:
        work, backend, recipe = self.work, self.work.backend, self.recipe
        xp, n_rows = backend.xp, len(work.values)
        forest_seed, synthetic_seed = spawn_seeds(self.seed, 2, PROXIMITY, number).tolist()
        bins = grown_on = self.empty.binning(backend, work.current)
        if self.label is None:
            grown_on = xp.concatenate([bins, self._synthetic(bins, synthetic_seed)])
            n_classes, target = 2, xp.arange(2 * n_rows) // n_rows
        else:
            n_classes = int(work.layout.n_levels[self.label])
            target = (class_codes if n_classes else fixed_point)(
                backend, work.current[:, self.label]
            )

        n_columns = len(self.columns)
        max_features = max(1, math.isqrt(n_columns) if n_classes else n_columns // 3)
        min_leaf = recipe.min_leaf or (3 if recipe.splitter == "random" else 1 if n_classes else 5)
        if recipe.splitter == "random" and self.label is None:
            # Choosing among more columns finds the synthetic rows sooner, which leaves the real
            # ones in a few large leaves.
            max_features = 1
        batch = make_batch(
            backend,
            n_levels=work.layout.n_levels,
            targets=target,
            n_classes=n_classes,
            columns=self.columns if n_columns else np.array([-1]),
            seeds=[forest_seed],
            n_trees=n_trees,
            max_features=max_features,
            bag=1.0 if recipe.splitter == "random" and not recipe.out_of_bag else "bootstrap",
            min_leaf=min_leaf,
            splitter=recipe.splitter,
            content="nothing",
        )
        with backend.stage("grow"):
            if recipe.cuml and n_columns:
                from gpuimpute.models.cuml import grow_cuml

                # cuML takes no list of columns, but it cannot split on a constant one.
                allowed = np.isin(np.arange(bins.shape[1]), self.columns).astype(np.uint8)
                forest = grow_cuml(
                    backend,
                    grown_on * backend.to_device(allowed),
                    target,
                    n_classes,
                    n_trees=n_trees,
                    max_features=math.ceil(max_features * len(allowed) / n_columns),
                    min_leaf=min_leaf,
                    seed=forest_seed,
                )
            else:
                forest = backend.grow(grown_on, batch)
        with backend.stage("apply"):
            leaves = backend.apply(forest, bins, batch if recipe.out_of_bag else None)
        index = index_donors(backend, forest, leaves, recipe.rule)
        self.empty.refill(work, leaves, index)
        return ProximityPass(forest, index)

    def _synthetic(self, bins: Array, seed: int) -> Array:
        """Rows with the real columns' ranges, or their distributions, but no dependence."""
        backend, xp, layout = self.work.backend, self.work.backend.xp, self.work.layout
        n_rows, n_columns = bins.shape
        with backend.stage("synthetic rows"):
            draws = xp.arange(n_rows * n_columns, dtype=np.uint64).reshape(n_rows, n_columns)
            draws += np.uint64(seed << 32)
            for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                draws *= np.uint64(multiplier)
                draws ^= draws >> np.uint64(31)
            draws = (draws >> np.uint64(32)).astype(np.int64)
            if self.recipe.synthetic == "marginal":
                return bins[draws * n_rows >> 32, xp.arange(n_columns)]
            # A level owns the unit interval around its code.
            margin = np.where(layout.n_levels > 0, 0.5, 0.0)
            sides = backend.to_device((layout.highs - layout.lows + 2 * margin) / 2**32)
            points = draws * sides + backend.to_device(layout.lows - margin)
        return self.empty.binning(backend, points)
