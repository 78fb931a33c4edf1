"""What draws and intervals cost: a million rows beside mice, calls on a GPU, and explanations."""

from __future__ import annotations

import shutil
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import gpuimpute as gi
from bench import cases, coverage, draw, synthetic
from bench.context import Context, Outcome, Skipped, attempt

N_ROWS, N_COLUMNS, N_INCOMPLETE, N_DRAWS = 1_000_000, 11, 3, 5
EMULATED_SHAPE, EMULATED_DRAWS = (2000, 20), 2  # The emulator is too slow for a large table.
EXPLAINED = cases.MAIN[:4]


def large_table(n_rows: int) -> np.ndarray:
    """Normal columns with correlations of 0.5, of which the first few lack half of their cells."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(n_rows, N_COLUMNS))
    table += rng.normal(size=(n_rows, 1))
    table[:, :N_INCOMPLETE][rng.random((n_rows, N_INCOMPLETE)) < 0.5] = np.nan
    return table


def ours(n_rows: int) -> dict[str, Any]:
    table, options = large_table(n_rows), {"device": "cpu", "n_jobs": 1, "random_state": 0}
    gi.multiple_impute(table[:400], max_fit_rows=200, **options)  # pays for compilation
    start = time.process_time()
    draws = gi.multiple_impute(table, N_DRAWS, **options)
    return {"cpu_seconds": time.process_time() - start, "n_passes": draws.settings.n_passes}


def mice(context: Context, n_rows: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        large_table(n_rows).T.tofile(source := Path(folder, "table.bin"))
        return context.r("mice_large.R", source, N_COLUMNS, N_DRAWS, 1, needs="mice")


def emulated(n_rows: int, n_columns: int) -> dict[str, Any]:
    """Count what a GPU would be asked. This puts the emulator in CuPy's place for good."""
    from gpuimpute.backend.cuda import device
    from tests.backend.emulator import arrays, module

    sys.modules.update(cupy=module.cupy, cudf=None, cuml=None)
    device._driver_shows_gpu = lambda: True
    table = synthetic.with_gaps(n_rows, n_columns, 0.2)
    draws = gi.multiple_impute(table, EMULATED_DRAWS, device="cuda", random_state=0)
    counted = arrays.counters
    return {
        "calls": counted.launches + counted.operations,
        "syncs": counted.syncs,
        "n_models": n_columns * draws.settings.n_passes,
    }


def count_calls(context: Context) -> Outcome:
    if find_spec("tests") is None or shutil.which("g++") is None:
        raise Skipped("the emulator needs g++ and the tests/ folder")
    n_rows, n_columns = (100, 2) if context.quick else EMULATED_SHAPE
    return context.call(f"{__name__}:emulated", n_rows=n_rows, n_columns=n_columns)


def explanation(context: Context, case: cases.Case) -> dict[str, Any]:
    """Time a plain fill, and a fill with the intervals of all its numbers."""
    truth, hidden = case.load(context)
    start = time.process_time()
    gi.impute(truth.mask(hidden), categorical=cases.categorical(truth), random_state=0)
    middle = time.process_time()
    covered = coverage.interval_scores(truth, hidden)["coverage"]
    return {"ratio": (time.process_time() - middle) / (middle - start), "coverage": covered}


def run(context: Context) -> dict[str, Any]:
    n_rows = 2000 if context.quick else N_ROWS
    gi.explain_fills(context.table("penguins")).intervals()  # pays for compilation
    return {
        "ours": context.call(f"{__name__}:ours", threads=1, n_rows=n_rows),
        "mice": mice(context, n_rows),
        "emulated": attempt(count_calls, context),
        "explanations": {case.table: attempt(explanation, context, case) for case in EXPLAINED},
    }


def render(result: dict[str, Any], folder: Path) -> str:
    def cells(outcome: Outcome) -> list[object]:
        if outcome["status"] != "ok":
            return [draw.why(outcome), "", ""]
        seconds, peak = draw.seconds(outcome["cpu_seconds"]), draw.size(outcome["peak_bytes"])
        return [outcome.get("n_passes", 1), seconds, peak]

    rows = [
        ["`multiple_impute`", *cells(result["ours"])],
        ["mice's default, `pmm`", *cells(result["mice"])],
    ]
    each = ", ".join(
        f"**{o['ratio']:.1f}** on {name}" if o["status"] == "ok" else f"{name}: {draw.why(o)}"
        for name, o in result["explanations"].items()
    )
    return "\n\n".join(
        [
            f"The table has {N_ROWS:,} rows and {N_COLUMNS} normal columns, and {N_INCOMPLETE} of "
            "them lack half of their cells. That is the shape which mixgb's authors time. Each "
            f"program makes {N_DRAWS} draws on one thread. mice gets one pass, as it did there, "
            "in place of its default of five.",
            draw.table(["Program", "Passes", "CPU time", "Peak memory"], rows),
            _calls_text(result["emulated"]),
            f"`explain_fills` with all its intervals takes this many times a plain fill: {each}.",
        ]
    )


def _calls_text(found: Outcome) -> str:
    if found["status"] != "ok":
        return f"The calls on a GPU were not counted: {draw.why(found)}."
    return (
        f"On the emulator, {EMULATED_DRAWS} draws of {EMULATED_SHAPE[0]:,} x {EMULATED_SHAPE[1]} "
        f"make **{found['calls']:,}** array calls and launches, and wait for the device "
        f"{found['syncs']:,} times. That is {found['calls'] / found['n_models']:.0f} calls for "
        "each column and pass. All the tables share these calls. A longer table adds some for "
        "each further level of its trees."
    )
