"""Small jobs that reach each part of the product. `doctor` checks them, and `compile` runs them.

Each job takes the name of a device, and returns an answer that must be the same on all devices.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import gpuimpute as gi
from gpuimpute.precompile import run_warm_ups
from gpuimpute.table.base import MATRIX_ROWS

NUMBERS = ["a", "b", "c"]
_N_ROWS, _N_TREES, _N_SENSORS = 160, 8, 2
_SMALL: dict[str, Any] = {"n_estimators": _N_TREES, "max_iter": 2, "random_state": 0}


class SampleTable(NamedTuple):
    gappy: pd.DataFrame
    whole: pd.DataFrame
    labels: np.ndarray


def table(n_rows: int = _N_ROWS) -> SampleTable:
    """Three numbers and a category, which all follow one factor that rises and falls."""
    rng = np.random.default_rng(0)
    factor = 1.4 * np.sin(np.arange(n_rows) / 8) + rng.normal(0, 0.2, n_rows)
    whole = pd.DataFrame(factor[:, None] + rng.normal(0, 0.2, (n_rows, 3)), columns=NUMBERS)
    whole["kind"] = pd.cut(factor, 4, labels=["w", "x", "y", "z"], ordered=False)
    return SampleTable(whole.mask(rng.random(whole.shape) < 0.15), whole, (factor > 0).astype(int))


def default_fill(device: str) -> Any:
    return gi.impute(table().gappy, device=device, **_SMALL)


def proximity_fill(gappy: Any, device: str, forest: str = "native") -> Any:
    return gi.ProximityImputer(forest=forest, device=device, **_SMALL).fit_transform(gappy)


def _forest(device: str) -> Any:
    gappy, _, labels = table()
    forest = gi.RandomForestClassifier(_N_TREES, device=device, random_state=0)
    return forest.fit(gappy, labels).predict_proba(gappy)


def _columnwise_fill(device: str) -> Any:
    return gi.ColumnwiseImputer(device=device, **_SMALL).fit_transform(table().gappy)


def _series(device: str) -> Any:
    hour, sensor = np.divmod(np.arange(_N_ROWS), _N_SENSORS)
    readings = table().gappy.assign(hour=hour, sensor=sensor)
    return gi.impute(readings, time="hour", group="sensor", device=device, **_SMALL)


def _rules(device: str) -> Any:
    gappy, whole, _ = table()
    dose = np.exp(whole["c"])
    ruled = gappy.assign(total=(whole["a"] + whole["b"]).mask(gappy["c"].isna()))
    ruled["dose"] = dose.mask(dose < 0.4)
    rules = {"total": {"equals": "a + b"}, "c": {"max": "a + 1"}, "dose": {"below": 0.4}}
    return gi.impute(ruled, rules=rules, device=device, **_SMALL)


def _draws(device: str) -> Any:
    return gi.multiple_impute(table().gappy, 2, device=device, **_SMALL).to_long()


def _resampling(device: str) -> Any:
    gappy, _, labels = table()
    models = gi.NaiveBayes(), gi.DecisionTreeClassifier()
    options: dict[str, Any] = {"n_splits": 4, "device": device, "random_state": 0}
    return [gi.estimate_accuracy(model, gappy, labels, **options).scores for model in models]


JOBS: dict[str, Callable[[str], Any]] = {
    "Forest": _forest,
    "Default fill": default_fill,
    "Proximity fill": lambda device: proximity_fill(table().gappy, device),
    "Column-wise fill": _columnwise_fill,
    "Series": _series,
    "Rules": _rules,
    "Draws": _draws,
    "Resampling": _resampling,
}


def run_every_loop() -> None:
    """Run the jobs on the CPU, and then the few loops that only other calls reach."""
    for job in JOBS.values():
        job("cpu")
    gappy, _, labels = table()
    options: dict[str, Any] = {"device": "cpu", **_SMALL}
    gi.impute(gappy, method="proximity", n_neighbors=None, **options)
    gi.explain_fills(gappy, **options)
    gi.outlier_scores(gappy, labels, device="cpu")
    gi.proximity_matrix(gappy, labels, device="cpu")
    gi.DecisionTreeClassifier(prune=True, device="cpu").fit(gappy, labels)
    run_warm_ups()
    # Numba compiles a loop for each memory layout of its arrays, and for those that are read-only.
    numbers = table(MATRIX_ROWS).gappy[NUMBERS]
    for order, step, is_writable in product("CF", (1, -1), (True, False)):
        matrix = np.array(numbers, order=order)[::step]  # type: ignore[call-overload]
        matrix.flags.writeable = is_writable
        gi.impute(matrix, method="rough", device="cpu")
