"""Check that a loaded model is consistent. Kernels check nothing, and a checksum only shows that a
file is as it was written. So every type, shape, index and link that a kernel trusts is tested here.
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
    RIGHT,
    RULE,
    SUBSET_RULE,
    SUBSET_WORDS,
    Forest,
    LeafIndex,
    Mixture,
)
from gpuimpute.imputation.base import Imputer, make_layout
from gpuimpute.imputation.stages.base import Layout
from gpuimpute.imputation.stages.blend import Blend
from gpuimpute.imputation.stages.column_forests import ColumnForests
from gpuimpute.imputation.stages.linear import Group, Helper
from gpuimpute.imputation.stages.proximity import ProximityFill, ProximityPass
from gpuimpute.imputation.stages.rough import RoughFix
from gpuimpute.models.binning import Binning
from gpuimpute.proximity.fill import Rule

_COMPONENTS = 16  # in a block of a mixture


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"bad {what}")


def _is(item: Any, kind: type) -> None:
    _require(type(item) is kind, kind.__name__)


def _array(array: Any, dtype: Any, shape: tuple[int | None, ...], what: str) -> None:
    """None in `shape` is any length."""
    _require(
        isinstance(array, np.ndarray)
        and array.dtype == dtype
        and array.ndim == len(shape)
        and all(want in (None, side) for want, side in zip(shape, array.shape, strict=True)),
        f"type or shape of {what}",
    )


def _finite(array: Any, shape: tuple[int | None, ...], what: str) -> None:
    _array(array, np.float64, shape, what)
    _require(np.isfinite(array).all(), what)


def _below(indices: np.ndarray, limit: Any, what: str) -> None:
    _require(((indices >= 0) & (indices < limit)).all(), what)


def _whole(value: Any, least: int, most: int, what: str) -> None:
    _require(type(value) is int and least <= value <= most, what)


def _positions(positions: Any, limit: int, what: str) -> None:
    _require(isinstance(positions, list | tuple) and len(set(positions)) == len(positions), what)
    for position in positions:
        _whole(position, 0, limit - 1, what)


def _offsets(offsets: Any, n_runs: int, total: int, what: str) -> None:
    _array(offsets, np.int64, (n_runs + 1,), what)
    _require(offsets[0] == 0 and offsets[-1] == total and (offsets[1:] >= offsets[:-1]).all(), what)


def check_model(imputer: Imputer) -> None:
    """Raise ValueError, naming the part, unless `transform` is safe to run."""
    layout, schema, labels = imputer.layout_, imputer.schema_, imputer.label_schema_
    columns = list(schema.modelled)
    if labels is not None:
        _require(len(labels.columns) == len(labels.modelled) == 1, "label")
        columns += labels.modelled
    _is(layout, Layout)
    expected = make_layout(columns, [], None)
    for name in ("n_levels", "lows", "highs"):
        stored, derived = getattr(layout, name), getattr(expected, name)
        _array(stored, derived.dtype, derived.shape, name)
        _require((stored == derived).all(), name)
    _array(layout.predictors, bool, (len(columns),), "predictors")
    _positions([] if layout.label is None else [layout.label], len(columns), "label")
    _positions(imputer.filled_columns_, len(schema.modelled), "filled columns")
    _positions(imputer.indicated_, len(schema.columns), "indicated columns")
    _whole(imputer.seed_, 0, 2**32 - 1, "seed")
    _whole(getattr(imputer, "n_estimators", 1), 1, MAX_TREES, "n_estimators")
    _check_stages(imputer.stages_, layout.n_levels)


def _check_stages(stages: Any, n_levels: np.ndarray) -> None:
    p = len(n_levels)
    _is(stages, list)
    _require(type(stages[0]) is RoughFix if p else not stages, "first stage")
    sources: set[str] = set()  # the estimates that earlier stages have made
    for stage in stages:
        if type(stage) is RoughFix:
            _finite(stage.fills, (p,), "rough fills")
            _check_codes(stage.fills[None], n_levels, "rough fills")
            sources.add("rough")
        elif type(stage) is Helper:
            _check_helper(stage, n_levels)
            sources |= {"helper", "mean"}
        elif type(stage) is ColumnForests:
            _check_column_forests(stage, n_levels, 2 * p if "helper" in sources else p)
            sources.add("columnwise")
        elif type(stage) is ProximityFill:
            _check_proximity(stage, n_levels)
            sources |= {"proximity"} if stage.passes else set()
        else:
            _is(stage, Blend)
            _require(type(stage.sources) is tuple and sources >= set(stage.sources), "sources")
            _finite(stage.weights, (len(stage.sources), p), "blend weights")


def _check_codes(values: np.ndarray, n_levels: np.ndarray, what: str) -> None:
    for column in np.flatnonzero(n_levels):
        codes = values[:, column][~np.isnan(values[:, column])]
        _below(codes, n_levels[column], what)
        _require((codes == np.floor(codes)).all(), what)


def _check_helper(helper: Helper, n_levels: np.ndarray) -> None:
    _finite(helper.centres, n_levels.shape, "centres")
    _finite(helper.scales, n_levels.shape, "scales")
    _require((helper.scales > 0).all(), "scales")
    _finite(helper.level_scores, (int(n_levels.sum()),), "level scores")
    _is(helper.groups, tuple)
    for group in helper.groups:
        _is(group, Group)
        _array(group.columns, np.int64, (None,), "a group's columns")
        _positions(group.columns.tolist(), len(n_levels), "columns of a group")
        mixture, d = group.mixture, len(group.columns)
        _is(mixture, Mixture)
        _finite(mixture.means, (None, d, _COMPONENTS), "means")
        n_blocks = len(mixture.means)
        _require(1 <= d <= MIXTURE_COLUMNS and n_blocks, "size of a mixture")
        _finite(mixture.precisions, (n_blocks, d, d, _COMPONENTS), "precisions")
        _finite(mixture.log_weights, (n_blocks, _COMPONENTS), "weights of a mixture")


def _check_binning(binning: Binning, n_columns: int) -> None:
    _is(binning, Binning)
    _array(binning.edges, np.float64, (n_columns, N_BINS - 1), "bin edges")
    _require((binning.edges[:, 1:] >= binning.edges[:, :-1]).all(), "order of bin edges")
    _array(binning.gap_bins, np.uint8, (n_columns,), "gap bins")


def _check_column_forests(stage: ColumnForests, n_levels: np.ndarray, n_features: int) -> None:
    _positions(stage.columns, len(n_levels), "columns of the forests")
    n_forests = len(stage.columns)
    _require(n_forests, "number of forests")
    width = int(n_levels[list(stage.columns)].max())
    _check_binning(stage.binning, n_features)
    _finite(stage.slopes, (n_forests,), "slopes")
    _finite(stage.priors, (n_forests, width), "priors")
    forest = stage.forest
    _check_forest(forest, n_forests, n_features)
    n_slots = len(forest.nodes)
    _require(not np.isinf(forest.values).any(), "leaf values")
    if width:
        _require(len(forest.labels) == len(forest.values), "number of leaf entries")
        _offsets(forest.entry_offsets, n_slots, len(forest.labels), "leaf entries")
        _below(forest.labels, width, "classes in leaves")
    else:
        _require(len(forest.values) == n_slots and not len(forest.entry_offsets), "leaf means")


def _check_forest(forest: Forest, n_forests: int, n_features: int) -> None:
    _is(forest, Forest)
    _whole(forest.n_trees, 1, MAX_TREES, "number of trees")
    _array(forest.nodes, np.int32, (None, 4), "nodes")
    _array(forest.subsets, np.uint32, (None, SUBSET_WORDS), "subsets")
    _array(forest.values, np.float32, (None,), "leaf values")
    _array(forest.labels, np.int32, (None,), "classes in leaves")
    _array(forest.entry_offsets, np.int64, (None,), "leaf entries")
    _array(forest.leaf_weights, np.int32, (None,), "leaf weights")
    nodes, offsets = forest.nodes, forest.offsets
    _offsets(offsets, n_forests * forest.n_trees, len(nodes), "tree offsets")
    sizes = np.diff(offsets)
    _require(sizes.min() > 0 and len(forest.subsets) in (0, len(nodes)), "size of a tree")
    _below(nodes[:, COLUMN], n_features, "split columns")
    _require(nodes[:, RULE].min() >= (SUBSET_RULE if len(forest.subsets) else 0), "split rules")

    entries = offsets[:-1]
    _require((nodes[entries, LEFT] == nodes[entries, RIGHT]).all(), "entry to a tree")
    first, size = np.repeat(entries, sizes), np.repeat(sizes.astype(np.int32), sizes)
    reached, n_links = np.zeros(len(nodes), bool), 0
    for side in (LEFT, RIGHT):
        links = nodes[:, side]
        _require(((links >= -size) & (links < size) & (links != 0)).all(), "links")
        inner = links > 0
        if side == RIGHT:
            inner[entries] = False
        reached[first[inner] + links[inner]] = True
        n_links += int(np.count_nonzero(inner))
    # To enter a loop, a row would have to pass a node that two links lead to.
    _require(np.count_nonzero(reached) == n_links, "links: they do not form trees")


def _check_proximity(stage: ProximityFill, n_levels: np.ndarray) -> None:
    p, rule = len(n_levels), stage.rule
    _array(stage.donors, np.float64, (None, p), "donors")
    _require(len(stage.donors) and not np.isinf(stage.donors).any(), "donors")
    _check_codes(stage.donors, n_levels, "levels of donors")
    _check_binning(stage.binning, p)
    _positions([] if stage.skipped is None else [stage.skipped], p, "label")
    _is(rule, Rule)
    _require(type(rule.by_size) is type(rule.mean_vote) is bool, "rule")
    _whole(1 if rule.n_neighbors is None else rule.n_neighbors, 1, 2**63 - 1, "n_neighbors")
    _is(stage.passes, tuple)
    for one in stage.passes:
        _is(one, ProximityPass)
        _check_forest(one.forest, 1, p)
        _check_index(one.index, one.forest, len(stage.donors))


def _check_index(index: LeafIndex, forest: Forest, n_donors: int) -> None:
    _is(index, LeafIndex)
    _whole(index.n_rows, n_donors, n_donors, "number of donors")
    _array(index.offsets, np.int64, forest.offsets.shape, "index offsets")
    _require((index.offsets == forest.offsets).all(), "index offsets")
    members = index.members
    _array(members, np.int32, (None,), "leaf members")
    _offsets(index.starts, len(forest.nodes), len(members), "leaf starts")
    _below(members, n_donors, "leaf members")
    # A donor listed twice in a leaf could overflow its 32-bit weight.
    begins = np.zeros(len(members) + 1, bool)
    begins[index.starts] = True
    _require(((members[1:] > members[:-1]) | begins[1:-1]).all(), "order of leaf members")
