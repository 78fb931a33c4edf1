"""The columns that formulas tie together, decoded to their own units, and the bounds on each."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.rules.formula import Formula, Operand, holds_text, steps_a_day
from gpuimpute.rules.rule import BOUNDS, LOWER_BOUNDS, STRICT_BOUNDS, ColumnRule
from gpuimpute.rules.ruleset import Rules
from gpuimpute.table import Column, Schema

_ROUNDING_ERROR = 1e-15  # The share of a number that float64 may lose in a few operations.


@dataclass
class FormulaColumns:
    """Some columns of some rows. Each dict has an (n,) array for a column of the matrix.

    Attributes
    ----------
    values : dict
        Numbers, steps of time, or codes of levels. NaN stands where there is none.
    is_fill : dict
        The cells that hold a fill, or are to. Only these may be changed.
    kept : dict
        For each of a column's kept codes, the rows that hold it.
    """

    rules: Rules
    schema: Schema
    xp: Any
    values: dict[int, Array] = field(default_factory=dict)
    is_fill: dict[int, Array] = field(default_factory=dict)
    kept: dict[int, dict[Any, Array]] = field(default_factory=dict)

    @classmethod
    def blank_row(cls, rules: Rules, schema: Schema, j: int) -> FormulaColumns:
        """One row of gaps on the host, in which only the constant bounds of column `j` hold."""
        row = cls(rules, schema, np)
        for k in (j, *row.parts(j)):
            row.values[k] = np.full(1, np.nan)
            row.kept[k] = dict.fromkeys(row.rule(k).keep, np.zeros(1, bool))
        return row

    def take(self, rows: Array | slice, columns: set[int]) -> FormulaColumns:
        """Some rows of some columns."""
        return replace(
            self,
            values={j: self.values[j][rows] for j in columns},
            is_fill={j: self.is_fill[j][rows] for j in columns},
            kept={j: {code: at[rows] for code, at in self.kept[j].items()} for j in columns},
        )

    def rule(self, j: int) -> ColumnRule:
        """The rule of column `j`, or one that asks nothing."""
        column = self.schema.modelled[j]
        extremes = float(column.minimum), float(column.maximum)
        return self.rules.by_column.get(j) or ColumnRule(None, column.position, extremes=extremes)

    def parts(self, j: int, formula: Formula | None = None) -> list[int]:
        """The modelled columns named in the rule of column `j`, or in one formula of it."""
        positions, index = dict(self.rule(j).parts), self.rules.index
        names = positions if formula is None else formula.used
        return [index[positions[name]] for name in names if positions[name] in index]

    def set_fills(self, j: int, fills: Array) -> None:
        """Change the fills of column `j`, and leave its other cells."""
        self.values[j] = self.xp.where(self.is_fill[j], fills, self.values[j])

    def number(self, j: int) -> Array:
        """A column's values, with each code of a numeric category turned into its number."""
        column, values, xp = self.schema.modelled[j], self.values[j], self.xp
        if not column.levels or holds_text(column):
            return values
        levels = xp.asarray(np.array([*column.levels, np.nan], np.float64))
        return levels[xp.where(xp.isnan(values), -1, values).astype(np.int64)]

    def evaluate(self, j: int, formula: Formula) -> Array:
        """A formula of column `j`'s rule, in that column's units."""
        return self._evaluate(j, formula) * steps_a_day(self.schema.modelled[j])

    def holds(self, j: int, condition: Formula) -> Array:
        """A condition of column `j`'s rule: 1 where it holds, 0 where it fails, and else NaN."""
        found = self._evaluate(j, condition)
        return self.xp.where(self.xp.isnan(found), np.nan, (found != 0) * 1.0)

    def does_not_apply(self, j: int) -> Array:
        """The rows in which the `only_if` of column `j` is known to fail."""
        if (condition := self.rule(j).formulas.get("only_if")) is None:
            return self.xp.zeros(self.values[j].shape, bool)
        return self.holds(j, condition) == 0

    def bound(self, j: int, key: str) -> Array:
        """The value of one of `BOUNDS` for column `j`, in each row or in all."""
        rule = self.rule(j)
        if key in rule.formulas:
            return self.evaluate(j, rule.formulas[key])
        return self.xp.full((), rule.observed_limit(key))

    def limits(self, j: int) -> tuple[Array, Array]:
        """The least and the greatest value that a fill may take, in each row or in all."""
        xp, grid = self.xp, self.grid(j)
        low, high = xp.full((), -np.inf), xp.full((), np.inf)
        for key, _ in self.rule(j).given(BOUNDS):
            bound, strict = self.bound(j, key), key in STRICT_BOUNDS
            if key in LOWER_BOUNDS:
                low = xp.fmax(low, least_above(bound, grid, strict, xp))
            else:
                high = xp.fmin(high, 0.0 - least_above(-bound, grid, strict, xp))
        return low, high

    def firm_limits(self, j: int) -> tuple[Array, Array]:
        """The `limits` that rest on no fill, so that no change to another column can move them."""
        observed = replace(self, values=dict(self.values))
        if self.rule(j).is_bounded:
            for part in self.parts(j):
                observed.set_fills(part, self.xp.full((), np.nan))
        return observed.limits(j)

    def grid(self, j: int) -> float:
        """How many values a fill can take in one unit, or 0 if it may take any."""
        column, decimals = self.schema.modelled[j], self.rule(j).decimals
        if column.kind == "float":
            return 0.0 if decimals is None else 10.0**decimals
        return 0.0 if column.levels else 1.0

    def nearest_allowed(self, j: int, numbers: Array, low: Array, high: Array) -> Array:
        """The value of column `j` that is nearest to `numbers`, between `low` and `high`.

        For a category of numbers it is the code of the nearest level.
        """
        xp, column = self.xp, self.schema.modelled[j]
        held = xp.clip(on_grid(numbers, self.grid(j), xp), low, high)
        if not column.levels:
            return held
        levels = np.array(column.levels, np.float64)
        codes = np.argsort(levels)
        ascending = xp.asarray(levels[codes])
        rank = xp.searchsorted((ascending[1:] + ascending[:-1]) / 2, xp.nan_to_num(held))
        # The nearest level may lie just outside a limit, and then its neighbour is taken.
        rank = rank + (ascending[rank] < low) - (ascending[rank] > high)
        return xp.where(xp.isnan(held), np.nan, xp.asarray(codes)[xp.clip(rank, 0, len(codes) - 1)])

    def _evaluate(self, j: int, formula: Formula) -> Array:
        positions = dict(self.rule(j).parts)

        def look_up(name: str) -> Operand:
            part, k = self.schema.columns[positions[name]], self.rules.index.get(positions[name])
            if k is None:  # The column was empty in the fitted rows.
                return Operand(part, self.xp.full(self.values[j].shape, np.nan))
            numbers = self.number(k)
            return Operand(
                part, numbers / steps_a_day(part) if part.step else numbers, self.kept[k]
            )

        return formula.evaluate(look_up, self.xp, self.schema.modelled[j])


