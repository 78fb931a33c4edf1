"""A GPU as a `Backend`. Each primitive is the function of its name in this folder."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from gpuimpute.backend.base import Backend
from gpuimpute.backend.cuda import (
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
from gpuimpute.backend.cuda import mixture as mixtures
from gpuimpute.backend.cuda.launcher import Kernels
from gpuimpute.backend.types import (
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
from gpuimpute.errors import MemoryLimitError

_DEFAULT_BUDGET = 2**31  # tens of millions of samples: enough to fill any GPU
_RETRIES = 5  # each with a quarter of the budget before it

_Primitive = TypeVar("_Primitive", bound=Callable[..., Any])


def retrying(primitive: _Primitive, retries: int = _RETRIES) -> _Primitive:
    """Run a primitive again, in smaller batches, when the GPU runs out of memory."""

    @wraps(primitive)
    def run(self: CudaBackend, *args: Any, **kwargs: Any) -> Any:
        budget = self.budget
        for _ in range(1 + retries):
            try:
                return primitive(self, *args, **kwargs)
            except MemoryError as error:  # CuPy's and RMM's alike
                # Only the text: the exception's traceback holds on to the workspace.
                reason = str(error)
            self.xp.get_default_memory_pool().free_all_blocks()
            self.budget = max(1, self.budget // 4)
            logging.getLogger("gpuimpute").info("Out of GPU memory; trying smaller batches")
        self.budget = budget
        raise MemoryLimitError(
            f"{self.description} is out of memory{', even in small batches' * (retries > 0)} "
            f"({reason}). Lower "
            'max_fit_rows or n_estimators, free the GPU, or use device="cpu"'
        )

    return cast(_Primitive, run)


def unbatched(primitive: _Primitive) -> _Primitive:
    """For a primitive that has no workspace to shrink. CuPy has emptied its pool by itself."""
    return retrying(primitive, 0)


class CudaBackend(Backend):
    name = "cuda"

    def __init__(
        self, cupy: ModuleType, ordinal: int, n_jobs: int | None, memory: int | None
    ) -> None:
        self.n_jobs = n_jobs
        self.kernels = Kernels(cupy)
        self._device = cupy.cuda.Device(ordinal)
        card = cupy.cuda.runtime.getDeviceProperties(ordinal)["name"].decode()
        self.place, self.description = f"cuda:{ordinal}", f"{card} (cuda:{ordinal})"
        free = self.free_memory()
        self.budget = min(_DEFAULT_BUDGET, min(memory or free, free) // 4)

    @property
    def xp(self) -> ArrayModule:
        return self.kernels.xp

    def to_device(self, array: Array) -> Array:
        return self.xp.asarray(array, order="C")

    def to_host(self, array: Array | np.generic) -> np.ndarray:
        return self.xp.asnumpy(array)

    def synchronize(self) -> None:
        self._device.synchronize()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        nvtx = self.xp.cuda.nvtx
        if nvtx.available:
            nvtx.RangePush(f"gpuimpute: {name}")
        allocator = self.xp.cuda.get_allocator()
        if self._draws_on_rmm and not self._rmm_pools:
            # Or each temporary would cost a cudaMalloc, and a cudaFree that waits for the GPU.
            allocator = self.xp.get_default_memory_pool().malloc
        try:
            with self.xp.cuda.using_allocator(allocator), super().stage(name):
                yield
        finally:
            if nvtx.available:
                nvtx.RangePop()

    @property
    def _rmm_pools(self) -> bool:
        """Whether the user has given RMM a pool. Importing cuDF or cuML makes CuPy draw on RMM."""
        rmm = sys.modules.get("rmm") if self._draws_on_rmm else None
        return bool(
            rmm and type(rmm.mr.get_current_device_resource()) is not rmm.mr.CudaMemoryResource
        )

    @property
    def _draws_on_rmm(self) -> bool:
        return str(getattr(self.xp.cuda.get_allocator(), "__module__", "")).startswith("rmm.")

    def free_memory(self) -> int:
        if self._rmm_pools:  # its free space counts as used, and it does not say how much that is
            return int(self._device.mem_info[1])
        pooled = self.xp.get_default_memory_pool().free_bytes()
        return int(self._device.mem_info[0] + pooled)

    @retrying
    def encode_floats(self, raw: np.ndarray, scales: Scales, out: Array) -> np.ndarray:
        return floats.encode_floats(self.kernels, raw, scales, out, self.budget)

    @retrying
    def fill_floats(
        self, raw: np.ndarray, scales: Scales, filled: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        return floats.fill_floats(self, raw, scales, filled, self.budget)

    @unbatched
    def take_cells(
        self, values: Array, columns: list[int], masks: list[np.ndarray]
    ) -> list[np.ndarray]:
        chosen = values[:, self.to_device(np.array(columns))].T
        ends = np.cumsum([np.count_nonzero(mask) for mask in masks])
        return np.split(floats.take_cells(self.xp, chosen, np.stack(masks)), ends[:-1])

    @unbatched
    def count_cells(self, cells: Array) -> Array:
        return tables.count_cells(self.kernels, cells)

    @unbatched
    def find_stretches(self, values: Array, gaps: Array, rule: StretchRule) -> np.ndarray:
        return tables.find_stretches(self.kernels, values, gaps, rule)

    @unbatched
    def random_words(self, shape: tuple[int, int], seed: int) -> Array:
        return tables.random_words(self.kernels, shape, seed)

    @unbatched
    def medians(self, values: Array, cells: Array) -> Array:
        return floats.medians(self.kernels, values, cells)

    @unbatched
    def bin_values(self, values: Array, edges: Array, gap_bins: Array) -> Array:
        return route.bin_values(self.kernels, values, edges, gap_bins)

    @retrying
    def grow(self, bins: Array, batch: Batch) -> Forest:
        return grow.grow(self.kernels, bins, batch, self.budget)

    @retrying
    def boost(self, bins: Array, plan: BoostingPlan) -> tuple[Forest, Array]:
        return boost.boost(self.kernels, bins, plan, self.budget)

    @unbatched
    def apply(self, forest: Forest, bins: Array, out_of_bag: Batch | None = None) -> Array:
        return route.apply(self.kernels, forest, bins, out_of_bag)

    @unbatched
    def predict(
        self,
        forest: Forest,
        bins: Array,
        rows: Array,
        row_offsets: np.ndarray,
        width: int,
        out_of_bag: Batch | None = None,
    ) -> Array:
        return route.predict(self.kernels, forest, bins, rows, row_offsets, width, out_of_bag)

    @retrying
    def index_leaves(self, leaves: Array, offsets: Array, cap: int) -> LeafIndex:
        return neighbours.index_leaves(self.kernels, leaves, offsets, cap, self.budget)

    @retrying
    def nearest(
        self, leaves: Array, index: LeafIndex, k: int, by_size: bool
    ) -> tuple[Array, Array]:
        return neighbours.nearest(self.kernels, leaves, index, k, by_size, self.budget)

    @retrying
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
            self.kernels, leaves, index, k, by_size, donors, n_levels, wanted, self.budget
        )

    @retrying
    def sum_leaf_mates(
        self, leaves: Array, index: LeafIndex, by_size: bool, features: Array
    ) -> Array:
        return neighbours.sum_leaf_mates(
            self.kernels, leaves, index, by_size, features, self.budget
        )

    @retrying
    def expect(self, mixture: Mixture, scores: Array) -> Array:
        return mixtures.expect(self.kernels, mixture, scores, self.budget)

    @unbatched
    def count_shared(self, leaves: Array) -> Array:
        return neighbours.count_shared(self.kernels, leaves)

    @unbatched
    def uniforms(self, keys: Array, positions: Array) -> Array:
        return draws.uniforms(self.kernels, keys, positions)

    @unbatched
    def evaluate_terms(self, terms: Terms, tables: Array, rows: Array) -> Array:
        return draws.evaluate_terms(self.kernels, terms, tables, rows)

    @unbatched
    def search_sorted(self, ascending: Array, values: Array) -> Array:
        return draws.search_sorted(self.kernels, ascending, values)

    @unbatched
    def pick_members(self, forest: Forest, bins: Array, chances: Array) -> Array:
        return draws.pick_members(self.kernels, forest, bins, chances)

    @unbatched
    def prune(self, forest: Forest, n_classes: int, rule: Pruning) -> tuple[Array, Array]:
        return prune.prune(self.kernels, forest, n_classes, rule)

    @unbatched
    def add_in_order(self, totals: Array, places: Array, values: Array) -> None:
        sums.add_in_order(self.kernels, totals, places, values)

    @unbatched
    def sum_by_class(
        self, values: Array, level_starts: np.ndarray, runs: ClassRuns, weights: Array
    ) -> tuple[Array, Array]:
        return bayes.sum_by_class(self.kernels, values, level_starts, runs, weights)

    @unbatched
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
            self.kernels, values, level_starts, gaussians, log_shares, fits, rows
        )
