"""``rf_impute`` against R's ``rfImpute``: the same published settings, one thread each."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import cases, draw, r_peers
from bench.context import Context, Outcome, attempt

# R needs minutes and gigabytes for each pass over letter, so both sides make one.
PASSES = {"spam": 5, "letter": 1}


def load(context: Context, table: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the table with its label, which is never hidden, as the last column."""
    truth, hidden = cases.Case(table).load(context)
    order = np.argsort([dtype == "category" for dtype in truth.dtypes], kind="stable")
    truth, hidden = truth.iloc[:, order], hidden[:, order]
    hidden[:, -1] = False
    return truth, hidden


def _error(filled: pd.DataFrame, truth: pd.DataFrame, hidden: np.ndarray) -> float:
    features = truth.columns[:-1]
    return cases.errors(filled[features], truth[features], hidden[:, :-1])["numeric"]


def ours(table: str, data: str, quick: bool) -> dict[str, Any]:
    import gpuimpute as gi

    truth, hidden = load(Context(Path(data), quick), table)
    X, y = truth.mask(hidden).iloc[:, :-1], truth.iloc[:, -1]
    options = {"max_iter": PASSES[table], "random_state": 0, "n_jobs": 1, "device": "cpu"}
    step = max(1, len(X) // 200)
    gi.rf_impute(X[::step], y[::step], **options)
    start = time.perf_counter()
    filled = gi.rf_impute(X, y, **options)
    return {"seconds": time.perf_counter() - start, "error": _error(filled, truth, hidden)}


def theirs(context: Context, table: str) -> Outcome:
    truth, hidden = load(context, table)
    filled, outcome = r_peers.fill(context, "rfImpute", truth.mask(hidden), passes=PASSES[table])
    return outcome if filled is None else {**outcome, "error": _error(filled, truth, hidden)}


def run(context: Context) -> dict[str, Any]:
    result = {}
    for table, passes in PASSES.items():
        context.log(table)
        where = {"table": table, "data": context.data, "quick": context.quick}
        result[table] = {
            "passes": passes,
            "ours": context.call("bench.rfimpute:ours", threads=1, **where),
            "theirs": attempt(theirs, context, table),
        }
    return result


def render(result: dict[str, Any], folder: Path) -> str:
    rows = []
    for table, row in result.items():
        we, they = row["ours"], row["theirs"]
        for name, o in (("`gi.rf_impute`", we), (f"R `rfImpute` {they.get('version', '')}", they)):
            cells = [draw.why(o), "", ""] if o["status"] != "ok" else _measures(o)
            rows.append([table, row["passes"], name, *cells])
        if we["status"] == they["status"] == "ok":
            ratios = (f"**{they[key] / we[key]:.1f}**" for key in ("seconds", "peak_bytes"))
            rows.append([table, row["passes"], "R / ours", *ratios, ""])
    return draw.table(["Table", "Passes", "", "Time", "Peak memory", "Numeric error"], rows)


def _measures(o: Outcome) -> list[str]:
    return [draw.seconds(o["seconds"]), draw.size(o["peak_bytes"]), f"{o['error']:.3f}"]
