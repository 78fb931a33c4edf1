"""The public models: scikit-learn's checks, accuracy beside scikit-learn's, and real tables."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import ensemble, tree
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuimpute as gi

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIFIERS = [
    gi.RandomForestClassifier(10, random_state=0),
    gi.DecisionTreeClassifier(criterion="entropy", prune=True, random_state=0),
    gi.NaiveBayes(),
]


def exceptions(estimator):
    if isinstance(estimator, gi.NaiveBayes):
        return {}
    reason = "Rows of weight 0 still place bin edges, and a bag draws a weighted row as a whole."
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
@parametrize_with_checks(
    [*CLASSIFIERS, gi.RandomForestRegressor(10)], expected_failed_checks=exceptions
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def penguins():
    table = pd.read_csv(EXAMPLES / "penguins.csv")
    return table.drop(columns="species"), table["species"]


@pytest.mark.parametrize(
    ("splitter", "peer"),
    [("best", ensemble.RandomForestClassifier), ("random", ensemble.ExtraTreesClassifier)],
)
def test_forest_is_within_a_point_of_scikit_learn_on_spam(splitter, peer):
    X = pd.read_csv(EXAMPLES / "spam.csv.gz")
    y = X.pop("type")
    X, X_new, y, y_new = train_test_split(X, y, test_size=0.5, random_state=0)
    ours = gi.RandomForestClassifier(splitter=splitter, oob_score=True, random_state=0).fit(X, y)
    theirs = peer(bootstrap=True, oob_score=True, random_state=0).fit(X, y)
    assert ours.score(X_new, y_new) >= theirs.score(X_new, y_new) - 0.01
    assert ours.oob_score_ == pytest.approx(theirs.oob_score_, abs=0.01)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e12, 1), (0, 1e-30), (0, 1e100)])
def test_regressor_matches_scikit_learn_in_any_units(offset, scale):
    X, y = make_friedman1(700, random_state=0)
    theirs = ensemble.RandomForestRegressor(30, random_state=0).fit(X[:400], y[:400])
    ours = gi.RandomForestRegressor(30, oob_score=True, random_state=0)
    ours.fit(X[:400], y[:400] * scale + offset)
    expected = theirs.score(X[400:], y[400:])
    assert ours.score(X[400:], y[400:] * scale + offset) == pytest.approx(expected, abs=0.02)
    assert ours.oob_score_ == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_shallow_weighted_tree_equals_scikit_learns(criterion):
    rng = np.random.default_rng(0)
    X = rng.integers(20, size=(600, 5))
    y = (X[:, 0] + X[:, 1] * X[:, 2] / 10 + rng.normal(0, 3, 600)).clip(0, 39) // 10
    for weights in (None, rng.integers(4, size=600), rng.uniform(0.001, 0.02, 600)):
        options = {"criterion": criterion, "max_depth": 3, "random_state": 0}
        ours = gi.DecisionTreeClassifier(**options).fit(X, y, weights)
        theirs = tree.DecisionTreeClassifier(**options).fit(X, y, weights)
        np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)
        assert ours.get_n_leaves() == theirs.get_n_leaves() == len(set(ours.apply(X)))


@pytest.mark.parametrize("model", CLASSIFIERS, ids=type)
def test_text_and_gaps_give_one_answer_from_every_container(model):
    X, y = penguins()
    expected = model.fit(X, y).predict_proba(X)
    assert model.score(X, y) > 0.95
    np.testing.assert_array_equal(model.predict_proba(X.iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), expected)
    for other in (pl.from_pandas(X), pa.Table.from_pandas(X), X.to_numpy()):
        np.testing.assert_array_equal(model.fit(other, list(y)).predict_proba(other), expected)
    assert not hasattr(model, "feature_names_in_")


@pytest.mark.parametrize("model", CLASSIFIERS, ids=type)
def test_new_rows_with_unseen_levels_or_none_at_all(model):
    X, y = penguins()
    model.fit(X, y)
    assert model.score(X.assign(island="Anvers"), y) > 0.8
    assert model.predict(X.iloc[:0]).shape == (0,)
    with pytest.raises(gi.InputError, match="island"):
        model.predict(X.drop(columns="island"))


def test_one_split_parts_scattered_codes():
    codes = np.arange(200) % 10
    X, y = codes[:, None], np.isin(codes, [1, 4, 5, 8])
    stump = gi.DecisionTreeClassifier(max_depth=1)
    assert stump.fit(X, y).score(X, y) < 0.8
    assert stump.set_params(categorical=[0]).fit(X, y).score(X, y) == 1


def test_a_gap_is_learned_from_and_otherwise_goes_with_the_median():
    x = np.arange(100.0)[:, None]
    gappy = np.where(x % 5 == 0, np.nan, x)
    assert gi.DecisionTreeClassifier().fit(gappy, x[:, 0] % 5 == 0).get_n_leaves() == 2
    assert gi.DecisionTreeClassifier().fit(x, x[:, 0] // 40).predict([[np.nan]]) == 1


def test_apply_gives_the_leaves_that_predictions_average():
    X, y = make_friedman1(100, random_state=0)
    forest = gi.RandomForestRegressor(5, bootstrap=False, max_depth=3, max_features=2).fit(X, y)
    leaves = forest.apply(X)
    means = [pd.Series(y).groupby(leaves[:, tree]).transform("mean") for tree in range(5)]
    np.testing.assert_allclose(forest.predict(X), np.mean(means, axis=0), rtol=1e-6)


def test_forest_whose_bags_are_all_empty_answers_with_the_prior():
    for seed in range(20):
        assert gi.RandomForestRegressor(1, random_state=seed).fit([[1]], [7]).predict([[2]]) == 7


def test_a_forest_too_large_for_memory_is_refused(monkeypatch):
    X, y = make_friedman1(1000, random_state=0)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**6))
    with pytest.raises(gi.MemoryLimitError, match=r"needs about .* GB.*min_samples_leaf"):
        gi.RandomForestRegressor().fit(X, y)
    assert gi.RandomForestRegressor(min_samples_leaf=10).fit(X, y).score(X, y) > 0.8


def test_grid_search():
    search = GridSearchCV(gi.DecisionTreeClassifier(random_state=0), {"max_depth": [1, 4]}, cv=3)
    assert search.fit(*penguins()).best_params_ == {"max_depth": 4}


def test_warnings_name_what_is_left_out():
    X, y = penguins()
    with pytest.warns(gi.GpuImputeWarning, match="'tag'"):
        gi.NaiveBayes().fit(X.assign(tag=[f"bird {i}" for i in range(len(X))]), y)
    with pytest.warns(gi.GpuImputeWarning, match="n_estimators"):
        gi.RandomForestClassifier(2, oob_score=True).fit(X, y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (gi.RandomForestClassifier(0), "n_estimators=0"),
        (gi.RandomForestClassifier(max_features="all"), "max_features='all'"),
        (gi.RandomForestClassifier(criterion="entropy", splitter="random"), "splitter='best'"),
        (gi.RandomForestClassifier(oob_score=True, bootstrap=False), "bootstrap=True"),
        (gi.RandomForestRegressor(), "'Adelie', which is not a number"),
        (gi.DecisionTreeClassifier(confidence=25), "confidence=25"),
        (gi.DecisionTreeClassifier(categorical=["beak"]), "no column 'beak'"),
        (gi.NaiveBayes(alpha=0), "alpha=0"),
    ],
)
def test_bad_settings_are_named(model, message):
    with pytest.raises(gi.InputError, match=message):
        model.fit(*penguins())


def test_bad_labels_are_named():
    with pytest.raises(gi.InputError, match="gap in row 1"):
        gi.NaiveBayes().fit([[1], [2], [3]], ["a", np.nan, "b"])
    with pytest.raises(gi.InputError, match="300 classes"):
        gi.NaiveBayes().fit(np.zeros((300, 1)), np.arange(300))
