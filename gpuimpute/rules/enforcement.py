"""Make a model's fills obey the rules, and count the cells that are at odds with them.

`enforce` lists the steps. Each of them changes the gaps of the encoded matrix `result` in place.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.rules.cells import RuledCells
from gpuimpute.rules.formula import steps_a_day
from gpuimpute.rules.formula_columns import encoded, least_above, on_grid, own_units
from gpuimpute.rules.repair import constraints, expects_no_negatives, repair
from gpuimpute.rules.rule import STRICT_BOUNDS

_MONOTONE = 1  # This sets its random numbers apart from those of a shift in the same column.


class DrawStream(NamedTuple):
    """The random numbers of one drawn table. A row's depend only on its place in the input."""

    seed: int
    first_row: int = 0  # the place of these rows' first, if they are a chunk of the input

    def uniforms(self, n_rows: int, *stream: int) -> np.ndarray:
        bits = np.random.PCG64([self.seed, *stream])
        bits.advance(self.first_row)
        return np.random.Generator(bits).random(n_rows)


def enforce(cells: RuledCells, filled: Array, draw: DrawStream | None = None) -> Array:
    """Return (n, p) values in which no fill breaks a rule, with NaN in the gaps that are to stay.

    `filled` is the model's matrix. `draw` is given if it is a random draw, and not a single fill.
    """
    result = cells.xp.where(cells.gaps, filled[:, : cells.given.shape[1]], cells.given)
    _decode_kinds(cells, filled, result, draw)
    _shift(cells, result, draw)
    for j in cells.rules.having("monotone"):
        _make_monotone(cells, result, j, draw)
    for j, too_long in cells.in_long_runs.items():
        result[:, j] = cells.xp.where(too_long, np.nan, result[:, j])

    before_formulas = result.copy() if cells.one_of_sets else result
    _apply_formulas(cells, result)
    if any(set(one.members) & set(cells.tied) for one in cells.one_of_sets):
        # A formula may have set one member of a set. The members that no formula changed are
        # chosen again to suit it, and then the formulas must be applied to those too.
        unchanged_gaps = cells.gaps & (result == before_formulas)
        _decode_sets(cells, filled, result, unchanged_gaps, draw)
        _apply_formulas(cells, result)
    _apply_constants(cells, result)
    _finish_kinds(cells, result)
    return result


def _uniforms(cells: RuledCells, draw: DrawStream | None, *stream: int) -> Array | None:
    return draw and cells.backend.to_device(draw.uniforms(len(cells.given), *stream))


def _decode_kinds(cells: RuledCells, filled: Array, result: Array, draw: DrawStream | None) -> None:
    """Take the fills of angles and of `one_of` sets from the columns that models saw instead."""
    for circle in cells.circles:
        angles = circle.decode(filled, cells.xp)
        result[:, circle.j] = cells.xp.where(cells.gaps[:, circle.j], angles, result[:, circle.j])
    _decode_sets(cells, filled, result, cells.gaps, draw)


def _decode_sets(
    cells: RuledCells, filled: Array, result: Array, is_open: Array, draw: DrawStream | None
) -> None:
    """Put a 0 or a 1 in the `is_open` cells of each `one_of` set, by its category in `filled`."""
    for one in cells.one_of_sets:
        uniforms, own = _uniforms(cells, draw, one.category), is_open[:, one.members]
        result[:, one.members] = one.decode(filled, result, own, uniforms, cells.xp)


def _make_monotone(cells: RuledCells, result: Array, j: int, draw: DrawStream | None) -> None:
    if (runs := cells.runs(j)) is None:
        return
    xp, column, sign = cells.xp, cells.schema.modelled[j], cells.rules.by_column[j].direction
    uniforms, grid = _uniforms(cells, draw, j, _MONOTONE), cells.blank_row(j).grid(j)
    fills = sign * own_units(column, result[:, j][runs.rows])
    fills = runs.make_rising(fills, None if uniforms is None else uniforms[runs.rows])
    # A reading may have more decimals than a fill, which rounding must not then carry past it.
    low, high = (
        side * least_above(side * end, grid, False, xp)
        for side, end in ((1, runs.before), (-1, runs.after))
    )
    fills = encoded(column, sign * xp.fmin(xp.fmax(on_grid(fills, grid, xp), low), high))
    result[:, j][runs.rows] = xp.where(cells.gaps[:, j][runs.rows], fills, result[:, j][runs.rows])


def _finish_kinds(cells: RuledCells, result: Array) -> None:
    """Wrap the angles, and empty the fills in which another rule or a reading defeats a kind."""
    xp = cells.xp
    broken: dict[int, Array] = {}
    for circle in cells.circles:
        angles = circle.wrap(result[:, circle.j], xp)
        result[:, circle.j] = xp.where(cells.gaps[:, circle.j], angles, result[:, circle.j])
    for one in cells.one_of_sets:
        by_fills = one.is_broken(result, xp) & ~one.is_broken(cells.given, xp)
        broken |= dict.fromkeys(one.members, by_fills)
    for j in cells.rules.having("monotone"):
        if (runs := cells.runs(j)) is not None:
            fills = own_units(cells.schema.modelled[j], result[:, j][runs.rows])
            broken[j] = xp.zeros(len(result), bool)
            broken[j][runs.rows] = runs.breaks_rise(cells.rules.by_column[j].direction * fills)
    for j, rows in broken.items():
        result[:, j] = xp.where(rows & cells.gaps[:, j], np.nan, result[:, j])


