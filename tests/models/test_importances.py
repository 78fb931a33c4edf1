"""`feature_importances_` against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble

import gpuimpute as gi


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomForestRegressor", {}),
        ("RandomForestClassifier", {}),
        ("RandomForestClassifier", {"criterion": "entropy"}),
    ],
)
def test_importances_are_those_of_scikit_learn(name, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 5))
    y = 2 * X[:, 0] + X[:, 1] + X[:, 2] ** 2 / 2 + rng.normal(0, 0.5, 1500)
    y = np.digitize(y, [-1, 1]) if "Class" in name else y
    ours, theirs = (
        getattr(each, name)(200, random_state=0, **options).fit(X, y) for each in (gi, ensemble)
    )
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=0.02)


def test_a_skipped_column_and_a_forest_without_splits_have_none(device):
    X = pd.DataFrame({"empty": np.nan, "x": np.arange(20.0)})
    forest = gi.RandomForestRegressor(3, device=device, random_state=0)
    assert forest.fit(X, X.x).feature_importances_.tolist() == [0, 1]
    assert forest.fit(X, np.ones(20)).feature_importances_.tolist() == [0, 0]
