"""Do the 95% intervals of `estimate_accuracy` hold the score that new rows would give?"""

from __future__ import annotations

import itertools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import gpuimpute as gi
from bench import draw
from bench.context import Context

N_TABLES, N_NEW_ROWS, N_COLUMNS = 150, 20_000, 3
DESIGNS = ((100, False), (500, False), (300, True))  # the rows, and whether they have weights
LABELS = ("2% positive", "10% positive", "50% positive", "normal", "lognormal")
METHODS: dict[str, dict[str, Any]] = {
    "10-fold": {},
    "holdout": {"method": "holdout"},
    "5 holdouts": {"method": "subsampling", "n_resamples": 5},
    "leave-one-out": {"method": "loo"},
    ".632": {"method": "bootstrap632", "n_resamples": 20},
    ".632+": {"method": "bootstrap632+", "n_resamples": 20},
    "optimism": {"method": "optimism", "n_resamples": 20},
}
WITH_ROW_LOSSES = ("accuracy", "log_loss", "brier", "r2", "rmse", "mae")  # as .632+ needs
TARGET = 0.9


class LeastSquares:
    """A regression without scikit-learn's checks, which would take most of the time."""

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: Any = None) -> LeastSquares:
        design = np.column_stack([X, np.ones(len(X))])
        weighted = design.T if sample_weight is None else design.T * sample_weight
        self.slopes = np.linalg.solve(weighted @ design, weighted @ y)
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


def survey_weights(X: np.ndarray) -> np.ndarray:
    """Skewed weights that go with the outcome. They leave about 0.6 of the effective rows."""
    return np.exp(0.4 * X[:, 0] + 0.6 * X[:, 2])


