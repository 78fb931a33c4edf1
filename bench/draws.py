"""How like the true table is a completed one? `multiple_impute` against mice's `cart`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist, pdist

import gpuimpute as gi
from bench import cases, draw, r_peers
from bench.context import Context, attempt

N_ROWS, N_DRAWS, MOST_LEVELS = 1000, 5, 12
SCATTERED_RATE, PATTERN_RATE = 0.2, 0.5
MASKS = ("scattered", "own patterns")
# Tables with gaps of their own, and the columns left out: empty, constant or almost all gaps.
TABLES = {
    "txhousing": (),
    "storms": (),
    "schools": (),
    "innovation": (),
    "credit": (),
    "weather": ("wind_gust",),
    "flights": (),
    "airquality": (),
}
# Tables with no pattern of gaps to copy.
OTHER_TABLES = ("vehicle", "concrete", "diamonds", "letter", "shuttle", "penguins")


def load(context: Context, name: str, mask: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return some complete rows of a table, and the cells to hide."""
    rng = np.random.default_rng(0)
    table = context.table(name).drop(columns=list(TABLES.get(name, ())))
    text = table.select_dtypes(exclude="number")
    # The time of cart doubles with each level of a predictor, when it fills a category.
    table = table.drop(columns=text.columns[text.nunique() > MOST_LEVELS])
    truth = table.dropna()
    truth = truth.sample(min(len(truth), 100 if context.quick else N_ROWS), random_state=0)
    truth = truth.loc[:, truth.nunique() > 1].reset_index(drop=True)
    truth = truth.astype({c: "category" if c in text else "float64" for c in truth})
    if mask == "scattered":
        return truth, rng.random(truth.shape) < SCATTERED_RATE
    gaps = table[truth.columns].isna().to_numpy()
    patterns = rng.choice(gaps[gaps.any(axis=1)], len(truth))
    return truth, patterns & (rng.random((len(truth), 1)) < PATTERN_RATE)


def energy(draws: list[pd.DataFrame], truth: pd.DataFrame) -> float:
    """The mean energy distance to the truth, with standardised numbers and one-hot levels."""
    spreads = truth.select_dtypes("number").std()
    true, *drawn = (
        pd.get_dummies(table.assign(**table[spreads.index] / spreads)).to_numpy(float)
        for table in (truth, *draws)
    )
    sums = [cdist(one, true).sum() - pdist(one).sum() for one in drawn]
    return float(2 * (np.mean(sums) - pdist(true).sum()) / len(true) ** 2)


def compare(context: Context, name: str, mask: str) -> dict[str, Any]:
    truth, hidden = load(context, name, mask)
    masked, categorical = truth.mask(hidden), cases.categorical(truth)
    start = time.process_time()
    ours = gi.multiple_impute(masked, N_DRAWS, categorical=categorical, random_state=0, n_jobs=1)
    seconds = time.process_time() - start
    kinds = "".join("c" if column in categorical else "n" for column in truth)
    (theirs,), outcome = r_peers.mice(context, "cart", [cases.to_codes(masked)], kinds, N_DRAWS)
    return {
        "shape": truth.shape,
        "energy": energy(ours, truth),
        "cart_energy": energy([cases.from_codes(one, masked) for one in theirs], truth),
        "cpu_seconds": seconds,
        "cart_cpu_seconds": outcome["cpu_seconds"],
        "version": outcome["version"],
    }


def run(context: Context) -> dict[str, Any]:
    gi.multiple_impute(context.table("penguins"), n_jobs=1)  # pays for compilation
    result: dict[str, Any] = {}
    for name in TABLES:
        context.log(name)
        result[name] = {mask: attempt(compare, context, name, mask) for mask in MASKS}
    for name in OTHER_TABLES:
        context.log(name)
        result[name] = {MASKS[0]: attempt(compare, context, name, MASKS[0])}
    return result


def render(result: dict[str, Any], folder: Path) -> str:
    rows, ratios = [], {mask: [] for mask in MASKS}
    for name, outcomes in result.items():
        rows.append([name])
        for mask, found in outcomes.items():
            if found["status"] != "ok":
                rows[-1] += [draw.why(found), ""]
                continue
            distance = found["energy"] / found["cart_energy"]
            speed = found["cart_cpu_seconds"] / found["cpu_seconds"]
            ratios[mask].append((distance, speed))
            rows[-1] += [f"{distance:.2f}", f"{speed:.0f} x"]
        rows[-1] += ["", ""] * (len(MASKS) - len(outcomes))
    if all(ratios.values()):
        means = [np.exp(np.log(ratios[mask]).mean(axis=0)) for mask in MASKS]
        cells = [cell for one, speed in means for cell in (f"**{one:.2f}**", f"**{speed:.0f} x**")]
        rows.append(["**Geometric mean**", *cells])
    header = [
        "Table",
        *(f"{mask.capitalize()}: {w}" for mask in MASKS for w in ("distance", "speed")),
    ]
    return (
        f"Up to {N_ROWS:,} complete rows of each table, without text columns of more than "
        f"{MOST_LEVELS} levels. Either {SCATTERED_RATE:.0%} of the cells are hidden, or "
        f"{PATTERN_RATE:.0%} of the rows take the gaps of one of the table's incomplete rows. "
        f"Distance is the energy distance to the true table, averaged over {N_DRAWS} draws, over "
        "that of mice's `cart`; below 1 is better. Speed is cart's CPU time over ours, on one "
        "thread.\n\n" + draw.table(header, rows)
    )
