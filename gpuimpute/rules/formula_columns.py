"""The columns that formulas tie together, in their own units, and the bounds on each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.rules.formula import Formula, Operand, steps_a_day
from gpuimpute.rules.rule import BOUNDS, ColumnRule
from gpuimpute.rules.ruleset import Rules
from gpuimpute.table import Column, Schema

LOWER, STRICT = ("min", "above"), ("below", "above")
_NOISE = 1e-15  # relative: what float64 loses in a few operations


@dataclass
class FormulaColumns:
    """Arrays are (n,), by column of the matrix.

    Attributes
    ----------
    values : dict
        Numbers, steps of time, or codes of levels. NaN where there is none.
    free : dict
        The cells that hold a fill, or are to.
    kept : dict
        As in `Operand`.
    """

    rules: Rules
    schema: Schema
    xp: Any
    values: dict[int, Array]
    free: dict[int, Array]
    kept: dict[int, dict[Any, Array]]

    def take(self, rows: Array, columns: set[int]) -> FormulaColumns:
        values, free = ({j: part[j][rows] for j in columns} for part in (self.values, self.free))
        kept = {j: {code: at[rows] for code, at in self.kept[j].items()} for j in columns}
        return FormulaColumns(self.rules, self.schema, self.xp, values, free, kept)

    def rule(self, j: int) -> ColumnRule:
        column = self.schema.modelled[j]
        extremes = float(column.minimum), float(column.maximum)
        return self.rules.by_column.get(j) or ColumnRule(None, column.position, extremes=extremes)

    def parts(self, j: int, formula: Formula | None = None) -> list[int]:
        """The modelled columns that a rule, or one of its formulas, names."""
        positions, index = dict(self.rule(j).parts), self.rules.index
        named = (positions[name] for name in (positions if formula is None else formula.used))
        return [index[at] for at in named if at in index]

    def number(self, j: int) -> Array:
        """A column's values, with the levels of a category as the numbers that they are."""
        column, values, xp = self.schema.modelled[j], self.values[j], self.xp
        if not column.levels or Operand(column, None).is_text:
            return values
        levels = xp.asarray(np.array([*column.levels, np.nan], np.float64))
        return levels[xp.where(xp.isnan(values), -1, values).astype(np.int64)]

    def evaluate(self, j: int, formula: Formula, condition: bool = False) -> Array:
        """A formula of column `j`'s rule, in that column's units."""
        positions, column = dict(self.rule(j).parts), self.schema.modelled[j]

        def look_up(name: str) -> Operand:
            part, k = self.schema.columns[positions[name]], self.rules.index.get(positions[name])
            if k is None:
                return Operand(part, self.xp.full(self.values[j].shape, np.nan))
            return Operand(part, self.number(k) / steps_a_day(part), self.kept[k])

        found = formula.evaluate(look_up, self.xp, column)
        return (
            self.xp.abs(self.xp.sign(found)) + 0 * found
            if condition
            else found * steps_a_day(column)
        )

    def bound(self, j: int, key: str) -> Array:
        rule = self.rule(j)
        if key in rule.formulas:
            return self.evaluate(j, rule.formulas[key])
        return self.xp.asarray(rule.extremes[key == "above"])

    def limits(self, j: int) -> tuple[Array, Array]:
        """The least and greatest value that a fill may take, in each row or in all."""
        xp, rule = self.xp, self.rule(j)
        ends, grid = [xp.asarray(-np.inf), xp.asarray(-np.inf)], self.grid(j)
        for key, _ in rule.given(BOUNDS):
            side = key not in LOWER
            least = _least(self.bound(j, key) * (-1 if side else 1), grid, key in STRICT, xp)
            ends[side] = xp.fmax(ends[side], least)
        return ends[0], 0.0 - ends[1]

    def grid(self, j: int) -> float:
        """How many values a fill can take in one unit, or 0 if it may take any."""
        column, decimals = self.schema.modelled[j], self.rule(j).decimals
        if column.kind == "float":
            return 0.0 if decimals is None else 10.0**decimals
        return float(not column.levels)

    def hold(self, j: int, numbers: Array, low: Array, high: Array) -> Array:
        """The value within the limits that is nearest to `numbers`, as `values` holds it."""
        xp, column = self.xp, self.schema.modelled[j]
        held = xp.clip(on_grid(numbers, self.grid(j), xp), low, high)
        if not column.levels:
            return held
        order = np.argsort(levels := np.array(column.levels, np.float64))
        ranked, last = xp.asarray(levels[order]), len(order) - 1
        rank = xp.searchsorted((ranked[1:] + ranked[:-1]) / 2, xp.nan_to_num(held))
        rank = xp.clip(rank + (ranked[rank] < low) - (ranked[rank] > high), 0, last)
        return xp.where(xp.isnan(held), np.nan, xp.asarray(order)[rank])


def noise(numbers: Array) -> Array:
    return _NOISE * abs(numbers)


def on_grid(numbers: Array, grid: Any, xp: Any) -> Array:
    """`grid` is as `FormulaColumns.grid` gives it, for one column or for each."""
    scale = xp.where(xp.asarray(grid) > 0, grid, 1.0)
    return xp.where(xp.asarray(grid) > 0, xp.rint(numbers * scale) / scale, numbers)


def _least(bound: Array, grid: float, strict: bool, xp: Any) -> Array:
    """The least value on the grid that is at or, if `strict`, above `bound`."""
    if not grid:
        return xp.nextafter(bound, np.inf) if strict else bound
    steps = xp.clip(bound, -1e290, 1e290) * grid
    slack = noise(steps)
    # Where noise spans whole steps, as for nanoseconds, stay clear of the bound.
    return (
        xp.where(strict | (slack > 0.1), xp.floor(steps + slack) + 1, xp.ceil(steps - slack)) / grid
    )


def own_units(column: Column, encoded: Array) -> Array:
    return encoded / column.factor + float(column.offset)


def encoded(column: Column, values: Array) -> Array:
    return values if column.levels else (values - float(column.offset)) * column.factor