def true_scores(model: Any, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """The scores on new rows, by formulas that share no code with the package."""
    shares = weights / weights.sum()
    if y.dtype.kind == "f":
        predicted = model.predict(X)
        squared, centred = shares @ (predicted - y) ** 2, predicted - shares @ predicted
        return {
            "r2": 1 - squared / (shares @ (y - shares @ y) ** 2),
            "rmse": squared**0.5,
            "mae": shares @ np.abs(predicted - y),
            "calibration_slope": shares @ (centred * y) / (shares @ centred**2),
        }

    # Rows with nearly the same log odds are taken together, which makes the rest quick.
    both = model.predict_proba(X)
    log_odds = logit(both[:, 1].clip(1e-6, 1 - 1e-6))
    levels, level = np.unique(log_odds.round(2), return_inverse=True)
    positives, negatives = (np.bincount(level, shares * (y == side)) for side in (1, 0))
    at_or_above = [np.cumsum(side[::-1])[::-1] for side in (positives, negatives)]
    right = shares * (both.argmax(axis=1) == y)
    beaten = np.cumsum(negatives) - negatives / 2
    return {
        "accuracy": right.sum(),
        "balanced_accuracy": np.mean(np.bincount(y, right) / np.bincount(y, shares)),
        "auc": positives @ beaten / (positives.sum() * negatives.sum()),
        "average_precision": positives @ (at_or_above[0] / sum(at_or_above)) / positives.sum(),
        "log_loss": -shares @ np.log(both[np.arange(len(y)), y].clip(np.finfo(float).eps)),
        "brier": shares @ (both[:, 1] - y) ** 2,
        "calibration_slope": _logistic_slope(levels, positives, negatives),
    }


def _logistic_slope(x: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float:
    if len(x) < 2:
        return np.nan
    design, totals = np.column_stack([np.ones(len(x)), x]), positives + negatives
    coefficients = np.array([logit(positives.sum()), 0.0])
    for _ in range(40):  # Newton's method, in half steps so that it cannot overshoot
        fitted = expit(design @ coefficients)
        information = design.T * (totals * fitted * (1 - fitted)) @ design
        coefficients += np.linalg.solve(information, (positives - totals * fitted) @ design) / 2
    return float(coefficients[1])


def applies(method: str, scoring: str, n: int) -> bool:
    if method == "leave-one-out":
        return scoring != "auc" and n == min(DESIGNS)[0]
    return method != ".632+" or scoring in WITH_ROW_LOSSES


def warns_of(scoring: str, message: str) -> bool:
    """Whether a warning is about this score, or about all of them."""
    marks = (f"for {scoring} may not hold", f"rows ({scoring} ", "fewer rows than the")
    return message.startswith(f"{scoring} is not defined") or any(one in message for one in marks)


def trials(label: str, n: int, weighted: bool, name: str, n_tables: int) -> list[dict[str, Any]]:
    rng, found = np.random.default_rng([LABELS.index(label), n]), []
    # A few rows decide the squared error of a lognormal target, so it needs more of them.
    new = simulate(label, N_NEW_ROWS * (10 if label == "lognormal" else 1), rng)
    new_weights = survey_weights(new[0]) if weighted else np.ones(len(new[1]))
    for seed in range(n_tables):
        X, y = simulate(label, n, rng)
        model, weights = models(label)[name], survey_weights(X) if weighted else None
        truths = true_scores(model.fit(X, y, weights), *new, new_weights)
        for method, options in METHODS.items():
            if not (scores := [one for one in truths if applies(method, one, n)]):
                continue
            options = options | {"sample_weight": weights, "random_state": seed}
            with warnings.catch_warnings(record=True, action="always") as caught:
                try:
                    results = gi.estimate_accuracy(model, X, y, scoring=scores, **options)
                except gi.InputError:  # A holdout without the rare class has no AUC.
                    scores.remove("auc")
                    results = gi.estimate_accuracy(model, X, y, scoring=scores, **options)
            for scoring, result in results.items():
                low, high = result.interval
                covers = bool(low <= truths[scoring] <= high)
                warns = any(warns_of(scoring, str(one.message)) for one in caught)
                found.append(
                    {"method": method, "scoring": scoring, "covers": covers, "width": high - low}
                    | {"warns": warns, "misleads": not (covers or warns)}
                )
    return found


def cells_of(label: str, n: int, weighted: bool, name: str, n_tables: int) -> pd.DataFrame:
    found = pd.DataFrame(trials(label, n, weighted, name, n_tables))
    shares = found.groupby(["method", "scoring"], sort=False).mean().round(4).fillna(0)
    return shares.reset_index().assign(label=label, n=n, weighted=weighted, model=name)


def run(context: Context) -> dict[str, Any]:
    n_tables, parts = 1 if context.quick else N_TABLES, []
    for label, (n, weighted) in itertools.product(LABELS, DESIGNS):
        for name in models(label):
            context.log(f"{label}, {n} rows, {name}")
            parts.append(cells_of(label, n, weighted, name, n_tables))
    cells = pd.concat(parts)
    return {"n_tables": n_tables, "columns": list(cells), "cells": cells.to_numpy().tolist()}


def render(result: dict[str, Any], folder: Path) -> str:
    cells = pd.DataFrame(result["cells"], columns=result["columns"])

    def summary(cell: pd.DataFrame) -> str:
        quiet = cell[cell["warns"] <= 0.5]
        text = f"{quiet['covers'].min():.0%} to {quiet['covers'].max():.0%}" if len(quiet) else ""
        n_warning = len(cell) - len(quiet)
        return "; ".join(filter(None, [text, f"{n_warning} warn" * bool(n_warning)])) or "refused"

    def row(title: str, own: pd.DataFrame) -> list[str]:
        return [title, *(summary(own[own["method"] == method]) for method in METHODS)]

    rows = [row(f"`{scoring}`", own) for scoring, own in cells.groupby("scoring", sort=False)]
    easy = cells[(cells["label"] == "50% positive") & (cells["model"] == "naive Bayes")]
    is_short, is_weighted = cells["misleads"] > 1 - TARGET + 1e-9, cells["weighted"]
    named = "; ".join(
        f"`{c.scoring}`, {c.method}, {c.model}, {c.n} {'weighted ' * c.weighted}rows, {c.label} "
        f"({1 - c.misleads:.0%})"
        for c in cells[is_short].itertuples()
    )
    return "\n\n".join(
        [
            f"Each of {len(cells)} cells has {result['n_tables']} simulated tables. A table has "
            "100 or 500 rows, or 300 rows with survey weights. Leave-one-out gets only the "
            "smallest, and a bootstrap has 20 resamples. Classes are 2%, 10% or 50% positive, for "
            "naive Bayes and a tree. Targets are normal or lognormal, for least squares and five "
            "trees. The truth is the score on new rows of the model that is fitted to the whole "
            "table. Below is the range of coverage over the cells. Those in which most runs warn "
            "are counted apart.",
            draw.table(["Score", *METHODS], rows),
            f"In {(~is_short).sum()} cells, at least {TARGET:.0%} of the intervals cover or come "
            f"with a warning. That includes {(~is_short & is_weighted).sum()} of the "
            f"{is_weighted.sum()} cells with weights. {f'The others: {named}. ' * bool(named)}"
            f"{cells['warns'].mean():.0%} of all estimates warn, for any reason. With naive Bayes "
            f"and even classes, {easy['warns'].mean():.1%} do.",
        ]
    )
