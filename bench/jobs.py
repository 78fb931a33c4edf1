"""Whole commands as a user runs them, from ``--help`` to a data set larger than its budget."""

from __future__ import annotations

import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import cases, draw, synthetic
from bench.context import Context, Outcome, attempt
from bench.host import fastest

COMMAND = Path(sysconfig.get_path("scripts")) / "gpuimpute"
N_FILES, N_COLUMNS, RATE = 10, 10, 0.05


def _run(context: Context, *arguments: str | Path, env: dict[str, str] | None = None) -> Outcome:
    outcome = context.command([COMMAND, *arguments], env=env, timeout=900)
    return {key: value for key, value in outcome.items() if key not in ("stdout", "stderr")}


def _impute(context: Context, source: Path, target: Path, *flags: str, **options: Any) -> Outcome:
    fixed = ("--seed", "0", "--device", "cpu")
    return _run(context, "impute", source, "-o", target, *fixed, *flags, **options)


def flights(context: Context, folder: Path) -> Outcome:
    source = context.path("flights")
    if context.quick:
        source = folder / "flights-sample.csv"
        context.table("flights").iloc[::200].to_csv(source, index=False)
    return _impute(context, source, folder / "flights.csv")


def streamed(context: Context, folder: Path, n_rows: int) -> Outcome:
    source, target = folder / "parts", folder / "filled"
    source.mkdir()
    shape = (n_rows // N_FILES, N_COLUMNS)
    for part in range(N_FILES):
        frame = pd.DataFrame(synthetic.with_gaps(*shape, RATE, seed=part)).add_prefix("x")
        frame.to_parquet(source / f"part-{part}.parquet", row_group_size=250_000)
    outcome = _impute(context, source, target, "--memory", "1GB")
    if outcome["status"] != "ok":
        return outcome
    scores = []
    for part in range(N_FILES):
        truth = pd.DataFrame(synthetic.complete(*shape, seed=part)).add_prefix("x")
        hidden = pd.read_parquet(source / f"part-{part}.parquet").isna().to_numpy()
        filled = pd.read_parquet(target / f"part-{part}.parquet")
        scores.append(cases.errors(filled, truth, hidden)["numeric"])
    return {**outcome, "error": np.mean(scores)}


def sampled(context: Context, table: str) -> dict[str, Any]:
    """Fill the whole table from a fit on a fiftieth, a tenth and all of its rows."""
    import gpuimpute as gi

    truth, hidden = cases.Case(table).load(context)
    options = {"categorical": cases.categorical(truth), "random_state": 0, "device": "cpu"}
    fits = []
    for n_rows in (max(30, len(truth) // divisor) for divisor in (50, 10, 1)):
        filled = gi.impute(truth.mask(hidden), max_fit_rows=n_rows, **options)
        fits.append({"n_rows": n_rows, **cases.errors(filled, truth, hidden)})
    return {"fits": fits}


def wide(context: Context, folder: Path, n_columns: int) -> Outcome:
    values = np.random.default_rng(0).normal(size=(200, 20 if context.quick else n_columns))
    pd.DataFrame(values.round(3)).add_prefix("x").to_csv(folder / "wide.csv", index=False)
    return _run(context, "inspect", folder / "wide.csv")


def served(context: Context, folder: Path, table: str) -> dict[str, Any]:
    import gpuimpute as gi

    rows, path = context.table(table).iloc[:: 50 if context.quick else 1], folder / "model.gpi"
    gi.AutoImputer(random_state=0, device="cpu").fit(rows).save(path)
    model, record = gi.load(path, device="cpu"), rows.iloc[0].to_dict()
    record[rows.isna().sum().idxmax()] = None
    return {"bytes": path.stat().st_size, "seconds": fastest(lambda: model.transform(record), 100)}


def run(context: Context) -> dict[str, Any]:
    n_rows = 10_000 if context.quick else 10_000_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        penguins = (context, context.path("penguins"), folder / "penguins.csv")
        empty_cache = {"NUMBA_CACHE_DIR": str(folder / "cache")}
        jobs = {
            "`gpuimpute --help`": lambda: _run(context, "--help"),
            "penguins, first run (compiles)": lambda: _impute(*penguins, env=empty_cache),
            "penguins, second run": lambda: _impute(*penguins, env=empty_cache),
            "`inspect` on a CSV file of 200 x 20,000": lambda: wide(context, folder, 20_000),
            "flights, CSV to CSV": lambda: flights(context, folder),
            f"{n_rows:,} x {N_COLUMNS} in {N_FILES} Parquet files, {RATE:.0%} missing, "
            "`--memory 1GB`": lambda: streamed(context, folder, n_rows),
        }
        commands = {}
        for title, job in jobs.items():
            context.log(title)
            commands[title] = attempt(job)
        models = {table: attempt(served, context, folder, table) for table in ("credit", "weather")}
    context.log("fitting on a sample")
    return {
        "commands": commands,
        "models": models,
        "sampled": attempt(sampled, context, "diamonds"),
    }


def render(result: dict[str, Any], folder: Path) -> str:
    commands = []
    for title, o in result["commands"].items():
        if o["status"] != "ok":
            commands.append([title, draw.why(o), "", ""])
            continue
        error = f"{o['error']:.3f}" if "error" in o else ""
        commands.append([title, draw.seconds(o["wall_seconds"]), draw.size(o["peak_bytes"]), error])
    models = [
        f"{table}, {o['bytes'] / 1e6:.1f} MB and {o['seconds'] * 1e3:.1f} ms"
        if o["status"] == "ok"
        else f"{table}, {draw.why(o)}"
        for table, o in result["models"].items()
    ]
    fits = result["sampled"].get("fits", [])
    samples = [
        f"{fit['numeric'] / fits[-1]['numeric']:.2f} and "
        f"{fit['categorical'] / fits[-1]['categorical']:.2f} from {fit['n_rows']:,} rows"
        for fit in fits[:-1]
    ]
    return (
        f"{draw.table(['Job', 'Time', 'Peak memory', 'Numeric error'], commands)}\n\n"
        f"A default model's file, and its time to fill one record (the fastest of 100): "
        f"{'; '.join(models)}. Fitted on a sample of diamonds, the numeric error and the share "
        f"wrong, over those of a fit on all rows: {'; '.join(samples) or 'not measured'}."
    )
