"""One trial of each of Ishioka's two experiments.

A trial returns each method's loss row by row, so that methods can be compared in pairs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsClassifier

from bench import r_peers
from bench.context import Context

PUBLISHED, DEFAULTS = "published settings", "our defaults"
ROUGH, KNN = "rough fix", "impute.knn"
FOREST, NEIGHBOURS = "rfImpute and a forest", "3 nearest neighbours"
PLAIN = "rough fix and a forest"

Methods = dict[str, Callable[[], np.ndarray]]


def hide(shape: tuple[int, ...], rate: float, rng: np.random.Generator) -> np.ndarray:
    """Choose exactly the share ``rate`` of the cells, rounded up."""
    return rng.permutation(np.prod(shape)).reshape(shape) < rate * np.prod(shape)


def labels(X: np.ndarray, y: np.ndarray, rate: float, label_rate: float, seed: int) -> Methods:
    """Semi-supervised. Each method yields 1 for every hidden label that it gets wrong."""
    import gpuimpute as gi

    rng = np.random.default_rng([seed, round(100 * rate)])
    masked = np.where(hide(X.shape, rate, rng), np.nan, X)
    unknown = hide(y.shape, label_rate, rng)
    partial = pd.Series(pd.Categorical(y)).mask(unknown)
    rough = gi.rough_fix(masked)
    options: dict[str, Any] = {"random_state": seed, "device": "cpu"}

    def wrong(guesses: Any) -> np.ndarray:
        return (np.asarray(guesses) != y[unknown]).astype(float)

    def forest(filled: np.ndarray) -> np.ndarray:
        model = gi.RandomForestClassifier(n_estimators=500, **options).fit(filled, y[~unknown])
        return wrong(model.predict(rough[unknown]))

    def neighbours() -> np.ndarray:
        model = KNeighborsClassifier(3).fit(rough[~unknown], y[~unknown])
        return wrong(model.predict(rough[unknown]))

    def published() -> np.ndarray:
        return wrong(gi.rf_impute_semisupervised(masked, partial, **options)[1][unknown])

    def defaults() -> np.ndarray:
        imputer = gi.ProximityImputer(supervised=True, **options).fit(masked, partial)
        return wrong(imputer.transduction_[unknown])

    return {
        FOREST: lambda: forest(gi.rf_impute(masked[~unknown], y[~unknown], **options)),
        PLAIN: lambda: forest(rough[~unknown]),
        NEIGHBOURS: neighbours,
        PUBLISHED: published,
        DEFAULTS: defaults,
    }


def residuals(context: Context, X: np.ndarray, rate: float, seed: int) -> Methods:
    """Unsupervised. Each method yields losses whose mean is its relative residual."""
    import gpuimpute as gi

    scale = abs(X).max(axis=0)
    total = ((X / scale) ** 2).sum()
    rng = np.random.default_rng([seed, round(100 * rate)])
    masked = np.where(hide(X.shape, rate, rng), np.nan, X)
    options: dict[str, Any] = {"random_state": seed, "device": "cpu"}

    def loss(filled: Any) -> np.ndarray:
        return (((np.asarray(filled) - X) / scale) ** 2).sum(axis=1) * len(X) / total

    return {
        ROUGH: lambda: loss(gi.rough_fix(masked)),
        KNN: lambda: loss(r_peers.require(context, KNN, pd.DataFrame(masked))),
        PUBLISHED: lambda: loss(gi.rf_impute_unsupervised(masked, **options)),
        DEFAULTS: lambda: loss(gi.ProximityImputer(**options).fit_transform(masked)),
    }
