"""Do the stated uncertainties hold? Pooled intervals, per-cell intervals and outlier scores."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import spearmanr

import gpuimpute as gi
from bench import cases, draw
from bench.context import Context, Outcome, attempt

N_ROWS, N_DRAWS, MICE_PASSES = 500, 10, 3
TRUTH = {"mean": 2.0, "slope": 1.0, "logistic": 1.0}


def simulate(seed: int) -> pd.DataFrame:
    """Return a table in which 30% of x is missing depending on y, and 30% of b depending on z."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=N_ROWS)
    x = TRUTH["mean"] + 0.6 * z + 0.8 * rng.normal(size=N_ROWS)
    b = rng.random(N_ROWS) < expit(0.5 * z)
    y = 1 + TRUTH["slope"] * x + 0.5 * z + rng.normal(size=N_ROWS)
    d = rng.random(N_ROWS) < expit(-0.5 + TRUTH["logistic"] * b + 0.5 * z)
    table = pd.DataFrame({"z": z, "x": x, "b": b, "y": y, "d": d}, dtype="float64")
    for column, cause in (("x", y), ("b", z)):
        chance = expit((cause - cause.mean()) / cause.std() - 1.02)
        table.loc[rng.random(N_ROWS) < chance, column] = np.nan
    return table


def analyse(table: pd.DataFrame) -> np.ndarray:
    """Return (2, 3): the estimates of TRUTH from a complete table, and their variances."""
    z, x, b, y, d = (table[name].to_numpy(float) for name in "zxbyd")
    design = np.column_stack([x, z, np.ones_like(z)])
    inverse = np.linalg.inv(design.T @ design)
    slopes = inverse @ design.T @ y
    noise = np.sum((y - design @ slopes) ** 2) / (len(y) - 3)

    design[:, 0], logits = b, np.zeros(3)
    for _ in range(8):  # Newton's method reaches rounding error in about five steps
        chance = expit(design @ logits)
        covariance = np.linalg.inv(design.T * (chance * (1 - chance)) @ design)
        logits += covariance @ design.T @ (d - chance)
    variances = [x.var(ddof=1) / len(x), noise * inverse[0, 0], covariance[0, 0]]
    return np.array([[x.mean(), slopes[0], logits[0]], variances])


def score(completions: Iterable[list[pd.DataFrame]]) -> dict[str, Any]:
    """Pool each simulation's completed tables; report coverage, bias and width for TRUTH."""
    found = []
    for tables in completions:
        # A single table is pooled with itself, which gives its ordinary interval.
        analyses = np.array([analyse(table) for table in tables] * (2 if len(tables) == 1 else 1))
        pooled = gi.pool(analyses[:, 0], analyses[:, 1], N_ROWS - 3)
        found.append([pooled.estimate, *pooled.interval])
    estimate, low, high = np.transpose(found, (1, 2, 0))
    return {
        name: {
            "coverage": float(np.mean((low[k] <= truth) & (truth <= high[k]))),
            "bias": float(estimate[k].mean() / truth - 1),
            "width": float(np.mean(high[k] - low[k])),
        }
        for k, (name, truth) in enumerate(TRUTH.items())
    }


