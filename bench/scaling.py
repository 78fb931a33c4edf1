"""Time by stage and peak memory as generated tables grow. Each size has a process of its own."""

from __future__ import annotations

import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps

from bench import draw, synthetic
from bench.context import Context, Outcome

METHODS = ("auto", "proximity")
SIZES = (10_000, 100_000, 1_000_000)
# Name: method, rows, columns, share of cells missing, share of rows that copy the first.
SHAPES = {
    "small": ("proximity", 20_000, 20, 0.2, 0.0),
    "large": ("proximity", 200_000, 20, 0.2, 0.0),
    "small, duplicates": ("proximity", 20_000, 20, 0.2, 0.9),
    "large, duplicates": ("proximity", 200_000, 20, 0.2, 0.9),
    "wide": ("auto", 2_000, 1_000, 0.1, 0.0),
}


def measure(
    method: str, n_rows: int, n_columns: int, rate: float, copies: float, whole: bool = True
) -> dict[str, Any]:
    import gpuimpute as gi
    from gpuimpute.backend import record_stages

    options = {"method": method, "random_state": 0, "device": "cpu"}
    options |= {"max_fit_rows": None} if whole else {}
    gi.impute(synthetic.with_gaps(300, 5, rate), **options)

    rng = np.random.default_rng(0)
    X = synthetic.complete(n_rows, n_columns)
    X[rng.random(n_rows) < copies] = X[0]
    spread = X.std(axis=0)
    hidden = rng.random(X.shape, dtype=np.float32) < rate
    truth = X[hidden]
    X[hidden] = np.nan
    with record_stages() as stages:
        start = time.perf_counter()
        filled = gi.impute(X, **options)
        seconds = time.perf_counter() - start
    misses = (filled[hidden] - truth) / np.broadcast_to(spread, X.shape)[hidden]
    return {"seconds": seconds, "stages": dict(stages), "error": np.mean(misses**2)}


def _case(
    context: Context, method: str, n_rows: int, n_columns: int, rate: float, copies: float
) -> Outcome:
    if context.quick:
        n_rows, n_columns = max(50, n_rows // 200), min(n_columns, 50)
    shape = {"n_rows": n_rows, "n_columns": n_columns, "rate": rate, "copies": copies}
    context.log(f"{method}, {n_rows:,} x {n_columns:,}")
    outcome = context.call("bench.scaling:measure", method=method, **shape)
    return {"method": method, **shape, **outcome}


def run(context: Context) -> dict[str, Any]:
    return {
        "rows": {m: [_case(context, m, n, 10, 0.2, 0.0) for n in SIZES] for m in METHODS},
        "shapes": {name: _case(context, *shape) for name, shape in SHAPES.items()},
    }


def _plot(curves: dict[str, list[Outcome]], folder: Path) -> str:
    canvas, (times, memory) = draw.figure(1, 2)
    for method, points in curves.items():
        rows = [p["n_rows"] for p in points]
        times.plot(rows, [p["seconds"] for p in points], "o-", label=method)
        memory.plot(rows, [p["peak_bytes"] / 1e6 for p in points], "o-", label=method)
    for axis, label in ((times, "Seconds"), (memory, "Peak memory (MB)")):
        axis.set(xlabel="Rows", ylabel=label)
        draw.log_scale(axis, "x")
        axis.set_xticks(sorted({p["n_rows"] for points in curves.values() for p in points}))
    draw.log_scale(times, "y")
    memory.set_ylim(0, 1.05 * memory.get_ylim()[1])
    draw.legend(canvas)
    return draw.save(canvas, folder, "scaling", "Time and peak memory against rows")


def _shape(outcome: Outcome) -> str:
    return f"{outcome['n_rows']:,} x {outcome['n_columns']:,}"


def _stage_plot(points: list[Outcome], folder: Path) -> str:
    canvas, (axis,) = draw.figure()
    canvas.set_figwidth(9.2)
    labels = [f"{p['method']}, {_shape(p)}" for p in points]
    names = sorted({n for p in points for n, s in p["stages"].items() if s > 0.03 * p["seconds"]})
    left = np.zeros(len(points))
    colours = colormaps["tab20"].colors  # There are more stages than the usual ten colours.
    for name, colour in zip(names, colours, strict=False):
        shares = np.array([100 * p["stages"].get(name, 0) / p["seconds"] for p in points])
        axis.barh(labels, shares, left=left, label=name, color=colour)
        left += shares
    axis.barh(labels, 100 - left, left=left, label="smaller stages", color="lightgray")
    axis.set(xlabel="Share of the time (%)", xlim=(0, 100))
    axis.invert_yaxis()
    axis.grid(False)
    draw.legend(canvas, columns=5)
    return draw.save(canvas, folder, "scaling-stages", "Share of the time by stage")


def _rows(points: list[Outcome]) -> list[list[str]]:
    """Return a table row for each point, with its time over the previous point's."""
    rows = []
    for before, p in pairwise([{}, *points]):
        gaps = f"{p['rate']:.0%}" + (f"; {p['copies']:.0%} duplicate rows" if p["copies"] else "")
        cells = [draw.why(p), "", "", ""] if p["status"] != "ok" else [
            draw.seconds(p["seconds"]),
            f"{p['seconds'] / before['seconds']:.1f}" if "seconds" in before else "",
            draw.size(p["peak_bytes"]),
            f"{p['error']:.3f}",
        ]  # fmt: skip
        rows.append([p["method"], _shape(p), gaps, *cells])
    return rows


def render(result: dict[str, Any], folder: Path) -> str:
    shapes = list(result["shapes"].values())
    runs = [*result["rows"].values(), shapes[:2], shapes[2:4], shapes[4:]]
    header = ["Method", "Table", "Missing", "Time", "Over a tenth of the rows", "Peak memory"]
    parts = [draw.table([*header, "Numeric error"], [row for run in runs for row in _rows(run)])]
    curves = {m: [p for p in points if p["status"] == "ok"] for m, points in result["rows"].items()}
    if any(curves.values()):
        staged = [p for run in (*curves.values(), shapes[4:]) for p in run if p["status"] == "ok"]
        parts = [_plot(curves, folder), *parts, _stage_plot(staged, folder)]
    return "\n\n".join(parts)
