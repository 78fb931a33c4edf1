"""Tables with known parameters and gaps, each with the analysis that estimates them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

N_ROWS, N_CLUSTERS, N_SERIES = 500, 50, 20
DETECTION_LIMIT = 1.5  # It hides 31% of a normal column with the mean 2 and the deviation 1.
Estimate = tuple[float, float]  # with its variance
Rng = np.random.Generator


@dataclass(frozen=True)
class Simulation:
    description: str
    make: Callable[[Rng], pd.DataFrame]
    analyse: Callable[[pd.DataFrame], list[Estimate]]
    truth: dict[str, float]  # in the order of the estimates
    df: int = N_ROWS - 3
    options: dict[str, Any] = field(default_factory=dict)  # of multiple_impute
    factors: tuple[str, ...] = ()  # for mice
    has_peers: bool = True  # False if the options ask for something that mice cannot do

    def table(self, seed: int) -> pd.DataFrame:
        return self.make(np.random.default_rng(seed)).astype("float64")


def lose(table: pd.DataFrame, column: str, cause: np.ndarray, rng: Rng) -> pd.DataFrame:
    """Hide about 30% of a column, more often where `cause` is high."""
    chance = expit((cause - cause.mean()) / cause.std() - 1.02)
    return table.assign(**{column: table[column].mask(rng.random(len(table)) < chance)})


def mean(x: Any) -> Estimate:
    return np.mean(x), np.var(x, ddof=1) / len(x)


def slope(y: Any, *terms: Any, lost_df: int = 0) -> Estimate:
    """The least-squares coefficient of the first term."""
    y, design = np.asarray(y), np.column_stack([*terms, np.ones(len(y))])
    inverse = np.linalg.inv(design.T @ design)
    slopes = inverse @ design.T @ y
    noise = np.sum((y - design @ slopes) ** 2) / (len(y) - len(slopes) - lost_df)
    return slopes[0], noise * inverse[0, 0]


def log_odds(y: Any, *terms: Any) -> Estimate:
    design = np.column_stack([*terms, np.ones(len(y))])
    logits = np.zeros(design.shape[1])
    for _ in range(8):  # Newton's method reaches rounding error in about five steps
        chance = expit(design @ logits)
        covariance = np.linalg.inv(design.T * (chance * (1 - chance)) @ design)
        logits += covariance @ design.T @ (np.asarray(y) - chance)
    return logits[0], covariance[0, 0]


def log_hazard(time: Any, event: Any, *terms: Any) -> Estimate:
    """Cox's partial likelihood, for times without ties."""
    order = np.argsort(-np.asarray(time))
    design, died = np.column_stack(terms)[order], np.asarray(event)[order] > 0
    slopes = np.zeros(len(terms))
    for _ in range(8):
        risk = np.exp(design @ slopes)[:, None]
        first = np.cumsum(risk * design, axis=0)[died] / np.cumsum(risk)[died, None]
        squares = risk[:, None] * design[:, :, None] * design[:, None, :]
        second = np.cumsum(squares, axis=0)[died] / np.cumsum(risk)[died, None, None]
        covariance = np.linalg.inv(second.sum(axis=0) - first.T @ first)
        slopes += covariance @ (design[died] - first).sum(axis=0)
    return slopes[0], covariance[0, 0]


def plain(rng: Rng, n_rows: int = N_ROWS) -> pd.DataFrame:
    z = rng.normal(size=n_rows)
    x = 2 + 0.6 * z + 0.8 * rng.normal(size=n_rows)
    b = rng.random(n_rows) < expit(0.5 * z)
    y = 1 + x + 0.5 * z + rng.normal(size=n_rows)
    d = rng.random(n_rows) < expit(-0.5 + b + 0.5 * z)
    table = pd.DataFrame({"z": z, "x": x, "b": b, "y": y, "d": d}, dtype="float64")
    return lose(lose(table, "x", y, rng), "b", z, rng)


def mean_slope_and_odds(table: pd.DataFrame) -> list[Estimate]:
    return [mean(table.x), slope(table.y, table.x, table.z), log_odds(table.d, table.b, table.z)]


def censored(rng: Rng) -> pd.DataFrame:
    z = rng.normal(size=N_ROWS)
    x = 2 + 0.6 * z + 0.8 * rng.normal(size=N_ROWS)
    y = 1 + x + 0.5 * z + rng.normal(size=N_ROWS)
    table = pd.DataFrame({"z": z, "x": np.where(x < DETECTION_LIMIT, np.nan, x), "y": y})
    return lose(table, "z", y, rng)


def readings(rng: Rng, together: bool = True) -> pd.DataFrame:
    z = rng.normal(size=N_ROWS)
    x = 0.7 * z + rng.normal(0, 0.7, N_ROWS)
    table = pd.DataFrame({"y": x + rng.normal(size=N_ROWS), "z": z, "x": x})
    table["x2"], table["x3"] = x + rng.normal(0, 0.1, (2, N_ROWS))
    hidden = rng.random((N_ROWS, 1)) < 0.3 if together else rng.random((N_ROWS, 3)) < 0.5
    table.iloc[:, 2:] = np.where(hidden, np.nan, table.iloc[:, 2:])
    return table


def interaction(rng: Rng) -> pd.DataFrame:
    z = rng.normal(size=N_ROWS)
    x = 0.3 * z + rng.normal(size=N_ROWS)
    y = x + z + 0.5 * x * z + rng.normal(size=N_ROWS)
    return lose(pd.DataFrame({"z": z, "x": x, "y": y}), "x", z, rng)


