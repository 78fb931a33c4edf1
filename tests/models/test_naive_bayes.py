"""Naive Bayes against scikit-learn's, and against a slow reference where there are gaps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn.model_selection import StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.naive_bayes import CategoricalNB, GaussianNB

import gpuimpute as gi

EXAMPLES = Path(__file__).parents[2] / "examples"
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


def assert_same_on_folds(ours, theirs, X, y):
    result = gi.estimate_accuracy(ours, X, y, cv=FOLDS)
    assert result.batched
    expected = cross_val_predict(theirs, X, y, cv=FOLDS, method="predict_proba")
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-9)
    np.testing.assert_array_equal(result.scores, cross_val_score(theirs, X, y, cv=FOLDS))


@pytest.mark.parametrize("name", ["iris.csv", "spam.csv.gz"])
def test_numbers_match_gaussian_nb(name):
    table = pd.read_csv(EXAMPLES / name)
    assert_same_on_folds(gi.NaiveBayes(), GaussianNB(), table.iloc[:, :-1], table.iloc[:, -1])


def test_categories_match_categorical_nb():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400)
    X = (rng.integers(3, size=(400, 4)) + y[:, None] * [0, 1, 1, 2]) % [3, 4, 5, 7]
    X[0, 0] = 3  # a level that one fold never trains on
    ours = gi.NaiveBayes(alpha=0.5, categorical=range(4))
    assert_same_on_folds(ours, CategoricalNB(alpha=0.5, min_categories=X.max(axis=0) + 1), X, y)


def test_mixed_columns_skip_their_gaps():
    X = pd.read_csv(EXAMPLES / "penguins.csv")
    y = X.pop("species")
    X = X.mask(np.random.default_rng(0).random(X.shape) < 0.3)
    joint = []
    for _, own in X.groupby(y):
        total = np.full(len(X), np.log(len(own)))
        for name, column in X.items():
            if column.dtype.kind == "f":
                cells = norm.logpdf(column, own[name].mean(), own[name].std(ddof=0))
            else:
                counts = own[name].value_counts().reindex(column.dropna().unique(), fill_value=0)
                cells = column.map(np.log((counts + 1) / (counts + 1).sum())).to_numpy()
            total += np.nan_to_num(cells)
        joint.append(total)
    found = gi.NaiveBayes(var_smoothing=0).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(found, softmax(np.transpose(joint), axis=1), atol=1e-10)


def test_awkward_columns_do_not_drown_the_rest():
    X = pd.read_csv(EXAMPLES / "iris.csv")
    y = X.pop("Species")
    days = np.random.default_rng(0).integers(10_000, size=150)
    X = X.assign(
        seen=pd.Timestamp("2000-01-01") + pd.to_timedelta(days * 86_400_000_001, "us"),
        constant=0.1,
        partly=X.iloc[:, 0].mask(y == "setosa"),
    )
    model = gi.NaiveBayes().fit(X, y)
    assert model.score(X.assign(constant=1e9, partly=5.0), y) > 0.9
    assert np.isfinite(model.predict_proba(X.assign(partly=1e300))).all()
