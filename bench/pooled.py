"""Do pooled 95% intervals cover? `multiple_impute` beside mice, on simulated tables.

mice's figures are kept, as they take an hour. ``python -m bench.pooled [CASE ...]`` measures them.
"""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpuimpute as gi
from bench import draw, r_peers
from bench.context import ROOT, Context, attempt
from bench.simulations import SIMULATIONS, Simulation

N_TABLES, N_DRAWS = 300, 5
PEERS, MICE = ("pmm", "cart"), Path(__file__).with_name("mice.json")
COVERS = 0.91


def score(simulation: Simulation, completions: Iterable[list[pd.DataFrame]]) -> dict[str, Any]:
    """Pool each table's completions; report each quantity's coverage, bias and mean width."""
    found = []
    for tables in completions:
        analyses = np.array([simulation.analyse(table) for table in tables])
        with warnings.catch_warnings():  # So few draws are on purpose: they must cover too.
            warnings.filterwarnings("ignore", r"\d+ tables are too few", gi.GpuImputeWarning)
            pooled = gi.pool(analyses[:, :, 0], analyses[:, :, 1], simulation.df)
        found.append([pooled.estimate, *pooled.interval])
    estimate, low, high = np.transpose(found, (1, 2, 0))
    return {
        name: {
            "coverage": float(np.mean((low[k] <= truth) & (truth <= high[k]))),
            "bias": float(estimate[k].mean() / truth - 1),
            "width": float(np.mean(high[k] - low[k])),
        }
        for k, (name, truth) in enumerate(simulation.truth.items())
    }


def ours(simulation: Simulation, n_tables: int) -> dict[str, Any]:
    options = {"device": "cpu", "n_jobs": 1, **simulation.options}
    draws = (
        gi.multiple_impute(simulation.table(seed), N_DRAWS, random_state=seed, **options)
        for seed in range(n_tables)
    )
    return score(simulation, draws)


def mice(context: Context, simulation: Simulation, method: str) -> dict[str, Any]:
    tables = [simulation.table(seed) for seed in range(N_TABLES)]
    names = list(tables[0])
    kinds = "".join("c" if name in simulation.factors else "n" for name in names)
    draws, outcome = r_peers.mice(context, method, [t.to_numpy() for t in tables], kinds, N_DRAWS)
    completions = ([pd.DataFrame(one, columns=names) for one in own] for own in draws)
    return {"version": outcome["version"], **score(simulation, completions)}


def run(context: Context) -> dict[str, Any]:
    peers, result = json.loads(MICE.read_text()), {}
    for name, simulation in SIMULATIONS.items():
        context.log(name)
        found = attempt(ours, simulation, 2 if context.quick else N_TABLES)
        result[name] = {"ours": found, **(peers[name] if simulation.has_peers else {})}
    return result


def render(result: dict[str, Any], folder: Path) -> str:
    def cell(outcome: dict[str, Any], quantity: str) -> str:
        if outcome["status"] != "ok":
            return draw.why(outcome)
        return f"{outcome[quantity]['coverage']:.0%}, {outcome[quantity]['bias']:+.1%}"

    rows = []
    for name, outcomes in result.items():
        for quantity in SIMULATIONS[name].truth:
            done = {who: o[quantity] for who, o in outcomes.items() if o["status"] == "ok"}
            widths = [
                o["width"] for who, o in done.items() if who in PEERS and o["coverage"] >= COVERS
            ]
            ratio = (
                f"{done['ours']['width'] / min(widths):.2f}" if widths and "ours" in done else ""
            )
            cells = [cell(outcomes[w], quantity) if w in outcomes else "" for w in ("ours", *PEERS)]
            rows.append([name, quantity, *cells, ratio])
    header = ["Case", "Quantity", "Coverage, bias", "mice `pmm`", "mice `cart`"]
    table = draw.table([*header, "Width / that of the narrowest peer that covers"], rows)
    return table + "\n\n" + " ".join(f"**{n}**: {SIMULATIONS[n].description}." for n in result)


def main() -> None:
    context = Context(ROOT / "examples", rscript=os.environ.get("BENCH_RSCRIPT", "Rscript"))
    found = json.loads(MICE.read_text())
    for name in sys.argv[1:] or [name for name, one in SIMULATIONS.items() if one.has_peers]:
        found[name] = {peer: attempt(mice, context, SIMULATIONS[name], peer) for peer in PEERS}
        MICE.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
