"""Grow a forest with cuML, and read its trees into the flat format.

Only `fit` and `as_treelite` are called. Our own kernel then finds the leaves, so a stored model
needs neither cuML nor a GPU.
"""

from __future__ import annotations

import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.cpu.compiler import kernel
from gpuimpute.backend.types import (
    ALWAYS_LEFT,
    COLUMN,
    LEFT,
    MAX_DEPTH,
    N_BINS,
    RIGHT,
    RULE,
    SUBSET_WORDS,
    TARGET_UNIT,
    Array,
    Forest,
)
from gpuimpute.errors import DeviceError, GpuImputeWarning, MemoryLimitError

_LESS_OR_EQUAL = 3  # Treelite's code for the comparison
_THRESHOLD_RULE = 1 << 8

# cuML takes its cuts from a sample, and with its default of 128 bins misses half of our 256.
_CUML_BINS = 2 * N_BINS

# cuML reserves histograms for each class of each node in a batch.
_MAX_BATCH_NODES = 1024
_MAX_BATCH_HISTOGRAMS = 4096


def cuml_available() -> bool:
    """Whether cuML is installed and loads. It loads with no GPU too, so check the device first."""
    if find_spec("cuml") is None:
        return False
    try:
        import_module("cuml.ensemble")
    except (ImportError, OSError, RuntimeError) as error:
        message = f"cuML is installed but fails to load, so it will not be used: {error}"
        warnings.warn(message, GpuImputeWarning, stacklevel=2)
        return False
    return True


def grow_cuml(
    backend: Backend,
    bins: Array,
    target: Array,
    n_classes: int,
    *,
    n_trees: int,
    max_features: int,
    min_leaf: int,
    seed: int,
) -> Forest:
    """Grow one forest with bootstrap samples and best splits. Its leaves hold nothing.

    `bins` is (n, p) uint8, and every column is split at thresholds. `target` is (n,) int64, as a
    row of `Batch.targets`: class codes, or numbers in fixed point if `n_classes` is 0.
    """
    ensemble = import_module("cuml.ensemble")
    n_rows, n_columns = bins.shape
    # cuML wants Python numbers: it reads a NumPy integer `min_samples_leaf` as a fraction.
    model = (ensemble.RandomForestClassifier if n_classes else ensemble.RandomForestRegressor)(
        n_estimators=int(n_trees),
        max_depth=MAX_DEPTH,
        # A float32 share that is multiplied back and truncated, so aim at the middle.
        max_features=min(1.0, (int(max_features) + 0.5) / n_columns),
        min_samples_leaf=int(min_leaf),
        n_bins=min(n_rows, _CUML_BINS),
        max_batch_size=min(_MAX_BATCH_NODES, _MAX_BATCH_HISTOGRAMS // max(int(n_classes), 1)),
        random_state=int(seed),
    )
    # If cuML's sample holds one value of a binary column, its cut `<= value` is of use only when
    # that is the lower value. So the common value is coded 0.
    flipped = (bins.max(axis=0) == 1) & (2 * bins.sum(axis=0, dtype=np.int64) > n_rows)
    try:
        features = (bins ^ flipped.astype(np.uint8)).astype(np.float32, order="F")
        labels = target.astype(np.int32) if n_classes else (target / TARGET_UNIT).astype(np.float32)
        backend.synchronize()  # cuML works on streams of its own.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*newer Treelite version")
            trees = model.fit(features, labels).as_treelite()
    except MemoryError as error:
        raise MemoryLimitError(
            f'cuML ran out of GPU memory on {n_rows:,} rows; use forest="native", which works in '
            "batches, or lower max_fit_rows"
        ) from error
    del model, features
    return read_treelite(backend, trees, backend.to_host(flipped))


def read_treelite(backend: Backend, model: Any, flipped: np.ndarray) -> Forest:
    """Convert a Treelite model that was fitted on bins, with 0 and 1 swapped where `flipped`."""
    trees = [_read_tree(model.get_tree_accessor(tree), flipped) for tree in range(model.num_tree)]
    offsets = np.cumsum([0, *map(len, trees)], dtype=np.int64)
    xp = backend.xp
    return Forest(
        n_trees=len(trees),
        offsets=backend.to_device(offsets),
        nodes=backend.to_device(np.concatenate(trees)),
        subsets=xp.empty((0, SUBSET_WORDS), np.uint32),
        values=xp.empty(0, np.float32),
        labels=xp.empty(0, np.int32),
        entry_offsets=xp.empty(0, np.int64),
        leaf_weights=xp.empty(0, np.int32),
    )


def _read_tree(accessor: Any, flipped: np.ndarray) -> np.ndarray:
    """Return one tree's (n_leaves, 4) nodes. Treelite's own arrays die with its model."""
    left, right = accessor.get_field("cleft"), accessor.get_field("cright")
    inner = left >= 0
    if (accessor.get_field("cmp")[inner] != _LESS_OR_EQUAL).any():
        raise DeviceError('this cuML release does not split by `<=`; use forest="native"')
    columns = np.where(inner, accessor.get_field("split_index"), 0)
    cuts = np.floor(np.where(inner, accessor.get_field("threshold"), 0)).astype(np.int32)
    swapped = flipped[columns]
    children = np.column_stack([np.where(swapped, right, left), np.where(swapped, left, right)])

    links = np.empty(len(left), np.int32)
    _link_in_order(children, np.empty(len(left), np.int32), links)
    nodes = np.empty((np.count_nonzero(~inner), 4), np.int32)
    nodes[0] = 0, ALWAYS_LEFT, links[0], links[0]
    slots = links[inner]
    nodes[slots, COLUMN], nodes[slots, RULE] = columns[inner], cuts[inner] | _THRESHOLD_RULE
    nodes[slots, LEFT], nodes[slots, RIGHT] = links[children[inner]].T
    return nodes


@kernel
def _link_in_order(children: np.ndarray, stack: np.ndarray, links: np.ndarray) -> None:
    """Walk a tree from left to right, and write the link that leads to each of its nodes."""
    node, top, n_leaves = 0, 0, 0
    while True:
        while children[node, 0] >= 0:
            stack[top], node = node, children[node, 0]
            top += 1
        links[node] = ~n_leaves
        n_leaves += 1
        if top == 0:
            return
        top -= 1
        links[stack[top]], node = n_leaves, children[stack[top], 1]
