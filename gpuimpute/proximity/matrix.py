"""The proximity of every pair of rows, or of each row's closest few."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gpuimpute.backend import Backend, get_backend, parse_memory
from gpuimpute.backend.memory import free_host_memory
from gpuimpute.backend.types import MAX_TREES, Array
from gpuimpute.errors import InputError, MemoryLimitError
from gpuimpute.models.binning import MAX_EDGES, Binning, fit_binning
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.parameters import check_choice, check_count, checking_options
from gpuimpute.seeds import resolve_seed, spawn_seeds
from gpuimpute.table import MAX_FIT_ROWS, Table, as_label_table, as_table, encode, infer_schema

LEAF_CAP = 512  # candidates taken from one leaf; it keeps duplicates from costing quadratic time

_DENSE_BYTES = 17  # a pair: two int32 counts, a mask and the result
_SPARSE_BYTES = 40  # a neighbour
_LEAF_BYTES = 16  # a row in a tree: its leaf, twice, and its place in the index
_GROW_BYTES = 64  # the same while the tree grows


@checking_options
def proximity_matrix(
    X: Any,
    y: Any = None,
    *,
    n_neighbors: int | None = None,
    oob: bool = False,
    n_estimators: int = 500,
    synthetic: str = "marginal",
    categorical: Any = None,
    memory: int | str | None = None,
    device: str = "auto",
    random_state: Any = None,
    n_jobs: int | None = None,
) -> np.ndarray | sparse.csr_array:
    """Return the share of a random forest's trees in which two rows land in the same leaf.

    Parameters
    ----------
    X : table of shape (n, p)
        Trees treat a gap as one more value. Identifier columns are left out.
    y : array-like of shape (n,), optional
        Classes or numbers for the forest to predict; gaps are allowed. Without it, the forest
        tells the rows of X from as many synthetic ones.
    n_neighbors : int, optional
        Keep only each row's closest other rows.
    oob : bool, default False
        Count only the trees that drew neither row, and divide by their number.
    n_estimators : int, default 500
    synthetic : {"marginal", "hypercube"}, default "marginal"
        Synthetic rows resample each column on its own, or are uniform within the columns' ranges.
    categorical : list of columns, optional
        Exactly which numeric columns of X are categorical. None infers them.
    memory : int or str, optional
        A result that needs more, or more than is free, is refused before any work.
    device, random_state, n_jobs
        As for `impute`. A seed gives the same matrix on every device.

    Returns
    -------
    ndarray or scipy.sparse.csr_array of shape (n, n), float64, on the host
        Dense: symmetric, with ones on the diagonal. Sparse: the dense entries of the
        `n_neighbors` other rows that share most leaves with each row, and no diagonal.
    """
    table = as_table(X)
    check_count("n_estimators", n_estimators, most=MAX_TREES)
    if n_neighbors is not None:
        check_count("n_neighbors", n_neighbors)
    check_choice("synthetic", synthetic, "marginal", "hypercube")
    backend = get_backend(device, n_jobs, memory)
    _refuse_if_too_large(backend, table.n_rows, n_neighbors, n_estimators, memory)
    seed = resolve_seed(random_state)
    problem = pose_problem(backend, table, y, categorical, synthetic, seed)
    leaves, offsets = find_leaves(backend, problem, table.n_rows, n_estimators, oob, seed)
    with backend.stage("proximity"):
        if n_neighbors is None:
            return _dense(backend, leaves, oob)
        return _sparse(backend, leaves, offsets, min(int(n_neighbors), table.n_rows - 1))


def _refuse_if_too_large(
    backend: Backend, n_rows: int, k: int | None, n_trees: int, memory: int | str | None
) -> None:
    check_count("the number of rows", n_rows, 2, MAX_FIT_ROWS)
    room = min(free_host_memory(), parse_memory(memory) if memory else math.inf)
    if k is None:
        row_bytes, way_out = _DENSE_BYTES * n_rows, "pass n_neighbors=50 for a sparse one"
    else:
        row_bytes, way_out = _SPARSE_BYTES * min(k, n_rows), "lower n_neighbors or n_estimators"
    need = n_rows * (row_bytes + _LEAF_BYTES * n_trees)
    if k is None and backend.name == "cuda" and need <= room and 4 * n_rows**2 > backend.budget:
        need, room = 4 * n_rows**2, backend.budget
    if need > room:
        raise MemoryLimitError(
            f"a proximity matrix of {n_rows:,} rows needs {need / 1e9:,.3g} GB of memory, "
            f"but {room / 1e9:,.3g} GB is at hand; {way_out}"
        )


def read_target(y: Any, n_rows: int, backend: Backend) -> tuple[Array, int]:
    """Return `y` encoded as (n,) float64 with NaN for gaps, and its number of classes or 0."""
    labels = as_label_table(y)
    if labels.n_rows != n_rows:
        raise InputError(f"y has {labels.n_rows} values, but X has {n_rows} rows")
    schema = infer_schema(labels, label=0)
    if not schema.modelled:
        raise InputError(f"y is {schema.columns[0].reason}; pass classes or numbers, or no y")
    return encode(labels, schema, backend)[:, 0], int(schema.n_levels[0])


class ForestTask(NamedTuple):
    """What the forest learns. The table's rows come first, and any synthetic ones after them."""

    bins: Array  # (rows, p) uint8
    n_levels: np.ndarray  # host (p,) int32
    target: Array  # (rows,) float64, NaN for a gap
    n_classes: int


