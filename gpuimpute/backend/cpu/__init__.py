"""The primitives on NumPy arrays, with the hot loops in Numba."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.base import Backend
from gpuimpute.backend.cpu import bayes, builder, neighbours, prune, route
from gpuimpute.backend.cpu import mixture as mixtures
from gpuimpute.backend.cpu.threads import Threads
from gpuimpute.backend.memory import free_host_memory
from gpuimpute.backend.types import Array, Batch, ClassRuns, Forest, LeafIndex, Mixture, Pruning

_DEFAULT_BUDGET = 2**28  # larger workspaces are no faster on a CPU
_LEAF_SUM_BYTES = 2**22  # leaf sums are read in no order, so they should stay in cache
_DESCENT_NS = 25  # the rough time of one row in one tree


class CpuBackend(Backend):
    xp = np
    name = "cpu"

    def __init__(self, n_jobs: int | None = None, memory: int | None = None) -> None:
        self.n_jobs = n_jobs
        self.threads = Threads(n_jobs)
        self.description = f"CPU, {self.threads.count} thread{'s' * (self.threads.count > 1)}"
        self.budget = min(_DEFAULT_BUDGET, (memory or free_host_memory()) // 4)

    def to_device(self, array: Array) -> Array:
        # Numba compiles a kernel again for an array that is read-only.
        return np.require(self.to_host(array), requirements=["C", "W"])

    def to_host(self, array: Array) -> np.ndarray:
        return array.get() if hasattr(array, "__cuda_array_interface__") else np.asarray(array)

    def synchronize(self) -> None:
        pass

    def bin_values(self, values: Array, edges: Array, gap_bins: Array) -> Array:
        bins = np.empty(values.shape, np.uint8)
        cost = 5 * values.shape[1]
        self.threads.run(route.bin_rows, len(values), cost, values, edges, gap_bins, bins)
        return bins

    def grow(self, bins: Array, batch: Batch) -> Forest:
        return builder.grow(bins, batch, self.threads)

    def apply(self, forest: Forest, bins: Array, out_of_bag: Batch | None = None) -> Array:
        leaves = np.empty((len(forest.offsets) - 1, len(bins)), np.int32)
        self.threads.run(
            route.apply_trees,
            len(leaves),
            _DESCENT_NS * len(bins),
            route.make_trees(forest, out_of_bag),
            bins,
            np.arange(len(bins), dtype=np.int32),
            leaves,
            scratch=lambda: (np.empty(route.BLOCK, np.int64),),
        )
        return leaves

    def predict(
        self,
        forest: Forest,
        bins: Array,
        rows: Array,
        row_offsets: np.ndarray,
        width: int,
        out_of_bag: Batch | None = None,
    ) -> Array:
        result, answers = np.zeros((len(rows), width)), np.zeros(len(rows), np.int32)
        self.threads.run(
            route.predict_queries,
            len(rows),
            _DESCENT_NS * forest.n_trees,
            route.make_trees(forest, out_of_bag),
            bins,
            rows,
            row_offsets,
            result,
            answers,
            scratch=lambda: (np.empty(route.BLOCK, np.int64), np.empty(route.BLOCK, np.int32)),
        )
        result /= np.where(answers > 0, answers, np.nan)[:, None]
        return result

    def index_leaves(self, leaves: Array, offsets: Array, cap: int) -> LeafIndex:
        n_trees, n_rows = leaves.shape
        sizes = np.zeros(offsets[-1], np.int32)
        self.threads.run(neighbours.count_members, n_trees, 2 * n_rows, leaves, offsets, sizes)
        starts = builder.starts_of(np.minimum(sizes, min(cap, n_rows)))
        index = LeafIndex(offsets, starts, np.empty(starts[-1], np.int32), n_rows)
        most_leaves = np.diff(offsets).max()
        self.threads.run(
            neighbours.place_members,
            n_trees,
            5 * n_rows,
            leaves,
            sizes,
            neighbours.make_index(index, False),
            scratch=lambda: (np.empty(most_leaves, np.int32), np.empty(n_rows, np.int32)),
        )
        return index

    def nearest(
        self, leaves: Array, index: LeafIndex, k: int, by_size: bool
    ) -> tuple[Array, Array]:
        n_trees, n_queries = leaves.shape
        rows, weights = np.full((n_queries, k), -1, np.int32), np.zeros((n_queries, k), np.int32)
        self.threads.run(
            neighbours.find_nearest,
            n_queries,
            100 * n_trees,
            leaves,
            neighbours.make_index(index, by_size),
            rows,
            weights,
            scratch=lambda: (neighbours.make_scratch(index),),
        )
        return rows, weights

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
        fills = np.full(wanted.shape, np.nan)
        self.threads.run(
            neighbours.fill_queries,
            len(wanted),
            100 * len(leaves),
            leaves,
            neighbours.make_index(index, by_size),
            int(k),
            donors,
            n_levels,
            wanted,
            fills,
            scratch=lambda: (
                neighbours.make_scratch(index),
                np.empty((index.n_rows, 2), np.int32),
                np.zeros(n_levels.max(), np.int64),
            ),
        )
        return fills

    def sum_leaf_mates(
        self, leaves: Array, index: LeafIndex, by_size: bool, features: Array
    ) -> Array:
        (n_trees, n_queries), width = leaves.shape, features.shape[1]
        result = np.zeros((n_queries, width))
        most_leaves = int(np.diff(index.offsets).max())
        step = max(1, min(self.budget, _LEAF_SUM_BYTES) // (8 * max(width, 1) * most_leaves))
        sums = np.empty((step * most_leaves, width))
        for first in range(0, n_trees, step):
            offsets = index.offsets[first : first + step + 1]
            self.threads.run(
                neighbours.sum_leaves,
                int(offsets[-1] - offsets[0]),
                width * (1 + index.n_rows // most_leaves) // 4,
                neighbours.make_index(index, by_size),
                offsets[0],
                features,
                sums,
            )
            self.threads.run(
                neighbours.add_leaves,
                n_queries,
                step * width // 4,
                leaves[first : first + step],
                offsets - offsets[0],
                sums,
                result,
            )
        return result

    def expect(self, mixture: Mixture, scores: Array) -> Array:
        result = np.empty(scores.shape)
        self.threads.run(
            mixtures.expect_rows,
            len(scores),
            mixture.precisions.size // 8,
            mixtures.Components(mixture.means, mixture.precisions, mixture.log_weights),
            scores,
            result,
            scratch=lambda: (mixtures.make_scratch(mixture),),
        )
        return result

    def count_shared(self, leaves: Array) -> Array:
        n_rows = leaves.shape[1]
        counts = np.zeros((n_rows, n_rows), np.int32)
        self.threads.run(neighbours.count_pairs, n_rows, leaves.size // 8, leaves, counts)
        return counts

    def prune(self, forest: Forest, n_classes: int, rule: Pruning) -> tuple[Array, Array]:
        return prune.prune(self.threads, forest, n_classes, rule)

    def sum_by_class(
        self, values: Array, level_starts: np.ndarray, runs: ClassRuns, weights: Array
    ) -> tuple[Array, Array]:
        return bayes.sum_by_class(self.threads, values, level_starts, runs, weights)

    def log_likelihood(self, *arguments: Array) -> Array:
        return bayes.log_likelihood(self.threads, *arguments)