def mice(context: Context, tables: list[pd.DataFrame]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        given, answer = Path(folder) / "tables.csv", Path(folder) / "draws.csv"
        stacked = pd.concat(dict(enumerate(tables)), names=["table", "row"])
        stacked.droplevel("row").to_csv(given)
        outcome = context.r(
            "mice_rf.R", given, answer, N_DRAWS, MICE_PASSES, needs="mice", timeout=7200
        )
        if outcome["status"] != "ok":
            return outcome
        draws = pd.read_csv(answer).to_numpy().reshape(len(tables), N_DRAWS, N_ROWS, 2)
    completions = (
        [table.assign(x=draw[:, 0], b=draw[:, 1]) for draw in own]
        for table, own in zip(tables, draws, strict=True)
    )
    return {"status": "ok", "version": outcome["version"], **score(completions)}


def cell_coverage(context: Context, case: cases.Case) -> dict[str, Any]:
    truth, hidden = case.load(context)
    options = {"categorical": cases.categorical(truth), "random_state": 0}
    found = gi.explain_fills(truth.mask(hidden), **options).intervals(confidence=0.9)
    numbers = truth.select_dtypes("number")
    true = numbers.to_numpy()[found["row"], numbers.columns.get_indexer(found["column"])]
    covered = (found["low"] <= true) & (true <= found["high"])
    widths = (found["high"] - found["low"]) / found["column"].map(numbers.std())
    return {
        "n_cells": len(found),
        "coverage": covered.mean(),
        "worst_column": covered.groupby(found["column"]).mean().min(),
        "width": widths.mean(),
    }


def outliers(context: Context) -> Outcome:
    """Rank correlations on iris. R's scores vary by seed, so R against itself is the yardstick."""
    table, theirs = context.table("iris"), []
    with tempfile.TemporaryDirectory() as folder:
        given, answer = Path(folder) / "iris.csv", Path(folder) / "scores.csv"
        table.to_csv(given, index=False)
        for seed, n_trees in enumerate([10_000] + [500] * (2 if context.quick else 20)):
            outcome = context.r("outlier.R", given, answer, seed, n_trees, needs="randomForest")
            if outcome["status"] != "ok":
                return outcome
            theirs.append(pd.read_csv(answer)["score"])
    ours = gi.outlier_scores(table.iloc[:, :4], table.iloc[:, 4], random_state=0)
    ranks = spearmanr(np.column_stack([ours, *theirs]))[0]
    return {
        "status": "ok",
        "version": outcome["version"],
        "ours_to_settled": ranks[0, 1],
        "ours_to_default": ranks[0, 2:].tolist(),
        "settled_to_default": ranks[1, 2:].tolist(),
    }


def run(context: Context) -> dict[str, Any]:
    tables = [simulate(seed) for seed in range(2 if context.quick else 300)]
    context.log("draws and single fills")
    draws = (gi.multiple_impute(t, N_DRAWS, random_state=k) for k, t in enumerate(tables))
    single = ([gi.impute(t, random_state=k)] for k, t in enumerate(tables))
    pooled = {"draws": attempt(score, draws), "single": attempt(score, single)}
    context.log("mice")
    pooled["mice"] = mice(context, tables)
    cells = {}
    for case in cases.MAIN:
        context.log(f"intervals on {case.table}")
        cells[case.table] = attempt(cell_coverage, context, case)
    return {
        "n_tables": len(tables),
        "pooled": pooled,
        "cells": cells,
        "outliers": outliers(context),
    }


def render(result: dict[str, Any], folder: Path) -> str:
    parts = _pooled_text(result), _cells_text(result["cells"]), _outliers_text(result["outliers"])
    return "\n\n".join(paragraph for part in parts for paragraph in part)


def _pooled_text(result: dict[str, Any]) -> list[str]:
    methods = {
        "draws": "`multiple_impute`",
        "mice": f"R mice, `rf`, {MICE_PASSES} passes",
        "single": "one `impute`",
    }
    quantities = {"mean": "mean of x", "slope": "slope of y on x", "logistic": "logistic, d on b"}
    rows = []
    for quantity, title in quantities.items():
        for method, name in methods.items():
            if (outcome := result["pooled"][method])["status"] != "ok":
                rows.append([title, name, draw.why(outcome), "", ""])
                continue
            found = outcome[quantity]
            figures = f"{found['coverage']:.1%}", f"{found['bias']:+.1%}", f"{found['width']:.3f}"
            rows.append([title, name, *figures])
    margin = 1.96 * (0.95 * 0.05 / result["n_tables"]) ** 0.5
    return [
        "### Pooled 95% intervals",
        f"{result['n_tables']} simulated tables of {N_ROWS} rows, each completed {N_DRAWS} times. "
        "30% of the number x is missing, depending on the outcome y, and 30% of the binary b, "
        "depending on the covariate z. Both regressions adjust for z. Chance alone moves a "
        f"coverage of 95% by up to {100 * margin:.1f} points.",
        draw.table(["Quantity", "Method", "Coverage", "Bias", "Mean width"], rows),
    ]


def _cells_text(cells: dict[str, Outcome]) -> list[str]:
    rows = [
        [
            name,
            f"{found['n_cells']:,}",
            f"{found['coverage']:.1%}",
            f"{found['worst_column']:.1%}",
            f"{found['width']:.2f}",
        ]
        if found["status"] == "ok"
        else [name, draw.why(found), "", "", ""]
        for name, found in cells.items()
    ]
    return [
        "### Per-cell 90% intervals",
        "`explain_fills` with 20% of the cells hidden completely at random. Widths are in "
        "standard deviations of the column.",
        draw.table(["Table", "Numeric cells", "Coverage", "Worst column", "Mean width"], rows),
    ]


def _outliers_text(found: Outcome) -> list[str]:
    if found["status"] != "ok":
        return ["### Outlier scores", f"Not compared with R: {draw.why(found)}."]

    def spread(values: list[float]) -> str:
        return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    rows = [
        ["`outlier_scores`", f"{found['ours_to_settled']:.2f}", spread(found["ours_to_default"])],
        ["R, 10,000 trees", "", spread(found["settled_to_default"])],
    ]
    default = f"R, 500 trees: mean (range) over {len(found['ours_to_default'])} seeds"
    return [
        "### Outlier scores",
        "Rank correlation on iris with `outlier` of R's randomForest. At its default of 500 trees, "
        "R's ranks within setosa are mostly noise, which bounds the agreement.",
        draw.table(["", "R, 10,000 trees", default], rows),
    ]
