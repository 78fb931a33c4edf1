"""Checks of what a model file holds. Each raises ValueError, naming the part.

Kernels check nothing, and a checksum only shows that a file is as it was written. So every type,
shape, index and link that a kernel trusts is tested on loading.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuimpute.backend.types import (
    COLUMN,
    LEFT,
    MAX_TREES,
    MIXTURE_COLUMNS,
    N_BINS,
    NO_COMPONENT,
    RIGHT,
    RULE,
    SUBSET_RULE,
    SUBSET_WORDS,
    Forest,
    LeafIndex,
    Mixture,
)
from gpuimpute.models.binning import Binning

_COMPONENTS = 16  # in a block of a mixture


def require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"bad {what}")


def check_type(item: Any, kind: type) -> None:
    require(type(item) is kind, kind.__name__)


def check_array(array: Any, dtype: Any, shape: tuple[int | None, ...], what: str) -> None:
    """None in `shape` is any length."""
    require(
        isinstance(array, np.ndarray)
        and array.dtype == dtype
        and array.ndim == len(shape)
        and all(want in (None, side) for want, side in zip(shape, array.shape, strict=True)),
        f"type or shape of {what}",
    )


def check_finite(array: Any, shape: tuple[int | None, ...], what: str) -> None:
    check_array(array, np.float64, shape, what)
    require(np.isfinite(array).all(), what)


def check_indices(indices: np.ndarray, limit: Any, what: str) -> None:
    require(((indices >= 0) & (indices < limit)).all(), what)


def check_whole(value: Any, least: int, most: int, what: str) -> None:
    require(type(value) is int and least <= value <= most, what)


def check_positions(positions: Any, limit: int, what: str) -> None:
    require(isinstance(positions, list | tuple) and len(set(positions)) == len(positions), what)
    for position in positions:
        check_whole(position, 0, limit - 1, what)


def check_partners(partners: Any, n_columns: int) -> None:
    check_array(partners, np.int64, (n_columns, None), "partners")
    check_indices(partners + 1, n_columns + 1, "partners")


def check_offsets(offsets: Any, n_runs: int, total: int, what: str) -> None:
    check_array(offsets, np.int64, (n_runs + 1,), what)
    require(offsets[0] == 0 and offsets[-1] == total and (offsets[1:] >= offsets[:-1]).all(), what)


def check_codes(values: np.ndarray, n_levels: np.ndarray, what: str) -> None:
    for column in np.flatnonzero(n_levels):
        codes = values[:, column][~np.isnan(values[:, column])]
        check_indices(codes, n_levels[column], what)
        require((codes == np.floor(codes)).all(), what)


def check_mixture(mixture: Mixture, d: int) -> None:
    check_type(mixture, Mixture)
    check_finite(mixture.means, (None, d, _COMPONENTS), "means")
    n_blocks = len(mixture.means)
    require(1 <= d <= MIXTURE_COLUMNS and n_blocks, "size of a mixture")
    check_finite(mixture.precisions, (n_blocks, d, d, _COMPONENTS), "precisions")
    check_finite(mixture.log_weights, (n_blocks, _COMPONENTS), "weights of a mixture")
    require((mixture.log_weights > NO_COMPONENT).any(), "weights of a mixture")


def check_binning(binning: Binning, n_columns: int) -> None:
    check_type(binning, Binning)
    check_array(binning.edges, np.float64, (n_columns, N_BINS - 1), "bin edges")
    require((binning.edges[:, 1:] >= binning.edges[:, :-1]).all(), "order of bin edges")
    check_array(binning.gap_bins, np.uint8, (n_columns,), "gap bins")


def check_forest(forest: Forest, n_forests: int, n_features: int) -> None:
    check_type(forest, Forest)
    check_whole(forest.n_trees, 1, MAX_TREES, "number of trees")
    check_array(forest.nodes, np.int32, (None, 4), "nodes")
    check_array(forest.subsets, np.uint32, (None, SUBSET_WORDS), "subsets")
    check_array(forest.values, np.float32, (None,), "leaf values")
    check_array(forest.labels, np.int32, (None,), "classes in leaves")
    check_array(forest.entry_offsets, np.int64, (None,), "leaf entries")
    check_array(forest.leaf_weights, np.int32, (None,), "leaf weights")
    nodes, offsets = forest.nodes, forest.offsets
    check_offsets(offsets, n_forests * forest.n_trees, len(nodes), "tree offsets")
    sizes = np.diff(offsets)
    require(sizes.min() > 0 and len(forest.subsets) in (0, len(nodes)), "size of a tree")
    check_indices(nodes[:, COLUMN], n_features, "split columns")
    require(nodes[:, RULE].min() >= (SUBSET_RULE if len(forest.subsets) else 0), "split rules")

    entries = offsets[:-1]
    require((nodes[entries, LEFT] == nodes[entries, RIGHT]).all(), "entry to a tree")
    first, size = np.repeat(entries, sizes), np.repeat(sizes.astype(np.int32), sizes)
    reached, n_links = np.zeros(len(nodes), bool), 0
    for side in (LEFT, RIGHT):
        links = nodes[:, side]
        require(((links >= -size) & (links < size) & (links != 0)).all(), "links")
        inner = links > 0
        if side == RIGHT:
            inner[entries] = False
        reached[first[inner] + links[inner]] = True
        n_links += int(np.count_nonzero(inner))
    # To enter a loop, a row would have to pass a node that two links lead to.
    require(np.count_nonzero(reached) == n_links, "links: they do not form trees")


def check_leaves(forest: Forest, n_classes: int) -> None:
    """Check that the leaves hold shares of `n_classes` classes, or means if that is 0."""
    n_slots = len(forest.nodes)
    require(not np.isinf(forest.values).any(), "leaf values")
    if n_classes:
        require(len(forest.labels) == len(forest.values), "number of leaf entries")
        check_offsets(forest.entry_offsets, n_slots, len(forest.labels), "leaf entries")
        check_indices(forest.labels, n_classes, "classes in leaves")
    else:
        require(len(forest.values) == n_slots and not len(forest.entry_offsets), "leaf means")


def check_leaf_index(index: LeafIndex, forest: Forest, n_donors: int) -> None:
    check_type(index, LeafIndex)
    check_whole(index.n_rows, n_donors, n_donors, "number of donors")
    check_array(index.offsets, np.int64, forest.offsets.shape, "index offsets")
    require((index.offsets == forest.offsets).all(), "index offsets")
    members = index.members
    check_array(members, np.int32, (None,), "leaf members")
    check_offsets(index.starts, len(forest.nodes), len(members), "leaf starts")
    check_indices(members, n_donors, "leaf members")
    # A donor listed twice in a leaf could overflow its 32-bit weight.
    begins = np.zeros(len(members) + 1, bool)
    begins[index.starts] = True
    require(((members[1:] > members[:-1]) | begins[1:-1]).all(), "order of leaf members")
