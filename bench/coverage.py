"""Do per-cell intervals cover, and do outlier scores agree with R's?"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

import gpuimpute as gi
from bench import cases, draw, patterns
from bench.context import Context, Outcome, attempt

MASKS = {"20% scattered": cases.MAIN, "Own patterns": patterns.GROUPS["Eight tables"]}


def cell_coverage(context: Context, case: cases.Case | patterns.Case) -> dict[str, Any]:
    return interval_scores(*case.load(context))


def interval_scores(truth: pd.DataFrame, hidden: np.ndarray) -> dict[str, Any]:
    options = {"categorical": cases.categorical(truth), "random_state": 0}
    found = gi.explain_fills(truth.mask(hidden), **options).intervals(confidence=0.9)
    numbers = truth.select_dtypes("number")
    true = numbers.to_numpy()[found["row"], numbers.columns.get_indexer(found["column"])]
    found = found.assign(true=true).dropna(subset="true")  # the table's own gaps have no truth
    covered = found["true"].between(found["low"], found["high"])
    columns = covered.groupby(found["column"]).agg(["mean", "size"])
    return {
        "coverage": covered.mean(),
        "worst_column": columns["mean"][columns["size"] >= patterns.FEWEST_CELLS].min(),
        "width": ((found["high"] - found["low"]) / found["column"].map(numbers.std())).mean(),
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
    cells: dict[str, Any] = {}
    for mask, members in MASKS.items():
        for case in members:
            context.log(f"intervals on {case.table}")
            cells.setdefault(mask, {})[case.table] = attempt(cell_coverage, context, case)
    return {"cells": cells, "outliers": outliers(context)}


def render(result: dict[str, Any], folder: Path) -> str:
    rows = []
    for mask, tables in result["cells"].items():
        done = pd.DataFrame({name: o for name, o in tables.items() if o["status"] == "ok"}).T
        each = ", ".join(
            f"{name} {o['coverage']:.0%}" if o["status"] == "ok" else f"{name}: {draw.why(o)}"
            for name, o in tables.items()
        )
        rows.append([mask, each, "", ""])
        if len(done):
            rows[-1][2:] = f"{done['worst_column'].min():.0%}", f"{done['width'].mean():.2f}"
    header = ["Hidden cells", "Coverage", "Worst column", "Mean width"]
    return f"{draw.table(header, rows)}\n\n{_outliers_text(result['outliers'])}"


def _outliers_text(found: Outcome) -> str:
    if found["status"] != "ok":
        return f"Outlier scores were not compared with R: {draw.why(found)}."
    return (
        f"On iris, `outlier_scores` has a rank correlation of {found['ours_to_settled']:.2f} with "
        "`outlier` of R's randomForest at 10,000 trees. At R's default of 500, whose ranks within "
        f"setosa are mostly noise, it has {np.mean(found['ours_to_default']):.2f}, and R at 10,000 "
        f"has {np.mean(found['settled_to_default']):.2f} "
        f"(means of {len(found['ours_to_default'])} seeds)."
    )