def pose_problem(
    backend: Backend, table: Table, y: Any, categorical: Any, synthetic: str, seed: int
) -> ForestTask:
    xp, n_rows = backend.xp, table.n_rows
    declared = None if categorical is None else table.locate(categorical, "categorical")
    schema = infer_schema(table, categorical=declared)
    if not schema.modelled:
        raise InputError("X has only empty, identifier or unsupported columns; nothing to split on")
    values = encode(table, schema, backend)
    if y is None:
        rng = np.random.default_rng(seed)
        sources = backend.to_device(rng.integers(n_rows, size=values.shape, dtype=np.int32))
        made = values[sources, xp.arange(values.shape[1])]
        if synthetic == "hypercube":
            low, high = np.transpose([(column.low, column.high) for column in schema.modelled])
            box = rng.uniform(low, high + (schema.n_levels > 0), values.shape)
            box = np.where(schema.n_levels > 0, np.floor(box), box)
            # Synthetic rows have gaps too, or a gap alone would mark a row as real.
            made = xp.where(xp.isnan(made), made, backend.to_device(box))
        values = xp.concatenate([values, made])
        target, n_classes = (xp.arange(2 * n_rows) >= n_rows).astype(np.float64), 2
    else:
        target, n_classes = read_target(y, n_rows, backend)
    binning = _spread(backend, fit_binning(backend, values, schema.n_levels), schema.n_levels)
    return ForestTask(binning(backend, values), schema.n_levels, target, n_classes)


def _spread(backend: Backend, binning: Binning, n_levels: np.ndarray) -> Binning:
    """Spend a number's spare bins evenly over its range.

    Trees cut midway between occupied bins. With empty bins across the empty stretch between two
    groups, that is midway in value, and a group's outermost rows are not cut off from it.
    """
    edges, gap_bins = backend.to_host(binning.edges), backend.to_host(binning.gap_bins)
    for column in np.flatnonzero((n_levels == 0) & (gap_bins > 2)):
        cuts = edges[column, : gap_bins[column] - 1]
        spare = np.linspace(cuts[0], cuts[-1], MAX_EDGES - len(cuts))
        cuts = np.union1d(cuts, spare)
        edges[column, : len(cuts)], gap_bins[column] = cuts, len(cuts) + 1
    return Binning(backend.to_device(edges), backend.to_device(gap_bins))


def find_leaves(
    backend: Backend, problem: ForestTask, n_rows: int, n_trees: int, oob: bool, seed: int
) -> tuple[Array, Array]:
    """Grow a forest with the settings of R's randomForest; return its leaves and tree offsets.

    Leaves are (n_trees, n_rows) int32; with `oob` they are -1 in the trees that drew the row.
    """
    bins, n_levels, target, n_classes = problem
    xp, n_columns = backend.xp, len(n_levels)
    seeds = spawn_seeds(seed, n_trees)
    leaves, sizes = xp.empty((n_trees, n_rows), np.int32), xp.zeros(n_trees + 1, np.int64)
    # Only the leaves are kept, so the trees are grown a few at a time, each from its own seed.
    step = max(1, backend.budget // (_GROW_BYTES * len(bins)))
    for first in range(0, n_trees, step):
        batch = make_batch(
            backend,
            n_levels=n_levels,
            targets=(class_codes if n_classes else fixed_point)(backend, target),
            weights=~xp.isnan(target),
            n_classes=n_classes,
            seeds=seeds[first : first + step],
            n_trees=1,
            max_features=math.isqrt(n_columns) if n_classes else n_columns // 3,
            min_split=2 if n_classes else 6,
            content="nothing",
        )
        with backend.stage("grow"):
            forest = backend.grow(bins, batch)
        with backend.stage("apply"):
            leaves[first : first + step] = backend.apply(
                forest, bins[:n_rows], batch if oob else None
            )
        sizes[first + 1 : first + step + 1] = xp.diff(forest.offsets)
    return leaves, xp.cumsum(sizes)


def _dense(backend: Backend, leaves: Array, oob: bool) -> np.ndarray:
    proximity = backend.to_host(backend.count_shared(leaves)).astype(np.float64)
    if oob:
        together = backend.to_host(backend.count_shared(backend.xp.minimum(leaves, 0)))
        np.divide(proximity, together, out=proximity, where=together > 0)
    else:
        proximity /= len(leaves)
    np.fill_diagonal(proximity, 1.0)
    return proximity


def _sparse(backend: Backend, leaves: Array, offsets: Array, k: int) -> sparse.csr_array:
    n_trees, n_rows = leaves.shape
    index = backend.index_leaves(leaves, offsets, max(LEAF_CAP, k + 1))
    found = backend.to_host(backend.nearest(leaves, index, k + 1, False)[0])
    del index
    # A row is usually its own first neighbour, but its duplicates can push it down or out.
    others = (found >= 0) & (found != np.arange(n_rows)[:, None])
    others &= others.cumsum(axis=1) <= k

    # Capped leaves undercount, so the chosen pairs are counted again in full.
    by_row, proximity = backend.to_device(leaves.T), np.empty(found.shape)
    step = max(1, backend.budget // (64 * (k + 1) * n_trees))
    for first in range(0, n_rows, step):
        own = by_row[first : first + step, None]
        theirs = by_row[backend.to_device(found[first : first + step].clip(0))]
        both = (own >= 0) & (theirs >= 0)
        shared = backend.to_host((both & (own == theirs)).sum(axis=2))
        proximity[first : first + step] = shared / backend.to_host(both.sum(axis=2)).clip(1)
    starts = np.concatenate([[0], others.sum(axis=1).cumsum()])
    starts = starts.astype(np.int32 if starts[-1] < 2**31 else np.int64)
    matrix = sparse.csr_array((proximity[others], found[others], starts), shape=(n_rows, n_rows))
    matrix.sort_indices()
    return matrix
