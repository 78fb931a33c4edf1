import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

import gpuimpute as gi
from gpuimpute.backend import get_backend
from gpuimpute.proximity import matrix
from gpuimpute.table import as_table

X, Y = load_iris(return_X_y=True)
OFF_DIAGONAL = ~np.eye(len(X), dtype=bool)


def brute_force(y, oob, n_trees, seed):
    backend = get_backend("cpu")
    problem = matrix.pose_problem(backend, as_table(X), y, None, "marginal", seed)
    leaves, _ = matrix.find_leaves(backend, problem, len(X), n_trees, oob, seed)
    shared, counted = np.zeros((2, len(X), len(X)))
    for tree in leaves:
        both = np.outer(tree >= 0, tree >= 0)
        counted += both
        shared += both & np.equal.outer(tree, tree)
    return np.where(OFF_DIAGONAL, shared / np.maximum(counted, 1), 1), shared


@pytest.mark.parametrize("oob", [False, True])
@pytest.mark.parametrize("y", [None, Y, X[:, 0] * X[:, 1]], ids=["none", "classes", "numbers"])
def test_equals_brute_force(y, oob):
    expected, shared = brute_force(y, oob, 30, 1)
    options = {"oob": oob, "n_estimators": 30, "random_state": 1, "device": "cpu"}
    np.testing.assert_array_equal(gi.proximity_matrix(X, y, **options), expected)

    shared = np.where(OFF_DIAGONAL, shared, 0)
    kept = (-shared).argsort(axis=1, kind="stable").argsort(axis=1) < 7
    found = gi.proximity_matrix(X, y, n_neighbors=7, **options)
    assert sparse.issparse(found)
    np.testing.assert_array_equal(found.toarray(), np.where(kept & (shared > 0), expected, 0))


def test_agrees_with_scikit_learns_forest():
    leaves = RandomForestClassifier(200, random_state=0).fit(X, Y).apply(X)
    theirs = (leaves[:, None] == leaves[None]).mean(axis=2)
    assert np.abs(gi.proximity_matrix(X, Y, random_state=0) - theirs).mean() < 0.01


@pytest.mark.parametrize("options", [{}, {"oob": True}, {"oob": True, "n_neighbors": 5}])
def test_devices_agree(cuda, options):
    options = {"n_estimators": 6, "random_state": 2, "synthetic": "hypercube", **options}
    on_cpu, on_gpu = (gi.proximity_matrix(X[::3], device=d, **options) for d in ("cpu", "cuda"))
    assert (on_cpu != on_gpu).sum() == 0


def test_memory_and_threads_change_nothing():
    options = {"n_neighbors": 5, "n_estimators": 40, "random_state": 0, "device": "cpu"}
    small = gi.proximity_matrix(X, Y, memory="200KB", n_jobs=1, **options)
    assert (small != gi.proximity_matrix(X, Y, **options)).nnz == 0


def test_duplicates_beyond_the_cap_keep_their_full_proximity():
    rows = np.repeat([[0.5], [2.5]], 2 * matrix.LEAF_CAP, axis=0)
    found = gi.proximity_matrix(rows, rows[:, 0] > 1, n_neighbors=3, n_estimators=10)
    assert (found.sum(axis=1) == 3).all() and found.diagonal().sum() == 0


def test_takes_mixed_columns_and_gaps():
    table = pd.read_csv("examples/penguins.csv")
    found = gi.proximity_matrix(table.drop(columns="sex"), table["sex"], n_estimators=20)
    same = np.equal.outer(*[table["species"].to_numpy()] * 2)
    assert found[same].mean() > 3 * found[~same].mean()


def test_a_huge_dense_matrix_is_refused():
    with pytest.raises(gi.MemoryLimitError, match=r"1,000,000 rows.*n_neighbors"):
        gi.proximity_matrix(np.zeros((10**6, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_neighbors": 0}, "n_neighbors=0"),
        ({"n_estimators": 2.5}, "n_estimators=2.5"),
        ({"synthetic": "box"}, "synthetic='box'"),
        ({"y": Y[:5]}, "y has 5 values"),
        ({"y": np.full(len(X), np.nan)}, "y is empty"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(gi.InputError, match=message):
        gi.proximity_matrix(X, **arguments)


def test_outlier_scores_follow_rs_formula():
    options = {"n_estimators": 200, "random_state": 0, "oob": True}
    dense = gi.proximity_matrix(X, Y, **options)
    expected = np.empty(len(X))
    for label in range(3):
        raw = len(X) / (dense[label == Y][:, label == Y] ** 2).sum(axis=1)
        centred = raw - np.median(raw)
        expected[label == Y] = centred / (1.4826 * np.median(np.abs(centred)))
    found = gi.outlier_scores(X, Y, n_neighbors=len(X), **options)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


def test_outlier_scores_rank_like_rs():
    # Recorded from bench/r/outlier.R with seed 41 and 10,000 trees.
    recorded = np.loadtxt("tests/proximity/iris_outlier.txt")
    table = pd.read_csv("examples/iris.csv")
    found = gi.outlier_scores(table.iloc[:, :4], table.iloc[:, 4], random_state=0)
    assert spearmanr(found, recorded)[0] > 0.9


def test_planted_outliers_rank_at_the_top():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 1)) + 0.3 * rng.normal(size=(500, 5))
    rows[:5] = rng.choice([-1, 1], (5, 5)) * rng.uniform(5, 8, (5, 5))
    scores = gi.outlier_scores(rows, n_estimators=300, random_state=0)
    assert set(np.argsort(-scores)[:5]) == set(range(5))

    labels = Y.copy()
    labels[[0, 149]] = 1, 0
    scores = gi.outlier_scores(X, labels, n_estimators=300, random_state=0)
    assert scores[:50][1:].max() < scores[149] and scores[50:100].max() < scores[0]


def test_identical_rows_score_zero():
    assert not gi.outlier_scores(np.ones((20, 2)), np.ones(20), n_estimators=10).any()


def test_the_map_keeps_groups_apart_and_takes_a_sparse_matrix():
    groups = np.arange(300) % 3
    rows = 6 * np.eye(3)[groups] + np.random.default_rng(0).normal(size=(300, 3))
    options = {"n_neighbors": 20, "n_estimators": 100, "random_state": 0}
    points = gi.proximity_map(rows, **options)
    centres = np.array([points[groups == group].mean(axis=0) for group in range(3)])
    nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
    assert (nearest == groups).mean() > 0.95
    np.testing.assert_array_equal(gi.proximity_map(gi.proximity_matrix(rows, **options)), points)
    with pytest.raises(gi.InputError, match="not one of proximities"):
        gi.proximity_map(sparse.csr_array(rows))
