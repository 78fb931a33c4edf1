"""How well `ProximityImputer` fills from forests like cuML's, measured with no GPU."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from sklearn import ensemble

import gpuimpute as gi
from bench import cases, draw
from bench.context import Context, Skipped, attempt
from gpuimpute.models.cuml import read_treelite

TABLES = ("vehicle", "concrete", "attrition", "credit", "spam")
SOURCES = {"random": "Built-in, random splits", "best": "Built-in, best splits", "cuml": "As cuML"}


def grow_like_cuml(
    backend: Any, bins: np.ndarray, target: np.ndarray, n_classes: int, **settings: int
) -> Any:
    """`grow_cuml` for a class target, with scikit-learn's `fit` in place of cuML's."""
    import treelite.sklearn

    forest = ensemble.RandomForestClassifier(
        settings["n_trees"],
        max_features=min(settings["max_features"], bins.shape[1]),
        min_samples_leaf=settings["min_leaf"],
        random_state=settings["seed"],
    ).fit(bins, target)
    model = treelite.sklearn.import_model(forest)
    return read_treelite(backend, model, np.zeros(bins.shape[1], bool))


def _score(context: Context, case: cases.Case) -> dict[str, Any]:
    truth, hidden = case.load(context)
    options = {"categorical": cases.categorical(truth), "random_state": 0, "device": "cpu"}

    def errors(**settings: str) -> dict[str, Any]:
        filled = gi.impute(truth.mask(hidden), method="proximity", **options, **settings)
        return cases.errors(filled, truth, hidden)

    result = {splitter: errors(splitter=splitter) for splitter in ("random", "best")}
    with (
        mock.patch("gpuimpute.imputation.engines.uses_cuml", return_value=True),
        mock.patch(
            "gpuimpute.imputation.stages.proximity.grow_cuml", side_effect=grow_like_cuml
        ) as grown,
    ):
        result["cuml"] = errors(forest="cuml")
    grown.assert_called()
    return result


def run(context: Context) -> dict[str, Any]:
    if find_spec("treelite") is None:
        raise Skipped("Treelite is not installed")
    chosen = [case for case in cases.MAIN if case.table in TABLES]
    return {case.table: attempt(_score, context, case) for case in chosen}


def render(result: dict[str, Any], folder: Path) -> str:
    def cell(errors: dict[str, Any]) -> str:
        wrong = "" if errors["categorical"] is None else f" ({errors['categorical']:.1%})"
        return f"{errors['numeric']:.3f}{wrong}"

    rows = [
        [table, *(cell(outcome[source]) for source in SOURCES)]
        if outcome["status"] == "ok"
        else [table, draw.why(outcome), "", ""]
        for table, outcome in result.items()
    ]
    return (
        "Numeric error of `ProximityImputer` by the source of its forests, with the share wrong in "
        "brackets. The last column has scikit-learn grow what cuML would (bootstrap samples, best "
        "thresholds on bin codes) and reads the trees through Treelite. cuML itself did not run."
        f"\n\n{draw.table(['Table', *SOURCES.values()], rows)}"
    )
