"""cuML's forests with scikit-learn in place of the one call that needs a GPU."""

import sys
from types import SimpleNamespace

import numpy as np
from sklearn import ensemble

fits = []
"""The parameters, features and scikit-learn forest of each fit."""


def fit_treelite(parameters, classifies, X, y):
    """Fit as cuML reads its parameters, and return a real Treelite model."""
    import treelite.sklearn

    X, y = X.get(), y.get()
    assert X.dtype == np.float32
    assert y.dtype == (np.int32 if classifies else np.float32)
    assert type(parameters["max_features"]) is float
    for name in ("n_estimators", "max_depth", "min_samples_leaf", "n_bins", "random_state"):
        assert type(parameters[name]) is int, name
    assert parameters["n_bins"] <= min(len(X), 1024)
    forest = (ensemble.RandomForestClassifier if classifies else ensemble.RandomForestRegressor)(
        n_estimators=parameters["n_estimators"],
        max_depth=parameters["max_depth"],
        max_features=int(np.float32(parameters["max_features"]) * np.float32(X.shape[1])),
        min_samples_leaf=parameters["min_samples_leaf"],
        random_state=parameters["random_state"],
    ).fit(X, y)
    fits.append((parameters, X, forest))
    return treelite.sklearn.import_model(forest)


class RandomForestRegressor:
    classifies = False

    def __init__(self, **parameters):
        defaults = {"max_depth": 2**31 - 1, "min_samples_leaf": 1, "n_bins": 1, "max_features": 1.0}
        self.parameters = defaults | parameters

    def fit(self, X, y):
        self.model = fit_treelite(self.parameters, self.classifies, X, y)
        self.forest = fits[-1][2]
        return self

    def predict(self, X):
        return sys.modules["cupy"].asarray(self.forest.predict(X.get()))

    def as_nvforest(self):
        return SimpleNamespace(
            apply=lambda X: sys.modules["cupy"].asarray(self.forest.apply(X.get()))
        )

    def as_treelite(self):
        return self.model


class RandomForestClassifier(RandomForestRegressor):
    classifies = True