def clusters(rng: Rng, column: str) -> pd.DataFrame:
    cluster = np.repeat(np.arange(N_CLUSTERS), N_ROWS // N_CLUSTERS)
    w, level, effect = rng.normal(size=(3, N_CLUSTERS))[:, cluster]
    z = rng.normal(size=N_ROWS)
    x = 0.7 * level + 0.4 * z + rng.normal(0, 0.7, N_ROWS)
    y = w + x + effect + rng.normal(size=N_ROWS)
    table = pd.DataFrame({"cluster": cluster, "w": w, "z": z, "x": x, "y": y})
    return lose(table, column, z, rng)


def between_and_within(table: pd.DataFrame) -> list[Estimate]:
    w, x, y = (table[name].to_numpy().reshape(N_CLUSTERS, -1) for name in "wxy")
    centred = ((v - v.mean(axis=1, keepdims=True)).ravel() for v in (y, x))
    between = slope(y.mean(axis=1), w.mean(axis=1), x.mean(axis=1))
    return [between, slope(*centred, lost_df=N_CLUSTERS - 1)]


def skewed(rng: Rng) -> pd.DataFrame:
    z = rng.normal(size=N_ROWS)
    x = np.exp(0.45 * z + 0.6 * rng.normal(size=N_ROWS))
    y = x + 0.5 * z + rng.normal(size=N_ROWS)
    return lose(pd.DataFrame({"z": z, "x": x, "y": y}), "x", z, rng)


def survival(rng: Rng) -> pd.DataFrame:
    z = rng.normal(size=N_ROWS)
    x = 0.5 * z + rng.normal(0, 0.85, N_ROWS)
    death = (rng.exponential(size=N_ROWS) / np.exp(0.7 * x + 0.5 * z)) ** (1 / 1.5)
    end = rng.uniform(0, 3, N_ROWS)
    table = pd.DataFrame({"z": z, "x": x, "time": np.minimum(death, end), "event": death < end})
    return lose(table, "x", z, rng)


def series(rng: Rng) -> pd.DataFrame:
    x = rng.normal(size=(N_SERIES, N_ROWS // N_SERIES))
    for t in range(1, x.shape[1]):
        x[:, t] = 0.8 * x[:, t - 1] + 0.6 * x[:, t]
    unit, time = np.indices(x.shape).reshape(2, -1)
    y = x.ravel() + rng.normal(size=N_ROWS)
    hidden = np.convolve(rng.random(N_ROWS + 3) < 0.085, np.ones(4), "valid") > 0
    table = pd.DataFrame({"unit": unit, "time": time, "x": x.ravel(), "y": y})
    return table.assign(x=table.x.mask(hidden))


def lag_and_slope(table: pd.DataFrame) -> list[Estimate]:
    x = table.x.to_numpy().reshape(N_SERIES, -1)
    return [slope(x[:, 1:].ravel(), x[:, :-1].ravel()), slope(table.y, table.x)]


def _clustered(column: str) -> Simulation:
    return Simulation(
        f"{N_CLUSTERS} clusters, each with its own level of x and of y, and a covariate w that "
        f"is constant within it; {column} is missing depending on z",
        lambda rng: clusters(rng, column),
        between_and_within,
        {"effect of w": 1.0, "slope within clusters": 1.0},
        N_CLUSTERS - 3,
        {"group": "cluster"},
        ("cluster",),
    )


SIMULATIONS = {
    "plain": Simulation(
        "the number x is missing depending on the outcome y, and the binary b depending on z",
        plain,
        mean_slope_and_odds,
        {"mean of x": 2.0, "slope": 1.0, "log odds ratio": 1.0},
        factors=("b", "d"),
    ),
    "together": Simulation(
        "three readings with correlations of 0.99 are missing together",
        readings,
        lambda t: [slope(t.y, t.x)],
        {"slope": 1.0},
    ),
    "apart": Simulation(
        "half of each of those readings is missing, independently",
        lambda rng: readings(rng, together=False),
        lambda t: [slope(t.y, t.x)],
        {"slope": 1.0},
    ),
    "interaction": Simulation(
        "y depends on x times z, and x is missing depending on z",
        interaction,
        lambda t: [slope(t.y, t.x * t.z, t.x, t.z)],
        {"slope of x times z": 0.5},
    ),
    "clusters, y": _clustered("y"),
    "clusters, x": _clustered("x"),
    "skewed": Simulation(
        "a lognormal x is missing depending on z",
        skewed,
        lambda t: [mean(t.x), slope(t.y, t.x, t.z)],
        {"mean of x": float(np.exp(0.75**2 / 2)), "slope": 1.0},
    ),
    "Cox": Simulation(
        "censored Weibull survival times; x is missing depending on z",
        survival,
        lambda t: [log_hazard(t.time, t.event, t.x, t.z)],
        {"log hazard ratio": 0.7},
        factors=("event",),
    ),
    "series": Simulation(
        f"{N_SERIES} autoregressive series lose runs of four or more readings",
        series,
        lag_and_slope,
        {"autocorrelation": 0.8, "slope": 1.0},
        options={"group": "unit", "time": "time"},
    ),
    "censored": Simulation(
        "the predictor x is missing below a detection limit, and z is missing depending on y",
        censored,
        lambda t: [mean(t.x), slope(t.y, t.x, t.z), slope(t.y, t.z, t.x)],
        {"mean of x": 2.0, "slope of x": 1.0, "slope of z": 0.5},
        options={"rules": {"x": {"below": DETECTION_LIMIT}}},
        has_peers=False,
    ),
    "fit on a tenth": Simulation(
        f"the plain case with {10 * N_ROWS:,} rows, of which the models learn from {N_ROWS}",
        lambda rng: plain(rng, 10 * N_ROWS),
        mean_slope_and_odds,
        {"mean of x": 2.0, "slope": 1.0, "log odds ratio": 1.0},
        10 * N_ROWS - 3,
        {"max_fit_rows": N_ROWS},
        has_peers=False,
    ),
}
