"""Calls that a newcomer gets wrong. Each is refused in the caller's own terms."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi

X = pd.DataFrame({"a": [1.0, np.nan, 3.0, 4.0], "b": [2.0, 4.0, np.nan, 8.0]})
Y = pd.Series(["p", "p", "q", "q"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gi.impute(X, target=Y), "supervised=True"),
        (lambda: gi.impute(X.to_numpy(), target=np.array([0, 0, 0, 0])), "4 values"),
        (lambda: gi.RoughImputer(target="a", supervised=True).fit(X, Y), "two labels"),
        (lambda: gi.impute(X, forest="cml"), "forest='cml' is not one of"),
        (lambda: gi.impute(X, method="columnwise", forest="cuml"), "no proximity forest"),
        (lambda: gi.rough_fix(X, seed=1), "rough_fix has no option 'seed'.*random_state"),
        (lambda: gi.rf_impute(X, Y, target="a"), "rf_impute has no option 'target'"),
        (lambda: gi.rf_impute_semisupervised(X, Y, ntree=5), "has no option 'ntree'"),
        (lambda: gi.rf_impute_unsupervised(X, supervised=True), "has no option 'supervised'"),
        (lambda: gi.select_model({"nb": gi.NaiveBayes()}, X, Y, folds=2), "'folds'.*n_splits"),
        (lambda: gi.estimate_accuracy(gi.NaiveBayes(), X, Y, scoring="f9"), "'f9' is not known"),
        (lambda: gi.AutoImputer().fit(dd.from_pandas(X, 2)), "only gpuimpute.impute"),
        (lambda: gi.rough_fix(dd.from_pandas(X, 2)), r"X.compute\(\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(gi.InputError, match=message):
        call()


def test_supervised_beside_a_target_changes_nothing():
    plain = gi.impute(X, target="a", random_state=0)
    assert gi.impute(X, target="a", supervised=True, random_state=0).equals(plain)


def test_many_classes_are_declared_by_the_type_of_y():
    codes = np.repeat(np.arange(40), 4) * 10
    y = pd.Series(codes, dtype="category").mask(np.arange(160) % 4 == 0)
    imputer = gi.ProximityImputer(20, supervised=True, random_state=0).fit(codes[:, None], y)
    assert imputer.transduction_.isin(codes).all()
    assert (imputer.transduction_ == codes).mean() > 0.85
