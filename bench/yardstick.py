"""The twelve tables on which one way of filling is timed and scored beside another.

Six lose cells at random, and six lose them in the patterns of their own gaps.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from bench import cases, patterns
from bench.context import Context

SCATTERED = ("vehicle", "concrete", "attrition", "credit", "spam", "diamonds")
PATTERNED = ("txhousing", "innovation", "schools", "storms", "pines", "hypothyroid")


class Ratios(NamedTuple):
    """One run's figures over another's. The first two are geometric means."""

    time: float
    error: float
    worst_error: float
    worst_table: str


def load(context: Context, name: str) -> tuple[pd.DataFrame, Callable[[Any], list[float]]]:
    """Return a table with cells hidden, and the function that gives the errors of its fill."""
    if name in SCATTERED:
        truth, hidden = next(case for case in cases.MAIN if case.table == name).load(context)
        return truth.mask(hidden), lambda filled: [
            error for error in cases.errors(filled, truth, hidden).values() if error
        ]
    members = patterns.GROUPS["Eight tables"]
    truth, hidden = next(case for case in members if case.table == name).load(context)
    return truth.mask(hidden), lambda filled: [patterns.error(filled, truth, hidden)]


def cpu_seconds(call: Callable[..., Any], table: pd.DataFrame, **options: Any) -> tuple[Any, float]:
    """Return what `call` makes of the table on one thread, and the CPU time that it takes."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        result = call(table, random_state=0, n_jobs=1, device="cpu", **options)
    return result, time.process_time() - start


def warm_up(context: Context, call: Callable[..., Any], **options: Any) -> None:
    """Pay for imports and compilation before anything is timed."""
    for name in ("credit", "txhousing"):
        cpu_seconds(call, load(context, name)[0][:600], **options)


def fill_tables(data: str, quick: bool, **options: Any) -> dict[str, Any]:
    """Fill each table with `gi.impute`. This runs in a child process."""
    import gpuimpute as gi

    context, tables = Context(Path(data), quick), {}
    warm_up(context, gi.impute, **options)
    for name in SCATTERED[:2] if quick else SCATTERED + PATTERNED:
        masked, score = load(context, name)
        filled, seconds = cpu_seconds(gi.impute, masked, **options)
        tables[name] = {"seconds": seconds, "errors": score(filled)}
    return {"tables": tables}


def ratios(ours: dict[str, Any], theirs: dict[str, Any]) -> Ratios:
    """Compare two results of `fill_tables`."""
    times, errors = [], []
    for name, table in ours["tables"].items():
        other = theirs["tables"][name]
        times.append(table["seconds"] / other["seconds"])
        errors += [(a / b, name) for a, b in zip(table["errors"], other["errors"], strict=True)]
    mean_error = cases.geometric_mean([error for error, _ in errors])
    return Ratios(cases.geometric_mean(times), mean_error, *max(errors))
