"""Plant a code, an order, a sum or a total of answers in a real table, for `inspect` to find.

Each function returns whether it was found, or None if the table has no suitable columns.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

import gpuimpute as gi

FEWEST_ROWS = 200


def _quantities(table: pd.DataFrame, rng: np.random.Generator) -> list[str]:
    """The varied numbers with few gaps that are not a count of the rows, in a random order."""
    numbers = table.select_dtypes("number")
    suits = [
        name
        for name, values in numbers.items()
        if values.nunique() >= 20
        and values.isna().mean() < 0.2
        and not values.is_monotonic_increasing
    ]
    return list(rng.permutation(suits)) if len(table) >= FEWEST_ROWS else []


def _some_rows(table: pd.DataFrame, share: float, rng: np.random.Generator) -> np.ndarray:
    chosen = np.zeros(len(table), bool)
    chosen[rng.choice(len(table), max(1, round(share * len(table))), replace=False)] = True
    return chosen


def _found(table: pd.DataFrame, name: str, *kinds: str) -> list[dict]:
    found = gi.inspect(table).found
    return [each.rule for each in found if name in each.columns and each.kind in kinds]


def code(table: pd.DataFrame, rng: np.random.Generator) -> bool | None:
    """2-10% of a column become a whole number of any digits, 1 to 30 ranges beyond one end."""
    if not (names := _quantities(table, rng)):
        return None
    values = table[names[0]].astype(float)
    distance = (values.max() - values.min()) * np.exp(rng.uniform(0, np.log(30)))
    if rng.random() < 0.5:
        planted = np.floor(min(values.min(), 0) - distance)
    else:
        planted = np.ceil(max(values.max(), 0) + distance)
    values = values.mask(_some_rows(table, rng.uniform(0.02, 0.1), rng), planted)
    rules = _found(table.assign(**{names[0]: values}), names[0], "code", "possible code")
    return any(planted in rule["missing"] for rule in rules)


def order(table: pd.DataFrame, rng: np.random.Generator) -> bool | None:
    """A new column lies above a real one by an exponential amount, but for 0.5% of the rows."""
    if not (names := _quantities(table, rng)):
        return None
    low = table[names[0]].astype(float)
    spread = low.quantile(0.75) - low.quantile(0.25) or low.std()
    high = low + rng.exponential(spread / 2, len(table))
    high = high.mask(_some_rows(table, 0.005, rng), low - spread)
    table = table.assign(planted=high.mask(_some_rows(table, 0.1, rng)))
    return any("min" in rule for rule in _found(table, "planted", "order", "possible order"))


def total(table: pd.DataFrame, rng: np.random.Generator) -> bool | None:
    """A new column adds up two to four real ones, but for 1% of the rows, which are 10 times it."""
    if len(names := _quantities(table, rng)) < 2:
        return None
    values = table[names[: rng.integers(2, 5)]].sum(axis=1, skipna=False)
    values = values.mask(_some_rows(table, 0.01, rng), 10 * values)
    return bool(_found(table.assign(planted=values), "planted", "formula"))


def total_of_answers(table: pd.DataFrame, rng: np.random.Generator) -> bool | None:
    """Two to six real columns lose 15% of their cells, and a new one adds up the rest."""
    if len(names := _quantities(table, rng)) < 2:
        return None
    items = table[names[: rng.integers(2, 7)]]
    items = items.mask(rng.random(items.shape) < 0.15)
    table = table.assign(**items, planted=items.sum(axis=1))
    return bool(_found(table, "planted", "total of answers"))


PLANTS: dict[str, Callable[[pd.DataFrame, np.random.Generator], bool | None]] = {
    "code": code,
    "order": order,
    "sum": total,
    "total of answers": total_of_answers,
}
