"""The checkout beside a released commit, in one run, so that speed cannot slip unseen."""

from __future__ import annotations

import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from bench import cases, draw, yardstick
from bench.context import ROOT, Context, Outcome, Skipped
from bench.host import fastest

LAST_RELEASE = "8838d57"
DRAWN_TABLES = ("concrete", "credit", "pines", "innovation")


def in_tree(tree: str, name: str, **arguments: Any) -> dict[str, Any]:
    """In a child process, call the function `name` with the gpuimpute that lies in `tree`."""
    sys.path.insert(0, tree)
    import gpuimpute

    assert Path(gpuimpute.__file__).is_relative_to(tree)
    return pkgutil.resolve_name(name)(**arguments)


def fill_flights(data: str, quick: bool) -> dict[str, Any]:
    import gpuimpute as gi

    context = Context(Path(data), quick)
    yardstick.warm_up(context, gi.impute)
    flights = context.table("flights").iloc[:: 200 if quick else 1]
    return {"seconds": [yardstick.cpu_seconds(gi.impute, flights)[1]]}


def second_thread(data: str, quick: bool) -> dict[str, Any]:
    """Time flights by the clock on one thread and on two, and a tenth of its rows on one."""
    import gpuimpute as gi

    context = Context(Path(data), quick)
    yardstick.warm_up(context, gi.impute)
    flights = context.table("flights").iloc[:: 200 if quick else 1]

    def seconds(table: pd.DataFrame, n_jobs: int) -> float:
        options = {"random_state": 0, "device": "cpu", "n_jobs": n_jobs}
        return fastest(lambda: gi.impute(table, **options), 2)

    one = seconds(flights, 1)
    return {"gain": one / seconds(flights, 2), "tenfold": one / seconds(flights.iloc[::10], 1)}


def draw_tables(data: str, quick: bool) -> dict[str, Any]:
    import gpuimpute as gi

    context = Context(Path(data), quick)
    yardstick.warm_up(context, gi.multiple_impute)
    tables = [yardstick.load(context, name)[0] for name in DRAWN_TABLES]
    return {"seconds": [yardstick.cpu_seconds(gi.multiple_impute, one)[1] for one in tables]}


def _run_command(context: Context, tree: Path, folder: Path) -> Outcome:
    """Fill the penguins with the command, which keeps its compiled loops in `folder`."""
    # With -P, Python does not look in the current folder, which holds the checkout.
    argv = [sys.executable, "-P", "-m", "gpuimpute", "impute", context.path("penguins")]
    argv += ["-o", folder / "filled.csv", "--device", "cpu"]
    outcome = context.command(argv, env={"PYTHONPATH": str(tree), "NUMBA_CACHE_DIR": str(folder)})
    if outcome["status"] != "ok":
        return outcome
    return {"status": "ok", "seconds": [outcome["wall_seconds"]]}


def _measure(context: Context, tree: Path) -> dict[str, Outcome]:
    def call(function: str) -> Outcome:
        context.log(function)
        where = {"tree": tree, "data": context.data, "quick": context.quick}
        return context.call("bench.release:in_tree", threads=1, name=function, **where)

    with tempfile.TemporaryDirectory() as empty_cache:
        first, second = (_run_command(context, tree, Path(empty_cache)) for _ in range(2))
    return {
        "The default fill of twelve tables": call("bench.yardstick:fill_tables"),
        "The default fill of all 336,776 flights": call("bench.release:fill_flights"),
        "Five draws of four tables": call("bench.release:draw_tables"),
        "The command on penguins, first run": first,
        "The command on penguins, second run": second,
    }


def run(context: Context) -> dict[str, Any]:
    commit = os.environ.get("BENCH_COMMIT", LAST_RELEASE)
    if context.command(["git", "cat-file", "-e", commit])["status"] != "ok":
        raise Skipped(f"git cannot find the commit {commit} here")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "gpuimpute"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        released = _measure(context, Path(folder))
    checkout, where = _measure(context, ROOT), {"data": context.data, "quick": context.quick}
    threads = context.call("bench.release:second_thread", threads=2, **where)
    return {"commit": commit, "released": released, "checkout": checkout, "threads": threads}


def _seconds(outcome: Outcome) -> list[float]:
    if "tables" in outcome:
        return [table["seconds"] for table in outcome["tables"].values()]
    return outcome["seconds"]


def render(result: dict[str, Any], folder: Path) -> str:
    rows = []
    for job, ours in result["checkout"].items():
        theirs = result["released"][job]
        if problems := [draw.why(one) for one in (ours, theirs) if one["status"] != "ok"]:
            rows.append([job, problems[0], "", "", ""])
            continue
        pairs = zip(_seconds(ours), _seconds(theirs), strict=True)
        time = cases.geometric_mean([now / before for now, before in pairs])
        error = memory = ""
        if "tables" in ours:
            found = yardstick.ratios(ours, theirs)
            error = f"{found.error:.3f}; worst {found.worst_error:.2f} ({found.worst_table})"
        if "peak_bytes" in ours:
            memory = f"{draw.size(ours['peak_bytes'])} ({draw.size(theirs['peak_bytes'])})"
        rows.append([job, draw.seconds(sum(_seconds(ours))), f"**{time:.2f}**", error, memory])
    header = ["Job", "Time", f"Time over that of {result['commit']}", "Error over its error"]
    table, threads = draw.table([*header, "Peak memory (its peak)"], rows), result["threads"]
    if threads["status"] != "ok":
        return f"{table}\n\nA second thread: {draw.why(threads)}."
    return (
        f"{table}\n\nOn flights, two threads are **{threads['gain']:.2f}** times as fast as one. "
        f"All the rows take **{threads['tenfold']:.1f}** times as long as a tenth of them."
    )
