"""Do the 95% intervals of `estimate_accuracy` hold the score that new rows would give?"""

from __future__ import annotations

import itertools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

import gpuimpute as gi
from bench import draw
from bench.context import Context

N_TABLES, N_NEW_ROWS, N_COLUMNS = 300, 20_000, 3
SIZES = (100, 500)
LABELS = ("2% positive", "10% positive", "50% positive", "normal", "lognormal")
METHODS: dict[str, dict[str, Any]] = {
    "10-fold": {},
    "holdout": {"method": "holdout"},
    "5 holdouts": {"method": "subsampling", "n_resamples": 5},
    "leave-one-out": {"method": "loo"},
    ".632, 20 resamples": {"method": "bootstrap632", "n_resamples": 20},
    ".632+, 20 resamples": {"method": "bootstrap632+", "n_resamples": 20},
}
TARGET = 0.9


class LeastSquares:
    """A regression without scikit-learn's checks, which would take most of the time."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> LeastSquares:
        design = np.column_stack([X, np.ones(len(X))])
        self.slopes = np.linalg.solve(design.T @ design, design.T @ y)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X @ self.slopes[:-1] + self.slopes[-1]


def models(label: str) -> dict[str, Any]:
    """A model that changes little with its training rows, and one that changes much."""
    if label.endswith("normal"):
        forest = gi.RandomForestRegressor(5, min_samples_leaf=5, n_jobs=1, random_state=0)
        return {"least squares": LeastSquares(), "5 trees": forest}
    tree = gi.DecisionTreeClassifier(min_samples_leaf=5, n_jobs=1, random_state=0)
    return {"naive Bayes": gi.NaiveBayes(n_jobs=1), "a tree": tree}


def simulate(label: str, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    X = rng.normal(size=(n, N_COLUMNS))
    if label.endswith("normal"):
        y = 0.6 * X[:, 0] + 0.4 * X[:, 1] + np.sqrt(0.48) * rng.normal(size=n)
        return X, np.exp(y) if label == "lognormal" else y
    share, y = float(label.split("%")[0]) / 100, np.zeros(n, int)
    while not y.any():
        y = (rng.random(n) < share).astype(int)
    return X + y[:, None] * np.array([1.2, 0.6, 0]), y


def true_scores(model: Any, X: np.ndarray, y: np.ndarray) -> dict[str, float]:
    if y.dtype.kind == "f":
        errors = model.predict(X) - y
        squared = np.mean(errors**2)
        return {"r2": 1 - squared / y.var(), "rmse": squared**0.5, "mae": np.abs(errors).mean()}
    chances = model.predict_proba(X)
    right, n_positive = chances.argmax(axis=1) == y, y.sum()
    ranks = rankdata(chances[:, 1])[y == 1].mean()
    return {
        "accuracy": right.mean(),
        "balanced_accuracy": (right[y == 0].mean() + right[y == 1].mean()) / 2,
        "auc": (ranks - (n_positive + 1) / 2) / (len(y) - n_positive),
        "log_loss": -np.log(chances[np.arange(len(y)), y].clip(np.finfo(float).eps)).mean(),
    }


def applies(method: str, scoring: str, n: int) -> bool:
    if method == "leave-one-out":
        return scoring != "auc" and n == min(SIZES)
    return "+" not in method or scoring not in ("auc", "balanced_accuracy")


def trials(label: str, n: int, name: str, n_tables: int) -> list[dict[str, Any]]:
    rng, found = np.random.default_rng([LABELS.index(label), n]), []
    # A few rows decide the squared error of a lognormal target, so it needs more of them.
    new = simulate(label, N_NEW_ROWS * (10 if label == "lognormal" else 1), rng)
    for seed in range(n_tables):
        X, y = simulate(label, n, rng)
        truths = true_scores(models(label)[name].fit(X, y), *new)
        for method, scoring in itertools.product(METHODS, truths):
            if not applies(method, scoring, n):
                continue
            options = METHODS[method] | {"scoring": scoring, "random_state": seed}
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    low, high = gi.estimate_accuracy(models(label)[name], X, y, **options).interval
                except gi.InputError:  # a holdout without the rare class has no AUC
                    continue
            covers = bool(low <= truths[scoring] <= high)
            found.append(
                {"method": method, "scoring": scoring, "covers": covers, "width": high - low}
                | {"warns": bool(caught), "misleads": not (covers or caught)}
            )
    return found


def run(context: Context) -> dict[str, Any]:
    n_tables, cells = 1 if context.quick else N_TABLES, []
    for label, n in itertools.product(LABELS, SIZES):
        for name in models(label):
            context.log(f"{label}, {n} rows, {name}")
            found = pd.DataFrame(trials(label, n, name, n_tables))
            shares = found.groupby(["method", "scoring"], sort=False).mean().round(4).reset_index()
            cells += shares.assign(label=label, n=n, model=name).to_numpy().tolist()
    columns = [*shares.columns, "label", "n", "model"]
    return {"n_tables": n_tables, "columns": columns, "cells": cells}


def render(result: dict[str, Any], folder: Path) -> str:
    cells = pd.DataFrame(result["cells"], columns=result["columns"])

    def summary(cell: pd.DataFrame) -> str:
        quiet = cell[cell["warns"] <= 0.5]
        text = f"{quiet['covers'].min():.0%} to {quiet['covers'].max():.0%}" if len(quiet) else ""
        n_warning = len(cell) - len(quiet)
        return "; ".join(filter(None, [text, f"{n_warning} warn" * bool(n_warning)])) or "refused"

    rows = [
        [f"`{scoring}`", *(summary(own[own["method"] == method]) for method in METHODS)]
        for scoring, own in cells.groupby("scoring", sort=False)
    ]
    easy = cells[(cells["label"] == "50% positive") & (cells["model"] == "naive Bayes")]
    short = cells[cells["misleads"] > 1 - TARGET + 1e-9]
    named = "; ".join(
        f"`{c.scoring}`, {c.method}, {c.model}, {c.n} rows, {c.label} ({1 - c.misleads:.0%})"
        for c in short.itertuples()
    )
    return "\n\n".join(
        [
            f"Each of {len(cells)} cells has {result['n_tables']} simulated tables, of "
            f"{SIZES[0]} or {SIZES[1]} rows (leave-one-out only the first). Classes are 2%, 10% or "
            "50% positive, for naive Bayes and a tree; targets are normal or lognormal, for least "
            "squares and five trees. The truth is the score on new rows of the model that is "
            "fitted to the whole table. Below is the range of coverage over the cells, apart from "
            "those in which most runs warn.",
            draw.table(["Score", *METHODS], rows),
            f"In {len(cells) - len(short)} cells, at least {TARGET:.0%} of the intervals cover or "
            f"come with a warning. {f'The others: {named}. ' * bool(named)}"
            f"{cells['warns'].mean():.0%} of all runs warn, for any reason; "
            f"{easy['warns'].mean():.1%} do "
            "with naive Bayes and even classes.",
        ]
    )
