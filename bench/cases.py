"""Real tables with cells hidden, and the score of a fill against what was hidden."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bench.context import Context


@dataclass(frozen=True)
class Case:
    """The complete rows of a table, with each cell hidden with probability ``rate``."""

    table: str
    drop: tuple[str, ...] = ()
    every: int = 1
    rate: float = 0.2

    @property
    def name(self) -> str:
        return f"{self.table} {self.rate:.0%}"

    def load(self, context: Context) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the true table (float64 and category columns) and the cells to hide."""
        frame = context.table(self.table).drop(columns=list(self.drop)).dropna()
        frame = frame.iloc[:: self.every]
        if context.quick:
            frame = frame.iloc[:: max(1, len(frame) // 150)]
        frame = typed(frame.loc[:, frame.nunique() > 1])
        return frame, np.random.RandomState(0).random_sample(frame.shape) < self.rate


MAIN = (
    Case("vehicle", drop=("Class",)),
    Case("concrete"),
    Case("attrition"),
    Case("credit"),
    Case("spam", drop=("type",)),
    Case("satellite", drop=("classes",)),
    Case("diamonds", every=5),
    Case("letter", drop=("lettr",)),
)
OTHER = tuple(
    Case(table, drop, every, rate)
    for table, drop, every in (
        ("weather", ("wind_gust", "time_hour"), 9),
        ("shuttle", (), 20),
        ("penguins", (), 1),
        ("iris", (), 1),
        ("soybean", (), 1),
        ("breast_cancer", (), 1),
        ("mushroom", (), 4),
    )
    for rate in (0.1, 0.4)
)
# No default was chosen on these. Move a table to OTHER before tuning on it.
UNSEEN = (
    Case("glass"),
    Case("sonar"),
    Case("ionosphere"),
    Case("vowel"),
    Case("votes"),
    Case("ozone"),
    Case("cars93", drop=("Model", "Make")),
    Case("crabs"),
    Case("quakes"),
    Case("churn"),
    Case("meats"),
    Case("cells"),
    Case("sacramento", drop=("zip",)),
    Case("hpc"),
    Case("ames"),
    Case("stackoverflow"),
    Case("income"),
)
BY_NAME = {case.name: case for case in MAIN + OTHER + UNSEEN}


def typed(frame: pd.DataFrame) -> pd.DataFrame:
    """Make every column float64 or a category, and number the rows from 0."""
    numeric = frame.select_dtypes("number").columns
    types = {name: "float64" if name in numeric else "category" for name in frame}
    return frame.astype(types).reset_index(drop=True)


def categorical(frame: pd.DataFrame) -> list[str]:
    return list(frame.select_dtypes("category"))


def cell_losses(
    filled: pd.DataFrame, truth: pd.DataFrame, hidden: np.ndarray
) -> dict[str, np.ndarray]:
    """Return, for each column, its hidden cells' squared errors, or 1 for each wrong level."""
    if filled.isna().to_numpy().any():
        raise ValueError("the result still has gaps")
    losses = {}
    for gaps, name in zip(hidden.T, truth, strict=True):
        got, want = filled[name].to_numpy(), truth[name].to_numpy()
        if (got[~gaps] != want[~gaps]).any():
            raise ValueError(f"observed cells of {name!r} were changed")
        numeric = truth[name].dtype != "category"
        losses[name] = (got[gaps] - want[gaps]) ** 2 if numeric else got[gaps] != want[gaps]
    return losses


def errors(filled: pd.DataFrame, truth: pd.DataFrame, hidden: np.ndarray) -> dict[str, Any]:
    """Score a fill; an error is None where the table has no column of that kind.

    ``numeric`` is the mean squared error with each column in units of its standard deviation.
    ``categorical`` is the share of wrong levels.
    """
    parts: dict[str, list[np.ndarray]] = {"numeric": [], "categorical": []}
    for name, losses in cell_losses(filled, truth, hidden).items():
        if truth[name].dtype == "category":
            parts["categorical"].append(losses)
        else:
            parts["numeric"].append(losses / truth[name].var(ddof=0))
    return {kind: float(np.concatenate(p).mean()) if p else None for kind, p in parts.items()}


def to_codes(frame: pd.DataFrame) -> np.ndarray:
    """Return an (n, p) float64 matrix with levels as codes and gaps as NaN."""
    codes = {name: frame[name].cat.codes.where(frame[name].notna()) for name in categorical(frame)}
    return frame.assign(**codes).to_numpy(dtype=np.float64)


def from_codes(matrix: np.ndarray, masked: pd.DataFrame) -> pd.DataFrame:
    """Fill the gaps of ``masked`` from a peer's matrix, which may have rounded the other cells."""
    fills = pd.DataFrame(matrix, columns=masked.columns, dtype=np.float64)
    for name in categorical(masked):
        fills[name] = pd.Categorical.from_codes(fills[name].astype(int), dtype=masked[name].dtype)
    return masked.fillna(fills)


def geometric_mean(values: list[float]) -> float:
    return float(np.exp(np.log(values).mean()))
