"""What the host does around the kernels: the cost of a rough fill, and a default run's stages."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import draw, scaling, synthetic
from bench.context import Context

N_ROWS, N_COLUMNS, RATE = 1_000_000, 50, 0.2
# The stages that the CPU also runs when the device is a GPU. Encoding and restoring stand in for
# the copies to it and back.
ON_HOST = ("sample", "schema", "inspect", "hide", "fit mixture", "weigh", "encode", "restore")


def fastest(function: Callable[[], object], n_times: int = 5) -> float:
    seconds = []
    for _ in range(n_times):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def rough(n_rows: int) -> dict[str, Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    import gpuimpute as gi
    from gpuimpute.cli import main

    def command(*words: object) -> None:
        try:
            main([*map(str, words), "--method", "rough", "--jobs", "1", "--device", "cpu", "-q"])
        except SystemExit as stop:
            assert not stop.code

    pa.set_cpu_count(1)
    X, options = synthetic.with_gaps(n_rows, N_COLUMNS, RATE), {"n_jobs": 1, "device": "cpu"}
    frame = pd.DataFrame(X).add_prefix("x")
    unit, found = fastest(lambda: np.where(np.isnan(X), 0, X)), {}
    for name, table in (("array", X), ("pandas frame", frame)):
        fitted = gi.RoughImputer(**options).fit(table)
        found[f"`RoughImputer.transform`, {name}"] = fastest(
            lambda f=fitted, t=table: f.transform(t)
        )
        found[f'`impute(method="rough")`, {name}'] = fastest(
            lambda t=table: gi.impute(t, method="rough", **options)
        )
    with tempfile.TemporaryDirectory() as folder:
        given, filled = Path(folder) / "given.parquet", Path(folder) / "filled.parquet"
        frame.to_parquet(given)
        found["the command, Parquet to Parquet"] = fastest(
            lambda: command("impute", given, "-o", filled)
        )
        found["pyarrow copying that file"] = fastest(
            lambda: pq.write_table(pq.read_table(given), filled)
        )
    return {"unit": unit, "seconds": found}


def run(context: Context) -> dict[str, Any]:
    n_rows = 2000 if context.quick else N_ROWS
    default = {"method": "auto", "n_columns": N_COLUMNS, "rate": RATE, "copies": 0, "whole": False}
    return {
        "rough": context.call("bench.host:rough", threads=1, n_rows=n_rows),
        "default": context.call(f"{scaling.__name__}:measure", n_rows=n_rows, **default),
    }


def render(result: dict[str, Any], folder: Path) -> str:
    quick, default = result["rough"], result["default"]
    parts = [f"Not measured: {draw.why(o)}." for o in result.values() if o["status"] != "ok"]
    if quick["status"] == "ok":
        ratios = [f"{name} **{s / quick['unit']:.1f}**" for name, s in quick["seconds"].items()]
        parts.append(
            "On one thread, as multiples of `np.where(np.isnan(X), 0, X)` "
            f"({draw.seconds(quick['unit'])}), each the fastest of five: {'; '.join(ratios)}."
        )
    if default["status"] == "ok":
        stages = default["stages"]
        host = {name: stages[name] for name in ON_HOST if name in stages}
        parts.append(
            f"The default method takes {draw.seconds(default['seconds'])} on all cores, and named "
            f"stages cover {sum(stages.values()) / default['seconds']:.1%} of that. The stages "
            f"that a GPU would leave to the host take **{draw.seconds(sum(host.values()))}**: "
            f"{', '.join(f'{name} {seconds:.2f}' for name, seconds in host.items())}."
        )
    return "\n\n".join(parts)
