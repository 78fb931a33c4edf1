"""The primitives on CuPy arrays, with the hot loops in the `.cu` files of this folder."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from gpuimpute.backend.base import Backend
from gpuimpute.backend.cuda import bayes, neighbours, prune
from gpuimpute.backend.cuda import mixture as mixtures
from gpuimpute.backend.cuda.arrays import bags_of
from gpuimpute.backend.cuda.grow import Grower
from gpuimpute.backend.cuda.launcher import Kernels
from gpuimpute.backend.cuda.sources import constant
from gpuimpute.backend.types import Array, Batch, Forest, LeafIndex, Mixture, Pruning
from gpuimpute.errors import MemoryLimitError

_DEFAULT_BUDGET = 2**31  # tens of millions of samples: enough to fill any GPU
_RETRIES = 5  # each with a quarter of the budget before it

_Primitive = TypeVar("_Primitive", bound=Callable[..., Any])


def retrying(primitive: _Primitive) -> _Primitive:
    """Run a primitive again, in smaller batches, when the GPU runs out of memory."""

    @wraps(primitive)
    def run(self: CudaBackend, *args: Any, **kwargs: Any) -> Any:
        budget = self.budget
        for _ in range(1 + _RETRIES):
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
            f"{self.description} is out of memory, even in small batches ({reason}). Lower "
            'max_fit_rows or n_estimators, free the GPU, or use device="cpu"'
        )

    return cast(_Primitive, run)


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, cupy: Any, ordinal: int, n_jobs: int | None, memory: int | None) -> None:
        self.n_jobs = n_jobs
        self._cupy = cupy
        self.kernels = Kernels(cupy)
        self._device = cupy.cuda.Device(ordinal)
        card = cupy.cuda.runtime.getDeviceProperties(ordinal)["name"].decode()
        self.description = f"{card} (cuda:{ordinal})"
        free = self._device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
        self.budget = min(_DEFAULT_BUDGET, min(memory or free, free) // 4)

    @property
    def xp(self) -> Any:  # type: ignore[override]
        """CuPy, with this GPU made current. Each thread has its own, and starts on the first."""
        self._device.use()
        return self._cupy

    def to_device(self, array: Array) -> Array:
        return self.xp.asarray(array, order="C")

    def to_host(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def synchronize(self) -> None:
        self._device.synchronize()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        nvtx = self.xp.cuda.nvtx
        if nvtx.available:
            nvtx.RangePush(f"gpuimpute: {name}")
        try:
            with super().stage(name):
                yield
        finally:
            if nvtx.available:
                nvtx.RangePop()

    @retrying
    def bin_values(self, values: Array, edges: Array, gap_bins: Array) -> Array:
        bins = self.xp.empty(values.shape, np.uint8)
        size, n_columns = bins.size, bins.shape[1]
        self.kernels.each("bin_values", size, values, edges, gap_bins, size, n_columns, bins)
        return bins

    @retrying
    def grow(self, bins: Array, batch: Batch) -> Forest:
        return Grower(self.xp, self.kernels, bins, batch, self.budget).grow()

    @retrying
    def apply(self, forest: Forest, bins: Array, out_of_bag: Batch | None = None) -> Array:
        leaves = self.xp.empty((len(forest.offsets) - 1, len(bins)), np.int32)
        route = _trees(forest, bins), bags_of(self.xp, out_of_bag)
        self.kernels.each("apply_trees", leaves.size, *route, len(bins), leaves.size, leaves)
        return leaves

    @retrying
    def predict(
        self,
        forest: Forest,
        bins: Array,
        rows: Array,
        row_offsets: np.ndarray,
        width: int,
        out_of_bag: Batch | None = None,
    ) -> Array:
        result = self.xp.zeros((len(rows), int(width)))
        route = _trees(forest, bins), bags_of(self.xp, out_of_bag)
        entry_offsets = forest.entry_offsets if len(forest.entry_offsets) else None
        leaves = forest.values, forest.labels, entry_offsets
        queries = rows, self.to_device(row_offsets), len(row_offsets) - 1, len(rows)
        self.kernels.each("predict_queries", len(rows), *route, *leaves, *queries, width, result)
        return result

    @retrying
    def index_leaves(self, leaves: Array, offsets: Array, cap: int) -> LeafIndex:
        return neighbours.index_leaves(self.xp, self.kernels, leaves, offsets, cap, self.budget)

    @retrying
    def nearest(
        self, leaves: Array, index: LeafIndex, k: int, by_size: bool
    ) -> tuple[Array, Array]:
        rows, weights = (self.xp.empty((leaves.shape[1], int(k)), np.int32) for _ in range(2))
        search = leaves, index, by_size, self.budget
        neighbours.rank_donors(self.xp, self.kernels, "find_nearest", *search, k, rows, weights)
        return rows, weights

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
        fills = self.xp.full(wanted.shape, np.nan)
        search = leaves, index, by_size, self.budget
        cells = donors, n_levels, wanted, wanted.any(axis=1), wanted.shape[1], fills
        neighbours.rank_donors(self.xp, self.kernels, "fill_queries", *search, k, *cells)
        return fills

    @retrying
    def sum_leaf_mates(
        self, leaves: Array, index: LeafIndex, by_size: bool, features: Array
    ) -> Array:
        return neighbours.sum_leaf_mates(
            self.xp, self.kernels, leaves, index, by_size, features, self.budget
        )

    @retrying
    def expect(self, mixture: Mixture, scores: Array) -> Array:
        return mixtures.expect(self.xp, self.kernels, mixture, scores, self.budget)

    @retrying
    def count_shared(self, leaves: Array) -> Array:
        n_trees, n_rows = leaves.shape
        counts = self.xp.empty((n_rows, n_rows), np.int32)
        n_strips = -(-n_rows // constant("ROWS_PER_THREAD")) * n_rows
        self.kernels.each("count_pairs", n_strips, leaves, n_trees, n_rows, n_strips, counts)
        return counts

    @retrying
    def prune(self, forest: Forest, n_classes: int, rule: Pruning) -> tuple[Array, Array]:
        return prune.prune(self.kernels, self.xp, forest, n_classes, rule)

    @retrying
    def sum_by_class(self, *arguments: Array) -> tuple[Array, Array]:
        return bayes.sum_by_class(self.kernels, self.xp, *arguments)

    @retrying
    def log_likelihood(self, *arguments: Array) -> Array:
        return bayes.log_likelihood(self.kernels, self.xp, *arguments)


def _trees(forest: Forest, bins: Array) -> dict[str, Any]:
    return {
        "offsets": forest.offsets,
        "nodes": forest.nodes,
        "subsets": forest.subsets,
        "bins": bins,
        "n_columns": bins.shape[1],
        "n_trees": forest.n_trees,
    }
