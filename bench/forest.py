"""The built-in forest against scikit-learn's: time to fit, test accuracy, and a second thread."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np

from bench import cases, draw
from bench.context import Context

TABLES = ("letter", "shuttle", "spam", "satellite")
N_REPEATS = 9
N_IMPUTE_REPEATS = 3


def measure(table: str, data: str, quick: bool) -> dict[str, Any]:
    from sklearn.ensemble import RandomForestClassifier

    import gpuimpute as gi

    frame, _ = cases.Case(table).load(Context(Path(data), quick))
    (label,) = cases.categorical(frame)
    X, y = frame.drop(columns=label).to_numpy(), frame[label].cat.codes.to_numpy()
    test = np.random.default_rng(0).random(len(y)) < 1 / 3
    X_train, y_train = X[~test], y[~test]
    models = {
        "scikit-learn": RandomForestClassifier(100, n_jobs=1),
        "one thread": gi.RandomForestClassifier(n_estimators=100, n_jobs=1, device="cpu"),
        "two threads": gi.RandomForestClassifier(n_estimators=100, n_jobs=2, device="cpu"),
    }
    result = {}
    for name, model in models.items():
        model.fit(X_train[::10], y_train[::10])
        seconds, accuracies = [], []
        for seed in range(N_REPEATS):
            start = time.perf_counter()
            model.set_params(random_state=seed).fit(X_train, y_train)
            seconds.append(time.perf_counter() - start)
            accuracies.append(model.score(X[test], y[test]))
        result[name] = {"seconds": np.median(seconds), "accuracy": np.mean(accuracies)}
    return result | {"impute gain": _impute_gain(X[:10_000])}


def _impute_gain(X: np.ndarray) -> float:
    """The default imputer's time on one thread over its time on two."""
    import gpuimpute as gi

    masked = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
    gi.impute(masked[:300], device="cpu")
    seconds = np.empty((N_IMPUTE_REPEATS, 2))
    for seed, threads in np.ndindex(seconds.shape):
        start = time.perf_counter()
        gi.impute(masked, n_jobs=threads + 1, random_state=seed, device="cpu")
        seconds[seed, threads] = time.perf_counter() - start
    one, two = np.median(seconds, axis=0)
    return one / two


def run(context: Context) -> dict[str, Any]:
    where = {"data": context.data, "quick": context.quick}
    return {
        table: context.call("bench.forest:measure", threads=2, table=table, **where)
        for table in (TABLES[::2] if context.quick else TABLES)
    }


def render(result: dict[str, Any], folder: Path) -> str:
    rows = []
    for table, outcome in result.items():
        if outcome["status"] != "ok":
            rows.append([table, draw.why(outcome), *[""] * 6])
            continue
        theirs, one, two = (outcome[k] for k in ("scikit-learn", "one thread", "two threads"))
        rows.append(
            [
                table,
                draw.seconds(theirs["seconds"]),
                draw.seconds(one["seconds"]),
                f"**{theirs['seconds'] / one['seconds']:.1f}**",
                f"{one['seconds'] / two['seconds']:.2f}",
                f"{outcome['impute gain']:.2f}",
                f"{theirs['accuracy']:.2%}",
                f"{one['accuracy']:.2%}",
            ]
        )
    times = ["scikit-learn's fit", "Our fit", "Times as fast", "Gain from a second thread"]
    return draw.table(
        ["Table", *times, "The same for `impute`", "scikit-learn's accuracy", "Our accuracy"], rows
    )