def _shift(cells: RuledCells, result: Array, draw: DrawStream | None) -> None:
    """Add each column's `shift` to its fills.

    A draw of whole numbers would lose a small shift when it is rounded again. So a random share of
    the draws moves by a whole step, and their mean moves by exactly the shift.
    """
    for j, rule in cells.rules.by_column.items():
        if rule.shift:
            column, grid = cells.schema.modelled[j], cells.blank_row(j).grid(j)
            shift: float | Array = rule.shift * steps_a_day(column)
            if draw is not None and grid:
                steps = np.floor(shift * grid + draw.uniforms(len(result), j))
                shift = cells.backend.to_device(steps / grid)
            result[:, j] += cells.gaps[:, j] * (shift * column.factor)


def _apply_formulas(cells: RuledCells, result: Array) -> None:
    """Round and repair the fills of the columns that formulas tie together."""
    xp, columns = cells.xp, cells.formula_columns(result)
    with np.errstate(all="ignore"):
        for j in cells.tied:
            if j in cells.in_long_runs:
                columns.is_fill[j] &= ~cells.in_long_runs[j]
            columns.set_fills(j, on_grid(columns.values[j], columns.grid(j), xp))
        repair(columns)
    for j in cells.tied:
        repaired = encoded(cells.schema.modelled[j], columns.values[j])
        result[:, j] = xp.where(cells.gaps[:, j], repaired, result[:, j])


def _apply_constants(cells: RuledCells, result: Array) -> None:
    """Round and bound the fills of the other columns all at once, as there may be thousands."""
    xp, tied = cells.xp, set(cells.tied)
    chosen = [j for j, rule in cells.rules.by_column.items() if rule.sets_values and j not in tied]
    if chosen:
        low, high, grid, offset, factor = cells.constants(chosen)
        values = xp.clip(on_grid(result[:, chosen] / factor + offset, grid, xp), low, high)
        values = xp.where(low <= high, (values - offset) * factor, np.nan)
        result[:, chosen] = xp.where(cells.gaps[:, chosen], values, result[:, chosen])


def meant_to_stay(cells: RuledCells, result: Array, j: int) -> Array:
    """The rows in which a rule asks that column `j` be left empty."""
    does_not_apply = cells.formula_columns(result, [j]).does_not_apply(j)
    return does_not_apply | cells.in_long_runs.get(j, False)


def count_conflicts(cells: RuledCells, result: Array) -> Counter[str]:
    """Count the cells of `enforce`'s result that are at odds with a rule, by what is wrong."""
    notes, xp = Counter[str](), cells.xp
    for j, rule in cells.rules.by_column.items():
        # A limit of censoring says nothing of the observed cells.
        keys = [key for key in rule.formulas if key not in STRICT_BOUNDS]
        n_broken = {key: _count_broken(cells, j, key) for key in keys}
        if rule.monotone is not None and (runs := cells.runs(j)) is not None:
            n_broken["monotone"] = runs.count_falls()
        for key, count in n_broken.items():
            notes[f"Observed cells that break {rule.describe(key)}, and stay"] = count
        if rule.equals is not None:
            notes += _count_odd_results(cells, result, j)
    for one in cells.one_of_sets:
        note = f"Rows that have not exactly one 1 in the set {one.name!r}, and stay so"
        notes[note] = int(one.is_broken(cells.given, xp).sum())
    return +notes


def _count_broken(cells: RuledCells, j: int, key: str) -> int:
    """Count the rows whose observed cells break one formula of column `j`'s rule."""
    observed = cells.formula_columns(cells.given, [j])
    broken = cells.xp.zeros(len(cells.given), bool)
    for constraint in constraints(observed, j):
        if constraint.key == key:
            broken |= constraint.is_broken(observed)
    return int(broken.sum())


def _count_odd_results(cells: RuledCells, result: Array, j: int) -> Counter[str]:
    """Count the fills that an equation leaves doubtful, though not wrong enough to be emptied."""
    notes, columns = Counter[str](), cells.formula_columns(result, [j])
    rule = columns.rule(j).describe("equals")
    equation = next(c for c in constraints(columns, j) if c.key == "equals")
    missed = equation.is_missed_by_fills(columns)
    notes[f"Rows whose fills miss {rule} a little, as no allowed value meets it"] = int(
        missed.sum()
    )
    if expects_no_negatives(columns, j):
        negative = columns.is_fill[j] & (columns.number(j) < 0)
        notes[f"Fills that {rule} makes negative, unlike any observed value"] = int(negative.sum())
    return notes
