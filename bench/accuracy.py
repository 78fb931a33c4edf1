"""Error against missForest's, ``errors_`` against the true error, and columns of noise."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import cases, draw, reference
from bench.context import Context, attempt

IMPUTERS = {"auto": "AutoImputer", "proximity": "ProximityImputer"}
KINDS = ("numeric", "categorical")
GROUPS = {
    "main": "Eight tables, 20% hidden",
    "other": "Seven more tables, 10% and 40% hidden",
    "unseen": "Seventeen tables that no default was chosen on, 20% hidden",
}


def fit(method: str, masked: pd.DataFrame) -> tuple[pd.DataFrame, Any]:
    import gpuimpute as gi

    options = {"categorical": cases.categorical(masked), "random_state": 0, "device": "cpu"}
    imputer = getattr(gi, IMPUTERS[method])(**options)
    return imputer.fit_transform(masked), imputer


def column_errors(filled: pd.DataFrame, truth: pd.DataFrame, hidden: np.ndarray) -> pd.Series:
    """Return each column's error as ``errors_`` defines it: RMSE, or share wrong."""
    losses = cases.cell_losses(filled, truth, hidden)
    power = {name: 1.0 if truth[name].dtype == "category" else 0.5 for name in truth}
    return pd.Series({name: loss.mean() ** power[name] for name, loss in losses.items()})


def score(context: Context, case: cases.Case, method: str) -> dict[str, Any]:
    truth, hidden = case.load(context)
    filled, imputer = fit(method, truth.mask(hidden))
    true = column_errors(filled, truth, hidden)
    ratios = (imputer.errors_["error"] / true[true > 0]).dropna()
    return {**cases.errors(filled, truth, hidden), "stated_over_true": ratios.round(4).tolist()}


def noise(n_rows: int) -> dict[str, Any]:
    """Fill independent columns, where nothing can beat the mean or the mode."""
    rng = np.random.default_rng(n_rows)
    draws = {
        "normal": lambda: rng.normal(size=n_rows),
        "uniform": lambda: rng.random(n_rows),
        "skewed": lambda: rng.exponential(size=n_rows),
        "two levels": lambda: pd.Categorical(rng.choice(2, n_rows, p=[0.7, 0.3])),
        "four levels": lambda: pd.Categorical(rng.choice(4, n_rows, p=[0.4, 0.3, 0.2, 0.1])),
    }
    truth = pd.DataFrame({f"{name} {i}": make() for name, make in draws.items() for i in range(3)})
    hidden = rng.random(truth.shape) < 0.2
    masked = truth.mask(hidden)
    modes = masked[cases.categorical(masked)].mode().iloc[0]
    plain = masked.fillna({**masked.mean(numeric_only=True), **modes})
    ours, best = (cases.errors(f, truth, hidden) for f in (fit("auto", masked)[0], plain))
    return {kind: ours[kind] / best[kind] for kind in KINDS}


def run(context: Context) -> dict[str, Any]:
    known = reference.load()
    result: dict[str, Any] = {}
    for group, members in (("main", cases.MAIN), ("other", cases.OTHER), ("unseen", cases.UNSEEN)):
        result[group] = {}
        for case in members[:4] if context.quick else members:
            context.log(case.name)
            scores = {method: attempt(score, context, case, method) for method in IMPUTERS}
            result[group][case.name] = {"missForest": known[case.name], **scores}
    sizes = (300,) if context.quick else (300, 3000)
    result["noise"] = {str(n_rows): attempt(noise, n_rows) for n_rows in sizes}
    return result


def ratios(group: dict[str, Any], method: str, kind: str) -> dict[str, float]:
    """Return error over missForest's, for the cases where both errors exist and exceed 0."""
    return {
        name: row[method][kind] / row["missForest"][kind]
        for name, row in group.items()
        if row[method].get(kind) and row["missForest"][kind]
    }


def _summary(group: dict[str, Any], method: str) -> list[str]:
    cells = []
    for kind in KINDS:
        found = pd.Series(ratios(group, method, kind), dtype=float)
        if found.empty:
            cells += ["", ""]
            continue
        cells += [f"**{cases.geometric_mean(list(found)):.3f}** ({found.median():.3f})"]
        cells += [f"{found.max():.2f} ({found.idxmax().split()[0]})"]
    stated = pd.Series(
        [x for row in group.values() for x in row[method].get("stated_over_true", [])]
    )
    return [*cells, f"{stated.median():.2f}, off by {(stated - 1).abs().median():.0%}"]


def _plot(result: dict[str, Any], folder: Path) -> str:
    everything = {name: row for group in GROUPS for name, row in result[group].items()}
    names = list(everything)
    canvas, axes = draw.figure(1, 2, sharey=True)
    canvas.set_figheight(1.6 + 0.22 * len(names))
    for axis, kind in zip(axes, KINDS, strict=True):
        for method, marker in zip(IMPUTERS, "ox", strict=True):
            found = ratios(everything, method, kind)
            axis.plot(list(found.values()), [names.index(n) for n in found], marker, label=method)
        axis.axvline(1, color="black", linewidth=1)
        axis.set(
            title=f"{kind.capitalize()} columns", xlabel="Error / missForest's (left is better)"
        )
    axes[0].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    draw.legend(canvas)
    return draw.save(canvas, folder, "accuracy", "Error relative to missForest, by table")


def render(result: dict[str, Any], folder: Path) -> str:
    rows = [[t, m, *_summary(result[group], m)] for group, t in GROUPS.items() for m in IMPUTERS]
    header = ["Tables", "Method", "Numeric: mean (median)", "Worst"]
    header += ["Categorical: mean (median)", "Worst", "`errors_` / true: medians over columns"]
    notes = [
        f"{name}, {method}: {draw.why(row[method])}."
        for group in GROUPS
        for name, row in result[group].items()
        for method in IMPUTERS
        if row[method]["status"] != "ok"
    ]
    noises = [
        f"{o['numeric']:.3f} and {o['categorical']:.3f} with {n_rows} rows"
        if o["status"] == "ok"
        else draw.why(o)
        for n_rows, o in result["noise"].items()
    ]
    notes.append(
        f"On columns of noise, the errors over the mean's and the mode's: {'; '.join(noises)}."
    )
    return "\n\n".join([draw.table(header, rows), _plot(result, folder), " ".join(notes)])
