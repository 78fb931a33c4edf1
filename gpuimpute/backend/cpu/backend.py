"""The CPU as a `Backend`. Each primitive is the function of its name in this folder."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from gpuimpute.backend.base import Backend
from gpuimpute.backend.cpu import (
    bayes,
    boost,
    draws,
    floats,
    grow,
    neighbours,
    prune,
    route,
    sums,
    tables,
)
from gpuimpute.backend.cpu import mixture as mixtures
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.memory import free_host_memory
from gpuimpute.backend.types import (
    NUMPY,
    Array,
    ArrayModule,
    Batch,
    BoostingPlan,
    ClassRuns,
    Forest,
    LeafIndex,
    Mixture,
    Pruning,
    Scales,
    StretchRule,
    Terms,
)

_DEFAULT_BUDGET = 2**28  # larger workspaces are no faster on a CPU


class CpuBackend(Backend):
    name = place = "cpu"

    def __init__(self, n_jobs: int | None = None, memory: int | None = None) -> None:
        self.n_jobs = n_jobs
        self.threads = Threads(n_jobs)
        self.description = f"CPU, {self.threads.count} thread{'s' * (self.threads.count > 1)}"
        self.budget = min(_DEFAULT_BUDGET, (memory or free_host_memory()) // 4)

    @property
    def xp(self) -> ArrayModule:
        return NUMPY

    def to_device(self, array: Array) -> Array:
        if type(array) is np.ndarray and array.flags.c_contiguous and array.flags.writeable:
            return array
        # Numba compiles a kernel again for an array that is read-only.
        return np.require(self.to_host(array), requirements=["C", "W"])

    def to_host(self, array: Array | np.generic) -> np.ndarray:
        if hasattr(array, "__cuda_array_interface__"):
            return cast(Any, array).get()
        return np.asarray(array)

    def synchronize(self) -> None:
        pass

    def free_memory(self) -> int:
        return free_host_memory()

    def encode_floats(self, raw: np.ndarray, scales: Scales, out: Array) -> np.ndarray:
        return floats.encode_floats(self.threads, raw, scales, out)

    def fill_floats(
        self, raw: np.ndarray, scales: Scales, filled: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        return floats.fill_floats(self.threads, raw, scales, filled)

    def take_cells(
        self, values: Array, columns: list[int], masks: list[np.ndarray]
    ) -> list[np.ndarray]:
        return [values[:, j][np.flatnonzero(mask)] for j, mask in zip(columns, masks, strict=True)]

    def medians(self, values: Array, cells: Array) -> Array:
        return floats.medians(self.threads, self.to_device(values), self.to_device(cells))

    def bin_values(self, values: Array, edges: Array, gap_bins: Array) -> Array:
        return route.bin_values(self.threads, values, edges, gap_bins)

    def grow(self, bins: Array, batch: Batch) -> Forest:
        return grow.grow(self.threads, bins, batch)

    def boost(self, bins: Array, plan: BoostingPlan) -> tuple[Forest, Array]:
        return boost.boost(self.threads, bins, plan)

    def apply(self, forest: Forest, bins: Array, out_of_bag: Batch | None = None) -> Array:
        return route.apply(self.threads, forest, bins, out_of_bag)

    def predict(
        self,
        forest: Forest,
        bins: Array,
        rows: Array,
        row_offsets: np.ndarray,
        width: int,
        out_of_bag: Batch | None = None,
    ) -> Array:
        return route.predict(self.threads, forest, bins, rows, row_offsets, width, out_of_bag)

    def index_leaves(self, leaves: Array, offsets: Array, cap: int) -> LeafIndex:
        return neighbours.index_leaves(self.threads, leaves, offsets, cap)

    def nearest(
        self, leaves: Array, index: LeafIndex, k: int, by_size: bool
    ) -> tuple[Array, Array]:
        return neighbours.nearest(self.threads, leaves, index, k, by_size)

    def fill_nearest(
        self,
        leaves: Array,
        index: LeafIndex,
        k: int,
        by_size: bool,
        donors: Array,
        n_levels: Array,
        wanted: Array,
    ) -> Array:
        return neighbours.fill_nearest(
            self.threads, leaves, index, k, by_size, donors, n_levels, wanted
        )

    def sum_leaf_mates(
        self, leaves: Array, index: LeafIndex, by_size: bool, features: Array
    ) -> Array:
        return neighbours.sum_leaf_mates(
            self.threads, leaves, index, by_size, features, self.budget
        )

    def expect(self, mixture: Mixture, scores: Array) -> Array:
        return mixtures.expect(self.threads, mixture, scores)

    def count_shared(self, leaves: Array) -> Array:
        return neighbours.count_shared(self.threads, leaves)

    def uniforms(self, keys: Array, positions: Array) -> Array:
        return draws.uniforms(self.threads, keys, positions)

    def evaluate_terms(self, terms: Terms, tables: Array, rows: Array) -> Array:
        return draws.evaluate_terms(self.threads, terms, tables, rows)

    def search_sorted(self, ascending: Array, values: Array) -> Array:
        return draws.search_sorted(self.threads, ascending, values)

    def pick_members(self, forest: Forest, bins: Array, chances: Array) -> Array:
        return draws.pick_members(self.threads, forest, bins, chances)

    def prune(self, forest: Forest, n_classes: int, rule: Pruning) -> tuple[Array, Array]:
        return prune.prune(self.threads, forest, n_classes, rule)

    def add_in_order(self, totals: Array, places: Array, values: Array) -> None:
        sums.add_in_order(self.threads, totals, places, values)

    def count_cells(self, cells: Array) -> Array:
        return tables.count_cells(self.threads, cells)

    def find_stretches(self, values: Array, gaps: Array, rule: StretchRule) -> np.ndarray:
        return tables.find_stretches(self.threads, values, gaps, rule)

    def random_words(self, shape: tuple[int, int], seed: int) -> Array:
        return tables.random_words(self.threads, shape, seed)

    def sum_by_class(
        self, values: Array, level_starts: np.ndarray, runs: ClassRuns, weights: Array
    ) -> tuple[Array, Array]:
        return bayes.sum_by_class(self.threads, values, level_starts, runs, weights)

    def log_likelihood(
        self,
        values: Array,
        level_starts: np.ndarray,
        gaussians: Array,
        log_shares: Array,
        fits: Array,
        rows: Array,
    ) -> Array:
        return bayes.log_likelihood(
            self.threads, values, level_starts, gaussians, log_shares, fits, rows
        )
