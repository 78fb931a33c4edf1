"""Filling for a predictive model: with and without indicators, beside trees that take the gaps."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

import gpuimpute as gi
from bench import cases, draw
from bench.context import Context, attempt

RATE = 0.3
# Name: the table, its label, and what the chance of a further gap depends on.
CASES = {
    "credit, own gaps": ("credit", "Status", None),
    "credit, random gaps added": ("credit", "Status", "nothing"),
    "attrition, random gaps": ("attrition", "Attrition", "nothing"),
    "credit, gaps by value added": ("credit", "Status", "value"),
    "attrition, gaps by label": ("attrition", "Attrition", "label"),
}
WAYS = ("Gaps left in", "Median or mode", "Filled", "Filled, with indicators")


def score(context: Context, table: str, label: str, cause: str | None) -> dict[str, Any]:
    X = cases.typed(context.table(table).iloc[:: 10 if context.quick else 1])
    y, rng = X.pop(label).cat.codes.to_numpy(), np.random.default_rng(0)
    if cause:
        ranks = pd.DataFrame(cases.to_codes(X)).rank(pct=True).to_numpy()
        weights = {"nothing": 1, "value": 2 * ranks, "label": 0.9 + 0.4 * y[:, None]}[cause]
        X = X.mask(rng.random(X.shape) < RATE * weights)
    found = []
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        parts = X.iloc[train], X.iloc[test]
        rough = gi.RoughImputer(device="cpu").fit(parts[0])
        ours = gi.AutoImputer(add_indicator=True, random_state=0, device="cpu").fit(parts[0])
        flagged = [ours.transform(part) for part in parts]
        ways = parts, map(rough.transform, parts), [part[X.columns] for part in flagged], flagged
        found.append([])
        for known, new in ways:
            model = HistGradientBoostingClassifier(max_depth=3, random_state=0).fit(known, y[train])
            found[-1].append(roc_auc_score(y[test], model.predict_proba(new)[:, 1]))
    return {"auc": np.mean(found, axis=0).tolist()}


def run(context: Context) -> dict[str, Any]:
    return {name: attempt(score, context, *case) for name, case in CASES.items()}


def render(result: dict[str, Any], folder: Path) -> str:
    rows = [
        [name, *(f"{auc:.3f}" for auc in o["auc"])]
        if "auc" in o
        else [name, draw.why(o), "", "", ""]
        for name, o in result.items()
    ]
    return draw.table(["AUC", *WAYS], rows)
