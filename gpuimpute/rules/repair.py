"""Make the fills of a sheet obey formulas.

Forwards, a fill follows the columns that its rule names. Backwards, a value that cannot give way
moves the fills that it depends on: an observed end pulls a filled start before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.rules.formula import Formula, Operand
from gpuimpute.rules.formula_columns import LOWER, STRICT, FormulaColumns, noise, on_grid
from gpuimpute.rules.rule import BOUNDS

_ROUNDS = 3
_HALVINGS = 60
_COMMON_LEVELS = 32
_STEPS = 2.0 ** np.array([-6, -4, -2, -1, 0, 2, 5, 10, 20])  # in widths of the observed range
_EQUAL = 1e-9  # relative
_ROUNDING = 0.005  # of the observed range: how far a typed value may be from its formula


@dataclass(frozen=True)
class Constraint:
    """One thing that the rule of column `j` asks."""

    j: int
    key: str
    formula: Formula

    def miss(self, sheet: FormulaColumns) -> Array:
        """How far each row is from it: 0 where it is met or does not arise. Signed for equals."""
        xp, own = sheet.xp, sheet.number(self.j)
        if self.key == "only_if":
            holds = sheet.evaluate(self.j, self.formula, condition=True) == 1
            return (~xp.isnan(sheet.values[self.j]) & ~holds).astype(np.float64)
        other = sheet.evaluate(self.j, self.formula)
        if self.key == "equals":
            rounded = on_grid(other, sheet.grid(self.j), xp)
            return xp.where(abs(own - rounded) > noise(own), own - other, 0.0)
        short = (other - own) * (1 if self.key in LOWER else -1)
        slack = noise(own) * bool(sheet.grid(self.j))
        if self.key in STRICT:  # which says nothing of an observed value
            return xp.where(sheet.free[self.j] & (short >= -slack), xp.fmax(short, 1e-300), 0.0)
        return xp.where(short > slack, short, 0.0)

    def is_broken(self, sheet: FormulaColumns) -> Array:
        """Whether a row plainly contradicts it."""
        if self.key == "only_if":
            fails = sheet.evaluate(self.j, self.formula, condition=True) == 0
            return fails & ~sheet.xp.isnan(sheet.values[self.j])
        low, high = sheet.rule(self.j).extremes
        return abs(self.miss(sheet)) > _ROUNDING * (high - low) * (self.key == "equals")


def constraints(sheet: FormulaColumns, j: int) -> Iterator[Constraint]:
    for key, formula in sheet.rule(j).formulas.items():
        for clause in formula.clauses() if key == "only_if" else [formula]:
            yield Constraint(j, key, clause)


def settle(sheet: FormulaColumns) -> None:
    """Change the free cells of `sheet` until no rule is broken by one. Some may end as NaN."""
    xp, order = sheet.xp, [j for j in sheet.rules.by_column if j in sheet.values]
    wanted = dict(sheet.values)
    tied = [d for j in order[::-1] for d in constraints(sheet, j) if sheet.parts(j, d.formula)]
    for _ in range(_ROUNDS):
        _follow(sheet, order, wanted, last=False)
        if not [constraint for constraint in tied if _push_back(sheet, constraint, wanted)]:
            break
    _follow(sheet, order, wanted, last=True)
    # No value could meet these constraints, so none is written.
    for constraint in tied:
        if constraint.key != "equals":
            broken = constraint.is_broken(sheet)
            for part in sheet.parts(constraint.j, constraint.formula):
                void = broken & sheet.free[part]
                sheet.values[part] = xp.where(void, np.nan, sheet.values[part])
                sheet.free[part] = sheet.free[part] & ~void
    _follow(sheet, order, wanted, last=True)


def _follow(sheet: FormulaColumns, order: list[int], wanted: dict[int, Array], last: bool) -> None:
    xp = sheet.xp
    for j in order:
        rule, free = sheet.rule(j), sheet.free[j]
        sheet.values[j] = fills = xp.where(free, wanted[j], sheet.values[j])
        if rule.sets_values:
            low, high = sheet.limits(j)
            numbers = sheet.number(j)
            if rule.equals is not None:
                numbers = sheet.evaluate(j, rule.formulas["equals"]) + xp.zeros(free.shape)
            fixed = _fixed_limits(sheet, j)  # which win, for then a column in the formula must move
            fills = sheet.hold(j, xp.clip(numbers, low, high), *fixed)
            sheet.values[j] = xp.where(free, fills, sheet.values[j])
            if last:
                found = sheet.number(j)
                possible = (low <= found) & (found <= high)
                if rule.equals is not None:
                    near = abs(found - on_grid(numbers, sheet.grid(j), xp)) <= _EQUAL * abs(found)
                    possible &= near
                fills = xp.where(possible, fills, np.nan)
        if rule.only_if is not None:
            applies = sheet.evaluate(j, rule.formulas["only_if"], condition=True) == 1
            fills = xp.where(applies, fills, np.nan)
        sheet.values[j] = xp.where(free, fills, sheet.values[j])


def _fixed_limits(sheet: FormulaColumns, j: int) -> tuple[Array, Array]:
    """The limits that no fill of another column can move."""
    own = sheet.take(slice(None), {j, *sheet.parts(j)})
    if any(sheet.rule(j).given(BOUNDS)):
        for part in sheet.parts(j):
            own.values[part] = sheet.xp.where(own.free[part], np.nan, own.values[part])
    return own.limits(j)


def _push_back(sheet: FormulaColumns, constraint: Constraint, wanted: dict[int, Array]) -> bool:
    """Move the fills that keep a constraint from being met. Return whether there were any."""
    xp, parts = sheet.xp, sheet.parts(constraint.j, constraint.formula)
    miss = constraint.miss(sheet)
    slack = _EQUAL * abs(sheet.number(constraint.j)) if constraint.key == "equals" else 0.0
    rows = xp.nonzero((abs(miss) > slack) & (sum(sheet.free[k] * 1 for k in parts) > 0))[0]
    if not len(rows):
        return False
    columns = {constraint.j, *parts}
    some = sheet.take(rows, columns.union(*map(sheet.parts, columns)))
    sign = xp.sign(miss[rows])
    for within_range in (True, False):
        for number, part in enumerate(parts):
            before = some.values[part]
            if not within_range:  # A column that did not apply does, if this one needs it.
                revived = some.free[part] & xp.isnan(before) & (constraint.miss(some) != 0)
                some.values[part] = xp.where(revived, wanted[part][rows], before)
            _move(some, part, constraint, sign, within_range)
            if (
                within_range
                and constraint.key != "only_if"
                and not some.schema.modelled[part].levels
            ):
                n_left = xp.maximum(sum(some.free[k] * 1.0 for k in parts[number:]), 1)
                shared = on_grid(
                    before + (some.values[part] - before) / n_left, some.grid(part), xp
                )
                some.values[part] = xp.where(
                    (n_left > 1) & some.free[part], shared, some.values[part]
                )
    for part in parts:
        sheet.values[part] = sheet.values[part].copy()
        sheet.values[part][rows] = some.values[part]
        wanted[part] = xp.where(xp.isnan(sheet.values[part]), wanted[part], sheet.values[part])
    return True


def _move(
    sheet: FormulaColumns, j: int, constraint: Constraint, sign: Array, within_range: bool
) -> None:
    """Give column `j`'s fills the nearest value that meets a constraint, or else comes closest."""
    xp, start, least = sheet.xp, sheet.values[j], constraint.miss(sheet) * sign
    movable = sheet.free[j] & ~xp.isnan(start) & (least > 0)
    if not movable.any():
        return

    def attempt(values: Array) -> Array:
        sheet.values[j] = values
        # A value at which the formula has none, such as a root of less than 0, meets nothing.
        unknown = xp.isnan(sheet.evaluate(constraint.j, constraint.formula))
        return xp.where(unknown, np.inf, xp.maximum(constraint.miss(sheet) * sign, 0.0))

    best = start
    for candidate in _candidates(sheet, j, constraint.formula, within_range):
        found = attempt(candidate := xp.where(movable, candidate, start))
        best, least = xp.where(found < least, candidate, best), xp.minimum(found, least)
    if not sheet.schema.modelled[j].levels:
        short = xp.where(least > 0, best, start)
        for _ in range(_HALVINGS):
            middle = xp.where(movable, on_grid(short / 2 + best / 2, sheet.grid(j), xp), start)
            enough = attempt(middle) == 0
            best, short = xp.where(enough, middle, best), xp.where(enough, short, middle)
    sheet.values[j] = best