def rounding_error(numbers: Array) -> Array:
    """How far from `numbers` the same result may lie when it is calculated in another way."""
    return _ROUNDING_ERROR * abs(numbers)


def on_grid(numbers: Array, grid: float | Array, xp: Any) -> Array:
    """Round to a grid as `FormulaColumns.grid` gives it: one for all, or one for each column."""
    if isinstance(grid, float):
        return xp.rint(numbers * grid) / grid if grid else numbers
    scale = xp.where(grid > 0, grid, 1.0)
    return xp.where(grid > 0, xp.rint(numbers * scale) / scale, numbers)


def least_above(bound: Array, grid: float, strict: bool, xp: Any) -> Array:
    """The least value on the grid that is at or, if `strict`, above `bound`."""
    if not grid:
        return xp.nextafter(bound, np.inf) if strict else bound
    steps = xp.clip(bound, -1e290, 1e290) * grid
    slack = rounding_error(steps)
    # Where that error spans whole steps, as for nanoseconds, a fill stays clear of the bound.
    stays_clear = strict | (slack > 0.1)
    return xp.where(stays_clear, xp.floor(steps + slack) + 1, xp.ceil(steps - slack)) / grid


def own_units(column: Column, encoded: Array) -> Array:
    """Decode the values of a numeric column. Times become counts of the column's steps."""
    return encoded / column.factor + float(column.offset)


def encoded(column: Column, values: Array) -> Array:
    """Undo `own_units`. The codes of a category stay as they are."""
    return values if column.levels else (values - float(column.offset)) * column.factor
