"""Share a batch's trees among threads, and join what they grow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import get_args

import numpy as np

from gpuimpute.backend.cpu.growth import STACK_FIELDS, Output, Plan, Workspace, grow_trees
from gpuimpute.backend.cpu.lanes import LANES, LINE
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cpu.split_best import make_histogram
from gpuimpute.backend.cpu.split_random import make_tallies
from gpuimpute.backend.runs import starts_of
from gpuimpute.backend.types import (
    MAX_DEPTH,
    NUMPY,
    SPLIT_CLASSES,
    SUBSET_WORDS,
    Batch,
    Forest,
    LeafContent,
    entropy_table,
)

_SPARE_SLOTS = 2**17  # room for many small trees between returns to Python


def grow(threads: Threads, bins: np.ndarray, batch: Batch) -> Forest:
    settings = vars(batch) | {"content": get_args(LeafContent).index(batch.content)}
    plan = Plan._make(settings[name] for name in Plan._fields)
    entropies = np.empty(0, np.int64)
    if batch.criterion == "entropy":
        most_drawn = int((batch.bags < 2**32).sum(axis=1).max())
        entropies = entropy_table(int(batch.weights.sum(axis=1).max()) * most_drawn)
    has_subsets = batch.splitter == "best" and bool(batch.unordered.any())
    pieces: dict[int, Output] = {}

    def work_through(spans: Iterator[tuple[int, int]]) -> None:
        work, out = _workspace(len(bins), batch), _output(len(bins), has_subsets)
        histogram = None
        if batch.splitter == "best":
            histogram = make_histogram(batch.columns.shape[1], entropies)
        for first, last in spans:
            while first < last:
                out.used[:] = 0
                grow_trees(bins, plan, first, last, work, histogram, out)
                pieces[first] = _copy_used(out, batch.content)
                first += int(out.used[0])

    threads.share(work_through, batch.n_forests * batch.n_trees, cost=200 * len(bins))
    ordered = [pieces.pop(first) for first in sorted(pieces)]
    joined = Output(*(np.concatenate(field) for field in zip(*ordered, strict=True)))
    return Forest(
        n_trees=batch.n_trees,
        offsets=starts_of(NUMPY, joined.n_leaves),
        nodes=joined.nodes,
        subsets=joined.subsets,
        values=joined.values,
        labels=joined.labels,
        entry_offsets=starts_of(NUMPY, joined.n_entries)[: None if len(joined.n_entries) else 0],
        leaf_weights=joined.leaf_weights,
    )


def _workspace(n_rows: int, batch: Batch) -> Workspace:
    n_columns = batch.columns.shape[1]
    width = max(1, -(-n_columns // LANES)) * LANES
    return Workspace(
        held=np.full(3, -1, np.int64),
        columns=np.full(n_columns, -1, np.int32),
        rows=np.empty(n_rows, np.uint32),
        runs=np.empty((n_columns, 3), np.int64),
        bins=np.empty((n_rows + LINE // LANES, width), np.uint8),
        unordered=np.zeros(width, np.uint8),
        items=np.empty((2, n_rows), np.int64),
        targets=np.empty((2, n_rows), np.int64),
        stack=np.empty((MAX_DEPTH + 1, STACK_FIELDS), np.int64),
        stack_subsets=np.empty((MAX_DEPTH + 1, SUBSET_WORDS), np.uint32),
        group_weights=np.zeros(SPLIT_CLASSES, np.int64),
        groups=np.zeros(SPLIT_CLASSES, np.uint8),
        tallies=make_tallies(),
        class_weights=np.zeros(batch.n_classes.max(), np.int64),
    )


def _output(n_rows: int, has_subsets: bool) -> Output:
    capacity = n_rows + _SPARE_SLOTS
    return Output(
        used=np.zeros(3, np.int64),
        n_leaves=np.empty(capacity, np.int32),
        nodes=np.empty((capacity, 4), np.int32),
        subsets=np.empty((capacity * has_subsets, SUBSET_WORDS), np.uint32),
        values=np.empty(capacity, np.float32),
        labels=np.empty(capacity, np.int32),
        n_entries=np.empty(capacity, np.int32),
        leaf_weights=np.empty(capacity, np.int32),
    )


def _copy_used(out: Output, content: LeafContent) -> Output:
    trees, slots, entries = out.used
    listed = content in ("shares", "members")
    ends = (3, trees, slots, slots, entries, entries * listed, slots * listed, slots * listed)
    return Output(*(field[:end].copy() for field, end in zip(out, ends, strict=True)))
