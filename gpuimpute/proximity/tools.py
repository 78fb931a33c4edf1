"""Outlier scores and a map of the rows, both from the sparse proximity matrix."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import linalg, sparse

from gpuimpute.backend import get_backend
from gpuimpute.errors import InputError
from gpuimpute.parameters import check_count
from gpuimpute.proximity.matrix import proximity_matrix, read_target
from gpuimpute.seeds import resolve_seed
from gpuimpute.table import as_table

_TREE_ROWS = 2**21  # rows times trees by default: scores in a small table need many trees to settle
_MAP_RANK = 24
_MOST_STEPS = 64


def outlier_scores(X: Any, y: Any = None, **options: Any) -> np.ndarray:
    """Score how far each row is from the others of its class, as R's `randomForest::outlier` does.

    The raw score is one over the sum of a row's squared proximities to its class. Each class's
    scores are then centred on their median and divided by their median absolute deviation.

    Parameters
    ----------
    X : table of shape (n, p), or a sparse matrix from `proximity_matrix`
    y : array-like of shape (n,), optional
        The label. With none, or a numeric one, all rows are one class. So are unlabelled rows.
    **options
        For `proximity_matrix`. The defaults here are 50 neighbours, 5,000 trees for a small table
        down to 100 for a large one, and `synthetic="hypercube"`.

    Returns
    -------
    ndarray of shape (n,)
        Larger is more outlying.
    """
    proximity = _neighbours(X, y, {"synthetic": "hypercube", **options}).tocoo()
    n_rows = proximity.shape[0]
    classes = np.zeros(n_rows)
    if y is not None:
        target, n_classes = read_target(y, n_rows, get_backend("cpu"))
        classes = np.nan_to_num(target, nan=-1) if n_classes else classes
    own, other = classes[proximity.row], classes[proximity.col]
    squares = np.where((own == other) | (own < 0), proximity.data**2, 0)
    scores = 1 / (1 + np.bincount(proximity.row, squares, n_rows))  # 1 for the row itself
    for label in np.unique(classes):
        deviations = scores[classes == label] - np.median(scores[classes == label])
        # When most of a class ties, the median deviation is 0 and the mean one stands in.
        spread = 1.4826 * np.median(np.abs(deviations)) or 1.2533 * np.abs(deviations).mean()
        scores[classes == label] = deviations / (spread or 1)
    return scores


def proximity_map(X: Any, y: Any = None, **options: Any) -> np.ndarray:
    """Place the rows in a plane so that close rows lie together, like R's `MDSplot`.

    A row's few neighbours say nothing about distant rows. So rows are compared by where a random
    walk along the proximities leads from them, and the map is the classical scaling of that.

    Parameters
    ----------
    X : table of shape (n, p), or a sparse matrix from `proximity_matrix`
    y : array-like of shape (n,), optional
        The label that the forest predicts.
    **options
        For `proximity_matrix`. The defaults here are 50 neighbours, and 5,000 trees for a small
        table down to 100 for a large one.

    Returns
    -------
    ndarray of shape (n, 2)
    """
    proximity = _neighbours(X, y, options)
    n_rows = proximity.shape[0]
    links = proximity.maximum(proximity.T) + sparse.eye_array(n_rows)
    scaling = sparse.diags_array(links.sum(axis=1) ** -0.5)
    walk = (scaling @ links @ scaling).tocsr().astype(np.float32)

    # The fewer of the rows one step reaches, the longer the walk.
    n_steps = min(math.ceil(n_rows**2 / links.nnz), _MOST_STEPS)
    rng = np.random.default_rng(resolve_seed(options.get("random_state", 0)))
    basis = rng.standard_normal((n_rows, min(_MAP_RANK, n_rows)), np.float32)
    for _ in range(n_steps // 2 + 4):
        basis = linalg.qr(walk @ (walk @ basis) + 1e-4 * basis, mode="economic")[0]
    strengths, turn = np.linalg.eigh((basis.T @ (walk @ basis)).astype(np.float64))
    reach = basis @ turn * (strengths.clip(0) / strengths.max()) ** (n_steps / 2)
    reach /= np.linalg.norm(reach, axis=1, keepdims=True).clip(1e-300)

    reach -= reach.mean(axis=0)
    points = reach @ np.linalg.eigh(reach.T @ reach)[1][:, :-3:-1]
    return points * np.where((points**3).sum(axis=0) < 0, -1, 1)


def _neighbours(X: Any, y: Any, options: dict[str, Any]) -> sparse.csr_array:
    if not sparse.issparse(X):
        table = as_table(X)
        n_trees = min(max(_TREE_ROWS // max(table.n_rows, 1), 100), 5000)
        options = {"n_neighbors": 50, "n_estimators": n_trees, **options}
        check_count("n_neighbors", options["n_neighbors"])
        return proximity_matrix(table, y, **options)
    matrix = sparse.csr_array(X, dtype=np.float64)
    within = ((matrix.data >= 0) & (matrix.data <= 1)).all()
    if not (matrix.shape[0] == matrix.shape[1] > 1 and within):
        raise InputError(
            f"X is a sparse matrix of shape {matrix.shape}, but not one of proximities; "
            "pass a dense table, or the result of proximity_matrix with n_neighbors"
        )
    return matrix - sparse.diags_array(matrix.diagonal())
