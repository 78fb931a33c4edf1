"""Gaps in each table's own patterns: the error beside boosted trees', and ``errors_`` beside it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import cases, draw
from bench.context import Context, attempt, need

FEWEST_CELLS = 50  # hidden in a column, for it to be scored
FACTOR = 1.5


@dataclass(frozen=True)
class Case:
    table: str
    drop: tuple[str, ...] = ()
    every: int = 1
    first: int | None = None
    missforest: float | None = None  # its error on the same cells: version 1.6.1, defaults

    def load(self, context: Context) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the table, and the cells to hide: a quarter of its rows copy another's gaps."""
        frame = context.table(self.table).drop(columns=list(self.drop))
        frame = frame.iloc[: self.first : self.every].dropna(axis=1, how="all")
        frame = cases.typed(frame.iloc[:: len(frame) // 600 if context.quick else 1])
        random, gaps = np.random.RandomState(0), frame.isna().to_numpy()
        rows = random.choice(len(frame), len(frame) // 4, replace=False)
        hidden = np.zeros_like(gaps)
        hidden[rows] = gaps[random.choice(np.flatnonzero(gaps.any(axis=1)), len(rows))]
        return frame, hidden & ~gaps


GROUPS = {
    "Eight tables": (
        Case("txhousing", missforest=0.7692),
        Case("flights", ("year", "tailnum", "time_hour", "dest"), 60, missforest=0.4192),
        Case("hypothyroid", ("TBG",), missforest=0.8021),
        Case("mlb_teams", ("team_name", "ball_park"), missforest=0.3330),
        Case("innovation", ("company",), 2, missforest=0.6583),
        Case("schools", first=4000, missforest=0.5261),
        Case("pines", missforest=0.8577),
        Case("storms", ("name",), 4, missforest=0.1417),
    ),
    "Twelve more tables": (
        Case("AER::STAR", every=3),
        Case("causaldata::nhefs"),
        Case("causaldata::scorecard", ("inst_name",), first=6000),
        Case("dslabs::gapminder", every=2),
        Case("openintro::acs12"),
        Case("openintro::yrbss", every=3),
        Case("plyr::baseball", every=4),
        Case("Stat2Data::MathPlacement"),
        Case("stevedata::anes_partytherms", every=6),
        Case("wooldridge::fertil2"),
        Case("wooldridge::gpa3"),
        Case("wooldridge::mathpnl"),
    ),
    "Twelve tables that no default was chosen on": (
        Case("causaldata::adult_services"),
        Case("causaldata::thornton_hiv"),
        Case("Ecdat::RetSchool"),
        Case("openintro::babies"),
        Case("openintro::birds", ("remarks", "date"), 4),
        Case("openintro::loans_full_schema", ("emp_title",), 2),
        Case("Stat2Data::Goldenrod"),
        Case("stevedata::anes_prochoice"),
        Case("stevedata::TV16", every=12),
        Case("stevedata::USFAHR"),
        Case("wooldridge::bwght2"),
        Case("wooldridge::crime4"),
    ),
}


def scored_columns(truth: pd.DataFrame, hidden: np.ndarray) -> list[str]:
    counts = dict(zip(truth, hidden.sum(axis=0), strict=True))
    numbers = truth.select_dtypes("float64")
    return [name for name in numbers if truth[name].nunique() > 2 and counts[name] >= FEWEST_CELLS]


def boosted(masked: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """One LightGBM model a column. It learns from two copies of the rows that have the column,
    each given the gaps of a random row that lacks it."""
    lightgbm, random, filled = need("lightgbm"), np.random.RandomState(0), masked.copy()
    for name in columns:
        gaps, others = masked[name].isna(), masked.drop(columns=name)
        others.columns = range(others.shape[1])
        rows = np.tile(np.flatnonzero(~gaps), 2)
        patterns = others[gaps].isna().to_numpy()[random.randint(gaps.sum(), size=len(rows))]
        model = lightgbm.LGBMRegressor(
            n_estimators=200, learning_rate=0.05, num_leaves=24, verbose=-1, n_jobs=1
        )
        model.fit(others.iloc[rows].mask(patterns), masked[name].iloc[rows])
        filled.loc[gaps, name] = model.predict(others[gaps])
    return filled


def squared_errors(filled: pd.DataFrame, truth: pd.DataFrame, hidden: np.ndarray) -> pd.Series:
    columns = scored_columns(truth, hidden)
    cells = pd.DataFrame(hidden, columns=truth.columns)[columns]
    return ((filled[columns] - truth[columns]) ** 2).where(cells, 0).sum(skipna=False) / cells.sum()


def error(filled: pd.DataFrame, truth: pd.DataFrame, hidden: np.ndarray) -> float:
    squares = squared_errors(filled, truth, hidden)
    return float((squares / truth[squares.index].var()).mean(skipna=False))


def score(context: Context, case: Case) -> dict[str, Any]:
    import gpuimpute as gi

    truth, hidden = case.load(context)
    masked, imputer = truth.mask(hidden), gi.AutoImputer(random_state=0, device="cpu")
    filled = imputer.fit_transform(masked)
    true = np.sqrt(squared_errors(filled, truth, hidden))
    return {
        "ours": error(filled, truth, hidden),
        "boosted": error(boosted(masked, list(true.index)), truth, hidden),
        "missForest": case.missforest,
        # None where the error is stated to be unknown.
        "true_over_stated": [
            None if np.isnan(ratio) else round(ratio, 3)
            for ratio in true / imputer.errors_.loc[true.index, "error"]
        ],
    }


def run(context: Context) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for title, members in GROUPS.items():
        for case in members[:1] if context.quick else members:
            context.log(case.table)
            result.setdefault(title, {})[case.table] = attempt(score, context, case)
    return result


def render(result: dict[str, Any], folder: Path) -> str:
    rows, notes = [], []
    for title, group in result.items():
        done = {name: row for name, row in group.items() if row["status"] == "ok"}
        notes += [f"{name}: {draw.why(row)}." for name, row in group.items() if name not in done]
        if not done:
            continue
        ratios = pd.Series(
            {n: r["ours"] / min(r["boosted"], r["missForest"] or np.inf) for n, r in done.items()}
        )
        stated = pd.Series(
            [x for row in done.values() for x in row["true_over_stated"]], dtype=float
        )
        rows.append(
            [
                title,
                f"**{cases.geometric_mean(list(ratios)):.3f}**",
                f"{ratios.median():.3f}",
                f"{ratios.max():.2f} ({ratios.idxmax()})",
                f"**{stated.between(1 / FACTOR, FACTOR).mean():.0%}** of {len(stated)}",
                f"{(stated > FACTOR).mean():.0%}",
                f"{stated.isna().mean():.0%}",
            ]
        )
        notes.append(f"{title}: {', '.join(f'{n} {r:.2f}' for n, r in ratios.items())}.")
    header = ["Tables", "Error / the better peer's", "Median", "Worst"]
    header += [f"Columns stated within a factor {FACTOR}", "Stated too low", "Stated unknown"]
    return "\n\n".join([draw.table(header, rows), *notes])