def _candidates(sheet: FormulaColumns, j: int, formula: Formula, within_range: bool) -> list[Array]:
    """Values that column `j` may take, the nearest or the commonest first."""
    xp, column, start = sheet.xp, sheet.schema.modelled[j], sheet.values[j]
    low, high = _fixed_limits(sheet, j)
    if column.levels:
        named = {*formula.constants, *map(str, formula.constants)}
        codes = [k for k, level in enumerate(column.levels) if k < _COMMON_LEVELS or level in named]
        if Operand(column, None).is_text:
            return [xp.asarray(float(code)) for code in codes]
        allowed = [(low <= column.levels[code]) & (column.levels[code] <= high) for code in codes]
        return [xp.where(ok, float(code), start) for code, ok in zip(codes, allowed, strict=True)]
    least, most = sheet.rule(j).extremes
    if within_range:
        low, high = xp.fmax(low, xp.fmin(least, start)), xp.fmin(high, xp.fmax(most, start))
    elif least >= 0 and column.kind != "datetime":
        low = xp.where(xp.isinf(low), xp.fmin(0.0, start), low)
    width = most - least or abs(most) or 1.0
    numbers = [start + sign * step * width for step in _STEPS for sign in (1, -1)]
    numbers += [xp.asarray(float(c)) for c in formula.constants if not isinstance(c, str)]
    return [sheet.hold(j, number, low, high) for number in numbers]
