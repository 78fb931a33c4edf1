"""Does `imputer.check` stay quiet on rows like the fitted ones, and catch an error that doubled?

Each real table is split at random into two halves, and a tenth of its cells is removed beside its
own gaps. A model of one half is checked on the other. Then one column of that half is disturbed
by just enough to double the model's true error, which is measured on all the column's cells.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpuimpute as gi
from bench import draw
from bench.context import Context, Skipped

TABLES = (
    *("iris", "penguins", "airquality", "attrition", "beijing", "breast_cancer", "chess"),
    *("concrete", "credit", "diamonds", "etth1", "flights", "hypothyroid", "innovation", "letter"),
    *("mlb_teams", "mushroom", "pines", "satellite", "schools", "shuttle", "soybean", "spam"),
    *("storms", "txhousing", "vehicle", "weather"),
)
MOST_ROWS, REMOVED, N_SPLITS, N_DISTURBED = 8000, 0.1, 2, 4
LARGE_ROWS = 100_000


def _timed(function: Callable[[pd.DataFrame], Any], table: pd.DataFrame) -> tuple[Any, float]:
    started = time.process_time()
    return function(table), time.process_time() - started


def _rmse(truth: pd.Series, fills: pd.Series) -> float:
    return float(np.sqrt(((truth - fills) ** 2).mean()))


def doubled(
    truth: pd.Series, fills: pd.Series, is_category: bool, rng: np.random.Generator
) -> pd.Series | None:
    """`truth`, changed so that the `fills` have twice the error. None if that cannot be."""
    known = truth.notna()
    if is_category:
        right = np.flatnonzero(known & (truth == fills))
        n_wrong, levels = int(known.sum()) - len(right), truth.dropna().unique()
        if not 0 < n_wrong <= len(right) or len(levels) < 2:
            return None
        changed = truth.copy()
        for row in rng.choice(right, n_wrong, replace=False):
            changed.iloc[row] = rng.choice(levels[levels != truth.iloc[row]])
        return changed
    if not pd.api.types.is_numeric_dtype(truth):
        return None
    error = _rmse(truth, fills)
    # A sensor that has grown noisy, or one that has drifted.
    change = rng.normal(size=len(truth)) if rng.random() < 0.5 else 1.0
    return truth + np.sqrt(3) * error * change if error > 0 else None


def one_split(table: pd.DataFrame, rng: np.random.Generator) -> dict[str, Any]:
    table = table.sample(min(len(table), MOST_ROWS), random_state=rng).reset_index(drop=True)
    table = table.mask(rng.random(table.shape) < REMOVED)
    old, new = table[: len(table) // 2], table[len(table) // 2 :]
    imputer = gi.AutoImputer(random_state=rng, n_jobs=1, device="cpu").fit(old)
    imputer.check(new[:50])  # The first call loads the compiled loops.
    found, check_seconds = _timed(imputer.check, new)
    checked = found.dropna(subset=["error", "fitted_error"])

    def fills_of(name: str) -> pd.Series:
        """What the model would put in each cell of a column, if that cell were a gap."""
        return imputer.transform(new.assign(**{name: new[name].where(new.index < 0)}))[name]

    alarms = []
    for row in found[~found["holds"]].itertuples():
        truth, fills = new[row.Index].dropna(), fills_of(row.Index)[new[row.Index].notna()]
        error = (truth != fills).mean() if row.metric != "rmse" else _rmse(truth, fills)
        alarms.append({"column": str(row.Index), "stated": row.fitted_error, "true": error})

    disturbed = []
    for name in rng.permutation(checked.index):
        if len(disturbed) == N_DISTURBED:
            break
        is_category = found.loc[name, "metric"] == "share wrong"
        if (changed := doubled(new[name], fills_of(name), is_category, rng)) is not None:
            holds = imputer.check(new.assign(**{name: changed})).loc[name, "holds"]
            kind = "category" if is_category else "number"
            disturbed.append({"column": str(name), "kind": kind, "caught": not holds})
    return {
        "n_fitted_rows": len(old),
        "n_checked": len(checked),
        "alarms": alarms,
        "disturbed": disturbed,
        "cost": check_seconds / _timed(imputer.transform, new)[1],
    }


def cost_on_a_large_table(context: Context) -> float:
    rng = np.random.default_rng(0)
    table = context.table("penguins").sample(LARGE_ROWS, replace=True, random_state=rng)
    table = table.mask(rng.random(table.shape) < REMOVED)
    imputer = gi.AutoImputer(random_state=0, n_jobs=1, device="cpu").fit(table[:2000])
    return _timed(imputer.check, table)[1] / _timed(imputer.transform, table)[1]


def run(context: Context) -> dict[str, Any]:
    splits = []
    with warnings.catch_warnings(action="ignore", category=gi.GpuImputeWarning):
        for number, name in enumerate(TABLES[:1] if context.quick else TABLES):
            try:
                table = context.table(name)
            except Skipped:
                continue
            context.log(name)
            for seed in range(N_SPLITS):
                rng = np.random.default_rng([number, seed])
                splits.append({"table": name} | one_split(table, rng))
        return {"splits": splits, "large_cost": cost_on_a_large_table(context)}


def render(result: dict[str, Any], folder: Path) -> str:
    splits = pd.DataFrame(result["splits"])
    sizes = pd.cut(
        splits["n_fitted_rows"], [0, 999, np.inf], labels=["under 1,000", "1,000 or more"]
    )

    def row(title: str, own: pd.DataFrame) -> list[str]:
        disturbed = pd.DataFrame([one for listed in own["disturbed"] for one in listed])
        caught = [disturbed["caught"][disturbed["kind"] == kind] for kind in ("number", "category")]
        return [
            title,
            f"{own['alarms'].map(bool).sum()} of {len(own)}",
            *(f"{one.sum()} of {len(one)}" for one in caught),
            f"{own['cost'].median():.1f} (at most {own['cost'].max():.1f})",
        ]

    rows = [row(str(size), own) for size, own in splits.groupby(sizes, observed=True)]
    named = "; ".join(
        f"{split['table']}, {alarm['column']} ({alarm['stated']:.2g} and {alarm['true']:.2g})"
        for split in result["splits"]
        for alarm in split["alarms"]
    )
    alarms = f"The alarms, with the stated and the true error: {named}. " if named else ""
    header = [
        "Fitted rows",
        "Undisturbed splits with an alarm",
        "Numbers caught",
        "Categories caught",
        "CPU time over `transform`'s",
    ]
    return (
        f"Each of {splits['table'].nunique()} real tables is split at random {N_SPLITS} times. A "
        "model of one half is checked on the other, first as it is, and then with one column "
        "disturbed by just enough to double its true error.\n\n"
        f"{draw.table(header, [*rows, row('any', splits)])}\n\n"
        f"{alarms}On {LARGE_ROWS:,} new rows, the check takes {result['large_cost']:.2f} of the "
        "time of `transform`."
    )
