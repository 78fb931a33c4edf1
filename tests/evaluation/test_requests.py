"""Inputs, warnings and refusals of `estimate_accuracy`."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import gpuimpute as gi


def test_the_default_and_its_print_out(iris):
    model = gi.NaiveBayes()
    result = gi.estimate_accuracy(model, *iris, random_state=0)
    assert result.scores.shape == (10,) and result.probabilities.shape == (150, 3)
    for words in (f"accuracy {result.score:.4f}", "Wilson", "stratified 10-fold", "150 rows"):
        assert words in str(result)
    assert not hasattr(model, "classes_")


@pytest.mark.parametrize(
    "container",
    [
        lambda X: pd.DataFrame(X, index=np.arange(len(X))[::-1]),
        pl.DataFrame,
        lambda X: pa.table(dict(zip("abcd", X.T, strict=True))),
        np.ndarray.tolist,
        sparse.coo_array,
    ],
)
def test_other_estimators_take_any_container(container, iris):
    (X, y), model = iris, DecisionTreeClassifier()
    expected = gi.estimate_accuracy(model, X, y, n_splits=3, random_state=0)
    found = gi.estimate_accuracy(model, container(X), pl.Series(y), cv=3, random_state=0)
    np.testing.assert_array_equal(found.predictions, expected.predictions)


def test_a_splitter_gets_the_groups(iris):
    options = {"cv": GroupKFold(3), "groups": [f"site {row % 7}" for row in range(150)]}
    found = gi.estimate_accuracy(gi.NaiveBayes(), *iris, **options)
    np.testing.assert_array_equal(found.scores, cross_val_score(GaussianNB(), *iris, **options))


@pytest.mark.parametrize("model", [gi.NaiveBayes(), GaussianNB()], ids=type)
@pytest.mark.parametrize("dtype", ["object", "category", "Int64", "float64"])
def test_rows_with_no_label_are_never_scored(model, dtype, iris):
    X, labelled = iris[0], np.arange(150) % 3 > 0
    y = pd.Series(np.repeat([5, 6, 7], 50)).astype(dtype)
    found = gi.estimate_accuracy(model, X, y.where(labelled), random_state=0)
    expected = gi.estimate_accuracy(model, X[labelled], y[labelled], random_state=0)
    assert (found.score, found.interval) == (expected.score, expected.interval)
    assert (found.n_rows, found.n_unlabelled) == (100, 50)
    np.testing.assert_array_equal(pd.notna(found.predictions), labelled)


@pytest.mark.parametrize(
    "container",
    [
        list,
        lambda y: pl.Series(y, dtype=pl.Categorical),
        lambda y: pa.chunked_array([pa.array(y).dictionary_encode()]),
        lambda y: pd.array([label and label == "a" for label in y], dtype="boolean"),
        lambda y: np.ma.masked_equal([{"a": 1, "b": 2, None: 0}[label] for label in y], 0),
        lambda y: [label and Decimal(ord(label)) for label in y],
    ],
)
def test_gaps_in_every_kind_of_label(container):
    y = container(["a", "b", None] * 10)
    for model in (gi.NaiveBayes(), DecisionTreeClassifier()):
        found = gi.estimate_accuracy(model, [[0], [5], [0]] * 10, y, n_splits=2)
        assert (found.score, found.n_unlabelled, len(found.classes)) == (1, 10, 2)


@pytest.mark.parametrize("options", [{}, {"cv": KFold(10, shuffle=True, random_state=0)}])
@pytest.mark.parametrize(
    "model", [gi.NaiveBayes(), gi.RandomForestClassifier(5), GaussianNB()], ids=type
)
def test_a_class_smaller_than_the_fold_count(model, options, iris):
    X, y = iris
    y[0] = "lone"
    with pytest.warns(gi.GpuImputeWarning, match=r"10 folds: 'lone' \(1\)"):
        result = gi.estimate_accuracy(model, X, y, scoring="log_loss", **options)
    assert list(result.classes) == ["lone", "setosa", "versicolor", "virginica"]
    assert result.probabilities[0, 0] == 0 and np.isfinite(result.score)
    np.testing.assert_allclose(result.probabilities.sum(axis=1), 1)


def test_632_is_quiet_for_a_model_that_does_not_memorise(iris):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = gi.estimate_accuracy(gi.NaiveBayes(), *iris, method="bootstrap632")
    assert 0.94 < result.score < 0.97


def test_a_bootstrap_resample_may_leave_no_row_out():
    X, y = [[0], [1], [2]], [0.0, 1.0, 5.0]
    options = {"method": "bootstrap632+", "scoring": "mae", "random_state": 0, "memory": 1}
    result = gi.estimate_accuracy(gi.RandomForestRegressor(2), X, y, n_resamples=30, **options)
    assert np.isnan(result.scores).any() and np.isfinite([result.score, *result.interval]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "jackknife"}, "choose from holdout"),
        ({"n_splits": 1}, "n_splits=1"),
        ({"n_splits": 151}, "150 labelled rows"),
        ({"groups": np.arange(150) % 4}, "4 groups"),
        ({"groups": [None] * 150}, "groups has no value in row 0"),
        ({"n_repeats": 10**6}, "the limit is 1,000,000"),
        ({"method": "holdout", "test_size": 1.0}, "test_size=1.0"),
        ({"method": "loo", "n_repeats": 2}, "no meaning"),
        ({"method": "loo", "stratify": True}, "no meaning"),
        ({"method": "loo", "cv": KFold()}, "give one"),
        ({"method": "loo", "scoring": "auc"}, "one row at a time"),
        ({"cv": LeaveOneOut(), "scoring": "auc"}, "one row at a time"),
        ({"method": "bootstrap632+", "scoring": "auc"}, "loss for each row"),
        ({"scoring": "rmse"}, "not defined for a classifier"),
        ({"scoring": "log_loss", "estimator": RidgeClassifier()}, "predict_proba"),
        ({"cv": [([0, 1], [1, 2])]}, "both sides"),
        ({"cv": [([0, 1], [150])]}, "from 0 to 149"),
        ({"cv": iter(())}, "no splits"),
        ({"y": np.zeros(149)}, "150 rows"),
        ({"y": np.zeros(150)}, "only one class"),
        ({"y": [None] * 150}, "0 labelled rows"),
        ({"y": np.linspace(0, 1, 150)}, "use a regressor"),
        ({"y": np.linspace(0, 1e300, 150), "estimator": gi.RandomForestRegressor()}, "rescale y"),
        ({"y": np.linspace(0, 1e-99, 150), "estimator": gi.RandomForestRegressor()}, "rescale y"),
        ({"estimator": LogisticRegression}, "not its class"),
        ({"estimator": StandardScaler()}, "fit and predict"),
        ({"executor": 4}, "submit"),
        ({"device": "gpu"}, "device='gpu'"),
    ],
)
def test_impossible_requests_are_refused(options, message, iris):
    with pytest.raises(gi.InputError, match=message):
        gi.estimate_accuracy(**{"estimator": gi.NaiveBayes(), "X": iris[0], "y": iris[1]} | options)
