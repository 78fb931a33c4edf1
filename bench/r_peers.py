"""The R peers. Each is timed inside R, so starting R and reading the table are left out."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from bench.cases import errors, from_codes, to_codes
from bench.context import Context, Outcome, Skipped

PACKAGES = {"missForest": "missForest", "rfImpute": "randomForest", "impute.knn": "impute"}


def fill(
    context: Context, peer: str, masked: pd.DataFrame, *, passes: int = 5, timeout: float = 3600
) -> tuple[pd.DataFrame | None, Outcome]:
    """Return the filled table, if any, and the outcome. rfImpute's label is the last column."""
    kinds = "".join("c" if dtype == "category" else "n" for dtype in masked.dtypes)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "masked.csv"), Path(folder, "filled.csv")
        np.savetxt(source, to_codes(masked), fmt="%.17g", delimiter=",")
        outcome = context.r(
            "fill.R", peer, source, kinds, passes, target, needs=PACKAGES[peer], timeout=timeout
        )
        if outcome["status"] != "ok":
            return None, outcome
        return from_codes(np.loadtxt(target, delimiter=","), masked), outcome


def score(
    context: Context, peer: str, truth: pd.DataFrame, hidden: np.ndarray, timeout: float = 3600
) -> Outcome:
    filled, outcome = fill(context, peer, truth.mask(hidden), timeout=timeout)
    return outcome if filled is None else {**outcome, **errors(filled, truth, hidden)}


def require(context: Context, peer: str, masked: pd.DataFrame) -> pd.DataFrame:
    """Return the filled table, or raise what ``attempt`` turns back into the peer's outcome."""
    filled, outcome = fill(context, peer, masked)
    if filled is None:
        raise (Skipped if outcome["status"] == "skipped" else RuntimeError)(outcome["reason"])
    return filled


def mice(
    context: Context, method: str, tables: list[np.ndarray], kinds: str, m: int
) -> tuple[np.ndarray, Outcome]:
    """Return (len(tables), m, n, p) draws. `kinds` has "c" for a column of codes, else "n"."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "tables.csv"), Path(folder, "draws.txt")
        stacked = pd.concat(dict(enumerate(map(pd.DataFrame, tables))))
        stacked.droplevel(1).add_prefix("v").to_csv(source)
        outcome = context.r("mice.R", source, kinds, method, m, target, needs="mice", timeout=7200)
        if outcome["status"] != "ok":
            raise (Skipped if outcome["status"] == "skipped" else RuntimeError)(outcome["reason"])
        draws = np.repeat(np.array(tables)[:, None], m, axis=1).swapaxes(2, 3)
        draws[np.isnan(draws)] = np.loadtxt(target)
    return draws.swapaxes(2, 3), outcome
