"""Readings hidden in series and panels: our error, interpolation's and a Kalman smoother's."""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import cases, draw
from bench.context import Context, attempt, need

SHAPES = ("cells", "rows", "runs")
RATE, FACTOR = 0.1, 1.5
LEAST_RATIO = 0.001  # One column that is filled exactly would make a geometric mean 0.


@dataclass(frozen=True)
class Case:
    table: str
    group: str | None
    time: str | None  # None: the number of the row
    readings: str
    run: int = 12
    drop: tuple[str, ...] = ()

    def load(self, context: Context) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return the table in order, and the options that say what its order is."""
        frame = context.table(self.table).drop(columns=list(self.drop))
        roles = {"group": self.group, "time": self.time or "row"}
        frame = frame if self.time else frame.assign(row=np.arange(len(frame)))
        if not pd.api.types.is_numeric_dtype(frame[roles["time"]]):
            dates = pd.to_datetime(frame.pop(roles["time"]))
            frame = cases.typed(frame).assign(**{roles["time"]: dates})
        else:
            frame = cases.typed(frame)
        frame = frame.sort_values([name for name in roles.values() if name], ignore_index=True)
        return frame[:500] if context.quick else frame, roles

    def hide(self, truth: pd.DataFrame, shape: str) -> pd.DataFrame:
        readings, random = truth[self.readings.split()], np.random.RandomState(0)
        n_rows, hidden = len(truth), np.zeros(readings.shape, bool)
        if shape == "cells":
            hidden = random.random_sample(hidden.shape) < RATE
        elif shape == "rows":
            hidden[random.random_sample(n_rows) < RATE] = True
        for column in hidden.T if shape == "runs" else ():
            count = n_rows // (round(1 / RATE) * self.run)
            for start in random.choice(n_rows - self.run, count, replace=False):
                column[start : start + self.run] = True
        return readings.notna() & hidden


GROUPS = {
    "Two long tables": (
        Case(
            "weather",
            "origin",
            "time_hour",
            "temp dewp humid pressure visib",
            drop=("wind_gust", "year"),
        ),
        Case("txhousing", "city", "date", "sales volume median listings inventory"),
    ),
    "Six more": (
        Case("Ecdat::Produc", "state", "year", "pcap hwy pc gsp emp unemp", 3),
        Case("gapminder::gapminder", "country", "year", "lifeExp pop gdpPercap", 3),
        Case("wooldridge::wagepan", "nr", "year", "hours lwage", 2),
        Case("ggplot2::economics", None, "date", "pce psavert uempmed unemploy"),
        Case("datasets::airquality", None, None, "Ozone Solar.R Wind Temp", 4),
        Case("datasets::ChickWeight", "Chick", "Time", "weight", 2),
    ),
    "Six that no default was chosen on": (
        Case("Ecdat::Cigar", "state", "year", "price pop ndi sales pimin", 4),
        Case("AER::Fatalities", "state", "year", "spirits unemp income miles fatal", 2),
        Case("AER::Grunfeld", "firm", "year", "invest value capital", 3),
        Case("datasets::EuStockMarkets", None, None, "DAX SMI CAC FTSE"),
        Case("ISLR::Weekly", None, None, "Volume Today", 6, ("Direction",)),
        Case("Ecdat::Gasoline", "country", "year", "lgaspcar lincomep lrpmg lcarpcap", 3),
    ),
}


def kalman(column: pd.Series) -> pd.Series:
    """The smoothed level of a local linear trend; of a local level if the series is short."""
    if column.count() < 4 or column.notna().all() or not column.std():
        return interpolated(column)
    model = need("statsmodels.tsa.statespace.structural").UnobservedComponents
    scores = ((column - column.mean()) / column.std()).to_numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = model(scores, "lltrend" if len(column) >= 10 else "llevel").fit(disp=False)
    level = fit.level.smoothed * column.std() + column.mean()
    return column.fillna(pd.Series(level, column.index))


def interpolated(column: pd.Series) -> pd.Series:
    return column.interpolate(limit_direction="both")


def score(context: Context, case: Case, shape: str, peers: bool = True) -> dict[str, Any]:
    import gpuimpute as gi

    truth, roles = case.load(context)
    hidden = case.hide(truth, shape)
    names = list(hidden)
    masked = truth.assign(**truth[names].mask(hidden))

    def squares(filled: pd.DataFrame) -> pd.Series:
        return ((filled[names] - truth[names]) ** 2).where(hidden, 0).sum(
            skipna=False
        ) / hidden.sum()

    def within_groups(fill: Any) -> pd.Series:
        groups = masked[case.group] if case.group else np.zeros(len(masked))
        filled = masked[names].groupby(groups, observed=True).transform(fill)
        return squares(filled.fillna(masked[names].mean()))

    shuffled, seconds = masked.sample(frac=1, random_state=0), []
    for options in ({}, roles)[not peers :]:
        imputer = gi.AutoImputer(random_state=0, device="cpu", n_jobs=1, **options)
        start = time.process_time()
        ours = squares(imputer.fit_fill(shuffled, keep_model=False).table.sort_index())
        seconds.append(time.process_time() - start)
    line, stated = within_groups(interpolated), imputer.errors_.loc[names]
    return {
        "within_range": np.sqrt(ours).between(stated.error_low, stated.error_high).tolist(),
        "ours": (ours / line).round(4).to_dict(),
        "kalman": (within_groups(kalman) / line).round(4).to_dict() if peers else None,
        "time_ratio": seconds[-1] / seconds[0],
        "true_over_stated": (np.sqrt(ours) / stated.error).fillna(0).tolist(),
    }


def noise(context: Context, case: cases.Case) -> dict[str, Any]:
    """The numeric error with a time column of noise, over that without it."""
    import gpuimpute as gi

    truth, hidden = case.load(context)
    masked, found = truth.mask(hidden), []
    timed = masked.assign(when=np.random.default_rng(0).random(len(masked)))
    for table, options in ((masked, {}), (timed, {"time": "when"})):
        filled = gi.impute(table, random_state=0, device="cpu", **options)[truth.columns]
        found.append(cases.errors(filled, truth, hidden)["numeric"])
    return {"ratio": found[1] / found[0]}


def run(context: Context) -> dict[str, Any]:
    result: dict[str, Any] = {"series": {}, "noise": {}}
    for title, members in GROUPS.items():
        for case in members[-1:] if context.quick else members:
            context.log(case.table)
            found = {shape: attempt(score, context, case, shape) for shape in SHAPES}
            result["series"].setdefault(title, {})[case.table] = found
    for plain in cases.MAIN[: 1 if context.quick else 4]:
        result["noise"][plain.table] = attempt(noise, context, plain)
    return result


def render(result: dict[str, Any], folder: Path) -> str:
    def mean(ratios: dict[str, float]) -> float:
        return cases.geometric_mean([max(ratio, LEAST_RATIO) for ratio in ratios.values()])

    rows, notes = [], []
    for title, group in result["series"].items():
        every = {f"{n}, {shape}": o for n, row in group.items() for shape, o in row.items()}
        done = {name: o for name, o in every.items() if o["status"] == "ok"}
        notes += [f"{name}: {draw.why(o)}." for name, o in every.items() if name not in done]
        if done:
            ours, peer = ({n: mean(o[who]) for n, o in done.items()} for who in ("ours", "kalman"))
            stated = pd.Series([x for o in done.values() for x in o["true_over_stated"]])
            in_range = np.mean([x for o in done.values() for x in o["within_range"]])
            rows.append(
                [
                    title,
                    f"**{mean(ours):.2f}** ({pd.Series(ours).median():.2f})",
                    f"{max(ours.values()):.2f} ({max(ours, key=ours.__getitem__)})",
                    f"{mean(peer):.2f}",
                    f"**{stated.between(1 / FACTOR, FACTOR).mean():.0%}** of {len(stated)}",
                    f"{in_range:.0%}",
                    f"{mean({n: o['time_ratio'] for n, o in done.items()}):.2f}",
                ]
            )
    header = ["Tables", "Error / interpolation's (median)", "Worst", "Kalman smoother's"]
    header += [f"Columns stated within a factor {FACTOR}", "Within the stated range"]
    header += ["Time / that without the options"]
    costs = [
        f"{name} {o['ratio']:.3f}" if o["status"] == "ok" else f"{name}: {draw.why(o)}"
        for name, o in result["noise"].items()
    ]
    notes.append(f"Error with a time column of noise, over that without: {', '.join(costs)}.")
    return "\n\n".join([draw.table(header, rows), *notes])
