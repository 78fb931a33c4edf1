"""Columns that are a simple formula of others, or always on one side of another."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gpuimpute.inspection.sample import Finding, Sampled

_MOST_COLUMNS, _FEWEST_ROWS, _FEWEST_VALUES = 60, 30, 8
_CLOSE = 0.01  # of a column's spread: what the rounding of the parts may leave
_POWERS = {1: "{} * {}", -1: "{} / {}", -2: "{} / {} ** 2"}
_ENDS = re.compile(r"start|stop|total|(?<![a-z])(end|begin|min|max|lo|hi|lower|upper)(?![a-z])")
_BY_CHANCE = 0.15  # of the rows would break an order, were the columns unrelated


def relations(columns: list[Sampled]) -> Iterator[Finding]:
    """No column's rule leads back to itself: a column with a formula is named in no later rule."""
    varied = [c for c in columns if c.n_distinct >= _FEWEST_VALUES and "`" not in str(c.name)]
    varied = [
        c
        for c in varied
        if (c.is_number or c.kind == "datetime") and np.abs(c.tally[0]).max() < 1e100
    ]
    varied = sorted(
        sorted(varied, key=lambda c: c.n_gaps)[:_MOST_COLUMNS], key=lambda c: c.position
    )
    numbers = [c for c in varied if c.is_number and 2 * c.n_gaps < len(c.values)]
    derived = set()
    for column, formula, n_rows in _formulas(numbers):
        derived.add(column.position)
        message = f"It equals {formula}, up to rounding, in all {n_rows:,} rows that were checked."
        yield Finding(column.name, "formula", message, {"equals": formula})
    yield from _orders([column for column in varied if column.position not in derived])


def _formulas(columns: list[Sampled]) -> Iterator[tuple[Sampled, str, int]]:
    if len(columns) < 2:
        return
    values = np.column_stack([column.values for column in columns])
    values = values[~np.isnan(values).any(axis=1)]
    values = values[:: 1 + len(values) // 2000]
    if len(values) < max(_FEWEST_ROWS, 2 * len(columns)):
        return
    free = np.flatnonzero(values.std(axis=0) > 0).tolist()
    # Totals first, or a part would be given as the total less the other parts.
    for find in (_total, _product, _difference):
        for j in free[::-1]:
            parts = [k for k in free if k != j]
            names = [columns[k].in_formula for k in parts]
            if parts and (formula := find(values[:, j], values[:, parts], names)):
                free.remove(j)
                yield columns[j], formula, len(values)


def _is_close(target: np.ndarray, found: np.ndarray) -> bool:
    misses = np.abs(target - found)
    return bool(
        misses.max() <= 5 * _CLOSE * target.std()
        and np.median(misses) <= _CLOSE * np.median(np.abs(target - np.median(target)))
    )


def _difference(
    target: np.ndarray, parts: np.ndarray, names: list[str], least: int = -1
) -> str | None:
    spreads = parts.std(axis=0)
    signs = np.rint(np.linalg.lstsq(parts / spreads, target, rcond=1e-9)[0] / spreads)
    if np.abs(target - parts @ signs).max() > 1e-6 * target.std():
        signs[np.abs(signs) * spreads < _CLOSE * target.std()] = 0  # they only fit the rounding
    if signs.min() < least or signs.max() != 1 or np.abs(signs).sum() < 2:
        return None
    terms = sorted((-signs[k], k) for k in np.flatnonzero(signs))
    formula = " ".join(f"{'+-'[int(sign > 0)]} {names[k]}" for sign, k in terms)
    return formula[2:] if _is_close(target, parts @ signs) else None


def _total(target: np.ndarray, parts: np.ndarray, names: list[str]) -> str | None:
    return _difference(target, parts, names, least=0)


def _product(target: np.ndarray, parts: np.ndarray, names: list[str]) -> str | None:
    """A constant times a, a * b, a / b or a / b ** 2. In logs, these leave no variance."""
    usable = np.flatnonzero((parts > 0).all(axis=0))
    if not len(usable) or (target <= 0).any():
        return None
    logs = np.log(np.column_stack([parts[:, usable], target]))
    c = np.cov(logs.T)
    alone = np.diag(c)[:-1] - 2 * c[-1, :-1] + c[-1, -1]
    tries = [(alone.min() / 4, int(alone.argmin()), 0, 0)]
    for power in _POWERS:
        left = alone[:, None] + power**2 * np.diag(c)[:-1] + 2 * power * (c[:-1, :-1] - c[-1, :-1])
        np.fill_diagonal(left, np.inf)
        tries.append((left.min(), *divmod(int(left.argmin()), len(left)), power))
    _, a, b, power = min(tries)
    found = parts[:, usable[a]] * parts[:, usable[b]] ** float(power)
    ratio = float(np.median(target / found))
    rounded = (float(f"{ratio:.{digits}g}") for digits in range(1, 5))
    constant = next((k for k in rounded if abs(k / ratio - 1) < 2e-4), None)
    # Two readings of one thing are nearly equal, yet neither is a formula of the other.
    is_twin = not power and abs(ratio - 1) < 0.05 and (target != found).any()
    if constant is None or is_twin or not _is_close(target, constant * found):
        return None
    formula = _POWERS.get(power, "{}").format(names[usable[a]], names[usable[b]])
    return formula if constant == 1 else f"{constant:g} * {formula}"


def _orders(columns: list[Sampled]) -> Iterator[Finding]:
    """Bound a column by the nearest of the earlier ones that it never crosses."""
    nearest: dict[tuple[int, str], tuple[float, Finding]] = {}
    for first, second in combinations(columns, 2):
        if first.is_number != second.is_number or not (first.n_gaps or second.n_gaps):
            continue
        both = ~(first.gaps | second.gaps)
        a, b = first.values[both], second.values[both]
        if len(a) < _FEWEST_ROWS or (b >= a).all() == (b <= a).all():
            continue
        key, (low, high) = ("min", (a, b)) if (b >= a).all() else ("max", (b, a))
        chance = 1 - np.searchsorted(np.sort(low), high, side="right").mean() / len(a)
        # A true bound is reached, or nearly. Otherwise the two are merely related.
        is_reached = (high - low).min() <= 0.05 * np.median(high - low)
        if is_reached and chance > max(_BY_CHANCE, nearest.get((second.position, key), [0])[0]):
            side = "below" if key == "min" else "above"
            message = f"It is never {side} {first.name!r} in {len(a):,} rows, though they overlap."
            sure = not first.is_number or _ENDS.search(f"{first.name} {second.name}".lower())
            kind = "order" if sure else "possible order"
            nearest[second.position, key] = (
                chance,
                Finding(second.name, kind, message, {key: first.in_formula}),
            )
    yield from (finding for _, finding in nearest.values())
