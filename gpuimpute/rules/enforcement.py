"""Make a model's fills obey the rules, and count the cells that are at odds with them."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.rules.cells import RuledCells
from gpuimpute.rules.formula import steps_a_day
from gpuimpute.rules.formula_columns import encoded, on_grid
from gpuimpute.rules.repair import constraints, expects_no_negatives, repair


class DrawStream(NamedTuple):
    """The random numbers of one drawn table. A row's depend only on its place in the input."""

    seed: int
    first_row: int = 0  # the place of these rows' first, if they are a chunk of the input

    def uniforms(self, column: int, n_rows: int) -> np.ndarray:
        bits = np.random.PCG64([self.seed, column])
        bits.advance(self.first_row)
        return np.random.Generator(bits).random(n_rows)


def enforce(cells: RuledCells, filled: Array, draw: DrawStream | None = None) -> Array:
    """Return (n, p) values in which no fill breaks a rule, with NaN in the gaps that are to stay.

    `filled` is the model's matrix. `draw` is given if it is a random draw, and not a single fill.
    """
    result = cells.xp.where(cells.gaps, filled[:, : cells.given.shape[1]], cells.given)
    _shift(cells, result, draw)
    with np.errstate(all="ignore"):
        _apply_formulas(cells, result)
    _apply_constants(cells, result)
    return result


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
                steps = np.floor(shift * grid + draw.uniforms(j, len(result)))
                shift = cells.backend.to_device(steps / grid)
            result[:, j] += cells.gaps[:, j] * (shift * column.factor)


def _apply_formulas(cells: RuledCells, result: Array) -> None:
    """Round and repair the fills of the columns that formulas tie together."""
    xp, columns = cells.xp, cells.formula_columns(result)
    for j in cells.tied:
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
    return cells.formula_columns(result, [j]).does_not_apply(j)


def count_conflicts(cells: RuledCells, result: Array) -> Counter[str]:
    """Count the cells of `enforce`'s result that are at odds with a formula, by what is wrong."""
    notes, xp = Counter[str](), cells.xp
    for j, rule in cells.rules.by_column.items():
        # A limit of censoring says nothing of the observed cells.
        keys = [key for key in rule.formulas if key not in ("below", "above")]
        observed = cells.formula_columns(cells.given, [j]) if keys else None
        for key in keys:
            assert observed is not None
            broken = xp.zeros(len(result), bool)
            for constraint in (c for c in constraints(observed, j) if c.key == key):
                broken |= constraint.is_broken(observed)
            notes[f"Observed cells that break {rule.describe(key)}, and stay"] = int(broken.sum())
        if rule.equals is not None:
            notes += _count_odd_results(cells, result, j)
    return +notes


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
