"""Grow all trees of a batch together, level by level. samples.cuh explains the layout."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cuda.compiler import constant
from gpuimpute.backend.cuda.launcher import WARP, Kernels, Struct
from gpuimpute.backend.cuda.trees import bags_of
from gpuimpute.backend.runs import spans_within, starts_of
from gpuimpute.backend.types import (
    N_BINS,
    NUMPY,
    SPLIT_CLASSES,
    SUBSET_WORDS,
    TARGET_UNIT,
    Array,
    Batch,
    Forest,
    entropy_table,
)

TILE_ROWS = 1024
"""Samples that one warp takes: a whole subtree, or a part of a larger node. Changes no result."""

_MAX_POSITIONS = 2**30  # positions, doubled, must fit in 32 bits
_BYTES_PER_POSITION = 56  # two samples, a node, a flag, a slot number, and the queues
_BYTES_PER_ENTRY = 64  # sorting the samples of each leaf by class or by row
# Chunks differ a little in size, so CuPy's pool would keep a workspace for each new largest.
_POOLED_BYTES = 2**28
_NUMERIC_PLANES = 3  # weight, and a target sum in two words
_LEAST_DRAWS = 8  # histograms a large node has for the columns that it tries after the first ones


class _Splitter(NamedTuple):
    tally: tuple[str, ...]  # kernels that run, in this order, on each tile of a large node
    choose: str
    finish: str
    shared_bytes: int
    tally_words: int  # for each large node


class _Piece(NamedTuple):
    """Some finished trees, in the terms of `Forest` but with counts in place of offsets."""

    n_leaves: Array
    nodes: Array
    subsets: Array
    values: Array
    labels: Array
    n_entries: Array
    leaf_weights: Array


def grow(kernels: Kernels, bins: Array, batch: Batch, budget: int) -> Forest:
    return _Grower(kernels, bins, batch, budget).grow()


class _Grower:
    """One batch on one binned matrix, grown in as few chunks of trees as `budget` allows."""

    def __init__(self, kernels: Kernels, bins: Array, batch: Batch, budget: int) -> None:
        self.xp = xp = kernels.xp
        self.kernels, self.batch, self.budget = kernels, batch, budget
        self.has_subsets = batch.splitter == "best" and bool(batch.unordered.any())
        self.tiles_per_tree = -(-len(bins) // TILE_ROWS)
        planes = np.where(
            batch.n_classes, np.minimum(batch.n_classes, SPLIT_CLASSES), _NUMERIC_PLANES
        )
        self.splitter = _splitter(batch, int(planes.max()), self.has_subsets)
        settings = "unordered target_of n_classes columns max_features min_leaf min_split"
        self.plan = {
            **{name: xp.asarray(getattr(batch, name)) for name in settings.split()},
            "bags": bags_of(xp, batch),
            "bins": bins,
            "targets": batch.targets,
            "n_columns": xp.asarray((batch.columns >= 0).sum(axis=1, dtype=np.int32)),
            "entropies": self._entropies() if batch.criterion == "entropy" else None,
            "row_stride": bins.shape[1],
            "column_stride": batch.columns.shape[1],
            "max_depth": batch.max_depth,
            "tile_rows": TILE_ROWS,
            "n_planes": planes.max(),
        }

    def grow(self) -> Forest:
        xp, batch = self.xp, self.batch
        is_listed = batch.content in ("shares", "members")
        cost = (
            _BYTES_PER_POSITION + 4 * SUBSET_WORDS * self.has_subsets + _BYTES_PER_ENTRY * is_listed
        )
        # A quarter of the budget is left for the tallies of large nodes.
        room = min(_MAX_POSITIONS, self.budget * 3 // 4 // cost)
        starts = starts_of(NUMPY, np.maximum(self._bag_sizes(), 1))
        pieces = []
        for first, last in spans_within(starts, room):
            pieces.append(self._grow_chunk(first, starts[first : last + 1] - starts[first]))
            if (starts[last] - starts[first]) * cost > _POOLED_BYTES:
                xp.get_default_memory_pool().free_all_blocks()
        whole = pieces[0]
        if len(pieces) > 1:
            whole = _Piece(*(xp.concatenate(field) for field in zip(*pieces, strict=True)))
        return Forest(
            n_trees=batch.n_trees,
            offsets=starts_of(xp, whole.n_leaves),
            nodes=whole.nodes,
            subsets=whole.subsets,
            values=whole.values,
            labels=whole.labels,
            entry_offsets=starts_of(xp, whole.n_entries) if is_listed else xp.empty(0, np.int64),
            leaf_weights=whole.leaf_weights,
        )

    def _entropies(self) -> Array:
        most_drawn = int((self.batch.bags < 2**32).sum(axis=1).max())
        heaviest = int(self.batch.weights.sum(axis=1).max())
        return self.xp.asarray(entropy_table(heaviest * most_drawn))

    def _bag_sizes(self) -> np.ndarray:
        sizes = self.xp.zeros(self.batch.n_forests * self.batch.n_trees, np.int32)
        n_tiles = len(sizes) * self.tiles_per_tree
        arguments = self.plan["bags"], TILE_ROWS, self.tiles_per_tree, n_tiles, sizes
        self.kernels.launch("count_bags", self.kernels.blocks_for(n_tiles, 1), WARP, *arguments)
        return self.xp.asnumpy(sizes)

    def _grow_chunk(self, first_tree: int, host_starts: np.ndarray) -> _Piece:
        xp, n_trees, size = self.xp, len(host_starts) - 1, int(host_starts[-1])
        chunk = {
            "samples": xp.empty((2, size, 2), np.int64),
            "nodes": xp.empty((size, 4), np.int32),
            "subsets": xp.empty((size, SUBSET_WORDS), np.uint32) if self.has_subsets else None,
            "starts_leaf": xp.zeros(size, np.uint8),
            "n_positions": size,
        }
        tree_starts = xp.asarray(host_starts.astype(np.int32))
        self._split_all(chunk, first_tree, tree_starts)

        slot_ends = xp.cumsum(chunk["starts_leaf"], dtype=np.int32)
        n_slots = int(slot_ends[-1])
        nodes = xp.empty((n_slots, 4), np.int32)
        subsets = xp.empty((n_slots * self.has_subsets, SUBSET_WORDS), np.uint32)
        self.kernels.each(
            "pack_nodes", size, chunk, slot_ends, tree_starts, n_trees, nodes, subsets
        )
        n_leaves = slot_ends[tree_starts[1:] - 1] - slot_ends[tree_starts[:-1]] + 1
        return _Piece(n_leaves, nodes, subsets, *self._leaf_contents(chunk, slot_ends, n_slots))

    def _split_all(self, chunk: Struct, first_tree: int, tree_starts: Array) -> None:
        xp, launch, plan = self.xp, self.kernels.launch, self.plan
        n_trees, size = len(tree_starts) - 1, chunk["n_positions"]
        most_large = size // (TILE_ROWS + 1)
        counts = xp.zeros(3, np.int32)
        small = xp.empty((n_trees + 2 * most_large + size // 64, constant("TASK_WORDS")), np.int32)
        queue, next_queue = (
            {
                "counts": counts,
                "large": xp.empty((most_large, constant("TASK_WORDS")), np.int32),
                "tiles": xp.empty((size // TILE_ROWS + most_large, 2), np.int32),
                "small": small,
            }
            for _ in range(2)
        )
        cursors, n_tiles = tree_starts.copy(), n_trees * self.tiles_per_tree
        blocks = self.kernels.blocks_for(n_tiles, 1)
        launch(
            "draw_bags",
            blocks,
            WARP,
            plan,
            chunk,
            first_tree,
            self.tiles_per_tree,
            n_tiles,
            cursors,
        )
        launch("enqueue_roots", n_trees, WARP, plan, chunk, queue, first_tree, tree_starts, cursors)
        states = None
        while True:
            n_large, n_tiles, n_small = counts.tolist()  # the level's one synchronisation
            # Small nodes wait as long as there is room: one large launch balances best.
            if n_large == 0 or n_small + 2 * n_large > len(small):
                finish, shared = self.splitter.finish, self.splitter.shared_bytes
                launch(finish, n_small, WARP, plan, chunk, small, shared=shared)
                if n_large == 0:
                    return
                counts[2:] = 0
            counts[:2] = 0
            level = self._split_large(chunk, queue, states, n_large, n_tiles)
            states = self._states(min(2 * n_large, most_large))
            launch("enqueue_children", n_large, WARP, plan, chunk, level, next_queue, states)
            queue, next_queue = next_queue, queue

    def _states(self, n_large: int) -> Array:
        return self.xp.zeros((n_large, constant("STATE_WORDS")), np.int32)

    def _split_large(
        self, chunk: Struct, queue: Struct, states: Array | None, n_large: int, n_tiles: int
    ) -> Struct:
        """Choose a split for each large node in the queue and move its samples."""
        launch, splitter = self.kernels.launch, self.splitter
        step = max(1, self.budget // 4 // (4 * splitter.tally_words))
        level = {
            "large": queue["large"],
            "tiles": queue["tiles"],
            "states": self._states(n_large) if states is None else states,
            "tallies": None,
            "tally_words": splitter.tally_words,
            "first": 0,
            "last": 0,
        }
        if states is None:
            launch("summarise_tiles", n_tiles, WARP, self.plan, chunk, level)
        tallies = self.xp.empty((min(step, n_large), splitter.tally_words), np.uint32)
        for first in range(0, n_large, step):
            last = min(first + step, n_large)
            tallies.fill(0)
            arguments = self.plan, chunk, level | {"tallies": tallies, "first": first, "last": last}
            for kernel in splitter.tally:
                launch(kernel, n_tiles, WARP, *arguments, shared=splitter.shared_bytes)
            launch(splitter.choose, last - first, WARP, *arguments, shared=splitter.shared_bytes)
        launch("partition_tiles", n_tiles, WARP, self.plan, chunk, level)
        return level

    def _leaf_contents(
        self, chunk: Struct, slot_ends: Array, n_slots: int
    ) -> tuple[Array, Array, Array, Array]:
        """Return the values, labels, entry counts and weights of the leaves."""
        xp, size, content = self.xp, chunk["n_positions"], self.batch.content
        none = xp.empty(0, np.int32)
        if content == "nothing":
            return xp.empty(0, np.float32), none, none, none
        leaf_weights = xp.zeros(n_slots, np.int32)
        sums = xp.zeros(n_slots, np.int64) if content == "means" else None
        self.kernels.each("weigh_leaves", size, chunk, slot_ends, leaf_weights, sums)
        if sums is not None:
            means = xp.empty(n_slots, np.float32)
            arguments = sums, leaf_weights, TARGET_UNIT, n_slots, means
            self.kernels.each("average_leaves", n_slots, *arguments)
            return means, none, none, none

        keys, weights = xp.empty(size, np.int64), xp.empty(size, np.int32)
        self.kernels.each("key_entries", size, chunk, slot_ends, content == "shares", keys, weights)
        order = xp.argsort(keys)
        keys, weights = keys[order], weights[order]
        del order
        ends_entry = xp.empty(size, bool)
        self.kernels.each("mark_entry_ends", size, keys, weights, size, ends_entry)
        ends = xp.flatnonzero(ends_entry)
        shares, labels = xp.empty(len(ends), np.float32), xp.empty(len(ends), np.int32)
        n_entries = xp.zeros(n_slots, np.int32)
        entries = keys, xp.cumsum(weights, dtype=np.int64), ends, len(ends), leaf_weights
        self.kernels.each("write_entries", len(ends), *entries, shares, labels, n_entries)
        return shares, labels, n_entries, leaf_weights


def _splitter(batch: Batch, n_planes: int, has_subsets: bool) -> _Splitter:
    """Name a splitter's kernels and size their memory, as laid out in its `.cu` file."""
    n_columns = max(batch.columns.shape[1], 1)
    if batch.splitter == "random":
        tally_words = (constant("RANGE_PLANES") + n_planes) * n_columns
        tally = ("range_tiles", "count_tiles")
        return _Splitter(tally, "choose_random", "finish_random", 4 * n_planes * WARP, tally_words)
    n_draws = min(n_columns, max(int(batch.max_features.max()), _LEAST_DRAWS))
    shared = 8 * N_BINS * has_subsets + 4 * n_planes * N_BINS + 4 * -(-n_columns // 32)
    tally_words = n_draws * n_planes * N_BINS
    return _Splitter(("tally_tiles",), "choose_best", "finish_best", shared, tally_words)
